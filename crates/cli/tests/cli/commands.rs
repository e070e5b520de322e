//! What each command prints and writes when all goes well.

use std::{fs, io};

use anekit::Tensor;
use serde_json::{Value, json};

use crate::sandbox::{DEVICES, Reference, Sandbox, assert_close, stderr, words};

#[test]
fn generate_reports_its_answer_and_its_costs() {
    let sandbox = Sandbox::with("counting");
    let auto = (!cfg!(any(target_os = "macos", feature = "stand-in"))).then_some(("auto", "sim:m4"));
    for (device, name) in
        [("cpu", "cpu"), ("sim", "sim:m4"), ("SIM:M1-Pro", "sim:m1-pro")].into_iter().chain(auto)
    {
        let answer = sandbox.succeeds(&format!("generate model --prompt w9 --device {device} --threads 1"));
        let expected = json!({
            "text": " w4 w5 w6", "prompt_tokens": [1, 9, 3], "tokens": [4, 5, 6], "finish": "stop", "device": name,
        });
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(answer[key], *value, "{key}");
        }
        for key in [
            "load_s",
            "prefill_tokens_per_s",
            "decode_tokens_per_s",
            "dispatches_per_token",
            "host_bytes_per_token",
        ] {
            assert!(answer[key].as_f64().unwrap() > 0.0, "{key}");
        }
        assert_eq!(answer["host_steps_per_token"], 0.0);
    }
    assert_eq!(sandbox.succeeds("generate model --prompt w9 --context 4")["finish"], "context");
    assert_eq!(sandbox.succeeds("generate model --prompt w9 --max-tokens 0")["tokens"], json!([]));
}

#[test]
fn a_seed_makes_sampling_repeatable() {
    let sandbox = Sandbox::with("head-size");
    let tokens = |flags: &str| {
        sandbox.succeeds(&format!("generate model --prompt w9 --max-tokens 20 --ignore-eos {flags}"))["tokens"].take()
    };
    assert_eq!(tokens("--temperature 1 --seed 1"), tokens("--temperature 1 --seed 1"));
    assert_ne!(tokens("--temperature 1 --seed 1"), tokens("--temperature 1 --seed 2"));
    assert_eq!(tokens("--temperature 1 --top-k 1"), tokens("--temperature 0"));
    assert_eq!(tokens("--temperature 1 --top-p 0.001"), tokens("--temperature 0"));
}

/// Scores the reference's tokens with `model`, which was made from the checkpoint `head-size`.
fn assert_scores(sandbox: &Sandbox, model: &str, device: &str, tolerance_of: &str) -> Value {
    let Reference { tokens, logits } = Reference::of("head-size");
    sandbox.write("text.txt", words(&tokens) + " w5 w6");
    let score = sandbox.succeeds(&format!(
        "score {model} --file text.txt --max-tokens 20 --logits out.npy --device {device}"
    ));
    let written = Tensor::read_npy(sandbox.path("out.npy")).unwrap();
    assert_eq!((written.shape(), &score["tokens"]), (&[20, 64][..], &json!(tokens)));
    assert_close(&written.to_f32(), &logits, tolerance_of);
    let surprise = |(row, &next): (&[f32], &u32)| {
        row.iter().map(|logit| logit.exp()).sum::<f32>().ln() - row[next as usize]
    };
    let perplexity = (logits.chunks(64).zip(&tokens[1..]).map(surprise).sum::<f32>() / 19.0).exp();
    assert_close(&[score["perplexity"].as_f64().unwrap() as f32 / perplexity], &[1.0], tolerance_of);
    score
}

#[test]
fn score_gives_the_logits_and_perplexity_of_transformers() {
    let sandbox = Sandbox::with("head-size");
    assert_eq!(assert_scores(&sandbox, "model", "cpu", "cpu")["device"], "cpu");
    assert_eq!(assert_scores(&sandbox, "model", "sim", "sim")["device"], "sim:m4");
}

#[test]
fn a_compiled_folder_stands_alone() {
    let sandbox = Sandbox::with("head-size");
    let generate = |model: &str, device: &str| {
        let mut answer =
            sandbox.succeeds(&format!("generate {model} --prompt w9 --max-tokens 6 --device {device}"));
        ["prompt_tokens", "tokens", "text"].map(|key| answer[key].take())
    };
    let expected = generate("model", "cpu");
    sandbox.succeeds("compile model -o out");
    let compiled = sandbox.succeeds("compile model -o out --chip m1");
    let programs = compiled["programs"].as_array().unwrap();
    assert_eq!(programs.len(), 8, "a stage and a head in each of four widths");
    for folder in programs.iter().map(|folder| sandbox.path(folder.as_str().unwrap())) {
        assert!(folder.join("model.mil").is_file() && folder.join("weights/weight.bin").is_file());
    }

    fs::create_dir(sandbox.path("far")).unwrap();
    fs::rename(sandbox.path("out"), sandbox.path("far/away")).unwrap();
    fs::remove_dir_all(sandbox.path("model")).unwrap();
    for (device, name) in [("cpu", "cpu"), ("sim", "sim:m1")] {
        assert_eq!(generate("far/away", device), expected);
        // The weights have been rounded to fp16, whichever device runs them.
        assert_eq!(assert_scores(&sandbox, "far/away", device, "sim")["device"], name);
    }
    assert!(!sandbox.path("cache").exists());
}

#[test]
fn run_takes_npy_or_npz_and_writes_npz() {
    let sandbox = Sandbox::with_program();
    let compiled = sandbox.succeeds("compile model.mil -o compiled --input both.npz");
    assert_eq!(compiled["programs"].as_array().unwrap().len(), 1);
    for device in DEVICES {
        for given in [
            "model.mil --input x=x.npy --input z=z.npy",
            "model.mil --as-is --input both.npz",
            "compiled --input both.npz",
        ] {
            let report = sandbox.succeeds(&format!("run {given} -o out.npz --device {device}"));
            assert_eq!(report["outputs"], json!([{ "name": "y", "shape": [1, 4], "dtype": "fp16" }]));
            assert!(report["device"].as_str().unwrap().starts_with(device) && report["ms"].is_f64());
            let (name, y) = Tensor::read_npz(sandbox.path("out.npz")).unwrap().remove(0);
            assert_eq!((&*name, y.to_f32()), ("y", vec![11.0, 8.0, 11.5, 18.0]));
            fs::remove_file(sandbox.path("out.npz")).unwrap();
        }
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let sandbox = Sandbox::with("counting");
    let closed = || io::pipe().unwrap().1;
    for line in ["generate model --prompt w9", "generate model --prompt w9 --json", "cache", "--help"] {
        let output = sandbox.command(line).stdout(closed()).output().unwrap();
        assert!(output.status.success() && !stderr(&output).contains("error"), "{line}: {}", stderr(&output));
        assert!(
            sandbox.command(line).stdout(closed()).stderr(closed()).status().unwrap().success(),
            "{line}"
        );
    }
    let failing =
        sandbox.command("generate ./absent --prompt w9 --json").stdout(closed()).stderr(closed()).status();
    assert_eq!(failing.unwrap().code(), Some(2));
}

#[test]
fn text_files_saved_on_windows_give_the_same_tokens() {
    let sandbox = Sandbox::with("counting");
    let text = "\u{feff}w8\r\nw9\r\n";
    for saved in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>()] {
        sandbox.write("text.txt", saved);
        assert_eq!(
            sandbox.succeeds("generate model --raw --prompt-file text.txt")["prompt_tokens"],
            json!([8, 9])
        );
        assert_eq!(sandbox.succeeds("score model --file text.txt")["tokens"], json!([8, 9]));
    }
}
