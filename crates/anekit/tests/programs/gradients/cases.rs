//! One or more small functions for each op that has a gradient.

use anekit_base::Result;
use anekit_ir::{Builder, DType, Value};

use crate::support::data;

pub struct Case {
    pub name: &'static str,
    /// The inputs, whose elements lie between -2 and 2, apart from each other and from round numbers.
    pub shapes: &'static [&'static [usize]],
    pub body: fn(&mut Builder, &[Value]) -> Result<Value>,
}

macro_rules! cases {
    ($b:ident: $($($input:ident $shape:tt),+ => $body:expr;)*) => {
        &[$(Case {
            name: stringify!($($input $shape),+ => $body),
            shapes: &[$(&$shape),+],
            body: |$b, inputs| {
                let &[$($input),+] = inputs else { unreachable!("each shape has an input") };
                $body
            },
        }),*]
    };
}

fn constant(b: &mut Builder, dtype: DType, shape: &[usize], values: &[f64]) -> Value {
    b.add_constant(data(dtype, shape, values))
}

fn positive(b: &mut Builder, x: Value) -> Result<Value> {
    b.linear_activation(x, 0.5, 1.5)
}

fn small(b: &mut Builder, x: Value) -> Result<Value> {
    b.linear_activation(x, 0.375, 0.0)
}

fn causal(b: &mut Builder, dtype: DType) -> Value {
    let (keep, hide) = if dtype == DType::Bool { (1.0, 0.0) } else { (0.0, f64::NEG_INFINITY) };
    constant(b, dtype, &[2, 3], &[keep, keep, hide, keep, keep, keep])
}

/// The chip has every op of the gradients of these.
#[rustfmt::skip]
pub const ON_ENGINE: &[Case] = cases! { b:
    x [2, 8] => b.abs(x);
    x [2, 8] => b.clip(x, -1.0, 0.5);
    x [2, 8] => b.erf(x);
    x [2, 8] => b.exp(x);
    x [2, 8] => b.exp2(x);
    x [2, 8] => b.gelu(x, "EXACT");
    x [2, 8] => b.gelu(x, "TANH_APPROXIMATION");
    x [2, 8] => b.gelu(x, "SIGMOID_APPROXIMATION");
    x [2, 8] => b.leaky_relu(x, 0.3);
    x [2, 8] => b.relu(x);
    x [2, 8] => b.linear_activation(x, 4.0, 0.0).and_then(|x| b.relu6(x));
    x [2, 8] => b.sigmoid(x);
    x [2, 8] => b.sigmoid_hard(x, 0.5, 0.5);
    x [2, 8] => b.silu(x);
    x [2, 8] => b.softplus(x);
    x [2, 8] => b.softsign(x);
    x [2, 8] => b.square(x);
    x [2, 8] => b.tanh(x);
    x [2, 8] => b.scaled_tanh(x, 1.5, 0.7);
    x [2, 8] => b.threshold(x, 0.5);
    x [2, 8] => b.thresholded_relu(x, 0.5);
    x [2, 8] => b.clamped_relu(x, 0.25, 1.0);
    x [2, 8] => b.elu(x, 0.7);
    x [2, 8] => b.inverse(x, 3.0);
    x [2, 8] => b.log(x, 3.0);
    x [2, 8] => b.rsqrt(x, 3.0);
    x [2, 8] => positive(b, x).and_then(|x| b.sqrt(x));
    x [2, 8] => b.sign(x).and_then(|step| b.mul(step, x));
    x [2, 3, 4], a [3] => b.prelu(x, a);
    x [2, 3, 4], a [3], c [3] => b.softplus_parametric(x, a, c);

    x [2, 1, 4], y [3, 1] => b.add(x, y);
    x [4], y [2, 3, 1] => b.sub(x, y);
    x [2, 3], y [] => b.mul(x, y);
    x [2, 3] => b.mul(x, x);
    x [2, 1, 4], y [3, 4] => positive(b, y).and_then(|y| b.real_div(x, y));
    x [3, 4], y [4] => b.maximum(x, y);
    x [3, 1], y [3, 4] => b.minimum(x, y);
    x [2, 4] => { let two = b.scalar_like(x, 2.0); b.pow(x, two) };
    x [2, 4] => { let y = constant(b, DType::Fp32, &[4], &[0.0, 1.0, -0.5, 3.0]); positive(b, x).and_then(|x| b.pow(x, y)) };

    x [2, 3, 4] => b.reduce_sum(x, &[0, -1], false);
    x [2, 3, 4] => b.reduce_mean(x, &[1], true);
    x [2, 3, 4] => b.reduce_max(x, &[1], false);
    x [2, 3, 4] => b.reduce_min(x, &[], false);
    x [2, 3, 4] => b.reduce_l1_norm(x, &[2], true);
    x [2, 3, 4] => b.reduce_l2_norm(x, &[0, 1], false);
    x [2, 3, 4] => b.reduce_sum_square(x, &[-1], false);
    x [2, 3, 4] => positive(b, x).and_then(|x| b.reduce_log_sum(x, &[1], false));
    x [2, 3, 4], y [3, 1] => b.sub(x, y).and_then(|x| b.tanh(x)).and_then(|x| b.reduce_mean(x, &[], false));
    x [2, 3, 4], y [3, 1] => b.add(x, y).and_then(|x| b.reduce_sum(x, &[2], true));
    x [2, 3, 4] => b.softmax(x, 1);
    x [2, 3, 4], g [4] => b.rms_norm(x, &[-1], Some(g), 0.1);
    x [2, 3, 4] => b.rms_norm(x, &[0, 2], None, 0.0);
    x [2, 3, 4], g [3, 4], c [3, 4] => b.layer_norm(x, &[1, 2], Some(g), Some(c), 0.1);
    x [2, 3, 4], c [3] => b.layer_norm(x, &[1], None, Some(c), 1e-5);
    x [2, 3, 4], m [3], v [3], g [3], c [3] => b.batch_norm(x, m, v, Some(g), Some(c), 3.0);
    x [4, 3], g [3] => { let m = b.reduce_mean(x, &[0], false)?; b.batch_norm(x, m, g, Some(g), None, 3.0) };
    x [2, 2, 2, 3], g [2], c [2] => b.instance_norm(x, Some(g), Some(c), 1e-5);
    x [2, 2, 2, 3] => b.l2_norm(x, 1e-6);
    x [1, 4, 2, 2] => b.local_response_norm(x, 3, 0.5, 0.75, 1.0);

    x [2, 6] => b.reshape(x, &[3, 4]).and_then(|x| b.expand_dims(x, &[0])).and_then(|x| b.tanh(x));
    x [2, 1, 6] => b.squeeze(x, &[1]).and_then(|x| b.identity(x)).and_then(|x| b.flatten2d(x, 0)).and_then(|x| b.tanh(x));
    x [2, 3, 4] => b.transpose(x, &[1, 2, 0]);
    x [2, 3], y [2, 1] => b.concat(&[x, y, x], 1, false);
    x [2, 3], y [2, 3] => b.concat(&[x, y], 0, true);
    x [2, 3], y [2, 3] => b.stack(&[x, y], -1);
    x [2, 1, 3] => b.tile(x, &[2, 3, 2]);
    x [4, 5] => b.slice_by_size(x, &[1, 2], &[2, 2]);
    x [4, 5] => b.slice_by_index(x, &[1, 1], &[2, 4], &[], &[], &[], &[true, false]);
    x [2, 6] => b.split(x, 1, Some(3), &[]).and_then(|parts| b.mul(parts[2], parts[0]));
    x [6, 2] => { let (low, high) = (b.narrowed(x, 0, 0, 4)?, b.narrowed(x, 0, 2, 4)?); b.mul(low, high) };
    x [4, 2] => { let (one, same) = (b.narrowed(x, 0, 1, 1)?, b.narrowed(x, 0, 1, 1)?); b.mul(one, same).and_then(|y| b.mul(y, x)) };
    x [1, 4, 5] => b.crop(x, &[1, 0], &[1, 2]);
    x [2, 3] => b.pad(x, &[1, 0, 2, 1], "constant", 0.5);
    x [3, 4] => b.pad(x, &[1, 2, 2, 1], "reflect", 0.0);
    x [3, 4] => b.pad(x, &[2, 1], "replicate", 0.0);
    x [1, 8, 1, 2] => b.depth_to_space(x, 2);
    x [1, 2, 2, 4] => b.space_to_depth(x, 2);
    x [1, 2, 2, 3] => b.upsample_nearest_neighbor(x, 2.0, 3.0);
    x [1, 2, 2, 3] => b.upsample_bilinear(x, 2.0, 2.0, false, None);
    x [1, 2, 2, 3] => b.resize_nearest_neighbor(x, 3, 5);
    x [1, 2, 2, 3] => b.resize_bilinear(x, 3, 5, "DEFAULT");
    x [1, 2, 2, 3] => b.resize(x, &[4, 2], 2, "LINEAR", "UNALIGN_CORNERS");
    x [2, 4, 3] => { let at = constant(b, DType::Int32, &[2, 2], &[3.0, 0.0, -1.0, 1.0]); b.gather(x, at, 1, 0, false) };

    x [2, 3, 4], y [4, 5] => b.matmul(x, y, false, false);
    x [2, 4, 3], y [4, 5] => b.matmul(x, y, true, false);
    x [3, 4], y [2, 5, 4] => b.matmul(x, y, false, true);
    x [2, 1, 4, 3], y [3, 2, 4] => b.matmul(x, y, true, true);
    x [2, 3, 2, 4], y [2, 1, 4, 3] => b.matmul(x, y, false, false);
    x [4], y [2, 4, 3] => b.matmul(x, y, false, false);
    x [2, 3, 4], y [4] => b.matmul(x, y, false, false);
    x [4], y [4] => b.matmul(x, y, false, false);
    x [2, 3, 4], w [5, 4], c [5] => b.linear(x, w, Some(c));
    x [4], w [5, 4], c [5] => b.linear(x, w, Some(c));
    x [2, 3, 4], y [4, 3, 2] => b.einsum(&[x, y], "chw,whr->chr");
    q [2, 2, 2, 4], k [2, 2, 3, 4], v [2, 2, 3, 2] => b.scaled_dot_product_attention(q, k, v, None);
    q [4, 2, 4], k [2, 3, 4], v [2, 3, 2], m [2, 3] => b.scaled_dot_product_attention(q, k, v, Some(m));
    q [1, 2, 2, 4], k [1, 1, 3, 4] => { let m = causal(b, DType::Bool); b.scaled_dot_product_attention(q, k, k, Some(m)) };
    q [1, 2, 2, 4], k [1, 1, 3, 4] => { let m = causal(b, DType::Fp32); b.attention(q, &[k], &[k], &[m], 0.3) };
    q [1, 2, 2, 2], k [1, 1, 3, 2], l [1, 1, 2, 2], n [2] => { let m = causal(b, DType::Fp32); b.attention(q, &[k, l], &[k, l], &[m, n], 0.3) };

    x [2, 2, 4, 5], w [3, 2, 3, 2], c [3] => b.conv(x, w, Some(c), &[], "same", &[], &[], 1);
    x [2, 2, 6, 5], w [2, 2, 3, 2] => b.conv(x, w, None, &[2, 2], "valid", &[], &[], 1);
    x [1, 4, 5, 4], w [6, 2, 2, 2] => b.conv(x, w, None, &[1, 3], "custom", &[2, 1, 0, 3], &[2, 1], 2);
    x [2, 3, 2, 2], w [2, 3, 1, 1] => b.conv(x, w, None, &[], "valid", &[], &[], 1);
    x [2, 2, 7], w [4, 1, 3], c [4] => b.conv(x, w, Some(c), &[2], "custom", &[1, 1], &[], 2);
    x [2, 2, 2, 3], w [2, 3, 3, 2], c [3] => b.conv_transpose(x, w, Some(c), &[1, 1, 0, 1], &[], "custom", &[2, 2], &[], 1);
    x [1, 4, 3], w [4, 1, 2] => b.conv_transpose(x, w, None, &[], &[], "valid", &[3], &[2], 2);
    x [2, 2, 5, 4] => b.avg_pool(x, &[2, 2], &[2, 2], "valid", &[], false, false);
    x [1, 2, 5, 6] => b.avg_pool(x, &[3, 3], &[2, 2], "custom", &[1, 1, 1, 1], true, true);
    x [1, 2, 6] => b.avg_pool(x, &[3], &[2], "custom", &[1, 1], true, false);
    x [2, 2, 2, 3] => b.avg_pool(x, &[2, 3], &[], "valid", &[], false, false);
    x [2, 2, 4, 4] => b.max_pool(x, &[2, 2], &[2, 2], "valid", &[], false);
    x [2, 2, 5, 4] => b.max_pool(x, &[2, 2], &[2, 2], "valid", &[], false);
    x [1, 2, 5, 6] => b.max_pool(x, &[3, 3], &[2, 2], "custom", &[1, 1, 1, 1], true);
    x [1, 4, 6] => b.max_pool(x, &[2], &[1], "same", &[], false);
    x [2, 2, 2, 3] => b.max_pool(x, &[2, 3], &[], "valid", &[], false);
};

/// Some of the work of these stays on the host.
#[rustfmt::skip]
pub const ON_HOST: &[Case] = cases! { b:
    x [2, 8] => b.sin(x);
    x [2, 8] => b.cos(x);
    x [2, 8] => b.atan(x);
    x [2, 8] => b.sinh(x);
    x [2, 8] => b.cosh(x);
    x [2, 8] => small(b, x).and_then(|x| b.tan(x));
    x [2, 8] => small(b, x).and_then(|x| b.asin(x));
    x [2, 8] => small(b, x).and_then(|x| b.acos(x));
    x [2, 8] => small(b, x).and_then(|x| b.atanh(x));
    x [2, 4], y [4] => positive(b, x).and_then(|x| b.pow(x, y));
    x [2, 4], y [] => b.linear_activation(y, 0.01, 1.0).and_then(|y| b.r#mod(x, y));
    x [2, 8] => b.floor(x).and_then(|step| b.mul(step, x));
    x [2, 8] => b.ceil(x).and_then(|step| b.mul(step, x));
    x [2, 8] => b.round(x).and_then(|step| b.mul(step, x));
    x [2, 4] => { let one = b.scalar_like(x, 1.0); b.floor_div(x, one).and_then(|step| b.mul(step, x)) };
    x [3, 4], y [4] => b.greater(x, y).and_then(|cond| b.select(cond, x, y));
    x [3, 1], y [4] => { let cond = constant(b, DType::Bool, &[3, 4], &[1.0, 0.0, 0.0]); b.select(cond, x, y) };
    x [2, 4] => b.cast(x, "fp32").and_then(|x| b.tanh(x));
    x [2, 4] => b.cast(x, "int32").and_then(|whole| b.cast(whole, "fp32")).and_then(|step| b.mul(step, x));
    x [2, 3], y [] => b.fill_like(x, Some(y));
    y [] => b.fill(&[2, 3], Some(y));
    x [2, 3, 4] => b.reduce_log_sum_exp(x, &[1], false);
    x [2, 3, 4] => b.reduce_log_sum_exp(x, &[0, 2], true);
    x [3, 4] => b.cumsum(x, 1, true, false);
    x [3, 4] => b.reverse(x, &[1]);
    x [5, 8] => b.slice_by_index(x, &[0, 6], &[5, 0], &[2, -3], &[], &[], &[]);
    x [1, 8, 1, 2] => b.pixel_shuffle(x, 2);
    x [1, 2, 2, 4] => b.pixel_unshuffle(x, 2);
    x [4, 3], y [5, 4] => b.reduce_argmax(y, 1, false, "int32").and_then(|at| b.gather(x, at, 0, 0, false));
    x [3, 4] => b.argsort(x, 1, true).and_then(|at| b.gather_along_axis(x, at, 1, false));
    x [3, 4] => { let at = constant(b, DType::Int32, &[3, 2], &[2.0, 1.0, 0.0, 3.0]); b.gather_nd(x, at, 0, false) };
    x [1, 2, 3, 3, 3], w [2, 2, 2, 2, 2] => b.conv(x, w, None, &[], "same", &[], &[], 1);
    x [1, 1, 2, 3], w [1, 2, 2, 2] => b.conv_transpose(x, w, None, &[], &[1, 2, 7, 7], "valid", &[2, 2], &[], 1);
};
