//! Finds norms that are spelt out with a square, which overflows fp16 from 256 up.
//!
//! ```text
//! x * rsqrt(mean(x * x) + epsilon)   ->   rms_norm(x, epsilon)
//! ```
//!
//! The square may also be `square` or `pow`, the mean a scaled sum, and the root a `pow` or a `sqrt`
//! that is divided by or inverted.

use anekit_base::Result;
use anekit_ir::{Call, Graph, Op, Shape, Value, rewrite};

use super::{made_by, one, signed};

pub fn fuse_norms(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, node| {
        let Some((x, axes, epsilon)) = norm(graph.call(node)) else { return Ok(None) };
        if graph.shape(x) != graph.shape(node.result()) {
            return Ok(None);
        }
        let x = rewriter.get(x);
        Ok(one(rewriter.new.rms_norm(x, &signed(&axes), None, epsilon as f32)?))
    })
}

/// The normalised tensor, the axes and epsilon.
fn norm(call: Call<'_>) -> Option<(Value, Shape, f64)> {
    let graph = call.graph;
    let candidates = match call.op {
        Op::Mul => vec![(call.value("x"), call.value("y"), -0.5), (call.value("y"), call.value("x"), -0.5)],
        Op::RealDiv => vec![(call.value("x"), call.value("y"), 0.5)],
        _ => return None,
    };
    candidates.into_iter().find_map(|(x, root, power)| {
        let (root, power) = inverted(graph, root).map_or((root, power), |root| (root, -power));
        let root = made_by(graph, root)?;
        let (radicand, epsilon) = match root.op {
            Op::Rsqrt if power < 0.0 => (root.value("x"), root.real("epsilon")),
            Op::Sqrt if power > 0.0 => (root.value("x"), 0.0),
            Op::Pow if root.constant("y")?.as_scalar()? == power => (root.value("x"), 0.0),
            _ => return None,
        };
        let (mean, added) = with_scalar(graph, radicand, Op::Add).unwrap_or((radicand, 0.0));
        let axes = mean_square_axes(graph, mean, x)?;
        let same_shape =
            graph.shape(radicand) == graph.shape(mean) && graph.ty(x).rank() == root.ty("x").rank();
        (same_shape && graph.ty(x).dtype.is_float() && epsilon + added >= 0.0).then_some((
            x,
            axes,
            epsilon + added,
        ))
    })
}

/// What `value` is the reciprocal of.
fn inverted(graph: &Graph, value: Value) -> Option<Value> {
    let call = made_by(graph, value)?;
    match call.op {
        Op::Inverse if call.real("epsilon") == 0.0 => Some(call.value("x")),
        Op::RealDiv if call.constant("x")?.as_scalar()? == 1.0 => Some(call.value("y")),
        _ => None,
    }
}

/// The axes over which `mean` is the mean of the squares of `x`.
fn mean_square_axes(graph: &Graph, mean: Value, x: Value) -> Option<Shape> {
    let (total, factor) = match made_by(graph, mean)? {
        call if call.op == Op::RealDiv => (call.value("x"), call.constant("y")?.as_scalar()?.recip()),
        _ => with_scalar(graph, mean, Op::Mul).unwrap_or((mean, 1.0)),
    };
    let reduction = made_by(graph, total)?;
    let of_squares = match reduction.op {
        Op::ReduceSumSquare => reduction.value("x") == x,
        Op::ReduceSum | Op::ReduceMean => {
            made_by(graph, reduction.value("x")).is_some_and(|square| is_square_of(square, x))
        }
        _ => false,
    };
    let axes = of_squares.then(|| reduction.axes().ok()).flatten().filter(|_| reduction.flag("keep_dims"))?;
    let count: usize = axes.iter().map(|&axis| graph.shape(x)[axis]).product();
    let weight = if reduction.op == Op::ReduceMean { factor } else { factor * count as f64 };
    // A factor of 1 / count that was stored in fp16 is off by its rounding.
    ((weight - 1.0).abs() < 5e-4).then_some(axes)
}

fn is_square_of(call: Call<'_>, x: Value) -> bool {
    match call.op {
        Op::Square => call.value("x") == x,
        Op::Mul => call.value("x") == x && call.value("y") == x,
        Op::Pow => {
            call.value("x") == x && call.constant("y").and_then(|power| power.as_scalar()) == Some(2.0)
        }
        _ => false,
    }
}

/// The other operand and the scalar, if `value` is a commutative `op` with a scalar constant.
fn with_scalar(graph: &Graph, value: Value, op: Op) -> Option<(Value, f64)> {
    let call = made_by(graph, value).filter(|call| call.op == op)?;
    [("x", "y"), ("y", "x")]
        .into_iter()
        .find_map(|(other, scalar)| Some((call.value(other), call.constant(scalar)?.as_scalar()?)))
}
