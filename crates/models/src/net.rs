//! What an architecture is written with. The same definition gives a decoder's programs, whose weights
//! are constants, and training's, whose weights are inputs.
//!
//! Activations are `[1, 1, tokens, width]`, and labels are the checkpoint's names.

use anekit_base::Result;
use anekit_ir::{Builder, Value};

/// What a weight holds before training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Random,
    Zeros,
    Ones,
}

/// Where weights come from.
pub trait Weights {
    fn tensor(&mut self, b: &mut Builder, name: &str, shape: &[usize], start: Start) -> Result<Value>;

    /// Adds what an adapter makes of `x` to the `product` of the module `name`.
    fn adapt(&mut self, _b: &mut Builder, _name: &str, _x: Value, product: Value) -> Result<Value> {
        Ok(product)
    }
}

/// What a layer sees of the other tokens. Heads are `[sequences, heads, length, head width]`.
pub trait Positions {
    /// How many sequences the tokens are divided into.
    fn sequences(&self) -> usize;
    fn rotate(&mut self, b: &mut Builder, x: Value) -> Result<Value>;
    /// Causal attention, given queries, keys and values.
    fn attend(&mut self, b: &mut Builder, name: &str, heads: [Value; 3], scale: f32) -> Result<Value>;
}

pub struct Net<'a> {
    pub b: &'a mut Builder,
    pub weights: &'a mut dyn Weights,
}

impl Net<'_> {
    pub fn linear(&mut self, name: &str, x: Value, outputs: usize, has_bias: bool) -> Result<Value> {
        let shape = [outputs, self.b.ty(x).width()];
        let weight = self.weights.tensor(self.b, &format!("{name}.weight"), &shape, Start::Random)?;
        let product = self.b.label(name).linear(x, weight, None)?;
        let product = self.weights.adapt(self.b, name, x, product)?;
        if !has_bias {
            return Ok(product);
        }
        let bias = self.weights.tensor(self.b, &format!("{name}.bias"), &[outputs], Start::Zeros)?;
        self.b.label(name).add(product, bias)
    }

    pub fn rms_norm(&mut self, name: &str, x: Value, epsilon: f32) -> Result<Value> {
        let width = self.b.ty(x).width();
        let gain = self.weights.tensor(self.b, &format!("{name}.weight"), &[width], Start::Ones)?;
        self.b.label(name).rms_norm(x, &[3], Some(gain), epsilon)
    }

    pub fn split_heads(&mut self, rows: Value, sequences: usize, heads: usize) -> Result<Value> {
        let (tokens, width) = (self.b.shape(rows)[2], self.b.ty(rows).width());
        self.swap_middle_axes(rows, [sequences, tokens / sequences, heads, width / heads])
    }

    pub fn merge_heads(&mut self, by_head: Value) -> Result<Value> {
        let &[sequences, heads, length, width] = self.b.shape(by_head) else {
            unreachable!("heads have four axes")
        };
        let by_token = self.swap_middle_axes(by_head, [sequences, heads, length, width])?;
        self.b.reshaped(by_token, &[1, 1, sequences * length, heads * width])
    }

    /// `x` has any shape with the order of `shape`.
    fn swap_middle_axes(&mut self, x: Value, shape: [usize; 4]) -> Result<Value> {
        let [first, outer, inner, last] = shape;
        if outer == 1 || inner == 1 {
            return self.b.reshaped(x, &[first, inner, outer, last]);
        }
        let split = self.b.reshaped(x, &shape)?;
        self.b.transpose(split, &[0, 2, 1, 3])
    }
}
