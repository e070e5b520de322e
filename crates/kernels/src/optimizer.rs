//! The host's share of training: gathering gradients, and AdamW. The loops are plain, and are
//! vectorised once for each instruction set.

use std::sync::{Mutex, PoisonError};

use crate::simd::{Lanes, Run, Simd, Vector, with_lanes};
use crate::{Elements, Format, Pool};

/// PyTorch's defaults.
const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;
/// Moments below this become zero: subnormal floats are slow on some processors.
const NEGLIGIBLE: f32 = 1e-36;

/// One update's settings.
#[derive(Clone, Copy, Debug)]
pub struct AdamStep {
    /// Counted from 1.
    pub number: u32,
    pub rate: f32,
    pub weight_decay: f32,
    /// Multiplies the gradient, to clip it.
    pub gradient_factor: f32,
}

/// The pool's instruction set, for work on one thread.
#[derive(Clone, Copy)]
pub struct Vectors(pub(crate) Simd);

impl Pool {
    /// Shares `items` out among the threads.
    pub fn each<T>(&mut self, items: impl Iterator<Item = T> + Send, task: impl Fn(Vectors, T) + Sync) {
        let (threads, vectors) = (self.threads().min(items.size_hint().0.max(1)), Vectors(self.simd));
        let items = Mutex::new(items);
        let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.run(threads, &|_, _| std::iter::from_fn(next).for_each(|item| task(vectors, item)));
    }
}

impl Vectors {
    /// Adds `factor` times the first of `terms` to `sums`, or with `replace` to zeros in their place.
    pub fn add_scaled(self, sums: &mut [f32], terms: Elements<'_>, factor: f32, replace: bool) {
        with_lanes!(self.0, |l| match terms.format {
            Format::F32 => add_scaled(l, sums, (Format::F32, terms.bytes), factor, replace),
            Format::F16 => add_scaled(l, sums, (Format::F16, terms.bytes), factor, replace),
            Format::Bf16 => add_scaled(l, sums, (Format::Bf16, terms.bytes), factor, replace),
        })
    }

    pub fn sum_of_squares(self, values: &[f32]) -> f64 {
        let mut sums = [0.0f64; 16];
        let (whole, rest) = values.as_chunks::<16>();
        with_lanes!(self.0, |_l| for chunk in whole {
            for (sum, &value) in sums.iter_mut().zip(chunk) {
                *sum += f64::from(value) * f64::from(value);
            }
        });
        sums.iter().sum::<f64>() + rest.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
    }

    /// Updates weights and their two moments as PyTorch does.
    pub fn adamw(self, step: AdamStep, [weights, first, second]: [&mut [f32]; 3], gradient: &[f32]) {
        let [first_bias, second_bias] = BETAS.map(|beta| 1.0 - beta.powf(step.number.into()));
        let (size, root) = ((f64::from(step.rate) / first_bias) as f32, second_bias.sqrt().recip() as f32);
        let [first_share, second_share] = BETAS.map(|beta| (1.0 - beta) as f32);
        let (kept, factor) = (1.0 - step.rate * step.weight_decay, step.gradient_factor);
        let len = weights.len();
        let (first, second, gradient) = (&mut first[..len], &mut second[..len], &gradient[..len]);
        with_lanes!(self.0, |_l| for at in 0..len {
            let slope = gradient[at] * factor;
            let mean = first[at] + first_share * (slope - first[at]);
            let square = second[at] + second_share * (slope * slope - second[at]);
            first[at] = if mean.abs() < NEGLIGIBLE { 0.0 } else { mean };
            second[at] = if square < NEGLIGIBLE { 0.0 } else { square };
            weights[at] = weights[at] * kept - size * mean / (square.sqrt() * root + EPSILON);
        })
    }
}

#[inline(always)]
fn add_scaled<L: Lanes>(
    l: L,
    sums: &mut [f32],
    (format, bytes): (Format, &[u8]),
    factor: f32,
    replace: bool,
) {
    let (zero, factor, whole) = (Vector::splat(l, 0.0), Vector::splat(l, factor), sums.len() / L::N * L::N);
    let (terms, (sums, rest)) = (&bytes[..whole * format.size()], sums.split_at_mut(whole));
    for (sums, terms) in sums.chunks_exact_mut(L::N).zip(terms.chunks_exact(L::N * format.size())) {
        (if replace { zero } else { Vector::load(l, sums) } + Vector::widen(l, format, terms) * factor)
            .store(sums);
    }
    if !rest.is_empty() {
        let terms = Run { elements: Elements { format, bytes }.skip(whole), stride: 1, len: rest.len() };
        (if replace { zero } else { Vector::load_some(l, rest) } + terms.load(l, 0, 0.0) * factor)
            .store(rest);
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn scaled_terms_are_added_or_replace_up_to_the_last() {
        let terms: Vec<f32> = (0..40u8).map(f32::from).collect();
        let halves: Vec<f16> = terms.iter().map(|&term| f16::from_f32(term)).collect();
        let halves = Elements { format: Format::F16, bytes: bytemuck::cast_slice(&halves) };
        for vectors in Simd::available().into_iter().map(Vectors) {
            let mut sums = [f32::NAN; 37];
            vectors.add_scaled(&mut sums, terms[..].into(), 0.5, true);
            vectors.add_scaled(&mut sums, halves, 2.0, false);
            assert_eq!(sums, std::array::from_fn(|at| 2.5 * at as f32));
        }
    }
}
