//! Every op, declared once. Operand names and defaults are those of coremltools.

mod attention;
mod convolution;
mod declare;
mod elementwise;
mod layout;
mod norm;
mod product;
mod slicing;

use std::fmt;

use anekit_base::Result;

pub use self::convolution::Convolution;
use self::declare::{Argument, ops};
pub(crate) use self::elementwise::GELU_MODES;
pub use self::layout::permutation;
pub use self::product::Product;
pub use self::slicing::gathered_position;
use crate::Presence::{self, Flag, Int, Optional, Real, Text};
use crate::Semantics::{Binary, Compare, Reduce, Reshape, Unary, Windows};
use crate::{Builder, Schema, Slot, Tensor, Value};

ops! {
    /// The magnitude of each element.
    Abs abs(x: Value) = Unary(|x, _| x.abs());
    /// The arctangent.
    Atan atan(x: Value) = Unary(|x, _| x.atan());
    /// Rounds up.
    Ceil ceil(x: Value) = Unary(|x, _| x.ceil());
    /// Limits `x` to the range from `alpha` to `beta`.
    Clip clip(x: Value, alpha: f32, beta: f32) = Unary(|x, [alpha, beta]| elementwise::min(elementwise::max(x, alpha), beta));
    /// The cosine.
    Cos cos(x: Value) = Unary(|x, _| x.cos());
    /// The error function.
    Erf erf(x: Value) = Unary(|x, _| libm::erf(x));
    /// e to the power of `x`.
    Exp exp(x: Value) = Unary(|x, _| x.exp());
    /// Rounds down.
    Floor floor(x: Value) = Unary(|x, _| x.floor());
    /// The Gaussian error linear unit, exact or in one of two approximations.
    Gelu gelu(x: Value, mode: &str = Text("EXACT")) = Unary(elementwise::gelu);
    /// `1 / (x + epsilon)`.
    Inverse inverse(x: Value, epsilon: f32 = Real(1e-4)) = Unary(|x, [epsilon, _]| (x + epsilon).recip());
    /// `x`, times `alpha` where it is negative.
    LeakyRelu leaky_relu(x: Value, alpha: f32 = Real(0.01)) = Unary(|x, [alpha, _]| if x < 0.0 { alpha * x } else { x });
    /// The natural logarithm of `x + epsilon`.
    Log log(x: Value, epsilon: f32 = Real(1e-45)) = Unary(|x, [epsilon, _]| (x + epsilon).ln());
    /// `max(x, 0)`.
    Relu relu(x: Value) = Unary(|x, _| elementwise::max(x, 0.0));
    /// Rounds to the nearest integer, halves away from zero.
    Round round(x: Value) = Unary(|x, _| x.round());
    /// `1 / sqrt(x + epsilon)`.
    Rsqrt rsqrt(x: Value, epsilon: f32 = Real(1e-12)) = Unary(|x, [epsilon, _]| (x + epsilon).sqrt().recip());
    /// The logistic function.
    Sigmoid sigmoid(x: Value) = Unary(|x, _| elementwise::sigmoid(x));
    /// -1, 0 or 1.
    Sign sign(x: Value) = Unary(|x, _| if x == 0.0 { 0.0 } else { x.signum() });
    /// `x * sigmoid(x)`.
    Silu silu(x: Value) = Unary(|x, _| x * elementwise::sigmoid(x));
    /// The sine.
    Sin sin(x: Value) = Unary(|x, _| x.sin());
    /// `log(1 + exp(x))`.
    Softplus softplus(x: Value) = Unary(|x, _| x.max(0.0) + (-x.abs()).exp().ln_1p());
    /// `x / (1 + |x|)`.
    Softsign softsign(x: Value) = Unary(|x, _| x / (1.0 + x.abs()));
    /// The square root.
    Sqrt sqrt(x: Value) = Unary(|x, _| x.sqrt());
    /// `x * x`.
    Square square(x: Value) = Unary(|x, _| x * x);
    /// The hyperbolic tangent.
    Tanh tanh(x: Value) = Unary(|x, _| x.tanh());

    /// `x + y`.
    Add add(x: Value, y: Value) = Binary(|x, y| x + y);
    /// The larger of `x` and `y`.
    Maximum maximum(x: Value, y: Value) = Binary(elementwise::max);
    /// The smaller of `x` and `y`.
    Minimum minimum(x: Value, y: Value) = Binary(elementwise::min);
    /// `x * y`.
    Mul mul(x: Value, y: Value) = Binary(|x, y| x * y);
    /// `x` to the power of `y`.
    Pow pow(x: Value, y: Value) = Binary(f64::powf);
    /// `x / y`.
    RealDiv real_div(x: Value, y: Value) = Binary(|x, y| x / y);
    /// `x - y`.
    Sub sub(x: Value, y: Value) = Binary(|x, y| x - y);

    /// `x == y`.
    Equal equal(x: Value, y: Value) = Compare(|x, y| x == y);
    /// `x > y`.
    Greater greater(x: Value, y: Value) = Compare(|x, y| x > y);
    /// `x >= y`.
    GreaterEqual greater_equal(x: Value, y: Value) = Compare(|x, y| x >= y);
    /// `x < y`.
    Less less(x: Value, y: Value) = Compare(|x, y| x < y);
    /// `x <= y`.
    LessEqual less_equal(x: Value, y: Value) = Compare(|x, y| x <= y);
    /// `x != y`.
    NotEqual not_equal(x: Value, y: Value) = Compare(|x, y| x != y);
    /// `a` where `cond` holds, else `b`.
    Select select(cond: Value, a: Value, b: Value) = elementwise::SELECT;
    /// Converts to the element type named by `dtype`.
    Cast cast(x: Value, dtype: &str) = elementwise::CAST;

    /// The sum of magnitudes.
    ReduceL1Norm reduce_l1_norm(x: Value, axes: &[isize] = Optional, keep_dims: bool = Flag(false)) =
        Reduce(|xs| xs.iter().map(|x| x.abs()).sum());
    /// The Euclidean length.
    ReduceL2Norm reduce_l2_norm(x: Value, axes: &[isize] = Optional, keep_dims: bool = Flag(false)) =
        Reduce(|xs| norm::sum_of_squares(xs).sqrt());
    /// The largest element.
    ReduceMax reduce_max(x: Value, axes: &[isize] = Optional, keep_dims: bool = Flag(false)) =
        Reduce(norm::largest);
    /// The mean.
    ReduceMean reduce_mean(x: Value, axes: &[isize] = Optional, keep_dims: bool = Flag(false)) =
        Reduce(norm::mean);
    /// The smallest element.
    ReduceMin reduce_min(x: Value, axes: &[isize] = Optional, keep_dims: bool = Flag(false)) =
        Reduce(|xs| xs.iter().copied().fold(f64::INFINITY, elementwise::min));
    /// The sum.
    ReduceSum reduce_sum(x: Value, axes: &[isize] = Optional, keep_dims: bool = Flag(false)) =
        Reduce(|xs| xs.iter().sum());
    /// The sum of squares.
    ReduceSumSquare reduce_sum_square(x: Value, axes: &[isize] = Optional, keep_dims: bool = Flag(false)) =
        Reduce(norm::sum_of_squares);

    /// `exp(x)`, normalised to sum to 1 along `axis`. A row of -inf gives equal shares, not NaN.
    Softmax softmax(x: Value, axis: isize = Int(-1)) = norm::SOFTMAX;
    /// `(x - mean) / sqrt(variance + epsilon) * gamma + beta` over `axes`.
    LayerNorm layer_norm(
        x: Value, axes: &[isize] = Optional, gamma: Option<Value> = Optional, beta: Option<Value> = Optional,
        epsilon: f32 = Real(1e-5)
    ) = norm::LAYER_NORM;
    /// `x / sqrt(mean(x * x) + epsilon) * gamma` over `axes`. Not a MIL op.
    RmsNorm rms_norm(x: Value, axes: &[isize], gamma: Option<Value> = Optional, epsilon: f32) = norm::RMS_NORM;

    /// `x` unchanged.
    Identity identity(x: Value) = Reshape(|call| Ok(call.shape("x").into()));
    /// The same elements in a new shape. One extent may be -1, and 0 keeps the old extent.
    Reshape reshape(x: Value, shape: &[usize]) = Reshape(layout::reshape);
    /// Inserts axes of extent 1.
    ExpandDims expand_dims(x: Value, axes: &[isize]) = Reshape(layout::expand_dims);
    /// Removes axes of extent 1.
    Squeeze squeeze(x: Value, axes: &[isize] = Optional) = Reshape(layout::squeeze);
    /// Reorders the axes.
    Transpose transpose(x: Value, perm: &[usize]) = layout::TRANSPOSE;
    /// Joins tensors along an axis, end to end or interleaved.
    Concat concat(values: &[Value], axis: isize, interleave: bool = Flag(false)) = layout::CONCAT;
    /// Joins tensors along a new axis.
    Stack stack(values: &[Value], axis: isize) = layout::STACK;
    /// Repeats `x` along each axis.
    Tile tile(x: Value, reps: &[usize]) = layout::TILE;

    /// `size` positions of each axis from `begin`; a size of -1 takes the rest.
    SliceBySize slice_by_size(x: Value, begin: &[usize], size: &[usize]) = Windows(slicing::by_size);
    /// Slices as numpy does.
    SliceByIndex slice_by_index(
        x: Value, begin: &[isize], end: &[isize], stride: &[isize] = Optional, begin_mask: &[bool] = Optional,
        end_mask: &[bool] = Optional, squeeze_mask: &[bool] = Optional
    ) = Windows(slicing::by_index);
    /// Removes positions from both ends of the last two axes.
    Crop crop(x: Value, crop_height: &[usize], crop_width: &[usize]) = Windows(slicing::crop);
    /// Cuts an axis into equal parts, or parts of the given sizes.
    Split split(x: Value, axis: isize, num_splits: Option<isize> = Optional, split_sizes: &[usize] = Optional)
        -> Vec<Value> = Windows(slicing::split);
    /// The positions of `axis` that `indices` name.
    Gather gather(
        x: Value, indices: Value, axis: isize = Int(0), batch_dims: isize = Int(0),
        validate_indices: bool = Flag(false)
    ) = slicing::GATHER;

    /// The matrix product over the last two axes, broadcast over the others.
    Matmul matmul(x: Value, y: Value, transpose_x: bool = Flag(false), transpose_y: bool = Flag(false)) =
        product::MATMUL;
    /// `x` times the transpose of `weight`, plus `bias`.
    Linear linear(x: Value, weight: Value, bias: Option<Value> = Optional) = product::LINEAR;
    /// A convolution over one to three spatial axes.
    Conv conv(
        x: Value, weight: Value, bias: Option<Value> = Optional, strides: &[usize] = Optional,
        pad_type: &str = Text("valid"), pad: &[usize] = Optional, dilations: &[usize] = Optional,
        groups: isize = Int(1)
    ) = convolution::CONV;
    /// Integer weights as `(quantized_data - zero_point) * scale`.
    ConstexprAffineDequantize constexpr_affine_dequantize(
        quantized_data: Tensor, zero_point: Tensor, scale: Tensor, axis: isize
    ) = product::AFFINE_DEQUANTIZE;

    /// `softmax(query key^T / sqrt(width) + attn_mask) value`. A boolean mask keeps where it holds.
    ScaledDotProductAttention scaled_dot_product_attention(
        query: Value, key: Value, value: Value, attn_mask: Option<Value> = Optional
    ) = attention::SCALED_DOT_PRODUCT;
    /// Attention on `[batch, heads, length, width]` tensors, over keys and values that come in parts,
    /// each with an additive mask. Several query heads may share a key head. Not a MIL op.
    Attention attention(query: Value, keys: &[Value], values: &[Value], masks: &[Value] = Optional, scale: f32) =
        attention::ATTENTION;
}

impl Op {
    pub fn name(self) -> &'static str {
        self.schema().name
    }

    /// Whether the op is anekit's own. The compiler decomposes these, and MIL files cannot hold them.
    pub fn is_composite(self) -> bool {
        matches!(self, Op::RmsNorm | Op::Attention)
    }

    /// Whether the op describes compressed weights, which are fixed when compiling.
    pub fn is_constexpr(self) -> bool {
        self.name().starts_with("constexpr_")
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
