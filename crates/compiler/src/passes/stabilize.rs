//! Gives stable forms to what would overflow or underflow between two ops.
//!
//! ```text
//! exp(x) / sum(exp(x))          ->  softmax(x)
//! log(softmax(x))               ->  s - log(sum(exp(s))), where s = x - max(x)
//! log(sum(exp(x)))              ->  max(x) + log(sum(exp(s)))
//! x / max(length(x), 1e-12)     ->  rms_norm(x) / sqrt(count)
//! ```

use anekit_base::Result;
use anekit_ir::{Builder, Call, Graph, Op, Shape, Value, rewrite};

use super::{made_by, one, signed};
use crate::precision::{SMALLEST_HELD, guard_of};

pub fn stabilize(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, node| {
        let call = graph.call(node);
        let result = match node.op {
            Op::RealDiv => {
                if let Some((x, axis)) = softmax(call) {
                    let x = rewriter.get(x);
                    rewriter.new.softmax(x, axis)?
                } else if let Some((axes, floor)) = unit_length(call) {
                    let count = axes.iter().map(|&axis| call.shape("x")[axis] as f64).product::<f64>();
                    let (x, b) = (rewriter.get(call.value("x")), &mut rewriter.new);
                    let factor = b.scalar_like(x, count.sqrt().recip());
                    b.rms_norm(x, &signed(&axes), None, (floor * floor / count) as f32)
                        .and_then(|x| b.mul(x, factor))?
                } else {
                    return Ok(None);
                }
            }
            // MIL's default epsilon is fp32's smallest number.
            Op::Log if call.real("epsilon") < f32::MIN_POSITIVE.into() => {
                match made_by(graph, call.value("x")) {
                    Some(shares) if shares.op == Op::Softmax => {
                        let (x, b) = (rewriter.get(shares.value("x")), &mut rewriter.new);
                        let [_, shifted, log] = log_sum_exp(b, x, &[shares.int("axis")])?;
                        b.sub(shifted, log)?
                    }
                    sum => {
                        let found = sum.and_then(sum_of_powers).filter(|(x, _)| !is_shifted(graph, *x));
                        let Some((x, axes)) = found else { return Ok(None) };
                        let (x, b) = (rewriter.get(x), &mut rewriter.new);
                        let [top, _, log] = log_sum_exp(b, x, &signed(&axes))?;
                        b.add(top, log).and_then(|total| b.reshaped(total, graph.shape(node.result())))?
                    }
                }
            }
            _ => return Ok(None),
        };
        Ok(one(result))
    })
}

/// The top of `x`, `x` less that, and the logarithm of the sum of its powers.
fn log_sum_exp(b: &mut Builder, x: Value, axes: &[isize]) -> Result<[Value; 3]> {
    // A finite shift keeps a row of -inf from becoming NaN.
    let top = b.reduce_max(x, axes, true).and_then(|top| b.clip(top, f32::MIN, f32::MAX))?;
    let shifted = b.sub(x, top)?;
    let sum = b.exp(shifted).and_then(|powers| b.reduce_sum(powers, axes, true))?;
    Ok([top, shifted, b.log(sum, 0.0)?])
}

fn is_shifted(graph: &Graph, x: Value) -> bool {
    let top =
        made_by(graph, x).filter(|call| call.op == Op::Sub).and_then(|call| made_by(graph, call.value("y")));
    top.is_some_and(|top| matches!(top.op, Op::ReduceMax | Op::Clip))
}

/// The `x` and the axes of `sum(exp(x))`.
fn sum_of_powers(sum: Call<'_>) -> Option<(Value, Shape)> {
    let powers = made_by(sum.graph, (sum.op == Op::ReduceSum).then(|| sum.value("x"))?)?;
    (powers.op == Op::Exp).then(|| Some((powers.value("x"), sum.axes().ok()?)))?
}

/// The op that made a quotient's divisor, before that was repeated to the quotient's shape.
fn divisor(quotient: Call<'_>) -> Option<Call<'_>> {
    let divisor = made_by(quotient.graph, quotient.value("y"))?;
    let is_repeated = divisor.op == Op::Tile && quotient.shape("y") == quotient.shape("x");
    if is_repeated { made_by(quotient.graph, divisor.value("x")) } else { Some(divisor) }
}

fn softmax(quotient: Call<'_>) -> Option<(Value, isize)> {
    let sum = divisor(quotient)?;
    let (x, axes) = sum_of_powers(sum)?;
    (sum.value("x") == quotient.value("x") && sum.flag("keep_dims") && axes.len() == 1)
        .then(|| (x, axes[0] as isize))
}

/// The axes and the least length of a division by the guarded length.
fn unit_length(quotient: Call<'_>) -> Option<(Shape, f64)> {
    let (length, floor) = guard_of(divisor(quotient)?).filter(|(_, floor)| *floor < SMALLEST_HELD)?;
    let length = made_by(quotient.graph, length).filter(|length| length.op == Op::ReduceL2Norm)?;
    let fits = length.value("x") == quotient.value("x") && length.flag("keep_dims");
    (fits && quotient.ty("y").rank() == quotient.ty("x").rank())
        .then(|| Some((length.axes().ok()?, floor)))?
}
