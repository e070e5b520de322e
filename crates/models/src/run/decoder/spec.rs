//! What the host needs to drive a decoder's programs.

use anekit_base::Result;
use anekit_compiler::{MOST_LAYERS_PER_PROGRAM, MOST_WEIGHT_BYTES};
use serde::{Deserialize, Serialize};

use super::adapter::AdapterSpec;
use super::source::SourceSpec;
use crate::config::{DecoderConfig, not_implemented};
use crate::nn::{Positions, Sizes, Table};
use crate::stored::{Pass, Work};
use crate::tasks::Aim;

const PREFILL_WIDTH: usize = 128;
/// The simulator spends longer on a pass before its first row, so it takes fewer and wider ones.
const PROCESSOR_TAIL_WIDTH: usize = 24;
const SIMULATOR_TAIL_WIDTH: usize = 48;
/// A token and its guesses. The chip has been measured with five; the processor streams weights once for four.
const VERIFY_WIDTH: usize = 5;
const PROCESSOR_VERIFY_WIDTH: usize = 4;
const FIRST_BUCKET: usize = 512;
/// Cached rows per segment: with a chunk's new rows, still within every chip's longest axis.
const SEGMENT: usize = 8192;
/// Of keys and values in 16 bits, for all sequences of a batch. Longer ones take turns.
const MOST_BATCH_BYTES: usize = 1 << 30;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub vocabulary: usize,
    pub width: usize,
    pub key_heads: usize,
    /// The model's own limit.
    pub context: usize,
    pub prefill_width: usize,
    /// 0 if there are no functions that check guesses.
    pub verify_width: usize,
    /// 0 if there are no functions for [`Phase::Tail`].
    #[serde(default)]
    pub tail_width: usize,
    /// How many sequences a batch holds; below 2 there are no functions for that.
    #[serde(default)]
    pub batch_width: usize,
    /// If the stages take a LoRA adapter as an input.
    #[serde(default)]
    pub adapter: Option<AdapterSpec>,
    /// Whether the functions are to run in fp32 as they are.
    #[serde(skip)]
    pub is_for_processor: bool,
    /// The number of layers in each stage.
    pub stages: Vec<usize>,
    /// Cache capacities in rows, ascending.
    pub buckets: Vec<usize>,
    pub head_width: usize,
    pub tables: Vec<Table>,
    pub positions: Positions,
    pub source: Option<SourceSpec>,
    /// Whether the head gives the logits less their mean, and the mean apart.
    pub centres_logits: bool,
    /// The host turns each logit `x` into `cap * tanh(x / cap)`.
    #[serde(default)]
    pub logit_cap: Option<f32>,
}

/// Whether a function takes a chunk of the prompt, one token, one with guesses at the next, or one of each of several sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Prefill,
    Decode,
    Verify,
    Batch,
    /// A narrow chunk, for the end of a prompt on the processor or the simulator, where padding costs time.
    Tail,
}

impl Phase {
    fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Verify => "verify",
            Self::Batch => "batch",
            Self::Tail => "tail",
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
    pub fn new(config: &DecoderConfig, Aim { is_for_chip, is_quantized, extras }: Aim) -> Result<Self> {
        let (stack, Sizes { layers, width, feed_forward_width, heads, key_heads, head_width }) =
            (&config.stack, config.stack.sizes);
        let attention =
            2 * (heads + key_heads + if config.source.is_some() { heads } else { 0 }) * head_width;
        let layer_bytes = (2 * width).saturating_mul(attention + 3 * feed_forward_width);
        // A hundredth is left for norms and other small constants.
        let most_layers = (MOST_WEIGHT_BYTES / 100 * 99 / layer_bytes).clamp(1, MOST_LAYERS_PER_PROGRAM);
        let count = layers.div_ceil(most_layers);
        let largest = stack.context.next_multiple_of(if stack.context > SEGMENT { SEGMENT } else { 32 });
        let mut buckets = doubling(FIRST_BUCKET, largest);
        // A bucket has one set of rotary frequencies.
        buckets.extend(stack.positions.long_rotary.as_ref().map(|(most, _)| *most));
        buckets.sort();
        buckets.dedup();
        if let Some(odd) = buckets.iter().find(|&&bucket| bucket > SEGMENT && !bucket.is_multiple_of(SEGMENT))
        {
            return Err(not_implemented(&format!("an original_max_position_embeddings of {odd}")));
        }
        let takes_extras = config.source.is_none();
        Ok(Self {
            batch_width: if takes_extras { extras.parallel } else { 0 },
            adapter: (takes_extras && extras.adapter_rank > 0)
                .then(|| AdapterSpec::new(stack, extras.adapter_rank))
                .transpose()?,
            vocabulary: stack.vocabulary(),
            width,
            key_heads,
            context: stack.context,
            prefill_width: PREFILL_WIDTH.min(largest),
            verify_width: match is_for_chip {
                // The prompt, from which guesses would come, is not in the sequence.
                _ if config.source.is_some() => 0,
                true => VERIFY_WIDTH,
                false => PROCESSOR_VERIFY_WIDTH,
            },
            tail_width: match is_for_chip {
                _ if config.source.is_some() && is_for_chip => 0,
                true => SIMULATOR_TAIL_WIDTH,
                false => PROCESSOR_TAIL_WIDTH,
            },
            is_for_processor: !is_for_chip,
            stages: (0..count).map(|stage| (layers + stage) / count).collect(),
            buckets,
            logit_cap: config.logit_cap,
            head_width,
            tables: stack.tables.clone(),
            positions: stack.positions.clone(),
            source: config.source.as_ref().map(|(stack, start)| SourceSpec::new(stack, *start, config.mels)),
            // One set of compressed weights serves all devices.
            centres_logits: config.has_offset_logits && (is_for_chip || is_quantized),
        })
    }

    pub fn passes(&self) -> Vec<Pass> {
        let pass = |bucket: usize, phase: Phase, work| {
            let stages = (0..self.stages.len()).map(|stage| phase.stage_function(bucket, stage));
            Pass {
                work,
                size: bucket.min(self.context),
                functions: stages.chain([phase.head_function()]).collect(),
            }
        };
        let own = self.buckets.iter().flat_map(|&bucket| {
            [
                pass(bucket, Phase::Decode, Work::Decode),
                pass(bucket, Phase::Prefill, Work::Prefill(self.prefill_width)),
            ]
        });
        own.chain(self.source.iter().flat_map(SourceSpec::passes)).collect()
    }

    pub fn mels(&self) -> Option<usize> {
        self.source.as_ref()?.mels
    }

    pub fn tokens(&self, phase: Phase) -> usize {
        match phase {
            Phase::Prefill => self.prefill_width,
            Phase::Decode => 1,
            Phase::Verify => self.verify_width,
            Phase::Batch => self.batch_width,
            Phase::Tail => self.tail_width,
        }
    }

    /// The sequences in a pass, and the tokens of each.
    pub fn layout(&self, phase: Phase) -> [usize; 2] {
        if phase == Phase::Batch { [self.batch_width, 1] } else { [1, self.tokens(phase)] }
    }

    /// The keys and values of one sequence.
    pub fn cache_elements(&self, bucket: usize) -> usize {
        [2 * bucket, self.stages.iter().sum(), self.key_heads, self.head_width]
            .into_iter()
            .fold(1, usize::saturating_mul)
    }

    /// Whether a bucket has functions for a phase. Guesses and batches need a cache that is not in segments.
    pub fn has(&self, phase: Phase, bucket: usize) -> bool {
        let fits = || self.cache_elements(bucket).saturating_mul(self.batch_width) <= MOST_BATCH_BYTES / 2;
        match phase {
            Phase::Prefill | Phase::Decode => true,
            Phase::Tail => {
                (1..self.prefill_width).contains(&self.tail_width)
                    && (self.is_for_processor || bucket == self.buckets[0])
            }
            Phase::Verify => self.verify_width > 1 && bucket <= SEGMENT,
            Phase::Batch => self.batch_width > 1 && bucket <= SEGMENT && fits(),
        }
    }

    pub fn phases(&self, bucket: usize) -> impl Iterator<Item = Phase> {
        [Phase::Prefill, Phase::Decode, Phase::Verify, Phase::Batch, Phase::Tail]
            .into_iter()
            .filter(move |&phase| self.has(phase, bucket))
    }

    /// For each stage, the names and the shape of its keys and values for cross-attention. Empty without an encoder.
    pub fn source_ports(&self, bucket: usize) -> Vec<([String; 2], [usize; 4])> {
        let ports = |rows: usize| {
            let shapes = self
                .stages
                .iter()
                .map(|layers| [1, layers.saturating_mul(self.key_heads), rows, self.head_width]);
            (0..).map(super::port::source).zip(shapes).collect()
        };
        self.source.as_ref().map(|source| ports(source.rows(self, bucket))).unwrap_or_default()
    }

    /// A stage's keys or values: segments or sequences, the key heads of all its layers, rows, features.
    pub fn cache_shape(&self, phase: Phase, bucket: usize, stage: usize) -> [usize; 4] {
        let rows = bucket.min(SEGMENT);
        [
            bucket / rows.max(1) * self.layout(phase)[0],
            self.stages[stage].saturating_mul(self.key_heads),
            rows,
            self.head_width,
        ]
    }
}

pub fn doubling(first: usize, last: usize) -> Vec<usize> {
    std::iter::successors(Some(first), |size| Some(size * 2))
        .take_while(|&size| size < last)
        .chain([last])
        .collect()
}
