//! A file that a command writes. It never replaces one that the command reads, or one of the model's.

use std::fs;
use std::path::{Path, PathBuf};

use anekit::{Error, Result};
use anekit_base::{files, folders};

/// An earlier result may lie in a model's folder.
const RESULTS: [&str; 4] = ["npy", "npz", "html", "svg"];

pub struct Output {
    given: PathBuf,
    /// At the end of any links.
    target: PathBuf,
}

impl Output {
    /// `read` are the command's models, adapters and inputs.
    pub fn new<'a>(path: &Path, read: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let dangling = || Some(path.parent()?.join(fs::read_link(path).ok()?));
        let target = path
            .canonicalize()
            .ok()
            .filter(|target| target.is_file())
            .or_else(|| dangling().filter(|_| !path.exists()));
        let output = Self { given: path.to_owned(), target: target.unwrap_or_else(|| path.to_owned()) };
        if !output.target.is_file() {
            return Ok(output);
        }
        let is_a_result =
            |file: &PathBuf| file.extension().is_some_and(|own| RESULTS.iter().any(|ending| own == *ending));
        let own_files = |path: &Path| match folders::files_below(path) {
            Ok(files) => {
                files.into_iter().filter(|file| !is_a_result(file)).map(|file| path.join(file)).collect()
            }
            Err(_) => vec![path.to_owned()],
        };
        let is_read = read
            .into_iter()
            .flat_map(own_files)
            .any(|file| file.canonicalize().is_ok_and(|file| file == output.target));
        let is_downloaded = output.target.iter().any(|part| part.as_encoded_bytes().starts_with(b"models--"));
        if is_read || is_downloaded { Err(output.refusal()) } else { Ok(output) }
    }

    /// Where to write. Only once a model is read is it known which other files hold its weights.
    pub fn path(&self) -> Result<&Path> {
        if files::is_mapped(&self.target) { Err(self.refusal()) } else { Ok(&self.target) }
    }

    fn refusal(&self) -> Error {
        let cause = format!(
            "the output would replace {}, which is an input or part of a model",
            self.given.display()
        );
        Error::invalid(cause, "give the output another name")
    }
}
