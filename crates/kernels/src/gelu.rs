//! GELU as `max(x, 0) - |x| Q(|x|)`, where Q is the normal distribution's upper tail. That takes about half the
//! steps of the usual way through erf, which also loses the small results of negative inputs to cancellation.

use crate::simd::{Lanes, Vector};

/// Past this Q is below 1e-15.
const END: f32 = 8.0;
/// log2 of Q up to [`END`], and 2^f from -1/2 to 1/2, by `tools/fit_gelu.py`.
const LOG_TAIL: [f32; 8] =
    [-1.0, -1.1511211, -0.45904693, -0.05301639, 0.007812594, -0.0006817074, 2.0163532e-5, 7.198749e-7];
#[allow(clippy::approx_constant, reason = "it is fitted, and only near ln 2")]
const POWER: [f32; 6] = [1.0, 0.693147, 0.24022242, 0.055507336, 0.009671516, 0.0013264737];
/// Floats near this are whole numbers, and the low bits of its own are zeros.
const WHOLE: f32 = (3 << 22) as f32;

#[inline(always)]
pub(crate) fn gelu<L: Lanes>(x: Vector<L>) -> Vector<L> {
    let size = x.abs().min(x.all(END));
    let log = polynomial(size, &LOG_TAIL);
    let rounded = log + x.all(WHOLE);
    let fraction = polynomial(log - (rounded - x.all(WHOLE)), &POWER);
    let tail = (fraction.bits() + rounded.bits().shifted_left::<23>()).as_floats();
    // Unlike `max`, this keeps NaN.
    let positive = (x * x.all(0.5)).add_product(x.abs(), x.all(0.5));
    size.at_least(x.all(END)).select(positive, positive.add_product(x.all(0.0) - size, tail))
}

/// The even and the odd powers are summed apart, so that neither waits for the other.
#[inline(always)]
fn polynomial<L: Lanes, const TERMS: usize>(x: Vector<L>, terms: &[f32; TERMS]) -> Vector<L> {
    let (square, mut even, mut odd) = (x * x, x.all(terms[TERMS - 2]), x.all(terms[TERMS - 1]));
    for pair in terms[..TERMS - 2].rchunks_exact(2) {
        (even, odd) = (x.all(pair[0]).add_product(even, square), x.all(pair[1]).add_product(odd, square));
    }
    even.add_product(odd, x)
}

#[cfg(test)]
mod tests {
    use half::f16;

    use crate::testing::pools;
    use crate::{Arithmetic, Layout, Unary, View, unary};

    #[test]
    fn it_matches_erfc_over_all_of_fp16_and_keeps_small_results() {
        let xs: Vec<f32> = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).collect();
        for pool in &mut pools() {
            let mut out = vec![0.0; xs.len()];
            unary(
                pool,
                Arithmetic::Float,
                Unary::Gelu,
                View::new(&xs[..], &Layout::dense(&[xs.len()])),
                &mut out,
            );
            for (x, found) in xs.iter().zip(out).map(|(&x, found)| (f64::from(x), f64::from(found))) {
                let expected = 0.5 * x * libm::erfc(-x / 2f64.sqrt());
                let allowed = (3e-7 * x.abs()).min(6e-4 * expected.abs() + 1e-8);
                let is_close = found == expected || (found - expected).abs() <= allowed;
                assert!(is_close || found.is_nan() && expected.is_nan(), "{found} is not {expected} at {x}");
            }
        }
    }
}
