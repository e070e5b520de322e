//! What the host needs to drive an encoder's programs. It is the `encoder` section of `plan.json`.

use std::collections::BTreeMap;

use anekit_base::{Error, Result};
use anekit_runtime::folder::CompiledFolder;
use serde::{Deserialize, Serialize};

use super::config::{Config, Family};
use super::kind::ModelKind;
use super::packing;
use super::pooling::Pooling;

pub const HEAD_FUNCTION: &str = "head";
/// Texts that the head takes at once.
pub const HEAD_ROWS: usize = 32;

pub fn layers_function(bucket: usize) -> String {
    format!("layers-{bucket}")
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub family: Family,
    pub is_reranker: bool,
    pub width: usize,
    /// The rows of the tables of words, positions and token types.
    pub table_rows: [usize; 3],
    pub padding_id: Option<usize>,
    /// The size of the layers' weights in fp16, of which each loaded program holds a copy on the chip.
    pub weight_bytes: usize,
    pub lower_cases: bool,
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    pub max_tokens: usize,
    /// The lengths of row for which there are programs, ascending.
    pub buckets: Vec<usize>,
    /// The modes' results are joined.
    pub pooling: Vec<Pooling>,
    pub pools_prompt: bool,
    /// The width of the head's result, if there is a head.
    pub head_width: Option<usize>,
    pub normalizes: bool,
    /// How much of the result is kept.
    pub dim: usize,
}

impl Spec {
    /// That of a plain checkpoint, still without its limit.
    pub fn new(config: &Config) -> Self {
        let layer_bytes = 4 * config.width * (2 * config.width + config.feed_forward_width);
        Self {
            family: config.family,
            is_reranker: false,
            width: config.width,
            table_rows: [config.vocabulary, config.positions, config.token_types],
            padding_id: config.padding_id,
            weight_bytes: layer_bytes.saturating_mul(config.layers),
            lower_cases: false,
            prompts: BTreeMap::new(),
            default_prompt: None,
            max_tokens: 0,
            buckets: Vec::new(),
            pooling: vec![Pooling::Mean],
            pools_prompt: true,
            head_width: None,
            normalizes: false,
            dim: config.width,
        }
    }

    pub fn of(compiled: &CompiledFolder) -> Result<Self> {
        let place = compiled.path.display();
        let section = match (&compiled.plan.encoder, &compiled.plan.decoder) {
            (Some(section), _) => section,
            (None, Some(_)) => return Err(ModelKind::Decoder.misused(place)),
            (None, None) => {
                return Err(Error::invalid(format!("{place} is not a text model"), "use `anekit run`"));
            }
        };
        let damaged = |why: &str| {
            Error::invalid(format!("the plan in {place} is malformed: {why}"), "compile the model again")
        };
        let spec = Self::deserialize(section).map_err(|error| damaged(&error.to_string()))?;
        let is_consistent = spec.buckets.is_sorted()
            && spec.buckets.first() > Some(&0)
            && spec.buckets.last() >= Some(&spec.max_tokens)
            && spec.pooled_width() > 0
            && (1..=spec.head_width.unwrap_or(spec.pooled_width())).contains(&spec.dim);
        if is_consistent { Ok(spec) } else { Err(damaged("its sizes do not fit together")) }
    }

    pub fn limit_to(&mut self, max_tokens: usize) {
        (self.max_tokens, self.buckets) = (max_tokens, packing::buckets(max_tokens));
    }

    pub fn pooled_width(&self) -> usize {
        self.width.saturating_mul(self.pooling.len())
    }

    /// The text of the prompt with this name, or else of the default prompt.
    pub fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Some(name) = name.or(self.default_prompt.as_deref()) else { return Ok("") };
        self.prompts.get(name).map(String::as_str).ok_or_else(|| {
            let names: Vec<&str> = self.prompts.keys().map(String::as_str).collect();
            let remedy = match names.is_empty() {
                true => "it has none; write any prefix that it needs into the texts".into(),
                false => format!("use one of: {}", names.join(", ")),
            };
            Error::invalid(format!("the model has no prompt named {name:?}"), remedy)
        })
    }
}
