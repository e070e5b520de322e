//! The list of an entry's files and their hashes, by which damage is found.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anekit_base::{Error, Result, files, folders};
use serde::{Deserialize, Serialize};

use super::digest::{hash_file, stamp};

const FILE: &str = "entry.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub description: String,
    files: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    path: PathBuf,
    hash: String,
    stamp: Option<String>,
}

/// Hashes by stamp, so that a file with many links is read once.
#[derive(Default)]
struct Hashes(HashMap<String, String>);

impl Hashes {
    fn record(&mut self, entry: &Path, path: &Path) -> Result<Record> {
        let stamp = stamp(&entry.join(path))?;
        let known = stamp.as_ref().and_then(|stamp| self.0.get(stamp)).cloned();
        let hash = known.map_or_else(|| hash_file(&entry.join(path)), Ok)?;
        self.0.extend(stamp.clone().map(|stamp| (stamp, hash.clone())));
        Ok(Record { path: path.to_owned(), hash, stamp })
    }
}

impl Manifest {
    pub fn read(entry: &Path) -> Result<Self> {
        files::read_json(&entry.join(FILE))
    }

    pub fn write(entry: &Path, description: &str) -> Result<()> {
        let mut hashes = Hashes::default();
        let record = |file: &PathBuf| hashes.record(entry, file);
        let files = folders::files_below(entry)?.iter().map(record).collect::<Result<_>>()?;
        files::write_json(&entry.join(FILE), &Self { description: description.into(), files })
    }

    pub fn verify(entry: &Path) -> Result<()> {
        let mut manifest = Self::read(entry)?;
        let stamped = manifest.files.iter().filter_map(|file| Some((file.stamp.clone()?, file.hash.clone())));
        let (mut hashes, mut moved) = (Hashes(stamped.collect()), false);
        for file in &mut manifest.files {
            let found = hashes.record(entry, &file.path)?;
            if found.hash != file.hash {
                return Err(Error::invalid(
                    format!("{} has changed", entry.join(&file.path).display()),
                    "clear the cache",
                ));
            }
            moved |= std::mem::replace(file, found).stamp != file.stamp;
        }
        if moved {
            // A cache that was copied is intact, and need not be read in full again.
            let _ = files::write_json(&entry.join(FILE), &manifest);
        }
        Ok(())
    }
}
