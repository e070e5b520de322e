//! When generation ends, what it costs, and that the key/value cache changes nothing.

use anekit::{ErrorKind, Finish, GenerateOptions, Prompt};
use serde_json::json;

use crate::sandbox::{DEVICES, Reference, Sandbox, logits, stderr, words};

fn greedy(count: usize) -> GenerateOptions {
    GenerateOptions::new().max_tokens(count).ignore_eos(true)
}

#[test]
fn any_of_several_end_tokens_stops_generation() {
    let sandbox = Sandbox::with("counting");
    sandbox.edit_json("model/tokenizer_config.json", |config| config["eos_token"] = "w2".into());
    for device in DEVICES {
        let line = format!("generate model --raw --max-tokens 5 --device {device} --prompt");
        let answer = sandbox.succeeds(&format!("{line} w4"));
        assert_eq!((&answer["tokens"], &answer["finish"]), (&json!([5, 6]), &json!("stop")));
        assert_eq!(sandbox.command(&format!("{line} w4")).output().unwrap().stdout, b" w5 w6\n");
        assert_eq!(sandbox.succeeds(&format!("{line} w0"))["tokens"], json!([1]));
        let answer = sandbox.succeeds(&format!("{line} w4 --ignore-eos"));
        assert_eq!((&answer["tokens"], &answer["finish"]), (&json!([5, 6, 7, 8, 9]), &json!("length")));
    }
}

#[test]
fn a_full_context_stops_and_a_longer_prompt_is_refused() {
    let (sandbox, tokens) = (Sandbox::with("tied"), Vec::from_iter(10..50));
    for device in DEVICES {
        let mut model = sandbox.load(device);
        let full = model.generate(Prompt::tokens(&tokens[..28]), &greedy(10)).unwrap();
        assert_eq!((full.tokens.len(), full.finish), (4, Finish::Context));
        let error = model.generate(Prompt::tokens(&tokens[..]), &greedy(10)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.cause().contains("40") && error.cause().contains("32"), "{error}");
        let [used, fresh] = [model, sandbox.load(device)].map(|mut model| {
            let answer = model.generate(Prompt::tokens(&tokens[..3]), &greedy(10)).unwrap();
            (answer.tokens, answer.finish, logits(&mut model, &tokens[..3]))
        });
        assert_eq!(used, fresh);
    }
    sandbox.write("prompt.txt", words(&tokens[..28]));
    let output =
        sandbox.command("generate model --raw --ignore-eos --prompt-file prompt.txt").output().unwrap();
    assert!(output.status.success() && stderr(&output).contains("context of 32 tokens is full"));
    sandbox.fails(
        "generate model --raw --prompt-file prompt.txt --context 16",
        2,
        &["28", "16", "--context"],
    );
}

#[test]
fn decoding_through_two_bucket_boundaries_agrees_with_a_full_pass() {
    let (sandbox, prompt) = (Sandbox::with("long"), &Reference::of("long").tokens[..500]);
    for (device, tolerance) in [("cpu", 1e-4), ("sim", 0.03)] {
        let mut model = sandbox.load(device);
        let sampled = greedy(540).top_k(3).temperature(5.0).seed(1);
        let answer = model.generate(Prompt::tokens(prompt), &sampled).unwrap();
        assert_eq!(answer.tokens.len(), 540);
        let full = logits(&mut model, &[prompt, &answer.tokens].concat());
        for (row, &token) in full.chunks(model.vocabulary()).skip(499).zip(&answer.tokens) {
            let likelier = row.iter().filter(|&&logit| logit > row[token as usize] + tolerance).count();
            assert!(likelier < 3, "{device} drew a token with {likelier} likelier ones");
        }
        // Back in the smallest bucket, nothing of the long sequence is left.
        let again = model.generate(Prompt::tokens(prompt), &sampled.max_tokens(8)).unwrap();
        assert_eq!(again.tokens, answer.tokens[..8]);
    }
}

#[test]
fn the_cost_of_a_token_does_not_grow_with_the_cached_rows() {
    let (sandbox, tokens) = (Sandbox::with("long"), Reference::of("long").tokens);
    let mut model = sandbox.load("sim");
    let costs = [3, 400, 510, 1100].map(|count| {
        let answer = model.generate(Prompt::tokens(&tokens[..count]), &greedy(5)).unwrap();
        (answer.dispatches_per_token, answer.host_bytes_per_token)
    });
    assert!((1.0..=4.0).contains(&costs[0].0) && costs[0].1 > 0.0, "{costs:?}");
    assert_eq!(costs, [costs[0]; 4]);
}

#[test]
fn the_simulator_gives_the_same_bits_at_any_thread_count() {
    let (sandbox, tokens) = (Sandbox::with("llama3"), Reference::of("llama3").tokens);
    let [one, three] = [1, 3].map(|threads| {
        let options = sandbox.options("sim").threads(threads);
        logits(&mut anekit::LanguageModel::load(sandbox.path("model"), &options).unwrap(), &tokens)
    });
    assert!(one == three);
}
