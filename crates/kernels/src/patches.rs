//! Sliding windows over an image whose channels are contiguous: convolution and pooling. No matrix of
//! patches is ever built.

use std::ops::Range;

use crate::matmul::{self, Matrix, Product, piece};
use crate::memory::Shared;
use crate::simd::{Lanes, Run, Vector, with_lanes};
use crate::{Arithmetic, Elements, Epilogue, Pool, View};

/// The patch of position `p` is the runs of `run_len` elements at `positions[p] + runs[r]`.
#[derive(Clone, Debug)]
pub struct Patches {
    pub positions: Vec<usize>,
    pub runs: Vec<usize>,
    pub run_len: usize,
}

/// Some of the patches as the rows of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Gather<'a> {
    patches: &'a Patches,
    first: usize,
}

impl<'a> Gather<'a> {
    pub fn skip(self, rows: usize) -> Self {
        Self { first: self.first + rows, ..self }
    }

    #[inline(always)]
    pub fn starts(self) -> &'a [usize] {
        &self.patches.positions[self.first..]
    }

    #[inline(always)]
    pub fn runs(self) -> &'a [usize] {
        &self.patches.runs
    }

    #[inline(always)]
    pub fn run_len(self) -> usize {
        self.patches.run_len
    }

    #[inline(always)]
    pub fn offset(self, row: usize, column: usize) -> usize {
        let Patches { positions, runs, run_len } = self.patches;
        positions[self.first + row] + runs[column / run_len] + column % run_len
    }

    /// Fills `out` from `column` of a row on, with zeros past its end.
    #[inline(always)]
    pub fn copy_to<L: Lanes>(
        self,
        l: L,
        image: Elements<'_>,
        row: usize,
        column: usize,
        mut out: &mut [f32],
    ) {
        let Patches { positions, runs, run_len } = self.patches;
        let mut within = column % run_len;
        for run in &runs[column / run_len..] {
            let (elements, len) =
                (image.skip(positions[self.first + row] + run + within), out.len().min(run_len - within));
            let (now, later) = out.split_at_mut(len);
            match now.len().is_multiple_of(L::N) {
                true => Run { elements, stride: 1, len }.copy_to(l, 0, now),
                false => bytemuck::cast_slice_mut(now).copy_from_slice(&elements.bytes[..4 * len]),
            }
            if later.is_empty() {
                return;
            }
            (out, within) = (later, 0);
        }
        out.fill(0.0);
    }
}

/// Multiplies each patch of an fp32 image by `filters`, which has a column for each. Filters with a third
/// axis are in strips: `[strips, rows, Pool::strip_width]`, dense and in fp32.
pub fn convolve(
    pool: &mut Pool,
    arithmetic: Arithmetic,
    (image, patches): (&[f32], &Patches),
    filters: View<'_>,
    epilogue: Epilogue<'_>,
    out: &mut [f32],
) {
    let (first, in_strips) = (Matrix::of(filters, 0), filters.layout.shape.len() == 3);
    let (rows, columns) = (patches.positions.len(), first.rows);
    assert!(
        columns == patches.runs.len() * patches.run_len
            && (!in_strips || first.columns == pool.strip_width())
    );
    let left = Matrix { elements: image.into(), rows, columns, row_stride: 0, column_stride: 0 };
    let right = Matrix { columns: filters.layout.count() / columns, ..first };
    let gather = Some(Gather { patches, first: 0 });
    matmul::divide(
        pool,
        1,
        &|_| Product { gather, in_strips, epilogue, ..Product::new(arithmetic, left, right) },
        out,
    );
}

/// How the runs of a patch are combined, channel by channel.
#[derive(Clone, Copy)]
pub enum Fold<'a> {
    Max,
    Sum,
    /// A sum with a weight for each run and channel: a depthwise convolution.
    Weighted(&'a [f32]),
}

/// Gives a run's length of channels for each position, in fp32.
pub fn fold_patches(pool: &mut Pool, fold: Fold<'_>, (image, patches): (&[f32], &Patches), out: &mut [f32]) {
    let (channels, count) = (patches.run_len, patches.positions.len());
    assert_eq!(out.len(), count * channels);
    let (share, simd, out) = (count.div_ceil(pool.threads()), pool.simd, Shared::new(out));
    pool.run(count.div_ceil(share), &|task, _| {
        with_lanes!(simd, |l| for position in piece(task, share, count) {
            // SAFETY: each task has its own positions.
            let out = unsafe { out.part(position * channels, channels) };
            let (patch, wide) = (&image[patches.positions[position]..], 4 * l.count());
            let whole = channels / wide * wide;
            for start in (0..whole).step_by(wide) {
                fold.channels::<_, 4>(l, (patch, patches), start..start + wide, out);
            }
            for start in (whole..channels).step_by(l.count()) {
                fold.channels::<_, 1>(l, (patch, patches), start..channels.min(start + l.count()), out);
            }
        })
    });
}

impl Fold<'_> {
    /// Folds some channels of the patch that starts `image`. Several vectors do not wait for each other.
    #[inline(always)]
    fn channels<L: Lanes, const VECTORS: usize>(
        self,
        l: L,
        (image, patches): (&[f32], &Patches),
        channels: Range<usize>,
        out: &mut [f32],
    ) {
        let empty = if matches!(self, Self::Max) { f32::NEG_INFINITY } else { 0.0 };
        let mut totals = [Vector::splat(l, empty); VECTORS];
        for (tap, &run) in patches.runs.iter().enumerate() {
            let xs = &image[run..][channels.clone()];
            let weights = match self {
                Self::Weighted(weights) => &weights[tap * patches.run_len..][channels.clone()],
                _ => xs,
            };
            for (index, total) in totals.iter_mut().enumerate() {
                let x = Vector::load_some(l, &xs[index * L::N..]);
                *total = match self {
                    Self::Max => total.max_or_nan(x),
                    Self::Sum => *total + x,
                    Self::Weighted(_) => total.add_product(x, Vector::load_some(l, &weights[index * L::N..])),
                };
            }
        }
        for (index, total) in totals.into_iter().enumerate() {
            total.store(&mut out[channels.clone()][index * L::N..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, halves, pools};

    #[test]
    fn every_channel_is_folded_whatever_their_number() {
        let mut random = fastrand::Rng::with_seed(8);
        for channels in [3, 32, 83] {
            let (image, weights) =
                (halves(&mut random, 6 * channels, 0, 2), halves(&mut random, 3 * channels, 0, 2));
            let pixels = |places: [usize; 3]| places.map(|place| place * channels).to_vec();
            let patches =
                Patches { positions: pixels([0, 1, 2]), runs: pixels([0, 1, 3]), run_len: channels };
            for fold in [Fold::Max, Fold::Sum, Fold::Weighted(&weights)] {
                let expected = |at: usize| {
                    let taps = patches.runs.iter().map(|run| f64::from(image[at + run]));
                    let factors = weights[at % channels..].iter().step_by(channels);
                    match fold {
                        Fold::Max => taps.fold(f64::MIN, f64::max),
                        Fold::Sum => taps.sum(),
                        Fold::Weighted(_) => taps.zip(factors).map(|(x, &w)| x * f64::from(w)).sum(),
                    }
                };
                for pool in &mut pools() {
                    let mut out = vec![f32::NAN; 3 * channels];
                    fold_patches(pool, fold, (&image, &patches), &mut out);
                    assert_close(&out, (0..out.len()).map(expected), 1e-6);
                }
            }
        }
    }
}
