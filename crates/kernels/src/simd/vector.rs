//! Vectors with operators, so that a kernel is written once and reads like scalar code.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

use rten_simd::ops::{BitOps, FloatOps, IntOps, MaskOps, NumOps, SignedIntOps, ToFloat};
use rten_simd::{Simd, SimdUnaryOp};

use super::{Lanes, MOST_LANES};
use crate::{Arithmetic, Elements, Format};

#[derive(Clone, Copy)]
pub(crate) struct Vector<L: Lanes>(pub L, pub L::F32);

#[derive(Clone, Copy)]
pub(crate) struct Ints<L: Lanes>(L, L::I32);

#[derive(Clone, Copy)]
pub(crate) struct Mask<L: Lanes>(L, L::M32);

macro_rules! operators {
    ($ty:ident $element:ident: $($operator:ident $method:ident $op:ident),*) => {$(
        impl<L: Lanes> $operator for $ty<L> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$element().$op(self.1, other.1))
            }
        }
    )*};
}

operators!(Vector f32: Add add add, Sub sub sub, Mul mul mul, Div div div, BitAnd bitand and, BitOr bitor or);
operators!(Ints i32: Add add add, Sub sub sub, BitAnd bitand and, BitOr bitor or);

impl<L: Lanes> Vector<L> {
    #[inline(always)]
    pub fn splat(l: L, value: f32) -> Self {
        Self(l, l.f32().splat(value))
    }

    /// The same number in every lane.
    #[inline(always)]
    pub fn all(self, value: f32) -> Self {
        Self::splat(self.0, value)
    }

    #[inline(always)]
    pub fn load(l: L, values: &[f32]) -> Self {
        Self::widen(l, Format::F32, bytemuck::cast_slice(values))
    }

    /// As many values as there are, then zeros.
    #[inline(always)]
    pub fn load_some(l: L, values: &[f32]) -> Self {
        if values.len() >= L::N {
            return Self::load(l, values);
        }
        let ops = l.f32();
        // SAFETY: the mask selects only lanes that lie in the slice.
        Self(l, unsafe { ops.load_ptr_mask(values.as_ptr(), ops.first_n_mask(values.len())) })
    }

    /// The first `L::N` values in `bytes`.
    #[inline(always)]
    pub fn widen(l: L, format: Format, bytes: &[u8]) -> Self {
        Self(
            l,
            match format {
                // SAFETY: the slice has the bytes of a whole vector, and the load takes any alignment.
                Format::F32 => unsafe { bytes[..4 * L::N].as_ptr().cast::<L::F32>().read_unaligned() },
                Format::F16 => l.load_f16(bytes),
                Format::Bf16 => l.load_bf16(bytes),
            },
        )
    }

    /// Writes as many lanes as fit.
    #[inline(always)]
    pub fn store(self, out: &mut [f32]) {
        let ops = self.0.f32();
        if out.len() >= L::N {
            // SAFETY: the slice has room for a whole vector.
            unsafe { ops.store_ptr(self.1, out.as_mut_ptr()) }
        } else {
            // SAFETY: the mask selects only lanes that lie in the slice.
            unsafe { ops.store_ptr_mask(self.1, out.as_mut_ptr(), ops.first_n_mask(out.len())) }
        }
    }

    /// The lanes, then zeros.
    #[inline(always)]
    pub fn to_array(self) -> [f32; MOST_LANES] {
        let mut lanes = [0.0; MOST_LANES];
        self.store(&mut lanes);
        lanes
    }

    /// Adds the lanes in an order that depends on the instruction set.
    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.f32().sum(self.1)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0, self.0.f32().abs(self.1))
    }

    /// Unspecified where a lane is NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, self.0.f32().max(self.1, other.1))
    }

    /// Unspecified where a lane is NaN.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self(self.0, self.0.f32().min(self.1, other.1))
    }

    /// The larger lane, or NaN if either is.
    #[inline(always)]
    pub fn max_or_nan(self, other: Self) -> Self {
        self.is_number().select(self.at_least(other).select(self, other), self)
    }

    #[inline(always)]
    pub fn min_or_nan(self, other: Self) -> Self {
        self.is_number().select(other.at_least(self).select(self, other), self)
    }

    /// NaN stays.
    #[inline(always)]
    pub fn clamped(self, low: Self, high: Self) -> Self {
        let raised = low.at_least(self).select(low, self);
        raised.at_least(high).select(high, raised)
    }

    /// The larger of this magnitude and that of `other`, or NaN if either is.
    #[inline(always)]
    pub fn max_magnitude(self, other: Self) -> Self {
        Ints(self.0, self.0.max_i32(self.bits().1, other.abs().bits().1)).as_floats()
    }

    /// That of any lane, or NaN if one is.
    #[inline(always)]
    pub fn largest_magnitude(self) -> f32 {
        f32::from_bits(self.abs().to_array().map(f32::to_bits).into_iter().max().unwrap_or(0))
    }

    #[inline(always)]
    pub fn at_least(self, other: Self) -> Mask<L> {
        Mask(self.0, self.0.f32().ge(self.1, other.1))
    }

    #[inline(always)]
    pub fn equals(self, other: Self) -> Mask<L> {
        Mask(self.0, self.0.f32().eq(self.1, other.1))
    }

    #[inline(always)]
    pub fn is_number(self) -> Mask<L> {
        self.equals(self)
    }

    /// `self + x * y` with one rounding.
    #[inline(always)]
    pub fn add_product(self, x: Self, y: Self) -> Self {
        Self(self.0, self.0.fused(x.1, y.1, self.1))
    }

    #[inline(always)]
    pub fn add_product_where(self, mask: Mask<L>, x: Self, y: Self) -> Self {
        Self(self.0, self.0.fused_where(mask.1, x.1, y.1, self.1))
    }

    #[inline(always)]
    pub fn apply(self, op: &impl SimdUnaryOp<f32>) -> Self {
        Self(self.0, op.eval(self.0, self.1))
    }

    /// Makes an fp32 result what `arithmetic` would give.
    #[inline(always)]
    pub fn finish(self, arithmetic: Arithmetic) -> Self {
        match arithmetic {
            Arithmetic::Float => self,
            Arithmetic::Chip => {
                // The lowest bit moves a tie away from zero, and nothing else. It makes NaN of infinity.
                let nudged = (self.bits() | Ints::splat(self.0, 1)).as_floats();
                let unbounded = self.is_number().select(self, self.all(0.0));
                nudged.is_number().select(nudged.to_nearest_f16() + self.all(0.0), unbounded)
            }
        }
    }

    /// Ties go to even.
    #[inline(always)]
    pub fn to_nearest_f16(self) -> Self {
        Self(self.0, self.0.round_to_f16(self.1))
    }

    /// For magnitudes below 2^31.
    #[inline(always)]
    pub fn floor(self) -> Self {
        let whole = self.truncate().to_floats();
        self.at_least(whole).select(whole, whole - self.all(1.0))
    }

    #[inline(always)]
    pub fn bits(self) -> Ints<L> {
        Ints(self.0, self.1.reinterpret_cast())
    }

    #[inline(always)]
    pub fn truncate(self) -> Ints<L> {
        Ints(self.0, self.0.f32().to_int_trunc(self.1))
    }
}

impl<L: Lanes> Ints<L> {
    #[inline(always)]
    pub fn splat(l: L, value: i32) -> Self {
        Self(l, l.i32().splat(value))
    }

    #[inline(always)]
    pub fn all(self, value: i32) -> Self {
        Self::splat(self.0, value)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0, self.0.i32().abs(self.1))
    }

    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self(self.0, self.0.min_i32(self.1, other.1))
    }

    #[inline(always)]
    pub fn shifted_left<const BITS: i32>(self) -> Self {
        Self(self.0, self.0.i32().shift_left::<BITS>(self.1))
    }

    /// Keeps the sign.
    #[inline(always)]
    pub fn shifted_right<const BITS: i32>(self) -> Self {
        Self(self.0, self.0.i32().shift_right::<BITS>(self.1))
    }

    /// The entries that the low five bits name.
    #[inline(always)]
    pub fn pick(self, table: &[f32; 32]) -> Vector<L> {
        Vector(self.0, self.0.pick(table, self.1))
    }

    #[inline(always)]
    pub fn exceeds(self, other: Self) -> Mask<L> {
        Mask(self.0, self.0.i32().gt(self.1, other.1))
    }

    /// The same bits.
    #[inline(always)]
    pub fn as_floats(self) -> Vector<L> {
        Vector(self.0, self.1.reinterpret_cast())
    }

    /// The same numbers.
    #[inline(always)]
    pub fn to_floats(self) -> Vector<L> {
        Vector(self.0, self.0.i32().to_float(self.1))
    }
}

impl<L: Lanes> Mask<L> {
    #[inline(always)]
    pub fn select(self, set: Vector<L>, clear: Vector<L>) -> Vector<L> {
        Vector(self.0, self.0.f32().select(set.1, clear.1, self.1))
    }

    #[inline(always)]
    pub fn select_ints(self, set: Ints<L>, clear: Ints<L>) -> Ints<L> {
        Ints(self.0, self.0.i32().select(set.1, clear.1, self.1))
    }

    /// A bit for each lane, from the lowest.
    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0.mask_bits(self.1).into()
    }

    #[inline(always)]
    pub fn all(self) -> bool {
        self.0.m32().all(self.1)
    }
}

#[inline(always)]
fn widen_all<L: Lanes>(l: L, format: Format, bytes: &[u8], out: &mut [f32]) {
    for (bytes, out) in bytes.chunks_exact(L::N * format.size()).zip(out.chunks_exact_mut(L::N)) {
        Vector::widen(l, format, bytes).store(out);
    }
}

/// Evenly spaced elements, such as a row of a view.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    pub elements: Elements<'a>,
    pub stride: usize,
    pub len: usize,
}

impl<'a> From<&'a [f32]> for Run<'a> {
    #[inline(always)]
    fn from(values: &'a [f32]) -> Self {
        Self { elements: values.into(), stride: 1, len: values.len() }
    }
}

impl<'a> Run<'a> {
    /// The run itself, if it is aligned fp32 without gaps.
    #[inline(always)]
    pub fn as_floats(self) -> Option<&'a [f32]> {
        let is_plain = self.stride == 1 && self.elements.format == Format::F32;
        if is_plain { bytemuck::try_cast_slice(&self.elements.bytes[..4 * self.len]).ok() } else { None }
    }

    #[inline(always)]
    pub fn get(self, position: usize) -> f32 {
        self.elements.get(position * self.stride)
    }

    /// The vector at `start`, with `filler` past the end of the run.
    #[inline(always)]
    pub fn load<L: Lanes>(self, l: L, start: usize, filler: f32) -> Vector<L> {
        let Elements { format, bytes } = self.elements;
        match (self.stride, start + L::N <= self.len) {
            (1, true) if format == Format::F32 => Vector::widen(l, Format::F32, &bytes[4 * start..]),
            (1, true) => Vector::widen(l, format, &bytes[2 * start..]),
            (1, false)
                if format == Format::F32 && start < self.len && bytes.as_ptr().cast::<f32>().is_aligned() =>
            {
                let values = bytemuck::cast_slice(&bytes[4 * start..4 * self.len]);
                Mask(l, l.f32().first_n_mask(values.len()))
                    .select(Vector::load_some(l, values), Vector::splat(l, filler))
            }
            (0, true) => Vector::splat(l, self.elements.get(0)),
            _ => Vector::load(l, &self.collect(start..self.len.min(start + L::N), filler)),
        }
    }

    /// Fills `out` from `start` on, with zeros past the end of the run.
    #[inline(always)]
    pub fn copy_to<L: Lanes>(self, l: L, start: usize, out: &mut [f32]) {
        let Elements { format, bytes } = self.elements;
        if self.stride != 1 || start + out.len() > self.len || !out.len().is_multiple_of(L::N) {
            for (index, out) in out.chunks_mut(L::N).enumerate() {
                let start = start + index * L::N;
                if start < self.len { self.load(l, start, 0.0) } else { Vector::splat(l, 0.0) }.store(out);
            }
            return;
        }
        let bytes = &bytes[start * format.size()..][..out.len() * format.size()];
        match format {
            Format::F32 => widen_all(l, Format::F32, bytes, out),
            Format::F16 => widen_all(l, Format::F16, bytes, out),
            Format::Bf16 => widen_all(l, Format::Bf16, bytes, out),
        }
    }

    #[inline(never)]
    fn collect(self, positions: std::ops::Range<usize>, filler: f32) -> [f32; MOST_LANES] {
        let mut lanes = [filler; MOST_LANES];
        lanes.iter_mut().zip(positions).for_each(|(lane, position)| *lane = self.get(position));
        lanes
    }
}
