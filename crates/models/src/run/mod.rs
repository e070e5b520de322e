//! The host code that drives a model's programs.

pub mod decoder;
pub mod encoder;
pub mod tables;

use anekit_base::{Error, ErrorKind, Result};
use anekit_runtime::BoundPort;

/// Fails unless a compiled function's port has the shape that the model's sizes imply.
pub fn shaped(port: BoundPort, shape: [usize; 4]) -> Result<BoundPort> {
    match &port.spec {
        spec if spec.shape == shape => Ok(port),
        spec => Err(crate::stored::malformed(&format!(
            "the port `{}` has the shape {:?}, not {shape:?}",
            spec.name, spec.shape
        ))),
    }
}

pub fn check_finite(values: &[f32], what: &str) -> Result<()> {
    // Without an early exit, so that it is vectorised.
    if values.iter().fold(true, |all, value| all & value.is_finite()) {
        return Ok(());
    }
    let remedy = "the checkpoint probably holds NaN, infinite or huge weights; fetch or save it again";
    Err(Error::new(ErrorKind::Overflow, format!("the model's {what} are not finite"), remedy))
}
