//! What a model's files say is obeyed, or refused by name.

use std::fs;

use serde_json::json;

use crate::sandbox::{Sandbox, logits};

const GENERATE: &str = "generate model --raw --prompt w5 --max-tokens 6 --ignore-eos --device cpu";

#[test]
fn unknown_keys_are_refused_and_notes_are_not() {
    for (file, key, value) in [
        ("config.json", "is_causal", json!(false)),
        ("config.json", "auto_map", json!({ "AutoModelForCausalLM": "custom.Model" })),
        ("config.json", "logit_scale", json!(0.5)),
        ("tokenizer_config.json", "split_special_tokens", json!(true)),
        ("generation_config.json", "num_beams", json!(4)),
    ] {
        let sandbox = Sandbox::with("qwen2");
        sandbox.write("model/generation_config.json", "{}");
        sandbox.edit_json(&format!("model/{file}"), |json| json["unsloth_version"] = json!("2025.3"));
        sandbox.succeeds(GENERATE);
        sandbox.edit_json(&format!("model/{file}"), |json| json[key] = value);
        sandbox.fails(GENERATE, 2, &[file, key]);
    }
}

#[test]
fn a_greedy_model_stays_greedy_and_obeys_its_filters() {
    let sandbox = Sandbox::with("qwen2");
    let tokens = |flags: &str| sandbox.succeeds(&format!("{GENERATE}{flags}"))["tokens"].take();
    sandbox.write("model/generation_config.json", "{}");
    let greedy = tokens("");
    assert_eq!(tokens(" --top-p 1 --top-k 0"), greedy);
    sandbox.write("model/generation_config.json", r#"{"do_sample": true, "min_p": 1.0}"#);
    assert_eq!(tokens(""), greedy);
    sandbox.write("model/generation_config.json", json!({ "suppress_tokens": greedy }).to_string());
    assert!(tokens("").as_array().unwrap().iter().all(|token| !greedy.as_array().unwrap().contains(token)));
}

#[test]
fn the_weights_are_those_that_transformers_would_load() {
    let (sandbox, tokens) = (Sandbox::with("qwen2"), [5, 6, 7]);
    let expected = logits(&mut sandbox.load("cpu"), &tokens);
    sandbox.write("model/model.safetensors.index.json", r#"{"weight_map": {"a": "gone.safetensors"}}"#);
    assert!(logits(&mut sandbox.load("cpu"), &tokens) == expected);
    fs::rename(sandbox.path("model/model.safetensors"), sandbox.path("model/other.safetensors")).unwrap();
    sandbox.edit_json("model/config.json", |json| json["transformers_weights"] = json!("other.safetensors"));
    assert!(logits(&mut sandbox.load("cpu"), &tokens) == expected);
}

#[test]
fn an_adapter_beside_the_config_is_applied() {
    let (sandbox, tokens) = (Sandbox::with("qwen2"), [5, 6, 7]);
    sandbox.write("text.txt", "w5 w9 w7 ".repeat(10));
    sandbox.succeeds(
        "train model --data text.txt --lora 2 --steps 1 --seq-len 8 --lr 0.1 --device cpu --out lora",
    );
    let options = sandbox.options("sim").adapter(sandbox.path("lora"));
    let adapted = logits(&mut anekit::LanguageModel::load(sandbox.path("model"), &options).unwrap(), &tokens);
    assert!(logits(&mut sandbox.load("sim"), &tokens) != adapted);
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(sandbox.path("lora").join(file), sandbox.path("model").join(file)).unwrap();
    }
    assert!(logits(&mut sandbox.load("sim"), &tokens) == adapted);
}
