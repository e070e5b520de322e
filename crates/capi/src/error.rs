//! Errors, and the frame of every function that can fail.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use anekit::{Error, ErrorKind, Result};

use crate::arguments::{c_string, given, refuse_in_callback};

/// A failure, with its cause and what to do about it.
pub struct AnekitError {
    kind: AnekitErrorKind,
    cause: CString,
    remedy: CString,
}

/// What sort of thing went wrong. Later versions may add to these.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum AnekitErrorKind {
    /// There is no error.
    None,
    /// An argument, a file or an option is missing or malformed.
    InvalidInput,
    /// The input uses something that anekit does not implement.
    Unsupported,
    /// The chip is known to reject the program.
    Refused,
    /// A value outgrew the chip's number range.
    Overflow,
    /// The outputs are further from fp32's than the tolerance allows.
    Inexact,
    /// The Neural Engine or Apple's runtime failed.
    Device,
    /// A call to the Neural Engine did not return in time.
    Timeout,
    /// A download failed.
    Network,
    /// The operating system failed a request.
    System,
    /// A bug in anekit.
    Internal,
}

pub fn attempt(work: impl FnOnce() -> Result<()>) -> *mut AnekitError {
    let Err(error) = refuse_in_callback().and_then(|()| Error::caught(work)) else { return null_mut() };
    let kind = match error.kind() {
        ErrorKind::InvalidInput => AnekitErrorKind::InvalidInput,
        ErrorKind::Unsupported => AnekitErrorKind::Unsupported,
        ErrorKind::Refused => AnekitErrorKind::Refused,
        ErrorKind::Overflow => AnekitErrorKind::Overflow,
        ErrorKind::Inexact => AnekitErrorKind::Inexact,
        ErrorKind::Device => AnekitErrorKind::Device,
        ErrorKind::Timeout => AnekitErrorKind::Timeout,
        ErrorKind::Network => AnekitErrorKind::Network,
        ErrorKind::System => AnekitErrorKind::System,
        _ => AnekitErrorKind::Internal,
    };
    Box::into_raw(Box::new(AnekitError {
        kind,
        cause: c_string(error.cause()),
        remedy: c_string(error.remedy()),
    }))
}

/// Puts a new handle in `out`, or null.
pub fn giving<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    work: impl FnOnce() -> Result<T>,
) -> *mut AnekitError {
    let out = out.map(|out| out.write(null_mut()));
    attempt(|| {
        let out = given(out, "out")?;
        work().map(|made| *out = Box::into_raw(Box::new(made)))
    })
}

pub fn free<T>(handle: Option<Box<T>>) {
    let _ = Error::caught(|| {
        drop(handle);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_error_kind(error: Option<&AnekitError>) -> AnekitErrorKind {
    error.map_or(AnekitErrorKind::None, |error| error.kind)
}

/// What went wrong, in one line.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_error_cause(error: Option<&AnekitError>) -> *const c_char {
    error.map_or(c"", |error| &error.cause).as_ptr()
}

/// What to do about it, in one line.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_error_remedy(error: Option<&AnekitError>) -> *const c_char {
    error.map_or(c"", |error| &error.remedy).as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_error_free(error: Option<Box<AnekitError>>) {
    free(error);
}
