//! Builds one step's program. An engine program is all fp16, has ports of rank 4, and reports a peak.
//! The ops added here take their port's name, which leaves each layer's name to its own op.

use std::collections::{HashMap, HashSet};

use anekit_base::Result;
use anekit_ir::{Builder, Constant, DType, Graph, Node, Op, Rewriter, Shape, Type, Value};

use super::Crossing;
use super::peak::Peak;
use super::placement::Stage;
use crate::marks::Marks;
use crate::passes::retyped_operands;
use crate::{Placement, Probe, Step};

/// Leading axes of extent 1 change nothing in a buffer.
fn port_shape(shape: &[usize]) -> Shape {
    std::iter::repeat_n(1, 4usize.saturating_sub(shape.len())).chain(shape.iter().copied()).collect()
}

/// `rewriter` is bare, before and after.
pub fn build(
    rewriter: &mut Rewriter<'_>,
    stage: &Stage<'_>,
    crossings: &HashMap<Value, Crossing>,
    (watched, marks): (&HashSet<Value>, &Marks),
    peak_name: &str,
) -> Result<(Step<Graph>, HashMap<Value, Probe>)> {
    let on_engine = stage.placement == Placement::Engine;
    let float = if on_engine { DType::Fp16 } else { DType::Fp32 };
    let (graph, mut peak, mut computed) = (rewriter.old, Peak::default(), HashSet::new());
    let mut probes = HashMap::new();
    for node in &stage.nodes {
        if let Some((old, weights)) = compressed_weights(graph, node).filter(|(old, _)| !rewriter.has(*old)) {
            let builder = rewriter.new.label(format!("{}_weight", node.label));
            let new = builder.add_weights(weights.with_dtype(float))?;
            rewriter.set(old, new);
        }
        let inputs: Vec<Value> =
            node.inputs().map(|input| enter(rewriter, input, crossings, float)).collect::<Result<_>>()?;
        let operands = retyped_operands(node, &inputs, float);
        let results = rewriter.new.label(node.label.clone()).apply(node.op, operands)?;
        if node.op != Op::Reshape || node.inputs().any(|input| computed.contains(&input)) {
            computed.extend(node.results.iter().copied());
        }
        for (&old, new) in node.results.iter().zip(results) {
            rewriter.set(old, new);
            probes.extend(marks.probe(old).map(|probe| (new, probe.clone())));
            let (builder, crossing) = (&mut rewriter.new, crossings.get(&old));
            if on_engine && watched.contains(&old) {
                let shape = port_shape(builder.shape(new));
                let value = builder.label(peak_name).reshaped(new, &shape)?;
                peak.watch(builder, value)?;
            }
            if let Some(crossing) = crossing {
                builder.label(crossing.name.as_str());
                // The M5 fails on a program whose output is its input (ANEForge, pull request 116).
                let value = if on_engine && !computed.contains(&old) { copied(builder, new)? } else { new };
                let value = if crossing.is_mask && !on_engine { within_fp16(builder, value)? } else { value };
                let value = converted(builder, value, crossing.dtype)?;
                let value = builder.reshaped(value, &port_shape(graph.shape(old)))?;
                builder.output(&crossing.name, value)?;
            }
        }
    }
    let peak = peak.finish(rewriter.new.label(peak_name))?;
    if let Some(peak) = peak {
        rewriter.new.output(peak_name, peak)?;
    }
    let peak = peak.map(|_| peak_name.into());
    Ok((Step { runs_on: stage.placement, program: rewriter.take_piece(), peak }, probes))
}

/// A mask's lowest numbers would be taken for an overflow.
fn within_fp16(builder: &mut Builder, mask: Value) -> Result<Value> {
    let lowest = builder.scalar_like(mask, DType::Fp16.range().0);
    builder.maximum(mask, lowest)
}

/// Compressed weights where the chip has taken them. Any others are written out in full.
fn compressed_weights<'g>(graph: &'g Graph, node: &'g Node) -> Option<(Value, &'g Constant)> {
    let call = graph.call(node);
    let value = match node.op {
        Op::Matmul if call.flag("transpose_y") && call.ty("y").rank() == 2 => call.value("y"),
        Op::Conv => call.value("weight"),
        _ => return None,
    };
    Some((value, graph.constant(value).filter(|weights| weights.codec().is_some())?))
}

/// What stands for `old`, which becomes a constant or an input if an earlier op here did not make it.
fn enter(
    rewriter: &mut Rewriter<'_>,
    old: Value,
    crossings: &HashMap<Value, Crossing>,
    float: DType,
) -> Result<Value> {
    if !rewriter.has(old) {
        let (ty, builder) = (rewriter.old.ty(old), &mut rewriter.new);
        let dtype = if ty.dtype.is_float() { float } else { ty.dtype };
        let value = match rewriter.old.constant(old) {
            Some(constant) => builder.add_constant(constant.with_dtype(dtype)),
            None => {
                let crossing = &crossings[&old];
                builder.label(crossing.name.as_str());
                let input =
                    builder.input(&crossing.name, Type::new(crossing.dtype, &port_shape(&ty.shape)))?;
                converted(builder, input, dtype).and_then(|input| builder.reshaped(input, &ty.shape))?
            }
        };
        rewriter.set(old, value);
    }
    Ok(rewriter.get(old))
}

fn converted(builder: &mut Builder, value: Value, dtype: DType) -> Result<Value> {
    if builder.ty(value).dtype == dtype { Ok(value) } else { builder.cast(value, dtype.name()) }
}

fn copied(builder: &mut Builder, value: Value) -> Result<Value> {
    let one = builder.scalar_like(value, 1.0);
    builder.mul(value, one)
}
