//! Products with a few rows, as in decoding: each column of weights is streamed once, unpacked.

use super::packing::{DEPTH, Packing};
use super::{Matrix, Product};
use crate::Format;
use crate::mac::{self, FAST_BOUND, Factor, WIDE_BOUND};
use crate::memory::Block;
use crate::simd::{Ints, Lanes, MOST_LANES, Run, Vector};

/// Columns that are read side by side.
pub const ABREAST: usize = 4;
/// How far past the columns being read memory is asked for, in bytes.
pub const LOOKAHEAD: usize = 4096;

/// A packed row of the left matrix.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub values: &'a [f32],
    pub thresholds: &'a [f32],
}

impl Row<'_> {
    #[inline(always)]
    pub fn factor<L: Lanes>(self, l: L, k: usize) -> Factor<L> {
        Factor {
            nudged: Vector::load(l, &self.values[k..]),
            threshold: Vector::load(l, &self.thresholds[k..]),
        }
    }
}

/// Lane-wise sums of one column, and for the chip the sums of the products' magnitudes.
#[derive(Clone, Copy)]
pub struct Partial<L: Lanes> {
    pub sum: Vector<L>,
    pub bound: Vector<L>,
}

impl<L: Lanes> Partial<L> {
    #[inline(always)]
    pub fn add<const CHIP: bool>(&mut self, x: Factor<L>, w: Vector<L>) {
        if CHIP {
            self.sum = x.add_fast(self.sum, w);
            self.bound = self.bound.add_product(x.nudged.abs(), w.abs());
        } else {
            self.sum = self.sum.add_product(x.nudged, w);
        }
    }
}

#[inline(always)]
pub fn multiply<L: Lanes, const CHIP: bool>(
    l: L,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
) {
    let (right, passes) = (product.right, product.right.rows.div_ceil(DEPTH));
    packing.left.pack::<L, CHIP, DEPTH>(l, product, |row, pass| row * passes + pass);
    let mut sums = [Vector::splat(l, 0.0).1; MOST_LANES];
    for first in (0..right.columns).step_by(L::N) {
        let part = right.with_columns(first..right.columns.min(first + L::N));
        for row in 0..product.left.rows {
            let packed = row * passes * DEPTH..(row + 1) * passes * DEPTH;
            let values = &packing.left.values[packed.clone()];
            let x = Row { values, thresholds: if CHIP { &packing.left.thresholds[packed] } else { values } };
            let mut doubtful = match part.elements.format {
                Format::F32 => lane_sums::<L, CHIP>(l, x, part, Format::F32, &mut sums),
                Format::F16 => lane_sums::<L, CHIP>(l, x, part, Format::F16, &mut sums),
                Format::Bf16 => lane_sums::<L, CHIP>(l, x, part, Format::Bf16, &mut sums),
            };
            let out = &mut out.row(row)[first..first + part.columns];
            add_lanes::<L, CHIP>(l, sums).store(out);
            while doubtful != 0 {
                let column = doubtful.trailing_zeros() as usize;
                out[column] = product.by_definition(row, first + column);
                doubtful &= doubtful - 1;
            }
        }
    }
}

/// Lane `i` of the result is the total of vector `i`.
#[inline(always)]
pub fn add_lanes<L: Lanes, const CHIP: bool>(l: L, mut sums: [L::F32; MOST_LANES]) -> Vector<L> {
    l.transpose(&mut sums);
    let mut total = Vector(l, sums[0]);
    for &next in &sums[1..L::N] {
        total =
            if CHIP { (total.bits() + Vector(l, next).bits()).as_floats() } else { total + Vector(l, next) };
    }
    if CHIP { mac::finish(total.bits()) } else { total }
}

/// Gives each of up to `L::N` columns a vector whose lanes add up to its sum. Returns a bit for each
/// column whose sum may overflow.
#[inline(always)]
fn lane_sums<L: Lanes, const CHIP: bool>(
    l: L,
    x: Row<'_>,
    part: Matrix<'_>,
    format: Format,
    sums: &mut [L::F32; MOST_LANES],
) -> u32 {
    let mut doubtful = 0;
    for first in (0..part.columns).step_by(ABREAST) {
        // Past the last column the last is read again, and the result ignored.
        let column = |index: usize| (first + index).min(part.columns - 1);
        let columns =
            [part.column(first), part.column(column(1)), part.column(column(2)), part.column(column(3))];
        let partials = stream::<L, CHIP>(l, x, columns, format, part.column_stride * format.size());
        let worst = partials.iter().fold(
            Vector::splat(l, 0.0),
            #[inline(always)]
            |worst, partial| worst.max_magnitude(partial.bound),
        );
        let sums = &mut sums[first..first + ABREAST];
        for (sum, partial) in sums.iter_mut().zip(&partials) {
            *sum = if CHIP { mac::fast_steps(partial.sum).as_floats() } else { partial.sum }.1;
        }
        if CHIP && !worst.all(FAST_BOUND).at_least(worst).all() {
            let bounds = [
                partials[0].bound.sum(),
                partials[1].bound.sum(),
                partials[2].bound.sum(),
                partials[3].bound.sum(),
            ];
            for (index, sum) in sums.iter_mut().enumerate() {
                let safe = bounds[index] < WIDE_BOUND;
                doubtful |= u32::from(!safe) << column(index);
                *sum = l
                    .enter(
                        #[inline(always)]
                        || wide_steps(l, x, columns[index]),
                    )
                    .as_floats()
                    .1;
            }
        }
    }
    doubtful
}

#[inline(always)]
fn stream<L: Lanes, const CHIP: bool>(
    l: L,
    x: Row<'_>,
    columns: [Run<'_>; ABREAST],
    format: Format,
    column_bytes: usize,
) -> [Partial<L>; ABREAST] {
    let zero = Vector::splat(l, 0.0);
    let mut partials = [Partial { sum: if CHIP { mac::fast_zero(l) } else { zero }, bound: zero }; ABREAST];
    let (depth, size) = (columns[0].len, format.size());
    let (per_line, lines) = (64 / size, depth * size / 64);
    // Memory is fastest when asked for in order, so that is how the columns further on are fetched.
    let ahead = columns[0].elements.bytes.as_ptr().wrapping_add(ABREAST * column_bytes + LOOKAHEAD);
    let mut weights: [&[[u8; 64]]; ABREAST] = [&[]; ABREAST];
    for (weights, column) in weights.iter_mut().zip(columns) {
        *weights = &column.elements.bytes.as_chunks().0[..lines];
    }
    for line in 0..lines {
        let stretch = line * per_line..(line + 1) * per_line;
        let x = Row { values: &x.values[stretch.clone()], thresholds: &x.thresholds[stretch] };
        for index in 0..ABREAST {
            l.prefetch(ahead.wrapping_add((line * ABREAST + index) * 64));
        }
        for vector in 0..per_line / L::N {
            let factor = x.factor(l, vector * L::N);
            for (partial, weights) in partials.iter_mut().zip(&weights) {
                partial.add::<CHIP>(factor, Vector::widen(l, format, &weights[line][vector * L::N * size..]));
            }
        }
    }
    if lines * per_line == depth {
        return partials;
    }
    // A copy, so that the loop above keeps its sums in registers.
    let mut finished = partials;
    l.enter(
        #[inline(always)]
        || {
            for k in (lines * per_line..depth).step_by(L::N) {
                for (partial, column) in finished.iter_mut().zip(columns) {
                    partial.add::<CHIP>(x.factor(l, k), column.load(l, k, 0.0));
                }
            }
        },
    );
    finished
}

#[inline(always)]
fn wide_steps<L: Lanes>(l: L, x: Row<'_>, column: Run<'_>) -> Ints<L> {
    let mut steps = Ints::splat(l, 0);
    for k in (0..column.len).step_by(L::N) {
        steps = x.factor(l, k).add_wide(steps, column.load(l, k, 0.0));
    }
    steps
}
