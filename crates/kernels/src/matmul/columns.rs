//! Columns of weights as the dot products read them: in chunks, which are decoded in registers.

use crate::Format;
use crate::simd::{Halves, Lanes, Vector, stream_past};

/// The weights in a chunk.
pub const CHUNK: usize = 32;
/// The most vectors that they fill.
pub const VECTORS: usize = CHUNK / 4;

/// For each place in a chunk, which weights have their products dropped.
#[derive(Clone, Copy)]
pub struct Drops<'a> {
    /// Those below these.
    pub thresholds: &'a [f32; CHUNK],
    /// The same in fp16: those up to these.
    pub floors: &'a [u8; 2 * CHUNK],
}

impl Drops<'_> {
    #[inline(always)]
    pub fn applied<L: Lanes>(self, l: L, weights: Halves<L>, index: usize) -> [Vector<L>; 2] {
        weights.where_above(Halves::load(l, &self.floors[index * Halves::<L>::BYTES..])).widen()
    }
}

/// The weights of one column, of which `BYTES` hold a [`CHUNK`].
pub trait Column<const BYTES: usize>: Copy {
    fn bytes(&self) -> &[u8];
    /// One of a chunk's vectors, without the scale.
    fn vector<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize) -> Vector<L>;
    /// Two of them as the chip has them, with zeros where the product is dropped.
    fn kept<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize, drops: Drops<'_>) -> [Vector<L>; 2];

    #[inline(always)]
    fn scale(self) -> f32 {
        1.0
    }

    /// Shows `visit` each chunk with its partner in `beside`. Zero bytes fill the last, and give finite weights.
    #[inline(always)]
    fn each_chunk<L: Lanes, T>(
        self,
        l: L,
        mut beside: impl Iterator<Item = T>,
        mut visit: impl FnMut(&[u8; BYTES], T),
    ) {
        let (whole, rest) = self.bytes().as_chunks();
        for (chunk, partner) in whole.iter().zip(&mut beside) {
            for line in 0..BYTES.div_ceil(64) {
                stream_past(l, chunk.as_ptr().wrapping_add(64 * line));
            }
            visit(chunk, partner);
        }
        if !rest.is_empty() {
            visit(&padded(rest), beside.next().expect("each chunk has a partner"));
        }
    }
}

#[inline(never)]
pub fn padded<const BYTES: usize>(rest: &[u8]) -> [u8; BYTES] {
    let mut chunk = [0; BYTES];
    chunk[..rest.len()].copy_from_slice(rest);
    chunk
}

/// The order in which a product's columns are read: in turns from several stretches of memory.
#[derive(Clone, Copy)]
pub struct Turns {
    /// The columns in a stretch. Those after the last stretch are read in order.
    stretch: usize,
}

impl Turns {
    #[inline(always)]
    pub fn new<L: Lanes>(columns: usize, column_bytes: usize) -> Self {
        // In fewer bytes, getting each stream going costs more than it gains.
        const SHORTEST: usize = 1 << 16;
        let stretch = columns / L::TUNING.streams;
        Self { stretch: if stretch * column_bytes >= SHORTEST { stretch } else { 0 } }
    }

    #[inline(always)]
    pub fn column<L: Lanes>(self, turn: usize) -> usize {
        if turn < self.stretch * L::TUNING.streams {
            turn % L::TUNING.streams * self.stretch + turn / L::TUNING.streams
        } else {
            turn
        }
    }

    /// Puts the results of `count` turns, from `first` on, into their columns of a row.
    #[inline(always)]
    pub fn store<L: Lanes>(self, results: Vector<L>, [first, count]: [usize; 2], row: &mut [f32]) {
        if L::TUNING.streams == 1 || self.stretch == 0 {
            return results.store(&mut row[first..first + count]);
        }
        for (turn, result) in (first..first + count).zip(results.to_array()) {
            row[self.column::<L>(turn)] = result;
        }
    }
}

#[derive(Clone, Copy)]
pub struct Plain<'a> {
    pub format: Format,
    pub bytes: &'a [u8],
}

impl<const BYTES: usize> Column<BYTES> for Plain<'_> {
    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        self.bytes
    }

    #[inline(always)]
    fn vector<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize) -> Vector<L> {
        Vector::widen(l, self.format, &chunk[index * L::N * BYTES / CHUNK..])
    }

    #[inline(always)]
    fn kept<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize, drops: Drops<'_>) -> [Vector<L>; 2] {
        drops.applied(l, self.halves(l, chunk, index), index)
    }
}

impl Plain<'_> {
    /// Two of a chunk's vectors in fp16.
    #[inline(always)]
    pub fn halves<L: Lanes, const BYTES: usize>(self, l: L, chunk: &[u8; BYTES], index: usize) -> Halves<L> {
        match self.format {
            Format::F16 => Halves::load(l, &chunk[index * Halves::<L>::BYTES..]),
            _ => Halves::narrow(self.vector(l, chunk, 2 * index), self.vector(l, chunk, 2 * index + 1)),
        }
    }
}
