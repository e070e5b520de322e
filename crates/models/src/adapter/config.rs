//! `adapter_config.json`, as peft writes it. What we do not implement is refused by name.

use std::path::Path;

use anekit_base::{Error, Result, files};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

pub const MERGE_IT: &str = "merge the adapter with peft's `merge_and_unload`, save the model, and run that";

/// With `use_*` and `*_config`, the settings that make an adapter more than `W + scale * B A`.
const NOT_IMPLEMENTED: [&str; 8] = [
    "alora_invocation_tokens",
    "bias",
    "ensure_weight_tying",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
];
/// The other ways to start, such as PiSSA, also change the model's own weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// `fan_in_fan_out` is absent because peft goes by each layer's kind instead, as we do.
#[derive(Deserialize)]
pub struct AdapterConfig {
    pub base_model_name_or_path: Option<String>,
    r: usize,
    lora_alpha: f64,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
}

impl AdapterConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let json = Value::Object(files::read_json(path)?);
        let parse = || Self::deserialize(&json).map_err(|error| malformed(error.to_string()));
        refuse_variants(&json).and_then(|()| parse()).map_err(|error| error.within(path.display()))
    }

    pub fn rank_and_scale(&self, module: &str) -> Result<(usize, f32)> {
        let rank = number_for(module, self.rank_pattern.as_ref())?.unwrap_or(self.r as f64);
        let alpha = number_for(module, self.alpha_pattern.as_ref())?.unwrap_or(self.lora_alpha);
        if rank < 1.0 {
            return Err(malformed(format!("the rank of {module} is {rank}")));
        }
        Ok((rank as usize, (alpha / if self.use_rslora == Some(true) { rank.sqrt() } else { rank }) as f32))
    }
}

fn refuse_variants(json: &Value) -> Result<()> {
    if json["peft_type"] != "LORA" {
        let cause = format!("the peft_type {} is not implemented, only LORA", json["peft_type"]);
        return Err(Error::unsupported(cause, MERGE_IT));
    }
    let is_refused = |(name, value): &(&String, &Value)| match name.as_str() {
        "use_rslora" | "eva_config" => false,
        "init_lora_weights" => value.as_str().is_some_and(|start| !PLAIN_STARTS.contains(&start)),
        name => {
            is_on(value)
                && (NOT_IMPLEMENTED.contains(&name) || name.starts_with("use_") || name.ends_with("_config"))
        }
    };
    match json.as_object().into_iter().flatten().find(is_refused) {
        Some((name, value)) => {
            Err(Error::unsupported(format!("{name} = {value} is not implemented"), MERGE_IT))
        }
        None => Ok(()),
    }
}

fn is_on(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        value => value != "none",
    }
}

/// Keys are regular expressions for the end of a module's name, and the first that matches counts.
fn number_for(module: &str, patterns: Option<&Map<String, Value>>) -> Result<Option<f64>> {
    for (pattern, value) in patterns.into_iter().flatten() {
        let bad = || malformed(format!("cannot read the pattern {pattern:?}: {value}"));
        // Tools that choose a rank for each module list hundreds of plain names.
        let is_plain = pattern.chars().all(|letter| letter.is_alphanumeric() || "._".contains(letter));
        if is_plain && !pattern.split('.').all(|part| module.contains(part)) {
            continue;
        }
        if Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|_| bad())?.is_match(module) {
            return value.as_f64().ok_or_else(bad).map(Some);
        }
    }
    Ok(None)
}

fn malformed(cause: String) -> Error {
    Error::invalid(cause, "correct the adapter's config, or save the adapter again")
}
