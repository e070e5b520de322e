//! LoRA adapters in peft's format. They are merged into the weights, or given to the programs as inputs.

mod config;
mod merge;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anekit_base::{Error, Reporter, Result};
use anekit_formats::safetensors::Safetensors;
use anekit_ir::Tensor;

use self::config::{AdapterConfig, MERGE_IT};
pub use self::merge::{Update, merged};
use crate::config::Config;
use crate::run::decoder::adapter::Terms;

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";

/// How the names of a module's tensors end.
const LINEAR: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
const EMBEDDING: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];
/// peft saves a copy of the embedding table or the head when it adapts them.
const COPY: &str = ".base_layer.weight";
/// New rows for the embedding table, in the order of `trainable_token_indices`.
const TOKENS: &str = ".token_adapter.trainable_tokens_delta";

/// By module.
pub type Matrices = BTreeMap<String, [Tensor; 2]>;

pub struct Adapter {
    folder: PathBuf,
    config: AdapterConfig,
    tensors: Safetensors,
}

impl Adapter {
    /// Says so if the adapter names another model than `model`: shapes alone cannot always tell.
    pub fn open(folder: &Path, model: &Path, reporter: &Reporter) -> Result<Self> {
        let missing = |file: &str, remedy: &str| {
            Err(Error::invalid(format!("{} is not a folder with an {file}", folder.display()), remedy))
        };
        if !folder.join(CONFIG_FILE).exists() {
            return missing(CONFIG_FILE, "name a folder written by training with LoRA, in anekit or peft");
        }
        let config = AdapterConfig::read(&folder.join(CONFIG_FILE))?;
        if !folder.join(WEIGHTS_FILE).exists() {
            return missing(
                WEIGHTS_FILE,
                "save the adapter as safetensors; pickled .bin weights are not read",
            );
        }
        let base = config.base_model_name_or_path.as_deref().filter(|base| !base.is_empty());
        if let Some(base) = base.filter(|base| !may_be_same(Path::new(base), model)) {
            reporter.notice(&format!("the adapter was trained on {base:?}, and this is {}", model.display()));
        }
        Ok(Self {
            folder: folder.to_owned(),
            config,
            tensors: Safetensors::open_file(&folder.join(WEIGHTS_FILE))?,
        })
    }

    /// The adapter that lies beside a model's own files, which transformers applies.
    pub fn beside(folder: &Path) -> Result<Option<Self>> {
        folder
            .join(CONFIG_FILE)
            .exists()
            .then(|| Self::open(folder, folder, &Reporter::default()))
            .transpose()
    }

    pub fn files(&self) -> [PathBuf; 2] {
        [CONFIG_FILE, WEIGHTS_FILE].map(|name| self.folder.join(name))
    }

    pub fn merge_into(&self, weights: &mut Safetensors, model: &Config) -> Result<()> {
        let place = |error: Error| error.within(self.folder.display());
        let modules = self.modules().map_err(place)?;
        let updates = modules.iter().map(|&(module, ends)| self.update(module, ends, weights, model));
        let merged = merged(&updates.collect::<Result<Vec<_>>>().map_err(place)?)?;
        for ((module, _), tensor) in modules.into_iter().zip(merged) {
            weights.insert(matrix_of(module, weights, model), tensor);
        }
        self.replace_in(weights, model).map_err(place)
    }

    /// The tensors of `modules_to_save` and of trainable tokens, without their prefix.
    fn replacements(&self) -> impl Iterator<Item = &str> {
        let names = self.tensors.names().filter_map(|name| name.strip_prefix(PREFIX));
        names.filter(|name| {
            name.ends_with(TOKENS)
                || self.config.saves(name) && !name.contains(".lora_") && !name.ends_with(COPY)
        })
    }

    fn replace_in(&self, weights: &mut Safetensors, model: &Config) -> Result<()> {
        for own in self.replacements() {
            let (module, stored) = (own.strip_suffix(TOKENS), format!("{PREFIX}{own}"));
            let name =
                tensor_of(&module.map_or(own.into(), |module| format!("{module}.weight")), weights, model);
            let shape = weights
                .shape(&name)
                .ok_or_else(|| self.for_another_model(format!("this one has no {name}")))?
                .to_vec();
            let Some(module) = module else {
                if self.tensors.shape(&stored) != Some(&shape) {
                    return Err(Error::unsupported(
                        format!("{own} has another shape than the model's {shape:?}, as after adding tokens"),
                        MERGE_IT,
                    ));
                }
                weights.insert(name, self.tensors.tensor(&stored, &shape)?);
                continue;
            };
            // A tied head shares the table's indices.
            let (indices, width) = (self.config.trainable_tokens(module), shape[shape.len() - 1]);
            let (mut table, rows) = (
                weights.tensor(&name, &shape)?.to_f32(),
                self.tensor(&stored, [indices.len(), width])?.to_f32(),
            );
            for (&index, row) in indices.iter().zip(rows.chunks(width)) {
                let place = table.chunks_mut(width).nth(index).ok_or_else(|| {
                    Error::unsupported(
                        format!("the trained token {index} is not in the model's vocabulary"),
                        MERGE_IT,
                    )
                })?;
                place.copy_from_slice(row);
            }
            let table = Tensor::from_f32(&shape, &table);
            if let Config::Decoder(decoder) = model
                && decoder.ties_embeddings
                && name == decoder.stack.tables[0].tensor
            {
                weights.insert(decoder.head_tensor(), table.clone());
            }
            weights.insert(name, table);
        }
        Ok(())
    }

    fn rank(&self) -> Result<usize> {
        self.modules()?
            .iter()
            .try_fold(0, |most, (module, _)| Ok(self.config.rank_and_scale(module)?.0.max(most)))
    }

    /// The adapted modules, if the adapter is nothing more than their matrices.
    fn layers(&self, remedy: &str) -> Result<Vec<&str>> {
        let modules = self.modules()?;
        let others = modules.iter().filter(|(_, ends)| *ends != LINEAR).map(|(module, _)| *module);
        if let Some(name) = others.chain(self.replacements()).next() {
            return Err(Error::unsupported(format!("{name} is more than a LoRA matrix of a layer"), remedy));
        }
        Ok(modules.into_iter().map(|(module, _)| module).collect())
    }

    /// What training goes on from: the rank, the alpha, and both matrices of each module.
    pub fn matrices(&self) -> Result<(usize, f32, Matrices)> {
        const REMEDY: &str = "merge it into the model, and train the result";
        let (modules, mut matrices) = (self.layers(REMEDY)?, Matrices::new());
        let (rank, scale) = self.config.rank_and_scale(modules[0])?;
        for module in modules {
            if self.config.rank_and_scale(module)? != (rank, scale) {
                return Err(Error::unsupported(
                    format!("{module} has a rank or an alpha of its own"),
                    REMEDY,
                ));
            }
            let [a, b] = LINEAR.map(|end| {
                let name = format!("{PREFIX}{module}{end}");
                self.tensors.tensor(&name, self.tensors.shape(&name).unwrap_or_default())
            });
            matrices.insert(module.into(), [a?, b?]);
        }
        Ok((rank, scale * rank as f32, matrices))
    }

    /// Each module's update, if the adapter is nothing more.
    pub(crate) fn terms(&self) -> Result<Vec<(&str, Terms)>> {
        let modules = self.layers("load the model with the option `adapter`")?;
        let of_module = |module: &str| {
            let (rank, scale) = self.config.rank_and_scale(module)?;
            let [a, b] = LINEAR.map(|end| format!("{PREFIX}{module}{end}"));
            let extent = |name: &str, axis: usize| {
                self.tensors.shape(name).and_then(|shape| shape.get(axis).copied()).unwrap_or(1).max(1)
            };
            let (inputs, outputs) = (extent(&a, 1), extent(&b, 0));
            let (a, b) =
                (self.tensor(&a, [rank, inputs])?.to_f32(), transposed(&self.tensor(&b, [outputs, rank])?));
            check_finite(module, a.iter().chain(&b))?;
            Ok(a.chunks(inputs)
                .zip(b.chunks(outputs))
                .map(|(a, b)| [a.into(), b.iter().map(|it| it * scale).collect()])
                .collect())
        };
        modules.into_iter().map(|module| of_module(module).map(|terms| (module, terms))).collect()
    }

    /// Every tensor must belong to one, so that no part of an adapter is ignored.
    fn modules(&self) -> Result<BTreeSet<(&str, [&'static str; 2])>> {
        let mut modules = BTreeSet::new();
        for name in self.tensors.names().collect::<BTreeSet<_>>() {
            let module = |end: &str| name.strip_prefix(PREFIX)?.strip_suffix(end);
            let of_kind = |ends: [&'static str; 2]| Some((ends.into_iter().find_map(module)?, ends));
            match of_kind(LINEAR).or_else(|| of_kind(EMBEDDING)) {
                Some(found) => modules.extend(self.config.adapts(found.0)?.then_some(found)),
                None if module(COPY).is_some() || self.replacements().any(|own| module("") == Some(own)) => {}
                None => return Err(Error::unsupported(format!("{name} is not a LoRA matrix"), MERGE_IT)),
            }
        }
        if modules.is_empty() {
            return Err(Error::invalid(
                "the adapter holds no LoRA matrices for its target_modules",
                "save it again",
            ));
        }
        Ok(modules)
    }

    fn update(&self, module: &str, ends: [&str; 2], weights: &Safetensors, model: &Config) -> Result<Update> {
        let name = matrix_of(module, weights, model);
        let Some(&[rows, columns]) = weights.shape(&name).filter(|shape| !shape.contains(&0)) else {
            return Err(self.for_another_model(format!("this one has no matrix {name}")));
        };
        let weight = weights.tensor(&name, &[rows, columns])?;
        let copy = format!("{PREFIX}{module}{COPY}");
        if self.tensors.has(&copy) && !self.tensor(&copy, [rows, columns])?.values().eq(weight.values()) {
            return Err(self.for_another_model(format!("its copy of {name} differs from this one's")));
        }
        let (rank, scale) = self.config.rank_and_scale(module)?;
        let [a, b] = ends.map(|end| format!("{PREFIX}{module}{end}"));
        let is_inputs_first = matches!(model, Config::Decoder(it) if it.stores_inputs_first && name.starts_with(it.stack.layer_prefix));
        let (mut left, right) = if ends == LINEAR && !is_inputs_first {
            (self.tensor(&b, [rows, rank])?.to_f32(), self.tensor(&a, [rank, columns])?.to_f32())
        } else {
            (transposed(&self.tensor(&a, [rank, rows])?), transposed(&self.tensor(&b, [columns, rank])?))
        };
        left.iter_mut().for_each(|value| *value *= scale);
        check_finite(module, left.iter().chain(&right))?;
        Ok(Update { weight, left, right })
    }

    fn tensor(&self, name: &str, shape: [usize; 2]) -> Result<Tensor> {
        match self.tensors.shape(name) {
            Some(found) if found != shape => Err(self.for_another_model(format!(
                "{name} has the shape {found:?}, where this model and the config's rank need {shape:?}"
            ))),
            _ => {
                self.tensors.tensor(name, &shape).map_err(|error| error.with_remedy("save the adapter again"))
            }
        }
    }

    fn for_another_model(&self, why: String) -> Error {
        let base = self.config.base_model_name_or_path.as_ref().filter(|base| !base.is_empty());
        let base = base.map(|base| format!(", {base:?}")).unwrap_or_default();
        Error::invalid(
            format!("the adapter is for another model: {why}"),
            format!("use the model that it was trained on{base}"),
        )
    }
}

fn check_finite<'a>(module: &str, mut values: impl Iterator<Item = &'a f32>) -> Result<()> {
    match values.all(|value| value.is_finite()) {
        true => Ok(()),
        false => Err(Error::invalid(
            format!("the update of {module} holds NaN or infinity"),
            "train the adapter again, with a lower learning rate",
        )),
    }
}

/// What a LoRA adapter needs of a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// The largest of any module.
    pub rank: usize,
    /// The model that it was trained on, if its config says.
    pub base: Option<String>,
}

impl AdapterInfo {
    /// Reads an adapter's folder, in peft's format.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let adapter = Adapter::open(folder, folder, &Reporter::default())?;
        Ok(Self {
            rank: adapter.rank().map_err(|error| error.within(folder.display()))?,
            base: adapter.config.base_model_name_or_path,
        })
    }
}

/// The model that the adapter with this config was trained on.
pub fn base_of(config: &Path) -> Result<PathBuf> {
    let base = AdapterConfig::read(config)?.base_model_name_or_path.filter(|base| !base.is_empty());
    base.map(PathBuf::from).ok_or_else(|| Error::invalid("its config names none", "name the model"))
}

/// A checkpoint with a head has one more part at the start of its names than the model that was adapted.
fn matrix_of(module: &str, weights: &Safetensors, model: &Config) -> String {
    tensor_of(&format!("{module}.weight"), weights, model)
}

fn tensor_of(name: &str, weights: &Safetensors, model: &Config) -> String {
    let name = (model.architecture().rename)(name);
    let prefixed = weights.names().find(|own| own.split_once('.').is_some_and(|(_, rest)| rest == name));
    prefixed.filter(|_| !weights.has(&name)).map_or(name.clone(), String::from)
}

/// Models are moved and downloaded, so only the last part of a name says anything.
fn may_be_same(base: &Path, model: &Path) -> bool {
    let last =
        |path: &Path| Some(path.canonicalize().as_deref().unwrap_or(path).file_name()?.to_ascii_lowercase());
    last(base) == last(model)
}

fn transposed(matrix: &Tensor) -> Vec<f32> {
    let (values, columns) = (matrix.to_f32(), matrix.shape()[1]);
    (0..columns).flat_map(|column| values.iter().skip(column).step_by(columns).copied()).collect()
}
