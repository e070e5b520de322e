//! Masks the scores of the attention op, and says what to watch of them.
//!
//! Adding -30000 hides a key only while the scores are small. Lowering the hidden ones always does, but
//! takes one more pass over them. So small scores get the sum alone, and overflow if they turn out large.

use std::collections::HashSet;

use anekit_base::Result;
use anekit_ir::{Builder, Value};

use super::masks::Masks;
use super::watch::peak;
use crate::scaling::FP16_MAX;

const MARGIN: f32 = 8.0;
/// Up to here a sum hides a key, even beside keys with a bias of -13000.
pub const PLAIN_SCORES: f32 = FP16_MAX / MARGIN;

/// The masks of a graph's attention ops.
#[derive(Default)]
pub struct MaskedScores {
    masks: Masks,
    watched_masks: HashSet<Value>,
}

/// One attention op.
pub struct Layer<'a> {
    pub label: &'a str,
    /// Whether its scores may pass [`PLAIN_SCORES`].
    pub has_large_scores: bool,
    pub watched: &'a mut Vec<Value>,
}

impl MaskedScores {
    pub fn masked(
        &mut self,
        b: &mut Builder,
        layer: &mut Layer<'_>,
        scores: Value,
        mask: Option<Value>,
    ) -> Result<Value> {
        let Some(mask) = mask else {
            layer.watched.push(scores);
            return Ok(scores);
        };
        let mask = self.masks.finite(b, mask)?;
        if layer.has_large_scores || b.constant(mask).is_some() {
            let sum = Masks::add(b, scores, mask)?;
            layer.watched.push(sum);
            return self.masks.hide(b, sum, mask);
        }
        // The sum cannot tell a large hidden score from a small one that is kept, so its terms are watched.
        // An overflow's message gives these labels.
        let (top, margin) = (peak(b, scores)?, b.scalar_like(scores, MARGIN.into()));
        layer.watched.push(b.label(format!("{}_scores_times_{MARGIN}", layer.label)).mul(top, margin)?);
        if self.watched_masks.insert(mask) {
            b.label(format!("{}_mask_plus_scores", layer.label));
            let (top, most) = (peak(b, mask)?, b.scalar_like(mask, PLAIN_SCORES.into()));
            layer.watched.push(b.add(top, most)?);
        }
        b.label(layer.label).add(scores, mask)
    }
}
