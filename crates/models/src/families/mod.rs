//! The decoder architectures. Each file holds one: how its config reads, its names, and its layer.

mod gemma3;
mod gpt2;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
#[cfg(test)]
mod tests;

use anekit_base::Result;
use anekit_ir::Value;

use crate::config::{Config, Fields};
use crate::net::{Net, Positions};

pub const ALL: [&Family; 7] = [
    &llama::FAMILY,
    &mistral::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &gemma3::FAMILY,
    &gemma3::WITH_VISION,
    &gpt2::FAMILY,
];

type Layer = fn(&Config, &mut Net<'_>, &mut dyn Positions, usize, Value) -> Result<Value>;

#[derive(Debug)]
pub struct Family {
    /// As in `config.json`.
    pub model_type: &'static str,
    /// The class of transformers that generates text.
    pub class: &'static str,
    /// The token table's tensor.
    pub embedding: &'static str,
    /// The tensor of learned positions, which are added to the tokens' rows.
    pub positions: Option<&'static str>,
    /// What a layer's names start with, before its index.
    pub layers: &'static str,
    /// Whether the layers' matrices are stored as `[inputs, outputs]`.
    pub stores_inputs_first: bool,
    /// Whether all logits share an offset so large that fp16 would blur their differences.
    pub has_offset_logits: bool,
    /// How some checkpoints begin a name, and how we do. The first that fits counts.
    pub(crate) prefixes: &'static [[&'static str; 2]],
    /// The norms through which alone a layer adds to the stream, if it heeds [`Config::stream_scale`].
    pub(crate) stream_norms: &'static [&'static str],
    pub(crate) read: fn(Fields<'_>) -> Result<Config>,
    pub(crate) layer: Layer,
    pub(crate) final_norm: fn(&Config, &mut Net<'_>, Value) -> Result<Value>,
}

impl Config {
    pub fn embedding_name(&self) -> &'static str {
        self.family.embedding
    }

    pub fn head_name(&self) -> &'static str {
        "lm_head.weight"
    }

    pub fn layer_name(&self, index: usize) -> String {
        format!("{}{index}", self.family.layers)
    }

    pub fn layer(&self, net: &mut Net<'_>, at: &mut dyn Positions, index: usize, x: Value) -> Result<Value> {
        (self.family.layer)(self, net, at, index, x)
    }

    /// What lies between the last layer and the vocabulary head.
    pub fn final_norm(&self, net: &mut Net<'_>, x: Value) -> Result<Value> {
        (self.family.final_norm)(self, net, x)
    }
}
