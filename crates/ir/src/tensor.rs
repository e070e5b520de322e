//! Immutable tensors. Their bytes are shared, so a clone or a reshape copies nothing.

use std::fmt;

use anekit_base::{Error, Result};
use bytes::Bytes;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{DType, Type};

/// Row-major, little-endian elements at any alignment. Elements under 8 bits fill each byte from
/// the low bit up. A string is a scalar that holds its UTF-8.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tensor {
    ty: Type,
    bytes: Bytes,
}

impl Tensor {
    pub fn new(ty: Type, bytes: Bytes) -> Result<Self> {
        if ty.dtype == DType::String {
            return Err(Error::unsupported("tensors of strings are not implemented", "pass numbers"));
        }
        if bytes.len() != ty.byte_len() {
            return Err(Error::invalid(
                format!("{ty} takes {} bytes, but its data has {}", ty.byte_len(), bytes.len()),
                "check that the shape and the data belong together",
            ));
        }
        Ok(Self { ty, bytes })
    }

    /// Rounds each value to `ty`. Panics unless there is one for each element.
    pub fn from_values(ty: Type, values: impl IntoIterator<Item = f64>) -> Self {
        let dtype = ty.dtype;
        Self::from_codes(ty, values.into_iter().map(|value| encode(dtype, dtype.round(value))))
    }

    /// The same for a type that is not a float. Values that do not fit it wrap around.
    pub fn from_integers(ty: Type, values: impl IntoIterator<Item = i128>) -> Self {
        let dtype = ty.dtype;
        Self::from_codes(ty, values.into_iter().map(|value| dtype.wrap(value) as u64))
    }

    fn from_codes(ty: Type, codes: impl Iterator<Item = u64>) -> Self {
        let (bits, mut bytes, mut count) = (ty.dtype.bits(), vec![0; ty.byte_len()], 0);
        for code in codes {
            let start = count * bits;
            if bits >= 8 {
                bytes[start / 8..][..bits / 8].copy_from_slice(&code.to_le_bytes()[..bits / 8]);
            } else {
                for bit in 0..bits {
                    bytes[(start + bit) / 8] |= ((code >> bit) as u8 & 1) << ((start + bit) % 8);
                }
            }
            count += 1;
        }
        assert_eq!(count, ty.count(), "wrong number of values for {ty}");
        Self { ty, bytes: bytes.into() }
    }

    /// Panics unless `values` fills `shape`.
    pub fn from_f32(shape: &[usize], values: &[f32]) -> Self {
        let ty = Type::new(DType::Fp32, shape);
        assert_eq!(values.len(), ty.count(), "wrong number of values for {ty}");
        Self { ty, bytes: Bytes::copy_from_slice(bytemuck::cast_slice(values)) }
    }

    pub fn scalar(dtype: DType, value: f64) -> Self {
        Self::from_values(Type::new(dtype, &[]), [value])
    }

    pub fn string(text: &str) -> Self {
        Self { ty: Type::new(DType::String, &[]), bytes: Bytes::copy_from_slice(text.as_bytes()) }
    }

    pub fn ty(&self) -> &Type {
        &self.ty
    }

    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(&self.bytes).ok().filter(|_| self.dtype() == DType::String)
    }

    /// The element at a row-major index.
    pub fn get(&self, index: usize) -> f64 {
        let bits = self.dtype().bits();
        let start = index * bits;
        let stored = &self.bytes[start / 8..(start + bits).div_ceil(8).min(self.bytes.len())];
        let mut word = [0; 8];
        word[..stored.len()].copy_from_slice(stored);
        decode(self.dtype(), u64::from_le_bytes(word) >> (start % 8))
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = f64> + '_ {
        (0..self.ty.count()).map(|index| self.get(index))
    }

    /// The elements of a type that is not a float, with all their digits.
    pub fn integers(&self) -> impl ExactSizeIterator<Item = i128> + '_ {
        (0..self.ty.count()).map(|index| match self.dtype() {
            dtype @ (DType::Int64 | DType::Uint64) => dtype.read_integer(&self.bytes[8 * index..][..8]),
            _ => self.get(index) as i128,
        })
    }

    /// Fills `out` from the element at `start` on; fast for the types that weights have.
    pub fn read_f32(&self, start: usize, out: &mut [f32]) {
        let stored = |size: usize| &self.bytes[start * size..(start + out.len()) * size];
        match self.dtype() {
            DType::Fp32 => {
                let stored = stored(4);
                bytemuck::cast_slice_mut(out).copy_from_slice(stored);
            }
            DType::Bf16 => {
                let pairs = stored(2).as_chunks().0;
                out.iter_mut().zip(pairs).for_each(|(out, &pair)| *out = bf16::from_le_bytes(pair).into());
            }
            DType::Fp16 if self.bytes.as_ptr().cast::<f16>().is_aligned() => {
                bytemuck::cast_slice::<u8, f16>(stored(2)).convert_to_f32_slice(out);
            }
            DType::Int8 => {
                out.iter_mut().zip(&self.bytes[start..]).for_each(|(out, &byte)| *out = (byte as i8).into())
            }
            DType::Uint8 => {
                out.iter_mut().zip(&self.bytes[start..]).for_each(|(out, &byte)| *out = byte.into())
            }
            dtype if dtype.bits() < 8 => {
                let (bits, bytes) = (dtype.bits(), &self.bytes[..]);
                let sign = if dtype.is_signed_integer() { 1 << (bits - 1) } else { 0 };
                for (out, at) in out.iter_mut().zip((start * bits..).step_by(bits)) {
                    let pair =
                        i32::from(bytes[at / 8]) | i32::from(*bytes.get(at / 8 + 1).unwrap_or(&0)) << 8;
                    *out = (((pair >> (at % 8) & ((1 << bits) - 1)) ^ sign) - sign) as f32;
                }
            }
            _ => out.iter_mut().zip(start..).for_each(|(out, index)| *out = self.get(index) as f32),
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.ty.count()];
        self.read_f32(0, &mut values);
        values
    }

    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self.clone();
        }
        if !dtype.is_float() && !self.dtype().is_float() {
            return Self::from_integers(self.ty.with_dtype(dtype), self.integers());
        }
        Self::from_values(self.ty.with_dtype(dtype), self.values())
    }

    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        Self::new(self.ty.with_shape(shape), self.bytes.clone())
    }

    /// `size` positions of `axis` from `begin`. Shares the bytes where they are contiguous.
    pub fn narrowed(&self, axis: usize, begin: usize, size: usize) -> Self {
        let mut ty = self.ty.clone();
        let extent = std::mem::replace(&mut ty.shape[axis], size);
        let outer: usize = ty.shape[..axis].iter().product();
        let inner: usize = ty.shape[axis + 1..].iter().product();
        let runs =
            (0..outer).map(|run| (run * extent + begin) * inner..(run * extent + begin + size) * inner);
        let bits = self.dtype().bits();
        if [extent, begin, size].iter().any(|positions| !(positions * inner * bits).is_multiple_of(8)) {
            return Self::from_values(ty, runs.flatten().map(|index| self.get(index)));
        }
        let mut spans = runs.map(|run| run.start * bits / 8..run.end * bits / 8);
        let bytes = match outer {
            1 => self.bytes.slice(spans.next().unwrap_or_default()),
            _ => spans.flat_map(|span| &self.bytes[span]).copied().collect(),
        };
        Self { ty, bytes }
    }
}

/// For types of whole bytes.
#[doc(hidden)]
impl DType {
    /// The value in one element's bytes.
    pub fn read(self, bytes: &[u8]) -> f64 {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        decode(self, u64::from_le_bytes(word))
    }

    /// The same for a type that is not a float, with all its digits.
    pub fn read_integer(self, bytes: &[u8]) -> i128 {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        self.wrap(u64::from_le_bytes(word).into())
    }

    /// Rounds `value` into one element's bytes.
    pub fn write(self, value: f64, bytes: &mut [u8]) {
        bytes.copy_from_slice(&encode(self, self.round(value)).to_le_bytes()[..bytes.len()]);
    }
}

fn encode(dtype: DType, rounded: f64) -> u64 {
    match dtype {
        DType::Fp16 => f16::from_f32(rounded as f32).to_bits().into(),
        DType::Bf16 => bf16::from_f32(rounded as f32).to_bits().into(),
        DType::Fp32 => (rounded as f32).to_bits().into(),
        DType::Fp64 => rounded.to_bits(),
        DType::Uint64 => rounded as u64,
        _ => rounded as i64 as u64,
    }
}

/// Reads the element in the low bits of `word`.
fn decode(dtype: DType, word: u64) -> f64 {
    let spare = 64 - dtype.bits();
    match dtype {
        DType::Bool => f64::from(word as u8 != 0),
        DType::Fp16 => f16::from_bits(word as u16).into(),
        DType::Bf16 => bf16::from_bits(word as u16).into(),
        DType::Fp32 => f32::from_bits(word as u32).into(),
        DType::Fp64 => f64::from_bits(word),
        _ if dtype.is_signed_integer() => ((word << spare) as i64 >> spare) as f64,
        _ => (word << spare >> spare) as f64,
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_str() {
            Some(text) => write!(f, "{text:?}"),
            None => write!(f, "{} {:?}", self.ty, self.values().take(16).collect::<Vec<_>>()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrow_elements_are_packed_as_coremltools_packs_them() {
        for (dtype, values, bytes) in
            [(DType::Uint3, [1.0, 2.0, 7.0], [0xd1, 0x01]), (DType::Int4, [1.0, -2.0, 3.0], [0xe1, 0x03])]
        {
            let tensor = Tensor::from_values(Type::new(dtype, &[3]), values);
            assert_eq!(tensor.bytes().as_ref(), bytes);
            assert!(tensor.values().eq(values));
        }
    }

    #[test]
    fn narrowing_rows_shares_and_narrowing_columns_copies() {
        let tensor = Tensor::from_f32(&[3, 2], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        let rows = tensor.narrowed(0, 1, 2);
        assert_eq!(rows.to_f32(), [2.0, 3.0, 4.0, 5.0]);
        assert_eq!(rows.bytes().as_ptr(), tensor.bytes()[8..].as_ptr());
        assert_eq!(tensor.narrowed(1, 1, 1).to_f32(), [1.0, 3.0, 5.0]);
    }
}
