//! The common ops, as methods.

use anekit_ir::{Builder, Value as Inner};

use super::{Graph, Identity, Value};
use crate::{Error, Result};

macro_rules! elementwise {
    ($($(#[$doc:meta])* $name:ident($($operand:ident),+) = $op:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, $($operand: Value),+) -> Result<Value> {
            self.build(|b, graph| b.$op($(graph.own($operand)?),+))
        }
    )*};
}

/// Operands broadcast as in numpy, and a negative axis counts from the back.
impl Graph {
    elementwise! {
        /// `x + y`.
        add(x, y) = add;
        /// `x - y`.
        sub(x, y) = sub;
        /// `x * y`.
        mul(x, y) = mul;
        /// `x / y`.
        div(x, y) = real_div;
        /// `max(x, 0)`.
        relu(x) = relu;
        /// The logistic function.
        sigmoid(x) = sigmoid;
        /// `x * sigmoid(x)`.
        silu(x) = silu;
        /// The hyperbolic tangent.
        tanh(x) = tanh;
    }

    /// The Gaussian error linear unit, exact.
    pub fn gelu(&mut self, x: Value) -> Result<Value> {
        self.build(|b, graph| b.gelu(graph.own(x)?, "EXACT"))
    }

    /// `exp(x)`, normalised to sum to 1 along `axis`.
    pub fn softmax(&mut self, x: Value, axis: isize) -> Result<Value> {
        self.build(|b, graph| b.softmax(graph.own(x)?, axis))
    }

    /// The sum over `axes`, or over all if none is named. With `keep_dims` they stay, with extent 1.
    pub fn sum(&mut self, x: Value, axes: &[isize], keep_dims: bool) -> Result<Value> {
        self.build(|b, graph| b.reduce_sum(graph.own(x)?, axes, keep_dims))
    }

    /// As [`Graph::sum`], for the mean.
    pub fn mean(&mut self, x: Value, axes: &[isize], keep_dims: bool) -> Result<Value> {
        self.build(|b, graph| b.reduce_mean(graph.own(x)?, axes, keep_dims))
    }

    /// The matrix product over the last two axes.
    pub fn matmul(&mut self, x: Value, y: Value) -> Result<Value> {
        self.build(|b, graph| b.matmul(graph.own(x)?, graph.own(y)?, false, false))
    }

    /// `x` times the transpose of `weight`, which is `[outputs, inputs]`, plus `bias`.
    pub fn linear(&mut self, x: Value, weight: Value, bias: Option<Value>) -> Result<Value> {
        self.build(|b, graph| b.linear(graph.own(x)?, graph.own(weight)?, graph.optional(bias)?))
    }

    /// Convolves `[batch, inputs, ...]` with `[outputs, inputs, ...]`, after putting `padding` zeros at both
    /// ends of each spatial axis. For groups and dilations, use [`Graph::op`].
    pub fn conv(
        &mut self,
        x: Value,
        weight: Value,
        bias: Option<Value>,
        stride: usize,
        padding: usize,
    ) -> Result<Value> {
        let (strides, pads) =
            (self.per_spatial_axis(x, stride)?, self.per_spatial_axis(x, padding)?.repeat(2));
        self.build(|b, graph| {
            b.conv(
                graph.own(x)?,
                graph.own(weight)?,
                graph.optional(bias)?,
                &strides,
                "custom",
                &pads,
                &[],
                1,
            )
        })
    }

    /// The largest element of each window of `[batch, channels, ...]`, `size` long on each spatial axis.
    pub fn max_pool(&mut self, x: Value, size: usize, stride: usize) -> Result<Value> {
        let (sizes, strides) = (self.per_spatial_axis(x, size)?, self.per_spatial_axis(x, stride)?);
        self.build(|b, graph| b.max_pool(graph.own(x)?, &sizes, &strides, "valid", &[], false))
    }

    /// As [`Graph::max_pool`], for the mean.
    pub fn avg_pool(&mut self, x: Value, size: usize, stride: usize) -> Result<Value> {
        let (sizes, strides) = (self.per_spatial_axis(x, size)?, self.per_spatial_axis(x, stride)?);
        self.build(|b, graph| b.avg_pool(graph.own(x)?, &sizes, &strides, "valid", &[], false, false))
    }

    /// `(x - mean) / sqrt(variance + epsilon) * gain + bias` over the last axis.
    pub fn layer_norm(
        &mut self,
        x: Value,
        gain: Option<Value>,
        bias: Option<Value>,
        epsilon: f32,
    ) -> Result<Value> {
        self.build(|b, graph| {
            b.layer_norm(graph.own(x)?, &[-1], graph.optional(gain)?, graph.optional(bias)?, epsilon)
        })
    }

    /// `x / sqrt(mean(x * x) + epsilon) * gain` over the last axis.
    pub fn rms_norm(&mut self, x: Value, gain: Option<Value>, epsilon: f32) -> Result<Value> {
        self.build(|b, graph| b.rms_norm(graph.own(x)?, &[-1], graph.optional(gain)?, epsilon))
    }

    /// `softmax(query key^T / sqrt(width) + mask) value` on `[..., heads, length, width]`. Several query
    /// heads may share a key head. A boolean mask keeps where it holds.
    pub fn attention(
        &mut self,
        query: Value,
        key: Value,
        value: Value,
        mask: Option<Value>,
    ) -> Result<Value> {
        self.build(|b, graph| {
            let (query, key, value) = (graph.own(query)?, graph.own(key)?, graph.own(value)?);
            b.scaled_dot_product_attention(query, key, value, graph.optional(mask)?)
        })
    }

    /// The same elements in a new shape.
    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Result<Value> {
        self.build(|b, graph| b.reshape(graph.own(x)?, shape))
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of `x`.
    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        self.build(|b, graph| b.transpose(graph.own(x)?, order))
    }

    /// `size` positions of each axis, from `begin`.
    pub fn slice(&mut self, x: Value, begin: &[usize], size: &[usize]) -> Result<Value> {
        self.build(|b, graph| b.slice_by_size(graph.own(x)?, begin, size))
    }

    /// Joins values end to end along an axis.
    pub fn concat(&mut self, values: &[Value], axis: isize) -> Result<Value> {
        self.build(|b, graph| b.concat(&graph.own_all(values)?, axis, false))
    }

    /// The positions of `axis` that the integers `indices` name. On axis 0 it looks up embeddings.
    pub fn gather(&mut self, x: Value, indices: Value, axis: isize) -> Result<Value> {
        self.build(|b, graph| b.gather(graph.own(x)?, graph.own(indices)?, axis, 0, false))
    }

    fn build(&mut self, op: impl FnOnce(&mut Builder, Identity) -> Result<Inner>) -> Result<Value> {
        op(&mut self.builder, self.identity).map(|value| self.wrap(value))
    }

    fn per_spatial_axis(&self, x: Value, number: usize) -> Result<Vec<usize>> {
        match self.shape(x)? {
            [_, _, spatial @ ..] if !spatial.is_empty() => Ok(vec![number; spatial.len()]),
            shape => Err(Error::invalid(
                format!("the shape {shape:?} has no spatial axis"),
                "reshape it to [batch, channels, ...]",
            )),
        }
    }
}
