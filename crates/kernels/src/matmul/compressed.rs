//! Products with int8 or 4-bit weights, which are widened in registers and never in memory.

use std::ops::Range;

use half::f16;

use super::Product;
use super::dots::{ABREAST, LOOKAHEAD, Partial, Row, add_lanes};
use super::packing::{ACROSS, DEPTH, Packing, Panel};
use crate::mac::{self, FAST_BOUND, WIDE_BOUND};
use crate::memory::Block;
use crate::simd::{Ints, Lanes, MOST_LANES, Simd, Vector, with_lanes};
use crate::{Arithmetic, Format};

/// Weights that are widened at once.
const CHUNK: usize = 32;

#[derive(Clone, Copy)]
pub enum Codec<'a> {
    /// Signed bytes, times a scale for each row.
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
    whole: &'a [[u8; BYTES]],
    rest: &'a [u8],
    scale: f32,
    table: &'a [[u8; 16]; 2],
}

impl<const BYTES: usize> Channel<'_, BYTES> {
    /// Past the end of the row the codes are zeros.
    #[inline(always)]
    fn chunk(&self, index: usize) -> [u8; BYTES] {
        match self.whole.get(index) {
            Some(codes) => *codes,
            None => padded(self.rest),
        }
    }

    /// Shows `visit` each vector of a chunk with its offset. Outside the chip, the scale is left out.
    #[inline(always)]
    fn widen<L: Lanes, const CHIP: bool>(
        &self,
        l: L,
        codes: &[u8; BYTES],
        mut visit: impl FnMut(usize, Vector<L>),
    ) {
        let halves =
            if BYTES == CHUNK { [0; 2 * CHUNK] } else { l.look_up(self.table, &codes.as_chunks().0[0]) };
        for vector in 0..CHUNK / L::N {
            let at = vector * L::N;
            let weights = match (BYTES, CHIP) {
                (CHUNK, false) => Vector(l, l.load_i8(&codes[at..])),
                (CHUNK, true) => {
                    let exact = Vector(l, l.load_i8(&codes[at..])) * Vector::splat(l, self.scale);
                    Vector(l, l.round_to_f16(exact.1))
                }
                _ => Vector::widen(l, Format::F16, &halves[2 * at..]),
            };
            visit(at, weights);
        }
    }
}

#[inline(never)]
fn padded<const BYTES: usize>(rest: &[u8]) -> [u8; BYTES] {
    std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0))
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
        let (whole, rest) = self.codes[row * length..][..length].as_chunks();
        match self.codec {
            Codec::Scales(scales) => Channel { whole, rest, scale: scales[row], table: &[[0; 16]; 2] },
            Codec::Table(table) => Channel { whole, rest, scale: 1.0, table },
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
        let (columns, passes) = (product.right.columns, self.depth.div_ceil(DEPTH));
        packing.left.pack::<L, CHIP, DEPTH>(l, product, |row, pass| row * passes + pass);
        let mut sums = [Vector::splat(l, 0.0).1; MOST_LANES];
        for first in (0..columns).step_by(L::N) {
            let count = L::N.min(columns - first);
            for row in 0..product.left.rows {
                let packed = row * passes * DEPTH..(row + 1) * passes * DEPTH;
                let values = &packing.left.values[packed.clone()];
                let x =
                    Row { values, thresholds: if CHIP { &packing.left.thresholds[packed] } else { values } };
                let mut doubtful = 0u32;
                for group in (0..count).step_by(ABREAST) {
                    // Past the last column the last is read again, and the result ignored.
                    let mut channels = [self.channel::<BYTES>(first + group); ABREAST];
                    for (index, channel) in channels.iter_mut().enumerate().skip(1) {
                        *channel = self.channel(first + (group + index).min(count - 1));
                    }
                    let partials = stream::<L, CHIP, BYTES>(l, x, &channels);
                    for index in 0..ABREAST {
                        let (sum, is_safe) =
                            lane_sums::<L, CHIP, BYTES>(l, x, &channels[index], partials[index]);
                        sums[group + index] = sum.1;
                        doubtful |= u32::from(!is_safe) << (group + index);
                    }
                }
                let out = &mut out.row(row)[first..first + count];
                add_lanes::<L, CHIP>(l, sums).store(out);
                for column in (0..count).filter(|column| CHIP && doubtful >> column & 1 == 1) {
                    out[column] = product.by_definition(row, first + column);
                }
            }
        }
    }

    /// Fills the panel with the `terms` of these rows, which start on a [`CHUNK`].
    #[inline(always)]
    pub(super) fn pack<L: Lanes, const CHIP: bool>(self, l: L, terms: Range<usize>, panel: &mut Panel) {
        match self.codec {
            Codec::Scales(_) => self.pack_as::<L, CHIP, 32>(l, terms, panel),
            Codec::Table(_) => self.pack_as::<L, CHIP, 16>(l, terms, panel),
        }
    }

    #[inline(always)]
    fn pack_as<L: Lanes, const CHIP: bool, const BYTES: usize>(
        self,
        l: L,
        terms: Range<usize>,
        panel: &mut Panel,
    ) {
        let (width, last) = (ACROSS * L::N, self.rows() - 1);
        let mut squares = [[Vector::splat(l, 0.0).1; MOST_LANES]; CHUNK / 4];
        for column in (0..width).step_by(L::N) {
            for chunk in terms.start / CHUNK..terms.end.div_ceil(CHUNK) {
                #[allow(clippy::needless_range_loop, reason = "it indexes each of the squares")]
                for lane in 0..L::N {
                    // Past the last row the last is read again, and the result ignored.
                    let channel = self.channel::<BYTES>((column + lane).min(last));
                    l.prefetch(channel.whole.as_ptr().wrapping_add(chunk + terms.len() / CHUNK).cast());
                    let scale = Vector::splat(l, channel.scale);
                    channel.widen::<L, CHIP>(
                        l,
                        &channel.chunk(chunk),
                        #[inline(always)]
                        |at, w| {
                            squares[at / L::N][lane] = if CHIP || BYTES != CHUNK { w } else { w * scale }.1
                        },
                    );
                }
                let out = &mut panel.0[(chunk * CHUNK - terms.start) * width..][..CHUNK * width];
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

#[inline(always)]
fn stream<L: Lanes, const CHIP: bool, const BYTES: usize>(
    l: L,
    x: Row<'_>,
    channels: &[Channel<'_, BYTES>; ABREAST],
) -> [Partial<L>; ABREAST] {
    let (zero, chunks) = (Vector::splat(l, 0.0), channels[0].whole.len());
    let mut partials = [Partial { sum: if CHIP { mac::fast_zero(l) } else { zero }, bound: zero }; ABREAST];
    let [a, b, c, d] = channels;
    let whole = [&a.whole[..chunks], &b.whole[..chunks], &c.whole[..chunks], &d.whole[..chunks]];
    // Memory is fastest when asked for in order, so that is how the rows further on are fetched.
    let ahead = d.rest.as_ptr().wrapping_add(LOOKAHEAD);
    #[allow(clippy::needless_range_loop, reason = "it indexes each of the rows")]
    for chunk in 0..chunks {
        for line in 0..ABREAST * BYTES / 64 {
            l.prefetch(ahead.wrapping_add(chunk * ABREAST * BYTES + line * 64));
        }
        for index in 0..ABREAST {
            add_chunk::<L, CHIP, BYTES>(
                l,
                x,
                chunk,
                (&channels[index], &whole[index][chunk]),
                &mut partials[index],
            );
        }
    }
    if a.rest.is_empty() {
        return partials;
    }
    // A copy, so that the loop above keeps its sums in registers.
    let mut finished = partials;
    l.enter(
        #[inline(always)]
        || {
            for (channel, partial) in channels.iter().zip(&mut finished) {
                add_chunk::<L, CHIP, BYTES>(l, x, chunks, (channel, &channel.chunk(chunks)), partial);
            }
        },
    );
    finished
}

#[inline(always)]
fn add_chunk<L: Lanes, const CHIP: bool, const BYTES: usize>(
    l: L,
    x: Row<'_>,
    chunk: usize,
    (channel, codes): (&Channel<'_, BYTES>, &[u8; BYTES]),
    partial: &mut Partial<L>,
) {
    let x = Row {
        values: &x.values[chunk * CHUNK..][..CHUNK],
        thresholds: &x.thresholds[chunk * CHUNK..][..CHUNK],
    };
    channel.widen::<L, CHIP>(
        l,
        codes,
        #[inline(always)]
        |at, w| partial.add::<CHIP>(x.factor(l, at), w),
    );
}

/// A vector whose lanes add up to the row's sum, and whether that sum is sure not to overflow.
#[inline(always)]
fn lane_sums<L: Lanes, const CHIP: bool, const BYTES: usize>(
    l: L,
    x: Row<'_>,
    channel: &Channel<'_, BYTES>,
    Partial { sum, bound }: Partial<L>,
) -> (Vector<L>, bool) {
    if !CHIP {
        return (sum * sum.all(channel.scale), true);
    }
    if bound.all(FAST_BOUND).at_least(bound).all() {
        return (mac::fast_steps(sum).as_floats(), true);
    }
    let steps = l.enter(
        #[inline(always)]
        || {
            let mut steps = Ints::splat(l, 0);
            for chunk in 0..channel.whole.len() + usize::from(!channel.rest.is_empty()) {
                channel.widen::<L, true>(
                    l,
                    &channel.chunk(chunk),
                    #[inline(always)]
                    |at, w| steps = x.factor(l, chunk * CHUNK + at).add_wide(steps, w),
                );
            }
            steps
        },
    );
    (steps.as_floats(), bound.sum() < WIDE_BOUND)
}
