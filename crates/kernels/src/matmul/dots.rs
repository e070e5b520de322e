//! Products with a few rows, as in decoding: each column of weights is streamed once, unpacked. Memory is
//! fastest when it is read in order, so columns are not read side by side; prefetching only slows it.

use super::Product;
use super::packing::{DEPTH, Packing};
use crate::mac::{self, FAST_BOUND, Factor};
use crate::memory::Block;
use crate::simd::{Ints, Lanes, MOST_LANES, Run, Vector};
use crate::{Elements, Format};

/// Weights that are widened at once.
pub const CHUNK: usize = 32;
/// The most sums that share a column, so that none waits for the one before.
const CHAINS: usize = 4;

/// The weights of one column.
pub trait Column {
    /// How many whole chunks it has, and whether a part of one follows.
    fn chunks(&self) -> (usize, bool);
    /// Shows `visit` each vector of a whole chunk, with its number.
    fn widen<L: Lanes, const CHIP: bool>(&self, l: L, chunk: usize, visit: impl FnMut(usize, Vector<L>));
    /// The same for the last part, padded with finite values.
    fn widen_rest<L: Lanes, const CHIP: bool>(&self, l: L, visit: impl FnMut(usize, Vector<L>));
    /// What the weights lack outside the chip.
    #[inline(always)]
    fn scale(&self) -> f32 {
        1.0
    }
}

struct Plain<'a>(Elements<'a>);

impl Column for Plain<'_> {
    #[inline(always)]
    fn chunks(&self) -> (usize, bool) {
        let (len, size) = (self.0.bytes.len(), CHUNK * self.0.format.size());
        (len / size, !len.is_multiple_of(size))
    }

    #[inline(always)]
    fn widen<L: Lanes, const CHIP: bool>(&self, l: L, chunk: usize, mut visit: impl FnMut(usize, Vector<L>)) {
        let Elements { format, bytes } = self.0;
        let bytes = &bytes[chunk * CHUNK * format.size()..][..CHUNK * format.size()];
        for vector in 0..CHUNK / L::N {
            visit(vector, Vector::widen(l, format, &bytes[vector * L::N * format.size()..]));
        }
    }

    #[inline(always)]
    fn widen_rest<L: Lanes, const CHIP: bool>(&self, l: L, mut visit: impl FnMut(usize, Vector<L>)) {
        let all = Run { elements: self.0, stride: 1, len: self.0.bytes.len() / self.0.format.size() };
        for (vector, start) in (all.len / CHUNK * CHUNK..all.len).step_by(L::N).enumerate() {
            visit(vector, all.load(l, start, 0.0));
        }
    }
}

/// A packed row of the left matrix.
#[derive(Clone, Copy)]
struct Row<'a> {
    values: &'a [[f32; CHUNK]],
    thresholds: &'a [[f32; CHUNK]],
}

impl Row<'_> {
    #[inline(always)]
    fn factor<L: Lanes>(self, l: L, chunk: usize, vector: usize) -> Factor<L> {
        Factor {
            nudged: Vector::load(l, &self.values[chunk][vector * L::N..]),
            threshold: Vector::load(l, &self.thresholds[chunk][vector * L::N..]),
        }
    }
}

/// Lane-wise sums of one column, and for the chip the sums of the products' magnitudes.
#[derive(Clone, Copy)]
struct Partial<L: Lanes> {
    sum: Vector<L>,
    bound: Vector<L>,
}

impl<L: Lanes> Partial<L> {
    #[inline(always)]
    fn add<const CHIP: bool>(&mut self, x: Factor<L>, w: Vector<L>) {
        if CHIP {
            self.sum = x.add_fast(self.sum, w);
            self.bound = self.bound.add_product(x.nudged.abs(), w.abs());
        } else {
            self.sum = self.sum.add_product(x.nudged, w);
        }
    }

    /// For the chip this is exact if the result's bound allows the fast form.
    #[inline(always)]
    fn join<const CHIP: bool>(self, other: Self) -> Self {
        let more = if CHIP { other.sum - mac::fast_zero(self.sum.0) } else { other.sum };
        Self { sum: self.sum + more, bound: self.bound + other.bound }
    }
}

/// For a right matrix whose columns are contiguous.
#[inline(always)]
pub fn multiply<L: Lanes, const CHIP: bool>(
    l: L,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
) {
    let right = product.right;
    macro_rules! by_format {
        ($($format:ident)*) => {
            match right.elements.format {
                $(Format::$format => multiply_columns::<L, CHIP, _>(l, product, packing, out, #[inline(always)] |column| {
                    let (format, size) = (Format::$format, Format::$format.size());
                    let bytes = &right.elements.bytes[column * right.column_stride * size..][..right.rows * size];
                    Plain(Elements { format, bytes })
                }),)*
            }
        };
    }
    by_format!(F32 F16 Bf16)
}

#[inline(always)]
pub fn multiply_columns<L: Lanes, const CHIP: bool, C: Column>(
    l: L,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
    column: impl Fn(usize) -> C,
) {
    let (columns, passes) = (product.right.columns, product.right.rows.div_ceil(DEPTH));
    packing.left.pack::<L, CHIP>(l, product, |row, pass| row * passes + pass);
    let mut sums = [Vector::splat(l, 0.0).1; MOST_LANES];
    for first in (0..columns).step_by(L::N) {
        let count = L::N.min(columns - first);
        for row in 0..product.left.rows {
            let packed = row * passes * DEPTH..(row + 1) * passes * DEPTH;
            let values = packing.left.values[packed.clone()].as_chunks().0;
            let thresholds = if CHIP { packing.left.thresholds[packed].as_chunks().0 } else { values };
            let mut bounds = [0.0; MOST_LANES];
            for (index, sum) in sums[..count].iter_mut().enumerate() {
                let (lanes, bound) =
                    lane_sums::<L, CHIP>(l, Row { values, thresholds }, column(first + index));
                (*sum, bounds[index]) = (lanes.1, bound);
            }
            let out = &mut out.row(row)[first..first + count];
            add_lanes::<L, CHIP>(l, sums).store(out);
            for (index, out) in out.iter_mut().enumerate() {
                if CHIP && mac::may_have_overflowed(bounds[index], *out) {
                    *out = product.by_definition(row, first + index);
                }
            }
        }
    }
}

/// Lane `i` of the result is the total of vector `i`.
#[inline(always)]
fn add_lanes<L: Lanes, const CHIP: bool>(l: L, mut sums: [L::F32; MOST_LANES]) -> Vector<L> {
    l.transpose(&mut sums);
    let mut total = Vector(l, sums[0]);
    for &next in &sums[1..L::N] {
        total =
            if CHIP { (total.bits() + Vector(l, next).bits()).as_floats() } else { total + Vector(l, next) };
    }
    if CHIP { mac::finish(total.bits()) } else { total }
}

/// A vector whose lanes add up to the column's sum, and for the chip a bound on its products' magnitudes.
#[inline(always)]
fn lane_sums<L: Lanes, const CHIP: bool>(l: L, x: Row<'_>, column: impl Column) -> (Vector<L>, f32) {
    let ((chunks, has_rest), zero) = (column.chunks(), Vector::splat(l, 0.0));
    let mut partials = [Partial { sum: if CHIP { mac::fast_zero(l) } else { zero }, bound: zero }; CHAINS];
    let chains = CHAINS.min(CHUNK / L::N);
    let whole = Row { values: &x.values[..chunks], thresholds: &x.thresholds[..chunks] };
    for chunk in 0..chunks {
        column.widen::<L, CHIP>(
            l,
            chunk,
            #[inline(always)]
            |vector, w| partials[vector % chains].add::<CHIP>(whole.factor(l, chunk, vector), w),
        );
    }
    let mut total = partials[0];
    for &partial in &partials[1..chains] {
        total = total.join::<CHIP>(partial);
    }
    if has_rest {
        column.widen_rest::<L, CHIP>(
            l,
            #[inline(always)]
            |vector, w| total.add::<CHIP>(x.factor(l, chunks, vector), w),
        );
    }
    if !CHIP {
        return (total.sum * zero.all(column.scale()), 0.0);
    }
    if zero.all(FAST_BOUND).at_least(total.bound).all() {
        return (mac::fast_steps(total.sum).as_floats(), FAST_BOUND * L::N as f32);
    }
    let bound = total.bound.sum();
    let steps = l.enter(
        #[inline(always)]
        move || wide_steps(l, x, column),
    );
    (steps.as_floats(), bound)
}

#[inline(always)]
fn wide_steps<L: Lanes>(l: L, x: Row<'_>, column: impl Column) -> Ints<L> {
    let ((chunks, has_rest), mut steps) = (column.chunks(), Ints::splat(l, 0));
    for chunk in 0..chunks {
        column.widen::<L, true>(
            l,
            chunk,
            #[inline(always)]
            |vector, w| steps = x.factor(l, chunk, vector).add_wide(steps, w),
        );
    }
    if has_rest {
        column.widen_rest::<L, true>(
            l,
            #[inline(always)]
            |vector, w| steps = x.factor(l, chunks, vector).add_wide(steps, w),
        );
    }
    steps
}
