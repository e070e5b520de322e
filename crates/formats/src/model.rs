//! Reads a model in any format, which its path tells.

use std::path::Path;

use anekit_base::{Error, Result};
use anekit_ir::Graph;

use crate::coreml::{self, Chosen, Container};
use crate::mil::syntax::Variable;
use crate::mil::{self, ValueReader, WeightFiles};
use crate::{Signature, onnx};

/// Which graph of a model is wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadOptions {
    /// By default the model's own choice, `main`, or the only one.
    pub function: Option<String>,
    /// The shapes of flexible inputs, by name.
    pub shapes: Vec<(String, Vec<usize>)>,
}

/// Whether `path` is meant for [`read_model`], rather than a Hub id or a checkpoint.
pub fn is_model(path: &Path) -> bool {
    path.is_file()
        || coreml::is_container(path)
        || ["mil", "mlpackage", "mlmodelc", "mlmodel", "onnx"].iter().any(|ending| ends_in(path, ending))
}

pub(crate) fn ends_in(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
}

/// An ONNX model has the one function `main`.
fn is_onnx(path: &Path, options: &ReadOptions) -> Result<bool> {
    match options.function.as_deref() {
        Some(function) if function != "main" && ends_in(path, "onnx") => Err(Error::invalid(
            format!("{} has no function `{function}`", path.display()),
            "name no function: an ONNX model has just one",
        )),
        _ => Ok(ends_in(path, "onnx")),
    }
}

/// Reads a `.mlpackage`, `.mlmodelc`, `.mlmodel`, `.onnx` or `.mil`, or a folder that holds `model.mil`.
pub fn read_model(path: &Path, options: &ReadOptions, weights: &WeightFiles) -> Result<Graph> {
    if is_onnx(path, options)? {
        return onnx::read(path, &options.shapes);
    }
    let container = Container::open(path)?;
    let Chosen { source, folder, function, default_shapes, .. } = container.choose(options)?;
    mil::import(ValueReader { source, folder, weights }, &function, &options.shapes, &default_shapes)
}

/// Needs neither weights nor shapes.
pub fn read_signature(path: &Path, options: &ReadOptions) -> Result<Signature> {
    if is_onnx(path, options)? {
        return onnx::signature(path);
    }
    let container = Container::open(path)?;
    let Chosen { function, function_count, images, .. } = container.choose(options)?;
    let names = |is_wanted: fn(&Variable<'_>) -> bool| {
        function.parameters.iter().filter(|own| is_wanted(own)).map(|own| own.name.text.to_owned()).collect()
    };
    Ok(Signature {
        inputs: names(|own| !own.is_state()),
        flexible: names(|own| own.is_flexible()),
        images,
        verbatim: container.text_file().filter(|_| function.is_verbatim()).map(Path::to_owned),
        function: function.name.text.into(),
        is_classifier: function.uses("classify"),
        has_other_functions: function_count > 1,
    })
}
