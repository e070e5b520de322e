//! Temporary folders, removed when their last user goes or, for programs still loaded then, at exit.

use std::collections::hash_map::RandomState;
use std::fs::{self, DirBuilder};
use std::hash::BuildHasher;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::{Mutex, Once};

use super::{failed, foundation, lock};
use crate::Failure;

/// Once for each user, with the process that made it: a forked child must not remove its parent's.
static FOLDERS: Mutex<Vec<(u32, PathBuf)>> = Mutex::new(Vec::new());

/// For a process that is about to end without running its exit handlers.
pub fn remove_temporary_folders() {
    remove_all();
}

extern "C" fn remove_all() {
    if let Ok(folders) = FOLDERS.try_lock() {
        for (_, folder) in folders.iter().filter(|(owner, _)| *owner == process::id()) {
            _ = fs::remove_dir_all(folder);
        }
    }
}

pub struct Scratch(PathBuf);

impl Scratch {
    /// The folder of this name in `NSTemporaryDirectory()`, which others may be using too.
    pub fn named(name: &str) -> Result<Scratch, Failure> {
        // The folder is removed in the end, so it must not be the parent or anything outside.
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        {
            return Err(failed(format!("`{name}` cannot name a temporary folder")));
        }
        static AT_EXIT: Once = Once::new();
        // SAFETY: the function takes nothing and does not unwind.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(remove_all) });
        let path = foundation::temporary_folder().join(name);
        let mut folders = lock(&FOLDERS);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        made.map_err(|error| failed(format!("cannot create {}: {error}", path.display())))?;
        folders.push((process::id(), path.clone()));
        Ok(Scratch(path))
    }

    pub fn unique() -> Result<Scratch, Failure> {
        Scratch::named(&format!("anekit-{}-{:016x}", process::id(), RandomState::new().hash_one(())))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Copies `from/name` to `name` here. On APFS the copy shares the original's blocks.
    pub fn copy_in(&self, from: &Path, name: &str) -> Result<(), Failure> {
        let (source, target) = (from.join(name), self.0.join(name));
        _ = fs::remove_file(&target);
        let copied =
            fs::create_dir_all(target.parent().unwrap_or(&self.0)).and_then(|()| fs::copy(&source, &target));
        copied.map(drop).map_err(|error| {
            failed(format!("cannot copy {} to {}: {error}", source.display(), target.display()))
        })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut folders = lock(&FOLDERS);
        let position = |folders: &[(u32, PathBuf)]| folders.iter().position(|(_, folder)| *folder == self.0);
        if let Some(at) = position(&folders) {
            folders.swap_remove(at);
        }
        if position(&folders).is_none() {
            _ = fs::remove_dir_all(&self.0);
        }
    }
}
