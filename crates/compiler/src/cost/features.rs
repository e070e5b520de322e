//! What a program asks of the chip, counted from shapes alone.

use std::collections::HashSet;

use anekit_ir::ops::{Convolution, Product};
use anekit_ir::{Graph, Node, Op, Semantics, Value};

use crate::{Chip, Rule};

/// A weight up to this size stays on the chip for the next op that reads it.
const RESIDENT_BYTES: f64 = 1_048_576.0;
/// Fewer rows than this leave part of the array idle.
const ROW_GROUP: usize = 16;

/// How weights are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storage {
    #[default]
    Dense,
    Integer,
    Palette,
    Sparse,
}

/// One op that takes time of its own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kernel {
    /// The position in [`Graph::nodes`].
    pub node: usize,
    /// With the rows rounded up to a whole group.
    pub multiply_adds: f64,
    /// As if they were fp16.
    pub weight_bytes: f64,
    /// What the weights are multiplied with: they stream again for each part that fits on the chip.
    pub operand_bytes: f64,
    pub activation_bytes: f64,
    pub storage: Storage,
    pub has_window: bool,
    pub has_int8_operands: bool,
    pub stalls: bool,
}

#[derive(Clone, Debug)]
pub struct Features {
    pub kernels: Vec<Kernel>,
    pub nodes: usize,
    pub port_bytes: f64,
    /// The first op of a kind that has never been timed.
    pub untimed: Option<&'static str>,
}

/// The multiply-adds of a convolution, a product, attention or a recurrent layer; 0 for other ops.
pub fn multiply_adds(graph: &Graph, node: &Node) -> f64 {
    let (call, results) = (graph.call(node), graph.ty(node.result()).count() as f64);
    let per_filter = || call.shape("weight")[1..].iter().product::<usize>() as f64;
    match node.op {
        Op::Matmul | Op::Linear => Product::of(call).map_or(0.0, |product| results * product.k as f64),
        Op::Conv => results * per_filter(),
        Op::ScaledDotProductAttention => {
            let keys = call.ty("key").shape.iter().rev().nth(1).copied().unwrap_or(1) as f64;
            (call.ty("query").count() as f64 + results) * keys
        }
        op if op.name() == "conv_transpose" => call.ty("x").count() as f64 * per_filter(),
        op if op.name() == "einsum" => results * graph.ty(call.values("values")[0]).width() as f64,
        op if matches!(op.name(), "lstm" | "gru" | "rnn") => {
            let slots = op.schema().slots.iter().filter(|slot| slot.name.starts_with("weight"));
            let weights: usize =
                slots.flat_map(|slot| call.values(slot.name)).map(|&weight| graph.ty(weight).count()).sum();
            (call.ty("x").count() / call.ty("x").width()) as f64 * weights as f64
        }
        _ => 0.0,
    }
}

fn storage(graph: &Graph, value: Value) -> Option<Storage> {
    if graph.constant(value).is_some() {
        return Some(Storage::Dense);
    }
    let name = graph.producer(value).filter(|node| node.op.is_constexpr())?.op.name();
    Some(match name {
        _ if name.contains("sparse") => Storage::Sparse,
        _ if name.contains("lut") => Storage::Palette,
        _ if name.contains("cast") => Storage::Dense,
        _ => Storage::Integer,
    })
}

/// Whether the op only renames its input, or rides on the op before it as a bias or an activation does.
fn is_free(graph: &Graph, node: &Node, uses: &[usize]) -> bool {
    let semantics = node.op.schema().semantics;
    let computed: Vec<Value> = node.inputs().filter(|&input| storage(graph, input).is_none()).collect();
    let is_last_use = |value: Value| graph.producer(value).is_some() && uses[value.index()] == 1;
    computed.is_empty()
        || matches!(semantics, Semantics::Reshape(_))
        || matches!(node.op.name(), "cast" | "quantize" | "dequantize")
        || matches!(semantics, Semantics::Unary(_) | Semantics::Binary(_))
            && matches!(*computed, [only] if is_last_use(only))
}

fn untimed(graph: &Graph, node: &Node) -> Option<&'static str> {
    let call = graph.call(node);
    match (node.op, node.op.schema().semantics) {
        (Op::Conv, _) => (call.int("groups") > 1).then_some("a grouped conv"),
        (Op::Matmul | Op::Linear | Op::Softmax | Op::Transpose | Op::Concat, _) => None,
        (_, Semantics::Unary(_) | Semantics::Binary(_) | Semantics::Reduce(_) | Semantics::Windows(_)) => {
            None
        }
        (op, _) => Some(op.name()),
    }
}

impl Features {
    pub fn of(graph: &Graph, chip: Chip) -> Self {
        let (uses, mut resident) = (graph.use_counts(), HashSet::new());
        let bytes = |value: Value| 2.0 * graph.ty(value).count() as f64;
        let ports = graph.inputs().iter().chain(graph.outputs());
        let port_bytes = ports.map(|port| graph.ty(port.value).byte_len() as f64).sum();
        let mut features =
            Self { kernels: Vec::new(), nodes: graph.nodes().len(), port_bytes, untimed: None };
        for (position, node) in graph.nodes().iter().enumerate() {
            if is_free(graph, node, &uses) {
                continue;
            }
            let call = graph.call(node);
            let mut kernel =
                Kernel { node: position, multiply_adds: multiply_adds(graph, node), ..Kernel::default() };
            for input in node.inputs() {
                match storage(graph, input) {
                    None => kernel.operand_bytes += bytes(input),
                    Some(storage) => {
                        if storage != Storage::Dense && (storage != Storage::Integer || chip.streams_int8()) {
                            kernel.storage = storage;
                        }
                        if bytes(input) > RESIDENT_BYTES || resident.insert(input) {
                            kernel.weight_bytes += bytes(input);
                        }
                    }
                }
            }
            let written: f64 = node.results.iter().map(|&result| bytes(result)).sum();
            let is_slice = matches!(node.op.schema().semantics, Semantics::Windows(_));
            kernel.activation_bytes = written + if is_slice { written } else { kernel.operand_bytes };
            if kernel.multiply_adds == 0.0 || kernel.weight_bytes <= RESIDENT_BYTES {
                kernel.operand_bytes = 0.0;
            }
            match node.op {
                Op::Matmul | Op::Linear => {
                    let rows =
                        Product::of(call).map_or(ROW_GROUP, |product| match kernel.weight_bytes > 0.0 {
                            true => graph.ty(node.result()).count() / product.n,
                            false => product.m,
                        });
                    kernel.multiply_adds *= rows.next_multiple_of(ROW_GROUP) as f64 / rows as f64;
                }
                Op::Conv => {
                    kernel.has_window =
                        Convolution::of(call).is_ok_and(|conv| conv.kernel.iter().any(|&k| k > 1));
                }
                _ => {}
            }
            let is_dequantized =
                |input| graph.producer(input).is_some_and(|node| node.op.name() == "dequantize");
            kernel.has_int8_operands = chip.generation() >= 4
                && kernel.storage == Storage::Integer
                && node.inputs().any(is_dequantized);
            kernel.stalls = Rule::POW2_WEIGHT_STALL.check(graph, node, chip).is_some();
            features.untimed = features.untimed.or_else(|| untimed(graph, node));
            features.kernels.push(kernel);
        }
        features
    }
}
