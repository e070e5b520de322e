//! `--quantize` with language models.

use anekit::Tensor;

use crate::sandbox::{Reference, Sandbox, fixture, report, stderr, words};

/// The mean KL divergence of each row of `found` from that of `expected`.
fn mean_divergence(expected: &[f32], found: &[f32], width: usize) -> f64 {
    let chances = |row: &[f32]| -> Vec<f64> {
        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        row.iter().map(|&logit| f64::from(logit).exp() / total).collect()
    };
    let pairs = expected.chunks(width).flat_map(chances).zip(found.chunks(width).flat_map(chances));
    pairs.map(|(p, q)| p * (p / q).ln()).sum::<f64>() / (expected.len() / width) as f64
}

#[test]
fn score_reports_the_loss_against_transformers_and_every_device_shares_the_weights() {
    let (sandbox, reference) = (Sandbox::with("tied"), Reference::of("tied"));
    sandbox.write("text.txt", words(&reference.tokens));
    let plain = sandbox.succeeds("score model --file text.txt --device cpu");
    assert!(plain.get("mean_kl").is_none());
    for (form, most) in [("int8", 0.002), ("int4", 0.3)] {
        let score = |device: &str| {
            let output = sandbox.run(&format!(
                "score model --file text.txt --quantize {form} --logits out.npy --device {device}"
            ));
            let (report, logits) = (report(&output), Tensor::read_npy(sandbox.path("out.npy")).unwrap());
            (report, logits, stderr(&output))
        };
        let (report, logits, notes) = score("cpu");
        let (width, logits) = (logits.shape()[1], logits.to_f32());
        let (stated, actual) =
            (report["mean_kl"].as_f64().unwrap(), mean_divergence(&reference.logits, &logits, width));
        assert!(
            actual > 1e-7 && actual < most && (stated / actual - 1.0).abs() < 0.02,
            "{stated} and {actual}"
        );
        assert_eq!(
            (&report["unquantized_perplexity"], &report["quantize"]),
            (&plain["perplexity"], &form.into())
        );
        assert!(notes.contains("quantizing"), "{notes}");
        for device in ["cpu", "sim:m1", "sim:m4"] {
            let (_, again, notes) = score(device);
            assert!(mean_divergence(&logits, &again.to_f32(), width) < 1e-4, "{form} on {device}");
            assert!(!notes.contains("quantizing"), "{notes}");
            assert_eq!(notes.contains("no faster"), (form, device) == ("int8", "sim:m1"), "{notes}");
        }
    }
}

#[test]
fn a_quantized_folder_generates_as_its_source_does_and_is_not_quantized_again() {
    let sandbox = Sandbox::with("gpt2");
    sandbox.succeeds("compile model -o out --quantize int4");
    let generate = |rest: &str| {
        format!("generate {rest} --raw --prompt w5 --max-tokens 12 --temperature 0 --ignore-eos")
    };
    let [compiled, direct] = ["out", "model --quantize INT4"].map(|model| sandbox.succeeds(&generate(model)));
    assert_eq!(compiled["tokens"], direct["tokens"]);
    sandbox.succeeds(&generate("model --quantize int4 --device cpu"));
    sandbox.fails(&generate("out --quantize int8"), 2, &["out is compiled"]);
    sandbox.fails(&generate("model --quantize int3"), 2, &["int8 or int4"]);
}

/// The unquantized model is held to transformers in `real_model`.
#[test]
#[ignore = "downloads a model"]
fn a_real_model_loses_little() {
    let sandbox = Sandbox::new();
    for (form, device, most) in [("int8", "cpu", 0.01), ("int8", "sim:m2", 0.01), ("int4", "sim", 0.08)] {
        let mut command = std::process::Command::new(crate::sandbox::ANEKIT);
        command.args(["score", "HuggingFaceTB/SmolLM2-135M-Instruct", "--json", "--max-tokens", "256"]);
        command.args(["--quantize", form, "--device", device, "--file"]).arg(fixture("texts/prose.txt"));
        let found = report(&command.env("ANEKIT_CACHE", sandbox.path("cache")).output().unwrap());
        println!("{form} on {device}: mean KL {}", found["mean_kl"]);
        assert!(found["mean_kl"].as_f64().unwrap() <= most);
    }
    let mut command = std::process::Command::new(crate::sandbox::ANEKIT);
    command.args(["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "Hello", "--json", "--max-tokens", "3"]);
    command.args(["--quantize", "int4", "--device", "sim"]).env("ANEKIT_CACHE", sandbox.path("cache"));
    assert_eq!(report(&command.output().unwrap())["host_steps_per_token"], 0.0);
}
