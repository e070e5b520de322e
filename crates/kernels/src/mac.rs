//! The chip's multiply-accumulate: the scalar definition, and its steps in SIMD.
//!
//! The single form adds a product to 192. Between 128 and 256 floats are 2^-16 apart, so one fused
//! multiply-add rounds it to the accumulator's grid, and the bits are summed as integers. Ties would go to
//! even; setting the lowest bit of one factor moves them away from zero and is too small to move anything
//! else. The fast form goes on adding to the same float, which is exact while that keeps its exponent.
//! Larger products take the wide form, and sums that may have overflowed the definition.

use crate::simd::{Halves, Ints, Lanes, Vector};

/// Steps of the accumulator in 1.0.
const STEPS: f32 = 65536.0;
const CENTRE: f32 = 192.0;

/// Products below this allow the single form. The margin covers a bound's own rounding.
pub(crate) const SINGLE_BOUND: f32 = 63.0;
/// The fast form scales its sums by this, so that they start at -1.75. Within 32 of that, unscaled, the leading
/// bits are all set but one. Any other number clears one of them, and no product within is too large.
pub(crate) const FAST_SCALE: f32 = 1.0 / 128.0;

/// Whether a partial sum may have reached 32768, given a bound on the sum of the products' magnitudes and
/// their sum in steps that wrap around. The products of either sign add up to half of these two at most,
/// and a sum that has wrapped is 65536 from the true one.
#[inline(always)]
pub(crate) fn may_have_overflowed(bound: f32, sum: f32) -> bool {
    let reach = bound + sum.abs();
    reach >= 64000.0 || reach.is_nan()
}

/// The dot product of fp16 values as conv and matmul compute it, in the order given:
///
/// 1. A product is dropped if its factors' exponents add up to less than -16.
/// 2. Otherwise it is rounded to a multiple of 2^-16, ties away from zero, and added exactly.
/// 3. A sum, even a partial one, that reaches a magnitude of 32768 gives infinity.
/// 4. The sum is rounded to fp16, ties away from zero.
pub fn dot(terms: impl IntoIterator<Item = (f32, f32)>) -> f32 {
    let exponent = |value: f32| ((value.to_bits() >> 23 & 0xFF) as i32 - 127).max(-14);
    let read = |value: f32| if value.is_nan() { f64::INFINITY } else { f64::from(value) };
    let mut steps = 0.0;
    for (x, w) in terms {
        if x != 0.0 && w != 0.0 && exponent(x) + exponent(w) >= -16 {
            steps += (read(x) * read(w) * f64::from(STEPS)).round();
            if steps.abs() >= 32768.0 * f64::from(STEPS) {
                return f32::INFINITY.copysign(steps as f32);
            }
        }
    }
    round_ties_away(steps / f64::from(STEPS))
}

/// Rounds to fp16, ties away from zero.
pub fn round_ties_away(value: f64) -> f32 {
    let spacing = f64::from_bits(value.to_bits() & (0x7FF << 52)).max(2f64.powi(-14)) / 1024.0;
    match (value / spacing).round() * spacing {
        rounded if rounded.abs() <= 65504.0 => rounded as f32 + 0.0,
        _ if value.is_nan() => 0.0,
        _ => f32::INFINITY.copysign(value as f32),
    }
}

/// One factor of a product, prepared once for many partners.
#[derive(Clone, Copy)]
pub(crate) struct Factor<L: Lanes> {
    /// The value with its lowest bit set, unless it is zero.
    pub nudged: Vector<L>,
    /// The smallest magnitude of a partner whose product is kept.
    pub threshold: Vector<L>,
}

impl<L: Lanes> Factor<L> {
    #[inline(always)]
    pub fn new(x: Vector<L>) -> Self {
        let (bits, smallest_normal) = (x.bits(), x.all(2f32.powi(-14)));
        let exponent = x.abs().max(smallest_normal).bits() & bits.all(0xFF << 23);
        let threshold = bits.all((2 * 127 - 16) << 23) - exponent;
        Self {
            nudged: x.equals(x.all(0.0)).select(x, (bits | bits.all(1)).as_floats()),
            // Subnormal partners count as 2^-14, so a threshold at or below that passes them all.
            threshold: threshold.exceeds(smallest_normal.bits()).select(threshold.as_floats(), x.all(0.0)),
        }
    }

    /// Adds the product with `w` to a sum from [`single_zero`].
    #[inline(always)]
    pub fn add_single(self, sum: Ints<L>, w: Vector<L>) -> Ints<L> {
        sum + w.all(CENTRE).add_product_where(w.abs().at_least(self.threshold), self.nudged, w).bits()
    }

    /// Adds the product with `w` to a sum in steps of the accumulator.
    #[inline(always)]
    pub fn add_wide(self, sum: Ints<L>, w: Vector<L>) -> Ints<L> {
        w.abs().at_least(self.threshold).select_ints(add_wide(sum, self.nudged, w), sum)
    }
}

/// [`Factor::add_single`] where no lane's product is dropped.
#[inline(always)]
pub(crate) fn add_single<L: Lanes>(sum: Ints<L>, nudged: Vector<L>, w: Vector<L>) -> Ints<L> {
    sum + w.all(CENTRE).add_product(nudged, w).bits()
}

/// [`Factor::add_wide`] where no lane's product is dropped.
#[inline(always)]
pub(crate) fn add_wide<L: Lanes>(sum: Ints<L>, nudged: Vector<L>, w: Vector<L>) -> Ints<L> {
    // Exact, as two 11-bit significands fit a float's 24.
    let product = (nudged.bits() & sum.all(!1)).as_floats() * w;
    sum + ((product & w.all(-0.0)) | w.all(0.5)).add_product(product, w.all(STEPS)).truncate()
}

/// For two vectors of [`Factor::threshold`], the largest partners whose products are dropped.
#[inline(always)]
pub(crate) fn floors<L: Lanes>(l: L, thresholds: &[f32]) -> Halves<L> {
    Halves::narrow(Vector::load(l, thresholds), Vector::load(l, &thresholds[L::N..])).below()
}

/// For two vectors of magnitudes, the largest partners whose products stay below [`SINGLE_BOUND`].
#[inline(always)]
pub(crate) fn limits<L: Lanes>(low: Vector<L>, high: Vector<L>) -> Halves<L> {
    let (bound, zero) = (low.all(SINGLE_BOUND), low.all(0.0));
    // A step down undoes any rounding up, and shuts out infinite partners.
    Halves::narrow(low.is_number().select(bound / low, zero), high.is_number().select(bound / high, zero))
        .below()
}

#[inline(always)]
pub(crate) fn fast_zero<L: Lanes>(l: L) -> Vector<L> {
    Vector::splat(l, -1.75)
}

/// `shared` has the bits that all partial fast sums have. NaN could have those too, but it lasts into `total`.
#[inline(always)]
pub(crate) fn stayed_fast<L: Lanes>(shared: Vector<L>, total: Vector<L>) -> bool {
    let leading = shared.all(-1.5);
    (shared & leading).add_product(total, total.all(0.0)).equals(leading).all()
}

/// The sum that is in steps of the accumulator once this many single products are added.
#[inline(always)]
pub(crate) fn single_zero<L: Lanes>(l: L, products: u32) -> Ints<L> {
    Ints::splat(l, CENTRE.to_bits().wrapping_mul(products).wrapping_neg() as i32)
}

/// A fast sum in steps of the accumulator.
#[inline(always)]
pub(crate) fn fast_steps<L: Lanes>(sum: Vector<L>) -> Ints<L> {
    fast_zero(sum.0).bits() - sum.bits()
}

/// Rounds steps of the accumulator to fp16, ties away from zero.
#[inline(always)]
pub(crate) fn finish<L: Lanes>(steps: Ints<L>) -> Vector<L> {
    let magnitude = steps.abs();
    // Converting must not round, or it could make a tie. The bits dropped lie below those of fp16.
    let exact = magnitude.exceeds(steps.all(1 << 24)).select_ints(magnitude & steps.all(!0x7F), magnitude);
    let rounded = (exact.to_floats().bits() + steps.all(0x1000)) & steps.all(!0x1FFF);
    let signed = (rounded | (steps & steps.all(i32::MIN))).as_floats();
    signed * signed.all(1.0 / STEPS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_drops_rounds_and_overflows_as_measured() {
        let step = 2f32.powi(-16);
        assert_eq!(dot([(1.5, step), (2.5, -step * 3.0)]), (2.0 - 8.0) * step);
        assert_eq!(dot([(1.999 * 2f32.powi(-9), 1.999 * 2f32.powi(-8))]), 0.0);
        assert_eq!(dot([(2f32.powi(-8), 2f32.powi(-8))]), step);
        assert_eq!(dot([(2048.0, 1.0), (1.0, 1.0)]), 2050.0);
        assert_eq!(dot([(1000.0, 1.0); 32]), 32000.0);
        assert_eq!(dot([(1000.0, 1.0); 33]), f32::INFINITY);
        assert_eq!(dot([(30000.0, -1.0), (30000.0, -1.0), (30000.0, 2.0)]), f32::NEG_INFINITY);
        assert_eq!(dot([(f32::INFINITY, 0.0), (3.0, 1.0)]), 3.0);
    }
}
