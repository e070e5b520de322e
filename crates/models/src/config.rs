//! `config.json`, as transformers 4 and 5 write it. What we do not implement is refused by name.

use std::path::Path;

use anekit_base::{Error, Result, files};
use serde::Deserialize;
use serde_json::Value;

use crate::rotary;

/// Defaults are those of transformers' `LlamaConfig`.
#[derive(Deserialize)]
struct Written {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
}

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
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_json(&files::read_json(path)?).map_err(|error| error.within(path.display()))
    }

    fn from_json(json: &Value) -> Result<Self> {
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
        let malformed = |cause: String| Error::invalid(cause, "correct the file, or fetch a fresh copy");
        let written = Written::deserialize(json).map_err(|error| malformed(error.to_string()))?;
        if let Some(activation) = written.hidden_act.filter(|name| name != "silu" && name != "swish") {
            return Err(Error::unsupported(
                format!("hidden_act {activation:?} is not implemented"),
                "use a model with silu",
            ));
        }

        let heads = written.num_attention_heads;
        let key_heads = written.num_key_value_heads.unwrap_or(heads);
        let head_width = written.head_dim.unwrap_or(written.hidden_size / heads.max(1));
        let context = written.max_position_embeddings.unwrap_or(2048);
        for (name, size) in [
            ("vocab_size", written.vocab_size),
            ("hidden_size", written.hidden_size),
            ("intermediate_size", written.intermediate_size),
            ("num_hidden_layers", written.num_hidden_layers),
            ("num_attention_heads", heads),
            ("num_key_value_heads", key_heads),
            ("head_dim", head_width),
            ("max_position_embeddings", context),
        ] {
            if !(1..=1 << 24).contains(&size) {
                return Err(malformed(format!("{name} is {size}, but must be from 1 to 16777216")));
            }
        }
        if !heads.is_multiple_of(key_heads) {
            return Err(malformed(format!(
                "{heads} attention heads cannot share {key_heads} key heads evenly"
            )));
        }
        let norm_epsilon = written.rms_norm_eps.unwrap_or(1e-6);
        if !(0.0..f32::INFINITY).contains(&norm_epsilon) {
            return Err(malformed(format!("rms_norm_eps is {norm_epsilon}, but must not be negative")));
        }
        Ok(Self {
            vocabulary: written.vocab_size,
            width: written.hidden_size,
            feed_forward_width: written.intermediate_size,
            layers: written.num_hidden_layers,
            heads,
            key_heads,
            head_width,
            context,
            norm_epsilon,
            ties_embeddings: written.tie_word_embeddings.unwrap_or(false),
            attention_bias: written.attention_bias.unwrap_or(false),
            feed_forward_bias: written.mlp_bias.unwrap_or(false),
            rotary_frequencies: rotary::frequencies(json, head_width, context)?,
        })
    }
}
