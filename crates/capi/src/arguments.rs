//! What comes from C, checked as far as it can be. A pointer that is not null is taken to be what the header says.

use std::cell::Cell;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anekit::{Error, Result};

thread_local! {
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Error::invalid(format!("`{name}` is NULL"), "pass what anekit.h describes"))
}

unsafe fn bytes<'a>(pointer: *const c_char, name: &str) -> Result<&'a [u8]> {
    // SAFETY: it is not null, so it is a C string.
    given((!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_bytes()), name)
}

pub unsafe fn utf8<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: it is null or a C string.
    str::from_utf8(unsafe { bytes(pointer, name) }?)
        .map_err(|error| Error::invalid(format!("`{name}` is not UTF-8: {error}"), "convert it to UTF-8"))
}

pub unsafe fn file<'a>(pointer: *const c_char) -> Result<&'a Path> {
    // SAFETY: it is null or a C string.
    unsafe { bytes(pointer, "path") }.map(|bytes| OsStr::from_bytes(bytes).as_ref())
}

pub unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    given((!first.is_null()).then_some(()), name)?;
    // No machine addresses more, so such a count is a negative number or garbage.
    if count.saturating_mul(size_of::<T>()) >> 47 > 0 || !first.is_aligned() {
        return Err(Error::invalid(
            format!("`{name}` cannot be an array of {count}"),
            "check the pointer and the count",
        ));
    }
    // SAFETY: it is aligned and not null, so it has `count` items.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// C cannot take a zero inside a text, so it gets the replacement character there.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

pub fn calling_back<T>(callback: impl FnOnce() -> T) -> T {
    IS_IN_CALLBACK.set(true);
    let answer = callback();
    IS_IN_CALLBACK.set(false);
    answer
}

/// Such a call could wait for a model that its own thread holds.
pub fn refuse_in_callback() -> Result<()> {
    match IS_IN_CALLBACK.get() {
        true => Err(Error::invalid(
            "anekit was called from one of its callbacks",
            "make the call after the callback has returned",
        )),
        false => Ok(()),
    }
}
