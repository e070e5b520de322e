//! Language models: checkpoints, architectures, the decoder that drives their programs, and generation.

mod adapter;
mod checkpoint;
mod compile;
mod config;
mod decoder;
mod generate;
mod language_model;
mod llama;
mod net;
mod pretrained;
pub mod rotary;
mod source;

pub use checkpoint::Checkpoint;
pub use compile::compile_language_model;
pub use config::Config;
pub use generate::{Finish, GenerateOptions, Generation, Prompt};
pub use language_model::{LanguageModel, Score};
pub use net::{Net, Positions, Start, Weights};
pub use pretrained::Pretrained;
pub use source::{locate, locate_without_weights};
