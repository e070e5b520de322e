//! Models from checkpoints: what a name refers to, the architectures, and the host code that drives their programs.

mod arch;
mod config;
pub mod nn;
mod pipeline;
mod run;
mod source;
mod stored;
mod tasks;
mod weights;

pub use anekit_text::{Message, Tool, ToolCall, ToolChoice};
pub use config::{Config, DecoderConfig};
pub use pipeline::Pipeline;
pub use run::encoder::pooling::Pooling;
pub use source::gguf::expand as expand_gguf;
pub use source::{Files, ModelKind, Source};
pub use stored::{Description, Pass, Work};
pub use tasks::Extras;
pub use tasks::classify::{Classification, Label};
pub use tasks::embed::{Embeddings, Encoder, Ranking};
pub use tasks::generate::{
    Candidate, Finish, GenerateOptions, Generation, LanguageModel, Piece, Prompt, Reply, Score, Setup,
    TokenChoice,
};
pub use tasks::trainee::{Reading, Trainee};
pub use tasks::transcribe::{Segment, TranscribeOptions, Transcriber, Transcript, TranscriptFormat, Window};
pub use tasks::vision::Vision;
pub use weights::adapter::{Adapter, AdapterInfo, Matrices, Update, merged};
pub use weights::saving::merge;
pub use weights::{Pretrained, weight_files};
