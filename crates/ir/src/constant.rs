//! Constants that are converted and scaled only when they are written out.

use std::io;

use anekit_base::Result;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::{Codec, DType, Tensor, Type};

const CHUNK: usize = 4096;

/// The value `stored * factor`, rounded to its type. Passes change the type and the factor, so a
/// mapped checkpoint is never copied in memory. With a [`Codec`], what is stored are codes, and passes
/// keep them so wherever they can.
#[derive(Clone, Debug, PartialEq)]
pub struct Constant {
    ty: Type,
    stored: Tensor,
    codec: Option<Box<Codec>>,
    factor: f32,
}

impl From<Tensor> for Constant {
    fn from(stored: Tensor) -> Self {
        Self { ty: stored.ty().clone(), stored, codec: None, factor: 1.0 }
    }
}

impl Constant {
    /// Has the shape of `codes`, and the element type of the codec's numbers.
    pub fn compressed(codes: Tensor, codec: Codec) -> Self {
        let ty = codes.ty().with_dtype(codec.numbers().dtype());
        Self { ty, codec: Some(Box::new(codec)), ..codes.into() }
    }

    pub fn codec(&self) -> Option<&Codec> {
        self.codec.as_deref()
    }

    /// Where the stored elements and the codec's numbers lie. While two constants live, those with the
    /// same addresses and size differ at most in shape, type and factor.
    pub fn addresses(&self) -> [usize; 2] {
        let address = |tensor: &Tensor| tensor.bytes().as_ptr().addr();
        [address(&self.stored), self.codec().map_or(0, |codec| address(codec.numbers()))]
    }

    /// The same without its factor.
    pub fn unscaled(&self) -> Self {
        Self { factor: 1.0, ..self.clone() }
    }

    pub fn ty(&self) -> &Type {
        &self.ty
    }

    pub fn stored(&self) -> &Tensor {
        &self.stored
    }

    pub fn factor(&self) -> f32 {
        self.factor
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { ty: self.ty.with_dtype(dtype), ..self.clone() }
    }

    pub fn scaled(&self, factor: f32) -> Self {
        Self { factor: self.factor * factor, ..self.clone() }
    }

    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        if matches!(self.codec(), Some(Codec::Scales(_))) && shape.first() != self.ty.shape.first() {
            return Ok(self.to_tensor().reshaped(shape)?.into());
        }
        Ok(self.with_stored(self.stored.reshaped(shape)?))
    }

    /// See [`Tensor::narrowed`].
    pub fn narrowed(&self, axis: usize, begin: usize, size: usize) -> Self {
        let mut part = self.with_stored(self.stored.narrowed(axis, begin, size));
        if let (Some(Codec::Scales(scales)), 0) = (part.codec.as_deref_mut(), axis) {
            *scales = scales.narrowed(0, begin, size);
        }
        part
    }

    fn with_stored(&self, stored: Tensor) -> Self {
        Self {
            ty: self.ty.with_shape(stored.shape()),
            stored,
            codec: self.codec.clone(),
            factor: self.factor,
        }
    }

    /// Whether the stored elements are the constant's values as they stand.
    pub fn is_exact(&self) -> bool {
        let widens = self.ty.dtype == DType::Fp32 && matches!(self.stored.dtype(), DType::Fp16 | DType::Bf16);
        self.factor == 1.0 && (self.ty.dtype == self.stored.dtype() || widens)
    }

    /// The value of a constant with one element.
    pub fn as_scalar(&self) -> Option<f64> {
        (self.ty.count() == 1).then(|| self.to_tensor().get(0))
    }

    pub fn to_tensor(&self) -> Tensor {
        if self.codec.is_some() {
            return self.expanded();
        }
        if self.factor == 1.0 {
            return self.stored.cast(self.ty.dtype);
        }
        Tensor::from_values(self.ty.clone(), self.stored.values().map(|value| value * f64::from(self.factor)))
    }

    fn expanded(&self) -> Tensor {
        let stored =
            if self.ty.dtype == DType::Fp16 { self.ty.clone() } else { self.ty.with_dtype(DType::Fp32) };
        let (mut bytes, mut halves) = (Vec::with_capacity(stored.byte_len()), [f16::ZERO; CHUNK]);
        self.for_each_run(CHUNK, |run| {
            if stored.dtype == DType::Fp32 {
                return bytes.extend_from_slice(bytemuck::cast_slice(run));
            }
            halves[..run.len()].convert_from_f32_slice(run);
            bytes.extend_from_slice(bytemuck::cast_slice(&halves[..run.len()]));
        });
        Tensor::new(stored, bytes.into()).expect("each element was written").cast(self.ty.dtype)
    }

    /// Visits the values before rounding, `length` at a time.
    pub fn for_each_run(&self, length: usize, mut visit: impl FnMut(&[f32])) {
        let mut run = vec![0.0; length];
        for start in (0..self.ty.count()).step_by(length) {
            let run = &mut run[..length.min(self.ty.count() - start)];
            self.stored.read_f32(start, run);
            if let Some(codec) = &self.codec {
                codec.decode(start, self.ty.count(), run);
            }
            if self.factor != 1.0 {
                run.iter_mut().for_each(|value| *value *= self.factor);
            }
            visit(run);
        }
    }

    /// Writes the bytes of [`Constant::to_tensor`], without holding large fp16 ones in memory.
    pub fn write_to(&self, out: &mut dyn io::Write) -> io::Result<()> {
        let unchanged = self.factor == 1.0 && self.ty.dtype == self.stored.dtype();
        if unchanged || self.ty.dtype != DType::Fp16 {
            return out.write_all(self.to_tensor().bytes());
        }
        let mut halves = [f16::ZERO; CHUNK];
        let mut outcome = Ok(());
        self.for_each_run(CHUNK, |run| {
            if outcome.is_ok() {
                halves[..run.len()].convert_from_f32_slice(run);
                outcome = out.write_all(bytemuck::cast_slice(&halves[..run.len()]));
            }
        });
        outcome
    }
}
