//! Finds a model's folder, and downloads it first if it is named by a Hub id.

use std::path::{Path, PathBuf};

use anekit_base::{Error, Reporter, Result, files};
use anekit_hub::{HubConfig, Repository, is_model_id};
use anekit_text::Tokenizer;
use serde_json::Value;

use crate::adapter::{self, Adapter};
use crate::checkpoint::{Checkpoint, Index, SINGLE_FILE, first_files, is_index};
use crate::config::Config;

pub fn locate(model: &Path, reporter: &Reporter) -> Result<PathBuf> {
    find(model, |id| download(id, reporter))
}

/// As [`locate`], but fetches only the config.
pub fn locate_config(model: &Path, reporter: &Reporter) -> Result<PathBuf> {
    find(model, |id| {
        let repository = Repository::open(HubConfig::from_env(), id, reporter.clone())?;
        repository.get("config.json").map(|_| repository.folder().to_owned())
    })
}

/// As [`locate`], but fetches only what there is of the config and the tokenizer.
pub fn locate_without_weights(model: &Path, reporter: &Reporter) -> Result<PathBuf> {
    find(model, |id| {
        let repository = Repository::open(HubConfig::from_env(), id, reporter.clone())?;
        Tokenizer::FILES.iter().try_for_each(|file| repository.get_optional(file).map(drop))?;
        Ok(repository.folder().to_owned())
    })
}

fn find(model: &Path, download: impl FnOnce(&str) -> Result<PathBuf>) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.to_owned());
    }
    if model.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf")) {
        let cause = format!("{} is a GGUF model, and those are not read", model.display());
        return Err(Error::unsupported(
            cause,
            "name the same model in safetensors, by its Hub id or its folder",
        ));
    }
    if model.exists() {
        let remedy = "name a checkpoint's folder or a Hub id; for a MIL program use `anekit run`";
        return Err(Error::invalid(format!("{} is a file, not a language model", model.display()), remedy));
    }
    match model.to_str().filter(|id| is_model_id(id)) {
        Some(id) => download(id),
        None => Err(Error::invalid(
            format!("{} is neither a folder nor a Hub id", model.display()),
            "check the path, or give an id as owner/name, such as HuggingFaceTB/SmolLM2-135M-Instruct",
        )),
    }
}

fn download(id: &str, reporter: &Reporter) -> Result<PathBuf> {
    let repository = Repository::open(HubConfig::from_env(), id, reporter.clone())?;
    // A model that cannot run is refused before its weights are fetched.
    Config::read(&repository.get("config.json")?)?;
    repository.get(Tokenizer::FILES[0])?;
    for file in &Tokenizer::FILES[1..] {
        repository.get_optional(file)?;
    }
    let config = files::read_json(&repository.get("config.json")?)?;
    if !fetch_weights(&config, |name| repository.get_optional(name))? {
        repository.get(SINGLE_FILE)?;
    }
    Ok(repository.folder().to_owned())
}

/// Asks `fetch` for each file of a checkpoint, and of an adapter beside it. Says whether there are weights.
pub fn fetch_weights(config: &Value, fetch: impl Fn(&str) -> Result<Option<PathBuf>>) -> Result<bool> {
    if fetch(adapter::CONFIG_FILE)?.is_some() {
        fetch(adapter::WEIGHTS_FILE)?;
    }
    for name in first_files(config)? {
        let Some(path) = fetch(&name)? else { continue };
        if is_index(&path) {
            files::read_json::<Index>(&path)?.shards().iter().try_for_each(|shard| fetch(shard).map(drop))?;
        }
        return Ok(true);
    }
    Ok(false)
}

/// All that the weights in `folder` are made from.
pub fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let beside = Adapter::beside(folder)?;
    Ok(Checkpoint::files(folder)?.into_iter().chain(beside.iter().flat_map(Adapter::files)).collect())
}
