//! MIL text, weight blobs and NumPy files.

pub mod blob;
pub mod mil;
mod model;
pub mod npy;

pub use model::{ReadOptions, read_model};
