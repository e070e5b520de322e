//! Gives the matrices that cost the most accuracy more bits: int8 for int4, and no compression for int8.

use anekit_base::{Event, Result};
use anekit_compiler::Module;
use anekit_ir::Codec;
use anekit_runtime::Quantization;
use anekit_runtime::tolerance::AIM;

use super::allotting::MOST_TRIALS;
use super::matrices::{self, Compressed, Matrix};
use super::{Quantizer, to_int8};
use crate::verify::is_numerical;

/// The share of an allowed error that is the weights'. The rest is left for fp16.
const SHARE: f64 = 0.75;
/// Four bits seldom reach the aim. Whoever asks for them wants a small model, so after this share of the
/// weights has been spared, the tolerance is aim enough.
const MOST_SPARED_OF_INT4: f64 = 0.25;

pub struct Weights {
    matrices: Vec<Matrix>,
    compressed: Vec<Option<Compressed>>,
    pub spared: Vec<String>,
    /// In fp32, on the samples.
    pub error: Option<f64>,
}

impl Weights {
    pub fn applied_to(&self, module: &Module) -> Result<Module> {
        matrices::replace(module, &self.matrices, &self.compressed)
    }

    fn spare(&mut self, index: usize) {
        let has_table = self.compressed[index]
            .as_ref()
            .is_some_and(|own| matches!(own.codes.codec(), Some(Codec::Table(_))));
        self.compressed[index] = has_table.then(|| to_int8(&self.matrices[index])).flatten();
        if !self.spared.contains(&self.matrices[index].layer) {
            self.spared.push(self.matrices[index].layer.clone());
        }
    }
}

impl Quantizer<'_> {
    /// `error_of` says how far a module's results are from the original's. Without it nothing is spared.
    pub fn sparing(&self, error_of: Option<&impl Fn(&Module) -> Result<f64>>) -> Result<Weights> {
        let matrices = matrices::find(self.module);
        let mut weights =
            Weights { compressed: self.compress(&matrices)?, matrices, spared: Vec::new(), error: None };
        self.tell_if_none(&weights.compressed);
        let Some(error_of) = error_of else { return Ok(weights) };
        let measure = |matrices: &[Matrix], compressed: &[Option<Compressed>]| {
            error_of(&matrices::replace(self.module, matrices, compressed)?)
                .or_else(|error| if is_numerical(&error) { Ok(f64::INFINITY) } else { Err(error) })
        };
        let all: Vec<usize> = (0..weights.matrices.len()).collect();
        let groups: Vec<&[usize]> = all.chunks(all.len().div_ceil(MOST_TRIALS).max(1)).collect();
        let count =
            |group: &[usize]| group.iter().map(|&index| weights.matrices[index].count() as f64).sum::<f64>();
        let (counts, mut room): (Vec<f64>, _) =
            (groups.iter().map(|group| count(group)).collect(), count(&all) * MOST_SPARED_OF_INT4);
        // What each group costs alone, as it is compressed now.
        let mut costs: Vec<Option<f64>> = vec![None; groups.len()];
        loop {
            let error = *weights.error.insert(measure(&weights.matrices, &weights.compressed)?);
            if error <= SHARE * AIM {
                return Ok(weights);
            }
            self.settings
                .reporter
                .send(Event::Working("finding the layers that are sensitive to quantizing"));
            let is_left = |at: &usize| groups[*at].iter().any(|&index| weights.compressed[index].is_some());
            let mut left: Vec<usize> = (0..groups.len()).filter(is_left).collect();
            for &at in &left {
                let alone =
                    |index: usize| weights.compressed[index].clone().filter(|_| groups[at].contains(&index));
                if costs[at].is_none() {
                    costs[at] = Some(measure(
                        &weights.matrices,
                        &all.iter().copied().map(alone).collect::<Vec<_>>(),
                    )?);
                }
            }
            if self.form == Quantization::Int4 && error <= SHARE * self.settings.tolerance().max(AIM) {
                left.retain(|&at| counts[at] <= room);
            }
            // Errors add up in squares, and bytes as they are.
            let worth = |at: &usize| costs[*at].unwrap_or(0.0).powi(2) / counts[*at];
            let Some(at) = left.into_iter().max_by(|a, b| worth(a).total_cmp(&worth(b))) else {
                return Ok(weights);
            };
            groups[at].iter().for_each(|&index| weights.spare(index));
            (costs[at], room) = (None, room - counts[at]);
        }
    }
}
