//! Ops that move elements without changing them.

use anekit_base::Result;

use super::Step;
use crate::ops::permutation;
use crate::{Builder, Op, Semantics, Shape, Value};

pub fn reshape(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let shape = step.call.shape("x");
    step.give("x", || b.reshaped(g, shape))
}

pub fn transpose(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let perm = permutation(step.call)?;
    let mut inverse = perm.clone();
    perm.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
    step.give("x", || b.transpose(g, &inverse))
}

pub fn fill(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (call, shape) = (step.call, step.result_shape());
    step.give("value", || b.summed_to(g, shape, &[]).and_then(|sum| b.reshaped(sum, call.shape("value"))))
}

/// The gradient of a slice is a block, which is joined with the others when all have arrived.
pub fn window(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let Semantics::Windows(windows) = step.call.op.schema().semantics else { unreachable!("it slices") };
    let mut window = windows(step.call)?.swap_remove(step.position);
    let mut g = b.reshaped(g, &window.size)?;
    for (axis, &size) in window.size.iter().enumerate().filter(|(_, size)| **size > 1) {
        let stride = window.step[axis].unsigned_abs();
        if window.step[axis] < 0 {
            g = b.reverse(g, &[axis as isize])?;
            window.begin[axis] -= (size - 1) * stride;
        }
        if stride > 1 {
            let mut turns = vec![b.zeros(b.ty(g).clone())?; stride];
            turns[0] = g;
            let spaced = b.concat(&turns, axis as isize, true)?;
            g = b.narrowed(spaced, axis, 0, (size - 1) * stride + 1)?;
        }
    }
    step.terms.add(step.call.value("x"), Some(window.begin), g);
    Ok(())
}

/// `concat` and `stack`.
pub fn join(b: &mut Builder, step: &mut Step<'_>, mut g: Value) -> Result<()> {
    let (call, mut shape) = (step.call, Shape::from(step.result_shape()));
    let (parts, mut axis) = (call.values("values"), call.axis(shape.len())?);
    let is_stack = call.op == Op::Stack || call.flag("interleave");
    if call.op == Op::Concat && is_stack {
        shape[axis] /= parts.len();
        axis += 1;
        shape.insert(axis, parts.len());
        g = b.reshaped(g, &shape)?;
    }
    let mut begin = 0;
    for &part in parts {
        let own = call.graph.shape(part);
        let size = if is_stack { 1 } else { own[axis] };
        if step.terms.wants(part) {
            let gradient = b.narrowed(g, axis, begin, size).and_then(|slice| b.reshaped(slice, own))?;
            step.terms.add(part, None, gradient);
        }
        begin += size;
    }
    Ok(())
}

pub fn tile(b: &mut Builder, step: &mut Step<'_>, mut g: Value) -> Result<()> {
    for (axis, &extent) in step.call.shape("x").iter().enumerate() {
        let mut shape = Shape::from(b.shape(g));
        let reps = std::mem::replace(&mut shape[axis], extent) / extent;
        if reps > 1 && extent == 1 {
            g = b.reduce_sum(g, &[axis as isize], true)?;
        } else if reps > 1 {
            shape.insert(axis, reps);
            g = b.reshaped(g, &shape).and_then(|copies| b.reduce_sum(copies, &[axis as isize], false))?;
        }
    }
    step.give("x", || Ok(g))
}

/// The shuffles whose inverse the engine has. Their parts have too many axes for it.
pub fn shuffle(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let call = step.call;
    step.give("x", || match call.op {
        Op::DepthToSpace => b.space_to_depth(g, call.int("block_size")),
        Op::SpaceToDepth => b.depth_to_space(g, call.int("block_size")),
        _ => b.pixel_shuffle(g, call.int("downscale_factor")),
    })
}
