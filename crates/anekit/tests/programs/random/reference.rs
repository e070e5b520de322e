//! What a graph should give by the ops' definitions, with each result in fp32.

use std::collections::HashMap;

use anekit_ir::{Array, DType, Graph, Node, Op, Value};
use fastrand::Rng;

use super::graphs::Case;
use crate::support::{distance, peak};

pub type Arrays = HashMap<Value, Array>;

/// Adds a node's results to `known`. `disturb` gets each float that the op computes with or makes.
pub fn evaluate(graph: &Graph, node: &Node, known: &mut Arrays, disturb: &mut dyn FnMut(f64, Op) -> f64) {
    let mut disturb = |value, mut array: Array| {
        if graph.ty(value).dtype.is_float() {
            array.data.iter_mut().for_each(|element| *element = disturb(*element, node.op));
        }
        array
    };
    let operand = |value| match graph.constant(value) {
        Some(constant) => disturb(value, Array::from(&constant.to_tensor())),
        None => disturb(value, known[&value].clone()),
    };
    let results = graph.call(node).reference(&node.inputs().map(operand).collect::<Vec<_>>()).unwrap();
    known.extend(node.results.iter().zip(results).map(|(&value, array)| (value, disturb(value, array))));
}

fn outputs(Case { graph, inputs }: &Case, disturb: &mut dyn FnMut(f64, Op) -> f64) -> Vec<Vec<f64>> {
    let mut known: Arrays =
        graph.inputs().iter().map(|port| port.value).zip(inputs.iter().cloned()).collect();
    graph.nodes().iter().for_each(|node| evaluate(graph, node, &mut known, disturb));
    graph.outputs().iter().map(|port| known[&port.value].data.clone()).collect()
}

/// How far each output moves with fp32's own roundings: when there are none, and then when they fall otherwise.
fn spreads(case: &Case, exact: &[Vec<f64>]) -> Vec<f64> {
    let is_narrow = |node: &Node| node.op == Op::Cast && case.graph.ty(node.result()).dtype == DType::Fp16;
    // A cast to fp16 may or may not round.
    let step = if case.graph.nodes().iter().any(is_narrow) { 1e-3 } else { 1e-6 };
    let (mut spreads, mut random) = (vec![0.0; exact.len()], Rng::with_seed(0));
    for step in [0.0].into_iter().chain([step; 64]) {
        let moved = outputs(case, &mut |value, op| match value.abs() {
            // Activations give zero a little before fp32 has to, and PyTorch's GELU long before.
            ..1e-35 if step > 0.0 => 0.0,
            ..1e-7 if op == Op::Gelu && step > 0.0 => value * random.f64(),
            _ => value * (1.0 + step * (2.0 * random.f64() - 1.0)),
        });
        for (spread, (moved, exact)) in spreads.iter_mut().zip(moved.iter().zip(exact)) {
            *spread = distance(moved, exact).max(*spread);
        }
    }
    spreads
}

/// The first of `found` that is further from the definitions than `share` of its peak, and fp32's roundings.
pub fn objection(case: &Case, found: &[Vec<f64>], share: f64) -> Option<String> {
    let exact = outputs(case, &mut |value, _| DType::Fp32.round(value));
    let excess = |at: usize| {
        let allowed = match case.graph.ty(case.graph.outputs()[at].value).dtype {
            DType::Fp16 => (share + 1e-3) * peak(&exact[at]) + 6e-8,
            _ => (share + 1e-5) * peak(&exact[at]),
        };
        distance(&found[at], &exact[at]) - allowed
    };
    (0..exact.len()).find(|&at| excess(at) > 0.0)?;
    let spreads = spreads(case, &exact);
    let at = (0..exact.len()).find(|&at| excess(at) > 16.0 * spreads[at])?;
    let (name, off) = (&case.graph.outputs()[at].name, distance(&found[at], &exact[at]));
    Some(format!("{name} is off by {off:e}, and fp32 moves it by {:.1e}", spreads[at]))
}
