//! The instruction sets. `rten-simd` supplies the portable operations; [`Lanes`] adds what it lacks.

mod halves;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod tuning;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use rten_simd::{Isa, isa};

pub(crate) use self::halves::Halves;
pub(crate) use self::tuning::{Tuning, stream_past};
pub(crate) use self::vector::{Ints, Run, Vector};

/// The most lanes that any instruction set has.
pub(crate) const MOST_LANES: usize = 16;

/// A value of this type proves that the processor has the instruction set.
pub(crate) trait Lanes: Isa {
    /// Floats in a vector.
    const N: usize;
    const TUNING: Tuning;

    /// `N`, where the type has no name.
    #[inline(always)]
    fn count(self) -> usize {
        Self::N
    }

    /// Calls `kernel` with the instruction set enabled. Whatever it calls must be inlined into it.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// Widens `N` values. Panics if there are fewer.
    fn load_f16(self, bytes: &[u8]) -> Self::F32;
    fn load_bf16(self, bytes: &[u8]) -> Self::F32;
    /// Widens the `index`th `N` signed bytes.
    fn load_i8(self, bytes: &[u8; 32], index: usize) -> Self::F32;
    /// The fp16 entries for 32 indices of 4 bits, low half first. `table` holds the low bytes, then the high.
    fn look_up(self, table: &[[u8; 16]; 2], indices: &[u8; 16]) -> [u8; 64];
    /// The entries that the low five bits of each lane name.
    fn pick(self, table: &[f32; 32], indices: Self::I32) -> Self::F32;
    /// Rounds to the nearest fp16, ties to even.
    fn round_to_f16(self, x: Self::F32) -> Self::F32;
    /// `x * y + sum` with one rounding.
    fn fused(self, x: Self::F32, y: Self::F32, sum: Self::F32) -> Self::F32;
    /// [`Lanes::fused`] in the lanes of `mask`, `sum` in the others. `x` must be finite.
    fn fused_where(self, mask: Self::M32, x: Self::F32, y: Self::F32, sum: Self::F32) -> Self::F32;
    /// Each in one instruction, where `rten-simd` would compare and blend.
    fn min_i32(self, x: Self::I32, y: Self::I32) -> Self::I32;
    fn max_i32(self, x: Self::I32, y: Self::I32) -> Self::I32;
    fn max_i16(self, x: Self::I16, y: Self::I16) -> Self::I16;
    /// A bit for each lane, from the lowest.
    fn mask_bits(self, mask: Self::M32) -> u32;
    /// Transposes the square in the first `N` vectors.
    fn transpose(self, rows: &mut [Self::F32; MOST_LANES]);
    /// Asks for the cache line at an address, which need not be valid.
    fn prefetch(self, address: *const u8);
    /// The same for a line that is not needed soon, and may stay in the second-level cache.
    fn prefetch_far(self, address: *const u8);
}

#[derive(Clone, Copy)]
pub(crate) enum Simd {
    #[cfg(target_arch = "x86_64")]
    Avx512(isa::Avx512Isa),
    #[cfg(target_arch = "x86_64")]
    Avx2(isa::Avx2Isa),
    #[cfg(target_arch = "aarch64")]
    Neon(isa::ArmNeonIsa),
    Portable(isa::GenericIsa),
}

impl Simd {
    /// What this processor has, fastest first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        tuning::learn_processor();
        // The kernels are built with these too, which a virtual machine could hide.
        #[cfg(target_arch = "x86_64")]
        let has_rest = is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("popcnt");
        let sets = [
            #[cfg(target_arch = "x86_64")]
            isa::Avx512Isa::new().filter(|_| has_rest).map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            isa::Avx2Isa::new().filter(|_| has_rest).map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            isa::ArmNeonIsa::new().map(Self::Neon),
            Some(Self::Portable(isa::GenericIsa::new())),
        ];
        sets.into_iter().flatten().collect()
    }
}

/// The instruction set that the kernels use on this processor.
pub fn simd_name() -> &'static str {
    match Simd::available()[0] {
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512(_) => "AVX-512",
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2(_) => "AVX2",
        #[cfg(target_arch = "aarch64")]
        Simd::Neon(_) => "NEON",
        Simd::Portable(_) => "portable",
    }
}

/// Compiles `$body` once for each instruction set, and runs the one that `$simd` names.
macro_rules! with_lanes {
    ($simd:expr, |$lanes:ident| $body:expr) => {{
        use $crate::simd::{Lanes, Simd};
        match $simd {
            #[cfg(target_arch = "x86_64")]
            Simd::Avx512($lanes) => $lanes.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2($lanes) => $lanes.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Simd::Neon($lanes) => $lanes.enter(
                #[inline(always)]
                || $body,
            ),
            Simd::Portable($lanes) => $lanes.enter(
                #[inline(always)]
                || $body,
            ),
        }
    }};
}

pub(crate) use with_lanes;
