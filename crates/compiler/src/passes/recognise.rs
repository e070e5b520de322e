//! Finds the activations that exporters spell out, such as GELU through a cube, which overflows from 41 up.
//!
//! There are many ways to order and group their ops. So a stretch of smooth elementwise ops on one tensor is
//! known by its values, not by its form.

use std::collections::HashMap;

use anekit_base::Result;
use anekit_ir::{Builder, Graph, Node, Op, Semantics, Value, rewrite};

use super::one;

const POINTS: [f64; 14] = [-30.0, -9.0, -4.0, -2.7, -1.5, -0.7, -0.1, 0.2, 0.9, 1.7, 2.7, 4.5, 11.0, 30.0];
/// More than any spelling has ops.
const MOST_ROOTS: usize = 12;

type Curve = [f64; POINTS.len()];

#[derive(Clone, Copy)]
enum Known {
    /// An op, and its `mode` as [`anekit_ir::Call::parameters`] counts.
    Op(Op, u8),
    LogSigmoid,
}

const KNOWN: [Known; 6] = [
    Known::Op(Op::Gelu, 0),
    Known::Op(Op::Gelu, 1),
    Known::Op(Op::Silu, 0),
    Known::Op(Op::Sigmoid, 0),
    Known::Op(Op::Softplus, 0),
    Known::LogSigmoid,
];

impl Known {
    fn at(self, x: f64) -> f64 {
        match self {
            Self::LogSigmoid => -Self::Op(Op::Softplus, 0).at(-x),
            Self::Op(op, mode) => match op.schema().semantics {
                Semantics::Unary(function) => function(x, [mode.into(), 0.0]),
                _ => unreachable!("activations are unary"),
            },
        }
    }

    fn build(self, b: &mut Builder, x: Value) -> Result<Value> {
        match self {
            Self::Op(Op::Gelu, mode) => b.gelu(x, ["EXACT", "TANH_APPROXIMATION"][usize::from(mode)]),
            Self::Op(op, _) => Ok(b.apply(op, vec![anekit_ir::Operand::Value(x)])?[0]),
            Self::LogSigmoid => {
                let minus_one = b.scalar_like(x, -1.0);
                b.mul(x, minus_one).and_then(|x| b.softplus(x)).and_then(|y| b.mul(y, minus_one))
            }
        }
    }
}

/// There is room for constants that were stored in fp16, but not for an offset in the tails.
fn is_alike(found: &Curve, expected: &Curve) -> bool {
    let room = |at: usize| 5e-4 * expected[at].abs() + if POINTS[at].abs() < 10.0 { 5e-5 } else { 1e-12 };
    (0..POINTS.len()).all(|at| (found[at] - expected[at]).abs() <= room(at))
}

/// `node`'s result as a function of each tensor that it alone depends on, the nearest first.
fn curves_of(graph: &Graph, node: &Node, known: &HashMap<Value, Vec<(Value, Curve)>>) -> Vec<(Value, Curve)> {
    let is_smooth = matches!(
        node.op,
        Op::Add
            | Op::Sub
            | Op::Mul
            | Op::RealDiv
            | Op::Pow
            | Op::Square
            | Op::Inverse
            | Op::Exp
            | Op::Log
            | Op::Tanh
            | Op::Sigmoid
            | Op::Erf
            | Op::Softplus
    );
    let first = node.inputs().find(|&input| graph.constant(input).is_none());
    let Some(first) = first
        .filter(|&x| is_smooth && graph.ty(x).dtype.is_float() && graph.ty(x) == graph.ty(node.result()))
    else {
        return Vec::new();
    };
    let curve = |value: Value, root: Value| match graph.constant(value) {
        Some(constant) => Some([constant.as_scalar()?; POINTS.len()]),
        None if value == root => Some(POINTS),
        None => known.get(&value)?.iter().find(|(own, _)| *own == root).map(|(_, curve)| *curve),
    };
    let call = graph.call(node);
    let through = |root: Value| {
        let x = curve(call.value("x"), root)?;
        Some((
            root,
            match node.op.schema().semantics {
                Semantics::Unary(function) => {
                    call.parameters().ok().map(|given| x.map(|x| function(x, given)))?
                }
                Semantics::Binary(function) => {
                    curve(call.value("y"), root).map(|y| std::array::from_fn(|at| function(x[at], y[at])))?
                }
                _ => return None,
            },
        ))
    };
    let earlier = known.get(&first).into_iter().flatten().map(|(root, _)| *root);
    [first].into_iter().chain(earlier).filter_map(through).take(MOST_ROOTS).collect()
}

pub fn recognise_activations(graph: &Graph) -> Result<Graph> {
    let expected = KNOWN.map(|known| (known, POINTS.map(|x| known.at(x))));
    let (mut curves, mut readers) = (HashMap::new(), graph.use_counts());
    rewrite(graph, |rewriter, node| {
        let own = curves_of(graph, node, &curves);
        let found = own.iter().find_map(|(root, curve)| {
            expected.iter().find(|(_, expected)| is_alike(curve, expected)).map(|(known, _)| (*root, *known))
        });
        curves.insert(node.result(), own);
        for input in node.inputs() {
            readers[input.index()] -= 1;
            if readers[input.index()] == 0 {
                curves.remove(&input);
            }
        }
        let Some((root, known)) = found else { return Ok(None) };
        let x = rewriter.get(root);
        known.build(&mut rewriter.new, x).map(one)
    })
}
