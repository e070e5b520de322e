//! Writes a checkpoint again with some of its tensors changed, under the names that it had.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anekit_base::{Error, Reporter, Result, files, staging};
use anekit_formats::safetensors::{Safetensors, write_safetensors};
use anekit_ir::Tensor;
use anekit_text::Tokenizer;
use serde_json::Value;

use super::adapter::{self, Adapter};
use crate::tasks::embed::{Modules, Recipe};
use crate::{Config, Files, Pretrained, Source};

const CONFIG_FILE: &str = "config.json";

/// A checkpoint on its way to a new folder.
pub struct Changed {
    /// By their names in the new checkpoint.
    pub tensors: BTreeMap<String, Tensor>,
    pub config: Value,
    /// Where in the model its weights and config lie.
    pub folder: String,
    /// The tokenizer's, the preprocessor's and sentence-transformers' files, by their paths in the model.
    pub companions: Vec<(String, Vec<u8>)>,
}

impl Changed {
    /// The checkpoint with `adapter`, and any that lies beside its weights, merged in.
    pub fn read(files: &Files, adapter: Option<&Adapter>, reporter: &Reporter) -> Result<Self> {
        let modules = Modules::read(files)?;
        let own = modules.transformer_folder();
        let mut json = files.json(own, CONFIG_FILE)?;
        let config = Config::from_json(&json).map_err(|error| error.within(files.name.display()))?;
        // What is read is fetched, and is then among the files that were found.
        match &config {
            Config::Encoder(encoder) => drop(Recipe::read(encoder, &modules, files, &Reporter::default())?),
            Config::Decoder(decoder)
                if decoder.may_embed && !files.optional_json("", "modules.json")?.is_null() =>
            {
                let Config::Encoder(encoder) = decoder.clone().into_encoder() else {
                    unreachable!("it is an encoder")
                };
                Recipe::read(&encoder, &modules, files, reporter)?;
            }
            _ => {}
        }
        modules.with_weights().try_for_each(|module| files.weights(module).map(drop))?;
        let folder = files
            .find(own, "preprocessor_config.json")
            .and_then(|_| files.tokenizer(own))
            .and_then(|_| files.weights(own))?;

        let (stored, merged) =
            (Safetensors::open(&folder)?, Pretrained::open(&folder, &config)?.adapted(adapter, &config)?);
        let mut tensors = BTreeMap::new();
        // What has no shape here is a buffer of integers, which transformers makes itself.
        for (name, shape) in stored.names().filter_map(|name| Some((name, stored.shape(name)?))) {
            tensors.insert(name.to_owned(), merged.tensor(&(config.architecture().rename)(name), shape)?);
        }
        if let Config::Decoder(decoder) = &config
            && decoder.ties_embeddings
        {
            let (table, head) = (&decoder.stack.tables[0], decoder.head_tensor());
            let pair = [merged.tensor(&table.tensor, &table.shape)?, merged.tensor(&head, &table.shape)?];
            if pair[0].bytes().as_ptr() != pair[1].bytes().as_ptr() && !pair[0].values().eq(pair[1].values())
            {
                json["tie_word_embeddings"] = false.into();
                if tensors.keys().all(|name| (config.architecture().rename)(name) != table.tensor) {
                    tensors.insert(table.tensor.clone(), pair[0].clone());
                }
                tensors.insert(head, pair[1].clone());
            }
        }
        // transformers 5 reads the first, and 4 the second. In 16 bits most of a small change would be lost.
        (json["dtype"], json["torch_dtype"]) = ("float32".into(), "float32".into());
        json.as_object_mut().map(|fields| fields.shift_remove("transformers_weights"));

        let replaced = [super::weight_files(&folder)?, vec![folder.join(CONFIG_FILE)]].concat();
        let is_kept = |(name, path): &(String, PathBuf)| {
            !replaced.contains(path)
                && ![adapter::CONFIG_FILE, Tokenizer::REFUSED_FILE].contains(&name.as_str())
        };
        let read = |(name, path): (String, PathBuf)| {
            Ok((name, fs::read(&path).map_err(|error| Error::io("read", &path, &error))?))
        };
        let companions = files.found().into_iter().filter(is_kept).map(read).collect::<Result<_>>()?;
        Ok(Self { tensors, config: json, folder: own.into(), companions })
    }

    /// The config comes last, so a folder that has one is whole.
    pub fn write(&self, out: &Path) -> Result<()> {
        let folder = out.join(&self.folder);
        files::create_folder(&folder)?;
        let stored = self
            .tensors
            .iter()
            .map(|(name, tensor)| (name.as_str(), tensor.ty().clone(), &tensor.bytes()[..]));
        write_safetensors(&folder.join("model.safetensors"), &Vec::from_iter(stored), &[("format", "pt")])?;
        for (name, contents) in &self.companions {
            let path = out.join(name);
            path.parent().map_or(Ok(()), files::create_folder)?;
            files::write_durably(&path, contents)?;
        }
        files::write_durably(&folder.join(CONFIG_FILE), format!("{:#}\n", self.config).as_bytes())
    }
}

/// Writes `model`, with an adapter merged into its weights, to the new folder `out`.
pub fn merge(model: &Path, adapter: Option<&Path>, out: &Path, reporter: &Reporter) -> Result<()> {
    if out.is_file() || fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::invalid(format!("{} is not empty", out.display()), "name a new folder"));
    }
    let (files, named) = match Source::resolve(model, reporter)? {
        Source::Checkpoint(files, named) if !files.is_packed()? => (files, named),
        _ => {
            let cause = format!("{} is not a checkpoint in safetensors", model.display());
            return Err(Error::invalid(cause, "name the model that the adapter was trained on"));
        }
    };
    let adapter = match (adapter, &named) {
        (Some(adapter), None) => Adapter::open(adapter, &files.name, reporter)?,
        (None, Some(adapter)) => Adapter::open(adapter, &files.name, reporter)?,
        _ => {
            return Err(Error::invalid(
                "merging takes one adapter",
                "name a model and give the option `adapter`, or name an adapter",
            ));
        }
    };
    let changed = Changed::read(&files, Some(&adapter), reporter)?;
    let target = std::path::absolute(out).map_err(|error| Error::io("write", out, &error))?;
    staging::in_folder_beside(&target, |staging| {
        changed.write(staging)?;
        fs::rename(staging, &target).map_err(|error| Error::io("write", out, &error))
    })
}
