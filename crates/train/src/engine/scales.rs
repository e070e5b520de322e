//! Chooses a program's factors from the sizes that it last reported.

use super::instrument::{Gauges, Site};
use super::power_of_two_within;

/// Times the root of its number of terms, the root mean square at which a sum loses less in the accumulator
/// than in rounding to fp16.
const MEAN_TERM: f32 = 1.0 / 8.0;
/// Gradients that flow on get more: their sizes differ widely from row to row, and their errors add up.
const MEAN_TERM_PASSED_ON: f32 = 1.0 / 2.0;
/// For the norms of scaled sums and operands: half of where fp16 overflows. A norm is steady from step to step, and
/// with less the gradients of tokens with massive activations lose digits.
const LARGEST_NORM: f32 = 32768.0;
/// For the norm of a gradient, with room for the steps of a backward graph that are not measured.
pub const LARGEST_GRADIENT: f32 = 8192.0;
/// A factor and its inverse are normal fp16 numbers.
const LARGEST_FACTOR: f32 = 16384.0;
/// Smaller sums are mostly the accumulator's rounding, and tell only that the true ones are no larger.
const SMALLEST_SEEN: f32 = 1.0 / 4096.0;

/// True norms, whatever the scales were: of each site's operand and sums, then the largest of any gradient.
/// Zero stands for unknown.
#[derive(Clone)]
pub struct Sizes(pub Vec<f32>);

#[derive(Clone)]
pub struct Factors {
    pub seed: f32,
    /// What gradients are multiplied by within the program, and in its outputs.
    pub gradient_scale: f32,
    pub sites: Vec<f32>,
}

/// How a program's seeds arrive.
#[derive(Clone, Copy)]
pub struct Seeds {
    pub scale: f32,
    /// Whether the program may multiply them by a factor of its own.
    pub are_adjustable: bool,
}

fn allowed(factor: f32) -> f32 {
    match factor.is_finite() {
        true => power_of_two_within(factor).clamp(LARGEST_FACTOR.recip(), LARGEST_FACTOR),
        false => 1.0,
    }
}

impl Factors {
    fn scale_at(&self, site: &Site) -> f32 {
        if site.is_gradient { self.gradient_scale } else { 1.0 }
    }

    /// After an overflow, which hides the sizes that would say by how much.
    pub fn lower(&mut self, sites: &[Site], seeds: Seeds) {
        const STEP: f32 = 32.0;
        if seeds.are_adjustable {
            self.seed = allowed(self.seed / STEP);
            self.gradient_scale = seeds.scale * self.seed;
        }
        let unaffected =
            self.sites.iter_mut().zip(sites).filter(|(_, site)| !(site.is_gradient && seeds.are_adjustable));
        unaffected.for_each(|(factor, _)| *factor = allowed(*factor / STEP));
    }

    pub fn are_finer_than(&self, used: &Self, margin: f32, sites: &[Site]) -> bool {
        let totals = |factors: &Self, site: usize| factors.sites[site] * factors.scale_at(&sites[site]);
        self.seed >= margin * margin * used.seed
            || (0..sites.len()).any(|site| totals(self, site) >= margin * totals(used, site))
    }
}

impl Sizes {
    pub fn unknown(sites: &[Site]) -> Self {
        Self(vec![0.0; 2 * sites.len() + 1])
    }

    /// `reported` is the output of a run with `used`.
    pub fn measured(reported: &[f32], used: &Factors, gauges: &Gauges) -> Self {
        let mut gradient = gauges.gradients.iter().map(|&place| reported[place]).fold(0.0, f32::max);
        let mut sizes = Vec::with_capacity(2 * gauges.sites.len() + 1);
        for (site, factor) in gauges.sites.iter().zip(&used.sites) {
            let (operand, sums) =
                (reported[site.operand.0] / used.sites[site.operand.1], reported[site.sums]);
            if site.is_gradient {
                gradient = gradient.max(operand).max(if site.output.is_none() { sums / factor } else { 0.0 });
            }
            let floor = if operand > 0.0 { SMALLEST_SEEN * (site.count as f32).sqrt() } else { 0.0 };
            sizes.extend([operand, sums.max(floor) / factor].map(|size| size / used.scale_at(site)));
        }
        sizes.push(gradient / used.gradient_scale);
        Self(sizes)
    }

    pub fn is_unknown(&self) -> bool {
        self.0.iter().all(|&size| size == 0.0)
    }

    pub fn gradient_peak(&self) -> f32 {
        self.0[self.0.len() - 1]
    }

    pub fn factors(&self, sites: &[Site], seeds: Seeds) -> Factors {
        let fitting = allowed(LARGEST_GRADIENT / (self.gradient_peak() * seeds.scale));
        let seed = if seeds.are_adjustable { fitting } else { 1.0 };
        let mut factors = Factors { seed, gradient_scale: seeds.scale * seed, sites: Vec::new() };
        let factor = |(&[operand, sums], site): (&[f32; 2], &Site)| {
            let term =
                if site.is_gradient && site.output.is_none() { MEAN_TERM_PASSED_ON } else { MEAN_TERM };
            let enough = term * (site.terms as f32 * site.count as f32).sqrt();
            let room = (enough.min(LARGEST_NORM) / sums).min(LARGEST_NORM / operand);
            allowed(room / factors.scale_at(site))
        };
        factors.sites = self.0.as_chunks().0.iter().zip(sites).map(factor).collect();
        factors
    }
}
