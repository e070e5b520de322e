//! `anekit._native`, on which the Python package is built. `python/anekit/_native.pyi` describes it.

#![cfg(feature = "extension")]

mod arrays;
mod buffers;
mod check;
mod errors;
mod graph;
mod media;
mod model;
mod options;
mod text;
mod train;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

// Its entry points are exported from the extension too.
use anekit_onnxruntime as _;
use pyo3::prelude::*;

/// Runs the `anekit` command, and gives its exit status.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    let launcher = options::launcher(py)?;
    let status = errors::detached(py, || Ok(anekit_cli::run(launcher, &arguments)))?;
    // Only a Rust `main` flushes by itself. The command has reported any failure to write.
    let _ = std::io::stdout().flush();
    Ok((0..=u8::MAX).find(|&number| ExitCode::from(number) == status).unwrap_or(1))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<buffers::Buffer>()?;
    module.add_class::<buffers::Memory>()?;
    module.add_class::<buffers::Request>()?;
    module.add_class::<buffers::Ticket>()?;
    module.add_class::<graph::Graph>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<model::State>()?;
    module.add_class::<media::Transcriber>()?;
    module.add_class::<text::Classifier>()?;
    module.add_class::<text::Encoder>()?;
    module.add_class::<text::LanguageModel>()?;
    module.add_function(wrap_pyfunction!(check::check, module)?)?;
    module.add_function(wrap_pyfunction!(check::estimate_graph_ms, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(train::train, module)?)
}
