//! The generation loop, with what goes in and what comes out.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anekit_base::{Error, Result};
use anekit_text::{Message, Sampler, Sampling, Tokenizer};

use crate::LanguageModel;
use crate::decoder::{Costs, Decoder};

/// What a model continues. A `&str` converts to [`Prompt::user`].
#[derive(Clone, Debug)]
pub struct Prompt(Content);

#[derive(Clone, Debug)]
enum Content {
    User(String),
    Raw(String),
    Tokens(Vec<u32>),
}

impl Prompt {
    /// A user's message, put in the model's chat template if it has one.
    pub fn user(text: impl Into<String>) -> Self {
        Self(Content::User(text.into()))
    }

    /// Text to continue as it is.
    pub fn raw(text: impl Into<String>) -> Self {
        Self(Content::Raw(text.into()))
    }

    /// Token ids to continue.
    pub fn tokens(ids: impl Into<Vec<u32>>) -> Self {
        Self(Content::Tokens(ids.into()))
    }

    pub(crate) fn encode(self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        match self.0 {
            // A template would turn an empty file into a prompt that looks fine.
            Content::User(content) if content.trim().is_empty() => Ok(Vec::new()),
            Content::User(content) if tokenizer.has_chat_template() => {
                tokenizer.encode_chat(&[Message { role: "user".into(), content }])
            }
            Content::User(text) | Content::Raw(text) => tokenizer.encode(&text),
            Content::Tokens(ids) => Ok(ids),
        }
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::user(text)
    }
}

/// How to generate. What is not set comes from the model's `generation_config.json`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GenerateOptions {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    seed: Option<u64>,
    ignore_eos: bool,
}

impl GenerateOptions {
    /// Up to 256 new tokens, sampled as the model's authors chose.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most new tokens.
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// 0 always takes the likeliest token.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Samples among this many tokens; 0 is no limit.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: Some(count), ..self }
    }

    /// Samples among the likeliest tokens that together have this probability.
    pub fn top_p(self, probability: f32) -> Self {
        Self { top_p: Some(probability), ..self }
    }

    /// Makes sampling repeatable.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Goes on past the model's end tokens.
    pub fn ignore_eos(self, ignore_eos: bool) -> Self {
        Self { ignore_eos, ..self }
    }

    /// Fails if a setting is out of range. Generating checks this too, but only once a model is loaded.
    pub fn validate(&self) -> Result<()> {
        self.sampling(Sampling::GREEDY).map(drop)
    }

    fn sampling(&self, defaults: Sampling) -> Result<Sampling> {
        // Asking for a top-k or top-p is asking to sample, even from a model that is greedy by default.
        let asks_to_sample = defaults.temperature == 0.0 && (self.top_k.is_some() || self.top_p.is_some());
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(if asks_to_sample { 1.0 } else { defaults.temperature }),
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            ..defaults
        };
        sampling.validate().map(|()| sampling)
    }
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model gave an end token, which is left out of the result.
    Stop,
    /// The most new tokens were reached.
    Length,
    /// The context is full.
    Context,
    /// The caller asked to stop.
    Cancelled,
}

impl Finish {
    /// `stop`, `length`, `context` or `cancelled`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Context => "context",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A model's answer, and what it cost. Rates are wall time on the device that ran it, without
/// loading. The figures for decoding are 0 if only the prompt was run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// The new text.
    pub text: String,
    /// The ids that the model was given.
    pub prompt_tokens: Vec<u32>,
    /// The ids that it added.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish: Finish,
    /// Time spent loading the programs that this call was the first to need.
    pub loading: Duration,
    /// Prompt tokens per second.
    pub prefill_tokens_per_s: f64,
    /// New tokens per second, after the first.
    pub decode_tokens_per_s: f64,
    /// Programs evaluated for each new token.
    pub dispatches_per_token: f64,
    /// Bytes that the host moved to or from device buffers for each new token, logits aside.
    pub host_bytes_per_token: f64,
}

/// Measures one phase of generation.
struct Meter {
    start: Instant,
    costs: Costs,
}

impl Meter {
    fn start(decoder: &Decoder) -> Self {
        Self { start: Instant::now(), costs: decoder.costs() }
    }

    /// Tokens per second, and dispatches and host bytes per token.
    fn per_token(&self, decoder: &Decoder, tokens: usize) -> [f64; 3] {
        let (now, count) = (decoder.costs(), tokens as f64);
        let seconds = self.start.elapsed().saturating_sub(now.loading - self.costs.loading).as_secs_f64();
        let (dispatches, bytes) =
            (now.dispatches - self.costs.dispatches, now.host_bytes - self.costs.host_bytes);
        if tokens == 0 {
            [0.0; 3]
        } else {
            [count / seconds, dispatches as f64 / count, bytes as f64 / count]
        }
    }
}

impl LanguageModel {
    /// Gives `on_text` each piece of the answer as soon as it is whole characters.
    pub fn generate(
        &mut self,
        prompt: Prompt,
        options: &GenerateOptions,
        on_text: &mut dyn FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Generation> {
        let mut history = prompt.encode(&self.tokenizer)?;
        if history.is_empty() {
            return Err(Error::invalid("the prompt is empty", "give the model some text to continue"));
        }
        let raise = if self.context < self.decoder.spec().context { ", or raise --context" } else { "" };
        self.check(&history, "prompt", &format!("shorten the prompt{raise}"))?;
        let seed = options.seed.unwrap_or_else(|| fastrand::u64(..));
        let mut sampler = Sampler::new(options.sampling(self.defaults.sampling)?, seed, self.vocabulary());
        let (prompt_len, max_tokens) = (history.len(), options.max_tokens.unwrap_or(256));
        let (mut stream, mut text) = (self.tokenizer.stream(&history), String::new());
        let mut emit = |piece: Option<String>| {
            text.extend(piece.as_deref());
            piece.map_or(ControlFlow::Continue(()), |piece| on_text(&piece))
        };

        self.decoder.reset()?;
        let (loaded_before, mut meter) = (self.decoder.costs().loading, Meter::start(&self.decoder));
        let (mut fed, mut prefill_tokens_per_s) = (0, 0.0);
        let finish = loop {
            if history.len() - prompt_len >= max_tokens {
                break Finish::Length;
            } else if history.len() >= self.context {
                break Finish::Context;
            }
            let token = sampler.pick(self.decoder.feed(&history[fed..])?, &history);
            if std::mem::replace(&mut fed, history.len()) == 0 {
                [prefill_tokens_per_s, ..] = meter.per_token(&self.decoder, prompt_len);
                meter = Meter::start(&self.decoder);
            }
            if !options.ignore_eos && self.defaults.end_ids.contains(&token) {
                break Finish::Stop;
            }
            history.push(token);
            if emit(stream.push(token)?).is_break() {
                break Finish::Cancelled;
            }
        };
        let [decode_tokens_per_s, dispatches_per_token, host_bytes_per_token] =
            meter.per_token(&self.decoder, fed.saturating_sub(prompt_len));
        if finish != Finish::Cancelled {
            // There is nothing left to cancel.
            let _ = emit(stream.finish()?);
        }
        let (tokens, loading) = (history.split_off(prompt_len), self.decoder.costs().loading - loaded_before);
        Ok(Generation {
            text,
            prompt_tokens: history,
            tokens,
            finish,
            loading,
            prefill_tokens_per_s,
            decode_tokens_per_s,
            dispatches_per_token,
            host_bytes_per_token,
        })
    }
}
