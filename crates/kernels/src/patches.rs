//! Sliding windows over an image whose channels are contiguous: convolution and pooling. No matrix of
//! patches is ever built.

use crate::matmul::{self, Matrix, PANEL_WIDTH, Product, piece};
use crate::memory::Shared;
use crate::simd::{Lanes, Run, Vector, with_lanes};
use crate::{Arithmetic, Elements, Pool, View};

/// The patch of position `p` is the runs of `run_len` elements at `positions[p] + runs[r]`.
#[derive(Clone, Debug)]
pub struct Patches {
    pub positions: Vec<usize>,
    pub runs: Vec<usize>,
    pub run_len: usize,
}

/// Some of the patches as the rows of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct Gather<'a> {
    patches: &'a Patches,
    first: usize,
}

impl Gather<'_> {
    #[inline(always)]
    pub fn offset(self, row: usize, column: usize) -> usize {
        let Patches { positions, runs, run_len } = self.patches;
        positions[self.first + row] + runs[column / run_len] + column % run_len
    }

    /// Fills `out` from `column` of a row on, with zeros past its end.
    #[inline(always)]
    pub fn copy_to<L: Lanes>(
        self,
        l: L,
        image: Elements<'_>,
        row: usize,
        column: usize,
        mut out: &mut [f32],
    ) {
        let Patches { positions, runs, run_len } = self.patches;
        let mut within = column % run_len;
        for run in &runs[column / run_len..] {
            let (elements, len) =
                (image.skip(positions[self.first + row] + run + within), out.len().min(run_len - within));
            let (now, later) = out.split_at_mut(len);
            match now.len().is_multiple_of(L::N) {
                true => Run { elements, stride: 1, len }.copy_to(l, 0, now),
                false => bytemuck::cast_slice_mut(now).copy_from_slice(&elements.bytes[..4 * len]),
            }
            if later.is_empty() {
                return;
            }
            (out, within) = (later, 0);
        }
        out.fill(0.0);
    }
}

/// What is done to a convolution's sums while they are still in the cache.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// One for each filter.
    pub bias: Option<&'a [f32]>,
    /// Laid out like the result.
    pub residual: Option<&'a [f32]>,
    pub clamp: Option<[f32; 2]>,
}

/// Multiplies each patch of an fp32 image by `filters`, which has a column for each. Filters with a third
/// axis are in panels: `[columns / PANEL_WIDTH, rows, PANEL_WIDTH]`, dense and in fp32.
pub fn convolve(
    pool: &mut Pool,
    arithmetic: Arithmetic,
    (image, patches): (&[f32], &Patches),
    filters: View<'_>,
    epilogue: Epilogue<'_>,
    out: &mut [f32],
) {
    let (first, in_panels) = (Matrix::of(filters, 0), filters.layout.shape.len() == 3);
    let (m, k, n) = (patches.positions.len(), first.rows, filters.layout.count() / first.rows);
    assert!(k == patches.runs.len() * patches.run_len && out.len() == m * n);
    let (height, simd, out) = (matmul::task_height(m), pool.simd, Shared::new(out));
    let width = matmul::task_width(m.div_ceil(height), m, k, n, pool.threads());
    let column_blocks = n.div_ceil(width);
    pool.run(m.div_ceil(height) * column_blocks, &|task, scratch| {
        let (rows, columns) = (piece(task / column_blocks, height, m), piece(task % column_blocks, width, n));
        let product = Product {
            left: Matrix {
                elements: image.into(),
                rows: rows.len(),
                columns: k,
                row_stride: 0,
                column_stride: 0,
            },
            gather: Some(Gather { patches, first: rows.start }),
            right: match in_panels {
                true => Matrix { columns: columns.len(), ..Matrix::of(filters, columns.start / PANEL_WIDTH) },
                false => first.with_columns(columns.clone()),
            },
            in_panels,
            compressed: None,
            read_after: epilogue.residual.map(|all| (all[rows.start * n + columns.start..].as_ptr(), n)),
            arithmetic,
            accumulate: false,
            left_key: Some(rows.start),
        };
        // SAFETY: each task has its own pair of row block and column block.
        let mut block = unsafe { out.block(n, rows.clone(), columns.clone()) };
        product.compute(simd, &mut scratch.packing, &mut block);
        with_lanes!(simd, |l| for row in rows.clone() {
            let bias = epilogue.bias.map(|bias| &bias[columns.clone()]);
            let residual = epilogue.residual.map(|residual| &residual[row * n..][columns.clone()]);
            finish_row(l, arithmetic, [bias, residual], epilogue.clamp, block.row(row - rows.start));
        });
    });
}

/// Each step rounds as the op that it stands for would.
#[inline(always)]
fn finish_row<L: Lanes>(
    l: L,
    arithmetic: Arithmetic,
    terms: [Option<&[f32]>; 2],
    clamp: Option<[f32; 2]>,
    row: &mut [f32],
) {
    let whole = row.len() / L::N * L::N;
    for term in terms.into_iter().flatten() {
        for (out, term) in row.chunks_exact_mut(L::N).zip(term.chunks_exact(L::N)) {
            (Vector::load(l, out) + Vector::load(l, term)).finish(arithmetic).store(out);
        }
        for (out, term) in row[whole..].iter_mut().zip(&term[whole..]) {
            *out = Vector::splat(l, *out + term).finish(arithmetic).to_array()[0];
        }
    }
    if let Some([low, high]) = clamp {
        // Written so that NaN stays.
        for out in row {
            let raised = if *out < low { low } else { *out };
            *out = if raised > high { high } else { raised };
        }
    }
}

/// How the runs of a patch are combined, channel by channel.
#[derive(Clone, Copy)]
pub enum Fold<'a> {
    Max,
    Sum,
    /// A sum with a weight for each run and channel: a depthwise convolution.
    Weighted(&'a [f32]),
}

/// Gives a run's length of channels for each position, in fp32.
pub fn fold_patches(pool: &mut Pool, fold: Fold<'_>, (image, patches): (&[f32], &Patches), out: &mut [f32]) {
    let (channels, count) = (patches.run_len, patches.positions.len());
    assert_eq!(out.len(), count * channels);
    let (share, simd, out) = (count.div_ceil(pool.threads()), pool.simd, Shared::new(out));
    pool.run(count.div_ceil(share), &|task, _| {
        with_lanes!(simd, |l| for position in piece(task, share, count) {
            // SAFETY: each task has its own positions.
            let out = unsafe { out.part(position * channels, channels) };
            for start in (0..channels).step_by(l.count()) {
                let mut total =
                    Vector::splat(l, if matches!(fold, Fold::Max) { f32::NEG_INFINITY } else { 0.0 });
                for (index, run) in patches.runs.iter().enumerate() {
                    let x = Run::from(&image[patches.positions[position] + run..][..channels])
                        .load(l, start, 0.0);
                    total = match fold {
                        Fold::Max => total.max_or_nan(x),
                        Fold::Sum => total + x,
                        Fold::Weighted(weights) => total.add_product(
                            x,
                            Run::from(&weights[index * channels..][..channels]).load(l, start, 0.0),
                        ),
                    };
                }
                total.store(&mut out[start..]);
            }
        })
    });
}
