//! Copies operands into the order and form in which the inner loops read them.

use std::ops::Range;

use super::{Matrix, Product};
use crate::Format;
use crate::mac::Factor;
use crate::memory::Floats;
use crate::simd::{Lanes, MOST_LANES, Vector};

/// Terms per pass over a tile. Short passes keep the bounds of the chip's forms small.
pub const DEPTH: usize = 64;
/// The floats in a cache line.
const LINE: usize = 16;
/// Vectors across a strip of the right matrix.
pub const ACROSS: usize = 2;

/// The left matrix in stretches of [`DEPTH`] terms, padded with zeros.
#[derive(Default)]
pub struct Left {
    key: Option<usize>,
    /// The values; for the chip, their [`Factor::nudged`].
    pub values: Floats,
    /// For the chip, each value's [`Factor::threshold`].
    pub thresholds: Floats,
    /// For the chip, the length of each stretch as a vector.
    pub norms: Floats,
}

#[derive(Default)]
pub struct Packing {
    pub left: Left,
    pub strips: Floats,
    pub sums: Floats,
    pub bounds: Floats,
}

impl Packing {
    /// Keys mean nothing outside their job.
    pub fn forget(&mut self) {
        self.left.key = None;
    }

    /// Makes room for an fp32 left matrix now, so that smaller ones never allocate.
    pub fn reserve(&mut self, rows: usize, depth: usize) {
        self.left.values.first(rows * depth.next_multiple_of(DEPTH));
    }
}

impl Left {
    /// Stretch `pass` of `row` goes to position `place(row, pass)`.
    #[inline(always)]
    pub fn pack<L: Lanes, const CHIP: bool>(
        &mut self,
        l: L,
        product: Product<'_>,
        place: impl Fn(usize, usize) -> usize,
    ) {
        if product.left_key.is_some() && self.key == product.left_key {
            return;
        }
        self.key = product.left_key;
        let (left, passes) = (product.left, product.left.columns.div_ceil(DEPTH));
        let (stretches, for_chip) = (left.rows * passes, usize::from(CHIP));
        let values = self.values.first(stretches * DEPTH).as_chunks_mut::<DEPTH>().0;
        let thresholds = self.thresholds.first(for_chip * stretches * DEPTH).as_chunks_mut::<DEPTH>().0;
        let norms = self.norms.first(for_chip * stretches);
        let is_transposed = product.gather.is_none() && left.row_stride == 1 && left.column_stride != 1;
        let turned_rows = if is_transposed { left.rows / LINE * LINE } else { 0 };
        let turned = left.with_rows(0..turned_rows);
        match left.elements.format {
            _ if turned_rows == 0 => {}
            Format::F32 => turn(l, turned, Format::F32, values, &place),
            format => turn(l, turned, format, values, &place),
        }
        for row in 0..left.rows {
            let run = left.row(row);
            for pass in 0..passes {
                let (at, mut squares) = (place(row, pass), Vector::splat(l, 0.0));
                let stretch = &mut values[at];
                match product.gather {
                    Some(gather) => gather.copy_to(l, left.elements, row, pass * DEPTH, stretch),
                    None if row < turned_rows => {}
                    None => run.copy_to(l, pass * DEPTH, stretch),
                }
                if CHIP {
                    for (values, thresholds) in
                        values[at].chunks_exact_mut(L::N).zip(thresholds[at].chunks_exact_mut(L::N))
                    {
                        let x = Vector::load(l, values);
                        let factor = Factor::new(x);
                        factor.nudged.store(values);
                        factor.threshold.store(thresholds);
                        squares = squares.add_product(x, x);
                    }
                    norms[at] = squares.sum().sqrt();
                }
            }
        }
    }
}

/// Fills the stretches of a matrix whose columns are contiguous, as in a weight's gradient. It goes by squares
/// of whole lines, since lines that lie this far apart do not stay in the cache.
#[inline(always)]
fn turn<L: Lanes>(
    l: L,
    left: Matrix<'_>,
    format: Format,
    values: &mut [[f32; DEPTH]],
    place: &impl Fn(usize, usize) -> usize,
) {
    let (zero, size) = (Vector::splat(l, 0.0).1, format.size());
    let mut square = [zero; MOST_LANES];
    for left_edge in (0..left.columns.next_multiple_of(DEPTH)).step_by(LINE) {
        for top in (0..left.rows).step_by(LINE) {
            for part in 0..(LINE / L::N).pow(2) {
                let (first, row) =
                    (left_edge + part / (LINE / L::N) * L::N, top + part % (LINE / L::N) * L::N);
                for (column, vector) in (first..).zip(&mut square[..L::N]) {
                    let start = (column * left.column_stride + row) * size;
                    *vector = match column < left.columns {
                        true => Vector::widen(l, format, &left.elements.bytes[start..start + L::N * size]).1,
                        false => zero,
                    };
                }
                l.transpose(&mut square);
                for (lane, &vector) in square[..L::N].iter().enumerate() {
                    let stretch = &mut values[place(row + lane, first / DEPTH)];
                    Vector(l, vector).store(&mut stretch[first % DEPTH..][..L::N]);
                }
            }
        }
    }
}

/// Fills a strip with these rows and columns of the right matrix. To their right are zeros, or the last
/// column again. For compressed weights `out` has room for a multiple of [`DEPTH`] rows.
#[inline(always)]
pub fn pack_strip<L: Lanes, const CHIP: bool>(
    l: L,
    product: Product<'_>,
    [rows, columns]: [Range<usize>; 2],
    out: &mut [f32],
) {
    if let Some(weights) = product.compressed {
        return weights.with_rows(columns).pack::<L, CHIP>(l, rows, out);
    }
    let part = product.right.with_rows(rows).with_columns(columns);
    match part.elements.format {
        Format::F32 => pack_part(l, part, Format::F32, out),
        Format::F16 => pack_part(l, part, Format::F16, out),
        Format::Bf16 => pack_part(l, part, Format::Bf16, out),
    }
}

#[inline(always)]
fn pack_part<L: Lanes>(l: L, part: Matrix<'_>, format: Format, out: &mut [f32]) {
    let (width, size, bytes) = (ACROSS * L::N, format.size(), part.elements.bytes);
    let mut done = 0;
    if part.column_stride == 1 && part.columns == width {
        for (k, out) in out[..part.rows * width].chunks_exact_mut(width).enumerate() {
            let row = &bytes[k * part.row_stride * size..][..width * size];
            for index in 0..ACROSS {
                Vector::widen(l, format, &row[index * L::N * size..]).store(&mut out[index * L::N..]);
            }
        }
        return;
    }
    // Contiguous columns, as those of transposed weights are, go by squares.
    if part.row_stride == 1 {
        done = part.rows / L::N * L::N;
        let mut square = [Vector::splat(l, 0.0).1; MOST_LANES];
        for column in (0..width).step_by(L::N) {
            // Past the last column the last is read again.
            let mut sources: [&[u8]; MOST_LANES] = [&[]; MOST_LANES];
            for (lane, source) in sources[..L::N].iter_mut().enumerate() {
                *source = &bytes[(column + lane).min(part.columns - 1) * part.column_stride * size..]
                    [..done * size];
            }
            for (index, out) in out[..done * width].chunks_exact_mut(L::N * width).enumerate() {
                let span = index * L::N * size..(index + 1) * L::N * size;
                for (vector, source) in square[..L::N].iter_mut().zip(&sources) {
                    // SAFETY: each source has `done` values, and `out` is one of `done / L::N` chunks.
                    *vector = Vector::widen(l, format, unsafe { source.get_unchecked(span.clone()) }).1;
                }
                l.transpose(&mut square);
                let out = &mut out[column..][..(L::N - 1) * width + L::N];
                for (lane, &vector) in square[..L::N].iter().enumerate() {
                    Vector(l, vector).store(&mut out[lane * width..][..L::N]);
                }
            }
        }
    }
    for (k, out) in out.chunks_exact_mut(width).enumerate().take(part.rows).skip(done) {
        part.row(k).copy_to(l, 0, out);
    }
}
