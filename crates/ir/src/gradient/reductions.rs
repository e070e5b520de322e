//! Reductions, softmax and the norms.

use anekit_base::Result;

use super::Step;
use super::arithmetic::signed;
use crate::{Builder, Op, Shape, Value};

pub fn reduce(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (call, result) = (step.call, step.result);
    let (x, axes, mut kept) = (call.value("x"), call.axes()?, Shape::from(call.shape("x")));
    let count: usize = axes.iter().map(|&axis| std::mem::replace(&mut kept[axis], 1)).product();
    let (g, axes) = (b.reshaped(g, &kept)?, signed(&axes));
    let slope = match call.op {
        Op::ReduceSum => return step.give("x", || Ok(g)),
        Op::ReduceMean => return step.give("x", || b.times(g, (count as f64).recip())),
        Op::ReduceSumSquare => return step.give("x", || b.times(g, 2.0).and_then(|g| b.mul(g, x))),
        Op::ReduceMax | Op::ReduceMin => {
            let winners = b.reshaped(result, &kept).and_then(|extreme| b.is_same(x, extreme))?;
            return step.give("x", || shared(b, g, winners, &axes));
        }
        Op::ReduceL1Norm => b.sign(x)?,
        Op::ReduceL2Norm => {
            // A length of 0 becomes 1, so that its gradient is 0.
            let length = b.reshaped(result, &kept)?;
            let filler = b.sign(length).and_then(|nonzero| b.rest_of(1.0, nonzero))?;
            b.add(length, filler).and_then(|length| b.real_div(x, length))?
        }
        Op::ReduceLogSumExp if axes.len() == 1 => b.softmax(x, axes[0])?,
        Op::ReduceLogSumExp => {
            let shifted = b.reshaped(result, &kept).and_then(|total| b.sub(x, total))?;
            b.exp(shifted)?
        }
        op => unreachable!("{op} needs a rule, and a case in the tests of gradients"),
    };
    step.give("x", || b.mul(g, slope))
}

/// Divides `g` equally among the positions along `axes` where `winners` is 1.
pub fn shared(b: &mut Builder, g: Value, winners: Value, axes: &[isize]) -> Result<Value> {
    let share = b.reduce_sum(winners, axes, true).and_then(|count| b.real_div(g, count))?;
    b.mul(share, winners)
}

pub fn cumsum(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let call = step.call;
    step.give("x", || b.cumsum(g, call.int("axis"), call.flag("exclusive"), !call.flag("reverse")))
}

pub fn softmax(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (shares, axis) = (step.result, step.call.axis(step.result_shape().len())? as isize);
    let mean = b.mul(g, shares).and_then(|weighted| b.reduce_sum(weighted, &[axis], true))?;
    step.give("x", || b.sub(g, mean).and_then(|excess| b.mul(excess, shares)))
}

/// With `unit = x / root` and `h = g * gamma`, `x` gets `(h - unit * mean(h * unit)) / root`.
pub fn norm(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (call, centres) = (step.call, step.call.op == Op::LayerNorm);
    let (axes, view) = (signed(&call.axes()?), call.norm_weight_shape()?);
    let centred = |b: &mut Builder, x: Value| match centres {
        true => b.reduce_mean(x, &axes, true).and_then(|mean| b.sub(x, mean)),
        false => Ok(x),
    };
    if centres {
        step.give_viewed(b, "beta", &view, |_| Ok(g))?;
    }
    if !step.wants("x") && !step.wants("gamma") {
        return Ok(());
    }
    let x = centred(b, call.value("x"))?;
    let root = root_mean_square(b, x, &axes, call.real("epsilon"))?;
    let unit = b.real_div(x, root)?;
    step.give_viewed(b, "gamma", &view, |b| b.mul(g, unit))?;
    step.give("x", || {
        let gained = |gamma| b.reshaped(gamma, &view).and_then(|gamma| b.mul(g, gamma));
        let h = call.optional("gamma").map_or(Ok(g), gained)?;
        let along = b.mul(h, unit).and_then(|terms| b.reduce_mean(terms, &axes, true))?;
        let across = b.mul(along, unit).and_then(|along| b.sub(h, along))?;
        centred(b, across).and_then(|across| b.real_div(across, root))
    })
}

/// `sqrt(mean(x^2) + epsilon)` from lengths, which never square in fp16. Epsilon is one more element.
fn root_mean_square(b: &mut Builder, x: Value, axes: &[isize], epsilon: f64) -> Result<Value> {
    let length = b.reduce_l2_norm(x, axes, true)?;
    let ty = b.ty(length).clone();
    let root = b.times(length, (ty.count() as f64 / b.ty(x).count() as f64).sqrt())?;
    let (Some(&axis), true) = (axes.last(), epsilon > 0.0) else { return Ok(root) };
    let floor = std::iter::repeat_n(epsilon.sqrt(), ty.count());
    let floor = b.add_constant(crate::Tensor::from_values(ty, floor));
    b.concat(&[root, floor], axis, false).and_then(|both| b.reduce_l2_norm(both, &[axis], true))
}
