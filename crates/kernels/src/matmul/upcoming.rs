//! Fetches the weights of an fp32 product before they are packed.

use std::ops::Range;

use super::floats::GROUP;
use super::{Matrix, Product};
use crate::simd::Lanes;

/// An address to prefetch, and the bytes that it moves on with each term of a tile.
type Ahead = (*const u8, usize);

/// The columns that come next, which are fetched evenly while a group's tiles are computed.
pub struct Upcoming {
    start: *const u8,
    /// Bytes for each term of the product.
    per_term: usize,
    /// If the columns do not lie together: the bytes from one row to the next.
    row_bytes: Option<usize>,
    /// If they do: the bytes that a tile moves on with each term.
    step: usize,
}

impl Upcoming {
    #[inline(always)]
    pub fn new(product: Product<'_>, columns: Range<usize>, sweeps: usize) -> Self {
        let Matrix { elements, rows, row_stride, column_stride, .. } = product.right;
        let (size, start) = (elements.format.size(), elements.bytes.as_ptr());
        let at = |start, per_term: usize, row_bytes| Self {
            start,
            per_term,
            row_bytes,
            step: per_term.div_ceil(sweeps).min(64),
        };
        let (offset, per_term, row_bytes) = match product.compressed {
            Some(weights) => {
                let codes = weights.with_rows(columns).codes;
                return at(codes.as_ptr(), codes.len() / rows, None);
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
        at(start.wrapping_add(offset * size), per_term * size, row_bytes)
    }

    /// For the first columns, which nothing precedes. Memory is fastest when asked for in order.
    #[inline(always)]
    pub fn fetch_now<L: Lanes>(&self, l: L, pass_len: usize, depth: usize) {
        if self.row_bytes.is_none() && depth <= 2 * pass_len {
            (0..self.per_term * depth).step_by(64).for_each(|at| l.prefetch_far(self.start.wrapping_add(at)));
        }
    }

    #[inline(always)]
    pub fn share(&self, span: &Range<usize>, sweep: usize) -> Ahead {
        match self.row_bytes {
            // One line of each row; a last sweep covers rows that straddle lines.
            Some(step) if self.per_term > 0 && sweep * 64 < self.per_term + 64 => {
                (self.start.wrapping_add(span.start * step + (sweep * 64).min(self.per_term - 1)), step)
            }
            Some(_) => (self.start, 0),
            None => (
                self.start.wrapping_add(span.start * self.per_term + sweep * self.step * span.len()),
                self.step,
            ),
        }
    }
}
