//! Checkpoints, architectures and text generation.
