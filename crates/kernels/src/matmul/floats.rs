//! fp32 products with many rows. A tile of sums stays in registers for a long pass, while strips of the
//! right matrix stream from the second-level cache and the left one is read where it lies.

use std::ops::Range;

use super::packing::{ACROSS, DEPTH, Packing, pack_strip};
use super::{Matrix, Product, piece};
use crate::memory::Block;
use crate::simd::{Lanes, MOST_LANES, Simd, Vector};
use crate::{Arithmetic, Format};

/// Columns whose strips are packed together.
pub const GROUP: usize = 64;
/// The most terms in a pass.
const LONGEST_PASS: usize = 768;
const TALLEST: usize = 6;

/// An address to prefetch, and the bytes that it moves on with each term of a tile.
type Ahead = (*const u8, usize);

/// The rows of the left matrix: the `runs` of `run_len` fp32 values after each row's start.
#[derive(Clone, Copy)]
struct Terms<'a> {
    bytes: &'a [u8],
    /// Without them, rows start `row_stride` apart.
    starts: Option<&'a [usize]>,
    row_stride: usize,
    runs: &'a [usize],
    run_len: usize,
}

#[inline(always)]
pub fn multiply<L: Lanes>(
    l: L,
    simd: Simd,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
) {
    let (left, depth, strip) = (product.left, product.right.rows, ACROSS * L::N);
    let (bytes, row_stride) = (left.elements.bytes, left.row_stride);
    let plain = Terms { bytes, starts: None, row_stride, runs: &[0], run_len: depth };
    let terms = match product.gather {
        Some(gather) => {
            Terms { starts: Some(gather.starts()), runs: gather.runs(), run_len: gather.run_len(), ..plain }
        }
        None if left.is_plain() => plain,
        None => {
            let stretches = depth.div_ceil(DEPTH);
            packing.left.pack::<L, false>(l, product, |row, stretch| row * stretches + stretch);
            Terms {
                bytes: bytemuck::cast_slice(&packing.left.values),
                row_stride: stretches * DEPTH,
                ..plain
            }
        }
    };
    let reach = terms.runs.iter().max().expect("a row has a run") + terms.run_len;
    assert!(terms.runs.len() * terms.run_len == depth);
    assert!((0..left.rows).all(|row| 4 * (terms.start(row) + reach) <= terms.bytes.len()));

    let pass_len = depth.div_ceil(depth.div_ceil(LONGEST_PASS)).next_multiple_of(DEPTH);
    let (passes, tiles) = (depth.div_ceil(pass_len), left.rows.div_ceil(TALLEST));
    let (columns, strips_in_tile) = (product.right.columns, if L::REGISTERS < 32 { 1 } else { 2 });
    // Packing pays only if the rows lie far apart, and several tiles read them.
    let reads_in_place = product.right.is_plain()
        && product.compressed.is_none()
        && columns.is_multiple_of(strip)
        && (tiles == 1 || product.right.row_stride <= 2 * GROUP);
    if !product.in_strips && !reads_in_place {
        Upcoming::new(product, 0..columns.min(GROUP), 1).fetch_now(l, pass_len.min(depth), depth);
    }
    for group in 0..columns.div_ceil(GROUP) {
        let own = piece(group, GROUP, columns);
        let strips = own.len().div_ceil(strip);
        let sweeps = tiles * strips.div_ceil(strips_in_tile);
        let upcoming =
            Upcoming::new(product, own.end..(columns + product.following).min(own.end + GROUP), sweeps);
        for pass in 0..passes {
            let span = piece(pass, pass_len, depth);
            let strips_at = |first: usize, [strip_stride, term_stride]: [usize; 2]| Strips {
                bytes: &product.right.elements.bytes[4 * first..],
                strip_stride,
                term_stride,
            };
            let weights = match product.in_strips {
                true => strips_at(own.start * depth + span.start * strip, [depth * strip, strip]),
                false if reads_in_place => {
                    let row_stride = product.right.row_stride;
                    strips_at(span.start * row_stride + own.start, [strip, row_stride])
                }
                false => {
                    let packed = packing.strips.first(GROUP * pass_len);
                    for (index, out) in packed.chunks_exact_mut(pass_len * strip).take(strips).enumerate() {
                        let part = piece(own.start / strip + index, strip, columns);
                        l.enter(
                            #[inline(always)]
                            || pack_strip::<L, false>(l, product, [span.clone(), part], out),
                        );
                    }
                    Strips {
                        bytes: bytemuck::cast_slice(packed),
                        strip_stride: pass_len * strip,
                        term_stride: strip,
                    }
                }
            };
            let (mut sweep, is_last, mut next_row) = (0, pass + 1 == passes, 0);
            for index in 0..tiles {
                // Tiles of even height, as a short one would not keep the multipliers busy.
                let rows = next_row..next_row + left.rows / tiles + usize::from(index < left.rows % tiles);
                next_row = rows.end;
                product.epilogue.prefetch(l, out, rows.clone(), own.clone());
                for first in (0..strips).step_by(strips_in_tile) {
                    let tile = Tile {
                        terms: &terms,
                        row: rows.start,
                        span: span.clone(),
                        weights: Strips {
                            bytes: &weights.bytes[4 * first * weights.strip_stride..],
                            ..weights
                        },
                        column: own.start + first * strip,
                        accumulate: product.accumulate || pass > 0,
                        ahead: upcoming.share(&span, sweep),
                    };
                    // SAFETY: the assertions above cover every run of every row.
                    unsafe { tile.run(l, rows.len(), strips_in_tile.min(strips - first), out) };
                    sweep += 1;
                }
                if is_last {
                    product.epilogue.apply(simd, Arithmetic::Float, out, [rows, own.clone()]);
                }
            }
        }
    }
}

impl Terms<'_> {
    #[inline(always)]
    fn start(&self, row: usize) -> usize {
        self.starts.map_or(row * self.row_stride, |starts| starts[row])
    }
}

/// The columns that come next, which are fetched evenly while a group's tiles are computed.
struct Upcoming {
    start: *const u8,
    /// Bytes for each term of the product.
    per_term: usize,
    /// If the columns do not lie together: the bytes from one row to the next.
    row_bytes: Option<usize>,
    sweeps: usize,
}

impl Upcoming {
    #[inline(always)]
    fn new(product: Product<'_>, columns: Range<usize>, sweeps: usize) -> Self {
        let Matrix { elements, rows, row_stride, column_stride, .. } = product.right;
        let (size, start) = (elements.format.size(), elements.bytes.as_ptr());
        let (offset, per_term, row_bytes) = match product.compressed {
            Some(weights) => {
                let codes = weights.with_rows(columns).codes;
                return Self { start: codes.as_ptr(), per_term: codes.len() / rows, row_bytes: None, sweeps };
            }
            None if product.in_strips => {
                (columns.start * rows, GROUP.min(elements.bytes.len() / size / rows - columns.start), None)
            }
            None if column_stride == 1 => (columns.start, columns.len(), Some(row_stride * size)),
            None if column_stride < 2 * rows => {
                (columns.start * column_stride, columns.len() * column_stride / rows, None)
            }
            None => (0, 0, None),
        };
        Self { start: start.wrapping_add(offset * size), per_term: per_term * size, row_bytes, sweeps }
    }

    /// For the first columns, which nothing precedes. Memory is fastest when asked for in order.
    #[inline(always)]
    fn fetch_now<L: Lanes>(&self, l: L, pass_len: usize, depth: usize) {
        if self.row_bytes.is_none() && depth <= 2 * pass_len {
            (0..self.per_term * depth).step_by(64).for_each(|at| l.prefetch_far(self.start.wrapping_add(at)));
        }
    }

    #[inline(always)]
    fn share(&self, span: &Range<usize>, sweep: usize) -> Ahead {
        match self.row_bytes {
            // One line of each row; a last sweep covers rows that straddle lines.
            Some(step) if self.per_term > 0 && sweep * 64 < self.per_term + 64 => {
                (self.start.wrapping_add(span.start * step + (sweep * 64).min(self.per_term - 1)), step)
            }
            Some(_) => (self.start, 0),
            None => {
                let step = self.per_term.div_ceil(self.sweeps).min(64);
                (self.start.wrapping_add(span.start * self.per_term + sweep * step * span.len()), step)
            }
        }
    }
}

/// fp32 weights, with the values from one strip to the next, and from one of its rows to the next.
#[derive(Clone, Copy)]
struct Strips<'a> {
    bytes: &'a [u8],
    strip_stride: usize,
    term_stride: usize,
}

/// One pass of some strips over some rows.
struct Tile<'a> {
    terms: &'a Terms<'a>,
    row: usize,
    span: Range<usize>,
    weights: Strips<'a>,
    column: usize,
    accumulate: bool,
    ahead: Ahead,
}

impl Tile<'_> {
    /// # Safety
    /// Every run of these rows must lie within the terms' bytes.
    #[inline(always)]
    unsafe fn run<L: Lanes>(&self, l: L, rows: usize, strips: usize, out: &mut Block<'_>) {
        macro_rules! sizes {
            ($($rows:literal)*) => {
                match (rows, L::REGISTERS == 32 && strips == 2) {
                    // SAFETY: the caller vouches for the rows.
                    $(($rows, true) => l.enter(#[inline(always)] || unsafe { self.sum::<L, $rows, 4>(l, out) }),)*
                    // SAFETY: as above.
                    $(($rows, false) => l.enter(#[inline(always)] || unsafe { self.sum::<L, $rows, 2>(l, out) }),)*
                    _ => unreachable!("no tile is taller"),
                }
            };
        }
        sizes!(1 2 3 4 5 6)
    }

    /// # Safety
    /// As for [`Tile::run`].
    #[inline(always)]
    unsafe fn sum<L: Lanes, const ROWS: usize, const VECTORS: usize>(&self, l: L, out: &mut Block<'_>) {
        let (terms, zero) = (self.terms, Vector::splat(l, 0.0));
        let Strips { bytes, strip_stride, term_stride } = self.weights;
        let last = (VECTORS / ACROSS - 1) * strip_stride + (self.span.len() - 1) * term_stride;
        assert!(4 * (last + ACROSS * L::N) <= bytes.len());
        let mut starts = [terms.bytes.as_ptr().cast::<f32>(); ROWS];
        for (row, start) in starts.iter_mut().enumerate() {
            *start = start.wrapping_add(terms.start(self.row + row));
        }
        let (mut weights, (mut ahead, step)) = (bytes.as_ptr().cast::<f32>(), self.ahead);
        let (mut run, mut within) = match self.span.start {
            first if first < terms.run_len => (0, first),
            first => (first / terms.run_len, first % terms.run_len),
        };
        let (mut sums, mut left) = ([[zero; VECTORS]; ROWS], self.span.len());
        while left > 0 {
            let (first, len) = (terms.runs[run] + within, left.min(terms.run_len - within));
            for term in first..first + len {
                let mut across = [zero; VECTORS];
                for (index, w) in across.iter_mut().enumerate() {
                    let at = index / ACROSS * strip_stride + index % ACROSS * L::N;
                    // SAFETY: the assertion above covers a row of each strip for each term.
                    *w = Vector(l, unsafe { weights.add(at).cast::<L::F32>().read_unaligned() });
                }
                for (sums, start) in sums.iter_mut().zip(starts) {
                    // SAFETY: the term lies in one of the row's runs, for which the caller vouches.
                    let x = zero.all(unsafe { start.add(term).read_unaligned() });
                    for (sum, w) in sums.iter_mut().zip(across) {
                        *sum = sum.add_product(x, w);
                    }
                }
                l.prefetch_far(ahead);
                (weights, ahead) = (weights.wrapping_add(term_stride), ahead.wrapping_add(step));
            }
            (run, within, left) = (run + 1, 0, left - len);
        }
        if self.column + VECTORS * L::N <= out.columns() {
            for (row, sums) in sums.into_iter().enumerate() {
                let out = &mut out.row(self.row + row)[self.column..][..VECTORS * L::N];
                for (index, sum) in sums.into_iter().enumerate() {
                    let out = &mut out[index * L::N..][..L::N];
                    if self.accumulate { sum + Vector::load(l, out) } else { sum }.store(out);
                }
            }
        } else {
            let mut spilt = [[0.0; 4 * MOST_LANES]; ROWS];
            for (sums, spilt) in sums.into_iter().zip(&mut spilt) {
                for (index, sum) in sums.into_iter().enumerate() {
                    sum.store(&mut spilt[index * L::N..]);
                }
            }
            self.write_edge(&spilt, out);
        }
    }

    #[inline(never)]
    fn write_edge(&self, sums: &[[f32; 4 * MOST_LANES]], out: &mut Block<'_>) {
        for (row, sums) in sums.iter().enumerate() {
            let out = &mut out.row(self.row + row)[self.column..];
            match self.accumulate {
                true => out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum),
                false => out.copy_from_slice(&sums[..out.len()]),
            }
        }
    }
}

impl Matrix<'_> {
    /// Whether a tile can read it in place.
    #[inline(always)]
    pub(crate) fn is_plain(self) -> bool {
        self.elements.format == Format::F32 && (self.column_stride == 1 || self.columns == 1)
    }
}
