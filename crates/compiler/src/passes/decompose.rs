//! Spells the composite ops, and products too large for the chip, in attested forms.

use std::collections::HashSet;

use anekit_base::Result;
use anekit_ir::{Call, Constant, Graph, Op, Rewriter, Tensor, Value};

use super::masked_scores::{Layer, MaskedScores};
use super::workarounds::workaround;
use super::{attention, signed, tiling};
use crate::Chip;

/// Also gives the values to watch: what became of `exposed`, and those that this pass adds.
/// `large_scores` are the results of the attention ops whose scores a plain mask may not outweigh.
pub fn decompose(
    graph: &Graph,
    chip: Chip,
    exposed: &[Value],
    large_scores: &HashSet<Value>,
) -> Result<(Graph, Vec<Value>)> {
    let mut rewriter = Rewriter::with_inputs(graph)?;
    let (mut watched, mut masks) = (Vec::new(), MaskedScores::default());
    for node in graph.nodes() {
        let call = graph.call(node);
        rewriter.new.label(node.label.clone());
        if let Some(result) = workaround(&mut rewriter, node, chip, &mut watched)? {
            rewriter.set(node.result(), result);
            continue;
        }
        let result = match node.op {
            Op::RmsNorm => rms_norm(&mut rewriter, call, &mut watched)?,
            Op::Attention => {
                let has_large_scores = large_scores.contains(&node.result());
                let mut layer = Layer { label: &node.label, has_large_scores, watched: &mut watched };
                attention::decompose(&mut rewriter, call, &mut |b, scores, mask| {
                    masks.masked(b, &mut layer, scores, mask)
                })?
            }
            // Unlike `silu` itself, this form has run on every route.
            Op::Silu => {
                let x = rewriter.get(call.value("x"));
                let gate = rewriter.new.sigmoid(x)?;
                rewriter.new.mul(x, gate)?
            }
            Op::Matmul => tiling::matmul(&mut rewriter, call, chip, &mut watched)?,
            _ => {
                rewriter.copy(node)?;
                continue;
            }
        };
        rewriter.set(node.result(), result);
    }
    watched.extend(rewriter.get_all(exposed));
    Ok((rewriter.finish_keeping(&watched)?, watched))
}

/// Divides by the row's length, and never squares. Epsilon joins the length as one more element:
///
/// ```text
/// x / sqrt(mean(x^2) + e) = x / length(length(x), sqrt(count * e)) * sqrt(count)
/// ```
fn rms_norm(rewriter: &mut Rewriter<'_>, call: Call<'_>, watched: &mut Vec<Value>) -> Result<Value> {
    let (x, axes, shape) = (rewriter.get(call.value("x")), signed(&call.axes()?), call.norm_weight_shape()?);
    let gamma = call.optional("gamma").map(|gamma| rewriter.get(gamma));
    let (builder, count) = (&mut rewriter.new, shape.iter().product::<usize>() as f64);

    let (mut length, floor) =
        (builder.reduce_l2_norm(x, &axes, true)?, (count * call.real("epsilon")).sqrt());
    if let (Some(&axis), true) = (axes.last(), floor > 0.0) {
        let ty = builder.ty(length).clone();
        let floors =
            builder.add_constant(Tensor::from_values(ty.clone(), std::iter::repeat_n(floor, ty.count())));
        let both = builder.concat(&[length, floors], axis, false)?;
        length = builder.reduce_l2_norm(both, &[axis], true)?;
    }
    watched.push(length);

    if let Some(gain) = gamma.and_then(|gamma| builder.constant(gamma)) {
        let mut gain = gain.scaled(count.sqrt() as f32).reshaped(&shape)?;
        if let Some(factor) = early_gain(floor, &gain) {
            let reciprocal = builder.scalar_like(x, factor.recip());
            (length, gain) = (builder.mul(length, reciprocal)?, gain.scaled(factor.recip() as f32));
        }
        let (unit, gain) = (builder.real_div(x, length)?, builder.add_constant(gain));
        return builder.mul(unit, gain);
    }
    let unit = builder.real_div(x, length)?;
    let root = builder.scalar_like(x, count.sqrt());
    let normed = builder.mul(unit, root)?;
    let Some(gamma) = gamma else { return Ok(normed) };
    let gain = builder.reshaped(gamma, &shape)?;
    let result = builder.mul(normed, gain)?;
    watched.push(result);
    Ok(result)
}

/// The power of two to take from a norm's gain and apply in its division. Where epsilon far outweighs the
/// row, the quotient would otherwise be subnormal. Only a `floor` of 1 or more keeps the divisor normal.
fn early_gain(floor: f64, gain: &Constant) -> Option<f64> {
    /// With this, the divisor stays a normal number and the quotient finite.
    const MOST: f64 = 16384.0;
    let peak =
        (floor >= 1.0).then(|| gain.to_tensor().values().fold(0.0, |peak, gain| gain.abs().max(peak)))?;
    (peak >= 2.0).then(|| peak.min(MOST).log2().floor().exp2())
}
