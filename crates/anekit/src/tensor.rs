//! The tensors that go into and come out of models.

use std::path::Path;

use anekit_formats::npy;
use anekit_ir::Type;

use crate::{DType, Result};

/// An immutable, row-major array. Clones share the data.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor(pub(crate) anekit_ir::Tensor);

impl Tensor {
    /// An fp32 tensor. Fails unless `values` fills `shape`.
    pub fn from_f32(shape: &[usize], values: &[f32]) -> Result<Self> {
        Self::from_bytes(DType::Fp32, shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    /// A tensor of any type, from densely packed little-endian elements.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        anekit_ir::Tensor::new(Type::new(dtype, shape), bytes.into()).map(Self)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The elements, densely packed and little-endian.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// The elements, converted.
    pub fn to_f32(&self) -> Vec<f32> {
        self.0.to_f32()
    }

    /// Reads a NumPy `.npy` file, in either order and either endianness.
    pub fn read_npy(path: impl AsRef<Path>) -> Result<Self> {
        npy::read(path.as_ref()).map(Self)
    }

    /// Writes a NumPy `.npy` file, whole or not at all.
    pub fn write_npy(&self, path: impl AsRef<Path>) -> Result<()> {
        npy::write(path.as_ref(), &self.0)
    }

    /// Reads the named tensors of a NumPy `.npz` file.
    pub fn read_npz(path: impl AsRef<Path>) -> Result<Vec<(String, Self)>> {
        Ok(npy::read_npz(path.as_ref())?.into_iter().map(|(name, tensor)| (name, Self(tensor))).collect())
    }

    /// Writes named tensors as a NumPy `.npz` file, whole or not at all.
    pub fn write_npz(path: impl AsRef<Path>, tensors: &[(impl AsRef<str>, Self)]) -> Result<()> {
        npy::write_npz(path.as_ref(), &unwrapped(tensors))
    }
}

pub(crate) fn unwrapped(tensors: &[(impl AsRef<str>, Tensor)]) -> Vec<(String, anekit_ir::Tensor)> {
    tensors.iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor.0.clone())).collect()
}
