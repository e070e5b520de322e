//! Ops that pick or replace parts of a tensor.

use anekit_base::Result;
use anekit_ir::{Builder, DType, Value};

use super::{Entry, generate, one, shape_from_rank, signed};
use crate::onnx::malformed;
use crate::onnx::node::{Node, resolve_axis};

pub const OPS: &[Entry] = &[
    one("Gather", gather),
    one("GatherElements", gather_elements),
    one("GatherND", |b, node| b.gather_nd(node.input(0)?, node.input(1)?, node.int("batch_dims", 0)?, false)),
    one("ScatterElements", |b, node| {
        b.scatter_along_axis(
            node.input(0)?,
            node.input(1)?,
            node.input(2)?,
            node.int("axis", 0)?,
            scatter_mode(node)?,
            false,
        )
    })
    .limits("the indices must span the other axes"),
    one("ScatterND", |b, node| {
        b.scatter_nd(node.input(0)?, node.input(1)?, node.input(2)?, scatter_mode(node)?, false)
    }),
    one("Slice", slice),
    one("Trilu", triangle),
];

fn scatter_mode(node: &Node<'_>) -> Result<&'static str> {
    let reduction = node.choice("reduction", &["none", "add", "mul", "max", "min"])?;
    Ok(if reduction == "none" { "update" } else { reduction })
}

/// Like [`Builder::narrowed`], but no positions at all give an empty constant.
pub fn run(b: &mut Builder, x: Value, axis: usize, begin: usize, size: usize) -> Result<Value> {
    let mut ty = b.ty(x).clone();
    ty.shape[axis] = size;
    if ty.count() == 0 { generate(b, ty.dtype, &ty.shape, |_| 0.0) } else { b.narrowed(x, axis, begin, size) }
}

fn gather(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let axis = node.axis(0, b.ty(x).rank())?;
    let Some(index) = b.constant(indices).and_then(|indices| indices.as_scalar()) else {
        return b.gather(x, indices, axis as isize, 0, false);
    };
    // One known position is a slice, which the engine can take.
    let shape = b.shape(x).to_vec();
    let picked = run(b, x, axis, anekit_ir::ops::gathered_position(index, shape[axis])?, 1)?;
    b.reshaped(picked, &[&shape[..axis], b.shape(indices), &shape[axis + 1..]].concat())
}

fn gather_elements(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (mut x, indices) = (node.input(0)?, node.input(1)?);
    let (shape, wanted) = (b.shape(x).to_vec(), shape_from_rank(b, indices, 1)?);
    let axis = node.axis(0, shape.len())?;
    // MIL wants the other axes to be equal; ONNX lets the indices be shorter.
    for (other, (&extent, &size)) in shape.iter().zip(&wanted).enumerate() {
        if other != axis && size < extent {
            x = run(b, x, other, 0, size)?;
        }
    }
    b.gather_along_axis(x, indices, axis as isize, false)
}

fn slice(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let mut x = node.input(0)?;
    let (starts, ends) = (node.required_ints(b, 1)?, node.required_ints(b, 2)?);
    let axes = node.known_ints(b, 3)?.unwrap_or_else(|| signed(0..starts.len()));
    let steps = node.known_ints(b, 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len()) || steps.contains(&0) {
        return Err(malformed("starts, ends, axes and steps must be equally long, and no step may be 0"));
    }
    let rank = b.ty(x).rank();
    for (index, &axis) in axes.iter().enumerate() {
        let axis = resolve_axis(axis, rank)?;
        let extent = b.shape(x)[axis] as isize;
        if extent == 0 {
            continue;
        }
        let step = steps[index].clamp(-extent, extent);
        let wrap = |position: isize| if position < 0 { position + extent } else { position };
        let (first, end) = match step {
            1.. => (wrap(starts[index]).clamp(0, extent), wrap(ends[index]).clamp(0, extent)),
            _ => (wrap(starts[index]).clamp(0, extent - 1), wrap(ends[index]).clamp(-1, extent - 1)),
        };
        let count = ((end - first + step - step.signum()) / step).max(0) as usize;
        x = if step == 1 || count <= 1 {
            run(b, x, axis, first as usize, count)?
        } else {
            let (mut begin, mut stop, mut stride) = (vec![0; rank], vec![0; rank], vec![1; rank]);
            let mut to_end = vec![true; rank];
            (begin[axis], stop[axis], stride[axis], to_end[axis]) = (first, end, step, end < 0);
            b.slice_by_index(x, &begin, &stop, &stride, &[], &to_end, &[])?
        };
    }
    Ok(x)
}

fn triangle(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let x = node.input(0)?;
    let shape = shape_from_rank(b, x, 2)?;
    let (plane, width) = (&shape[shape.len() - 2..], b.ty(x).width());
    let (diagonal, upper) = (node.known_scalar(b, 1)?.unwrap_or(0.0), node.flag("upper", true)?);
    let kept = generate(b, DType::Bool, plane, |index| {
        let offset = (index % width) as f64 - (index / width) as f64;
        f64::from(if upper { offset >= diagonal } else { offset <= diagonal })
    })?;
    let zero = b.scalar_like(x, 0.0);
    b.select(kept, x, zero)
}
