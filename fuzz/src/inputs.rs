//! What users give a model: recordings, pictures and training data.

use std::sync::LazyLock;

use anekit_base::Reporter;
use anekit_media::{Audio, Image, SAMPLE_RATE};
use anekit_text::Tokenizer;
use anekit_train::data::{DataFile, Dataset};

use crate::{accepted, folder};

pub fn media(input: &[u8]) {
    // libFuzzer's hook would abort on a decoder's panic, which anekit turns into an error.
    drop(std::panic::take_hook());
    accepted(Image::from_bytes("input", input).and_then(|image| image.resized(8, 8)));
    accepted(Audio::from_bytes("input", input.to_vec()).and_then(|audio| audio.samples(SAMPLE_RATE)));
}

/// The first byte chooses the file's ending.
pub fn data(input: &[u8]) {
    static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| Tokenizer::of_bytes().unwrap());
    let (name, rest) = match input {
        [b'c', rest @ ..] => ("data.csv", rest),
        [b'j', rest @ ..] => ("data.json", rest),
        [b'z', rest @ ..] => ("data.jsonl.gz", rest),
        _ => return,
    };
    let file = DataFile::open(&folder::unpack(rest, &[name]).join(name));
    accepted(file.and_then(|file| Dataset::open(file, Some(&TOKENIZER), 32, 258, &Reporter::default())));
}
