//! Files that are read where they lie.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions, UncheckedAdvice};

use crate::{Error, Result};

static MAPPED_FILES: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn mappings() -> MutexGuard<'static, Vec<Weak<Mmap>>> {
    static ALL: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Mapping(Arc<Mmap>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Maps a file with its pages ready, so that the first run is not slowed by faults. The mapping lasts as long as
/// any slice of it.
pub fn map(path: &Path) -> Result<Bytes> {
    let fail = |error: io::Error| Error::io("read", path, &error);
    let file = File::open(path).map_err(fail)?;
    if !file.metadata().map_err(fail)?.is_file() {
        // Pipes cannot be mapped, and reading a folder gives the right error.
        return fs::read(path).map(Bytes::from).map_err(fail);
    }
    MAPPED_FILES.lock().unwrap_or_else(PoisonError::into_inner).extend(path.canonicalize());
    map_open(&file).map_err(fail)
}

/// Whether this process has mapped the file, under any name but a hard link's.
pub fn is_mapped(path: &Path) -> bool {
    path.canonicalize()
        .is_ok_and(|path| MAPPED_FILES.lock().unwrap_or_else(PoisonError::into_inner).contains(&path))
}

/// [`map`] for a file that is open, and that nothing writes to any more.
#[allow(unsafe_code)]
pub fn map_open(file: &File) -> io::Result<Bytes> {
    // SAFETY: sound while nobody rewrites the file in place. anekit only ever replaces files by
    // renaming, which leaves a mapping intact; like any tool that maps weights, it has to trust
    // other programs to leave them alone during a run.
    let mapping = Arc::new(unsafe { MmapOptions::new().populate().map(file) }?);
    let mut all = mappings();
    all.retain(|known| known.strong_count() > 0);
    all.push(Arc::downgrade(&mapping));
    Ok(Bytes::from_owner(Mapping(mapping)))
}

/// Gives back the memory of the mapped files that these slices lie in. They can still be read.
#[allow(unsafe_code)]
pub fn release_pages(slices: &[&[u8]]) {
    for mapping in mappings().iter().filter_map(Weak::upgrade) {
        if slices.iter().any(|slice| mapping.as_ptr_range().contains(&slice.as_ptr())) {
            // SAFETY: the mapping is shared and read-only, so its pages come back from the file unchanged.
            let _ = unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }
}
