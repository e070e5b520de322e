//! Comparisons with `transformers`. The fixtures come from `tools/fixtures/text.py`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anekit_base::files::read_json;
use anekit_text::{GenerationDefaults, Message, Sampler, Sampling, Tokenizer};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

#[derive(Deserialize)]
struct Variant {
    tokenizer: String,
    files: BTreeMap<String, Value>,
    expected: Expected,
}

#[derive(Deserialize)]
struct Expected {
    eos_id: Option<u32>,
    texts: Vec<Text>,
    chats: Vec<Chat>,
}

#[derive(Deserialize)]
struct Text {
    text: String,
    ids: Vec<u32>,
    decoded: String,
}

#[derive(Deserialize)]
struct Chat {
    messages: Vec<(String, String)>,
    ids: Vec<u32>,
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/{name}.json"))
}

fn open(
    tokenizer: &str,
    files: impl IntoIterator<Item = (impl AsRef<str>, Value)>,
) -> anekit_base::Result<Tokenizer> {
    let folder = TempDir::new().unwrap();
    fs::copy(fixture(tokenizer), folder.path().join("tokenizer.json")).unwrap();
    for (name, content) in files {
        assert!(Tokenizer::FILES.contains(&name.as_ref()));
        let text = content.as_str().map_or_else(|| content.to_string(), String::from);
        // As an editor on Windows would save it.
        fs::write(folder.path().join(name.as_ref()), format!("\u{feff}{}", text.replace('\n', "\r\n")))
            .unwrap();
    }
    Tokenizer::open(folder.path())
}

fn bare(tokenizer: &str) -> Tokenizer {
    open(tokenizer, None::<(&str, Value)>).unwrap()
}

fn said(content: &str) -> [Message; 1] {
    [Message { role: "user".into(), content: content.into() }]
}

fn streamed(tokenizer: &Tokenizer, prompt: &[u32], ids: &[u32]) -> String {
    let mut stream = tokenizer.stream(prompt);
    let text: String = ids.iter().filter_map(|&id| stream.push(id).unwrap()).collect();
    text + &stream.finish().unwrap().unwrap_or_default()
}

fn assert_matches(tokenizer: &Tokenizer, expected: Expected, label: &str) {
    assert_eq!(tokenizer.eos_id(), expected.eos_id, "{label}");
    for Text { text, ids, decoded } in expected.texts {
        assert_eq!(tokenizer.encode(&text).unwrap(), ids, "{label}: {text:?}");
        assert_eq!(tokenizer.decode(&ids).unwrap(), decoded, "{label}");
        for (prompt, rest) in (0..=ids.len()).map(|at| ids.split_at(at)) {
            let before = tokenizer.decode(prompt).unwrap();
            if !before.ends_with('\u{fffd}') {
                assert_eq!(before + &streamed(tokenizer, prompt, rest), decoded, "{label}: after {prompt:?}");
            }
        }
    }
    assert!(tokenizer.has_chat_template());
    for Chat { messages, ids } in expected.chats {
        let messages: Vec<_> =
            messages.into_iter().map(|(role, content)| Message { role, content }).collect();
        let ours = tokenizer.encode_chat(&messages).unwrap();
        assert_eq!(tokenizer.decode(&ours).unwrap(), tokenizer.decode(&ids).unwrap(), "{label}");
        assert_eq!(ours, ids, "{label}");
    }
}

#[test]
fn tokens_and_text_match_transformers() {
    for (index, variant) in read_json::<Vec<Variant>>(&fixture("tokenizing")).unwrap().into_iter().enumerate()
    {
        let tokenizer = open(&variant.tokenizer, variant.files).unwrap();
        assert_matches(&tokenizer, variant.expected, &format!("variant {index}"));
    }
}

#[test]
#[ignore = "needs Python with transformers, and downloads from the Hub"]
fn a_real_model_matches_transformers() {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/fixtures/text.py");
    let output = Command::new(env::var("ANEKIT_PYTHON").expect("set ANEKIT_PYTHON"))
        .arg(script)
        .arg("HuggingFaceTB/SmolLM2-135M-Instruct")
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (folder, expected): (PathBuf, Expected) = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(GenerationDefaults::open(&folder).unwrap().end_ids, [expected.eos_id.unwrap()]);
    assert_matches(&Tokenizer::open(&folder).unwrap(), expected, "SmolLM2");
}

#[test]
fn tokens_are_drawn_with_the_probabilities_of_transformers() {
    #[derive(Deserialize)]
    struct Case {
        settings: (f32, usize, f32, f32),
        logits: Vec<f32>,
        history: Vec<u32>,
        probabilities: Vec<f64>,
    }
    const DRAWS: u32 = 40_000;
    for case in read_json::<Vec<Case>>(&fixture("sampling")).unwrap() {
        let (temperature, top_k, top_p, repetition_penalty) = case.settings;
        let sampling = Sampling { temperature, top_k, top_p, repetition_penalty };
        let mut sampler = Sampler::new(sampling, 1, case.logits.len());
        let mut counts = vec![0; case.logits.len()];
        for _ in 0..DRAWS {
            counts[sampler.pick(&case.logits, &case.history) as usize] += 1;
        }
        for (&count, p) in counts.iter().zip(case.probabilities) {
            let mean = p * f64::from(DRAWS);
            assert!((f64::from(count) - mean).abs() <= 4.0 * mean.sqrt(), "{sampling:?}: {counts:?}");
        }
    }
}

#[test]
fn any_ids_stream_as_they_decode() {
    let mut random = fastrand::Rng::with_seed(5);
    // A broken run of SentencePiece bytes is left out: `decode` also spoils its whole characters.
    for (name, lowest) in [("byte_level", 0), ("sentencepiece", 259)] {
        let tokenizer = bare(name);
        let ids: Vec<u32> = (0..20_000).map(|_| random.u32(lowest..400)).collect();
        assert!(streamed(&tokenizer, &[], &ids) == tokenizer.decode(&ids).unwrap(), "{name}");
    }
}

#[test]
fn a_character_arrives_whole_with_its_last_byte() {
    for name in ["byte_level", "sentencepiece"] {
        let tokenizer = bare(name);
        let ids = tokenizer.encode("a\u{1f956}").unwrap();
        let (prompt, bytes) = ids.split_at(ids.len() - 4);
        let mut stream = tokenizer.stream(prompt);
        for id in [bytes[0], u32::MAX, bytes[1], 2, bytes[2]] {
            assert_eq!(stream.push(id).unwrap(), None);
        }
        assert_eq!(stream.push(bytes[3]).unwrap().unwrap(), "\u{1f956}");
        assert_eq!(stream.push(bytes[3]).unwrap().unwrap(), "\u{fffd}");
        assert_eq!(stream.push(bytes[0]).unwrap(), None);
        assert_eq!(stream.finish().unwrap().unwrap(), "\u{fffd}");
    }
}

#[test]
fn a_bad_template_spoils_only_chat() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, cause) in [
        (json!("{{ raise_exception('system first') }}"), "rejects this conversation: system first"),
        (json!("{% if %}"), "syntax error"),
        (json!(endless), "does not finish"),
        (json!("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "recursion"),
        (json!("{{ nothing | tojson }}"), "undefined"),
        (json!([{"name": "rag", "template": ""}]), "[\"rag\"]"),
        (Value::Null, "no chat template"),
    ] {
        let tokenizer =
            open("byte_level", [("tokenizer_config.json", json!({"chat_template": template}))]).unwrap();
        assert_eq!(tokenizer.encode("a").unwrap().len(), 1);
        let error = tokenizer.encode_chat(&said("a")).unwrap_err();
        assert!(error.cause().contains(cause), "{error}");
    }
}

#[test]
fn a_conversation_may_be_long_but_not_empty() {
    let template =
        json!("{% for m in messages %}{{ ('' + m.content) | tojson | trim | length }}{% endfor %}");
    let tokenizer = open("byte_level", [("chat_template.jinja", template)]).unwrap();
    let ids = tokenizer.encode_chat(&said(&"a".repeat(6_000_000))).unwrap();
    assert_eq!(tokenizer.decode(&ids).unwrap(), "6000002");
    assert!(tokenizer.encode_chat(&[]).unwrap_err().cause().contains("empty"));
}

#[test]
fn missing_and_damaged_files_are_named() {
    let empty = TempDir::new().unwrap();
    assert!(Tokenizer::open(empty.path()).unwrap_err().cause().contains("has no tokenizer.json"));
    for file in ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"] {
        for content in ["{\"model\": ", "7", ""] {
            let error = open("byte_level", [(file, json!(content))]).unwrap_err();
            assert!(error.cause().contains(file), "{error}");
        }
    }
}
