//! Between numpy's arrays and tensors.

use anekit::{DType, Error, Result, Tensor};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyString, PyTuple};

use crate::errors::{attached, exception};

const NUMPY_NAMES: [(DType, &str); 12] = [
    (DType::Fp32, "float32"),
    (DType::Fp16, "float16"),
    (DType::Fp64, "float64"),
    (DType::Bool, "bool"),
    (DType::Int8, "int8"),
    (DType::Int16, "int16"),
    (DType::Int32, "int32"),
    (DType::Int64, "int64"),
    (DType::Uint8, "uint8"),
    (DType::Uint16, "uint16"),
    (DType::Uint32, "uint32"),
    (DType::Uint64, "uint64"),
];

fn known_name(dtype: DType) -> Option<&'static str> {
    NUMPY_NAMES.iter().find(|(own, _)| *own == dtype).map(|(_, name)| *name)
}

/// A type that numpy lacks reaches Python as float32.
pub fn numpy_name(dtype: DType) -> &'static str {
    known_name(dtype).unwrap_or("float32")
}

pub fn dtype_named(name: &str) -> Result<DType> {
    NUMPY_NAMES.iter().find(|(_, own)| *own == name).map(|(dtype, _)| *dtype).ok_or_else(|| {
        Error::unsupported(format!("arrays of {name} are not supported"), "use floats, integers or bools")
    })
}

/// `name` is for error messages.
pub fn to_tensor(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    static PACKED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = value.py();
    let (dtype, shape, bytes): (Bound<'_, PyString>, Vec<usize>, Bound<'_, PyBytes>) =
        PACKED.import(py, "anekit._arrays", "packed")?.call1((name, value))?.extract()?;
    let dtype = dtype.to_str()?;
    attached(py, || {
        Tensor::from_bytes(dtype_named(dtype)?, &shape, bytes.as_bytes().to_vec())
            .map_err(|error| error.within(format_args!("`{name}`")))
    })
}

pub fn to_tensors(arrays: &Bound<'_, PyDict>) -> PyResult<Vec<(String, Tensor)>> {
    let named = |(key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
        let name: String = key.extract().map_err(|_| {
            let cause = format!("an input is named {key:?}");
            exception(key.py(), &Error::invalid(cause, "name each input with a string"))
        })?;
        to_tensor(&name, &value).map(|tensor| (name, tensor))
    };
    // Converting runs Python code, during which another thread may change the dict.
    arrays.iter().collect::<Vec<_>>().into_iter().map(named).collect()
}

/// A writable array with memory of its own.
pub fn to_array<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    static NDARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(dtype) = known_name(tensor.dtype()) else {
        return to_array(py, &attached(py, || Tensor::from_f32(tensor.shape(), &tensor.to_f32()))?);
    };
    let (shape, bytes) = (PyTuple::new(py, tensor.shape())?, PyByteArray::new(py, tensor.as_bytes()));
    NDARRAY.import(py, "numpy", "ndarray")?.call1((shape, dtype, bytes))
}
