//! The Llama architecture.

use anekit_base::Result;
use anekit_ir::Value;

use crate::config::Config;
use crate::net::{Net, Positions};

impl Config {
    pub fn embedding_name(&self) -> &'static str {
        "model.embed_tokens.weight"
    }

    pub fn head_name(&self) -> &'static str {
        "lm_head.weight"
    }

    pub fn layer_name(&self, index: usize) -> String {
        format!("model.layers.{index}")
    }

    pub fn layer(&self, net: &mut Net<'_>, at: &mut dyn Positions, index: usize, x: Value) -> Result<Value> {
        let name = self.layer_name(index);
        let normed = net.rms_norm(&format!("{name}.input_layernorm"), x, self.norm_epsilon)?;
        let attended = self.attention(net, at, &format!("{name}.self_attn"), normed)?;
        let x = net.b.label(format!("{name}.attention_residual")).add(x, attended)?;
        let normed = net.rms_norm(&format!("{name}.post_attention_layernorm"), x, self.norm_epsilon)?;
        let transformed = self.feed_forward(net, &format!("{name}.mlp"), normed)?;
        net.b.label(format!("{name}.mlp_residual")).add(x, transformed)
    }

    /// What lies between the last layer and the vocabulary head.
    pub fn final_norm(&self, net: &mut Net<'_>, x: Value) -> Result<Value> {
        net.rms_norm("model.norm", x, self.norm_epsilon)
    }

    fn attention(&self, net: &mut Net<'_>, at: &mut dyn Positions, name: &str, x: Value) -> Result<Value> {
        let Self { heads, key_heads, head_width, width, attention_bias: bias, .. } = *self;
        let mut project = |projection: &str, heads: usize, rotated: bool| {
            let rows = net.linear(&format!("{name}.{projection}"), x, heads * head_width, bias)?;
            let by_head = net.split_heads(rows, at.sequences(), heads)?;
            if rotated { at.rotate(net.b, by_head) } else { Ok(by_head) }
        };
        let queries = project("q_proj", heads, true)?;
        let (keys, values) = (project("k_proj", key_heads, true)?, project("v_proj", key_heads, false)?);
        let mixed = at.attend(net.b, name, [queries, keys, values], (head_width as f32).sqrt().recip())?;
        let rows = net.merge_heads(mixed)?;
        net.linear(&format!("{name}.o_proj"), rows, width, bias)
    }

    fn feed_forward(&self, net: &mut Net<'_>, name: &str, x: Value) -> Result<Value> {
        let Self { width, feed_forward_width: inner, feed_forward_bias: bias, .. } = *self;
        let gate = net.linear(&format!("{name}.gate_proj"), x, inner, bias)?;
        let up = net.linear(&format!("{name}.up_proj"), x, inner, bias)?;
        let gate = net.b.label(name).silu(gate)?;
        let gated = net.b.mul(gate, up)?;
        net.linear(&format!("{name}.down_proj"), gated, width, bias)
    }
}
