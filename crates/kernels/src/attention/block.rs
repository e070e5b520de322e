//! Attention for one block of queries.

use std::ops::Range;

use super::{BLOCK_QUERIES, Visible};
use crate::Arithmetic;
use crate::matmul::{Matrix, Product};
use crate::memory::Block;
use crate::pool::Scratch;
use crate::rows::relative_weight;
use crate::simd::{Lanes, MOST_LANES, Run, Simd, Vector, with_lanes};

/// For each query, its highest score, and the total of its keys' weights relative to that.
pub struct Totals {
    pub tops: [f32; BLOCK_QUERIES],
    pub sums: [f32; BLOCK_QUERIES],
}

pub struct Queries<'a> {
    pub matrix: Matrix<'a>,
    pub scale: f32,
    /// Whether they are one of several texts in a sequence.
    pub are_packed: bool,
}

/// Each part's scores are padded to whole tiles, which are quickest to write and to read.
pub fn padded(len: usize) -> usize {
    len.next_multiple_of(2 * MOST_LANES)
}

/// Each part with its columns among the scores.
fn placed<'p, 'a>(parts: &'p [Visible<'a>]) -> impl Iterator<Item = (&'p Visible<'a>, Range<usize>)> {
    parts.iter().scan(0, |start, part| {
        let first = std::mem::replace(start, *start + padded(part.keys.rows));
        Some((part, first..first + part.keys.rows))
    })
}

impl Queries<'_> {
    /// Fills `out` with the weighted means of the values. There is a part, and none is empty.
    pub fn attend(
        &self,
        simd: Simd,
        scratch: &mut Scratch,
        parts: &[Visible<'_>],
        out: &mut Block<'_>,
    ) -> Totals {
        let (rows, width) = (self.matrix.rows, parts.iter().map(|part| padded(part.keys.rows)).sum());
        let scores = scratch.values.first(rows * width);
        // A product of few rows adds in another order, and padding changes a packed text's rows.
        let product = |left, right, accumulate| {
            let product = Product::new(Arithmetic::Float, left, right);
            Product { accumulate, has_few_rows: product.has_few_rows && !self.are_packed, ..product }
        };
        for (part, columns) in placed(parts) {
            let mut scores = Block::of(scores, width, columns.start..padded(columns.end));
            product(self.matrix, part.keys.transposed(), false).compute(
                simd,
                &mut scratch.packing,
                &mut scores,
            );
        }
        let totals = with_lanes!(simd, |l| self.weigh(l, parts, scores, width));
        let weights = Matrix::dense(scores, rows, width);
        for (index, (part, columns)) in placed(parts).enumerate() {
            product(weights.with_columns(columns), part.values, index > 0).compute(
                simd,
                &mut scratch.packing,
                out,
            );
        }
        with_lanes!(simd, |l| for (row, sum) in totals.sums[..rows].iter().enumerate() {
            for lanes in out.row(row).chunks_mut(l.count()) {
                (Vector::load_some(l, lanes) * Vector::splat(l, sum.recip())).store(lanes);
            }
        });
        totals
    }

    /// Turns scores into weights. Rows go a vector's worth at a time, so that one transpose folds them all.
    #[inline(always)]
    fn weigh<L: Lanes>(&self, l: L, parts: &[Visible<'_>], scores: &mut [f32], width: usize) -> Totals {
        let mut totals = Totals { tops: [0.0; BLOCK_QUERIES], sums: [0.0; BLOCK_QUERIES] };
        let zero = Vector::splat(l, 0.0);
        for (first, rows) in (0..).step_by(L::N).zip(scores.chunks_mut(L::N * width)) {
            let (mut tops, mut sums) = ([zero.all(f32::NEG_INFINITY).1; MOST_LANES], [zero.1; MOST_LANES]);
            for (part, columns) in placed(parts) {
                for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                    let (mask, top) = (part.mask.row(first + index), Vector(l, tops[index]));
                    tops[index] = scale_and_mask(&mut row[columns.start..], self.scale, mask, top).1;
                }
            }
            l.transpose(&mut tops);
            let mut top = Vector(l, tops[0]);
            for &lanes in &tops[1..L::N] {
                top = top.max(Vector(l, lanes));
            }
            top.store(&mut totals.tops[first..]);
            for (_, columns) in placed(parts) {
                for (index, row) in rows.chunks_exact_mut(width).enumerate() {
                    let (top, mut sum) = (totals.tops[first + index], Vector(l, sums[index]));
                    let row = &mut row[columns.start..columns.end.next_multiple_of(L::N)];
                    if top == f32::NEG_INFINITY {
                        // A query that sees no key gives equal shares to all, and none to the padding.
                        row[..columns.len()]
                            .iter_mut()
                            .filter(|score| **score == top)
                            .for_each(|score| *score = 0.0);
                    }
                    let top = zero.all(if top == f32::NEG_INFINITY { 0.0 } else { top });
                    for lanes in row.chunks_exact_mut(L::N) {
                        let weight = relative_weight(Vector::load(l, lanes), top);
                        weight.store(lanes);
                        sum = sum + weight;
                    }
                    sums[index] = sum.1;
                }
            }
            l.transpose(&mut sums);
            let mut sum = zero;
            for &lanes in &sums[..L::N] {
                sum = sum + Vector(l, lanes);
            }
            sum.store(&mut totals.sums[first..]);
        }
        totals
    }
}

/// Gives the highest of the scores and `top`, lane by lane. Scores past the end of the mask become -inf.
#[inline(always)]
fn scale_and_mask<L: Lanes>(scores: &mut [f32], scale: f32, mask: Run<'_>, mut top: Vector<L>) -> Vector<L> {
    let (l, hidden) = (top.0, top.all(f32::NEG_INFINITY));
    for (index, lanes) in scores[..mask.len.next_multiple_of(L::N)].chunks_exact_mut(L::N).enumerate() {
        let added = mask.load(l, index * L::N, f32::NEG_INFINITY);
        let score =
            added.equals(hidden).select(hidden, added.add_product(Vector::load(l, lanes), top.all(scale)));
        score.store(lanes);
        top = top.max(score);
    }
    top
}
