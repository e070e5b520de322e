//! MIL text: parsed to a syntax tree, imported as a graph, and printed from one.

mod import;
mod lexer;
mod number;
mod parser;
mod print;
mod source;
pub mod syntax;
mod value;
mod weights;

use std::path::Path;

use anekit_base::{Result, files};
use anekit_ir::Graph;

pub use self::print::{WEIGHT_FILE, print};
use self::source::Source;
pub use self::weights::WeightFiles;

/// Stands for the file's name in errors about text that came from no file.
const UNNAMED: &str = "<mil>";

/// Parses the whole language, whether or not anekit implements the ops and types.
pub fn parse(text: &str) -> Result<syntax::Program<'_>> {
    parser::parse(Source { name: UNNAMED, text })
}

/// Imports `function`; by default `main`, or else the only one. Weights are found beside the file.
pub fn read(path: &Path, function: Option<&str>, weights: &WeightFiles) -> Result<Graph> {
    let (name, text) = (path.display().to_string(), files::read_text(path)?);
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    import::import(Source { name: &name, text: &text }, folder, function, weights)
}

/// [`read`] for text in memory. `folder` is what `@model_path` stands for.
pub fn read_str(text: &str, folder: &Path, function: Option<&str>, weights: &WeightFiles) -> Result<Graph> {
    import::import(Source { name: UNNAMED, text }, folder, function, weights)
}
