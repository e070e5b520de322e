//! Weights in safetensors files, mapped and never copied.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};

use anekit_base::{Error, Result, files};
use anekit_ir::{DType, Tensor, Type};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

const FLOATS: [(Dtype, DType); 3] =
    [(Dtype::F32, DType::Fp32), (Dtype::F16, DType::Fp16), (Dtype::BF16, DType::Bf16)];

#[derive(Deserialize)]
pub struct Index {
    weight_map: HashMap<String, String>,
}

impl Index {
    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }
}

/// A tensor, or the name of its type if that is not a float that we read.
type Entry = Result<Tensor, Dtype>;

#[derive(Default)]
pub struct Checkpoint {
    place: PathBuf,
    tensors: HashMap<String, Entry>,
}

impl Checkpoint {
    /// The files that make up the checkpoint in `folder`. With an index, only those that it lists.
    pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
        let (index, single) = (folder.join(INDEX_FILE), folder.join(SINGLE_FILE));
        if !index.exists() && !single.exists() {
            let remedy = "save the model with `save_pretrained`, which writes safetensors; pickled .bin weights are not read";
            return Err(Error::invalid(format!("{} holds no {SINGLE_FILE}", folder.display()), remedy));
        }
        if !index.exists() {
            return Ok(vec![single]);
        }
        let present = |shard: &str| match files::join_within(folder, shard)? {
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
        if !index.ends_with(INDEX_FILE) {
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
        let file = SafeTensors::deserialize(&bytes).map_err(|error| {
            let remedy = match bytes.starts_with(b"version https://git-lfs") {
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
                None => Err(view.dtype()),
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

    /// Gives each name that starts with the first of a pair the second in its place.
    pub fn replace_prefixes(&mut self, pairs: &[[&str; 2]]) {
        let renamed = |name: String| {
            let fitting =
                pairs.iter().find_map(|[old, new]| Some(format!("{new}{}", name.strip_prefix(old)?)));
            fitting.unwrap_or(name)
        };
        self.tensors = self.tensors.drain().map(|(name, entry)| (renamed(name), entry)).collect();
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
            Some(Err(dtype)) => Err(Error::unsupported(
                format!("{place}: {name} is stored as {dtype}"),
                "use weights in fp32, fp16 or bf16",
            )),
            None => Err(Error::invalid(format!("{place}: the tensor {name} is missing"), remedy)),
        }
    }
}

/// Writes one float tensor as a safetensors file.
pub fn write_tensor(path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
    let (dtype, _) =
        FLOATS.iter().find(|(_, dtype)| *dtype == tensor.dtype()).expect("checkpoints hold only these types");
    let info = serde_json::json!({ "dtype": dtype, "shape": tensor.shape(), "data_offsets": [0, tensor.bytes().len()] });
    let header = serde_json::json!({ name: info }).to_string();
    // Padded so that the data is aligned; streamed so that a large table is not held in memory.
    let header = format!("{header:width$}", width = (header.len() + 8).next_multiple_of(64) - 8);
    files::write_atomically(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(header.as_bytes())?;
        file.write_all(tensor.bytes())
    })
}
