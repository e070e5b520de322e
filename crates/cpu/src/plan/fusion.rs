//! Finds the ops that a convolution can do itself, while its sums are still in the cache.

use std::collections::HashMap;

use anekit_ir::{DType, Graph, Node, Op, Value};

use crate::Mode;

/// An `add` of a tensor of the same shape, then a `relu` or `clip`; either may be missing.
#[derive(Clone, Copy, Default)]
pub struct Tail {
    pub residual: Option<Value>,
    pub clamp: Option<[f32; 2]>,
}

/// What becomes of a node that is part of a fusion.
#[derive(Clone, Copy)]
pub enum Fused<'g> {
    /// A later node does its work.
    Absorbed,
    /// It ends the tail of this convolution, which runs in its place.
    Ends(&'g Node, Tail),
}

/// By each node's result.
pub fn fusions(graph: &Graph, mode: Mode) -> HashMap<Value, Fused<'_>> {
    let (uses, mut fused) = (graph.use_counts(), HashMap::new());
    for node in graph.nodes() {
        let call = graph.call(node);
        // The convolution whose result, or whose tail's so far, is read by this node alone.
        let open = |value: Value| match (fused.get(&value), graph.producer(value)) {
            _ if uses[value.index()] != 1 || !graph.ty(value).dtype.is_float() => None,
            (Some(Fused::Ends(conv, tail)), _) => Some((value, *conv, *tail)),
            (None, Some(conv)) if conv.op == Op::Conv && graph.call(conv).int("groups") == 1 => {
                Some((value, conv, Tail::default()))
            }
            _ => None,
        };
        let bound = |name: &str| if mode == Mode::Float { call.real(name) } else { DType::Fp16.round(call.real(name)) } as f32;
        let extended = match node.op {
            Op::Add if call.shape("x") == call.shape("y") => {
                [("x", "y"), ("y", "x")].into_iter().find_map(|(sums, other)| {
                    let (value, conv, _) = open(call.value(sums))
                        .filter(|(.., tail)| tail.residual.is_none() && tail.clamp.is_none())?;
                    Some((value, conv, Tail { residual: Some(call.value(other)), clamp: None }))
                })
            }
            Op::Relu | Op::Clip => {
                open(call.value("x")).filter(|(.., tail)| tail.clamp.is_none()).map(|(value, conv, tail)| {
                    let clamp = if node.op == Op::Relu {
                        [0.0, f32::INFINITY]
                    } else {
                        [bound("alpha"), bound("beta")]
                    };
                    (value, conv, Tail { clamp: Some(clamp), ..tail })
                })
            }
            _ => None,
        };
        if let Some((value, conv, tail)) = extended {
            fused.insert(value, Fused::Absorbed);
            fused.insert(node.result(), Fused::Ends(conv, tail));
        }
    }
    fused
}
