//! The chip's activation functions: straight lines between 33 knots, after a reduction of the range.
//!
//! [`Table::at`] is the definition. It gives the worst errors that were measured on an M6 (the M6 study,
//! 751K/Apple-Neural-Engine-Microarchitecture-Study-M6, table 8-7).

mod knots;
#[cfg(test)]
mod tests;
pub(crate) mod vectors;

use std::f64::consts::FRAC_PI_2;

use self::knots::Segments;
use crate::mac::round_ties_away;

/// log2(e) and ln(2) in fp16.
const LOG2_E: f32 = 1477.0 / 1024.0;
const LN_2: f32 = 1420.0 / 2048.0;
/// What the chip gives for the logarithm of zero: -65536 times [`LN_2`].
const LOG_OF_ZERO: f32 = -45440.0;
/// Powers of two below the first are 0, and from the second up infinite.
const POWERS: [f32; 2] = [-25.0, 16.0];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Cos,
    Erf,
    Exp,
    Exp2,
    /// Serves all of its modes.
    Gelu,
    Inverse,
    Log,
    Rsqrt,
    Sigmoid,
    Silu,
    Sin,
    Sqrt,
    Tanh,
}

/// A table whose knots lie evenly around zero, with a straight tail on each side.
#[derive(Clone, Copy)]
pub(crate) struct Curve {
    segments: &'static Segments,
    /// The knots reach from minus this to this.
    reach: f32,
    /// Each side's slope and intercept.
    tails: [[f32; 2]; 2],
    /// Below the first the result is 0, and from the second up 1.
    clamps: [f32; 2],
}

#[allow(clippy::excessive_precision, reason = "these are fp16 numbers, written in full")]
impl Curve {
    pub(crate) fn of(table: Table) -> Self {
        match table {
            Table::Sigmoid => Self {
                segments: &knots::SIGMOID,
                reach: 8.0,
                tails: [
                    [0.00017309188842773438, 0.001720428466796875],
                    [0.0015239715576171875, 0.9873046875],
                ],
                clamps: [-9.9375, 8.3203125],
            },
            Table::Gelu => Self {
                segments: &knots::GELU,
                reach: 4.0,
                tails: [[0.0, 0.0], [1.0, 0.0]],
                clamps: [-4.3984375, f32::NAN],
            },
            _ => Self {
                segments: &knots::SILU,
                reach: 8.0,
                tails: [[-0.0010652542114257812, -0.01087188720703125], [1.0, -0.00390625]],
                clamps: [-10.203125, f32::NAN],
            },
        }
    }

    fn at(self, x: f32) -> f32 {
        let line = |[slope, intercept]: [f32; 2]| x.mul_add(slope, intercept);
        match x {
            _ if x < self.clamps[0] => 0.0,
            _ if x >= self.clamps[1] => 1.0,
            _ if x < -self.reach => line(self.tails[0]),
            _ if x > self.reach => line(self.tails[1]),
            _ => self.segments.at(x * (16.0 / self.reach), -16.0),
        }
    }
}

impl Segments {
    /// `place` counts in segments, and the first knot is at `first`.
    fn at(&self, place: f32, first: f32) -> f32 {
        let whole = place.floor().min(first + 31.0);
        let index = (whole - first) as usize;
        (place - whole).mul_add(self.rises[index], self.starts[index])
    }
}

fn rounded(value: f32) -> f32 {
    round_ties_away(value.into())
}

/// A positive number as a fraction from 1/2 to 1, and a power of two.
fn split(x: f32) -> (f32, i32) {
    let exponent = (x.to_bits() >> 23) as i32 - 126;
    (x * 2f32.powi(-exponent), exponent)
}

/// Bit for bit what an M2 Max gives, by the model of joshuaswarren/mil-hwx-compiler.
fn power_of_two(power: f32) -> f32 {
    if !(POWERS[0]..POWERS[1]).contains(&power) {
        return if power < 0.0 { 0.0 } else { f32::INFINITY };
    }
    let place = (power - power.floor()) * 32.0;
    let (index, table) = (place as usize, &knots::EXP2);
    rounded(table.starts[index] + rounded(place.fract() * table.rises[index])) * power.floor().exp2()
}

/// `direction` is 1 for the root, and -1 for its reciprocal.
fn root(table: &Segments, x: f32, direction: i32) -> f32 {
    let (fraction, exponent) = split(x);
    let place = fraction * if exponent % 2 == 0 { 16.0 } else { 32.0 };
    rounded(table.at(place, 0.0)) * 2f32.powi(direction * exponent.div_euclid(2))
}

/// How the chip reduces the angle is not published, so that is done exactly here.
fn sine(quarters: f64) -> f32 {
    let within = quarters.rem_euclid(4.0);
    let folded = 1.0 - (within % 2.0 - 1.0).abs();
    knots::SIN.at((folded * 32.0) as f32, 0.0).copysign((2.0 - within) as f32)
}

impl Table {
    /// What the chip makes of an fp16 number that is not NaN.
    pub fn at(self, x: f32) -> f32 {
        let size = x.abs();
        rounded(match self {
            Self::Sigmoid | Self::Gelu | Self::Silu => Curve::of(self).at(x),
            Self::Tanh if size >= 4.0 => x.signum(),
            Self::Tanh => knots::TANH.at(size * 8.0, 0.0).copysign(x),
            // Its tail is not published.
            Self::Erf if size > 2.0 => libm::erff(x),
            Self::Erf => knots::ERF.at(size * 16.0, 0.0).copysign(x),
            Self::Exp => power_of_two(rounded(x * LOG2_E)),
            Self::Exp2 => power_of_two(x),
            Self::Sin | Self::Cos if x.is_infinite() => 0.0,
            Self::Sin => sine(f64::from(x) / FRAC_PI_2),
            Self::Cos => sine(f64::from(x) / FRAC_PI_2 + 1.0),
            Self::Log | Self::Sqrt | Self::Rsqrt if x < 0.0 => 0.0,
            Self::Log if x == 0.0 => LOG_OF_ZERO,
            Self::Log | Self::Sqrt if x == 0.0 || x.is_infinite() => x,
            Self::Rsqrt | Self::Inverse if x == 0.0 || x.is_infinite() => (x + 0.0).recip(),
            Self::Log => {
                let (fraction, exponent) = split(x);
                rounded(rounded(knots::LOG2.at(fraction * 64.0, 32.0)) + exponent as f32) * LN_2
            }
            Self::Sqrt => root(&knots::SQRT, x, 1),
            Self::Rsqrt => root(&knots::RSQRT, x, -1),
            Self::Inverse => {
                let (fraction, exponent) = split(size);
                (rounded(knots::INVERSE.at(fraction * 64.0, 32.0)) * 2f32.powi(-exponent)).copysign(x)
            }
        })
    }
}
