//! `config.json`, as transformers 4 and 5 write it. What we do not implement is refused by name.

use std::path::Path;

use anekit_base::{Error, Result, files};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::rotary;

const LARGEST_SIZE: usize = 1 << 24;

#[derive(Clone, Debug)]
pub struct Config {
    pub vocabulary: usize,
    pub width: usize,
    pub feed_forward_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub context: usize,
    pub norm_epsilon: f32,
    pub ties_embeddings: bool,
    pub attention_bias: bool,
    pub feed_forward_bias: bool,
    pub rotary_frequencies: Vec<f32>,
    /// The standard deviation of weights before training.
    pub initial_spread: f32,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_json(&files::read_json(path)?).map_err(|error| error.within(path.display()))
    }

    pub fn from_json(json: &Value) -> Result<Self> {
        if json["model_type"] != "llama" {
            let name = json["model_type"].as_str().unwrap_or("unnamed");
            let class =
                json["architectures"][0].as_str().map(|class| format!(" ({class})")).unwrap_or_default();
            return Err(Error::unsupported(
                format!("the architecture {name}{class} is not supported"),
                "use a model whose model_type is llama, such as HuggingFaceTB/SmolLM2-135M-Instruct",
            ));
        }
        if let Some(class) = json["architectures"][0].as_str().filter(|class| !class.ends_with("ForCausalLM"))
        {
            return Err(Error::unsupported(
                format!("the architecture {class} does not generate text"),
                "use a LlamaForCausalLM",
            ));
        }
        if !json["quantization_config"].is_null() {
            return Err(Error::unsupported(
                "quantization_config is not implemented",
                "use the model's unquantized checkpoint",
            ));
        }
        let activation: Option<String> = field(json, "hidden_act")?;
        if let Some(activation) = activation.filter(|name| name != "silu" && name != "swish") {
            return Err(Error::unsupported(
                format!("hidden_act {activation:?} is not implemented"),
                "use a model with silu",
            ));
        }

        let size = |name: &str, default: Option<usize>| match field(json, name)?.or(default) {
            Some(size @ 1..=LARGEST_SIZE) => Ok(size),
            Some(size) => Err(malformed(format!("{name} is {size}, but must be from 1 to {LARGEST_SIZE}"))),
            None => Err(malformed(format!("{name} is missing"))),
        };
        let flag = |name: &str| field(json, name).map(|flag| flag == Some(true));
        // Defaults are those of transformers' `LlamaConfig`.
        let (width, heads) = (size("hidden_size", None)?, size("num_attention_heads", None)?);
        let key_heads = size("num_key_value_heads", Some(heads))?;
        let head_width = size("head_dim", Some(width / heads))?;
        let context = size("max_position_embeddings", Some(2048))?;
        if !heads.is_multiple_of(key_heads) {
            return Err(malformed(format!(
                "{heads} attention heads cannot share {key_heads} key heads evenly"
            )));
        }
        let norm_epsilon = field(json, "rms_norm_eps")?.unwrap_or(1e-6);
        if !(0.0..f32::INFINITY).contains(&norm_epsilon) {
            return Err(malformed(format!("rms_norm_eps is {norm_epsilon}, but must not be negative")));
        }
        Ok(Self {
            vocabulary: size("vocab_size", None)?,
            width,
            feed_forward_width: size("intermediate_size", None)?,
            layers: size("num_hidden_layers", None)?,
            heads,
            key_heads,
            head_width,
            context,
            norm_epsilon,
            ties_embeddings: flag("tie_word_embeddings")?,
            attention_bias: flag("attention_bias")?,
            feed_forward_bias: flag("mlp_bias")?,
            initial_spread: field(json, "initializer_range")?.unwrap_or(0.02),
            rotary_frequencies: rotary::frequencies(json, head_width, context)?,
        })
    }
}

/// `None` if it is absent or null.
fn field<T: DeserializeOwned>(json: &Value, name: &str) -> Result<Option<T>> {
    serde::Deserialize::deserialize(&json[name]).map_err(|error| malformed(format!("{name}: {error}")))
}

fn malformed(cause: String) -> Error {
    Error::invalid(cause, "correct the file, or fetch a fresh copy")
}
