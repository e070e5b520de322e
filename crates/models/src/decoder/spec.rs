//! A decoder's sizes. They are the `decoder` section of `plan.json`.

use anekit_compiler::{MOST_LAYERS_PER_PROGRAM, MOST_WEIGHT_BYTES};
use serde::{Deserialize, Serialize};

use crate::config::Config;

const PREFILL_WIDTH: usize = 128;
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
    /// The number of layers in each stage.
    pub stages: Vec<usize>,
    /// Cache capacities in rows, ascending.
    pub buckets: Vec<usize>,
    /// One for each pair of a head's features.
    pub rotary_frequencies: Vec<f32>,
}

/// Whether a function takes a chunk of the prompt or one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Prefill,
    Decode,
}

impl Phase {
    pub const BOTH: [Self; 2] = [Self::Prefill, Self::Decode];

    fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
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
            stages,
            buckets: doubling.take_while(|&bucket| bucket < largest).chain([largest]).collect(),
            rotary_frequencies: config.rotary_frequencies.clone(),
        }
    }

    pub fn head_width(&self) -> usize {
        2 * self.rotary_frequencies.len()
    }

    pub fn tokens(&self, phase: Phase) -> usize {
        if phase == Phase::Prefill { self.prefill_width } else { 1 }
    }

    /// A stage's keys or values: segments, the key heads of all its layers, rows, features.
    pub fn cache_shape(&self, bucket: usize, stage: usize) -> [usize; 4] {
        let rows = bucket.min(SEGMENT);
        [bucket / rows.max(1), self.stages[stage].saturating_mul(self.key_heads), rows, self.head_width()]
    }
}
