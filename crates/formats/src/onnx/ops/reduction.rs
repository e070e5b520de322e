//! Ops that fold or rank the elements along axes.

use anekit_base::Result;
use anekit_ir::{Builder, DType, Value};

use super::{Entry, cast, many, one, scaled, shape_from_rank, signed, with_scalar};
use crate::onnx::malformed;
use crate::onnx::node::{Node, resolve_axis};

pub const OPS: &[Entry] = &[
    one("ArgMax", |b, node| position(b, node, Builder::reduce_argmax)),
    one("ArgMin", |b, node| position(b, node, Builder::reduce_argmin)),
    one("CumSum", |b, node| {
        let axis = node.known_scalar(b, 1)?.ok_or_else(|| malformed("the axis is missing"))?;
        b.cumsum(node.input(0)?, axis as isize, node.flag("exclusive", false)?, node.flag("reverse", false)?)
    }),
    one("GlobalAveragePool", |b, node| global(b, node, Builder::reduce_mean)),
    one("GlobalMaxPool", |b, node| global(b, node, Builder::reduce_max)),
    one("ReduceL1", |b, node| reduce(b, node, Builder::reduce_l1_norm)),
    one("ReduceL2", |b, node| reduce(b, node, Builder::reduce_l2_norm)),
    one("ReduceLogSum", |b, node| reduce(b, node, Builder::reduce_sum).and_then(|sum| b.log(sum, 0.0))),
    one("ReduceLogSumExp", |b, node| reduce(b, node, Builder::reduce_log_sum_exp)),
    one("ReduceMax", |b, node| reduce(b, node, Builder::reduce_max)),
    one("ReduceMean", |b, node| reduce(b, node, Builder::reduce_mean)),
    one("ReduceMin", |b, node| reduce(b, node, Builder::reduce_min)),
    one("ReduceProd", |b, node| reduce(b, node, Builder::reduce_prod)),
    one("ReduceSum", |b, node| reduce(b, node, Builder::reduce_sum)),
    one("ReduceSumSquare", |b, node| reduce(b, node, Builder::reduce_sum_square)),
    many("TopK", top),
];

type Reduction = fn(&mut Builder, Value, &[isize], bool) -> Result<Value>;

fn reduce(b: &mut Builder, node: &Node<'_>, op: Reduction) -> Result<Value> {
    let (x, axes) = (node.input(0)?, node.moved_ints(b, "axes", 1)?.unwrap_or_default());
    let (keep, empty_is_none) = (node.flag("keepdims", true)?, node.flag("noop_with_empty_axes", false)?);
    let dtype = b.ty(x).dtype;
    let x = cast(b, x, if dtype == DType::Bool { DType::Int32 } else { dtype })?;
    let result = if axes.is_empty() && (empty_is_none || b.ty(x).rank() == 0) {
        // Each element alone is still squared, or loses its sign.
        let column = b.reshaped(x, &[b.shape(x), &[1]].concat())?;
        op(b, column, &[-1], false)?
    } else {
        op(b, x, &axes, keep)?
    };
    cast(b, result, dtype)
}

fn global(b: &mut Builder, node: &Node<'_>, op: Reduction) -> Result<Value> {
    let x = node.input(0)?;
    let axes = signed(2..shape_from_rank(b, x, 3)?.len());
    op(b, x, &axes, true)
}

fn position(
    b: &mut Builder,
    node: &Node<'_>,
    op: fn(&mut Builder, Value, isize, bool, &str) -> Result<Value>,
) -> Result<Value> {
    let x = node.input(0)?;
    let (axis, keep) = (node.axis(0, b.ty(x).rank())?, node.flag("keepdims", true)?);
    let found = if node.flag("select_last_index", false)? {
        let last = b.shape(x)[axis] as f64 - 1.0;
        let reversed = b.reverse(x, &[axis as isize])?;
        let back = op(b, reversed, axis as isize, keep, "int32").and_then(|found| scaled(b, found, -1.0))?;
        with_scalar(b, Builder::add, back, last)?
    } else {
        op(b, x, axis as isize, keep, "int32")?
    };
    cast(b, found, DType::Int64)
}

fn top(b: &mut Builder, node: &Node<'_>) -> Result<Vec<Value>> {
    node.ignore(&["sorted"]);
    let (x, count) = (node.input(0)?, node.known_scalar(b, 1)?.ok_or_else(|| malformed("K is missing"))?);
    let axis = resolve_axis(node.int("axis", -1)?, b.ty(x).rank())? as isize;
    let found = b.topk(x, count as isize, axis, !node.flag("largest", true)?, true, true, "int32")?;
    Ok(vec![found[0], cast(b, found[1], DType::Int64)?])
}
