//! Runs neural networks as the Apple Neural Engine does: compiled to MIL, with no Core ML, on a fast
//! simulator with the chip's own arithmetic.
//!
//! ```no_run
//! use anekit::{GenerateOptions, LanguageModel, Options};
//!
//! let mut model = LanguageModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::new())?;
//! let answer = model.generate("What is the capital of France?", &GenerateOptions::new())?;
//! println!("{} (on {})", answer.text, model.device());
//! # Ok::<(), anekit::Error>(())
//! ```
//!
//! [`LanguageModel`] generates and scores text, [`Model`] runs a MIL program, and [`compile`] writes
//! either kind to a folder that both can load. The library prints nothing; see [`Options::on_event`].

#![warn(missing_docs)]

mod compile;
mod language_model;
mod model;
mod options;
mod tensor;

pub use anekit_base::{Error, ErrorKind, Event, Result};
pub use anekit_compiler::Chip;
pub use anekit_ir::DType;
pub use anekit_models::{Finish, GenerateOptions, Generation, Prompt, Score};
pub use anekit_runtime::DeviceChoice as Device;
pub use anekit_runtime::cache::{Cache, CacheEntry};
pub use compile::{Compiled, Sample, compile};
pub use language_model::LanguageModel;
pub use model::{Model, Outputs, Port};
pub use options::Options;
pub use tensor::Tensor;
