//! The dynamic loss scale. It follows the peak of the top block's gradients: down at once, up slowly.

use super::power_of_two_within;
use super::scales::LARGEST_GRADIENT;

/// Lets the scale double in 70 steps.
const FORGETTING: f32 = 0.99;
/// Keeps the scale, and its products with other factors, within fp32.
const SMALLEST_PEAK: f32 = 1e-20;

/// The largest recent peak, in true units. Zero until one is known.
#[derive(Clone, Copy, Default)]
pub struct LossScale(pub f32);

impl LossScale {
    pub fn starting_at(scale: f32) -> Self {
        Self(LARGEST_GRADIENT / scale)
    }

    pub fn get(self) -> Option<f32> {
        (self.0 > 0.0).then(|| power_of_two_within(LARGEST_GRADIENT / self.0))
    }

    /// A guess for the first step, in which the top block may correct it.
    pub fn for_seeds(peak: f32) -> f32 {
        if peak > 0.0 { power_of_two_within(64.0 / peak.max(SMALLEST_PEAK)) } else { 1.0 }
    }

    /// `peak` is the largest gradient of a step, or as much as is known of it if it overflowed.
    pub fn after(self, peak: f32, overflowed: bool) -> Self {
        if self.0 == 0.0 && peak == 0.0 {
            return self;
        }
        let remembered = self.0 * if overflowed { 4.0 } else { FORGETTING };
        Self(remembered.max(peak).clamp(SMALLEST_PEAK, f32::MAX))
    }
}
