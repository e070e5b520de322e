//! Runs neural networks directly on the Apple Neural Engine, with no Core ML, or on a fast simulator
//! with the chip's own arithmetic. The `ane` device has not yet run on Apple hardware.
//!
//! ```
//! # mod scene { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/docs/scene.rs")); }
//! # let _folder = scene::enter();
//! use anekit::{GenerateOptions, LanguageModel, Options};
//!
//! let mut model = LanguageModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::new())?;
//! let answer = model.generate("What is the capital of France?", &GenerateOptions::new())?;
//! println!("{} (on {})", answer.text, model.device());
//! # assert!(!answer.tokens.is_empty());
//! # Ok::<(), anekit::Error>(())
//! ```
//!
//! [`LanguageModel`] generates and scores text, [`Encoder`] embeds and reranks it, [`Classifier`] labels texts and
//! images, [`Transcriber`] writes speech down, [`Model`] runs a Core ML, MIL or ONNX model, and [`compile`] writes any of them to a folder that it can load.
//! The library prints nothing; see [`Options::on_event`].

#![warn(missing_docs)]

pub mod check;
mod classifier;
mod compile;
mod encoder;
pub mod graph;
mod language_model;
mod media;
mod metal;
mod model;
mod options;
mod request;
mod tensor;
pub mod train;
mod training_run;
mod transcriber;

pub use anekit_base::{Error, ErrorKind, Event, Result};
pub use anekit_compiler::Chip;
pub use anekit_ir::DType;
pub use anekit_media::{Audio, Image};
pub use anekit_models::{AdapterInfo, Candidate, Piece, Reply, TokenChoice, Tool, ToolChoice};
pub use anekit_models::{Classification, Embeddings, Label, ModelKind, Ranking};
pub use anekit_models::{Finish, GenerateOptions, Generation, Message, Prompt, Score, ToolCall};
pub use anekit_models::{Segment, TranscribeOptions, Transcript, TranscriptFormat, Window};
pub use anekit_runtime::DeviceChoice as Device;
pub use anekit_runtime::Quantization;
pub use anekit_runtime::cache::{Cache, CacheEntry};
pub use check::check;
pub use classifier::Classifier;
pub use compile::{Compiled, Sample, compile, compile_for_whisper_cpp, default_chip};
pub use encoder::{Encoder, model_kind, pull};
pub use language_model::LanguageModel;
pub use media::media_input;
pub use metal::SharedEvent;
pub use model::{ChosenClass, Model, Outputs, Port};
pub use options::Options;
pub use request::{Buffer, PinnedMemory, Request, Ticket};
pub use tensor::Tensor;
pub use transcriber::Transcriber;

/// The examples in the README and the manual are ones that run in this crate's documentation.
///
/// ```
/// let read = |file: &str| std::fs::read_to_string(format!("{}/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
/// for (page, source) in [("README", "lib"), ("docs/graphs", "graph"), ("docs/hardware", "model")] {
///     let (text, docs) = (read(&format!("../../{page}.md")), read(&format!("src/{source}.rs")));
///     let docs: Vec<&str> = docs.lines().map(|line| line.trim_start_matches([' ', '/', '!'])).collect();
///     let examples: Vec<&str> = text.split("`rust\n").skip(1).collect();
///     assert!(!examples.is_empty(), "{page}");
///     for example in examples {
///         let example: Vec<&str> = example.lines().take_while(|line| !line.starts_with('`')).collect();
///         assert!(docs.windows(example.len()).any(|lines| lines == example), "{page}");
///     }
/// }
/// ```
#[cfg(doctest)]
struct Manual;
