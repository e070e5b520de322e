//! Reverse-mode differentiation. A gradient is made of ordinary ops, so it compiles like any program.
//!
//! The rules suit the chip: masks are made with `sign`, borders with `concat`, products use their
//! transpose flags, and no activation is squared.

mod arithmetic;
mod binary;
mod convolution;
mod indexing;
mod layout;
mod parts;
mod products;
mod reductions;
mod step;
mod terms;
mod unary;

use anekit_base::{Error, Result};

use self::step::Step;
use self::terms::Terms;
use crate::{Builder, Graph, Node, Op, Semantics, Value};

/// Passes the gradient of an op's result on to its operands.
#[derive(Clone, Copy)]
enum Rule {
    /// Takes a gradient that may have 1 on axes along which it is the same.
    Broadcast(fn(&mut Builder, &mut Step<'_>, Value) -> Result<()>),
    /// Takes a gradient in the shape of the result.
    Full(fn(&mut Builder, &mut Step<'_>, Value) -> Result<()>),
    /// The op is constant wherever it is smooth.
    Flat,
}

fn rule(op: Op) -> Option<Rule> {
    use Rule::{Broadcast, Flat, Full};
    Some(match (op, op.schema().semantics) {
        (Op::Sign | Op::Floor | Op::Ceil | Op::Round | Op::FloorDiv, _) => Flat,
        (Op::LogicalNot | Op::Dequantize, _) => return None,
        (_, Semantics::Unary(_)) => Broadcast(unary::unary),
        (_, Semantics::Binary(_)) => Broadcast(binary::binary),
        (Op::Select, _) => Broadcast(binary::select),
        (Op::Cast, _) => Broadcast(unary::cast),
        (Op::Fill | Op::FillLike, _) => Broadcast(layout::fill),
        (Op::ReduceLogSumExp, _) | (_, Semantics::Reduce(_)) => Full(reductions::reduce),
        (Op::Softmax, _) => Full(reductions::softmax),
        (Op::RmsNorm | Op::LayerNorm, _) => Full(reductions::norm),
        (Op::Cumsum, _) => Full(reductions::cumsum),
        (_, Semantics::Reshape(_)) => Full(layout::reshape),
        (_, Semantics::Windows(_)) => Full(layout::window),
        (Op::Transpose, _) => Full(layout::transpose),
        (Op::Concat | Op::Stack, _) => Full(layout::join),
        (Op::Tile, _) => Full(layout::tile),
        (Op::DepthToSpace | Op::SpaceToDepth | Op::PixelUnshuffle, _) => Full(layout::shuffle),
        (Op::Gather | Op::GatherAlongAxis | Op::GatherNd, _) => Full(indexing::gather),
        (Op::Matmul | Op::Linear, _) => Full(products::matmul),
        (Op::Conv, _) => Full(convolution::conv),
        (Op::ConvTranspose, _) => Full(convolution::conv_transpose),
        (Op::AvgPool, _) => Full(convolution::avg_pool),
        (Op::MaxPool, _) => Full(convolution::max_pool),
        (Op::Attention | Op::ScaledDotProductAttention, _) => Full(parts::attention),
        (_, Semantics::Composed(_)) => Full(parts::composed),
        _ => return None,
    })
}

impl Op {
    /// Whether [`gradients`] can pass through the op.
    pub fn has_gradient(self) -> bool {
        rule(self).is_some()
    }
}

/// Appends the ops that give one gradient for each of `wrt`, in its shape; zeros if it has no influence.
///
/// Each seed is a value and the gradient that arrives at it, which is not itself differentiated. New ops
/// carry the label of the op that they differentiate. Integers and booleans pass no gradient on.
pub fn gradients(b: &mut Builder, seeds: &[(Value, Value)], wrt: &[Value]) -> Result<Vec<Value>> {
    check(b, seeds, wrt)?;
    let (label, folds) = (b.label.clone(), b.folds);
    let results = sweep(b.folding(true), 0, seeds, wrt).and_then(|found| {
        let whole = |(&value, gradient): (&Value, Option<Value>)| {
            let ty = b.ty(value).clone();
            match gradient {
                Some(gradient) => b.spread(gradient, &ty.shape),
                None => b.zeros(ty),
            }
        };
        wrt.iter().zip(found).map(whole).collect()
    });
    b.label(label).folding(folds);
    results
}

fn check(graph: &Graph, seeds: &[(Value, Value)], wrt: &[Value]) -> Result<()> {
    let values = seeds.iter().map(|seed| &seed.0).chain(wrt);
    if let Some(ty) = values.map(|&value| graph.ty(value)).find(|ty| !ty.dtype.is_float()) {
        return Err(Error::invalid(format!("{ty} has no gradient"), "differentiate floats only"));
    }
    // Ops on a constant may have been computed already, which leaves no path to follow.
    if wrt.iter().any(|&value| graph.constant(value).is_some()) {
        return Err(Error::invalid("a constant has no gradient", "make it an input"));
    }
    match seeds.iter().map(|&(value, seed)| (graph.ty(value), graph.ty(seed))).find(|(ty, seed)| ty != seed) {
        Some((ty, seed)) => Err(Error::invalid(
            format!("the gradient given for {ty} is {seed}"),
            "give it the type and shape of its value",
        )),
        None => Ok(()),
    }
}

/// Goes back through the nodes from `first` on. The gradients that it finds may need broadcasting.
fn sweep(
    b: &mut Builder,
    first: usize,
    seeds: &[(Value, Value)],
    wrt: &[Value],
) -> Result<Vec<Option<Value>>> {
    let forward = Graph::clone(b);
    let nodes = &forward.nodes()[first..];
    let mut terms = Terms::new(influenced(&forward, nodes, wrt));
    seeds.iter().for_each(|&(value, seed)| terms.add(value, None, seed));
    for node in nodes.iter().rev() {
        if !node.inputs().any(|input| terms.wants(input)) {
            continue;
        }
        b.label(node.label.clone());
        for (position, &result) in node.results.iter().enumerate() {
            let Some(gradient) = terms.total(b, result)? else { continue };
            let mut step = Step { call: forward.call(node), result, position, terms: &mut terms };
            match rule(node.op).ok_or_else(|| no_rule(node))? {
                Rule::Broadcast(rule) => rule(b, &mut step, gradient)?,
                Rule::Full(rule) => {
                    let gradient = b.spread(gradient, forward.shape(result))?;
                    rule(b, &mut step, gradient)?;
                }
                Rule::Flat => {}
            }
        }
    }
    wrt.iter().map(|&value| terms.total(b, value)).collect()
}

/// For each value, whether it changes smoothly with any of `wrt`.
fn influenced(graph: &Graph, nodes: &[Node], wrt: &[Value]) -> Vec<bool> {
    let mut influenced = vec![false; graph.value_count()];
    wrt.iter().for_each(|value| influenced[value.index()] = true);
    for node in nodes.iter().filter(|node| !matches!(rule(node.op), Some(Rule::Flat))) {
        if node.inputs().any(|input| influenced[input.index()]) {
            let floats = node.results.iter().filter(|&&result| graph.ty(result).dtype.is_float());
            floats.for_each(|result| influenced[result.index()] = true);
        }
    }
    influenced
}

fn no_rule(node: &Node) -> Error {
    let layer = if node.label.is_empty() { String::new() } else { format!(" `{}`", node.label) };
    Error::unsupported(
        format!("{}{layer} has no gradient", node.op),
        "express it with ops that have one; docs/ops.md marks them",
    )
}
