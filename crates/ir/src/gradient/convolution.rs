//! Convolutions and pools.
//!
//! Patches are cut by a convolution with filters of zeros and ones, and put back by its transpose. That
//! is one op for any stride, dilation and padding, and needs no slice inside the last axis.

use anekit_base::Result;

use super::Step;
use super::arithmetic::signed;
use super::reductions::shared;
use crate::ops::{Convolution, Pooling};
use crate::{Array, Builder, Shape, Tensor, Value};

pub fn conv(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (call, conv) = (step.call, Convolution::of(step.call)?);
    give_bias(b, step, g)?;
    step.give("weight", || of_weight(b, &conv, call.value("x"), g, call.shape("weight")))?;
    give_transposed(b, step, &conv, g, call.value("weight"))
}

pub fn conv_transpose(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (call, conv) = (step.call, Convolution::transposed_by(step.call)?);
    give_bias(b, step, g)?;
    step.give("weight", || of_weight(b, &conv, g, call.value("x"), call.shape("weight")))?;
    step.give("x", || convolved(b, &conv, g, call.value("weight")))
}

pub fn avg_pool(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let pool = Pooling::of(step.call)?;
    let conv = windows(&pool, step.result_shape()[1]);
    if is_global(&pool) {
        return step.give("x", || b.times(g, (taps(&conv) as f64).recip()));
    }
    let shares = table(b, g, &pool.output, |index| {
        index.iter().enumerate().map(|(axis, &at)| pool.divisor(axis, at) as f64).product::<f64>().recip()
    });
    let ones = table(b, g, &[&[conv.groups, 1], &*conv.kernel].concat(), |_| 1.0);
    let g = b.mul(g, shares)?;
    give_transposed(b, step, &conv, g, ones)
}

/// Equal maxima in a window share its gradient.
pub fn max_pool(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (pool, x, shape) = (Pooling::of(step.call)?, step.call.value("x"), step.result_shape());
    if is_global(&pool) {
        let (winners, axes) = (b.is_same(x, step.result)?, signed(&Vec::from_iter(2..shape.len())));
        return step.give("x", || shared(b, g, winners, &axes));
    }
    let conv = windows(&pool, shape[1]);
    let (taps, positions) = (taps(&conv), conv.output.iter().product());
    let cutters = cutters(b, x, &conv);
    let patches = convolved(b, &conv, x, cutters)?;
    let by_tap = b.reshaped(patches, &[shape[0], shape[1], taps, positions])?;
    let winners = winners(b, &conv, by_tap)?;
    let g = b.reshaped(g, &[shape[0], shape[1], 1, positions])?;
    let shares = shared(b, g, winners, &[2])?;
    let shares = b.reshaped(shares, &Shape::from(b.shape(patches)))?;
    give_transposed(b, step, &conv, shares, cutters)
}

/// 1 at the largest taps of `patches`, which are `[batch, channels, taps, positions]`. Padding never wins.
fn winners(b: &mut Builder, conv: &Convolution, patches: Value) -> Result<Value> {
    // The maximum is taken again because the chip rounds the patches, which the pool did not read.
    let largest = |b: &mut Builder, patches: Value| {
        b.reduce_max(patches, &[2], true).and_then(|top| b.is_same(patches, top))
    };
    if pads(conv).iter().all(|&pad| pad == 0) {
        return largest(b, patches);
    }
    let rank = conv.kernel.len();
    let inside = table(b, patches, &[&*conv.kernel, &conv.output].concat(), |index| {
        f64::from((0..rank).all(|axis| conv.source(axis, index[rank + axis], index[axis]).is_some()))
    });
    let inside = b.reshaped(inside, &Shape::from(&b.shape(patches)[2..]))?;
    let (least, outside) = (b.reduce_min(patches, &[2], true)?, b.rest_of(1.0, inside)?);
    let filled = b.mul(least, outside).and_then(|filler| b.add(patches, filler))?;
    largest(b, filled).and_then(|winners| b.mul(winners, inside))
}

fn is_global(pool: &Pooling) -> bool {
    pool.kernel == pool.input && pool.pads.iter().all(|pad| *pad == [0, 0])
}

/// A convolution of each channel alone that has a pool's windows.
fn windows(pool: &Pooling, channels: usize) -> Convolution {
    let Pooling { input, kernel, strides, pads, output, .. } = pool.clone();
    let dilations = Shape::from_elem(1, kernel.len());
    Convolution { groups: channels, input, kernel, strides, dilations, pads, output }
}

fn taps(conv: &Convolution) -> usize {
    conv.kernel.iter().product()
}

/// The positions that the windows span on an axis, padding included.
fn span(conv: &Convolution, axis: usize) -> usize {
    (conv.output[axis] - 1) * conv.strides[axis] + (conv.kernel[axis] - 1) * conv.dilations[axis] + 1
}

/// The padding that the windows reach, before and after each axis.
fn pads(conv: &Convolution) -> Vec<usize> {
    let both = |(axis, &[before, _]): (usize, &[usize; 2])| {
        [before, span(conv, axis).saturating_sub(before + conv.input[axis])]
    };
    conv.pads.iter().enumerate().flat_map(both).collect()
}

/// A constant with the element type of `like`.
fn table(b: &mut Builder, like: Value, shape: &[usize], entry: impl FnMut(&[usize]) -> f64) -> Value {
    b.add_constant(Tensor::from_values(b.ty(like).with_shape(shape), Array::from_fn(shape, entry).data))
}

/// For each channel of `image` and each tap, a filter that reads only that tap.
fn cutters(b: &mut Builder, image: Value, conv: &Convolution) -> Value {
    let taps = taps(conv);
    let ty = b.ty(image).with_shape(&[&[b.shape(image)[1] * taps, 1], &*conv.kernel].concat());
    let entries = (0..ty.count()).map(|at| f64::from(at / taps % taps == at % taps));
    b.add_constant(Tensor::from_values(ty, entries))
}

fn convolved(b: &mut Builder, conv: &Convolution, image: Value, weight: Value) -> Result<Value> {
    let groups = (b.shape(image)[1] / b.shape(weight)[1]) as isize;
    let sums = b.conv(image, weight, None, &conv.strides, "custom", &pads(conv), &conv.dilations, groups)?;
    // A `conv_transpose` with a large `output_shape` leaves room for more windows than it had.
    (2..).zip(&conv.output).try_fold(sums, |sums, (axis, &extent)| b.narrowed(sums, axis, 0, extent))
}

/// Gives `x` the transposed convolution of `g`. Positions beyond the last window get nothing.
fn give_transposed(
    b: &mut Builder,
    step: &mut Step<'_>,
    conv: &Convolution,
    g: Value,
    weight: Value,
) -> Result<()> {
    let rank = conv.kernel.len();
    if step.wants("x") && (0..rank).all(|axis| span(conv, axis) > conv.pads[axis][0]) {
        let (pads, groups) = (pads(conv), conv.groups as isize);
        let block =
            b.conv_transpose(g, weight, None, &pads, &[], "custom", &conv.strides, &conv.dilations, groups)?;
        step.terms.add(step.call.value("x"), Some(Shape::from_elem(0, 2 + rank)), block);
    }
    Ok(())
}

/// Each sample's `sums` times its patches of `image`, added over the batch.
fn of_weight(
    b: &mut Builder,
    conv: &Convolution,
    image: Value,
    sums: Value,
    shape: &[usize],
) -> Result<Value> {
    let is_pointwise = taps(conv) == 1 && conv.input == conv.output && pads(conv).iter().all(|&pad| pad == 0);
    let patches = if is_pointwise {
        image
    } else {
        let cutters = cutters(b, image, conv);
        convolved(b, conv, image, cutters)?
    };
    let (batch, positions) = (b.shape(image)[0], conv.output.iter().product());
    let patches = b.reshaped(patches, &[batch, conv.groups, shape[1] * taps(conv), positions])?;
    let sums = b.reshaped(sums, &[batch, conv.groups, shape[0] / conv.groups, positions])?;
    let each = b.matmul(sums, patches, false, true)?;
    let total = if batch > 1 { b.reduce_sum(each, &[0], true)? } else { each };
    b.reshaped(total, shape)
}

fn give_bias(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let mut view = Shape::from_elem(1, step.result_shape().len());
    view[1] = step.result_shape()[1];
    step.give_viewed(b, "bias", &view, |_| Ok(g))
}
