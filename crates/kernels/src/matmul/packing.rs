//! Copies operands into the order and form in which the inner loops read them.

use super::{Matrix, PANEL_WIDTH, Product};
use crate::mac::Factor;
use crate::memory::Floats;
use crate::simd::{Lanes, MOST_LANES, Vector};
use crate::{Elements, Format};

/// Terms per pass over a tile. Short passes keep the bound of the chip's fast form small.
pub const DEPTH: usize = 64;
/// The same in fp32, where a longer pass spares loads and stores of the sums.
pub const LONG_DEPTH: usize = 128;
/// Vectors across a panel.
pub const ACROSS: usize = 2;

/// One pass's rows of the right matrix, [`ACROSS`] vectors wide.
#[repr(align(64))]
pub struct Panel(pub [f32; LONG_DEPTH * ACROSS * MOST_LANES]);

impl Default for Panel {
    fn default() -> Self {
        Self([0.0; LONG_DEPTH * ACROSS * MOST_LANES])
    }
}

/// The left matrix in stretches of one pass, padded with zeros to a multiple of [`DEPTH`].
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
    pub panel: Panel,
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
        self.left.values.first(rows * depth.next_multiple_of(LONG_DEPTH));
    }
}

impl Left {
    /// Stretch `pass` of `row` goes to position `place(row, pass)`.
    #[inline(always)]
    pub fn pack<L: Lanes, const CHIP: bool, const STRETCH: usize>(
        &mut self,
        l: L,
        product: Product<'_>,
        place: impl Fn(usize, usize) -> usize,
    ) {
        if product.left_key.is_some() && self.key == product.left_key {
            return;
        }
        self.key = product.left_key;
        let (left, passes) = (product.left, product.left.columns.div_ceil(STRETCH));
        let (stretches, for_chip) = (left.rows * passes, usize::from(CHIP));
        let values = self.values.first(stretches * STRETCH).as_chunks_mut::<STRETCH>().0;
        let thresholds = self.thresholds.first(for_chip * stretches * STRETCH).as_chunks_mut::<STRETCH>().0;
        let norms = self.norms.first(for_chip * stretches);
        let is_transposed = product.gather.is_none() && left.row_stride == 1 && left.column_stride != 1;
        let turned_rows = if is_transposed { left.rows / L::N * L::N } else { 0 };
        turn(l, left.with_rows(0..turned_rows), values, &place);
        for row in 0..left.rows {
            let run = left.row(row);
            for pass in 0..passes {
                let (at, mut squares) = (place(row, pass), Vector::splat(l, 0.0));
                let filled = (left.columns - pass * STRETCH).next_multiple_of(DEPTH).min(STRETCH);
                let stretch = &mut values[at][..filled];
                match product.gather {
                    Some(gather) => gather.copy_to(l, left.elements, row, pass * STRETCH, stretch),
                    None if row < turned_rows => {}
                    None => run.copy_to(l, pass * STRETCH, stretch),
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

/// Fills the stretches of a matrix whose columns are contiguous, as in a weight's gradient, by squares.
#[inline(always)]
fn turn<L: Lanes, const STRETCH: usize>(
    l: L,
    left: Matrix<'_>,
    values: &mut [[f32; STRETCH]],
    place: &impl Fn(usize, usize) -> usize,
) {
    let (zero, Elements { format, bytes }) = (Vector::splat(l, 0.0).1, left.elements);
    let mut square = [zero; MOST_LANES];
    for first in (0..left.columns.next_multiple_of(DEPTH)).step_by(L::N) {
        for row in (0..left.rows).step_by(L::N) {
            for (column, vector) in (first..).zip(&mut square[..L::N]) {
                let start = (column * left.column_stride + row) * format.size();
                *vector =
                    if column < left.columns { Vector::widen(l, format, &bytes[start..]).1 } else { zero };
            }
            l.transpose(&mut square);
            for (lane, &vector) in square[..L::N].iter().enumerate() {
                Vector(l, vector).store(&mut values[place(row + lane, first / STRETCH)][first % STRETCH..]);
            }
        }
    }
}

impl Panel {
    /// Fills the first `part.rows` rows, with zeros to the right of `part`.
    #[inline(always)]
    pub fn pack<L: Lanes>(&mut self, l: L, part: Matrix<'_>) {
        let width = ACROSS * L::N;
        let whole = part.columns == width && part.row_stride == 1 && part.rows.is_multiple_of(L::N);
        match part.elements.format {
            Format::F32 if whole => self.pack_columns(l, part, Format::F32),
            Format::F16 if whole => self.pack_columns(l, part, Format::F16),
            Format::Bf16 if whole => self.pack_columns(l, part, Format::Bf16),
            _ => {
                for (k, out) in self.0.chunks_exact_mut(width).take(part.rows).enumerate() {
                    part.row(k).copy_to(l, 0, out);
                }
            }
        }
    }

    /// For a whole panel whose columns are contiguous, as those of transposed weights are.
    #[inline(always)]
    fn pack_columns<L: Lanes>(&mut self, l: L, part: Matrix<'_>, format: Format) {
        let width = ACROSS * L::N;
        let mut square = [Vector::splat(l, 0.0).1; MOST_LANES];
        for column in (0..width).step_by(L::N) {
            for k in (0..part.rows).step_by(L::N) {
                for (lane, vector) in square[..L::N].iter_mut().enumerate() {
                    let start = ((column + lane) * part.column_stride + k) * format.size();
                    *vector = Vector::widen(l, format, &part.elements.bytes[start..]).1;
                }
                l.transpose(&mut square);
                let out = &mut self.0[k * width + column..][..(L::N - 1) * width + L::N];
                for (lane, &vector) in square[..L::N].iter().enumerate() {
                    Vector(l, vector).store(&mut out[lane * width..]);
                }
            }
        }
    }

    #[inline(always)]
    pub fn weights<L: Lanes>(&self, depth: usize) -> Weights<'_> {
        Weights { values: &self.0, stride: ACROSS * L::N, depth }
    }
}

/// One pass's rows of [`ACROSS`] vectors: a packed panel, or part of one that was stored so.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub depth: usize,
}

impl<'a> Weights<'a> {
    #[inline(always)]
    pub fn rows<L: Lanes, const MOST: usize>(
        self,
        l: L,
    ) -> impl Iterator<Item = (usize, [Vector<L>; ACROSS])> + use<'a, L, MOST> {
        let (depth, width) = (self.depth.min(MOST), ACROSS * L::N);
        assert!(
            self.stride <= PANEL_WIDTH && depth.saturating_sub(1) * self.stride + width <= self.values.len()
        );
        (0..depth).map(
            #[inline(always)]
            move |k| {
                // SAFETY: the assertion covers the last row. A check here would slow the innermost loop.
                let row = unsafe { self.values.get_unchecked(k * self.stride..k * self.stride + width) };
                (k, [Vector::load(l, row), Vector::load(l, &row[L::N..])])
            },
        )
    }

    /// The length of the longest column; NaN if any entry is.
    #[inline(always)]
    pub fn norm<L: Lanes>(self, l: L) -> f32 {
        let mut squares = [Vector::splat(l, 0.0); ACROSS];
        for (_, row) in self.rows::<L, DEPTH>(l) {
            for (squares, w) in squares.iter_mut().zip(row) {
                *squares = squares.add_product(w, w);
            }
        }
        // Among floats without a sign, the order of the bits is that of the values, with NaN last.
        let longest = squares[0].max_or_nan(squares[1]).abs().to_array().map(f32::to_bits).into_iter().max();
        f32::from_bits(longest.unwrap_or(0)).sqrt()
    }
}
