//! Weights in safetensors files, mapped and never copied.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use ::safetensors::tensor::TensorView;
use ::safetensors::{Dtype, SafeTensorError, SafeTensors};
use anekit_base::{Error, Result, files, limits, staging};
use anekit_ir::{DType, Tensor, Type};
use serde::Deserialize;
use serde_json::Value;

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

const FLOATS: [(Dtype, DType); 3] =
    [(Dtype::F32, DType::Fp32), (Dtype::F16, DType::Fp16), (Dtype::BF16, DType::Bf16)];

/// The files that a model's weights may start from, in the order in which transformers looks for them.
pub fn first_files(config: &Value) -> Result<Vec<String>> {
    match config["transformers_weights"].as_str() {
        Some(name) if name.ends_with(".safetensors") || is_index(name.as_ref()) => Ok(vec![name.into()]),
        Some(name) => Err(Error::invalid(
            format!("transformers_weights names {name:?}, which is no safetensors file or index"),
            "correct config.json",
        )),
        None => Ok(vec![SINGLE_FILE.into(), INDEX_FILE.into()]),
    }
}

pub fn is_index(path: &Path) -> bool {
    path.to_string_lossy().ends_with(".safetensors.index.json")
}

fn no_weights(folder: &Path, wanted: &str) -> Error {
    let remedy =
        "save the model with `save_pretrained`, which writes safetensors; pickled .bin weights are not read";
    Error::invalid(format!("{} holds no {wanted}", folder.display()), remedy)
}

#[derive(Deserialize)]
pub struct Index {
    weight_map: HashMap<String, String>,
}

impl Index {
    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

/// A tensor of floats; or else its type, with the tensor if it is of words, in which MLX packs weights.
type Entry = Result<Tensor, (Dtype, Option<Tensor>)>;

#[derive(Default)]
pub struct Safetensors {
    place: PathBuf,
    tensors: HashMap<String, Entry>,
}

impl Safetensors {
    /// The files that make up the checkpoint in `folder`: one, or an index and the shards that it lists.
    pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
        let config = folder.join("config.json");
        let names = first_files(&if config.exists() { files::read_json(&config)? } else { Value::Null })?;
        let paths = names.iter().map(|name| files::join_within(folder, name)).collect::<Result<Vec<_>>>()?;
        let Some(index) = paths.into_iter().find(|path| path.exists()) else {
            return Err(no_weights(folder, &names[0]));
        };
        if !is_index(&index) {
            return Ok(vec![index]);
        }
        let present = |shard: &str| match files::data_within(folder, shard)? {
            path if path.exists() => Ok(path),
            path => Err(Error::invalid(
                format!("{INDEX_FILE} lists {}, which is missing", path.display()),
                "fetch that shard",
            )),
        };
        let shards: Vec<PathBuf> =
            files::read_json::<Index>(&index)?.shards().into_iter().map(present).collect::<Result<_>>()?;
        Ok([vec![index], shards].concat())
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let paths = Self::files(folder)?;
        let [index, shards @ ..] = &paths[..] else { unreachable!("a checkpoint has a file") };
        if !is_index(index) {
            return Self::open_file(index);
        }
        let (index, mut tensors) = (files::read_json::<Index>(index)?, HashMap::new());
        for shard in shards {
            let is_listed = |name: &String| {
                index.weight_map.get(name).is_some_and(|listed| folder.join(listed) == *shard)
            };
            tensors.extend(Self::open_file(shard)?.tensors.into_iter().filter(|(name, _)| is_listed(name)));
        }
        Ok(Self { place: folder.to_owned(), tensors })
    }

    pub fn open_file(path: &Path) -> Result<Self> {
        let bytes = files::map(path)?;
        // A length beyond the file's is damage, which is reported below.
        let header = bytes.first_chunk().map(|length| u64::from_le_bytes(*length) as usize);
        let header = header.filter(|&length| length < bytes.len()).unwrap_or(0);
        limits::JSON.check(header).map_err(|error| error.within(path.display()))?;
        let file = SafeTensors::deserialize(&bytes).map_err(|error| {
            let remedy = match files::is_lfs_pointer(&bytes) {
                true => "it is a Git LFS pointer; run `git lfs pull`",
                false => "it may be cut short; delete it and fetch it again",
            };
            Error::invalid(format!("{} is not a valid safetensors file: {error}", path.display()), remedy)
        })?;
        let mut tensors = HashMap::new();
        for (name, view) in file.iter() {
            let entry = match FLOATS.iter().find(|(stored, _)| *stored == view.dtype()) {
                Some(&(_, dtype)) => {
                    Ok(Tensor::new(Type::new(dtype, view.shape()), bytes.slice_ref(view.data()))?)
                }
                None => {
                    let words = || {
                        Tensor::new(Type::new(DType::Uint32, view.shape()), bytes.slice_ref(view.data())).ok()
                    };
                    Err((view.dtype(), (view.dtype() == Dtype::U32).then(words).flatten()))
                }
            };
            tensors.insert(name.to_owned(), entry);
        }
        Ok(Self { place: path.to_owned(), tensors })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// `None` if there is no such tensor of floats.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(self.tensors.get(name)?.as_ref().ok()?.shape())
    }

    pub(crate) fn words(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)?.as_ref().err()?.1.as_ref()
    }

    pub fn renamed(self, rename: impl Fn(&str) -> String) -> Self {
        Self {
            tensors: self.tensors.into_iter().map(|(name, entry)| (rename(&name), entry)).collect(),
            ..self
        }
    }

    pub fn extend(&mut self, other: Self) {
        self.tensors.extend(other.tensors);
    }

    /// If there is a tensor by only one of two names, gives it the other too.
    pub fn tie(&mut self, names: [&str; 2]) {
        if let Some(entry) = names.iter().find_map(|name| self.tensors.get(*name)).cloned() {
            names
                .iter()
                .for_each(|name| _ = self.tensors.entry((*name).into()).or_insert_with(|| entry.clone()));
        }
    }

    pub fn insert(&mut self, name: String, tensor: Tensor) {
        self.tensors.insert(name, Ok(tensor));
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (place, remedy) = (self.place.display(), "check that config.json belongs to these weights");
        match self.tensors.get(name) {
            Some(Ok(tensor)) if tensor.shape() == shape => Ok(tensor.clone()),
            Some(Ok(tensor)) => Err(Error::invalid(
                format!("{place}: {name} has the shape {:?}, not {shape:?}", tensor.shape()),
                remedy,
            )),
            Some(Err((dtype, _))) => Err(Error::unsupported(
                format!("{place}: {name} is stored as {dtype}"),
                "use weights in fp32, fp16 or bf16",
            )),
            None => Err(Error::invalid(format!("{place}: the tensor {name} is missing"), remedy)),
        }
    }
}

/// A float tensor's name, type and bytes.
pub type Stored<'a> = (&'a str, Type, &'a [u8]);

/// Writes float tensors with no copy of them in memory. They reach the disk before the file's name does.
pub fn write_safetensors(path: &Path, tensors: &[Stored<'_>], metadata: &[(&str, &str)]) -> Result<()> {
    let mut views = Vec::new();
    for (name, ty, bytes) in tensors {
        let dtype = FLOATS.iter().find(|(_, dtype)| *dtype == ty.dtype);
        let view = dtype.and_then(|&(dtype, _)| TensorView::new(dtype, ty.shape.to_vec(), bytes).ok());
        views.push((*name, view.ok_or_else(|| Error::internal(format!("{name} is not {ty}")))?));
    }
    let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into()));
    let metadata = Some(HashMap::from_iter(metadata)).filter(|metadata| !metadata.is_empty());
    let write = |staging: &Path| {
        // The library's files are private, whatever the umask.
        let usual = File::create(staging)?.metadata()?.permissions();
        ::safetensors::serialize_to_file(views, metadata, staging).map_err(|error| match error {
            SafeTensorError::IoError(error) => error,
            other => io::Error::other(other),
        })?;
        let file = File::open(staging)?;
        file.set_permissions(usual).and_then(|()| file.sync_all())?;
        fs::rename(staging, path)
    };
    staging::in_folder_beside(path, |folder| {
        write(&folder.join(SINGLE_FILE)).map_err(|error| Error::io("write", path, &error))
    })
}

pub fn write_tensor(path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
    write_safetensors(path, &[(name, tensor.ty().clone(), tensor.bytes())], &[])
}

/// Writes a checkpoint in shards, of which only one is in memory at a time.
pub fn write_shards(folder: &Path, tensors: impl Iterator<Item = Result<(String, Tensor)>>) -> Result<()> {
    const SHARD_BYTES: usize = 1 << 28;
    let (mut tensors, mut shard, mut index) =
        (tensors.peekable(), Vec::<(String, Tensor)>::new(), serde_json::Map::new());
    while let Some(tensor) = tensors.next() {
        let (name, tensor) = tensor?;
        if index.contains_key(&name) || shard.iter().any(|(other, _)| *other == name) {
            return Err(Error::invalid(format!("two tensors stand for {name}"), "fetch a fresh copy"));
        }
        shard.push((name, tensor));
        if tensors.peek().is_none()
            || shard.iter().map(|(_, tensor)| tensor.bytes().len()).sum::<usize>() >= SHARD_BYTES
        {
            let file = format!("model-{}.safetensors", index.len());
            write_safetensors(
                &folder.join(&file),
                &Vec::from_iter(
                    shard.iter().map(|(name, it)| (name.as_str(), it.ty().clone(), &it.bytes()[..])),
                ),
                &[],
            )?;
            index.extend(shard.drain(..).map(|(name, _)| (name, file.as_str().into())));
        }
    }
    files::write_json(&folder.join(INDEX_FILE), &serde_json::json!({ "weight_map": index }))
}
