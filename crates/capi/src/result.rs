//! What any function gives back.

use std::ffi::{CString, c_char};

use anekit::Tensor;
use serde_json::Value;

use crate::arguments::c_string;
use crate::error::free;
use crate::tensor::AnekitTensor;

/// A text, details in JSON, and tensors. Each function says which it fills; the others are empty.
pub struct AnekitResult {
    text: CString,
    json: CString,
    tensors: Vec<AnekitTensor>,
    /// What `tensors` point into. The data is in words, so that it is aligned for any element.
    owners: Vec<([CString; 2], Vec<usize>, Vec<u64>)>,
}

impl AnekitResult {
    pub(crate) fn new(text: &str, json: &Value) -> Self {
        Self {
            text: c_string(text),
            json: c_string(&json.to_string()),
            tensors: Vec::new(),
            owners: Vec::new(),
        }
    }

    pub(crate) fn with(mut self, name: &str, tensor: &Tensor) -> Self {
        let (bytes, shape) = (tensor.as_bytes(), tensor.shape().to_vec());
        let mut words = vec![0u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        self.owners.push(([name, tensor.dtype().name()].map(c_string), shape, words));
        let ([name, dtype], shape, words) = &self.owners[self.owners.len() - 1];
        let (name, dtype, data) = (name.as_ptr(), dtype.as_ptr(), words.as_ptr().cast());
        self.tensors.push(AnekitTensor {
            name,
            dtype,
            shape: shape.as_ptr(),
            rank: shape.len(),
            data,
            size: bytes.len(),
        });
        self
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_result_text(result: Option<&AnekitResult>) -> *const c_char {
    result.map_or(c"", |result| &result.text).as_ptr()
}

/// One object.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_result_json(result: Option<&AnekitResult>) -> *const c_char {
    result.map_or(c"{}", |result| &result.json).as_ptr()
}

/// NULL past the last.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_result_tensor(result: Option<&AnekitResult>, index: usize) -> *const AnekitTensor {
    result.and_then(|result| result.tensors.get(index)).map_or(std::ptr::null(), std::ptr::from_ref)
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_result_free(result: Option<Box<AnekitResult>>) {
    free(result);
}
