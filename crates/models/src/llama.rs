//! The Llama architecture. Activations are `[1, 1, tokens, width]`, and labels are the checkpoint's names.

use std::path::Path;

use anekit_base::{Error, Result};
use anekit_ir::{Builder, Constant, DType, Tensor, Value};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::decoder::Stage;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

pub struct Llama {
    pub config: Config,
    weights: Checkpoint,
}

impl Llama {
    pub fn open(folder: &Path) -> Result<Self> {
        let (config, weights) = (Config::read(&folder.join("config.json"))?, Checkpoint::open(folder)?);
        // Running without these would give fluent nonsense.
        let left_out = [
            (true, format!("model.layers.{}.input_layernorm.weight", config.layers), "num_hidden_layers"),
            (!config.attention_bias, "model.layers.0.self_attn.q_proj.bias".into(), "attention_bias"),
            (!config.feed_forward_bias, "model.layers.0.mlp.gate_proj.bias".into(), "mlp_bias"),
        ];
        match left_out.iter().find(|(is_unused, name, _)| *is_unused && weights.has(name)) {
            Some((_, name, setting)) => Err(Error::invalid(
                format!("{}: the weights hold {name}, which {setting} leaves out", folder.display()),
                "check that config.json belongs to these weights",
            )),
            None => Ok(Self { config, weights }),
        }
    }

    pub fn embedding(&self) -> Result<Tensor> {
        self.vocabulary_matrix(EMBEDDING, HEAD)
    }

    /// With tied embeddings a checkpoint holds just one of the two matrices.
    fn vocabulary_matrix(&self, name: &str, twin: &str) -> Result<Tensor> {
        let borrows = self.config.ties_embeddings && !self.weights.has(name) && self.weights.has(twin);
        self.weights.tensor(if borrows { twin } else { name }, &[self.config.vocabulary, self.config.width])
    }

    pub fn layer(&self, b: &mut Builder, stage: &mut Stage, index: usize, x: Value) -> Result<Value> {
        let name = format!("model.layers.{index}");
        let normed = self.norm(b, &format!("{name}.input_layernorm"), x)?;
        let attended = self.attention(b, stage, &format!("{name}.self_attn"), normed)?;
        let x = b.label(format!("{name}.attention_residual")).add(x, attended)?;
        let normed = self.norm(b, &format!("{name}.post_attention_layernorm"), x)?;
        let transformed = self.feed_forward(b, &format!("{name}.mlp"), normed)?;
        b.label(format!("{name}.mlp_residual")).add(x, transformed)
    }

    pub fn head(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let normed = self.norm(b, "model.norm", x)?;
        let weight = constant(b, self.vocabulary_matrix(HEAD, EMBEDDING)?);
        b.label("lm_head").linear(normed, weight, None)
    }

    fn attention(&self, b: &mut Builder, stage: &mut Stage, name: &str, x: Value) -> Result<Value> {
        let Config { heads, key_heads, head_width, width, attention_bias: bias, .. } = self.config;
        let tokens = b.shape(x)[2];
        let mut project = |projection: &str, heads: usize, rotated: bool| {
            let rows = self.linear(b, &format!("{name}.{projection}"), x, heads * head_width, bias)?;
            let by_head = swap_heads_and_tokens(b, rows, [tokens, heads], head_width)?;
            if rotated { stage.rotate(b, by_head) } else { Ok(by_head) }
        };
        let queries = project("q_proj", heads, true)?;
        let (keys, values) = (project("k_proj", key_heads, true)?, project("v_proj", key_heads, false)?);
        let mixed = stage.attend(b, name, queries, keys, values, (head_width as f32).sqrt().recip())?;
        let by_token = swap_heads_and_tokens(b, mixed, [heads, tokens], head_width)?;
        let rows = b.reshaped(by_token, &[1, 1, tokens, heads * head_width])?;
        self.linear(b, &format!("{name}.o_proj"), rows, width, bias)
    }

    fn feed_forward(&self, b: &mut Builder, name: &str, x: Value) -> Result<Value> {
        let Config { width, feed_forward_width: inner, feed_forward_bias: bias, .. } = self.config;
        let gate = self.linear(b, &format!("{name}.gate_proj"), x, inner, bias)?;
        let up = self.linear(b, &format!("{name}.up_proj"), x, inner, bias)?;
        let gate = b.label(name).silu(gate)?;
        let gated = b.mul(gate, up)?;
        self.linear(b, &format!("{name}.down_proj"), gated, width, bias)
    }

    fn norm(&self, b: &mut Builder, name: &str, x: Value) -> Result<Value> {
        let gain = constant(b, self.weights.tensor(&format!("{name}.weight"), &[self.config.width])?);
        b.label(name).rms_norm(x, &[3], Some(gain), self.config.norm_epsilon)
    }

    fn linear(&self, b: &mut Builder, name: &str, x: Value, outputs: usize, has_bias: bool) -> Result<Value> {
        let weight = self.weights.tensor(&format!("{name}.weight"), &[outputs, b.ty(x).width()])?;
        let bias = has_bias.then(|| self.weights.tensor(&format!("{name}.bias"), &[outputs])).transpose()?;
        let (weight, bias) = (constant(b, weight), bias.map(|bias| constant(b, bias)));
        b.label(name).linear(x, weight, bias)
    }
}

/// An fp32 constant that stays in the checkpoint's own type in memory.
fn constant(b: &mut Builder, tensor: Tensor) -> Value {
    b.add_constant(Constant::from(tensor).with_dtype(DType::Fp32))
}

/// From `[1, outer, inner, width]`, in any shape with that order, to `[1, inner, outer, width]`.
fn swap_heads_and_tokens(
    b: &mut Builder,
    x: Value,
    [outer, inner]: [usize; 2],
    width: usize,
) -> Result<Value> {
    if outer == 1 || inner == 1 {
        return b.reshaped(x, &[1, inner, outer, width]);
    }
    let split = b.reshaped(x, &[1, outer, inner, width])?;
    b.transpose(split, &[0, 2, 1, 3])
}
