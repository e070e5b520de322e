//! Additive attention masks that stay finite in fp16.

use anekit_base::Result;
use anekit_ir::{Builder, DType, Tensor, Value};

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
