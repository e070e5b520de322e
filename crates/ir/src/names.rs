//! Names that MIL accepts.

use std::collections::HashMap;

use crate::DType;

/// Words besides the element types' names that Apple's parser may take for something else.
const RESERVED: [&str; 14] = [
    "program",
    "func",
    "any",
    "true",
    "false",
    "inf",
    "nan",
    "BLOBFILE",
    "tensor",
    "list",
    "dict",
    "tuple",
    "state",
    "tensor_buffer",
];

/// A MIL identifier that resembles `text`; `text` itself if it is one.
pub fn identifier(text: &str) -> String {
    let mut name = text.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '@', "_");
    if !name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') {
        name.insert(0, '_');
    }
    if RESERVED.contains(&text) || DType::from_name(text).is_some() {
        name.push('_');
    }
    name
}

/// Hands out each identifier once.
#[derive(Default)]
pub struct Names {
    /// With the last number that was tried as a suffix of each.
    taken: HashMap<String, usize>,
}

impl Names {
    pub fn reserve(&mut self, name: &str) {
        self.taken.insert(name.into(), 0);
    }

    pub fn fresh(&mut self, hint: &str) -> String {
        let stem = identifier(hint);
        let mut name = stem.clone();
        while self.taken.contains_key(&name) {
            let suffix = self.taken.entry(stem.clone()).or_default();
            *suffix += 1;
            name = format!("{stem}_{suffix}");
        }
        self.reserve(&name);
        name
    }
}
