//! How a tensor lies in a device buffer.

use anekit_ir::{DType, Type};
use half::f16;
use half::slice::HalfFloatSliceExt;

/// Rows, which are the runs of the last axis, at a fixed distance from each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortLayout {
    pub dtype: DType,
    pub rows: usize,
    pub width: usize,
    pub row_bytes: usize,
}

impl PortLayout {
    /// The chip's layout: each row padded to 64 bytes.
    pub fn padded(ty: &Type) -> Self {
        let row_bytes = (ty.width() * ty.dtype.bits().div_ceil(8)).next_multiple_of(64);
        Self { dtype: ty.dtype, rows: ty.count() / ty.width(), width: ty.width(), row_bytes }
    }

    pub fn byte_len(&self) -> usize {
        self.rows * self.row_bytes
    }

    pub fn element_bytes(&self) -> usize {
        self.dtype.bits().div_ceil(8)
    }

    /// The bytes of `count` elements of a row, from `column` on.
    pub fn span(&self, row: usize, column: usize, count: usize) -> std::ops::Range<usize> {
        assert!(row < self.rows && column + count <= self.width, "outside the buffer");
        let start = row * self.row_bytes + column * self.element_bytes();
        start..start + count * self.element_bytes()
    }

    /// The largest of `values` that is finite, but would become infinite here.
    pub fn overflowing(&self, values: &[f32]) -> Option<f32> {
        let overflows = |value: &f32| (65520.0..f32::INFINITY).contains(&value.abs());
        let any = self.dtype == DType::Fp16 && values.iter().fold(false, |any, value| any | overflows(value));
        any.then(|| values.iter().copied().filter(overflows).max_by(|a, b| a.abs().total_cmp(&b.abs())))
            .flatten()
    }

    /// Rounds `values` into `bytes`, which is one [`PortLayout::span`].
    pub fn encode(&self, values: &[f32], bytes: &mut [u8]) {
        match (self.dtype, bytemuck::try_cast_slice_mut::<u8, f16>(bytes)) {
            (DType::Fp16, Ok(halves)) => halves.convert_from_f32_slice(values),
            (DType::Fp32, _) => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            (dtype, _) => {
                let elements = bytes.chunks_exact_mut(self.element_bytes());
                elements.zip(values).for_each(|(element, &value)| dtype.write(value.into(), element));
            }
        }
    }

    /// The reverse of [`PortLayout::encode`].
    pub fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        match (self.dtype, bytemuck::try_cast_slice::<u8, f16>(bytes)) {
            (DType::Fp16, Ok(halves)) => halves.convert_to_f32_slice(values),
            (DType::Fp32, _) => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            (dtype, _) => {
                let elements = bytes.chunks_exact(self.element_bytes());
                elements.zip(values).for_each(|(element, value)| *value = dtype.read(element) as f32);
            }
        }
    }
}
