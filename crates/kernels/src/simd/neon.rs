//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;

use rten_simd::isa::ArmNeonIsa;

use super::{Lanes, MOST_LANES, Tuning, tuning};

impl Lanes for ArmNeonIsa {
    const N: usize = 4;
    const TUNING: Tuning = tuning::NEON;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Self::F32 {
        // SAFETY: `self` proves NEON, and the slice has the 8 bytes that are read.
        unsafe { vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(bytes[..8].as_ptr()))) }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> Self::F32 {
        // SAFETY: `self` proves NEON, and the slice has the 8 bytes that are read.
        unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(bytes[..8].as_ptr())))) }
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; 32], index: usize) -> Self::F32 {
        // One look-up puts four bytes at the tops of the lanes, and converting shifts them down.
        let places = [0, 1, 2, 3].map(|lane| (index as u32 % 4 * 4 + lane) << 24 | 0x00FF_FFFF);
        // SAFETY: `self` proves NEON, and the slice and the array each have the 16 bytes that are read.
        unsafe {
            let sixteen = vld1q_u8(bytes[index / 4 * 16..][..16].as_ptr());
            vcvtq_n_f32_s32::<24>(vreinterpretq_s32_u8(vqtbl1q_u8(sixteen, vld1q_u8(places.as_ptr().cast()))))
        }
    }

    #[inline(always)]
    fn look_up(self, table: &[[u8; 16]; 2], indices: &[u8; 16]) -> [u8; 64] {
        // SAFETY: `self` proves NEON, each array has the 16 bytes that are read, and any bits are bytes.
        unsafe {
            let (low, high) = (vld1q_u8(table[0].as_ptr()), vld1q_u8(table[1].as_ptr()));
            let packed = vld1q_u8(indices.as_ptr());
            let (even, odd) = (vandq_u8(packed, vdupq_n_u8(15)), vshrq_n_u8::<4>(packed));
            let (first, second) = (vzip1q_u8(even, odd), vzip2q_u8(even, odd));
            let (a, b) = (vqtbl1q_u8(low, first), vqtbl1q_u8(high, first));
            let (c, d) = (vqtbl1q_u8(low, second), vqtbl1q_u8(high, second));
            let entries = [vzip1q_u8(a, b), vzip2q_u8(a, b), vzip1q_u8(c, d), vzip2q_u8(c, d)];
            std::mem::transmute::<[uint8x16_t; 4], [u8; 64]>(entries)
        }
    }

    #[inline(always)]
    fn pick(self, table: &[f32; 32], indices: Self::I32) -> Self::F32 {
        // SAFETY: `self` proves NEON, and each half of the table has the 64 bytes that are read.
        unsafe {
            let entries = vreinterpretq_u32_s32(vandq_s32(indices, vdupq_n_s32(31)));
            let bytes = vreinterpretq_u8_u32(vmlaq_n_u32(vdupq_n_u32(0x0302_0100), entries, 0x0404_0404));
            let (first, second) =
                (vld1q_u8_x4(table.as_ptr().cast()), vld1q_u8_x4(table[16..].as_ptr().cast()));
            vreinterpretq_f32_u8(vqtbx4q_u8(
                vqtbl4q_u8(first, bytes),
                second,
                vsubq_u8(bytes, vdupq_n_u8(64)),
            ))
        }
    }

    #[inline(always)]
    fn round_to_f16(self, x: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves NEON.
        unsafe { vcvt_f32_f16(vcvt_f16_f32(x)) }
    }

    #[inline(always)]
    fn fused(self, x: Self::F32, y: Self::F32, sum: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves NEON.
        unsafe { vfmaq_f32(sum, x, y) }
    }

    #[inline(always)]
    fn fused_where(self, mask: Self::M32, x: Self::F32, y: Self::F32, sum: Self::F32) -> Self::F32 {
        // SAFETY: `self` proves NEON.
        unsafe { vfmaq_f32(sum, x, vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(y), mask))) }
    }

    #[inline(always)]
    fn min_i32(self, x: Self::I32, y: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves NEON.
        unsafe { vminq_s32(x, y) }
    }

    #[inline(always)]
    fn max_i32(self, x: Self::I32, y: Self::I32) -> Self::I32 {
        // SAFETY: `self` proves NEON.
        unsafe { vmaxq_s32(x, y) }
    }

    #[inline(always)]
    fn max_i16(self, x: Self::I16, y: Self::I16) -> Self::I16 {
        // SAFETY: `self` proves NEON.
        unsafe { vmaxq_s16(x, y) }
    }

    #[inline(always)]
    fn mask_bits(self, mask: Self::M32) -> u32 {
        // SAFETY: `self` proves NEON, and the array has the four lanes that are read.
        unsafe { vaddvq_u32(vandq_u32(mask, vld1q_u32([1, 2, 4, 8].as_ptr()))) }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [Self::F32; MOST_LANES]) {
        // SAFETY: `self` proves NEON.
        unsafe {
            let (ac_low, ac_high) = (vzip1q_f32(rows[0], rows[2]), vzip2q_f32(rows[0], rows[2]));
            let (bd_low, bd_high) = (vzip1q_f32(rows[1], rows[3]), vzip2q_f32(rows[1], rows[3]));
            (rows[0], rows[1]) = (vzip1q_f32(ac_low, bd_low), vzip2q_f32(ac_low, bd_low));
            (rows[2], rows[3]) = (vzip1q_f32(ac_high, bd_high), vzip2q_f32(ac_high, bd_high));
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and changes no register or memory.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }
}
