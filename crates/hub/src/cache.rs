//! One model's part of the cache, laid out as `huggingface_hub` lays it out:
//!
//! ```text
//! .locks/models--org--name/ETAG.lock
//! models--org--name/blobs/ETAG
//!                  /refs/REVISION           its latest commit that has all the files of the one before
//!                  /snapshots/COMMIT/FILE   a link to a blob
//!                  /.no_exist/COMMIT/FILE   empty: the commit has no such file
//!                  /.not_found/COMMIT/FILE  ours alone: a mirror did not have it when it was last asked
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anekit_base::files::{read_text, write_atomically};
use anekit_base::folders::files_below;
use anekit_base::staging;
use anekit_base::{Error, ErrorKind, Result};

use crate::names::{Commit, Etag, FileName};

const CERTAIN: &str = ".no_exist";
const UNCERTAIN: &str = ".not_found";
const UNWRITABLE: &str = "set HF_HOME (or HF_HUB_CACHE) to a folder that you can write to and that has room";

pub(crate) fn cannot_write(path: &Path, error: &io::Error) -> Error {
    let cause = format!("cannot write to the download cache at {}: {error}", path.display());
    Error::new(ErrorKind::System, cause, UNWRITABLE)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(|error| cannot_write(parent, &error)))
}

#[derive(Debug)]
pub(crate) struct Cache {
    model: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    pub fn new(root: &Path, id: &str, revision: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { model: root.join(&name), locks: root.join(".locks").join(name), revision: revision.into() }
    }

    pub fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.model.join("snapshots").join(commit.as_str())
    }

    pub fn blob(&self, etag: &Etag) -> PathBuf {
        self.model.join("blobs").join(etag.as_str())
    }

    /// The commit that was current when the Hub last answered, if any of it is cached.
    pub fn latest_commit(&self) -> Option<Commit> {
        let named = || Commit::parse(read_text(&self.reference()).ok()?.trim());
        let commit = Commit::parse(&self.revision).or_else(named)?;
        self.snapshot(&commit).is_dir().then_some(commit)
    }

    fn reference(&self) -> PathBuf {
        self.model.join("refs").join(&self.revision)
    }

    /// Makes `commit` the one to use offline, unless it still lacks a file that the present one has.
    pub fn advance_to(&self, commit: &Commit) -> Result<()> {
        let (snapshot, reference, present) = (self.snapshot(commit), self.reference(), self.latest_commit());
        let is_settled = |file: &PathBuf| {
            snapshot.join(file).exists()
                || [CERTAIN, UNCERTAIN].iter().any(|kind| self.marker(kind, commit, file).exists())
        };
        let is_whole =
            |old: &Commit| files_below(&self.snapshot(old)).is_ok_and(|files| files.iter().all(is_settled));
        // A complete cache works read-only.
        if Commit::parse(&self.revision).is_some()
            || present.is_some_and(|old| old == *commit || !is_whole(&old))
        {
            return Ok(());
        }
        fs::create_dir_all(&snapshot).map_err(|error| cannot_write(&snapshot, &error))?;
        create_parent(&reference)?;
        write_atomically(&reference, |file| file.write_all(commit.as_str().as_bytes()))
            .map_err(|error| error.with_remedy(UNWRITABLE))
    }

    fn marker(&self, kind: &str, commit: &Commit, file: impl AsRef<Path>) -> PathBuf {
        self.model.join(kind).join(commit.as_str()).join(file)
    }

    pub fn is_absent(&self, commit: &Commit, file: FileName<'_>) -> bool {
        self.marker(CERTAIN, commit, file.as_str()).is_file()
    }

    pub fn was_not_found(&self, commit: &Commit, file: FileName<'_>) -> bool {
        self.marker(UNCERTAIN, commit, file.as_str()).is_file()
    }

    pub fn not_found(&self, commit: &Commit) -> Vec<PathBuf> {
        files_below(&self.marker(UNCERTAIN, commit, "")).unwrap_or_default()
    }

    /// An answer `is_certain` if it names the commit. The marker only saves a request next time, so a failure
    /// to write it does not matter.
    pub fn remember_absence(&self, commit: &Commit, file: FileName<'_>, is_certain: bool) {
        let marker = self.marker(if is_certain { CERTAIN } else { UNCERTAIN }, commit, file.as_str());
        if create_parent(&marker).is_ok() {
            let _ = File::create(marker);
        }
    }

    /// Holds a blob against other downloaders until the result is dropped or the process dies.
    pub fn lock(&self, etag: &Etag, before_waiting: impl Fn()) -> Result<File> {
        let path = self.locks.join(format!("{}.lock", etag.as_str()));
        create_parent(&path)?;
        let acquire = || loop {
            let file = File::options().create(true).append(true).open(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    before_waiting();
                    file.lock()?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // Python deletes a lock file on release, and a lock on a deleted file excludes nobody.
            if file.metadata()?.nlink() > 0 {
                return Ok(file);
            }
        };
        acquire().map_err(|error| cannot_write(&path, &error))
    }

    /// Makes a blob appear in a snapshot under its file name.
    pub fn link(&self, commit: &Commit, file: FileName<'_>, etag: &Etag) -> Result<PathBuf> {
        let path = self.snapshot(commit).join(file.as_str());
        create_parent(&path)?;
        let up = "../".repeat(1 + file.as_str().split('/').count());
        staging::with(&staging::beside(&path), |staging| {
            symlink(format!("{up}blobs/{}", etag.as_str()), staging)
                // Some file systems, such as exFAT, have no links.
                .or_else(|_| fs::copy(self.blob(etag), staging).map(drop))
                .and_then(|()| fs::rename(staging, &path))
        })
        .map_err(|error| cannot_write(&path, &error))?;
        Ok(path)
    }
}
