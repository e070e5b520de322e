//! Which nodes the provider takes, and in which pieces.

use std::collections::{BTreeMap, HashMap};

use anekit_base::{Error, Result};
use anekit_formats::onnx::{self, proto};
use anekit_ir::DType;

use crate::graph::Read;

/// What the names of the ops with sums of products have in them.
const PRODUCTS: [&str; 8] = ["Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN"];

pub struct Candidate {
    pub reads: Vec<String>,
    pub gives: Vec<String>,
    /// Whether it has products, or why it is declined.
    pub verdict: Result<bool>,
}

fn declined(cause: impl Into<String>) -> Error {
    Error::unsupported(cause, "leave it to ONNX Runtime")
}

/// Gives a [`Candidate::verdict`].
pub fn judge(read: &Read, opset: i64) -> Result<bool> {
    let op = read.node.op_type.as_str();
    if matches!(op, "Loop" | "Scan") {
        return Err(declined("a loop would be unrolled, so only its body is taken"));
    } else if op.starts_with("Random") || matches!(op, "Bernoulli" | "Multinomial") {
        return Err(declined("its random numbers would differ from ONNX Runtime's"));
    }
    for value in read.variables.iter().chain(&read.outputs) {
        match onnx::dtype_of(value)? {
            DType::Fp64 => return Err(declined("float64 would lose precision")),
            // ONNX Runtime may have to hold any value, as a piece's input or output.
            dtype if dtype.bits() < 8 => return Err(declined(format!("only constants may be {dtype}"))),
            _ => {}
        }
    }
    if op == "If" {
        return read
            .inner
            .iter()
            .try_fold(false, |has_products, inner| Ok(has_products | judge(inner, opset)?));
    }
    let (node, initializer, input) =
        (vec![read.node.clone()], read.constants.clone(), read.variables.clone());
    onnx::try_out(
        proto::Graph { node, initializer, input, output: read.outputs.clone(), ..Default::default() },
        opset,
    )?;
    Ok(PRODUCTS.iter().any(|part| op.contains(part)))
}

/// The fewest groups that no path leaves and enters again. `nodes` are in an order in which they can run.
/// A group without products is declined, unless it is the whole graph: it would cost more to hand over than to run.
pub fn groups(nodes: &mut [Candidate]) -> Vec<Vec<usize>> {
    let turns = turns(nodes);
    let mut groups = BTreeMap::<usize, Vec<usize>>::new();
    for index in (0..nodes.len()).filter(|&index| nodes[index].verdict.is_ok()) {
        groups.entry(turns[index]).or_default().push(index);
    }
    let is_worthwhile = |group: &Vec<usize>| {
        group.len() == nodes.len() || group.iter().any(|&index| matches!(nodes[index].verdict, Ok(true)))
    };
    let (taken, light): (Vec<_>, Vec<_>) = groups.into_values().partition(is_worthwhile);
    for index in light.concat() {
        nodes[index].verdict = Err(declined("the piece around it has too little work for the engine"));
    }
    taken
}

/// The provider has the even turns, and ONNX Runtime the odd ones. A node runs as early as it can.
fn turns(nodes: &[Candidate]) -> Vec<usize> {
    let producers: HashMap<&String, usize> = nodes
        .iter()
        .enumerate()
        .flat_map(|(index, node)| node.gives.iter().map(move |name| (name, index)))
        .collect();
    let sources = |index: usize| nodes[index].reads.iter().map(|name| producers.get(name).copied());
    let (mut turns, mut is_fixed) = (vec![0; nodes.len()], vec![false; nodes.len()]);
    for (index, node) in nodes.iter().enumerate() {
        let earliest = sources(index).flatten().map(|source| turns[source]).max().unwrap_or(0);
        turns[index] = earliest + (earliest + usize::from(node.verdict.is_err())) % 2;
        is_fixed[index] = node.verdict.is_ok()
            && sources(index).all(|source| source.is_some_and(|source| is_fixed[source]));
    }
    // What follows from constants, as dequantized weights do, waits for its first reader and stays a constant there.
    let mut latest = vec![usize::MAX; nodes.len()];
    for index in (0..nodes.len()).rev() {
        if is_fixed[index] && latest[index] != usize::MAX {
            turns[index] = latest[index] / 2 * 2;
        }
        sources(index).flatten().for_each(|source| latest[source] = latest[source].min(turns[index]));
    }
    turns
}
