//! The learning rate at each step.

use std::f64::consts::PI;
use std::fmt;
use std::str::FromStr;

use anekit_base::{Error, Result};

/// How the learning rate goes on after the warm-up. Parses from and displays as `cosine` or `constant`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// Falls along half a cosine, which reaches zero just after the last step.
    Cosine,
    /// Stays at its peak.
    Constant,
}

impl Schedule {
    /// The share of the peak rate at `step`, counted from 1. No step is wasted on a rate of zero.
    pub(crate) fn share(self, step: u64, warmup: u64, steps: u64) -> f64 {
        match self {
            _ if step <= warmup => step as f64 / warmup as f64,
            Self::Constant => 1.0,
            Self::Cosine => 0.5 + 0.5 * (PI * (step - 1 - warmup) as f64 / (steps - warmup) as f64).cos(),
        }
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "cosine" => Ok(Self::Cosine),
            "constant" => Ok(Self::Constant),
            _ => Err(Error::invalid(format!("there is no schedule {text:?}"), "use cosine or constant")),
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cosine => "cosine",
            Self::Constant => "constant",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(schedule: Schedule, warmup: u64, steps: u64) -> Vec<f64> {
        (1..=steps).map(|step| (schedule.share(step, warmup, steps) * 1e4).round() / 1e4).collect()
    }

    #[test]
    fn the_rate_rises_and_then_follows_the_schedule() {
        // What PyTorch's `CosineAnnealingLR(T_max=4)` gives.
        let falling = [1.0, 0.8536, 0.5, 0.1464];
        assert_eq!(shares(Schedule::Cosine, 0, 4), falling);
        assert_eq!(shares(Schedule::Cosine, 2, 6), [&[0.5, 1.0], &falling[..]].concat());
        assert_eq!(shares(Schedule::Constant, 2, 4), [0.5, 1.0, 1.0, 1.0]);
        assert_eq!(shares(Schedule::Cosine, 4, 2), [0.25, 0.5]);
        assert_eq!(shares(Schedule::Cosine, 0, 1), [1.0]);
    }
}
