//! Reading files as people save them, and writing them whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Component, Path, PathBuf};

use serde::de::DeserializeOwned;

pub use crate::mapping::{is_mapped, map, map_open, release_pages};
pub use crate::text::{Lines, TextReader, decode_text, read_text};
use crate::{Error, Result, limits, staging};

/// Reads a JSON file that is within [`limits::JSON`], in any encoding that [`read_text`] takes.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = limits::JSON.read_text(path)?;
    serde_json::from_str(&text).map_err(|error| {
        Error::invalid(error.to_string(), "correct the file, or fetch a fresh copy").within(path.display())
    })
}

/// Whether these are the few lines that a clone without Git LFS has in place of a large file.
pub fn is_lfs_pointer(bytes: &[u8]) -> bool {
    bytes.starts_with(b"version https://git-lfs")
}

/// Joins a path that came from a file's contents, unless it would leave `folder`.
pub fn join_within(folder: &Path, relative: &str) -> Result<PathBuf> {
    let stays = |part: Component<'_>| matches!(part, Component::Normal(_) | Component::CurDir);
    if relative.is_empty() || !Path::new(relative).components().all(stays) {
        return Err(Error::invalid(
            format!("the path {relative:?} leaves the folder {}", folder.display()),
            "keep a model's files inside its folder, and name them by relative paths without `..`",
        ));
    }
    Ok(folder.join(relative))
}

/// As [`join_within`], for data that is read: nor may a link lead out of the model. A download's links lead into the
/// Hugging Face cache, and those of a compiled program into its compiled folder.
pub fn data_within(folder: &Path, relative: &str) -> Result<PathBuf> {
    let path = join_within(folder, relative)?;
    let (Ok(target), Ok(home)) = (path.canonicalize(), Path::new(".").join(folder).canonicalize()) else {
        return Ok(path);
    };
    let is_a_download = |above: &&Path| {
        above.ends_with("snapshots")
            && above
                .parent()
                .and_then(Path::file_name)
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"))
    };
    let cache = home.ancestors().find(is_a_download).and_then(|snapshots| snapshots.ancestors().nth(2));
    let compiled = home.ancestors().nth(2).filter(|root| root.join("plan.json").exists());
    if [Some(&*home), cache, compiled].into_iter().flatten().any(|root| target.starts_with(root)) {
        return Ok(path);
    }
    Err(Error::invalid(
        format!("{} is a link that leaves the model's folder", path.display()),
        "if you trust the model, put a copy of the file or a hard link in its place",
    ))
}

/// Writes beside `path` and renames, so that a failure leaves an older file as it was.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<()> {
    let fill = |file: File| {
        let mut file = BufWriter::new(file);
        write(&mut file).and_then(|()| file.flush()).map(|()| file)
    };
    let outcome = match fs::metadata(path) {
        // Renaming over a device or a pipe would replace it.
        Ok(old) if !old.is_file() => File::create(path).and_then(fill).map(drop),
        old => staging::file_beside(path).and_then(|(staging, file)| {
            // First, so that a private file's new contents are never open to others.
            old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
            fill(file).and_then(|_locked| fs::rename(staging.path(), path))
        }),
    };
    outcome.map_err(|error| Error::io("write", path, &error))
}

/// The contents reach the disk before the name does, so a power cut leaves the old file or the new one.
pub fn write_durably(path: &Path, contents: &[u8]) -> Result<()> {
    write_atomically(path, |file| {
        file.write_all(contents)?;
        file.flush()?;
        file.get_ref().sync_all()
    })
    .map(|()| sync_name(path))
}

/// Not every file system can sync a folder, and the file is whole either way.
pub fn sync_name(path: &Path) {
    let _ = path.parent().map(|folder| File::open(folder).and_then(|folder| folder.sync_all()));
}

/// Writes indented JSON, whole or not at all.
pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    write_atomically(path, |file| {
        serde_json::to_writer_pretty(&mut *file, value)?;
        file.write_all(b"\n")
    })
}

/// Creates a folder and any that are missing above it.
pub fn create_folder(path: &Path) -> Result<()> {
    staging::undivided(|| fs::create_dir_all(path)).map_err(|error| Error::io("create", path, &error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_from_files_stay_in_their_folder() {
        assert_eq!(join_within(Path::new("m"), "w/a.bin").unwrap(), Path::new("m/w/a.bin"));
        for path in ["../a", "/a", "w/../../a", ""] {
            assert!(join_within(Path::new("m"), path).is_err(), "{path}");
        }
    }

    #[test]
    fn what_a_killed_run_left_is_swept_and_a_living_run_s_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let (path, left) = (folder.path().join("out"), folder.path().join(".out.1-0.partial"));
        let (living, _open) = staging::file_beside(&path).unwrap();
        let users = folder.path().join(".out.notes.partial");
        create_folder(&left.join("weights")).and_then(|()| create_folder(&users)).unwrap();
        write_atomically(&path, |file| file.write_all(b"new")).unwrap();
        assert_eq!([&*left, living.path(), &users].map(Path::exists), [false, true, true]);
    }

    #[test]
    fn a_failed_write_keeps_the_old_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        write_atomically(&path, |file| file.write_all(b"old")).unwrap();
        let full = |file: &mut BufWriter<File>| {
            file.write_all(b"new")?;
            Err(io::ErrorKind::StorageFull.into())
        };
        assert!(write_atomically(&path, full).unwrap_err().remedy().contains("disk space"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
