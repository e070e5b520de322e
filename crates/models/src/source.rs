//! Finds a model's folder, and downloads it first if it is named by a Hub id.

use std::path::{Path, PathBuf};

use anekit_base::{Error, Reporter, Result, files};
use anekit_hub::{HubConfig, Repository, is_model_id};
use anekit_text::Tokenizer;

use crate::checkpoint::{INDEX_FILE, Index, SINGLE_FILE};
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
    match repository.get_optional(INDEX_FILE)? {
        Some(index) => files::read_json::<Index>(&index)?
            .shards()
            .iter()
            .try_for_each(|shard| repository.get(shard).map(drop))?,
        None => drop(repository.get(SINGLE_FILE)?),
    }
    Ok(repository.folder().to_owned())
}
