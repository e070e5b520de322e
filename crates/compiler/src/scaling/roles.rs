//! How each op's result scales with its operands.

use anekit_ir::ops::Product;
use anekit_ir::{Call, Graph, Node, Op, Semantics, Value};

pub enum Role {
    /// Scaling all float operands scales the results alike.
    Follows,
    /// A product with a constant, which can absorb any change of scale.
    Weighted { carrier: Value, weight: Value },
    /// The result scales with `carrier`, and with `other` to the power of 1 or -1. `other` is left as
    /// it is unless `carrier` cannot do it all.
    Carries { carrier: Value, other: Value, power: i32 },
    /// A product of a value with itself.
    Square(Value),
    /// The input's scale cancels, and a constant gain sets the result's.
    Norm,
    /// The result scales with the values; the rest stays unscaled.
    Attention,
    /// Nothing may be scaled.
    Fixed,
}

pub fn role(graph: &Graph, node: &Node) -> Role {
    let call = graph.call(node);
    if !graph.ty(node.result()).dtype.is_float() {
        return Role::Fixed;
    }
    match (node.op, node.op.schema().semantics) {
        (_, Semantics::Reshape(_) | Semantics::Windows(_)) => Role::Follows,
        (
            Op::Add | Op::Sub | Op::Maximum | Op::Minimum | Op::Abs | Op::Relu | Op::LeakyRelu | Op::Select,
            _,
        ) => Role::Follows,
        (Op::Transpose | Op::Concat | Op::Tile | Op::Gather | Op::AvgPool | Op::MaxPool, _) => Role::Follows,
        (Op::DepthToSpace | Op::SpaceToDepth | Op::PixelShuffle, _) => Role::Follows,
        (Op::UpsampleNearestNeighbor | Op::UpsampleBilinear, _) => Role::Follows,
        (Op::Conv | Op::ConvTranspose, _) if call.optional("bias").is_some() => Role::Fixed,
        (op, Semantics::Reduce(_)) if op != Op::ReduceSumSquare => Role::Follows,
        (Op::Mul | Op::Matmul | Op::Conv | Op::ConvTranspose, _) => {
            let (x, y) = (
                call.value("x"),
                call.value(if matches!(node.op, Op::Mul | Op::Matmul) { "y" } else { "weight" }),
            );
            match (graph.constant(x), graph.constant(y)) {
                (None, Some(_)) => Role::Weighted { carrier: x, weight: y },
                (Some(_), None) => Role::Weighted { carrier: y, weight: x },
                (None, None) if x == y => Role::Square(x),
                (None, None) if is_activation(graph, x) => Role::Carries { carrier: y, other: x, power: 1 },
                (None, None) => Role::Carries { carrier: x, other: y, power: 1 },
                _ => Role::Fixed,
            }
        }
        (Op::RealDiv, _) if call.constant("x").is_none() && call.value("x") != call.value("y") => {
            Role::Carries { carrier: call.value("x"), other: call.value("y"), power: -1 }
        }
        (Op::RmsNorm, _) => Role::Norm,
        (Op::Attention, _) => Role::Attention,
        _ => Role::Fixed,
    }
}

/// Whether a value comes straight from a function that cannot be scaled.
fn is_activation(graph: &Graph, value: Value) -> bool {
    let is_fixed = |op: Op| op == Op::Softmax || matches!(op.schema().semantics, Semantics::Unary(_));
    graph.producer(value).is_some_and(|node| is_fixed(node.op))
}

/// For ops that add in the chip's accumulator, the number of terms in each sum.
pub fn accumulated_terms(call: Call<'_>) -> Option<usize> {
    match call.op {
        Op::Matmul => Product::of(call).ok().map(|product| product.k),
        Op::Conv => Some(call.shape("weight")[1..].iter().product()),
        Op::ConvTranspose => Some(call.ty("weight").count() / call.shape("weight")[1]),
        Op::Attention => Some(call.values("keys").iter().map(|&keys| call.graph.shape(keys)[2]).sum()),
        _ => None,
    }
}
