//! The `anekit` command and the language-model path, as a user meets them.

mod adapters;
mod bad_input;
mod cache;
mod check;
mod checkpoints;
mod commands;
mod coreml;
mod doctor;
mod downloads;
mod generation;
mod overflow;
#[cfg(feature = "mpi")]
mod ranks;
mod real_model;
mod sandbox;
#[cfg(feature = "stand-in")]
mod stand_in;
mod training;
mod training_data;
