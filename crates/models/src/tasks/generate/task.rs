//! A language model's programs and samples.

use std::path::Path;

use anekit_base::Result;
use anekit_ir::{Graph, Tensor};
use anekit_text::Tokenizer;

use super::Prompt;
use crate::run::decoder::{self, Decoder, Input, Spec};
use crate::tasks::{Aim, Purpose, SAMPLE_TEXT, Samples, TYPICAL_TEXT, Task, spread};
use crate::{DecoderConfig, Description, Pretrained};

pub struct Predicting<'a> {
    config: &'a DecoderConfig,
    spec: Spec,
}

impl<'a> Predicting<'a> {
    pub fn new(config: &'a DecoderConfig, aim: Aim) -> Result<Self> {
        Ok(Self { config, spec: Spec::new(config, aim)? })
    }

    /// A tokenizer or template that cannot take the built-in text is no reason to fail.
    fn tokens(&self, prompt: Prompt, tokenizer: &Tokenizer) -> Vec<u32> {
        let tokens = prompt.encode(tokenizer, usize::MAX).unwrap_or_default();
        tokens.into_iter().filter(|&token| (token as usize) < self.spec.vocabulary).collect()
    }

    /// A sequence's first token draws the largest activations, so there are several short ones: a chat,
    /// plain text, and tokens from all over the vocabulary.
    fn for_verifying(&self, tokenizer: &Tokenizer, texts: &[String]) -> Result<Vec<Vec<u32>>> {
        let Spec { prefill_width, vocabulary, context, .. } = self.spec;
        let second_half = &SAMPLE_TEXT[SAMPLE_TEXT.ceil_char_boundary(SAMPLE_TEXT.len() / 2)..];
        let built_in = [Prompt::user(second_half), Prompt::raw(SAMPLE_TEXT)]
            .map(|prompt| self.tokens(prompt, tokenizer));
        let mut samples =
            Vec::from_iter(built_in.into_iter().chain([spread(prefill_width, 37, vocabulary).collect()]));
        samples.iter_mut().for_each(|tokens| tokens.truncate(prefill_width.min(context)));
        for text in texts {
            samples.extend(
                self.tokens(Prompt::tokens(tokenizer.encode_long(text)?), tokenizer)
                    .chunks(context)
                    .map(Vec::from),
            );
        }
        Ok(samples)
    }

    /// Whole chunks only, since the rows that pad one would count as input.
    fn for_quantizing(&self, tokenizer: &Tokenizer) -> Vec<Vec<u32>> {
        let passage = |text: &str| match text.strip_prefix("? ").and_then(|text| text.split_once('\n')) {
            Some((question, answer)) => vec![Prompt::user(question), Prompt::raw(answer)],
            None => vec![Prompt::raw(text)],
        };
        let count = 2 * self.spec.prefill_width;
        let text =
            TYPICAL_TEXT.split("-----\n").flat_map(passage).flat_map(|prompt| self.tokens(prompt, tokenizer));
        let all = Vec::from_iter(text.chain(spread(count, 37, self.spec.vocabulary)));
        all.chunks_exact(count.min(self.spec.context)).map(Vec::from).collect()
    }
}

impl Task for Predicting<'_> {
    fn description(&self) -> Description {
        Description::Decoder(self.spec.clone())
    }

    fn functions(&self, weights: &Pretrained) -> Result<Vec<(String, Graph)>> {
        decoder::functions(self.config, &self.spec, weights)
    }

    fn links(&self) -> Vec<Vec<String>> {
        decoder::links(&self.spec)
    }

    fn samples(&self, folder: &Path, purpose: Purpose<'_>) -> Result<Samples<'_>> {
        let tokenizer = Tokenizer::open(folder)?;
        if let Some(mels) = self.spec.mels() {
            return crate::tasks::transcribe::samples(tokenizer, mels, purpose);
        }
        let samples = match purpose {
            Purpose::Verifying(texts) => self.for_verifying(&tokenizer, texts)?,
            Purpose::Quantizing => self.for_quantizing(&tokenizer),
            Purpose::Probing => {
                // Tokens from all over the vocabulary fill what the text leaves of a chunk.
                let Spec { prefill_width, vocabulary, context, .. } = self.spec;
                let text = self.tokens(Prompt::raw(SAMPLE_TEXT), &tokenizer).into_iter();
                let tokens = Vec::from_iter(
                    text.chain(spread(prefill_width, 37, vocabulary)).take(prefill_width.min(context)),
                );
                return Ok(Box::new(move |parts| {
                    let mut rows = Vec::new();
                    Decoder::new(parts)?
                        .feed_scoring(&tokens, &mut |logits| rows.extend_from_slice(logits))?;
                    Ok(vec![Tensor::from_f32(&[tokens.len(), vocabulary], &rows)])
                }));
            }
        };
        let is_verifying = matches!(purpose, Purpose::Verifying(_));
        Ok(Box::new(move |parts| {
            let mut decoder = Decoder::new(parts)?;
            let typical = self.spec.adapter.as_ref().filter(|_| is_verifying);
            let typical = typical.map_or(Ok(0), |spec| {
                decoder.add_adapter(&|layer, module| spec.typical_terms(layer, module))
            })?;
            let of_sample = |(index, tokens): (usize, &Vec<u32>)| {
                decoder.restart(0, if index % 2 == 0 { typical } else { 0 })?;
                // A model with an encoder repeats its input.
                let start = self.spec.source.iter().map(|source| source.start);
                let reply = Vec::from_iter(start.chain(tokens.iter().copied()).take(tokens.len()));
                sampled_logits(&mut decoder, Input::Tokens(tokens), &reply)
            };
            samples.iter().filter(|tokens| !tokens.is_empty()).enumerate().map(of_sample).collect()
        }))
    }
}

/// A row for each token, with logits from all over the vocabulary.
pub fn sampled_logits(decoder: &mut Decoder, source: Input<'_>, tokens: &[u32]) -> Result<Tensor> {
    const MOST_COLUMNS: usize = 1024;
    let (step, mut rows) = (decoder.spec().vocabulary.div_ceil(MOST_COLUMNS), Vec::new());
    decoder.encode(source)?;
    decoder.feed_scoring(tokens, &mut |logits| rows.extend(logits.iter().step_by(step)))?;
    Ok(Tensor::from_f32(&[tokens.len(), rows.len() / tokens.len()], &rows))
}
