//! Finds the ops that a product or a convolution can do itself, while its sums are still in the cache.

use std::collections::HashMap;

use anekit_base::Result;
use anekit_ir::{Call, DType, Graph, Node, Op, Type, Value};
use anekit_kernels::{Activation, Epilogue, Pool, View};

use super::{Planner, dense_floats};
use crate::Mode;
use crate::step::Place;

/// The operands of an [`Epilogue`].
#[derive(Clone, Copy, Default)]
pub struct Tail {
    /// The op's own bias, where it is the first value of the chip's accumulator.
    pub start: Option<Value>,
    pub scale: Option<Value>,
    pub bias: Option<Value>,
    pub residual: Option<Value>,
    pub activation: Option<Activation>,
    pub gate: Option<Value>,
}

/// What becomes of a node that is part of a fusion.
#[derive(Clone, Copy)]
pub enum Fused<'g> {
    /// A later node does its work.
    Absorbed,
    /// It ends the tail of this product or convolution, which runs in its place.
    Ends(&'g Node, Tail),
}

/// By each node's result.
pub fn fusions(graph: &Graph, mode: Mode) -> HashMap<Value, Fused<'_>> {
    let (uses, mut fused) = (graph.use_counts(), HashMap::new());
    for node in graph.nodes() {
        let call = graph.call(node);
        let operands: &[&str] = match node.op {
            Op::Add | Op::Mul => &["x", "y"],
            Op::Relu | Op::Relu6 | Op::Clip | Op::Gelu | Op::Silu => &["x"],
            _ => continue,
        };
        let extend = |(position, name): (usize, &&str)| {
            // The head whose result, or whose tail's so far, is read by this node alone.
            let sums = call.value(name);
            let (head, tail) = match (fused.get(&sums), graph.producer(sums)?) {
                _ if uses[sums.index()] != 1 || graph.ty(sums) != graph.ty(node.result()) => return None,
                (Some(&Fused::Ends(head, tail)), _) => (head, tail),
                (None, head) if takes_a_tail(graph.call(head)) => (head, Tail::of(graph.call(head), mode)),
                _ => return None,
            };
            let other = call.value(operands[operands.len() - 1 - position]);
            Some((sums, head, tail.extended(graph, mode, head, call, other)?))
        };
        if let Some((sums, head, tail)) = operands.iter().enumerate().find_map(extend) {
            fused.insert(sums, Fused::Absorbed);
            fused.insert(node.result(), Fused::Ends(head, tail));
        }
    }
    fused
}

fn takes_a_tail(call: Call<'_>) -> bool {
    match call.op {
        Op::Conv => call.ty("x").dtype.is_float() && call.int("groups") == 1,
        Op::Linear => call.ty("x").dtype.is_float(),
        Op::Matmul => call.ty("x").dtype.is_float() && call.ty("y").rank() > 1,
        _ => false,
    }
}

impl Tail {
    /// What the op itself does besides its sums.
    pub fn of(head: Call<'_>, mode: Mode) -> Self {
        let bias = (head.op != Op::Matmul).then(|| head.optional("bias")).flatten();
        match mode {
            Mode::Chip(_) if head.ty("x").dtype.is_float() => Self { start: bias, ..Self::default() },
            _ => Self { bias, ..Self::default() },
        }
    }

    /// With one more op, if it comes later in an epilogue than those so far.
    fn extended(self, graph: &Graph, mode: Mode, head: &Node, call: Call<'_>, other: Value) -> Option<Self> {
        let (sums, operand) = (graph.ty(head.result()), graph.ty(other));
        let steps =
            [self.bias.is_some(), self.residual.is_some(), self.activation.is_some(), self.gate.is_some()];
        let is_free_from = |step: usize| !steps[step..].contains(&true);
        // The axis of the result's columns, counted from the last.
        let back = if head.op == Op::Conv { sums.rank() - 2 } else { 0 };
        let columns = |ty: &Type| ty.shape.iter().nth_back(back).copied().unwrap_or(1);
        let is_row = columns(operand) == columns(sums) && operand.count() == columns(sums);
        let is_whole = operand.shape == sums.shape;
        // The chip's fault with a rounding times a scalar is left to the op's own step.
        let is_scalar = operand.count() == 1;
        match call.op {
            Op::Add if is_row && is_free_from(0) => Some(Self { bias: Some(other), ..self }),
            Op::Add if is_whole && is_free_from(1) => Some(Self { residual: Some(other), ..self }),
            Op::Mul
                if is_row
                    && is_free_from(0)
                    && self.scale.is_none()
                    && head.op == Op::Matmul
                    && !is_scalar =>
            {
                Some(Self { scale: Some(other), ..self })
            }
            Op::Mul if is_whole && is_free_from(3) && !is_scalar => Some(Self { gate: Some(other), ..self }),
            Op::Add | Op::Mul => None,
            _ if is_free_from(2) => Some(Self { activation: Some(activation(mode, call)?), ..self }),
            _ => None,
        }
    }
}

fn activation(mode: Mode, call: Call<'_>) -> Option<Activation> {
    let rounded = |value: f64| if mode == Mode::Float { value } else { DType::Fp16.round(value) } as f32;
    Some(match (call.op, call.parameters().ok()?.map(rounded)) {
        (Op::Relu, _) => Activation::Clamp([0.0, f32::INFINITY]),
        (Op::Relu6, _) => Activation::Clamp([0.0, 6.0]),
        (Op::Clip, bounds) => Activation::Clamp(bounds),
        _ if mode != Mode::Float => return None,
        (Op::Gelu, [0.0, _]) => Activation::Gelu,
        (Op::Gelu, [1.0, _]) => Activation::GeluTanh,
        (Op::Silu, _) => Activation::Silu,
        _ => return None,
    })
}

impl Planner<'_> {
    /// Adds a step whose kernel has an epilogue. Its result lies with its axes in `order`, if one is given.
    pub(super) fn compute_with_tail(
        &mut self,
        reads: impl IntoIterator<Item = Place>,
        (shape, order): (&[usize], Option<&[usize]>),
        tail: Tail,
        kernel: impl Fn(&mut Pool, &[View<'_>], Epilogue<'_>, &mut [f32]) + Send + Sync + 'static,
    ) -> Result<Place> {
        let mut reads: Vec<Place> = reads.into_iter().collect();
        let mut read = |value: Option<Value>, order: Option<&[usize]>| -> Result<Option<usize>> {
            let Some(value) = value else { return Ok(None) };
            let place = self.clean(value)?;
            let layout = order.map_or(place.layout.clone(), |order| place.layout.permuted(order));
            reads.push(self.dense(place.with(layout))?);
            Ok(Some(reads.len() - 1))
        };
        let (start, scale, bias, residual, gate) = (
            read(tail.start, None)?,
            read(tail.scale, None)?,
            read(tail.bias, None)?,
            read(tail.residual, order)?,
            read(tail.gate, order)?,
        );
        self.compute(reads, shape, move |pool, views, out| {
            let [start, scale, bias, residual, gate] =
                [start, scale, bias, residual, gate].map(|at| at.map(|at| dense_floats(&views[at])));
            kernel(
                pool,
                views,
                Epilogue { start, scale, bias, residual, activation: tail.activation, gate },
                out,
            );
        })
    }
}
