//! Plain Rust, for processors without any of the other instruction sets.

use half::f16;
use rten_simd::isa::GenericIsa;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd};

use super::{Lanes, MOST_LANES, Tuning, tuning};
use crate::{Elements, Format};

type Four = <GenericIsa as Isa>::F32;

fn each(lane: impl Fn(usize) -> f32) -> Four {
    GenericIsa::new().f32().load(&std::array::from_fn::<_, 4, _>(lane))
}

impl Lanes for GenericIsa {
    const N: usize = 4;
    const TUNING: Tuning = tuning::PORTABLE;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(never)]
    fn load_f16(self, bytes: &[u8]) -> Four {
        each(|lane| Elements { format: Format::F16, bytes }.get(lane))
    }

    fn load_bf16(self, bytes: &[u8]) -> Four {
        each(|lane| Elements { format: Format::Bf16, bytes }.get(lane))
    }

    fn load_i8(self, bytes: &[u8; 32], index: usize) -> Four {
        each(|lane| (bytes[4 * index + lane] as i8).into())
    }

    #[inline(never)]
    fn look_up(self, table: &[[u8; 16]; 2], indices: &[u8; 16]) -> [u8; 64] {
        std::array::from_fn(|at| table[at % 2][usize::from(indices[at / 4] >> (at / 2 % 2 * 4) & 15)])
    }

    fn pick(self, table: &[f32; 32], indices: Self::I32) -> Four {
        each(|lane| table[indices.to_array()[lane] as usize % 32])
    }

    #[inline(never)]
    fn round_to_f16(self, x: Four) -> Four {
        each(|lane| f16::from_f32(x.to_array()[lane]).into())
    }

    #[inline(never)]
    fn fused(self, x: Four, y: Four, sum: Four) -> Four {
        each(|lane| x.to_array()[lane].mul_add(y.to_array()[lane], sum.to_array()[lane]))
    }

    #[inline(never)]
    fn fused_where(self, mask: Self::M32, x: Four, y: Four, sum: Four) -> Four {
        self.f32().select(self.fused(x, y, sum), sum, mask)
    }

    fn min_i32(self, x: Self::I32, y: Self::I32) -> Self::I32 {
        self.i32().min(x, y)
    }

    fn max_i32(self, x: Self::I32, y: Self::I32) -> Self::I32 {
        self.i32().max(x, y)
    }

    fn max_i16(self, x: Self::I16, y: Self::I16) -> Self::I16 {
        self.i16().max(x, y)
    }

    fn mask_bits(self, mask: Self::M32) -> u32 {
        (0..).zip(rten_simd::Mask::to_array(mask)).map(|(lane, is_set)| u32::from(is_set) << lane).sum()
    }

    fn transpose(self, rows: &mut [Four; MOST_LANES]) {
        let old = *rows;
        (0..Self::N).for_each(|row| rows[row] = each(|lane| old[lane].to_array()[row]));
    }

    fn prefetch(self, _: *const u8) {}

    fn prefetch_far(self, _: *const u8) {}
}
