//! Numbers that outgrow the chip, or fp32, give an error and never an answer.

use anekit::{ErrorKind, GenerateOptions, LanguageModel, Prompt};

use crate::sandbox::{DEVICES, Sandbox, assert_close, logits, words};

const ORDINARY: [u32; 6] = [5, 9, 12, 30, 7, 41];
const WITH_SPIKE: [u32; 6] = [5, 9, 63, 30, 7, 41];

#[test]
fn an_overflow_names_its_layer_and_a_sample_cures_it() {
    let sandbox = Sandbox::with("spiking");
    sandbox.write("spike.txt", words(&WITH_SPIKE));
    let layer = ["model_layers_1_mlp_down_proj", "32768", "overflows", "--input"];
    sandbox.fails("generate model --raw --prompt w63 --device sim", 1, &layer);
    sandbox.fails("score model --file spike.txt --device sim", 1, &layer);

    let (mut exact, mut simulated) = (sandbox.load("cpu"), sandbox.load("sim"));
    let error = simulated.generate(Prompt::tokens(WITH_SPIKE), &GenerateOptions::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Overflow);
    assert_close(&logits(&mut simulated, &ORDINARY), &logits(&mut exact, &ORDINARY), "sim");

    sandbox.succeeds("compile model -o cured --input spike.txt");
    let mut cured = LanguageModel::load(sandbox.path("cured"), &sandbox.options("sim")).unwrap();
    assert_close(&logits(&mut cured, &WITH_SPIKE), &logits(&mut exact, &WITH_SPIKE), "sim");
}

/// Sets one weight of a checkpoint, for which `text.txt` holds token 63.
fn spoilt(tensor: &str, index: usize, value: f32) -> Sandbox {
    let sandbox = Sandbox::with("unsharded-fp32");
    sandbox.edit_json("model/config.json", |config| config["max_position_embeddings"] = 32.into());
    sandbox.edit_weights(|weights| weights.get_mut(tensor).unwrap().1[index] = value);
    sandbox.write("text.txt", words(&WITH_SPIKE));
    sandbox
}

const PLACES: [(&str, usize); 8] = [
    ("model.embed_tokens.weight", 63 * 16),
    ("model.layers.0.input_layernorm.weight", 3),
    ("model.layers.0.self_attn.k_proj.weight", 3),
    ("model.layers.0.self_attn.v_proj.weight", 3),
    ("model.layers.0.mlp.gate_proj.weight", 3),
    ("model.layers.0.mlp.down_proj.weight", 3),
    ("model.norm.weight", 3),
    ("lm_head.weight", 3),
];

#[test]
fn weights_that_are_not_finite_give_an_error() {
    for (tensor, index) in PLACES {
        for value in [f32::NAN, f32::NEG_INFINITY] {
            let sandbox = spoilt(tensor, index, value);
            for device in DEVICES {
                println!("{value} in {tensor} on {device}");
                sandbox.fails(&format!("score model --file text.txt --device {device}"), 1, &["NaN"]);
            }
        }
    }
}

#[test]
fn huge_weights_give_an_error_or_the_right_answer() {
    let mut wrong = Vec::new();
    for (tensor, index) in PLACES {
        for value in [1e6, 1e30] {
            let sandbox = spoilt(tensor, index, value);
            let [exact, simulated] = DEVICES.map(|device| {
                let mut logits = Vec::<f32>::new();
                let mut model = LanguageModel::load(sandbox.path("model"), &sandbox.options(device))?;
                model.score(&WITH_SPIKE, |row| logits.extend(row)).map(|_| logits)
            });
            let peak = |row: &[f32]| row.iter().fold(0.0, |peak, logit| logit.abs().max(peak));
            // A norm whose squares overflow gives a row of zeros.
            let is_right = |outcome: &anekit::Result<Vec<f32>>| match (outcome, &exact) {
                (Ok(found), Ok(exact)) => {
                    let tolerance = 0.02 * peak(exact);
                    found.chunks(64).all(|row| peak(row) > 0.0)
                        && found.iter().zip(exact).all(|(a, b)| (a - b).abs() <= tolerance)
                }
                (Ok(_), Err(_)) => false,
                (Err(error), _) => matches!(error.kind(), ErrorKind::Overflow | ErrorKind::Inexact),
            };
            for (device, outcome) in DEVICES.into_iter().zip([&exact, &simulated]) {
                if !is_right(outcome) {
                    wrong.push(format!("{value:e} in {tensor} on {device}: {:?}", outcome.as_ref().err()));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
