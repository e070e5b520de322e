//! Kept prefixes, guessed tokens and early ends change no answer.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};

use anekit::{Finish, GenerateOptions, Prompt};
use serde_json::json;

use crate::sandbox::{DEVICES, Reference, Sandbox};

fn greedy(count: usize) -> GenerateOptions {
    GenerateOptions::new().max_tokens(count).ignore_eos(true)
}

#[test]
fn a_stop_string_across_tokens_is_never_streamed() {
    let sandbox = Sandbox::with("counting");
    let mut model = sandbox.load("cpu");
    for (stop, text, finish) in
        [("0 w11", " w9 w1", Finish::Stop), ("w12 w0", " w9 w10 w11 w12", Finish::Length)]
    {
        let mut streamed = String::new();
        let answer = model.stream(Prompt::raw("w8"), &greedy(4).stop([stop]), |piece| {
            streamed += piece;
            ControlFlow::Continue(())
        });
        let answer = answer.unwrap();
        assert_eq!((&*streamed, &*answer.text, answer.finish), (text, text, finish));
    }
    let answer = sandbox.succeeds("generate model --device cpu --raw --prompt w8 --stop w13 --stop w11");
    assert_eq!((&answer["text"], &answer["finish"]), (&json!(" w9 w10 "), &json!("stop")));
    sandbox.fails("generate model --prompt w8 --stop=", 2, &["stop string is empty"]);
}

#[test]
fn a_prompt_that_was_cancelled_is_taken_up_where_it_stopped() {
    let (sandbox, tokens) = (Sandbox::with("long"), Reference::of("long").tokens);
    let (mut model, prompt, asked) =
        (sandbox.load("cpu"), Prompt::tokens(&tokens[..500]), AtomicUsize::new(0));
    let impatient = greedy(8).cancel_if(move || asked.fetch_add(1, Ordering::Relaxed) == 2);
    let cancelled = model.generate(prompt.clone(), &impatient).unwrap();
    assert_eq!((cancelled.finish, cancelled.tokens.len()), (Finish::Cancelled, 0));
    let [used, fresh] =
        [model, sandbox.load("cpu")].map(|mut model| model.generate(prompt.clone(), &greedy(8)).unwrap());
    assert_eq!((used.cached_tokens, fresh.cached_tokens), (256, 0));
    assert_eq!(used.tokens, fresh.tokens);
}

#[test]
fn guessing_changes_no_token_up_to_a_new_bucket_and_the_end_of_the_context() {
    let (sandbox, tokens) = (Sandbox::with("long"), Reference::of("long").tokens);
    sandbox.edit_json("model/config.json", |config| config["max_position_embeddings"] = 608.into());
    for device in DEVICES {
        let mut model = sandbox.load(device);
        let sampled = greedy(200).top_k(2).temperature(0.3).seed(1);
        for (options, finish) in
            [(greedy(200), Finish::Context), (greedy(101), Finish::Length), (sampled, Finish::Context)]
        {
            let [plain, guessed] = [0, 9].map(|count| {
                model.generate(Prompt::tokens(&tokens[..430]), &options.clone().speculate(count)).unwrap()
            });
            assert_eq!((&guessed.tokens, guessed.finish), (&plain.tokens, finish), "{device}");
            assert!(plain.drafted_tokens == 0 && guessed.accepted_tokens > 0, "{device}: {guessed:?}");
            assert!(guessed.dispatches_per_token < plain.dispatches_per_token);
        }
    }
}

#[test]
fn an_end_token_among_right_guesses_ends_the_answer() {
    let (sandbox, prompt) = (Sandbox::with("counting"), "w3 w4 w5 w6 w7 w8 w9 w3 w4");
    for device in DEVICES {
        let mut command =
            sandbox.command(&format!("generate model --raw --json --speculate 3 --device {device}"));
        let answer = crate::sandbox::report(&command.args(["--prompt", prompt]).output().unwrap());
        let found = ["tokens", "finish", "drafted_tokens", "accepted_tokens"].map(|key| answer[key].clone());
        assert_eq!(found, [json!([5, 6]), json!("stop"), json!(3), json!(1)]);
    }
}
