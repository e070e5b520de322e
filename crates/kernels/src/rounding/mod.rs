//! Rounds a matrix of weights, a row for each output, to int8 or to a table of 16 values.

mod moments;
mod palette;

pub use self::moments::Moments;
pub use self::palette::{Palette, palette};

/// Appends a row's codes, and gives its scale. That has fp16's 11 bits, so the chip's is the same.
/// It is infinite if a weight is not finite.
pub fn int8_row(row: &[f32], codes: &mut Vec<u8>) -> f32 {
    const DROPPED_BITS: u32 = (1 << 13) - 1;
    let peak = row.iter().fold(0, |peak, weight| peak.max(weight.abs().to_bits()));
    let exact = f32::from_bits(peak.min(f32::INFINITY.to_bits())) / 127.0;
    let scale = f32::from_bits((exact.to_bits() + DROPPED_BITS) & !DROPPED_BITS);
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    codes.extend(row.iter().map(|weight| (weight * inverse + 0.5f32.copysign(*weight)) as i8 as u8));
    scale
}
