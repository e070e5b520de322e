//! Additive attention masks that stay finite in fp16.

use std::collections::HashMap;

use anekit_base::Result;
use anekit_ir::{Builder, DType, Node, Op, Tensor, Value};

/// Added to any sum that the accumulator can hold, it is still finite.
const MASKED: f64 = -30000.0;

/// `mask` with -inf and other huge negative values raised to [`MASKED`].
pub fn finite_mask(builder: &mut Builder, mask: Value) -> Result<Value> {
    if let Some(constant) = builder.constant(mask) {
        let values = constant.to_tensor();
        let raised = Tensor::from_values(values.ty().clone(), values.values().map(|value| value.max(MASKED)));
        return Ok(builder.add_constant(raised));
    }
    let floor = builder.scalar_like(mask, MASKED);
    builder.maximum(mask, floor)
}

/// Raises the huge constants that scores or masks are made from, which would overflow before
/// [`finite_mask`] could act: `select(keeps, scores, -1e9)` and `(1 - keeps) * -1e9`.
#[derive(Default)]
pub struct Fills(HashMap<Value, Value>);

impl Fills {
    pub fn raised(&mut self, builder: &mut Builder, value: Value) -> Result<Value> {
        if let Some(&known) = self.0.get(&value) {
            return Ok(known);
        }
        let is_huge = |builder: &Builder, value: Value| {
            builder.constant(value).is_some_and(|fill| fill.to_tensor().values().any(|fill| fill < MASKED))
        };
        let result = match builder.producer(value).cloned() {
            _ if !builder.ty(value).dtype.is_float() => value,
            None if is_huge(builder, value) => finite_mask(builder, value)?,
            Some(node) if matches!(node.op, Op::Select | Op::Reshape) || scales_flags(builder, &node) => {
                let raise = |input: Value| self.raised(builder, input);
                let inputs: Vec<Value> = node.inputs().map(raise).collect::<Result<_>>()?;
                if node.inputs().eq(inputs.iter().copied()) {
                    value
                } else {
                    builder.apply(node.op, node.operands_reading(&inputs))?[0]
                }
            }
            _ => value,
        };
        self.0.insert(value, result);
        Ok(result)
    }
}

/// Whether a node multiplies a scalar by what looks like zeros and ones: a cast, or `1 - keeps`.
fn scales_flags(builder: &Builder, node: &Node) -> bool {
    let scalar = |value: Value| builder.constant(value).and_then(|constant| constant.as_scalar());
    let are_flags = |node: &Node| match node.op {
        Op::Cast => true,
        Op::Sub => scalar(builder.call(node).value("x")) == Some(1.0),
        _ => false,
    };
    node.op == Op::Mul
        && node
            .inputs()
            .all(|input| scalar(input).is_some() || builder.producer(input).is_some_and(are_flags))
}

/// 0 where a boolean mask holds, and [`MASKED`] elsewhere.
pub fn additive_mask(builder: &mut Builder, keeps: Value) -> Result<Value> {
    if let Some(constant) = builder.constant(keeps) {
        let keeps = constant.to_tensor();
        let values = keeps.values().map(|keep| if keep != 0.0 { 0.0 } else { MASKED });
        return Ok(builder.add_constant(Tensor::from_values(keeps.ty().with_dtype(DType::Fp32), values)));
    }
    let [kept, masked] = [0.0, MASKED].map(|value| builder.add_constant(Tensor::scalar(DType::Fp32, value)));
    builder.select(keeps, kept, masked)
}
