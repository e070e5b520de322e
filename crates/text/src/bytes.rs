//! The built-in tokenizer: token N is the byte N, and two more mark a text's beginning and end.

use serde_json::{Map, Value, json};

use crate::stream::byte_of_symbol;

const MARKS: [&str; 2] = ["<|begin|>", "<|end|>"];

pub(crate) fn tokenizer_json() -> Value {
    let symbols =
        ('!'..='\u{143}').filter_map(|symbol| Some((symbol.into(), byte_of_symbol(symbol)?.into())));
    let vocabulary: Map<String, Value> = symbols.collect();
    let mark = |(id, content): (u32, &str)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    // Nothing is put before a text: training on windows of a long file would hardly ever show it.
    json!({
        "version": "1.0",
        "added_tokens": (256..).zip(MARKS).map(mark).collect::<Vec<_>>(),
        "normalizer": null,
        "pre_tokenizer": byte_level,
        "post_processor": null,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    })
}

pub(crate) fn config_json() -> Value {
    json!({ "tokenizer_class": "PreTrainedTokenizerFast", "bos_token": MARKS[0], "eos_token": MARKS[1] })
}
