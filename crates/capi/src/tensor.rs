//! Tensors as C describes them.

use std::ffi::{c_char, c_void};

use anekit::{DType, Error, Result, Tensor};

use crate::arguments::{array, utf8};

/// Describes a dense, row-major array. It owns nothing.
#[repr(C)]
pub struct AnekitTensor {
    /// May be NULL for a model's only input.
    pub name: *const c_char,
    /// "fp32", "fp16", "int32", "int64", "uint8", "bool" and so on.
    pub dtype: *const c_char,
    pub shape: *const usize,
    pub rank: usize,
    pub data: *const c_void,
    /// In bytes. It must agree with the type and the shape.
    pub size: usize,
}

impl AnekitTensor {
    pub(crate) unsafe fn copied(&self) -> Result<(&str, Tensor)> {
        // SAFETY: each pointer is null or what the header says.
        let (name, dtype, shape) = unsafe {
            let name = if self.name.is_null() { "" } else { utf8(self.name, "name")? };
            (name, utf8(self.dtype, "dtype")?, array(self.shape, self.rank, "shape")?)
        };
        let dtype = DType::from_name(dtype).ok_or_else(|| {
            Error::invalid(
                format!("there is no type {dtype:?}"),
                "use fp32, fp16, int32, int64, uint8 or bool",
            )
        })?;
        // Before anything is read, since a wrong size may reach past the data.
        let bits = shape.iter().try_fold(dtype.bits(), |bits, &extent| bits.checked_mul(extent));
        if bits.map(|bits| bits.div_ceil(8)) != Some(self.size) {
            let cause =
                format!("a tensor of {dtype} with the shape {shape:?} does not have {} bytes", self.size);
            return Err(Error::invalid(cause, "check that its type, its shape and its size belong together"));
        }
        // SAFETY: it is null or has `size` bytes.
        let data = unsafe { array(self.data.cast::<u8>(), self.size, "data") }?;
        Ok((name, Tensor::from_bytes(dtype, shape, data.into())?))
    }
}

pub unsafe fn copies<'a>(inputs: *const AnekitTensor, count: usize) -> Result<Vec<(&'a str, Tensor)>> {
    // SAFETY: it is null or has `count` tensors, each as the header says.
    unsafe { array(inputs, count, "inputs")?.iter().map(|input| input.copied()).collect() }
}
