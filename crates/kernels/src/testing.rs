//! What the kernels' tests share.

use crate::Pool;
use crate::simd::Simd;

/// A pool for each instruction set of this processor, with various thread counts.
pub fn pools() -> Vec<Pool> {
    let pool = |(index, simd)| {
        let mut pool = Pool::new([3, 2, 1][index % 3]);
        pool.simd = simd;
        pool
    };
    Simd::available().into_iter().enumerate().map(pool).collect()
}

/// fp16 values with magnitudes up to `2^exponent`, spread over `spread` binades, some of them zero.
pub fn halves(random: &mut fastrand::Rng, count: usize, exponent: i32, spread: i32) -> Vec<f32> {
    let value = |_| {
        // Short significands make ties common.
        let significand = match random.u8(..8) {
            0 => 0.0,
            1..4 => random.i32(-8..=8) as f32 / 8.0,
            _ => random.f32() * 2.0 - 1.0,
        };
        half::f16::from_f32(significand * 2f32.powi(exponent - random.i32(0..=spread))).to_f32()
    };
    (0..count).map(value).collect()
}

pub fn assert_close(found: &[f32], expected: impl IntoIterator<Item = f64>, tolerance: f64) {
    let expected: Vec<f64> = expected.into_iter().collect();
    assert_eq!(found.len(), expected.len());
    for (position, (&found, expected)) in found.iter().zip(expected).enumerate() {
        let close = f64::from(found) == expected
            || (f64::from(found) - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(close, "{found} is not {expected} at {position}");
    }
}
