//! Columns of weights as the dot products read them: in chunks, which are decoded in registers.

use crate::Format;
use crate::simd::{Halves, Lanes, Vector};

/// The weights in a chunk.
pub const CHUNK: usize = 32;
/// The most vectors that they fill.
pub const VECTORS: usize = CHUNK / 4;

/// The weights of one column, of which `BYTES` hold a [`CHUNK`].
pub trait Column<const BYTES: usize>: Copy {
    fn bytes(&self) -> &[u8];
    /// One of a chunk's vectors, without the scale.
    fn vector<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize) -> Vector<L>;
    /// Two of them as the chip has them.
    fn halves<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize) -> Halves<L>;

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
                l.stream_past(chunk.as_ptr().wrapping_add(64 * line));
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
    fn halves<L: Lanes>(self, l: L, chunk: &[u8; BYTES], index: usize) -> Halves<L> {
        match self.format {
            Format::F16 => Halves::load(l, &chunk[index * Halves::<L>::BYTES..]),
            _ => Halves::narrow(self.vector(l, chunk, 2 * index), self.vector(l, chunk, 2 * index + 1)),
        }
    }
}
