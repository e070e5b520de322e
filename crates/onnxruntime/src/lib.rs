//! An execution provider for ONNX Runtime's plugin API. The C library and the Python extension both export it.
//!
//! [`graph`] turns ONNX Runtime's nodes back into ONNX, [`claims`] chooses among them, and each fused
//! [`piece`] runs as any ONNX model does.

#![allow(unsafe_code)]

mod abi;
mod api;
mod claims;
mod factory;
mod graph;
mod piece;
mod provider;

pub use factory::{CreateEpFactories, ReleaseEpFactory};
