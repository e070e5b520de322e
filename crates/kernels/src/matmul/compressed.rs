//! Products with int8 or 4-bit weights, which are widened in registers and never in memory.

use std::ops::Range;

use half::f16;

use super::Product;
use super::columns::{CHUNK, Column, Drops, padded};
use super::dots::multiply_columns;
use super::packing::{ACROSS, Packing};
use crate::memory::Block;
use crate::simd::{Halves, Lanes, MOST_LANES, Simd, Vector, with_lanes};
use crate::{Arithmetic, Format};

#[derive(Clone, Copy)]
pub enum Codec<'a> {
    /// Signed bytes, times a scale for each row. For the chip's arithmetic those are fp16 values below 512.
    Scales(&'a [f32]),
    /// Indices of 4 bits into finite fp16 values, given as their low bytes and their high bytes.
    Table(&'a [[u8; 16]; 2]),
}

/// A row of `depth` weights for each column of a product. Rows start on whole bytes.
#[derive(Clone, Copy)]
pub struct Compressed<'a> {
    pub codes: &'a [u8],
    pub depth: usize,
    pub codec: Codec<'a>,
}

/// One row. `BYTES` hold a [`CHUNK`] of it: 32 with scales, and 16 with a table.
#[derive(Clone, Copy)]
struct Channel<'a, const BYTES: usize> {
    codes: &'a [u8],
    scale: f32,
    table: &'a [[u8; 16]; 2],
}

impl<const BYTES: usize> Channel<'_, BYTES> {
    /// Codes times the scale, rounded to fp16. Adding 2^13 times the product leaves room for only its first 11 bits.
    #[inline(always)]
    fn rounded<L: Lanes>(self, codes: Vector<L>) -> Vector<L> {
        (codes * codes.all(8193.0 * self.scale)).add_product(codes, codes.all(-8192.0 * self.scale))
    }

    /// Past the end of the row the codes are zeros.
    #[inline(always)]
    fn chunk(&self, index: usize) -> [u8; BYTES] {
        let (whole, rest) = self.codes.as_chunks();
        match whole.get(index) {
            Some(codes) => *codes,
            None => padded(rest),
        }
    }
}

impl<const BYTES: usize> Column<BYTES> for Channel<'_, BYTES> {
    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        self.codes
    }

    #[inline(always)]
    fn vector<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize) -> Vector<L> {
        match BYTES {
            CHUNK => Vector(l, l.load_i8(&chunk.as_chunks().0[0], index)),
            _ => Vector::widen(
                l,
                Format::F16,
                &l.look_up(self.table, &chunk.as_chunks().0[0])[2 * index * L::N..],
            ),
        }
    }

    #[inline(always)]
    fn kept<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize, drops: Drops<'_>) -> [Vector<L>; 2] {
        if BYTES != CHUNK {
            let entries = l.look_up(self.table, &chunk.as_chunks().0[0]);
            return drops.applied(l, Halves::load(l, &entries[index * Halves::<L>::BYTES..]), index);
        }
        let mut pair = [Vector::splat(l, 0.0); 2];
        for (index, out) in (2 * index..).zip(&mut pair) {
            let w = self.rounded(self.vector(l, chunk, index));
            *out = Vector::load(l, &drops.thresholds[index * L::N..])
                .bits()
                .exceeds(w.abs().bits())
                .select(*out, w);
        }
        pair
    }

    #[inline(always)]
    fn scale(self) -> f32 {
        self.scale
    }
}

impl<'a> Compressed<'a> {
    #[inline(always)]
    fn row_bytes(self) -> usize {
        if matches!(self.codec, Codec::Scales(_)) { self.depth } else { self.depth / 2 }
    }

    pub(super) fn rows(self) -> usize {
        self.codes.len() / self.row_bytes()
    }

    #[inline(always)]
    pub(super) fn with_rows(self, rows: Range<usize>) -> Self {
        let codes = &self.codes[rows.start * self.row_bytes()..rows.end * self.row_bytes()];
        match self.codec {
            Codec::Scales(scales) => Self { codes, codec: Codec::Scales(&scales[rows]), ..self },
            Codec::Table(_) => Self { codes, ..self },
        }
    }

    /// One weight as the chip has it.
    pub(super) fn half(self, row: usize, k: usize) -> f32 {
        let at = row * self.depth + k;
        f32::from(match self.codec {
            Codec::Scales(scales) => f16::from_f32(f32::from(self.codes[at] as i8) * scales[row]),
            Codec::Table(planes) => {
                let index = usize::from(self.codes[at / 2] >> (at % 2 * 4) & 15);
                f16::from_le_bytes([planes[0][index], planes[1][index]])
            }
        })
    }

    #[inline(always)]
    fn channel<const BYTES: usize>(self, row: usize) -> Channel<'a, BYTES> {
        let length = self.depth * BYTES / CHUNK;
        let codes = &self.codes[row * length..][..length];
        match self.codec {
            Codec::Scales(scales) => Channel { codes, scale: scales[row], table: &[[0; 16]; 2] },
            Codec::Table(table) => Channel { codes, scale: 1.0, table },
        }
    }

    /// For a product with a few rows.
    pub(super) fn multiply(
        self,
        simd: Simd,
        product: Product<'_>,
        packing: &mut Packing,
        out: &mut Block<'_>,
    ) {
        match (self.codec, product.arithmetic) {
            (Codec::Scales(_), Arithmetic::Float) => {
                with_lanes!(simd, |l| self.dots::<_, false, 32>(l, product, packing, out))
            }
            (Codec::Scales(_), Arithmetic::Chip) => {
                with_lanes!(simd, |l| self.dots::<_, true, 32>(l, product, packing, out))
            }
            (Codec::Table(_), Arithmetic::Float) => {
                with_lanes!(simd, |l| self.dots::<_, false, 16>(l, product, packing, out))
            }
            (Codec::Table(_), Arithmetic::Chip) => {
                with_lanes!(simd, |l| self.dots::<_, true, 16>(l, product, packing, out))
            }
        }
    }

    #[inline(always)]
    fn dots<L: Lanes, const CHIP: bool, const BYTES: usize>(
        self,
        l: L,
        product: Product<'_>,
        packing: &mut Packing,
        out: &mut Block<'_>,
    ) {
        multiply_columns::<L, CHIP, BYTES, _>(
            l,
            product,
            packing,
            out,
            #[inline(always)]
            |row| self.channel::<BYTES>(row),
        );
    }

    /// Fills a strip with the `terms` of these rows, which start on a [`CHUNK`].
    #[inline(always)]
    pub(super) fn pack<L: Lanes, const CHIP: bool>(self, l: L, terms: Range<usize>, strip: &mut [f32]) {
        match self.codec {
            Codec::Scales(_) => self.pack_as::<L, CHIP, 32>(l, terms, strip),
            Codec::Table(_) => self.pack_as::<L, CHIP, 16>(l, terms, strip),
        }
    }

    #[inline(always)]
    fn pack_as<L: Lanes, const CHIP: bool, const BYTES: usize>(
        self,
        l: L,
        terms: Range<usize>,
        strip: &mut [f32],
    ) {
        let (width, last) = (ACROSS * L::N, self.rows() - 1);
        let mut squares = [[Vector::splat(l, 0.0).1; MOST_LANES]; CHUNK / 4];
        for column in (0..width).step_by(L::N) {
            for chunk in terms.start / CHUNK..terms.end.div_ceil(CHUNK) {
                for lane in 0..L::N {
                    // Past the last row the last is read again, and the result ignored.
                    let channel = self.channel::<BYTES>((column + lane).min(last));
                    l.prefetch(channel.codes.as_ptr().wrapping_add((chunk + terms.len() / CHUNK) * BYTES));
                    let (codes, scale) = (channel.chunk(chunk), Vector::splat(l, channel.scale));
                    for (index, square) in squares[..CHUNK / L::N].iter_mut().enumerate() {
                        let w = channel.vector(l, &codes, index);
                        square[lane] = match (BYTES, CHIP) {
                            (CHUNK, true) => channel.rounded(w).1,
                            (CHUNK, false) => (w * scale).1,
                            _ => w.1,
                        };
                    }
                }
                let out = &mut strip[(chunk * CHUNK - terms.start) * width..][..CHUNK * width];
                for (index, square) in squares[..CHUNK / L::N].iter().enumerate() {
                    let mut square = *square;
                    l.transpose(&mut square);
                    for (lane, &vector) in square[..L::N].iter().enumerate() {
                        Vector(l, vector).store(&mut out[(index * L::N + lane) * width + column..][..L::N]);
                    }
                }
            }
        }
    }
}
