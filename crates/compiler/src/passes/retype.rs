//! Gives every float in a graph one type, and drops the casts between floats.

use anekit_base::Result;
use anekit_ir::{DType, Graph, Kind, Node, Op, Operand, Rewriter, Tensor, Value};

const SMALLEST_FP16: f64 = 1.0 / (1 << 24) as f64;

pub fn retype(graph: &Graph, dtype: DType) -> Result<Graph> {
    let mut rewriter = Rewriter::bare(graph);
    for port in graph.inputs() {
        let ty = graph.ty(port.value);
        let input = rewriter
            .new
            .input(&port.name, if ty.dtype.is_float() { ty.with_dtype(dtype) } else { ty.clone() })?;
        rewriter.set(port.value, input);
    }
    let carry = |rewriter: &mut Rewriter<'_>, value: Value| {
        if let Some(constant) =
            graph.constant(value).filter(|constant| constant.ty().dtype.is_float() && !rewriter.has(value))
        {
            let retyped = rewriter.new.add_constant(constant.with_dtype(dtype));
            rewriter.set(value, retyped);
        }
        rewriter.get(value)
    };
    for node in graph.nodes() {
        let inputs: Vec<Value> = node.inputs().map(|input| carry(&mut rewriter, input)).collect();
        let builder = rewriter.new.label(node.label.clone());
        let results = match node.op {
            Op::Cast if builder.ty(inputs[0]).dtype == dtype && graph.ty(node.result()).dtype.is_float() => {
                inputs
            }
            Op::Cast if graph.ty(node.result()).dtype.is_float() => {
                vec![builder.cast(inputs[0], dtype.name())?]
            }
            op => builder.apply(op, retyped_operands(node, &inputs, dtype))?.into_vec(),
        };
        node.results.iter().zip(results).for_each(|(&old, new)| rewriter.set(old, new));
    }
    graph.outputs().iter().for_each(|port| _ = carry(&mut rewriter, port.value));
    // In a lowered graph some ops serve only to be watched.
    let made: Vec<Value> = graph.nodes().iter().map(|node| rewriter.get(node.result())).collect();
    rewriter.finish_keeping(&made)
}

/// A node's operands with new inputs, and with attributes such as `epsilon` in `dtype`.
pub fn retyped_operands(node: &Node, inputs: &[Value], dtype: DType) -> Vec<Operand> {
    let mut operands = node.operands_reading(inputs);
    for (slot, operand) in node.op.schema().slots.iter().zip(&mut operands) {
        // An upsampling's factors have types of their own.
        if let (Kind::Real, Operand::Attribute(real)) = (slot.kind, operand)
            && !slot.name.starts_with("scale_factor")
        {
            let value = real.get(0).clamp(dtype.range().0, dtype.range().1);
            // An epsilon that became 0 would no longer keep `rsqrt` and `log` of 0 finite.
            let vanishes = slot.name == "epsilon" && value > 0.0 && dtype == DType::Fp16;
            *real = Tensor::scalar(dtype, if vanishes { value.max(SMALLEST_FP16) } else { value });
        }
    }
    operands
}
