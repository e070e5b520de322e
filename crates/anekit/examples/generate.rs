//! Streams an answer from a Hub model: `cargo run --release --example generate -- "Why is the sky blue?"`

use std::io::Write;
use std::ops::ControlFlow;

use anekit::{GenerateOptions, LanguageModel, Options, Prompt};

fn main() -> anekit::Result<()> {
    let question = std::env::args().nth(1).unwrap_or("What is the capital of France?".into());
    let mut model = LanguageModel::load("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::new())?;

    let answer = model.stream(Prompt::user(question), &GenerateOptions::new().max_tokens(100), |text| {
        print!("{text}");
        std::io::stdout().flush().map_or(ControlFlow::Break(()), ControlFlow::Continue)
    })?;
    println!("\n{:.0} tokens/s on {}", answer.decode_tokens_per_s, model.device());
    Ok(())
}
