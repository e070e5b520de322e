//! Products with a few rows in the chip's arithmetic. Each place in a chunk has a sum of its own, in the
//! fast form, and a column that outgrows that is done again in the wide one.

use super::Product;
use super::columns::{CHUNK, Column, Drops, Turns, VECTORS};
use super::packing::{DEPTH, Packing};
use crate::mac::{self, FAST_SCALE};
use crate::memory::Block;
use crate::simd::{Halves, Ints, Lanes, MOST_LANES, Vector};

/// The most that a column's partial sums reach in the fast form.
const FAST_COLUMN: f32 = 32.0 * CHUNK as f32;

/// A packed row of the left matrix.
#[derive(Clone, Copy)]
struct Row<'a> {
    /// Times [`FAST_SCALE`].
    values: &'a [[f32; CHUNK]],
    thresholds: &'a [[f32; CHUNK]],
    floors: &'a [[u8; 2 * CHUNK]],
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
    let own = |row: usize| row * chunks..(row + 1) * chunks;
    let (values, floors) =
        (packing.sums.first(rows * chunks * CHUNK), packing.bounds.first(rows * chunks * CHUNK / 2));
    let (left, floors) = (&packing.left, bytemuck::cast_slice_mut::<_, u8>(floors));
    for (x, out) in left.values.chunks_exact(L::N).zip(values.chunks_exact_mut(L::N)) {
        (Vector::load(l, x) * Vector::splat(l, FAST_SCALE)).store(out);
    }
    for (thresholds, out) in
        left.thresholds.chunks_exact(2 * L::N).zip(floors.chunks_exact_mut(Halves::<L>::BYTES))
    {
        mac::floors(l, thresholds).store(out);
    }

    let (mut sums, mut bounds) = ([Vector::splat(l, 0.0).1; MOST_LANES], [0.0; MOST_LANES]);
    // Columns are much alike, so after one that is far too large the fast form is not tried.
    let (mut last_bound, first_bound) = (0.0, product.first_bound());
    for first in (0..product.right.columns).step_by(L::N) {
        let count = L::N.min(product.right.columns - first);
        let first_steps = product.first_steps(l, (first..first + count).map(|turn| turns.column::<L>(turn)));
        // The keys that a cache does not hold yet.
        let is_empty = |turn: usize| BYTES > CHUNK && is_zero(column(turns.column::<L>(turn)).bytes());
        if first_bound == 0.0 && (first..first + count).all(is_empty) {
            (0..rows).for_each(|row| turns.store(Vector::splat(l, 0.0), [first, count], out.row(row)));
            continue;
        }
        for row in 0..rows {
            let x = Row {
                values: &values.as_chunks().0[own(row)],
                thresholds: &left.thresholds.as_chunks().0[own(row)],
                floors: &floors.as_chunks().0[own(row)],
            };
            let mut is_large = first_bound > FAST_COLUMN;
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
fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(64).all(|line| line.iter().fold(0, |seen, byte| seen | byte) == 0)
}

impl Row<'_> {
    /// Shows `visit` each vector's number, its factors and its weights that count.
    #[inline(always)]
    fn each_vector<L: Lanes, const BYTES: usize>(
        self,
        l: L,
        column: impl Column<BYTES>,
        mut visit: impl FnMut(usize, Vector<L>, Vector<L>),
    ) {
        column.each_chunk(
            l,
            self.values.iter().zip(self.thresholds).zip(self.floors),
            #[inline(always)]
            |chunk, ((x, thresholds), floors)| {
                for pair in 0..CHUNK / L::N / 2 {
                    for (index, w) in
                        (2 * pair..).zip(column.kept(l, chunk, pair, Drops { thresholds, floors }))
                    {
                        visit(index, Vector::load(l, &x[index * L::N..]), w);
                    }
                }
            },
        );
    }

    /// Steps of the accumulator whose lanes add up to the column's sum, unless a place's sum grew too large.
    #[inline(always)]
    fn fast_steps<L: Lanes, const BYTES: usize>(self, l: L, column: impl Column<BYTES>) -> Option<Ints<L>> {
        let (mut sums, mut shared) = ([mac::fast_zero(l); VECTORS], [mac::fast_zero(l); 2]);
        self.each_vector(
            l,
            column,
            #[inline(always)]
            |index, x, w| {
                sums[index] = sums[index].add_product(x, w);
                shared[index % 2] = shared[index % 2] & sums[index];
            },
        );
        let (mut steps, mut total) = (mac::fast_steps(sums[0]), sums[0]);
        for &sum in &sums[1..CHUNK / L::N] {
            (steps, total) = (steps + mac::fast_steps(sum), total + sum);
        }
        mac::stayed_fast(shared[0] & shared[1], total).then_some(steps)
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
                let x = x * x.all(FAST_SCALE.recip());
                steps = mac::add_wide(steps, x, w);
                totals[index % 2] = totals[index % 2] + (x * w).abs();
            },
        );
        (steps, (totals[0] + totals[1]).sum())
    }
}
