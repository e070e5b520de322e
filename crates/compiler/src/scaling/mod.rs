//! Scaling by powers of two, which is exact, so that values stay clear of both ends of the chip's range.
//!
//! Values that must share a scale, such as the terms of a sum, form a class. [`solve`] gives each
//! class an exponent. [`apply`] folds the exponents into weights and norms, and multiplies only where
//! nothing can absorb them. Any choice of exponents gives the same function; the choice decides
//! only precision and headroom.

mod apply;
mod ranges;
mod roles;
mod solve;
mod weights;

pub use apply::{Scaled, apply};
pub use ranges::{Key, Ranges};
pub use roles::accumulated_terms;
pub use solve::solve;
pub use weights::WeightStatistics;

/// Where conv and matmul overflow.
pub const SUM_LIMIT: f32 = 32768.0;
pub const FP16_MAX: f32 = 65504.0;

/// The largest exponent at which `magnitude` stays below `limit`.
fn exponent_within(magnitude: f32, limit: f32) -> i32 {
    ((limit / magnitude).log2().ceil() - 1.0).clamp(-100.0, 100.0) as i32
}

/// The smallest exponent at which `magnitude` reaches `target`.
fn exponent_reaching(magnitude: f32, target: f32) -> i32 {
    (target / magnitude).log2().ceil().clamp(-100.0, 100.0) as i32
}
