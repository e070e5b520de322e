//! Products with a few rows in the chip's arithmetic, for a right matrix whose rows are contiguous, such as a
//! cache's values. Each term adds a chunk of its row where that lies, and zeros cost nothing.

use super::columns::{CHUNK, Plain, VECTORS, padded};
use super::packing::{DEPTH, Packing};
use super::{Product, piece};
use crate::Format;
use crate::mac;
use crate::memory::Block;
use crate::simd::{Halves, Ints, Lanes, Vector};

/// How many rows of the right matrix are asked for ahead.
const AHEAD: usize = 16;

/// A stretch of a packed row of the left matrix.
struct Terms<'a> {
    values: &'a [f32; DEPTH],
    /// In fp16, each term's [`mac::floors`] and [`mac::limits`].
    floors: [u8; 2 * DEPTH],
    limits: [u8; 2 * DEPTH],
    /// A bit for each that is not zero.
    present: u64,
}

/// A chunk of a row of the result.
struct Sums<L: Lanes> {
    steps: [Ints<L>; VECTORS],
    /// The terms that took the single form.
    singles: u32,
    /// No column's magnitudes add up to more than the largest lane.
    bounds: [Vector<L>; 2],
}

/// The right matrix is in fp16 or fp32.
#[inline(always)]
pub fn multiply<L: Lanes>(l: L, product: Product<'_>, packing: &mut Packing, out: &mut Block<'_>) {
    match product.right.elements.format {
        Format::F16 => multiply_as::<L, { 2 * CHUNK }>(l, Format::F16, product, packing, out),
        _ => multiply_as::<L, { 4 * CHUNK }>(l, Format::F32, product, packing, out),
    }
}

#[inline(always)]
fn multiply_as<L: Lanes, const BYTES: usize>(
    l: L,
    format: Format,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
) {
    let (right, size, first_bound) = (product.right, BYTES / CHUNK, product.first_bound());
    let (passes, row_bytes) = (right.rows.div_ceil(DEPTH), right.row_stride * size);
    packing.left.pack::<L, true>(l, product, |row, pass| row * passes + pass);
    let (values, thresholds) = (packing.left.values.as_chunks().0, packing.left.thresholds.as_chunks().0);
    for columns in (0..right.columns.div_ceil(CHUNK)).map(|index| piece(index, CHUNK, right.columns)) {
        for row in 0..product.left.rows {
            let mut sums =
                Sums { steps: [Ints::splat(l, 0); VECTORS], singles: 0, bounds: [Vector::splat(l, 0.0); 2] };
            for (pass, at) in (row * passes..(row + 1) * passes).enumerate() {
                let mut terms = Terms::new(l, &values[at], &thresholds[at]);
                while terms.present != 0 {
                    let term = terms.present.trailing_zeros() as usize;
                    let start = (pass * DEPTH + term) * row_bytes + columns.start * size;
                    let bytes = &right.elements.bytes[start..][..columns.len() * size];
                    l.prefetch(bytes.as_ptr().wrapping_add(AHEAD * row_bytes));
                    let chunk = match bytes.first_chunk::<BYTES>() {
                        Some(chunk) => chunk,
                        None => &padded(bytes),
                    };
                    sums.add(l, &terms, term, Plain { format, bytes }, chunk);
                    terms.present &= terms.present - 1;
                }
            }
            let (out, bound) = (
                &mut out.row(row)[columns.clone()],
                sums.bounds[0].abs().max_magnitude(sums.bounds[1]).largest_magnitude() + first_bound,
            );
            let mut finished = [0.0; CHUNK];
            for (index, &steps) in sums.steps[..CHUNK / L::N].iter().enumerate() {
                let steps = steps + product.first_steps(l, (columns.start + index * L::N..).take(L::N));
                mac::finish(steps + mac::single_zero(l, sums.singles)).store(&mut finished[index * L::N..]);
            }
            for ((out, sum), column) in out.iter_mut().zip(finished).zip(columns.clone()) {
                *out = if mac::may_have_overflowed(bound, sum) {
                    product.by_definition(row, column)
                } else {
                    sum
                };
            }
        }
    }
}

impl<'a> Terms<'a> {
    #[inline(always)]
    fn new<L: Lanes>(l: L, values: &'a [f32; DEPTH], thresholds: &[f32; DEPTH]) -> Self {
        let mut terms = Self { values, floors: [0; 2 * DEPTH], limits: [0; 2 * DEPTH], present: 0 };
        for first in (0..DEPTH).step_by(2 * L::N) {
            let (low, high) = (Vector::load(l, &values[first..]), Vector::load(l, &values[first + L::N..]));
            let zeros = low.equals(low.all(0.0)).bits() | high.equals(low.all(0.0)).bits() << L::N;
            terms.present |= (zeros ^ ((1 << (2 * L::N)) - 1)) << first;
            mac::floors(l, &thresholds[first..]).store(&mut terms.floors[2 * first..]);
            mac::limits(low.abs(), high.abs()).store(&mut terms.limits[2 * first..]);
        }
        terms
    }
}

impl<L: Lanes> Sums<L> {
    #[inline(always)]
    fn add<const BYTES: usize>(
        &mut self,
        l: L,
        terms: &Terms<'_>,
        term: usize,
        form: Plain<'_>,
        chunk: &[u8; BYTES],
    ) {
        let x = Vector::splat(l, terms.values[term]);
        let floor = Halves::splat(l, terms.floors.as_chunks().0[term]);
        let (mut kept, mut peak) = ([x; VECTORS], Halves::zero(l));
        for (index, kept) in kept[..CHUNK / L::N].as_chunks_mut().0.iter_mut().enumerate() {
            let w = form.halves(l, chunk, index);
            (*kept, peak) = (w.where_above(floor).widen(), peak.max(w.abs()));
        }
        for (bound, peak) in self.bounds.iter_mut().zip(peak.widen()) {
            *bound = bound.add_product(x.abs(), peak);
        }
        if peak.any_exceeds(Halves::splat(l, terms.limits.as_chunks().0[term])) {
            for (steps, &w) in self.steps[..CHUNK / L::N].iter_mut().zip(&kept) {
                *steps = mac::add_wide(*steps, x, w);
            }
        } else {
            for (steps, &w) in self.steps[..CHUNK / L::N].iter_mut().zip(&kept) {
                *steps = mac::add_single(*steps, x, w);
            }
            self.singles += 1;
        }
    }
}
