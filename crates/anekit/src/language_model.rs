//! Generating and scoring text.

use std::ops::ControlFlow;
use std::path::Path;

use crate::{GenerateOptions, Generation, Options, Prompt, Result, Score};

/// A Llama-architecture model with its tokenizer. Each call starts a new sequence.
pub struct LanguageModel(anekit_models::LanguageModel);

impl LanguageModel {
    /// Loads a Hub id, a checkpoint folder or the output of [`crate::compile`]. The first load
    /// downloads and compiles; later ones find both in their caches.
    pub fn load(model: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let adapter = options.adapter.as_deref();
        anekit_models::LanguageModel::load(model.as_ref(), adapter, options.context, &options.settings)
            .map(Self)
    }

    /// The device's full name, such as `sim:m4`.
    pub fn device(&self) -> String {
        self.0.device()
    }

    /// The most tokens in a sequence, prompt included.
    pub fn context(&self) -> usize {
        self.0.context()
    }

    /// The number of logits at each position.
    pub fn vocabulary(&self) -> usize {
        self.0.vocabulary()
    }

    /// A text's token ids, with no chat template.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.0.tokenizer().encode(text)
    }

    /// Answers or continues a prompt.
    pub fn generate(&mut self, prompt: impl Into<Prompt>, options: &GenerateOptions) -> Result<Generation> {
        self.stream(prompt, options, |_| ControlFlow::Continue(()))
    }

    /// As [`LanguageModel::generate`], giving `on_text` each piece as it comes. `Break` stops it.
    pub fn stream(
        &mut self,
        prompt: impl Into<Prompt>,
        options: &GenerateOptions,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation> {
        self.0.generate(prompt.into(), options, &mut on_text)
    }

    /// Measures how well the model predicts `tokens`. `on_logits` sees the logits after each of them.
    pub fn score(&mut self, tokens: &[u32], mut on_logits: impl FnMut(&[f32])) -> Result<Score> {
        self.0.score(tokens, &mut on_logits)
    }
}
