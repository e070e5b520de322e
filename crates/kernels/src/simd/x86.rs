//! AVX-512 and AVX2.

use std::arch::x86_64::*;

use rten_simd::isa::{Avx2Isa, Avx512Isa};

use super::{Lanes, MOST_LANES, Tuning, tuning};

#[inline(always)]
fn prefetch<const HINT: i32>(address: *const u8) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<HINT>(address.cast()) }
}

/// # Safety
/// The processor must have AVX2.
#[inline(always)]
unsafe fn look_up(table: &[[u8; 16]; 2], indices: &[u8; 16]) -> [u8; 64] {
    // Each byte gets 16 bits, in the half of the vector from which unpacking will take its entries in order.
    const SPREAD: [i16; 16] = [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15];
    let ([low, high], packed): ([__m128i; 2], __m128i) = (bytemuck::cast(*table), bytemuck::cast(*indices));
    // SAFETY: the caller vouches for AVX2.
    unsafe {
        let spread = _mm256_or_si256(bytemuck::cast(SPREAD), _mm256_set1_epi16(i16::MIN));
        let wide = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(packed), spread);
        let each =
            _mm256_and_si256(_mm256_or_si256(wide, _mm256_slli_epi16::<4>(wide)), _mm256_set1_epi8(15));
        let low = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(low), each);
        let high = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(high), each);
        bytemuck::cast([_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)])
    }
}

impl Lanes for Avx512Isa {
    const N: usize = 16;
    const TUNING: Tuning = tuning::AVX_512;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,f16c,bmi1,popcnt")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists only if the processor has these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Self::F32 {
        // SAFETY: `self` proves AVX-512, and the slice has the 32 bytes that are read.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(bytes[..32].as_ptr().cast())) }.into()
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> Self::F32 {
        // SAFETY: `self` proves AVX-512, and the slice has the 32 bytes that are read.
        unsafe {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes[..32].as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide)).into()
        }
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; 32], index: usize) -> Self::F32 {
        // SAFETY: `self` proves AVX-512, and the slice has the 16 bytes that are read.
        unsafe {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(
                bytes[16 * index..][..16].as_ptr().cast(),
            )))
        }
        .into()
    }

    #[inline(always)]
    fn look_up(self, table: &[[u8; 16]; 2], indices: &[u8; 16]) -> [u8; 64] {
        // SAFETY: `self` proves AVX-512, which includes AVX2.
        unsafe { look_up(table, indices) }
    }

    #[inline(always)]
    fn pick(self, table: &[f32; 32], indices: Self::I32) -> Self::F32 {
        // SAFETY: `self` proves AVX-512, and each half of the table is a vector.
        unsafe {
            _mm512_permutex2var_ps(
                _mm512_loadu_ps(table.as_ptr()),
                indices.0,
                _mm512_loadu_ps(table[16..].as_ptr()),
            )
        }
        .into()
    }

    #[inline(always)]
    fn round_to_f16(self, x: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x.0)) }.into()
    }

    #[inline(always)]
    fn fused(self, x: Self::F32, y: Self::F32, sum: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_fmadd_ps(x.0, y.0, sum.0) }.into()
    }

    #[inline(always)]
    fn fused_where(self, mask: Self::M32, x: Self::F32, y: Self::F32, sum: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_mask3_fmadd_ps(x.0, y.0, sum.0, mask) }.into()
    }

    #[inline(always)]
    fn min_i32(self, x: Self::I32, y: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_min_epi32(x.0, y.0) }.into()
    }

    #[inline(always)]
    fn max_i32(self, x: Self::I32, y: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_max_epi32(x.0, y.0) }.into()
    }

    #[inline(always)]
    fn max_i16(self, x: Self::I16, y: Self::I16) -> Self::I16 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_max_epi16(x.0, y.0) }.into()
    }

    #[inline(always)]
    fn mask_bits(self, mask: Self::M32) -> u32 {
        mask.into()
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [Self::F32; MOST_LANES]) {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            for i in [0, 4, 8, 12] {
                let (a, b, c, d) = (rows[i].0, rows[i + 1].0, rows[i + 2].0, rows[i + 3].0);
                let (ab_low, ab_high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
                rows[i] = _mm512_shuffle_ps::<0x44>(ab_low, cd_low).into();
                rows[i + 1] = _mm512_shuffle_ps::<0xEE>(ab_low, cd_low).into();
                rows[i + 2] = _mm512_shuffle_ps::<0x44>(ab_high, cd_high).into();
                rows[i + 3] = _mm512_shuffle_ps::<0xEE>(ab_high, cd_high).into();
            }
            for i in 0..4 {
                let (a, b, c, d) = (rows[i].0, rows[i + 4].0, rows[i + 8].0, rows[i + 12].0);
                let (ab_even, ab_odd) =
                    (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xDD>(a, b));
                let (cd_even, cd_odd) =
                    (_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xDD>(c, d));
                rows[i] = _mm512_shuffle_f32x4::<0x88>(ab_even, cd_even).into();
                rows[i + 4] = _mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd).into();
                rows[i + 8] = _mm512_shuffle_f32x4::<0xDD>(ab_even, cd_even).into();
                rows[i + 12] = _mm512_shuffle_f32x4::<0xDD>(ab_odd, cd_odd).into();
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        prefetch::<_MM_HINT_T0>(address);
    }

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        prefetch::<_MM_HINT_T1>(address);
    }
}

impl Lanes for Avx2Isa {
    const N: usize = 8;
    const TUNING: Tuning = tuning::AVX_2;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,bmi1,popcnt")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists only if the processor has these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Self::F32 {
        // SAFETY: `self` proves F16C, and the slice has the 16 bytes that are read.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(bytes[..16].as_ptr().cast())) }.into()
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> Self::F32 {
        // SAFETY: `self` proves AVX2, and the slice has the 16 bytes that are read.
        unsafe {
            let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes[..16].as_ptr().cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide)).into()
        }
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; 32], index: usize) -> Self::F32 {
        // SAFETY: `self` proves AVX2, and the slice has the 8 bytes that are read.
        unsafe {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes[8 * index..][..8].as_ptr().cast())))
        }
        .into()
    }

    #[inline(always)]
    fn look_up(self, table: &[[u8; 16]; 2], indices: &[u8; 16]) -> [u8; 64] {
        // SAFETY: `self` proves AVX2.
        unsafe { look_up(table, indices) }
    }

    #[inline(always)]
    fn pick(self, table: &[f32; 32], indices: Self::I32) -> Self::F32 {
        // SAFETY: `self` proves AVX2, and the mask keeps each index within the table.
        unsafe {
            _mm256_i32gather_ps::<4>(table.as_ptr(), _mm256_and_si256(indices.0, _mm256_set1_epi32(31)))
        }
        .into()
    }

    #[inline(always)]
    fn round_to_f16(self, x: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves F16C.
        unsafe { _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x.0)) }.into()
    }

    #[inline(always)]
    fn fused(self, x: Self::F32, y: Self::F32, sum: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves FMA.
        unsafe { _mm256_fmadd_ps(x.0, y.0, sum.0) }.into()
    }

    #[inline(always)]
    fn fused_where(self, mask: Self::M32, x: Self::F32, y: Self::F32, sum: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves AVX2, whose masks are vectors. A blend would cost one more instruction.
        self.fused(
            x,
            unsafe { _mm256_and_ps(std::mem::transmute::<Self::M32, __m256>(mask), y.0) }.into(),
            sum,
        )
    }

    #[inline(always)]
    fn min_i32(self, x: Self::I32, y: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX2.
        unsafe { _mm256_min_epi32(x.0, y.0) }.into()
    }

    #[inline(always)]
    fn max_i32(self, x: Self::I32, y: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves AVX2.
        unsafe { _mm256_max_epi32(x.0, y.0) }.into()
    }

    #[inline(always)]
    fn max_i16(self, x: Self::I16, y: Self::I16) -> Self::I16 {
        // SAFETY: `self` proves AVX2.
        unsafe { _mm256_max_epi16(x.0, y.0) }.into()
    }

    #[inline(always)]
    fn mask_bits(self, mask: Self::M32) -> u32 {
        // SAFETY: `self` proves AVX2, whose masks are vectors.
        unsafe { _mm256_movemask_ps(std::mem::transmute::<Self::M32, __m256>(mask)) as u32 }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [Self::F32; MOST_LANES]) {
        // SAFETY: `self` proves AVX2.
        unsafe {
            for i in [0, 4] {
                let (a, b, c, d) = (rows[i].0, rows[i + 1].0, rows[i + 2].0, rows[i + 3].0);
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                rows[i] = _mm256_shuffle_ps::<0x44>(ab_low, cd_low).into();
                rows[i + 1] = _mm256_shuffle_ps::<0xEE>(ab_low, cd_low).into();
                rows[i + 2] = _mm256_shuffle_ps::<0x44>(ab_high, cd_high).into();
                rows[i + 3] = _mm256_shuffle_ps::<0xEE>(ab_high, cd_high).into();
            }
            for i in 0..4 {
                let (a, b) = (rows[i].0, rows[i + 4].0);
                rows[i] = _mm256_permute2f128_ps::<0x20>(a, b).into();
                rows[i + 4] = _mm256_permute2f128_ps::<0x31>(a, b).into();
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        prefetch::<_MM_HINT_T0>(address);
    }

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        prefetch::<_MM_HINT_T1>(address);
    }
}
