//! Compiling ahead of time.

use std::path::{Path, PathBuf};

use anekit_driver::{Compilation, Summary};
use anekit_models::{Pipeline, Source};

use crate::tensor::unwrapped;
use crate::{Chip, Error, Options, Result, Tensor};

/// Typical input, from which the compiler learns how large each value gets, and on which it verifies its result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Sample {
    /// For a Core ML, MIL or ONNX model: all its inputs for one run.
    Tensors(Vec<(String, Tensor)>),
    /// For a language model: text, beside the built-in samples. For an encoder, each line is a text.
    Text(String),
}

/// What [`compile`] wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// The folder of each engine program, which holds `model.mil` and `weights/weight.bin`. For a Core
    /// ML package, the package.
    pub programs: Vec<PathBuf>,
    /// The number of steps that are left to the host.
    pub host_steps: usize,
    /// The relative error against fp32 on the samples, on the simulator. `None` without samples.
    pub output_error: Option<f64>,
    /// The layers that stay in fp32, because fp16 would get them wrong.
    pub kept_in_fp32: Vec<String>,
}

impl Compiled {
    fn new(programs: Vec<PathBuf>, Summary { output_error, host_steps, kept_in_fp32 }: Summary) -> Self {
        Self { programs, host_steps, output_error, kept_in_fp32 }
    }
}

/// This Mac's chip, or else [`Chip::default`].
pub fn default_chip() -> Chip {
    anekit_runtime::device::ane::NeuralEngine::chip_of_this_machine().unwrap_or_default()
}

/// Compiles a Core ML, MIL or ONNX model, a language model or an encoder for `chip` into the folder `out`,
/// which then holds all that running it needs. `out` may be new, empty or an earlier compiled folder.
/// Nothing is written if the samples' outputs are past the [tolerance](Options::tolerance).
///
/// If `out` ends in `.mlpackage` it becomes a Core ML package with the source's ports. Such a package
/// does not report overflow, and cannot hold a model that generates tokens. A text encoder's takes `input_ids` and
/// `attention_mask` of 128 tokens, unless [`Options::shape`] gives `input_ids` another length.
pub fn compile(
    model: impl AsRef<Path>,
    out: impl AsRef<Path>,
    chip: Chip,
    samples: &[Sample],
    options: &Options,
) -> Result<Compiled> {
    let (model, out, settings) = (model.as_ref(), out.as_ref(), &options.settings);
    let source = Source::resolve(model, &settings.reporter)?;
    if matches!(source, Source::Compiled(_)) {
        return Err(Error::invalid(
            format!("{} is compiled already", model.display()),
            "compile the model that it was made from",
        ));
    }
    let (mut tensors, mut texts) = (Vec::new(), Vec::new());
    for sample in samples {
        match sample {
            Sample::Tensors(inputs) => tensors.push(unwrapped(inputs)),
            Sample::Text(text) => texts.push(text.clone()),
        }
    }
    let is_package = out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("mlpackage"));
    let compilation = Compilation { path: model, options: &options.read, samples: &tensors, chip, settings };
    let folder = match Pipeline::of(source, options.adapter.as_deref(), settings)? {
        Err(_) if !texts.is_empty() => {
            return Err(Error::invalid(
                "this model's samples are tensors, not text",
                "give NAME=FILE.npy or FILE.npz",
            ));
        }
        Ok(_) if !tensors.is_empty() => {
            return Err(Error::invalid(
                "the samples of a language model or an encoder are text, not tensors",
                "give a text file",
            ));
        }
        Ok(pipeline) if is_package && texts.is_empty() => {
            let length = match &options.read.shapes[..] {
                [] => None,
                [(name, shape)] if name == "input_ids" && shape.len() == 2 && shape[0] == 1 => Some(shape[1]),
                _ => {
                    return Err(Error::invalid(
                        "only the length of a text can be chosen",
                        "give the option `shape=input_ids=1x128`",
                    ));
                }
            };
            let (graph, samples) = pipeline.standalone(length, settings)?;
            let summary = Compilation { samples: &samples, ..compilation }.write_package(Some(graph), out)?;
            return Ok(Compiled::new(vec![out.to_owned()], summary));
        }
        Ok(_) if is_package => {
            return Err(Error::invalid("a package's samples are built in", "leave out the option `input`"));
        }
        Err(_) if is_package => {
            return Ok(Compiled::new(vec![out.to_owned()], compilation.write_package(None, out)?));
        }
        Err(_) => compilation.write_folder(out)?,
        Ok(pipeline) => pipeline.with(options.setup.extras)?.compile(&texts, chip, out, settings)?,
    };
    Ok(Compiled::new(folder.engine_programs(), Summary::of(&folder)?))
}

/// Compiles the encoder of a Whisper checkpoint into the folder `out`, which whisper.cpp then runs through the C library.
pub fn compile_for_whisper_cpp(
    model: impl AsRef<Path>,
    out: impl AsRef<Path>,
    chip: Chip,
    options: &Options,
) -> Result<Compiled> {
    let pipeline = Pipeline::open(model.as_ref(), options.adapter.as_deref(), &options.settings)?;
    let folder = pipeline.compile_for_whisper_cpp(chip, out.as_ref(), &options.settings)?;
    Ok(Compiled::new(folder.engine_programs(), Summary::of(&folder)?))
}
