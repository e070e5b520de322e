//! The weight files that programs refer to.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use anekit_base::{Error, Result, files};

use crate::blob::BlobFile;

/// Maps each file once, however many programs or links reach it, so that memory counts it once.
#[derive(Default)]
pub struct WeightFiles {
    mapped: Mutex<HashMap<FileVersion, BlobFile>>,
    /// What a path led to when a model was opened.
    held: Option<(PathBuf, BlobFile)>,
}

/// The size and time tell a file from what it was before being rewritten.
type FileVersion = (FileId, u64, Option<SystemTime>);

impl WeightFiles {
    /// Gives `file` for `path`, whatever becomes of that.
    pub fn holding(path: PathBuf, file: BlobFile) -> Self {
        Self { held: Some((path, file)), ..Self::default() }
    }

    pub fn open(&self, path: &Path) -> Result<BlobFile> {
        if let Some((_, file)) = self.held.as_ref().filter(|(known, _)| known == path) {
            return Ok(file.clone());
        }
        let fail = |error: io::Error| Error::io("read", path, &error);
        let metadata = fs::metadata(path).map_err(|error| {
            fail(error).with_remedy("keep the weight files with the program that names them")
        })?;
        if !metadata.is_file() {
            return Err(Error::invalid(format!("{} is not a file", path.display()), "name a weight file"));
        }
        let key = (file_id(path, &metadata).map_err(fail)?, metadata.len(), metadata.modified().ok());
        let mut mapped = self.mapped.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = mapped.get(&key) {
            return Ok(file.clone());
        }
        let file = BlobFile::new(files::map(path)?);
        mapped.insert(key, file.clone());
        Ok(file)
    }
}

#[cfg(unix)]
type FileId = (u64, u64);

#[cfg(unix)]
fn file_id(_: &Path, metadata: &Metadata) -> io::Result<FileId> {
    use std::os::unix::fs::MetadataExt;
    Ok((metadata.dev(), metadata.ino()))
}

#[cfg(not(unix))]
type FileId = std::path::PathBuf;

#[cfg(not(unix))]
fn file_id(path: &Path, _: &Metadata) -> io::Result<FileId> {
    fs::canonicalize(path)
}
