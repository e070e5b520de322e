//! Reading files as people save them, and writing them whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Component, Path, PathBuf};

use serde::de::DeserializeOwned;

pub use crate::mapping::{map, map_open, release_pages};
use crate::{Error, Result, limits, staging};

/// Reads UTF-8 or UTF-16 text, drops a byte-order mark and turns CRLF and CR into LF.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|error| Error::io("read", path, &error))?;
    decode_text(bytes).map_err(|error| error.within(path.display()))
}

/// [`read_text`] for bytes already in memory.
pub fn decode_text(bytes: Vec<u8>) -> Result<String> {
    let text = Encoding::of(&bytes)?.decode(bytes, 1)?;
    if text.contains('\0') {
        return Err(not_text("it holds NUL bytes, as a binary file does"));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Utf8,
    /// With the function that reads a code unit.
    Utf16(fn([u8; 2]) -> u16),
}

impl Encoding {
    /// Goes by the first four bytes.
    pub fn of(start: &[u8]) -> Result<Self> {
        match start {
            [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => Err(not_text("it is UTF-32")),
            // No text has NUL among its first characters, so that is UTF-16 without its mark.
            [0xFF, 0xFE, ..] | [1..=255, 0, ..] => Ok(Self::Utf16(u16::from_le_bytes)),
            [0xFE, 0xFF, ..] | [0, 1..=255, ..] => Ok(Self::Utf16(u16::from_be_bytes)),
            _ => Ok(Self::Utf8),
        }
    }

    pub fn decode(self, bytes: Vec<u8>, first_line: usize) -> Result<String> {
        match self {
            Self::Utf16(unit) => decode_utf16(&bytes, unit),
            Self::Utf8 => String::from_utf8(bytes).map_err(|error| {
                let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                let line = first_line + valid.iter().filter(|&&byte| byte == b'\n').count();
                not_text(&format!("line {line} is not valid UTF-8"))
            }),
        }
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, rest) = bytes.as_chunks::<2>();
    let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.ok().filter(|_| rest.is_empty()).ok_or_else(|| not_text("it is neither UTF-8 nor valid UTF-16"))
}

pub(crate) fn not_text(why: &str) -> Error {
    Error::invalid(format!("cannot read this as text: {why}"), "save it as UTF-8")
}

/// Reads a JSON file that is within [`limits::JSON`], in any encoding that [`read_text`] takes.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = limits::JSON.read_text(path)?;
    limits::NESTING.check(limits::json_depth(&text)).map_err(|error| error.within(path.display()))?;
    serde_json::from_str(&text).map_err(|error| {
        Error::invalid(json_problem(&text, &error), "correct the file, or fetch a fresh copy")
            .within(path.display())
    })
}

/// The parser's message and what stands at its place, which names a `NaN` or a comment.
pub fn json_problem(text: &str, error: &serde_json::Error) -> String {
    const QUOTED_LETTERS: usize = 24;
    let line = text.split('\n').nth(error.line().saturating_sub(1));
    let (true, Some(line), Some(byte)) = (error.is_syntax(), line, error.column().checked_sub(1)) else {
        return error.to_string();
    };
    // The parser may stop within a word, as in `-Infinity`.
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '-' | '.');
    let (before, after) = line.split_at(line.floor_char_boundary(byte));
    let start =
        if after.starts_with(is_in_word) { before.trim_end_matches(is_in_word) } else { before }.len();
    let quoted: String = line[start..].chars().take(QUOTED_LETTERS).collect();
    match quoted.replace(char::is_control, " ").trim() {
        "" => error.to_string(),
        quoted => format!("{error}, near `{quoted}`"),
    }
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

/// Writes beside `path` and renames, so that a failure leaves an older file as it was.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<()> {
    let write_to = |target: &Path| {
        let mut file = BufWriter::new(File::create(target)?);
        write(&mut file)?;
        file.flush()
    };
    // Renaming over a device or a pipe would replace it.
    let outcome = if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        write_to(path)
    } else {
        staging::with(&staging::beside(path), |staging| {
            write_to(staging).and_then(|()| fs::rename(staging, path))
        })
    };
    outcome.map_err(|error| Error::io("write", path, &error))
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
    fn text_is_the_same_however_it_was_saved() {
        let windows = "caf\u{e9}\r\n\u{4e2d}\r\n";
        let marked = format!("\u{feff}{windows}");
        let mut saved = vec![windows.into(), marked.clone().into_bytes(), "caf\u{e9}\r\u{4e2d}\r".into()];
        for text in [windows, &marked] {
            saved.push(text.encode_utf16().flat_map(u16::to_le_bytes).collect());
            saved.push(text.encode_utf16().flat_map(u16::to_be_bytes).collect());
        }
        for bytes in saved {
            assert_eq!(decode_text(bytes).unwrap(), "caf\u{e9}\n\u{4e2d}\n");
        }
    }

    #[test]
    fn other_encodings_are_refused_with_the_line() {
        let error = decode_text(b"fine\ncaf\xe9\n".to_vec()).unwrap_err();
        assert!(error.cause().contains("line 2"), "{error}");
        assert!(decode_text(b"ab\0\0cd".to_vec()).unwrap_err().cause().contains("binary"));
    }

    #[test]
    fn invalid_json_is_quoted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.json");
        for (value, ending) in [
            ("NaN,", "expected value at line 2 column 9, near `NaN,`"),
            ("-Infinity", "near `-Infinity`"),
            ("nan", "near `nan`"),
            ("1, // was 2", "near `// was 2`"),
            ("\u{201c}a\u{1b}[2J\u{201d}", "near `\u{201c}a [2J\u{201d}`"),
            ("abcdefghijklmnopqrstuvwxyz", "near `abcdefghijklmnopqrstuvwx`"),
            ("\"open", "at line 3 column 0"),
        ] {
            fs::write(&path, format!("{{\r\n  \"\u{e9}\": {value}\r\n}}")).unwrap();
            let error = read_json::<serde_json::Value>(&path).unwrap_err();
            assert!(error.cause().contains("config.json: ") && error.cause().ends_with(ending), "{error}");
        }
    }

    #[test]
    fn paths_from_files_stay_in_their_folder() {
        assert_eq!(join_within(Path::new("m"), "w/a.bin").unwrap(), Path::new("m/w/a.bin"));
        for path in ["../a", "/a", "w/../../a", ""] {
            assert!(join_within(Path::new("m"), path).is_err(), "{path}");
        }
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
