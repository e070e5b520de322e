//! Qwen3: Qwen2 with a norm on each head's queries and keys in place of the biases.

use anekit_base::Result;
use anekit_ir::Value;
use serde_json::json;

use super::{Family, llama, qwen2};
use crate::config::{Config, Fields};
use crate::net::Net;

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    read,
    layer: |config, net, at, index, x| llama::layer(config, net, at, index, x, head_norm),
    ..llama::FAMILY
};

fn read(fields: Fields<'_>) -> Result<Config> {
    let (json, bias) = (fields.with_defaults(json!({ "head_dim": 128 })), fields.flag("attention_bias")?);
    let sizes = qwen2::read_sizes(fields.of(&json))?;
    Ok(Config { attention_bias: bias, output_bias: bias, has_head_norms: true, ..sizes })
}

fn head_norm(config: &Config, net: &mut Net<'_>, name: &str, heads: Value) -> Result<Value> {
    net.rms_norm(name, heads, config.norm_epsilon)
}
