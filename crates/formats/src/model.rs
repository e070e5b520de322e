//! Reads a model in any format, which its path tells.

use std::path::Path;

use anekit_base::Result;
use anekit_ir::Graph;

use crate::mil::{self, WeightFiles};

/// Which graph of a model is wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadOptions {
    /// By default the model's own choice, `main`, or the only one.
    pub function: Option<String>,
    /// The shapes of flexible inputs, by name.
    pub shapes: Vec<(String, Vec<usize>)>,
}

pub fn read_model(path: &Path, options: &ReadOptions, weights: &WeightFiles) -> Result<Graph> {
    let file = if path.is_dir() { path.join("model.mil") } else { path.to_owned() };
    mil::read(&file, options.function.as_deref(), weights)
}
