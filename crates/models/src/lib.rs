//! Language models: checkpoints, architectures, the decoder that drives their programs, and generation.

mod checkpoint;
mod compile;
mod config;
mod decoder;
mod generate;
mod language_model;
mod llama;
mod rotary;
mod source;

pub use compile::compile_language_model;
pub use generate::{Finish, GenerateOptions, Generation, Prompt};
pub use language_model::{LanguageModel, Score};
