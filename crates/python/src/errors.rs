//! Errors and panics, as the exceptions of `anekit.errors`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anekit::{Error, ErrorKind, Result};
use pyo3::prelude::*;

use crate::options::HOOKS;

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::InvalidInput => "InvalidInputError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::Refused => "RefusedError",
        ErrorKind::Overflow => "RangeError",
        ErrorKind::Inexact => "InexactError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Timeout => "DeviceTimeoutError",
        ErrorKind::Network => "NetworkError",
        ErrorKind::System => "OperatingSystemError",
        _ => "InternalError",
    };
    let made = py
        .import(HOOKS)
        .and_then(|hooks| hooks.call_method1("exception", (class, error.cause(), error.remedy())));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// For work that is too short to release the GIL for.
pub fn attached<T>(py: Python<'_>, work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    Error::caught(work).map_err(|error| exception(py, &error))
}

/// Works with the GIL released.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(|| Error::caught(work)).map_err(|error| exception(py, &error))
}

/// Only for use within [`detached`]: the holder may be waiting for the GIL, to report an event.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
