//! The C library. The doc comments become those of include/anekit.h, and cbindgen.toml has the rules that hold
//! for every function. They are what each `unsafe` here relies on.

#![allow(unsafe_code, clippy::missing_safety_doc)]

mod arguments;
mod error;
mod model;
mod options;
mod request;
mod result;
mod tasks;
mod tensor;
mod whisper_cpp;

use std::ffi::c_char;

// Its entry points are exported from this library too.
use anekit_onnxruntime as _;

/// It rises whenever a program that was built against an earlier header would break.
pub const ANEKIT_ABI_VERSION: u32 = 1;

/// The library's `ANEKIT_ABI_VERSION`, to compare with the header's.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_abi_version() -> u32 {
    ANEKIT_ABI_VERSION
}

/// The release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn anekit_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[test]
fn the_header_is_up_to_date() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let (header, mut generated) = (folder.join("include/anekit.h"), Vec::new());
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(folder.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    if std::env::var_os("ANEKIT_UPDATE").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(std::fs::read(header).unwrap() == generated, "run the tests with ANEKIT_UPDATE=1");
}
