//! Training: blocks and their scaling, the optimizer, data, and the files of a run.

pub mod data;
pub mod export;
pub mod origin;
