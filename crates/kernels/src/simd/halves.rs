//! Vectors of fp16 values. They have twice the lanes of a [`Vector`], so comparing costs half as much.

use rten_simd::Simd;
use rten_simd::ops::{BitOps, Extend, MaskOps, NarrowSaturate, NumOps};

use super::{Lanes, Vector};

/// It is compared as signed integers, which orders magnitudes by their value, with NaN last.
#[derive(Clone, Copy)]
pub(crate) struct Halves<L: Lanes>(L, L::I16);

impl<L: Lanes> Halves<L> {
    pub const BYTES: usize = 4 * L::N;

    #[inline(always)]
    pub fn zero(l: L) -> Self {
        Self(l, l.i16().zero())
    }

    #[inline(always)]
    pub fn splat(l: L, bytes: [u8; 2]) -> Self {
        Self(l, l.i16().splat(i16::from_le_bytes(bytes)))
    }

    #[inline(always)]
    pub fn load(l: L, bytes: &[u8]) -> Self {
        // SAFETY: the slice has the bytes of a whole vector, and the load takes any alignment.
        Self(l, unsafe { bytes[..Self::BYTES].as_ptr().cast::<L::I16>().read_unaligned() })
    }

    #[inline(always)]
    pub fn store(self, out: &mut [u8]) {
        // SAFETY: the slice has room for a whole vector, and the store takes any alignment.
        unsafe { out[..Self::BYTES].as_mut_ptr().cast::<L::I16>().write_unaligned(self.1) }
    }

    /// Rounds to the nearest, ties to even.
    #[inline(always)]
    pub fn narrow(low: Vector<L>, high: Vector<L>) -> Self {
        Self(low.0, low.0.f32().narrow_saturate(low.1, high.1).reinterpret_cast())
    }

    #[inline(always)]
    pub fn widen(self) -> [Vector<L>; 2] {
        let (l, halves) = (self.0, self.1.reinterpret_cast());
        [Vector(l, l.f16().extend_low(halves)), Vector(l, l.f16().extend_high(halves))]
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        let ops = self.0.i16();
        Self(self.0, ops.and(self.1, ops.splat(i16::MAX)))
    }

    /// The next magnitude down. That below zero is NaN, and every magnitude exceeds it.
    #[inline(always)]
    pub fn below(self) -> Self {
        let ops = self.0.i16();
        Self(self.0, ops.sub(self.1, ops.one()))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max_i16(self.1, other.1))
    }

    #[inline(always)]
    pub fn any_exceeds(self, limit: Self) -> bool {
        self.0.m16().any(self.0.i16().gt(self.1, limit.1))
    }

    /// Zero where the magnitude does not exceed `floor`.
    #[inline(always)]
    pub fn where_above(self, floor: Self) -> Self {
        let ops = self.0.i16();
        Self(self.0, ops.select(self.1, ops.zero(), ops.gt(self.abs().1, floor.1)))
    }
}
