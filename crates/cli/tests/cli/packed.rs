//! GGUF and MLX models, against their own libraries (tools/fixtures/packed.py).

use std::collections::BTreeMap;
use std::fs;

use anekit::{LanguageModel, Tensor};
use anekit_formats::gguf::Gguf;

use crate::encoders::copy_folder;
use crate::sandbox::{DEVICES, Sandbox, assert_close, fixture, logits, saved};

/// With the files of these GGUF models.
pub fn sandbox(families: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    families.iter().for_each(|name| {
        _ = fs::copy(fixture(&format!("packed/{name}.gguf")), sandbox.path(&format!("{name}.gguf"))).unwrap()
    });
    sandbox
}

fn reference(name: &str) -> BTreeMap<String, Vec<f32>> {
    Tensor::read_npz(fixture(&format!("packed/{name}.npz")))
        .unwrap()
        .into_iter()
        .map(|(key, it)| (key, it.to_f32()))
        .collect()
}

#[track_caller]
fn assert_matches(model: &mut LanguageModel, name: &str) -> Vec<u32> {
    let reference = reference(name);
    let tokens = Vec::from_iter(reference["tokens"].iter().map(|&id| id as u32));
    let found = logits(model, &tokens);
    println!("{name} on {}", model.device());
    // llama.cpp rounds activations to 16 bits.
    assert_close(&found[found.len() - model.vocabulary()..], &reference["logits"], "rounded");
    tokens
}

#[test]
fn every_family_has_the_tokens_and_logits_of_llama_cpp() {
    let text = fs::read_to_string(fixture("packed/text.txt")).unwrap();
    for name in ["llama", "qwen2", "qwen3", "smollm3", "phi3", "gemma2", "gemma3"] {
        let sandbox = sandbox(&[name]);
        let mut model =
            LanguageModel::load(sandbox.path(&format!("{name}.gguf")), &sandbox.options("cpu")).unwrap();
        assert_eq!(model.tokenize(&text).unwrap(), assert_matches(&mut model, name), "{name}");
    }
}

#[test]
fn every_type_expands_as_in_ggml() {
    let (file, expected) = (Gguf::open(&fixture("packed/blocks.gguf")).unwrap(), reference("blocks"));
    assert_eq!(file.tensors.len(), 11);
    for stored in &file.tensors {
        let is_close =
            |(found, expected): (f32, &f32)| (found - expected).abs() <= 5e-4 * expected.abs() + 6e-8;
        assert!(
            stored.expanded().unwrap().to_f32().into_iter().zip(&expected[&stored.name]).all(is_close),
            "{}",
            stored.name
        );
    }
}

#[test]
fn mlx_weights_of_every_width_give_their_logits() {
    let sandbox = Sandbox::new();
    copy_folder(&fixture("packed/mlx"), &sandbox.path("model"));
    fs::read_dir(saved("tokenizer"))
        .unwrap()
        .flatten()
        .for_each(|file| _ = fs::copy(file.path(), sandbox.path("model").join(file.file_name())).unwrap());
    DEVICES.into_iter().for_each(|device| drop(assert_matches(&mut sandbox.load(device), "mlx")));
    sandbox.edit_json("model/config.json", |config| config["quantization"]["mode"] = "mxfp4".into());
    sandbox.fails("generate model w5", 2, &["mxfp4"]);
}

#[test]
fn a_file_is_expanded_once_under_any_name_and_a_bad_one_is_refused() {
    let sandbox = sandbox(&["qwen3", "blocks"]);
    let whole = fs::read(sandbox.path("qwen3.gguf")).unwrap();
    sandbox.write("sha256-0123", &whole);
    let [first, second] = ["qwen3.gguf", "sha256-0123"].map(|name| {
        sandbox.succeeds(&format!("generate {name} tide --system Brief. --max-tokens 3 --device cpu"))
    });
    assert_eq!((&first["tokens"], first["prompt_tokens"][0].as_u64()), (&second["tokens"], Some(3)));
    assert_eq!(sandbox.succeeds("cache")["entries"].as_array().unwrap().len(), 1);
    sandbox.succeeds("compile qwen3.gguf -o out --quantize int8");

    let mut many = whole.clone();
    many[16..24].fill(0x7f);
    let mut twice = whole.clone();
    twice[whole.windows(14).position(|name| name == b"blk.0.attn_v.w").unwrap() + 11] = b'k';
    for (bytes, words) in [
        (&whole[..0], "no GGUF"),
        (&whole[..100], "cut short"),
        (&whole[..whole.len() - 40], "cut short"),
        (&many[..], "header"),
        (&twice[..], "two tensors"),
    ] {
        sandbox.write("bad.gguf", bytes);
        sandbox.fails("generate bad.gguf tide", 2, &[words]);
    }
    sandbox.fails("generate blocks.gguf tide", 2, &["architecture none"]);
    fs::create_dir(sandbox.path("several")).unwrap();
    sandbox.write("several/a.gguf", "");
    sandbox.fails("generate several tide", 2, &["name one, such as several/a.gguf"]);
    sandbox.fails("train qwen3.gguf --data bad.gguf --out run", 2, &["checkpoint's folder"]);
}

#[test]
fn downloads_are_listed_and_deleted_only_with_consent() {
    let (sandbox, commit) = (sandbox(&["qwen3"]), "0".repeat(40));
    assert_eq!(sandbox.succeeds("list")["bytes"], 0);
    let root = "hub/hub/models--someone--tiny";
    [format!("snapshots/{commit}"), "refs".into()]
        .iter()
        .for_each(|part| fs::create_dir_all(sandbox.path(root).join(part)).unwrap());
    sandbox.write(&format!("{root}/refs/main"), &commit);
    fs::copy(sandbox.path("qwen3.gguf"), sandbox.path(&format!("{root}/snapshots/{commit}/q.gguf"))).unwrap();
    sandbox.succeeds("pull someone/tiny:q.gguf");
    sandbox.succeeds("generate someone/tiny:q.gguf tide --max-tokens 1 --device cpu");
    sandbox.fails("run someone/tiny:q.gguf", 2, &["anekit chat"]);
    sandbox.fails("run someone/tiny:q.gguf hello", 2, &["anekit chat"]);
    sandbox.fails("rm someone/tiny", 2, &["nothing was deleted"]);
    sandbox.fails("rm someone/tiny ../other --yes", 2, &["../other"]);
    let listed = sandbox.succeeds("list");
    assert_eq!(
        (&listed["models"][0]["id"], &listed["models"][0]["files"][0]),
        (&"someone/tiny".into(), &"q.gguf".into())
    );
    assert_eq!(sandbox.succeeds("rm someone/tiny --yes")["freed_bytes"], listed["bytes"]);
    assert!(!sandbox.path(root).exists());
}
