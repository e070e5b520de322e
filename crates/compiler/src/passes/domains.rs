//! Raises a program's peak when an op is given a number that it gets wrong.
//!
//! The chip has no NaN, so `log(-1)` and `0 / 0` are plausible numbers, and so is the logarithm of a number that
//! has lost its digits below fp16's range.

use anekit_base::Result;
use anekit_ir::{Builder, Graph, Node, Op, Semantics, Value};

use crate::scaling::FP16_MAX;

/// Below this fp16 has fewer than seven bits left.
const SMALLEST_SAFE: f64 = 1.0 / (1 << 18) as f64;
const SMALLEST: f64 = 1.0 / (1 << 24) as f64;

/// An operand that must stay above a floor.
pub struct Domain {
    pub operand: Value,
    /// Whether it is the magnitude that must.
    has_either_sign: bool,
    floor: f64,
}

/// A number that each value's elements are known not to be below.
pub struct LowerBounds(Vec<f64>);

impl LowerBounds {
    pub fn of(graph: &Graph) -> Self {
        let mut bounds = Self(vec![f64::NEG_INFINITY; graph.value_count()]);
        for node in graph.nodes() {
            let bound = bounds.of_result(graph, node);
            node.results.iter().for_each(|result| bounds.0[result.index()] = bound);
        }
        bounds
    }

    fn of_value(&self, graph: &Graph, value: Value) -> f64 {
        graph.constant(value).and_then(|constant| constant.as_scalar()).unwrap_or(self.0[value.index()])
    }

    fn of_result(&self, graph: &Graph, node: &Node) -> f64 {
        let (call, operands) = (graph.call(node), || node.inputs().map(|input| self.of_value(graph, input)));
        let lowest = || operands().fold(f64::INFINITY, f64::min);
        match (node.op, node.op.schema().semantics) {
            (Op::Abs | Op::Relu | Op::Exp | Op::Exp2 | Op::Sigmoid | Op::Softmax | Op::Softplus, _) => 0.0,
            (Op::ReduceL1Norm | Op::ReduceL2Norm | Op::ReduceSumSquare, _) => 0.0,
            (Op::Mul, _) if call.value("x") == call.value("y") => 0.0,
            (Op::Pow, _) if call.constant("y").and_then(|power| power.as_scalar()) == Some(2.0) => 0.0,
            (Op::Mul, _) if lowest() >= 0.0 => operands().product(),
            (Op::Add, _) if lowest() > f64::NEG_INFINITY => operands().sum(),
            (Op::Maximum, _) => operands().fold(f64::NEG_INFINITY, f64::max),
            (Op::Clip, _) => call.real("alpha"),
            (Op::Sqrt, _) => lowest().max(0.0).sqrt(),
            (Op::ReduceSum, _) if lowest() >= 0.0 => lowest(),
            (
                Op::ReduceMean
                | Op::ReduceMax
                | Op::ReduceMin
                | Op::Minimum
                | Op::Transpose
                | Op::Concat
                | Op::Tile,
                _,
            )
            | (_, Semantics::Reshape(_) | Semantics::Windows(_)) => lowest(),
            _ => f64::NEG_INFINITY,
        }
    }

    /// What `node` needs of an operand, unless that is certain.
    pub fn doubted(&self, graph: &Graph, node: &Node) -> Option<Domain> {
        let call = graph.call(node);
        let (name, has_either_sign, floor) = match node.op {
            Op::Log | Op::Rsqrt => ("x", false, SMALLEST_SAFE - call.real("epsilon")),
            Op::Inverse if call.real("epsilon") == 0.0 => ("x", true, SMALLEST_SAFE),
            Op::Inverse => ("x", false, SMALLEST_SAFE - call.real("epsilon")),
            Op::RealDiv => ("y", true, SMALLEST_SAFE),
            // A zero may be a negative number that has underflowed.
            Op::Sqrt => ("x", false, SMALLEST),
            Op::Pow => match call.constant("y").and_then(|power| power.as_scalar()) {
                Some(power) if power.fract() == 0.0 && power >= 0.0 => return None,
                Some(power) if power >= 0.5 => ("x", false, SMALLEST),
                power => ("x", power.is_some_and(|power| power.fract() == 0.0), SMALLEST_SAFE),
            },
            _ => return None,
        };
        let (operand, needed) = (call.value(name), if floor == SMALLEST { 0.0 } else { floor });
        let is_fixed_and_safe = graph.constant(operand).is_some_and(|constant| {
            constant
                .to_tensor()
                .values()
                .all(|value| if has_either_sign { value.abs() } else { value } >= needed)
        });
        let is_certain = is_fixed_and_safe || self.of_value(graph, operand) >= needed;
        (!is_certain && graph.ty(operand).dtype.is_float()).then_some(Domain {
            operand,
            has_either_sign,
            floor,
        })
    }
}

impl Domain {
    /// A single number: 0 if `operand` is within the domain, and otherwise the end of fp16.
    pub fn alarm(&self, b: &mut Builder, operand: Value) -> Result<Value> {
        let mut lowest = if self.has_either_sign { b.abs(operand)? } else { operand };
        let axes = super::watch::long_axes(b.shape(lowest));
        if !axes.is_empty() {
            lowest = b.reduce_min(lowest, &axes, true)?;
        }
        let [floor, end] = [self.floor, FP16_MAX.into()].map(|value| b.scalar_like(operand, value));
        let is_below = b.sub(floor, lowest).and_then(|lack| b.relu(lack)).and_then(|lack| b.sign(lack))?;
        b.mul(is_below, end)
    }
}
