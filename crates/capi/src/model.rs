//! Loading a model of any kind, running a graph, and checking.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::Mutex;

use anekit::{
    Classifier, Encoder, Error, LanguageModel, Model, ModelKind, Options, Port, Result, Transcriber,
};
use serde_json::json;

use crate::arguments::{file, given};
use crate::error::{AnekitError, free, giving};
use crate::options::{AnekitOptions, for_loading, has};
use crate::result::AnekitResult;
use crate::tensor::{AnekitTensor, copies};

/// A loaded model. Its kind decides which functions take it.
pub struct AnekitModel {
    loaded: Mutex<Loaded>,
}

pub enum Loaded {
    Graph(Box<Model>),
    Language(Box<LanguageModel>),
    Embedder(Encoder),
    Classifier(Classifier),
    Transcriber(Box<Transcriber>),
}

const _: () = {
    const fn can_be_shared<T: Send + Sync>() {}
    can_be_shared::<AnekitModel>();
};

impl Loaded {
    fn new(path: &Path, kind: ModelKind, options: &Options) -> Result<Self> {
        Ok(match kind {
            ModelKind::Graph => Self::Graph(Model::load(path, options)?.into()),
            ModelKind::Decoder => Self::Language(LanguageModel::load(path, options)?.into()),
            ModelKind::Embedder | ModelKind::ImageEmbedder => Self::Embedder(Encoder::load(path, options)?),
            ModelKind::Transcriber => Self::Transcriber(Transcriber::load(path, options)?.into()),
            _ => Self::Classifier(Classifier::load(path, options)?),
        })
    }

    fn function(&self) -> &'static str {
        match self {
            Self::Graph(_) => "anekit_run",
            Self::Language(_) => "anekit_generate",
            Self::Embedder(model) if model.max_tokens() == 0 => "anekit_embed_image",
            Self::Embedder(_) => "anekit_embed",
            Self::Classifier(model) if model.takes_images() => "anekit_classify_image",
            Self::Classifier(_) => "anekit_classify",
            Self::Transcriber(_) => "anekit_transcribe",
        }
    }

    pub fn misused(&self) -> Error {
        Error::invalid("the model is of another kind", format!("use {}", self.function()))
    }
}

pub fn using<T>(model: Option<&AnekitModel>, work: impl FnOnce(&mut Loaded) -> Result<T>) -> Result<T> {
    let poisoned =
        |_| Error::invalid("an earlier call on this model ended in an internal error", "load it again");
    work(&mut *given(model, "model")?.loaded.lock().map_err(poisoned)?)
}

/// Loads a Hub id, a checkpoint folder, a GGUF, Core ML, Core AI, MIL or ONNX model, or a compiled folder.
/// Options: device, threads, quantize, tolerance, cache, adapter, context, function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_load(
    path: *const c_char,
    options: Option<&AnekitOptions>,
    out: Option<&mut MaybeUninit<*mut AnekitModel>>,
) -> *mut AnekitError {
    giving(out, || {
        // SAFETY: it is null or a C string.
        let (path, settings) = (unsafe { file(path) }?, for_loading(options, |_, _| Ok(false))?);
        let kind = anekit::model_kind(path, &settings)?;
        for (key, only) in [("context", ModelKind::Decoder), ("function", ModelKind::Graph)] {
            if has(options, key) && kind != only {
                return Err(Error::invalid(
                    format!("a model of this kind has no option `{key}`"),
                    "leave it out",
                ));
            }
        }
        Ok(AnekitModel { loaded: Loaded::new(path, kind, &settings)?.into() })
    })
}

/// Text: the device, such as "sim:m4". JSON: `function`, which takes this model, and for a graph its `inputs` and
/// `outputs`, each with `name`, `dtype` and `shape`.
#[unsafe(no_mangle)]
pub extern "C" fn anekit_describe(
    model: Option<&AnekitModel>,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    let listed = |ports: Vec<Port>| {
        ports
            .iter()
            .map(|port| json!({ "name": port.name, "dtype": port.dtype.name(), "shape": port.shape }))
            .collect()
    };
    giving(out, || {
        using(model, |loaded| {
            let mut json = json!({ "function": loaded.function() });
            let device = match loaded {
                Loaded::Graph(model) => {
                    (json["inputs"], json["outputs"]) = (listed(model.inputs()), listed(model.outputs()));
                    model.device()
                }
                Loaded::Language(model) => model.device(),
                Loaded::Embedder(model) => model.device(),
                Loaded::Classifier(model) => model.device(),
                Loaded::Transcriber(model) => model.device(),
            };
            Ok(AnekitResult::new(&device, &json))
        })
    })
}

/// Runs a graph. The first run in each shape compiles it, and verifies it against fp32. Tensors: the outputs.
/// Text: a Core ML classifier's label. JSON: `ms`, `output_error`, `ran_in_fp32`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_run(
    model: Option<&AnekitModel>,
    inputs: *const AnekitTensor,
    count: usize,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    giving(out, || {
        // SAFETY: it is null or has `count` tensors.
        let inputs = unsafe { copies(inputs, count) }?;
        let outputs = using(model, |loaded| match loaded {
            Loaded::Graph(model) => model.run(&inputs),
            other => Err(other.misused()),
        })?;
        let ms = outputs.elapsed.as_secs_f64() * 1e3;
        let json =
            json!({ "ms": ms, "output_error": outputs.output_error, "ran_in_fp32": outputs.ran_in_fp32 });
        let result = AnekitResult::new(&outputs.label.map(|label| label.text).unwrap_or_default(), &json);
        Ok(outputs.tensors.iter().fold(result, |result, (name, tensor)| result.with(name, tensor)))
    })
}

/// Says whether a model runs on a chip, and about how fast. With inputs it also compares the simulator with fp32.
/// Options: chip, and those of `anekit_load` but device and context. Text: the verdict, such as "runs" or "blocked".
/// JSON: the report, as `anekit check --json` gives it for each chip.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anekit_check(
    path: *const c_char,
    inputs: *const AnekitTensor,
    count: usize,
    options: Option<&AnekitOptions>,
    out: Option<&mut MaybeUninit<*mut AnekitResult>>,
) -> *mut AnekitError {
    giving(out, || {
        let mut chip = anekit::default_chip();
        let options = for_loading(options, |key, value| match key {
            "chip" => value.parse().map(|own| chip = own).map(|()| true),
            "device" | "context" => Err(Error::invalid(
                format!("checking has no option `{key}`"),
                "leave it out; `chip` names the chip",
            )),
            _ => Ok(false),
        })?;
        // SAFETY: each is null or what the header says.
        let (path, inputs) = unsafe { (file(path)?, copies(inputs, count)?) };
        let report = json!(anekit::check(path, &[chip], &inputs, &options)?[0]);
        Ok(AnekitResult::new(report["verdict"].as_str().unwrap_or_default(), &report))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anekit_model_free(model: Option<Box<AnekitModel>>) {
    free(model);
}
