//! A function's input or output as the user sees it: true values, whatever the buffer holds.

use anekit_base::{Error, ErrorKind, Result};
use anekit_compiler::PortSpec;
use anekit_ir::{DType, Tensor, Type};

use crate::device::{Buffer, PortLayout};
use crate::overflow;

/// Values that are converted at a time, on the stack.
const RUN: usize = 512;

#[derive(Clone)]
pub struct Port {
    pub spec: PortSpec,
    pub buffer: Buffer,
}

impl Port {
    /// Writes part of a row. Fails if a value is too large for the buffer's type.
    pub fn write_row(&self, row: usize, column: usize, values: &[f32]) -> Result<()> {
        let (layout, factor) = (self.buffer.layout(), 2f32.powi(self.spec.exponent));
        let mut scaled = [0.0; RUN];
        for (index, values) in values.chunks(RUN).enumerate() {
            let scaled = &mut scaled[..values.len()];
            scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * factor);
            if self.spec.is_mask {
                scaled
                    .iter_mut()
                    .filter(|value| **value < -65504.0)
                    .for_each(|value| *value = f32::NEG_INFINITY);
            }
            if let Some(value) = layout.overflowing(scaled) {
                let (name, value, limit) = (&self.spec.name, value / factor, 65504.0 / factor);
                return Err(Error::new(
                    ErrorKind::Overflow,
                    format!("the input `{name}` holds {value}, and its fp16 buffer ends at {limit}"),
                    "scale the input down, or compile with --input samples as large as this one",
                ));
            }
            self.buffer.write(row, column + index * RUN, values.len(), |bytes| layout.encode(scaled, bytes));
        }
        Ok(())
    }

    /// Reads the start of a row.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        self.buffer.read(row, 0, values.len(), |bytes| self.buffer.layout().decode(bytes, values));
        if self.spec.exponent != 0 {
            let factor = 2f32.powi(-self.spec.exponent);
            values.iter_mut().for_each(|value| *value *= factor);
        }
    }

    /// `tensor` has the port's shape and type.
    pub fn write(&self, tensor: &Tensor) -> Result<()> {
        let mut values = vec![0.0; self.buffer.layout().width];
        for row in 0..self.buffer.layout().rows {
            tensor.read_f32(row * values.len(), &mut values);
            self.write_row(row, 0, &values)?;
        }
        Ok(())
    }

    pub fn read(&self) -> Result<Tensor> {
        let layout = self.buffer.layout();
        let mut values = vec![0.0; layout.rows * layout.width];
        values.chunks_mut(layout.width).enumerate().for_each(|(row, values)| self.read_row(row, values));
        let ty = Type::new(self.spec.dtype, &self.spec.shape);
        let declared = PortLayout::padded(&ty);
        if let Some(value) = declared.overflowing(&values) {
            return Err(overflow::in_output(&self.spec.name, value));
        }
        if ty.dtype == DType::Fp32 {
            return Ok(Tensor::from_f32(&ty.shape, &values));
        }
        let mut bytes = vec![0; ty.byte_len()];
        declared.encode(&values, &mut bytes);
        Tensor::new(ty, bytes.into())
    }
}
