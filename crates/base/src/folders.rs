//! What is in a folder, in a fixed order.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = listed.map_err(|error| Error::io("read", folder, &error))?;
    paths.sort();
    Ok(paths)
}

/// The path within `folder` of each file and link. Links are not followed, since they could go round.
pub fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut waiting) = (Vec::new(), children(folder)?);
    while let Some(path) = waiting.pop() {
        if path.is_dir() && !path.is_symlink() {
            waiting.extend(children(&path)?);
        } else {
            files.push(path.strip_prefix(folder).unwrap_or(&path).to_owned());
        }
    }
    files.sort();
    Ok(files)
}

/// Those of [`files_below`] that are files or lead to one, with that file's size.
pub fn sizes_below(folder: &Path) -> Result<Vec<(PathBuf, u64)>> {
    let sized = |file: PathBuf| {
        let found = fs::metadata(folder.join(&file)).ok()?;
        found.is_file().then_some((file, found.len()))
    };
    Ok(files_below(folder)?.into_iter().filter_map(sized).collect())
}
