//! Activations to integers and back.

use anekit_base::Result;

use crate::call::mistake;
use crate::{Array, Builder, Call, DType, Parts, Semantics, Shape, Value};

impl Call<'_> {
    /// The shape in which the `scale` or `zero_point` of a `quantize` or `dequantize` broadcasts.
    pub fn quantization_shape(self, name: &str) -> Result<Shape> {
        let (input, found) = (self.shape("input"), self.ty(name));
        let mut shape = Shape::from_elem(1, input.len());
        if found.count() > 1 {
            let axis = self.axis(input.len())?;
            if self.attribute("axis").is_none() || *found.shape != [input[axis]] {
                return Err(mistake(format!("`{name}` is {found}, which does not fit `axis` of {input:?}")));
            }
            shape[axis] = input[axis];
        }
        Ok(shape)
    }
}

pub const QUANTIZE: Semantics = Semantics::General {
    infer: |call| {
        call.expect_alike("input", call.value("scale"))?;
        call.quantization_shape("scale")?;
        call.optional("zero_point").map(|_| call.quantization_shape("zero_point")).transpose()?;
        let dtype = [DType::Int8, DType::Uint8][call.choice("output_dtype", &["int8", "uint8"])?];
        Ok(call.ty("input").with_dtype(dtype))
    },
    reference: |call, inputs, _| {
        let spread = |name: &str| {
            let data = inputs[Parts::position(call, name)].data.clone();
            call.quantization_shape(name).map(|shape| Array { shape, data })
        };
        let codes =
            inputs[0].zip(&spread("scale")?, |x, scale| f64::from((x / scale) as f32).round_ties_even());
        match call.optional("zero_point") {
            Some(_) => Ok(codes.zip(&spread("zero_point")?, |code, zero| code + zero)),
            None => Ok(codes),
        }
    },
};

pub fn dequantize(b: &mut Builder, parts: Parts<'_>) -> Result<Value> {
    let (call, dtype) = (parts.call, b.ty(parts.value("scale")).dtype);
    if !call.ty("input").dtype.is_integer() || !dtype.is_float() {
        return Err(mistake("`input` must hold integers, and `scale` floats"));
    }
    let mut codes = b.cast(parts.value("input"), dtype.name())?;
    if let Some(zero) = parts.optional("zero_point") {
        let zero = b.reshaped(zero, &call.quantization_shape("zero_point")?)?;
        codes = b.cast(zero, dtype.name()).and_then(|zero| b.sub(codes, zero))?;
    }
    let scale = b.reshaped(parts.value("scale"), &call.quantization_shape("scale")?)?;
    b.mul(codes, scale)
}
