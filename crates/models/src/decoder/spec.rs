//! A decoder's sizes. They are the `decoder` section of `plan.json`.

use anekit_compiler::{MOST_LAYERS_PER_PROGRAM, MOST_WEIGHT_BYTES};
use serde::{Deserialize, Serialize};

use crate::config::Config;

const PREFILL_WIDTH: usize = 128;
/// A token and its guesses. The chip has been measured with five; the processor streams weights once for four.
const VERIFY_WIDTH: usize = 5;
const PROCESSOR_VERIFY_WIDTH: usize = 4;
const FIRST_BUCKET: usize = 512;
/// Cached rows per segment: with a chunk's new rows, still within every chip's longest axis.
const SEGMENT: usize = 8192;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub vocabulary: usize,
    pub width: usize,
    pub key_heads: usize,
    /// The model's own limit.
    pub context: usize,
    pub prefill_width: usize,
    /// 0 if there are no functions that check guesses.
    #[serde(default)]
    pub verify_width: usize,
    /// Whether the functions are to run in fp32 as they are.
    #[serde(skip)]
    pub is_for_processor: bool,
    /// The number of layers in each stage.
    pub stages: Vec<usize>,
    /// Cache capacities in rows, ascending.
    pub buckets: Vec<usize>,
    /// One for each pair of a head's features. There are none if positions are learned.
    pub rotary_frequencies: Vec<f32>,
    /// For layers with a window, if they have their own.
    #[serde(default)]
    pub local_rotary_frequencies: Vec<f32>,
    pub window: Option<usize>,
    head_width: Option<usize>,
    pub embedding_factor: Option<f32>,
    /// Whether the head gives the logits less their mean, and the mean apart.
    #[serde(default)]
    pub centres_logits: bool,
}

/// Whether a function takes a chunk of the prompt, one token, or one with guesses at the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Prefill,
    Decode,
    Verify,
}

impl Phase {
    fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Verify => "verify",
        }
    }

    pub fn stage_function(self, bucket: usize, stage: usize) -> String {
        format!("{}-{bucket}-stage{stage}", self.name())
    }

    pub fn head_function(self) -> String {
        format!("{}-head", self.name())
    }
}

impl Spec {
    pub fn new(config: &Config) -> Self {
        let attention = 2 * (config.heads + config.key_heads) * config.head_width;
        let layer_bytes = (2 * config.width).saturating_mul(attention + 3 * config.feed_forward_width);
        // A hundredth is left for norms and other small constants.
        let most_layers = (MOST_WEIGHT_BYTES / 100 * 99 / layer_bytes).clamp(1, MOST_LAYERS_PER_PROGRAM);
        let count = config.layers.div_ceil(most_layers);
        let stages = (0..count).map(|stage| (config.layers + stage) / count).collect();

        let largest = config.context.next_multiple_of(if config.context > SEGMENT { SEGMENT } else { 32 });
        let doubling = std::iter::successors(Some(FIRST_BUCKET), |bucket| Some(bucket * 2));
        Self {
            vocabulary: config.vocabulary,
            width: config.width,
            key_heads: config.key_heads,
            context: config.context,
            prefill_width: PREFILL_WIDTH.min(largest),
            verify_width: VERIFY_WIDTH,
            is_for_processor: false,
            stages,
            buckets: doubling.take_while(|&bucket| bucket < largest).chain([largest]).collect(),
            rotary_frequencies: config.rotary_frequencies.clone(),
            local_rotary_frequencies: config.local_rotary_frequencies.clone().unwrap_or_default(),
            window: config.window,
            head_width: Some(config.head_width),
            embedding_factor: Some(config.embedding_factor * config.stream_scale),
            centres_logits: false,
        }
    }

    pub fn for_fp16(config: &Config) -> Self {
        Self { centres_logits: config.family.has_offset_logits, ..Self::new(config) }
    }

    pub fn head_width(&self) -> usize {
        self.head_width.unwrap_or(2 * self.rotary_frequencies.len())
    }

    pub fn tokens(&self, phase: Phase) -> usize {
        match phase {
            Phase::Prefill => self.prefill_width,
            Phase::Decode => 1,
            Phase::Verify => self.verify_width,
        }
    }

    pub fn for_processor(self) -> Self {
        Self { verify_width: PROCESSOR_VERIFY_WIDTH, is_for_processor: true, ..self }
    }

    /// The widths that exist for a bucket. Guesses are not checked over a cache in segments.
    pub fn phases(&self, bucket: usize) -> &'static [Phase] {
        match self.verify_width > 1 && bucket <= SEGMENT {
            true => &[Phase::Prefill, Phase::Decode, Phase::Verify],
            false => &[Phase::Prefill, Phase::Decode],
        }
    }

    /// A stage's keys or values: segments, the key heads of all its layers, rows, features.
    pub fn cache_shape(&self, bucket: usize, stage: usize) -> [usize; 4] {
        let rows = bucket.min(SEGMENT);
        [bucket / rows.max(1), self.stages[stage].saturating_mul(self.key_heads), rows, self.head_width()]
    }
}
