//! The inner loops of fp32 products: a tile of sums stays in registers for a pass.

use std::ops::Range;

use super::packing::ACROSS;
use super::upcoming::Upcoming;
use crate::memory::Block;
use crate::simd::{Lanes, MOST_LANES, Vector};

pub const TALLEST: usize = 6;
const UNROLLED: usize = 4;

/// The rows of the left matrix: the `runs` of `run_len` fp32 values after each row's start.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub bytes: &'a [u8],
    /// Without them, rows start `row_stride` apart.
    pub starts: Option<&'a [usize]>,
    pub row_stride: usize,
    pub runs: &'a [usize],
    pub run_len: usize,
}

impl Terms<'_> {
    #[inline(always)]
    pub fn start(&self, row: usize) -> usize {
        self.starts.map_or(row * self.row_stride, |starts| starts[row])
    }
}

/// fp32 weights, with the values from one strip to the next, and from one of its rows to the next.
#[derive(Clone, Copy)]
pub struct Strips<'a> {
    pub bytes: &'a [u8],
    pub strip_stride: usize,
    pub term_stride: usize,
}

/// One pass of a group's strips over some rows.
pub struct Tiles<'a> {
    pub terms: &'a Terms<'a>,
    pub row: usize,
    pub span: Range<usize>,
    pub weights: Strips<'a>,
    pub column: usize,
    pub accumulate: bool,
    pub upcoming: &'a Upcoming,
    /// The tiles of this pass that came before.
    pub sweep: usize,
}

impl Tiles<'_> {
    /// # Safety
    /// Every run of these rows must lie within the terms' bytes.
    #[inline(always)]
    pub unsafe fn run<L: Lanes>(&self, l: L, rows: usize, strips: usize, out: &mut Block<'_>) {
        let paired = if L::TUNING.strips == 2 { strips / 2 * 2 } else { 0 };
        macro_rules! sizes {
            ($($rows:literal)*) => {
                match rows {
                    $($rows => {
                        if paired > 0 {
                            // SAFETY: the caller vouches for the rows.
                            l.enter(#[inline(always)] || unsafe { self.sum::<L, $rows, 4>(l, 0..paired, out) });
                        }
                        if paired < strips {
                            // SAFETY: as above.
                            l.enter(#[inline(always)] || unsafe { self.sum::<L, $rows, 2>(l, paired..strips, out) });
                        }
                    })*
                    _ => unreachable!("no tile is taller"),
                }
            };
        }
        sizes!(1 2 3 4 5 6)
    }

    /// # Safety
    /// As for [`Tiles::run`].
    #[inline(always)]
    unsafe fn sum<L: Lanes, const ROWS: usize, const VECTORS: usize>(
        &self,
        l: L,
        strips: Range<usize>,
        out: &mut Block<'_>,
    ) {
        let (terms, zero) = (self.terms, Vector::splat(l, 0.0));
        let Strips { bytes, strip_stride, term_stride } = self.weights;
        let last = (strips.end - 1) * strip_stride + (self.span.len() - 1) * term_stride;
        assert!(strips.len().is_multiple_of(VECTORS / ACROSS) && 4 * (last + ACROSS * L::N) <= bytes.len());
        let mut starts = [terms.bytes.as_ptr().cast::<f32>(); ROWS];
        for (row, start) in starts.iter_mut().enumerate() {
            *start = start.wrapping_add(terms.start(self.row + row));
        }
        let first_run = match self.span.start {
            first if first < terms.run_len => (0, first),
            first => (first / terms.run_len, first % terms.run_len),
        };
        for strip in strips.step_by(VECTORS / ACROSS) {
            let sweep = self.sweep + strip.div_ceil(L::TUNING.strips);
            let (mut ahead, step) = self.upcoming.share(&self.span, sweep);
            let mut weights = bytes.as_ptr().cast::<f32>().wrapping_add(strip * strip_stride);
            let (mut sums, mut left, (mut run, mut within)) =
                ([[zero; VECTORS]; ROWS], self.span.len(), first_run);
            while left > 0 {
                let (first, len) = (terms.runs[run] + within, left.min(terms.run_len - within));
                let (mut term, end) = (first, first + len);
                // A narrow tile would spend a fifth of its instructions on going round.
                while VECTORS == ACROSS && UNROLLED * step <= 64 && term + UNROLLED <= end {
                    for later in 0..UNROLLED {
                        let weights = weights.wrapping_add(later * term_stride);
                        // SAFETY: the term lies in one of the rows' runs, for which the caller vouches, and the
                        // assertion above covers a row of each strip for each term.
                        unsafe { add_term(&mut sums, &starts, term + later, weights, strip_stride) };
                    }
                    l.prefetch_far(ahead);
                    weights = weights.wrapping_add(UNROLLED * term_stride);
                    (term, ahead) = (term + UNROLLED, ahead.wrapping_add(UNROLLED * step));
                }
                for term in term..end {
                    // SAFETY: as above.
                    unsafe { add_term(&mut sums, &starts, term, weights, strip_stride) };
                    l.prefetch_far(ahead);
                    (weights, ahead) = (weights.wrapping_add(term_stride), ahead.wrapping_add(step));
                }
                (run, within, left) = (run + 1, 0, left - len);
            }
            self.write(sums, self.column + strip * ACROSS * L::N, out);
        }
    }

    #[inline(always)]
    fn write<L: Lanes, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[Vector<L>; VECTORS]; ROWS],
        column: usize,
        out: &mut Block<'_>,
    ) {
        if column + VECTORS * L::N > out.columns() {
            let mut spilt = [[0.0; 4 * MOST_LANES]; ROWS];
            for (sums, spilt) in sums.into_iter().zip(&mut spilt) {
                for (index, sum) in sums.into_iter().enumerate() {
                    sum.store(&mut spilt[index * L::N..]);
                }
            }
            return self.write_edge(&spilt, column, out);
        }
        let mut rows = out.rows::<ROWS>(self.row, column..column + VECTORS * L::N);
        if self.accumulate {
            for (sums, row) in sums.iter_mut().zip(&rows) {
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum = *sum + Vector::load(sum.0, &row[index * L::N..]);
                }
            }
        }
        for (sums, row) in sums.iter().zip(&mut rows) {
            for (index, sum) in sums.iter().enumerate() {
                sum.store(&mut row[index * L::N..][..L::N]);
            }
        }
    }

    #[inline(never)]
    fn write_edge(&self, sums: &[[f32; 4 * MOST_LANES]], column: usize, out: &mut Block<'_>) {
        for (row, sums) in sums.iter().enumerate() {
            let out = &mut out.row(self.row + row)[column..];
            match self.accumulate {
                true => out.iter_mut().zip(sums).for_each(|(out, sum)| *out += sum),
                false => out.copy_from_slice(&sums[..out.len()]),
            }
        }
    }
}

/// # Safety
/// Each row must reach to `term`, and `weights` must start a row of as many strips as the vectors fill.
#[inline(always)]
unsafe fn add_term<L: Lanes, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[Vector<L>; VECTORS]; ROWS],
    rows: &[*const f32; ROWS],
    term: usize,
    weights: *const f32,
    strip_stride: usize,
) {
    let mut across = sums[0];
    for (index, w) in across.iter_mut().enumerate() {
        let at = index / ACROSS * strip_stride + index % ACROSS * L::N;
        // SAFETY: the caller vouches for the strips.
        w.1 = unsafe { weights.add(at).cast::<L::F32>().read_unaligned() };
    }
    for (sums, row) in sums.iter_mut().zip(rows) {
        // SAFETY: the caller vouches for the rows.
        let x = across[0].all(unsafe { row.add(term).read_unaligned() });
        for (sum, w) in sums.iter_mut().zip(across) {
            *sum = sum.add_product(x, w);
        }
    }
}
