//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;

use rten_simd::isa::ArmNeonIsa;

use super::{Lanes, MOST_LANES};

impl Lanes for ArmNeonIsa {
    const N: usize = 4;
    const REGISTERS: usize = 32;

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
}
