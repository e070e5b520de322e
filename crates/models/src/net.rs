//! What an architecture is written with. The same definition gives a decoder's programs, whose weights
//! are constants, and training's, whose weights are inputs.
//!
//! Activations are `[1, 1, tokens, width]`, and labels are the checkpoint's names.

use anekit_base::Result;
use anekit_ir::{Builder, DType, Tensor, Type, Value};

/// What a weight holds before training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Random,
    Zeros,
    Ones,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Identity,
    Silu,
    Gelu,
    GeluTanh,
    Relu,
    Sigmoid,
    Tanh,
}

impl Activation {
    /// By their names in transformers.
    pub const GELUS: [(&str, Self); 4] = [
        ("gelu_pytorch_tanh", Self::GeluTanh),
        ("gelu_new", Self::GeluTanh),
        ("gelu_fast", Self::GeluTanh),
        ("gelu", Self::Gelu),
    ];
}

/// How far back a layer's attention sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Whole,
    /// Only the model's sliding window, perhaps with rotary frequencies of its own.
    Window,
}

impl Reach {
    /// Which of `tokens` neighbours each one sees: 0 where it does, and -inf elsewhere.
    pub fn causal_mask(self, tokens: usize, window: Option<usize>) -> Tensor {
        let span = window.filter(|_| self == Self::Window).unwrap_or(tokens);
        let sees = |at: usize| (at / tokens).checked_sub(at % tokens).is_some_and(|back| back < span);
        let mask = (0..tokens * tokens).map(|at| if sees(at) { 0.0 } else { f64::NEG_INFINITY });
        Tensor::from_values(Type::new(DType::Fp32, &[1, 1, tokens, tokens]), mask)
    }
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
    fn rotate(&mut self, b: &mut Builder, x: Value, reach: Reach) -> Result<Value>;
    /// Causal attention, given queries, keys and values.
    fn attend(
        &mut self,
        b: &mut Builder,
        name: &str,
        heads: [Value; 3],
        scale: f32,
        reach: Reach,
    ) -> Result<Value>;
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
        if has_bias { self.add_bias(name, product) } else { Ok(product) }
    }

    /// With a bias, and a matrix that is stored as `[inputs, outputs]`.
    pub fn linear_inputs_first(&mut self, name: &str, x: Value, outputs: usize) -> Result<Value> {
        let shape = [self.b.ty(x).width(), outputs];
        let weight = self.weights.tensor(self.b, &format!("{name}.weight"), &shape, Start::Random)?;
        let product = self.b.label(name).matmul(x, weight, false, false)?;
        let product = self.weights.adapt(self.b, name, x, product)?;
        self.add_bias(name, product)
    }

    fn add_bias(&mut self, name: &str, x: Value) -> Result<Value> {
        let width = self.b.ty(x).width();
        let bias = self.weights.tensor(self.b, &format!("{name}.bias"), &[width], Start::Zeros)?;
        self.b.label(name).add(x, bias)
    }

    pub fn activate(&mut self, name: &str, x: Value, activation: Activation) -> Result<Value> {
        let b = self.b.label(name);
        match activation {
            Activation::Identity => Ok(x),
            Activation::Relu => b.relu(x),
            Activation::Sigmoid => b.sigmoid(x),
            Activation::Tanh => b.tanh(x),
            Activation::Silu => b.silu(x),
            Activation::Gelu => b.gelu(x, "EXACT"),
            Activation::GeluTanh => b.gelu(x, "TANH_APPROXIMATION"),
        }
    }

    pub fn rms_norm(&mut self, name: &str, x: Value, epsilon: f32) -> Result<Value> {
        let width = self.b.ty(x).width();
        let gain = self.weights.tensor(self.b, &format!("{name}.weight"), &[width], Start::Ones)?;
        self.b.label(name).rms_norm(x, &[3], Some(gain), epsilon)
    }

    pub fn layer_norm(&mut self, name: &str, x: Value, epsilon: f32) -> Result<Value> {
        let width = self.b.ty(x).width();
        let gain = self.weights.tensor(self.b, &format!("{name}.weight"), &[width], Start::Ones)?;
        let bias = self.weights.tensor(self.b, &format!("{name}.bias"), &[width], Start::Zeros)?;
        self.b.label(name).layer_norm(x, &[3], Some(gain), Some(bias), epsilon)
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
