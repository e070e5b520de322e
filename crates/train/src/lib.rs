//! Training: blocks and their scaling, the optimizer, data, and the files of a run.

mod checkpoint;
pub mod data;
mod engine;
pub mod export;
mod graph;
mod language;
mod mpi;
pub mod origin;
mod peers;
pub mod run;
pub mod schedule;

pub use engine::{AdamW, Outcome, Times};
pub use graph::GraphTrainer;
pub use language::{LanguageTrainer, Lora, Setup};
pub use peers::{Alone, Peers};
