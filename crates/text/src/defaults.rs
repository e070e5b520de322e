//! The sampling settings and end tokens that a model comes with.

use std::path::Path;

use anekit_base::Result;
use serde::Deserialize;

use crate::Sampling;
use crate::settings::read_optional;

/// How a model's authors want it run.
#[derive(Clone, Debug, PartialEq)]
pub struct GenerationDefaults {
    /// Greedy unless the model asks for sampling.
    pub sampling: Sampling,
    /// Any of these ends an answer.
    pub end_ids: Vec<u32>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    repetition_penalty: Option<f32>,
    eos_token_id: Option<Ids>,
}

#[derive(Default, Deserialize)]
struct ModelConfig {
    eos_token_id: Option<Ids>,
}

/// Signed, because some files write "none" as -1.
#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be a whole number or a list of them")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

fn valid_ids(ids: Option<Ids>) -> Vec<u32> {
    let ids = match ids {
        None => Vec::new(),
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
    };
    ids.into_iter().filter_map(|id| id.try_into().ok()).collect()
}

impl GenerationDefaults {
    /// Reads `generation_config.json`, and `config.json` if that names no end token.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("generation_config.json");
        let config: GenerationConfig = read_optional(&path)?;
        let samples = config.do_sample == Some(true);
        let sampling = Sampling {
            temperature: if samples { config.temperature.unwrap_or(1.0) } else { 0.0 },
            top_k: config.top_k.unwrap_or(if samples { 50 } else { 0 }).try_into().unwrap_or(0),
            top_p: config.top_p.unwrap_or(1.0),
            repetition_penalty: config.repetition_penalty.unwrap_or(1.0),
        };
        sampling.validate().map_err(|error| error.within(path.display()))?;
        let mut end_ids = valid_ids(config.eos_token_id);
        if end_ids.is_empty() {
            end_ids = valid_ids(read_optional::<ModelConfig>(&folder.join("config.json"))?.eos_token_id);
        }
        Ok(Self { sampling, end_ids })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(generation_config: Option<&str>) -> Result<GenerationDefaults> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), r#"{"eos_token_id": 9}"#).unwrap();
        if let Some(json) = generation_config {
            std::fs::write(folder.path().join("generation_config.json"), json).unwrap();
        }
        GenerationDefaults::open(folder.path())
    }

    #[test]
    fn a_model_is_greedy_unless_it_asks_to_sample() {
        assert_eq!(open(None).unwrap().sampling, Sampling::GREEDY);
        let unasked = open(Some(r#"{"temperature": 0.7, "repetition_penalty": 1.1}"#)).unwrap();
        assert_eq!(unasked.sampling, Sampling { repetition_penalty: 1.1, ..Sampling::GREEDY });
        let asked = open(Some(r#"{"do_sample": true, "top_p": 0.9}"#)).unwrap();
        assert_eq!(
            asked.sampling,
            Sampling { temperature: 1.0, top_k: 50, top_p: 0.9, repetition_penalty: 1.0 }
        );
    }

    #[test]
    fn end_tokens_are_a_number_a_list_or_the_models() {
        for (value, expected) in [("2", &[2][..]), ("[2, 7]", &[2, 7]), ("null", &[9]), ("-1", &[9])] {
            assert_eq!(open(Some(&format!(r#"{{"eos_token_id": {value}}}"#))).unwrap().end_ids, expected);
        }
    }

    #[test]
    fn bad_values_name_the_file() {
        for (json, cause) in [(r#"{"top_p": 7}"#, "top-p"), (r#"{"eos_token_id": "x"}"#, "eos_token_id")] {
            let error = open(Some(json)).unwrap_err();
            assert!(
                error.cause().contains("generation_config.json") && error.cause().contains(cause),
                "{error}"
            );
        }
    }
}
