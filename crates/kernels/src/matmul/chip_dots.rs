//! Products with a few rows in the chip's arithmetic. Each place in a chunk has a sum of its own, in the
//! fast form. Dropping products and proving that form are done on the weights while they are still fp16.

use super::Product;
use super::columns::{CHUNK, Column, Turns, VECTORS};
use super::packing::{DEPTH, Packing};
use crate::mac::{self, FAST_BOUND};
use crate::memory::Block;
use crate::simd::{Halves, Ints, Lanes, MOST_LANES, Vector};

/// The most that a column's magnitudes add up to in the fast form.
const FAST_COLUMN: f32 = FAST_BOUND * CHUNK as f32;

/// An fp16 magnitude for each place in a chunk.
type Magnitudes = [u8; 2 * CHUNK];

/// A packed row of the left matrix.
#[derive(Clone, Copy)]
struct Row<'a> {
    values: &'a [[f32; CHUNK]],
    /// Products with weights up to these are dropped.
    floors: &'a [Magnitudes],
    /// Weights up to these keep a place's sum within the fast form.
    limits: &'a Magnitudes,
}

/// The left matrix has been packed row by row.
#[inline(always)]
pub fn multiply<L: Lanes, const BYTES: usize, C: Column<BYTES>>(
    l: L,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
    turns: Turns,
    column: impl Fn(usize) -> C,
) {
    let (rows, chunks) = (product.left.rows, product.right.rows.next_multiple_of(DEPTH) / CHUNK);
    let (values, own) = (packing.left.values.as_chunks().0, |row: usize| row * chunks..(row + 1) * chunks);
    let room = bytemuck::cast_slice_mut(packing.bounds.first(rows * (1 + chunks) * CHUNK / 2));
    let (limits, floors) = room.as_chunks_mut().0.split_at_mut(rows);
    let outs = floors.as_flattened_mut().chunks_exact_mut(Halves::<L>::BYTES);
    for (thresholds, out) in packing.left.thresholds.chunks_exact(2 * L::N).zip(outs) {
        mac::floors(l, thresholds).store(out);
    }
    for (row, limits) in limits.iter_mut().enumerate() {
        set_limits(l, &values[own(row)], limits);
    }

    let (mut sums, mut bounds) = ([Vector::splat(l, 0.0).1; MOST_LANES], [0.0; MOST_LANES]);
    // Columns are much alike, so after one that is far too large the fast form is not tried.
    let (mut last_bound, first_bound) = (0.0, product.first_bound());
    for first in (0..product.right.columns).step_by(L::N) {
        let count = L::N.min(product.right.columns - first);
        let first_steps = product.first_steps(l, (first..first + count).map(|turn| turns.column::<L>(turn)));
        for (row, limits) in limits.iter().enumerate() {
            let (x, mut is_large) = (
                Row { values: &values[own(row)], floors: &floors[own(row)], limits },
                first_bound > FAST_COLUMN,
            );
            for index in 0..count {
                let column = column(turns.column::<L>(first + index));
                let fast = if last_bound <= FAST_COLUMN { x.fast_steps(l, column) } else { None };
                let steps;
                (steps, last_bound) = match fast {
                    Some(steps) => (steps, FAST_COLUMN),
                    None => x.wide_steps(l, column),
                };
                (sums[index], bounds[index]) = (steps.as_floats().1, last_bound + first_bound);
                is_large |= fast.is_none();
            }
            let (mut turned, mut total) = (sums, first_steps);
            l.transpose(&mut turned);
            for &lanes in &turned[..L::N] {
                total = total + Vector(l, lanes).bits();
            }
            let out = out.row(row);
            turns.store(mac::finish(total), [first, count], out);
            for (index, &bound) in bounds.iter().enumerate().take(if is_large { count } else { 0 }) {
                let column = turns.column::<L>(first + index);
                if mac::may_have_overflowed(bound, out[column]) {
                    out[column] = product.by_definition(row, column);
                }
            }
        }
    }
}

#[inline(always)]
fn set_limits<L: Lanes>(l: L, values: &[[f32; CHUNK]], limits: &mut Magnitudes) {
    for (pair, out) in limits.chunks_exact_mut(Halves::<L>::BYTES).enumerate() {
        let (mut low, mut high) = (Vector::splat(l, 0.0), Vector::splat(l, 0.0));
        for chunk in values {
            low = low + Vector::load(l, &chunk[2 * pair * L::N..]).abs();
            high = high + Vector::load(l, &chunk[(2 * pair + 1) * L::N..]).abs();
        }
        mac::limits(low, high).store(out);
    }
}

impl Row<'_> {
    /// Shows `visit` each vector's number, its factors and its weights that count. Gives the largest weights.
    #[inline(always)]
    fn each_vector<L: Lanes, const BYTES: usize>(
        self,
        l: L,
        column: impl Column<BYTES>,
        mut visit: impl FnMut(usize, Vector<L>, Vector<L>),
    ) -> [Halves<L>; VECTORS / 2] {
        let mut peaks = [Halves::zero(l); VECTORS / 2];
        column.each_chunk(
            l,
            self.values.iter().zip(self.floors),
            #[inline(always)]
            |chunk, (x, floors)| {
                for (pair, peak) in peaks[..CHUNK / L::N / 2].iter_mut().enumerate() {
                    let w = column.halves(l, chunk, pair);
                    *peak = peak.max(w.abs());
                    let kept = w.where_above(Halves::load(l, &floors[pair * Halves::<L>::BYTES..])).widen();
                    for (index, w) in (2 * pair..).zip(kept) {
                        visit(index, Vector::load(l, &x[index * L::N..]), w);
                    }
                }
            },
        );
        peaks
    }

    /// Steps of the accumulator whose lanes add up to the column's sum, unless a weight is past its limit.
    #[inline(always)]
    fn fast_steps<L: Lanes, const BYTES: usize>(self, l: L, column: impl Column<BYTES>) -> Option<Ints<L>> {
        let mut sums = [mac::fast_zero(l); VECTORS];
        let peaks = self.each_vector(
            l,
            column,
            #[inline(always)]
            |index, x, w| sums[index] = sums[index].add_product(x, w),
        );
        let (mut steps, mut is_past) = (Ints::splat(l, 0), false);
        for (pair, peak) in peaks[..CHUNK / L::N / 2].iter().enumerate() {
            is_past |= peak.any_exceeds(Halves::load(l, &self.limits[pair * Halves::<L>::BYTES..]));
            steps = steps + mac::fast_steps(sums[2 * pair]) + mac::fast_steps(sums[2 * pair + 1]);
        }
        (!is_past).then_some(steps)
    }

    /// The same for any weights, with the total of the products' magnitudes.
    #[inline(always)]
    fn wide_steps<L: Lanes, const BYTES: usize>(self, l: L, column: impl Column<BYTES>) -> (Ints<L>, f32) {
        let (mut steps, mut totals) = (Ints::splat(l, 0), [Vector::splat(l, 0.0); 2]);
        self.each_vector(
            l,
            column,
            #[inline(always)]
            |index, x, w| {
                steps = mac::add_wide(steps, x, w);
                totals[index % 2] = totals[index % 2] + (x * w).abs();
            },
        );
        (steps, (totals[0] + totals[1]).sum())
    }
}
