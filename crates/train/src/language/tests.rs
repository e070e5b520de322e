//! Gradients and losses against PyTorch's, from tools/fixtures/training.py.

use std::path::PathBuf;
use std::process::Command;

use anekit_compiler::{attested_routes, form_of};
use anekit_formats::safetensors::Safetensors;
use anekit_runtime::cache::Cache;
use anekit_runtime::folder::CompiledFolder;
use tempfile::TempDir;

use super::*;
use crate::AdamW;
use crate::export::Array;
use crate::peers::Alone;
use crate::stack::Lora;

const RATE: f32 = 3e-3;

fn within_crates(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn fixture(name: &str) -> (PathBuf, Safetensors) {
    let reference = within_crates(&format!("train/tests/fixtures/{name}.safetensors"));
    (within_crates("models/tests/fixtures").join(name), Safetensors::open_file(&reference).unwrap())
}

fn settings(device: &str, cache: &TempDir) -> Settings {
    Settings { device: device.parse().unwrap(), cache: Cache::at(cache.path()), ..Settings::default() }
}

fn setup([sequences, length]: [usize; 2], clip: Option<f32>) -> Setup {
    Setup {
        sequences,
        length,
        is_packed: false,
        lora: None,
        seed: 0,
        optimizer: AdamW { weight_decay: 0.1, clip, loss_scale: None },
    }
}

fn trainer(model: &Path, device: &str, setup: Setup) -> (LanguageTrainer, TempDir) {
    let (config, cache) = (
        crate::origin::trainable(&anekit_base::files::read_json(&model.join("config.json")).unwrap())
            .unwrap(),
        TempDir::new().unwrap(),
    );
    (LanguageTrainer::new(&config, Some(model), &setup, &settings(device, &cache)).unwrap(), cache)
}

fn batches(reference: &Safetensors, [steps, sequences, length]: [usize; 3]) -> Vec<Batch> {
    let tokens = reference.tensor("tokens", &[steps, sequences, length + 1]).unwrap().to_f32();
    let batch = |step: &[f32]| Batch {
        inputs: step.chunks(length + 1).flat_map(|row| &row[..length]).map(|&id| id as u32).collect(),
        targets: step.chunks(length + 1).flat_map(|row| &row[1..]).map(|&id| Some(id as u32)).collect(),
        positions: Vec::new(),
    };
    tokens.chunks(sequences * (length + 1)).map(batch).collect()
}

/// The lowest cosine to PyTorch's gradient, and the ratio of lengths that is furthest from 1. After one
/// step, a first moment is a tenth of the gradient.
fn agreement(trainer: &mut LanguageTrainer, reference: &Safetensors) -> [(f64, String); 2] {
    let (mut cosine, mut error) = ((1.0, String::new()), (0.0, String::new()));
    let mut compared = 0;
    for Array { name, shape, values } in trainer.network.state() {
        let Some(name) = name.strip_prefix("first_moment.") else { continue };
        let (expected, mut sums) = (reference.tensor(name, &shape).unwrap().to_f32(), [0.0; 3]);
        for (found, &expected) in values.iter().zip(&expected) {
            let (found, expected) = (10.0 * f64::from(*found), f64::from(expected));
            sums = [sums[0] + found * expected, sums[1] + found * found, sums[2] + expected * expected];
        }
        let (own_cosine, own_error) =
            (sums[0] / (sums[1] * sums[2]).sqrt(), ((sums[1] / sums[2]).sqrt() - 1.0).abs());
        assert!(own_cosine.is_finite(), "{name}");
        if own_cosine < cosine.0 {
            cosine = (own_cosine, name.into());
        }
        if own_error > error.0 {
            error = (own_error, name.into());
        }
        compared += values.len();
    }
    assert_eq!(compared, trainer.network.parameters.trained_count());
    [cosine, error]
}

#[test]
fn gradients_match_pytorch() {
    for name in ["tied", "biases-fp16"] {
        for (device, tolerance) in [("cpu", 1e-4), ("sim", 0.01), ("sim:m1", 0.01), ("sim:m5", 0.01)] {
            let (model, reference) = fixture(name);
            let (mut trainer, _cache) = trainer(&model, device, setup([2, 16], None));
            trainer.step(&batches(&reference, [30, 2, 16])[..1], RATE, &Alone).unwrap();
            let [cosine, error] = agreement(&mut trainer, &reference);
            assert!(
                cosine.0 > 1.0 - tolerance && error.0 < tolerance,
                "{name} on {device}: {cosine:?} {error:?}"
            );
        }
    }
}

#[test]
fn each_family_has_the_gradients_and_losses_of_pytorch() {
    for name in ["qwen2", "qwen3", "mistral", "gemma3", "gemma3-huge", "gpt2", "gemma2", "phi3"] {
        for (device, tolerance) in [("cpu", 1e-4), ("sim:m1", 0.01), ("sim:m4", 0.01)] {
            let (model, reference) = fixture(name);
            let (batches, losses) =
                (batches(&reference, [30, 2, 16]), reference.tensor("losses", &[30]).unwrap());
            let (mut trainer, _cache) = trainer(&model, device, setup([2, 16], None));
            let loss = trainer.step(&batches[..1], RATE, &Alone).unwrap().loss;
            let [cosine, error] = agreement(&mut trainer, &reference);
            let figures =
                format!("{name} on {device}: {cosine:?} {error:?}, loss {loss} against {}", losses.get(0));
            println!("{figures}");
            let worst = (1.0 - cosine.0).max(error.0).max((loss / losses.get(0) - 1.0).abs());
            assert!(
                worst < tolerance && (device == "cpu" || trainer.network.work.engine_share() == 1.0),
                "{figures}"
            );
        }
    }
}

#[test]
fn thirty_steps_follow_pytorch_and_compile_nothing() {
    for (name, device, tolerance) in
        [("tied", "cpu", 1e-4), ("tied", "sim", 0.005), ("biases-fp16", "sim", 0.005)]
    {
        let (model, reference) = fixture(name);
        let (mut trainer, _cache) = trainer(&model, device, setup([2, 16], Some(1.0)));
        let (losses, compiles) =
            (reference.tensor("losses", &[30]).unwrap().to_f32(), trainer.network.session().compiles());
        let mut worst = 0f64;
        for (batch, expected) in batches(&reference, [30, 2, 16]).chunks(1).zip(losses) {
            worst = worst
                .max((trainer.step(batch, RATE, &Alone).unwrap().loss / f64::from(expected) - 1.0).abs());
        }
        println!("{name} on {device}: the losses differ by at most {worst:.2e}");
        assert!(
            worst < tolerance && trainer.network.session().compiles() == compiles,
            "{name} on {device}: {worst}"
        );
    }
}

#[test]
fn accumulating_two_batches_is_one_batch_of_twice_the_size() {
    let (model, reference) = fixture("tied");
    let Batch { inputs, targets, .. } = batches(&reference, [30, 2, 16]).remove(0);
    let half = |rows: std::ops::Range<usize>| Batch {
        inputs: inputs[rows.clone()].into(),
        targets: targets[rows].into(),
        positions: Vec::new(),
    };
    let (mut trainer, _cache) = trainer(&model, "sim", setup([1, 16], None));
    trainer.step(&[half(0..16), half(16..32)], RATE, &Alone).unwrap();
    let [cosine, error] = agreement(&mut trainer, &reference);
    assert!(cosine.0 > 0.999 && error.0 < 0.01, "{cosine:?} {error:?}");
}

#[test]
fn recomputing_a_large_batch_gives_the_gradient_of_its_stored_halves() {
    let json = serde_json::json!({
        "model_type": "llama", "vocab_size": 32, "hidden_size": 4, "intermediate_size": 512,
        "num_hidden_layers": 64, "num_attention_heads": 1,
    });
    let (config, cache) = (crate::origin::trainable(&json).unwrap(), TempDir::new().unwrap());
    let [whole, halves] = [1, 2].map(|parts| {
        let batch = |tokens: &[u32]| Batch {
            inputs: tokens.into(),
            targets: tokens.iter().map(|token| Some((token + 1) % 32)).collect(),
            positions: Vec::new(),
        };
        let tokens = Vec::from_iter((0..4200).map(|index| index * index % 31));
        let setup = setup([420 / parts, 10], None);
        let mut trainer = LanguageTrainer::new(&config, None, &setup, &settings("cpu", &cache)).unwrap();
        assert_eq!(trainer.network.recomputes, parts == 1);
        trainer
            .step(&Vec::from_iter(tokens.chunks(4200 / parts).map(batch)), RATE, &Alone)
            .unwrap()
            .gradient_norm
    });
    assert!((whole / halves - 1.0).abs() < 1e-4, "{whole} {halves}");
}

#[test]
fn a_run_too_large_for_any_memory_is_refused_with_the_setting_to_change() {
    let json = serde_json::json!({
        "model_type": "llama", "vocab_size": 32, "hidden_size": 4, "intermediate_size": 1 << 17,
        "num_hidden_layers": 1, "num_attention_heads": 1,
    });
    let (config, cache) = (crate::origin::trainable(&json).unwrap(), TempDir::new().unwrap());
    let error = LanguageTrainer::new(&config, None, &setup([1 << 11, 256], None), &settings("cpu", &cache))
        .err()
        .unwrap();
    assert!(error.cause().contains("GB of memory") && error.remedy().contains("`batch`"), "{error}");
}

#[test]
fn four_attested_programs_serve_any_depth_on_any_chip() {
    let lora = Some(Lora { rank: 2, alpha: 4.0, ..Lora::default() });
    for (layers, device, lora) in [(1, "sim:m1", None), (9, "sim:m4", None), (3, "sim:m5", lora)] {
        let json = serde_json::json!({
            "model_type": "llama", "vocab_size": 17000, "hidden_size": 16, "intermediate_size": 32,
            "num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 1,
        });
        let (config, cache) = (crate::origin::trainable(&json).unwrap(), TempDir::new().unwrap());
        let (settings, setup) = (settings(device, &cache), Setup { lora, ..setup([2, 4], None) });
        let trainer = LanguageTrainer::new(&config, None, &setup, &settings).unwrap();
        assert_eq!(
            (trainer.network.session().compiles(), trainer.network.work.engine_share()),
            (4, 1.0),
            "{device}"
        );
        let folder = CompiledFolder::open(&settings.cache.entries().unwrap()[0].path).unwrap();
        for step in folder.functions().unwrap().iter().flat_map(|function| &function.steps) {
            let graph = settings.processor().unwrap().graph(&step.program).unwrap();
            assert!(graph.nodes().iter().all(|node| attested_routes(&form_of(node)).is_some()));
        }
    }
}

#[test]
#[ignore = "downloads a model and needs Python"]
fn every_gradient_of_a_real_model_survives_the_simulator() {
    const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let (folder, python) =
        (TempDir::new().unwrap(), std::env::var("ANEKIT_PYTHON").expect("set ANEKIT_PYTHON"));
    let (text, saved) =
        (within_crates("cli/tests/fixtures/texts/prose.txt"), folder.path().join("gradients"));
    let script = within_crates("../tools/fixtures/training.py");
    assert!(Command::new(python).arg(script).arg(MODEL).args([&text, &saved]).status().unwrap().success());

    let reference = Safetensors::open_file(&saved).unwrap();
    let model = crate::origin::trained(Path::new(MODEL), &Default::default()).unwrap().weights("").unwrap();
    let (mut trainer, _cache) = trainer(&model, "sim", setup([1, 256], None));
    let loss = trainer.step(&batches(&reference, [1, 1, 256]), RATE, &Alone).unwrap().loss;
    let ([cosine, error], expected) =
        (agreement(&mut trainer, &reference), reference.tensor("losses", &[1]).unwrap().get(0));
    println!(
        "loss {loss:.4} against {expected:.4}; lowest cosine {cosine:?}; largest error of length {error:?}"
    );
    assert!((loss / expected - 1.0).abs() < 0.002 && cosine.0 >= 0.999 && error.0 < 0.05);
}
