//! Files and folders that are built beside their place, and moved there when they are whole.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn remove(path: &Path) {
    // Usually it has been moved away already.
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

/// A name beside `path` that no other process or thread will choose.
pub fn beside(path: &Path) -> PathBuf {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(format!(".{}-{}.partial", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed)));
    path.with_file_name(name)
}

/// A place for a file or folder, which is removed when this is dropped, or by [`abandon`].
pub struct Temporary(PathBuf);

impl Temporary {
    pub fn at(path: PathBuf) -> Self {
        unfinished().push(path.clone());
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        remove(&self.0);
        unfinished().retain(|path| *path != self.0);
    }
}

/// Runs `build`, and then removes whatever is still at `staging`.
pub fn with<T>(staging: &Path, build: impl FnOnce(&Path) -> T) -> T {
    build(Temporary::at(staging.to_owned()).path())
}

/// Runs a few quick steps that [`abandon`] must not come between or after. They start no staging.
pub fn undivided<T>(steps: impl FnOnce() -> T) -> T {
    let _held = unfinished();
    steps()
}

/// For a process that is about to end: removes all that is unfinished, and halts the threads that work on it.
pub fn abandon() {
    let paths = unfinished();
    // Twice, in case a file appeared while its folder was being emptied.
    paths.iter().chain(&*paths).for_each(|path| remove(path));
    std::mem::forget(paths);
}
