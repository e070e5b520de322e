//! Norms and activations with parameters for each channel, and other short compositions.

use anekit_base::Result;

use crate::call::mistake;
use crate::{Builder, Parts, Shape, Value};

/// The operand `x`, which must hold floats and have at least `rank` axes.
fn floats(parts: Parts<'_>, rank: usize) -> Result<Value> {
    match parts.call.ty("x") {
        x if x.dtype.is_float() && x.rank() >= rank => Ok(parts.value("x")),
        x => Err(mistake(format!("`x` is {x}, but must hold floats and have {rank} or more axes"))),
    }
}

/// The shape of one entry for each position of axis 1, to broadcast against `shape`.
pub fn channel_shape(shape: &[usize]) -> Shape {
    shape.iter().enumerate().map(|(axis, &extent)| if axis == 1 { extent } else { 1 }).collect()
}

/// An operand with one entry for each position of axis 1, shaped to broadcast against `x`.
fn per_channel(b: &mut Builder, parts: Parts<'_>, name: &str) -> Result<Value> {
    let (x, found) = (parts.call.shape("x"), parts.call.shape(name));
    if found != [x[1]] {
        return Err(mistake(format!("`{name}` has the shape {found:?}, but must have [{}]", x[1])));
    }
    b.reshaped(parts.value(name), &channel_shape(x))
}

/// `centred / sqrt(variance + epsilon) * gamma + beta`.
fn standardise(b: &mut Builder, parts: Parts<'_>, centred: Value, variance: Value) -> Result<Value> {
    let mut factor = b.rsqrt(variance, parts.call.real("epsilon") as f32)?;
    if parts.optional("gamma").is_some() {
        let gamma = per_channel(b, parts, "gamma")?;
        factor = b.mul(factor, gamma)?;
    }
    let scaled = b.mul(centred, factor)?;
    match parts.optional("beta") {
        Some(_) => per_channel(b, parts, "beta").and_then(|beta| b.add(scaled, beta)),
        None => Ok(scaled),
    }
}

pub fn batch_norm(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let x = floats(parts, 2)?;
    let (mean, variance) = (per_channel(b, parts, "mean")?, per_channel(b, parts, "variance")?);
    let centred = b.sub(x, mean)?;
    standardise(b, parts, centred, variance)
}

pub fn instance_norm(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let x = floats(parts, 3)?;
    let axes: Vec<isize> = (2..b.ty(x).rank() as isize).collect();
    let mean = b.reduce_mean(x, &axes, true)?;
    let centred = b.sub(x, mean)?;
    let squares = b.square(centred)?;
    let variance = b.reduce_mean(squares, &axes, true)?;
    standardise(b, parts, centred, variance)
}

pub fn l2_norm(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let x = floats(parts, 3)?;
    let squares = b.reduce_sum_square(x, &[-3, -2, -1], true)?;
    let factor = b.rsqrt(squares, parts.call.real("epsilon") as f32)?;
    b.mul(x, factor)
}

pub fn local_response_norm(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let (x, call) = (floats(parts, 3)?, parts.call);
    let (shape, size) = (call.shape("x"), call.sizes("size", 1)?[0]);
    let squares = b.square(x)?;
    let columns = b.reshape(squares, &[shape[0], 1, shape[1], shape[2..].iter().product()])?;
    let pad = [size / 2, (size - 1) / 2, 0, 0];
    let means = b.avg_pool(columns, &[size, 1], &[1, 1], "custom", &pad, false, false)?;
    let means = b.reshape(means, shape)?;
    let [alpha, beta, k] = ["alpha", "beta", "k"].map(|name| b.scalar_like(x, call.real(name)));
    let base = b.mul(means, alpha).and_then(|scaled| b.add(scaled, k))?;
    b.pow(base, beta).and_then(|divisor| b.real_div(x, divisor))
}

pub fn prelu(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let x = floats(parts, 2)?;
    let (alpha, zero) = (per_channel(b, parts, "alpha")?, b.scalar_like(x, 0.0));
    let negative = b.minimum(x, zero).and_then(|negative| b.mul(negative, alpha))?;
    b.relu(x).and_then(|positive| b.add(positive, negative))
}

pub fn softplus_parametric(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let x = floats(parts, 2)?;
    let (alpha, beta) = (per_channel(b, parts, "alpha")?, per_channel(b, parts, "beta")?);
    let soft = b.mul(x, beta).and_then(|scaled| b.softplus(scaled))?;
    b.mul(soft, alpha)
}

fn axes(parts: Parts<'_>) -> Result<Vec<isize>> {
    Ok(parts.call.axes()?.iter().map(|&axis| axis as isize).collect())
}

pub fn log_sum(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let sum = b.reduce_sum(floats(parts, 0)?, &axes(parts)?, parts.call.flag("keep_dims"))?;
    b.log(sum, 0.0)
}

pub fn log_sum_exp(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let (x, axes) = (floats(parts, 0)?, axes(parts)?);
    // A finite shift keeps a row of -inf from becoming NaN.
    let top = b.reduce_max(x, &axes, true).and_then(|top| b.clip(top, f32::MIN, f32::MAX))?;
    let powers = b.sub(x, top).and_then(|shifted| b.exp(shifted))?;
    let sum = b.reduce_sum(powers, &axes, parts.call.flag("keep_dims"))?;
    let shape = Shape::from(b.shape(sum));
    let top = b.reshaped(top, &shape)?;
    b.log(sum, 0.0).and_then(|log| b.add(log, top))
}

pub fn logical_not(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let no = b.scalar_like(parts.value("x"), 0.0);
    b.equal(parts.value("x"), no)
}
