//! The `anekit` command and the language-model path, as a user meets them.

mod bad_input;
mod cache;
mod checkpoints;
mod commands;
mod downloads;
mod generation;
mod overflow;
mod real_model;
mod sandbox;
