//! Reads a model in any format, which its path tells.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anekit_base::{Error, Result};
use anekit_ir::{Builder, Graph, Oracle, Tensor};

use crate::coreml::{self, Container};
use crate::mil::WeightFiles;
use crate::{Signature, coreai, onnx};

/// Which graph of a model is wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadOptions {
    /// By default the model's own choice, `main`, or the only one.
    pub function: Option<String>,
    /// The shapes of flexible inputs, by name.
    pub shapes: Vec<(String, Vec<usize>)>,
}

/// Whether `path` is meant for [`ModelFile`], rather than a Hub id or a checkpoint.
pub fn is_model(path: &Path) -> bool {
    path.is_file()
        || coreml::is_container(path)
        || coreai::is_asset(path)
        || ["mil", "mlpackage", "mlmodelc", "mlmodel", "onnx"].iter().any(|ending| ends_in(path, ending))
}

pub(crate) fn ends_in(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
}

/// A `.mlpackage`, `.mlmodelc`, `.mlmodel`, `.aimodel`, `.onnx` or `.mil`, or a folder that holds `model.mil`. It is decoded once,
/// and gives a graph for each choice of shapes.
pub struct ModelFile {
    pub path: PathBuf,
    decoded: Decoded,
    weights: WeightFiles,
}

enum Decoded {
    Onnx(onnx::Decoded),
    CoreMl(Container),
    CoreAi(coreai::Asset),
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        let decoded = if ends_in(path, "onnx") {
            Decoded::Onnx(onnx::Decoded::open(path)?)
        } else if coreai::is_asset(path) {
            Decoded::CoreAi(coreai::Asset::open(path)?)
        } else {
            Decoded::CoreMl(Container::open(path)?)
        };
        Ok(Self { path: path.into(), decoded, weights: WeightFiles::default() })
    }

    /// An ONNX graph in memory. `name` stands for its path.
    pub fn of_onnx(name: &str, graph: onnx::proto::Graph, opset: i64) -> Result<Self> {
        let decoded = Decoded::Onnx(onnx::Decoded::new(Path::new(name), graph, Vec::new(), Some(opset))?);
        Ok(Self { path: name.into(), decoded, weights: WeightFiles::default() })
    }

    /// For a model whose shapes and branches follow from its inputs' shapes.
    pub fn read(&self, options: &ReadOptions, example: &[(String, Tensor)]) -> Result<(Signature, Graph)> {
        let mut signature = Signature::default();
        self.read_into(&mut signature, options, example, None).map(|graph| (signature, graph))
    }

    /// Flexible inputs that `options` leave open get their shapes from `example`. If `oracle` fails, `signature`
    /// still says all about the inputs.
    pub fn read_into(
        &self,
        signature: &mut Signature,
        options: &ReadOptions,
        example: &[(String, Tensor)],
        oracle: Option<Arc<dyn Oracle>>,
    ) -> Result<Graph> {
        let (mut b, function) = (Builder::consulting(oracle), options.function.as_deref());
        let shapes = |signature: &mut Signature, own: Signature| {
            *signature = own;
            signature.fix_shapes(options, example).shapes
        };
        let imported = match &self.decoded {
            Decoded::CoreMl(container) => {
                let stage = container.choose(function)?;
                let shapes = shapes(signature, stage.signature());
                let is_folded = stage.import(&mut b, signature, &self.weights, &shapes)?;
                return Ok(if is_folded { b.finish_pruned() } else { b.finish() });
            }
            Decoded::Onnx(model) => {
                let shapes =
                    only_main(&self.path, function).map(|()| shapes(signature, model.signature()))?;
                model.import(&mut b, signature, &shapes)
            }
            Decoded::CoreAi(asset) => asset.choose(function).and_then(|entry| {
                let shapes = shapes(signature, entry.signature());
                entry.import(&mut b, signature, &shapes)
            }),
        };
        imported.map(|()| b.finish_pruned()).map_err(|error| error.within(self.path.display()))
    }
}

pub(crate) fn only_main(path: &Path, function: Option<&str>) -> Result<()> {
    function.filter(|function| *function != "main").map_or(Ok(()), |function| {
        let cause = format!("{} has no function `{function}`", path.display());
        Err(Error::invalid(cause, "name no function: a model of this kind has just one"))
    })
}
