//! Tells what a model is for, without its weights.

use std::fmt::Display;
use std::path::Path;

use anekit_base::{Error, Reporter, Result};
use anekit_runtime::folder::CompiledFolder;
use serde_json::Value;

use super::config::{Family, classifies};
use super::files::Files;
use super::recipe::Modules;
use super::spec::Spec;
use crate::config::Config;

/// What a text model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelKind {
    /// A language model, which generates text.
    Decoder,
    /// An encoder that turns a text into a vector.
    Embedder,
    /// An encoder that scores a text against a query.
    Reranker,
}

/// For anekit's own crates; no part of the public API.
#[doc(hidden)]
impl ModelKind {
    pub fn of(model: &Path, reporter: &Reporter) -> Result<Self> {
        if CompiledFolder::exists_at(model) {
            let compiled = CompiledFolder::open(model)?;
            return match compiled.plan.decoder {
                Some(_) => Ok(Self::Decoder),
                None => Ok(Self::of_encoder(Spec::of(&compiled)?.is_reranker)),
            };
        }
        let files = Files::open(model, reporter)?;
        // A language model's own config settles it, with no other file asked for.
        let root = files.optional_json("", "config.json")?;
        if Family::of(&root).is_none() && Config::from_json(&root).is_ok() {
            return Ok(Self::Decoder);
        }
        let modules = Modules::read(&files)?;
        let json = files.json(modules.transformer_folder(), "config.json")?;
        match Family::of(&json) {
            Some(_) => Ok(Self::of_encoder(classifies(&json) && !modules.pools())),
            None => {
                Config::from_json(&json).map(|_| Self::Decoder).map_err(|error| error.within(model.display()))
            }
        }
    }

    pub(super) fn of_encoder(is_reranker: bool) -> Self {
        if is_reranker { Self::Reranker } else { Self::Embedder }
    }

    /// The error for a model of this kind that was given another kind's work.
    pub fn misused(self, model: impl Display) -> Error {
        let (what, remedy) = match self {
            Self::Decoder => ("a language model", "use `anekit generate`, `anekit chat` or `anekit score`"),
            Self::Embedder => ("an embedding model", "use `anekit embed`"),
            Self::Reranker => ("a reranker", "use `anekit rerank`"),
        };
        Error::invalid(format!("{model} is {what}"), remedy)
    }
}

/// Fails if `config` is an encoder's.
pub fn refuse_as_language_model(config: &Value) -> Result<()> {
    match Family::of(config) {
        Some(family) => {
            Err(ModelKind::of_encoder(classifies(config)).misused(format!("this {}", family.name())))
        }
        None => Ok(()),
    }
}
