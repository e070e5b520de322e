//! Checks on every name that becomes part of a path in the cache.

use anekit_base::{Error, Result};

/// Whether `text` has the form of a Hub id, `owner/name` and perhaps `@revision`. A relative path can have
/// it too, so look for one first.
pub fn is_model_id(text: &str) -> bool {
    let is_part = |part: &str| {
        (1..=96).contains(&part.len())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && !part.starts_with(['-', '.'])
            && !part.ends_with(['-', '.'])
            && !part.contains("--")
            && !part.contains("..")
    };
    // Only models from before 2021 have no owner, so a mistyped folder's name need not go to the Hub.
    let is_classic = |name: &str| {
        ["gpt2", "distilgpt2", "bert-", "distilbert-", "roberta-", "distilroberta-", "xlm-", "albert-", "t5-"]
            .iter()
            .any(|start| name.starts_with(start) && !name.contains('.'))
    };
    let (id, revision) = split_revision(text);
    FileName::parse(revision).is_ok()
        && id
            .split_once('/')
            .map_or(is_classic(id) && is_part(id), |(owner, name)| is_part(owner) && is_part(name))
}

/// The id, and its branch, tag or commit.
pub(crate) fn split_revision(text: &str) -> (&str, &str) {
    text.split_once('@').unwrap_or((text, "main"))
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A git commit's hash.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Commit(String);

impl Commit {
    pub fn parse(text: &str) -> Option<Self> {
        is_hex(text, 40).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A file's name among the blobs. The Hub's are checksums, and a mirror's may be anything.
#[derive(Clone, Debug)]
pub(crate) struct Etag(String);

impl Etag {
    pub fn parse(header: &str) -> Option<Self> {
        let text = header.trim_start_matches("W/").trim_matches('"');
        let is_safe = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_:=+".contains(&byte));
        (is_safe && (1..=128).contains(&text.len())).then(|| Self(text.into()))
    }

    pub fn is_checksum(&self) -> bool {
        is_hex(&self.0, 40) || is_hex(&self.0, 64)
    }

    /// Files in large-file storage go by their SHA-256, the others by git's SHA-1 of the blob.
    pub fn is_sha256(&self) -> bool {
        self.0.len() == 64
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A path that stays inside a repository.
#[derive(Clone, Copy)]
pub(crate) struct FileName<'a>(&'a str);

impl<'a> FileName<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        if text.contains(['\\', '\0']) || text.split('/').any(|part| matches!(part, "" | "." | "..")) {
            return Err(Error::invalid(
                format!("{text:?} is not the name of a file inside a model's repository"),
                "name a model's files by relative paths without `.` or `..`",
            ));
        }
        Ok(Self(text))
    }

    pub fn as_str(self) -> &'a str {
        self.0
    }
}

pub(crate) fn url_encoded(path: &str) -> String {
    let encode = |byte: u8| {
        let plain = byte.is_ascii_alphanumeric() || b"-_.~/".contains(&byte);
        if plain { char::from(byte).to_string() } else { format!("%{byte:02X}") }
    };
    path.bytes().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_have_an_owner_and_a_name() {
        assert!(["Qwen/Qwen2.5-0.5B_x", "gpt2", "a/b@v1.0", "a/b@refs/pr/3"].into_iter().all(is_model_id));
        assert!(!["a/b@", "a/b@../x", "gpt2.onnx"].into_iter().any(is_model_id));
        for text in ["", "model", "a/b/c", "/a", "a/", "./a", "../a", "a/..", "a--b/c", "a/b c", "~/a"] {
            assert!(!is_model_id(text), "{text}");
        }
    }

    #[test]
    fn file_names_are_escaped_in_addresses() {
        assert_eq!(url_encoded("a/\u{e9} #?.json"), "a/%C3%A9%20%23%3F.json");
    }
}
