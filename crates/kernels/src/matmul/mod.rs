//! Matrix products. Weights are read where they lie, in any format and either orientation.

mod compressed;
mod dots;
mod packing;
#[cfg(test)]
mod tests;
mod tiles;

use std::ops::Range;

pub use self::compressed::{Codec, Compressed};
pub(crate) use self::packing::Packing;
use crate::memory::{Block, Shared};
use crate::patches::Gather;
use crate::simd::{Run, Simd, with_lanes};
use crate::{Arithmetic, Elements, Pool, View, mac};

/// Rows of the left matrix that are packed at once.
const BLOCK_ROWS: usize = 128;
/// Tasks divide columns in multiples of this, the widest panel.
pub const PANEL_WIDTH: usize = 32;
/// Up to this many rows, packing the right matrix costs more than it saves.
const FEW_ROWS: usize = 4;
/// Multiply-adds below which a second thread does not pay.
const PARALLEL_WORK: usize = 1 << 15;

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub elements: Elements<'a>,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// The last two axes of `view`, at a row-major position among the others.
    pub fn of(view: View<'a>, batch: usize) -> Self {
        let (layout, row) = (view.layout, view.layout.shape.len() - 2);
        Self {
            elements: view.elements.skip(layout.offset_of(batch, row)),
            rows: layout.shape[row],
            columns: layout.shape[row + 1],
            row_stride: layout.strides[row],
            column_stride: layout.strides[row + 1],
        }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        let (rows, row_stride) = (self.columns, self.column_stride);
        Self { rows, row_stride, columns: self.rows, column_stride: self.row_stride, ..self }
    }

    #[inline(always)]
    pub fn with_rows(self, rows: Range<usize>) -> Self {
        Self { elements: self.elements.skip(rows.start * self.row_stride), rows: rows.len(), ..self }
    }

    #[inline(always)]
    pub fn with_columns(self, columns: Range<usize>) -> Self {
        self.transposed().with_rows(columns).transposed()
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> Run<'a> {
        Run {
            elements: self.elements.skip(row * self.row_stride),
            stride: self.column_stride,
            len: self.columns,
        }
    }

    #[inline(always)]
    pub fn column(self, column: usize) -> Run<'a> {
        self.transposed().row(column)
    }
}

/// The `index`th piece of `size` in `0..total`.
#[inline(always)]
pub(crate) fn piece(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// One task's share of a product.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    /// At most [`BLOCK_ROWS`] rows.
    pub left: Matrix<'a>,
    /// If given, it says where the left matrix's elements lie, in place of its strides.
    pub gather: Option<Gather<'a>>,
    pub right: Matrix<'a>,
    /// Whether each [`PANEL_WIDTH`] columns of `right` are a dense fp32 matrix of their own, one after
    /// another. For [`Arithmetic::Float`] only.
    pub in_panels: bool,
    /// If given, it holds the right matrix's elements, and `right` only says its size.
    pub compressed: Option<Compressed<'a>>,
    /// A matrix like the result that the caller will read next.
    pub read_after: Option<crate::memory::Rows>,
    pub arithmetic: Arithmetic,
    /// Adds to the output instead of replacing it; for [`Arithmetic::Float`] only.
    pub accumulate: bool,
    /// Within a job, products with the same key have the same left matrix.
    pub left_key: Option<usize>,
}

impl Product<'_> {
    pub fn compute(self, simd: Simd, packing: &mut Packing, out: &mut Block<'_>) {
        if let Some(weights) = self.compressed.filter(|_| self.left.rows <= FEW_ROWS) {
            return weights.multiply(simd, self, packing, out);
        }
        match (self.uses_dots(), self.arithmetic) {
            (true, Arithmetic::Float) => {
                with_lanes!(simd, |l| dots::multiply::<_, false>(l, self, packing, out))
            }
            (true, Arithmetic::Chip) => {
                with_lanes!(simd, |l| dots::multiply::<_, true>(l, self, packing, out))
            }
            (false, Arithmetic::Float) => {
                with_lanes!(simd, |l| tiles::multiply::<_, false, { packing::LONG_DEPTH }>(
                    l, self, packing, out
                ))
            }
            (false, Arithmetic::Chip) => {
                with_lanes!(simd, |l| tiles::multiply::<_, true, { packing::DEPTH }>(l, self, packing, out))
            }
        }
    }

    fn uses_dots(self) -> bool {
        self.left.rows <= FEW_ROWS && self.right.row_stride == 1 && !self.accumulate && !self.in_panels
    }

    /// One element by the scalar definition, for sums that may overflow.
    #[inline(never)]
    fn by_definition(self, row: usize, column: usize) -> f32 {
        let (x, w) = (self.left.row(row), self.right.column(column));
        let x = |k: usize| {
            self.gather.map_or_else(|| x.get(k), |gather| self.left.elements.get(gather.offset(row, k)))
        };
        let weight = |k: usize| self.compressed.map_or_else(|| w.get(k), |weights| weights.half(column, k));
        mac::dot((0..w.len).map(|k| (x(k), weight(k))))
    }
}

/// Multiplies `[.., m, k]` by `[.., k, n]`, which have the same leading axes, into a dense `out`.
pub fn matmul(pool: &mut Pool, arithmetic: Arithmetic, left: View<'_>, right: View<'_>, out: &mut [f32]) {
    let (&[m, k], &[depth, n]) = (last_two(left), last_two(right));
    assert!(k == depth && right.layout.count() == left.layout.count() / m * n);
    let part = |batch, columns| (Matrix::of(right, batch).with_columns(columns), None);
    divide(pool, arithmetic, left, (n, &part), out);
}

/// Multiplies `[.., m, k]` by the transpose of `weights`. With the chip's arithmetic the result is that
/// of the weights expanded to fp16.
pub fn matmul_compressed(
    pool: &mut Pool,
    arithmetic: Arithmetic,
    left: View<'_>,
    weights: Compressed<'_>,
    out: &mut [f32],
) {
    assert_eq!(last_two(left)[1], weights.depth);
    let part = |_, columns: Range<usize>| {
        let (elements, rows) = (Elements::from(&[][..]), weights.depth);
        let size = Matrix { elements, rows, columns: columns.len(), row_stride: 0, column_stride: 0 };
        (size, Some(weights.with_rows(columns)))
    };
    divide(pool, arithmetic, left, (weights.rows(), &part), out);
}

/// Some columns of one right matrix of the batch.
type Part<'a, 'b> = dyn Fn(usize, Range<usize>) -> (Matrix<'a>, Option<Compressed<'a>>) + Sync + 'b;

/// Divides a product with `n` columns among the threads.
fn divide(
    pool: &mut Pool,
    arithmetic: Arithmetic,
    left: View<'_>,
    (n, part): (usize, &Part<'_, '_>),
    out: &mut [f32],
) {
    let &[m, k] = last_two(left);
    let batches = left.layout.count() / (m * k);
    assert_eq!(out.len(), batches * m * n);

    let height = task_height(m);
    let row_blocks = m.div_ceil(height);
    let width = task_width(batches * row_blocks, m, k, n, pool.threads());
    let (column_blocks, simd, out) = (n.div_ceil(width), pool.simd, Shared::new(out));
    pool.run_if(
        batches * m * k * n >= PARALLEL_WORK,
        batches * row_blocks * column_blocks,
        &|task, scratch| {
            let (left_key, columns) = (task / column_blocks, piece(task % column_blocks, width, n));
            let (batch, rows) = (left_key / row_blocks, piece(left_key % row_blocks, height, m));
            let (right, compressed) = part(batch, columns.clone());
            let product = Product {
                left: Matrix::of(left, batch).with_rows(rows.clone()),
                right,
                compressed,
                gather: None,
                in_panels: false,
                read_after: None,
                arithmetic,
                accumulate: false,
                left_key: Some(left_key),
            };
            // SAFETY: each task has its own pair of row block and column block.
            let mut block = unsafe { out.block(n, batch * m + rows.start..batch * m + rows.end, columns) };
            product.compute(simd, &mut scratch.packing, &mut block);
        },
    );
}

fn last_two<'a>(view: View<'a>) -> &'a [usize; 2] {
    view.layout.shape.last_chunk().expect("a matrix has two axes")
}

/// Rows per task: blocks of even size, in whole tiles.
pub(crate) fn task_height(m: usize) -> usize {
    m.div_ceil(m.div_ceil(BLOCK_ROWS)).next_multiple_of(8)
}

/// Columns per task: the widest that keeps the threads evenly busy.
pub(crate) fn task_width(blocks: usize, m: usize, k: usize, n: usize, threads: usize) -> usize {
    // With few rows the time goes into streaming weights, which wants long runs.
    const STREAM_ELEMENTS: usize = 1 << 19;
    let units = n.div_ceil(PANEL_WIDTH);
    if m <= FEW_ROWS {
        let rounds = (blocks * k * n).div_ceil(STREAM_ELEMENTS * threads);
        let shares = if blocks.is_multiple_of(threads) {
            (rounds * threads).div_ceil(blocks)
        } else {
            rounds * threads
        };
        return units.div_ceil(shares) * PANEL_WIDTH;
    }
    // With enough row blocks to go round, each is packed by one thread only.
    if blocks.is_multiple_of(threads) || blocks >= 8 * threads {
        return units * PANEL_WIDTH;
    }
    let finish_time = |width: &usize| (blocks * units.div_ceil(*width)).div_ceil(threads) * width;
    [4, 3, 2, 1].into_iter().min_by_key(finish_time).unwrap_or(1) * PANEL_WIDTH
}
