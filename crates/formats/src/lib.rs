//! MIL text, weight blobs and NumPy files.

pub mod blob;
pub mod mil;
pub mod npy;
