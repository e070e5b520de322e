//! `anekit score`

use std::path::PathBuf;

use anekit::{DType, LanguageModel, Options, Result, Tensor};
use anekit_base::files;
use clap::Args;
use serde_json::json;

use super::{Compute, set};
use crate::terminal::Terminal;

#[derive(Args)]
pub struct Score {
    /// A Hub id, a checkpoint folder, or the output of `compile`
    model: PathBuf,
    /// The text; no chat template is applied
    #[arg(long)]
    file: PathBuf,
    /// Score only this many tokens from the start [default: all]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Write the logits in fp32; row i predicts token i + 1
    #[arg(long, value_name = "OUT.npy")]
    logits: Option<PathBuf>,
    /// A LoRA adapter, from `train --lora` or peft
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    #[command(flatten)]
    compute: Compute,
}

impl Score {
    pub fn execute(self, terminal: &Terminal) -> Result<()> {
        let text = files::read_text(&self.file)?;
        let options = set(self.compute.options(terminal), self.adapter.as_ref(), Options::adapter);
        let mut model = LanguageModel::load(&self.model, &options)?;
        let mut tokens = model.tokenize(&text)?;
        tokens.truncate(self.max_tokens.unwrap_or(usize::MAX));

        let mut logits = Vec::new();
        let score = model.score(&tokens, |row| {
            if self.logits.is_some() {
                logits.extend(row.iter().flat_map(|logit| logit.to_le_bytes()));
            }
        })?;
        if let Some(path) = &self.logits {
            Tensor::from_bytes(DType::Fp32, &[tokens.len(), model.vocabulary()], logits)?.write_npy(path)?;
        }
        let (perplexity, device) = (score.perplexity, model.device());
        terminal.result(
            &json!({ "tokens": tokens, "perplexity": perplexity, "device": device }),
            &format!("perplexity {perplexity:.4} over {} tokens on {device}\n", tokens.len()),
        )
    }
}
