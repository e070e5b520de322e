//! `anekit score`

use std::path::PathBuf;
use std::sync::mpsc::sync_channel;
use std::thread;

use anekit::{DType, Error, LanguageModel, Options, Result, Tensor, train};
use anekit_base::files;
use anekit_driver::accuracy::divergence;
use clap::Args;
use serde_json::json;

use super::{Compute, Quantize, set};
use crate::output::Output;
use crate::terminal::Terminal;

/// The most rows of logits by which the unquantized model runs ahead.
const LEAD: usize = 128;

#[derive(Args)]
#[command(
    after_help = "Example:\n  anekit score HuggingFaceTB/SmolLM2-135M-Instruct --file text.txt --quantize int8"
)]
pub struct Score {
    /// A Hub id, a checkpoint folder, or the output of `compile`
    model: PathBuf,
    /// A text, with no chat template applied; or examples as for `train`, in JSON, JSON Lines, CSV or TSV
    #[arg(long)]
    file: PathBuf,
    /// Score the text as the reply to this prompt, which a model with an encoder needs
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Score only this many tokens from the start [default: all]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Write the logits in fp32; row i predicts token i + 1, or with --prompt token i
    #[arg(long, value_name = "OUT.npy")]
    logits: Option<PathBuf>,
    /// A LoRA adapter, from `train --lora` or peft
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    #[command(flatten)]
    quantize: Quantize,
    #[command(flatten)]
    compute: Compute,
}

impl Score {
    pub fn execute(self, terminal: &Terminal) -> Result<()> {
        if train::is_data_set(&self.file) {
            return self.score_examples(terminal);
        }
        let read = || [&*self.file, &self.model].into_iter().chain(self.adapter.as_deref());
        let output = self.logits.as_deref().map(|path| Output::new(path, read())).transpose()?;
        // A file of the wrong sort fails before a model is loaded. A pipe can be read only once.
        if !self.file.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
            files::TextReader::open(&self.file)?.read(1 << 16, &mut String::new())?;
        }
        let options = set(self.compute.options(terminal), self.adapter.as_ref(), Options::adapter);
        let mut model = LanguageModel::load(&self.model, &self.quantize.apply(options.clone()))?;
        // Past the context the text is refused, with its length if that is not much more.
        let count = self.max_tokens.unwrap_or(usize::MAX).min(model.context() + 2000);
        let tokens = model.tokenize_file(&self.file, count)?;

        let mut logits = Vec::new();
        let mut keep = |row: &[f32]| {
            if self.logits.is_some() {
                logits.extend(row.iter().flat_map(|logit| logit.to_le_bytes()));
            }
        };
        let score = |model: &mut LanguageModel, visit: &mut dyn FnMut(&[f32])| match &self.prompt {
            Some(prompt) => model.score_reply(prompt.as_str(), &tokens, visit),
            None => model.score(&tokens, visit),
        };
        let (perplexity, cost) = match self.quantize.quantize {
            None if self.logits.is_none() && self.prompt.is_none() => (model.perplexity(&tokens)?, None),
            None => (score(&mut model, &mut keep)?.perplexity, None),
            Some(form) => {
                let original = LanguageModel::load(&self.model, &options)?;
                let (perplexity, cost) = compare(&mut model, original, &score, keep)?;
                (perplexity, Some((form, cost)))
            }
        };
        if let Some(output) = output {
            Tensor::from_bytes(DType::Fp32, &[tokens.len(), model.vocabulary()], logits)?
                .write_npy(output.path()?)?;
        }
        let device = model.device();
        let mut report = json!({ "tokens": tokens, "perplexity": perplexity, "device": device });
        let mut lines = format!("perplexity {perplexity:.4} over {} tokens on {device}\n", tokens.len());
        if let Some((form, Cost { unquantized, mean_kl })) = cost {
            report["quantize"] = json!(form.to_string());
            report["unquantized_perplexity"] = json!(unquantized);
            report["mean_kl"] = json!(mean_kl);
            lines +=
                &format!("without {form} it is {unquantized:.4}; the mean KL divergence is {mean_kl:.4}\n");
        }
        terminal.result(&report, &lines)
    }

    fn score_examples(&self, terminal: &Terminal) -> Result<()> {
        let flags = [
            ("--prompt", self.prompt.is_some()),
            ("--max-tokens", self.max_tokens.is_some()),
            ("--logits", self.logits.is_some()),
        ];
        if let Some((flag, _)) = flags.iter().find(|(_, is_given)| *is_given) {
            let cause = format!("{flag} is for a text, and {} holds examples", self.file.display());
            return Err(Error::invalid(cause, "leave it out, or rename the file to .txt"));
        }
        let options =
            self.quantize.apply(set(self.compute.options(terminal), self.adapter.as_ref(), Options::adapter));
        let mut model = LanguageModel::load(&self.model, &options)?;
        let ((loss, targets), device) = (train::loss(&mut model, &self.file, &options)?, model.device());
        let report = json!({ "loss": loss, "perplexity": loss.exp(), "targets": targets, "device": device });
        terminal.result(
            &report,
            &format!("loss {loss:.4}, perplexity {:.4} over {targets} tokens on {device}\n", loss.exp()),
        )
    }
}

type Scoring<'a> = dyn Fn(&mut LanguageModel, &mut dyn FnMut(&[f32])) -> Result<anekit::Score> + Sync + 'a;

struct Cost {
    /// The original's perplexity.
    unquantized: f64,
    mean_kl: f64,
}

/// Scores with both models side by side, so that memory does not grow with the text.
fn compare(
    model: &mut LanguageModel,
    mut original: LanguageModel,
    score: &Scoring<'_>,
    mut keep: impl FnMut(&[f32]),
) -> Result<(f64, Cost)> {
    thread::scope(|scope| {
        let (sender, rows) = sync_channel(LEAD);
        // Sending fails only once the other model has, and its error is the one reported.
        let ahead = scope.spawn(move || score(&mut original, &mut |row| _ = sender.send(row.to_vec())));
        let (mut total, mut count) = (0.0, 0.0);
        let score = score(model, &mut |row| {
            count += 1.0;
            total += rows.recv().map_or(0.0, |expected| divergence(&expected, row));
            keep(row);
        });
        drop(rows);
        let original = ahead.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let perplexity = score?.perplexity;
        Ok((perplexity, Cost { unquantized: original?.perplexity, mean_kl: total / count }))
    })
}
