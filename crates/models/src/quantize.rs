//! Compresses a decoder's weights, with built-in text as its typical input.

use anekit_base::Result;
use anekit_compiler::Module;
use anekit_runtime::cache::Key;
use anekit_runtime::{Calibration, Quantization, Quantizer, Settings};
use anekit_text::Tokenizer;

use crate::decoder::{Decoder, Spec};
use crate::generate::Prompt;
use crate::pretrained::Pretrained;

/// Passages of many kinds, apart by a line of dashes. One that starts with `?` is a question and its answer.
const TEXT: &str = include_str!("quantize.txt");
/// Chunks of tokens in each sample.
const CHUNKS: usize = 2;

pub struct Weights<'a> {
    pub model: &'a Pretrained,
    pub tokenizer: &'a Tokenizer,
    /// Covers the checkpoint, its tokenizer and any adapter.
    pub key: Key,
    pub name: String,
}

impl Weights<'_> {
    /// The compressed weights are cached, and serve every device.
    pub fn quantized(
        mut self,
        module: &Module,
        spec: &Spec,
        form: Quantization,
        settings: &Settings,
    ) -> Result<Module> {
        let run_samples = |calibration: &Calibration| {
            let mut decoder =
                Decoder::new(calibration.session(module), spec.clone(), self.model.embedding()?)?;
            // Whole chunks only, since the rows that pad one would count as input.
            let length = spec.context.min(CHUNKS * spec.prefill_width);
            for sample in tokens(self.tokenizer, spec).chunks_exact(length) {
                decoder.reset()?;
                decoder.feed_scoring(sample, &mut |_| ())?;
            }
            Ok(())
        };
        self.key.add(TEXT);
        Quantizer { module, form, run_samples: &run_samples, settings }.run_cached(self.key, &self.name)
    }
}

/// The text, and then tokens from all over the vocabulary.
fn tokens(tokenizer: &Tokenizer, spec: &Spec) -> Vec<u32> {
    // A tokenizer or template that cannot take the built-in text is no reason to fail.
    let encode = |prompt: Prompt| prompt.encode(tokenizer, usize::MAX).unwrap_or_default();
    let passage = |text: &str| match text.strip_prefix("? ").and_then(|text| text.split_once('\n')) {
        Some((question, answer)) => [encode(Prompt::user(question)), encode(Prompt::raw(answer))].concat(),
        None => encode(Prompt::raw(text)),
    };
    let count = CHUNKS * spec.prefill_width;
    let spread = (0..count).map(|step| (step * 37 % count * spec.vocabulary / count) as u32);
    let all = TEXT.split("-----\n").flat_map(passage).chain(spread);
    all.filter(|&token| (token as usize) < spec.vocabulary).collect()
}
