//! Llama: RMS norms before rotary attention and a gated feed-forward network. Most families vary it.

use anekit_base::Result;
use anekit_ir::Value;

use super::Family;
use crate::config::{Config, Fields};
use crate::net::{Activation, Net, Positions};

pub const FAMILY: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    embedding: "model.embed_tokens.weight",
    positions: None,
    layers: "model.layers.",
    stores_inputs_first: false,
    has_offset_logits: false,
    prefixes: &[],
    stream_norms: &[],
    read,
    layer: |config, net, at, index, x| layer(config, net, at, index, x, |_, _, _, heads| Ok(heads)),
    final_norm: |config, net, x| net.rms_norm("model.norm", x, config.norm_epsilon),
};

/// What a family does to its queries or keys before they are rotated, given a name for it.
pub type HeadNorm = fn(&Config, &mut Net<'_>, &str, Value) -> Result<Value>;

fn read(fields: Fields<'_>) -> Result<Config> {
    let (attention_bias, feed_forward_bias) = (fields.flag("attention_bias")?, fields.flag("mlp_bias")?);
    Ok(Config { attention_bias, output_bias: attention_bias, feed_forward_bias, ..read_sizes(fields)? })
}

/// What Llama shares with its descendants.
pub fn read_sizes(fields: Fields<'_>) -> Result<Config> {
    let (width, heads) = (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
    let head_width = fields.size_or("head_dim", width / heads)?;
    let context = fields.size_or("max_position_embeddings", 2048)?;
    Ok(Config {
        feed_forward_width: fields.size("intermediate_size")?,
        key_heads: fields.size_or("num_key_value_heads", heads)?,
        norm_epsilon: fields.number_or("rms_norm_eps", 1e-6)?,
        activation: fields
            .choice("hidden_act", &[("silu", Activation::Silu), ("swish", Activation::Silu)])?,
        rotary_frequencies: crate::rotary::frequencies(fields.json, head_width, context)?,
        ..Config::plain(fields, [width, heads, head_width], fields.size("num_hidden_layers")?, context)?
    })
}

pub fn layer(
    config: &Config,
    net: &mut Net<'_>,
    at: &mut dyn Positions,
    index: usize,
    x: Value,
    head_norm: HeadNorm,
) -> Result<Value> {
    let name = config.layer_name(index);
    let normed = net.rms_norm(&format!("{name}.input_layernorm"), x, config.norm_epsilon)?;
    let attended = attention(config, net, at, index, normed, head_norm)?;
    let x = net.b.label(format!("{name}.attention_residual")).add(x, attended)?;
    let normed = net.rms_norm(&format!("{name}.post_attention_layernorm"), x, config.norm_epsilon)?;
    let transformed = feed_forward(config, net, index, normed)?;
    net.b.label(format!("{name}.mlp_residual")).add(x, transformed)
}

pub fn attention(
    config: &Config,
    net: &mut Net<'_>,
    at: &mut dyn Positions,
    index: usize,
    x: Value,
    head_norm: HeadNorm,
) -> Result<Value> {
    let Config { heads, key_heads, head_width, attention_bias: bias, .. } = *config;
    let (name, reach) = (format!("{}.self_attn", config.layer_name(index)), config.reach(index));
    let mut project = |letter: char, heads: usize| {
        let rows = net.linear(&format!("{name}.{letter}_proj"), x, heads * head_width, bias)?;
        let by_head = net.split_heads(rows, at.sequences(), heads)?;
        if letter == 'v' {
            return Ok(by_head);
        }
        let normed = head_norm(config, net, &format!("{name}.{letter}_norm"), by_head)?;
        at.rotate(net.b, normed, reach)
    };
    let projected = [project('q', heads)?, project('k', key_heads)?, project('v', key_heads)?];
    let mixed = at.attend(net.b, &name, projected, config.attention_scale, reach)?;
    let rows = net.merge_heads(mixed)?;
    net.linear(&format!("{name}.o_proj"), rows, config.width, config.output_bias)
}

pub fn feed_forward(config: &Config, net: &mut Net<'_>, index: usize, x: Value) -> Result<Value> {
    let Config { width, feed_forward_width: inner, feed_forward_bias: bias, .. } = *config;
    let name = format!("{}.mlp", config.layer_name(index));
    let gate = net.linear(&format!("{name}.gate_proj"), x, inner, bias)?;
    let up = net.linear(&format!("{name}.up_proj"), x, inner, bias)?;
    let gate = net.activate(&name, gate, config.activation)?;
    let gated = net.b.mul(gate, up)?;
    net.linear(&format!("{name}.down_proj"), gated, width, bias)
}
