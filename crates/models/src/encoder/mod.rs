//! Encoders: embedding and reranking with BERT and its kin.
//!
//! The host looks tokens up and packs several texts into a row, where a mask keeps them apart. One
//! program for each length of row runs all the layers. The host pools each text's tokens, and a last
//! program, the head, applies any dense layers to the pooled vectors.

mod bert;
mod compile;
mod config;
mod files;
mod kind;
mod model;
mod packing;
mod pooling;
mod recipe;
mod runner;
mod spec;

pub use compile::compile_encoder;
pub use kind::ModelKind;
pub(crate) use kind::refuse_as_language_model;
pub use model::{Embeddings, Encoder, Ranking};

/// The names of the functions' ports.
mod port {
    pub const EMBEDDED: &str = "embedded";
    pub const MASK: &str = "mask";
    pub const HIDDEN: &str = "hidden";
    pub const POOLED: &str = "pooled";
    pub const RESULT: &str = "result";
}
