//! Float literals: read with one rounding, and written in the shortest hex form.

use std::cmp::Ordering;
use std::fmt;

use anekit_ir::DType;

/// The value of `dtype` nearest to a decimal or hex literal, ties to even.
pub fn parse_float(text: &str, dtype: DType) -> Option<f64> {
    let unsigned = text.trim_start_matches(['-', '+']);
    let magnitude = match unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X")) {
        Some(digits) => parse_hex(digits, dtype)?,
        None => parse_decimal(unsigned, dtype)?,
    };
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

fn parse_decimal(text: &str, dtype: DType) -> Option<f64> {
    let near: f64 = text.parse().ok()?;
    let (below, above) = (dtype.round(near.next_down()), dtype.round(near.next_up()));
    if dtype == DType::Fp64 || near.is_nan() || below == above {
        return Some(dtype.round(near));
    }
    // `near` is at or beside a tie of the narrow type, so the digits that f64 dropped may decide.
    // No such tie is a power of ten, so both texts have their first digit in the same place.
    let digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace('.', "").trim_matches('0').to_owned()
    };
    // A tie ends in zero bits, so the f64 on either side of it is odd.
    let is_tie = near.to_bits().trailing_zeros() > 0;
    Some(match digits(text).cmp(&digits(&format!("{near:.200e}"))) {
        Ordering::Less if is_tie => below,
        Ordering::Greater if is_tie => above,
        _ => dtype.round(near),
    })
}

fn parse_hex(text: &str, dtype: DType) -> Option<f64> {
    let (digits, exponent) = text.split_once(['p', 'P']).unwrap_or((text, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let mut exponent = exponent.parse::<f64>().ok()?.clamp(-1e15, 1e15) as i64 - 4 * fraction.len() as i64;
    // Digits that do not fit only matter as "something more", which the lowest bit records.
    let mut mantissa = 0u128;
    for digit in whole.chars().chain(fraction.chars()) {
        let digit = u128::from(digit.to_digit(16)?);
        if mantissa >> 100 == 0 {
            mantissa = mantissa << 4 | digit;
        } else {
            mantissa |= u128::from(digit != 0);
            exponent += 4;
        }
    }
    if mantissa == 0 {
        return Some(0.0);
    }
    let (precision, lowest_exponent) = match dtype {
        DType::Fp16 => (11, -24),
        DType::Bf16 => (8, -133),
        DType::Fp32 => (24, -149),
        _ => (53, -1074),
    };
    let excess = (i64::from(mantissa.ilog2()) + 1 - precision).max(lowest_exponent - exponent);
    if excess > 0 {
        let shift = excess.min(120);
        mantissa = (mantissa + (1 << (shift - 1)) - 1 + (mantissa >> shift & 1)) >> shift;
        exponent += excess;
    }
    // Two steps, because one power of two cannot reach the subnormals' exponents.
    let exponent = exponent.min(2000);
    let power = |exponent: i64| f64::from_bits(((exponent + 1023) as u64) << 52);
    Some(dtype.round(mantissa as f64 * power(exponent / 2) * power(exponent - exponent / 2)))
}

/// Displays as Apple writes floats: `0x1.8p+1`, with subnormals normalised.
pub struct Hex(pub f64);

impl fmt::Display for Hex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, magnitude) = (if self.0.is_sign_negative() { "-" } else { "" }, self.0.abs());
        let (normal, bias) = match magnitude {
            0.0 => return write!(f, "{sign}0x0p+0"),
            f64::INFINITY => return write!(f, "{sign}inf"),
            _ if magnitude.is_nan() => return f.write_str("nan"),
            _ if magnitude.is_subnormal() => (magnitude * (1u128 << 64) as f64, 1023 + 64),
            _ => (magnitude, 1023),
        };
        let fraction = format!(".{:013x}", normal.to_bits() & ((1 << 52) - 1));
        let exponent = (normal.to_bits() >> 52) as i64 - bias;
        write!(f, "{sign}0x1{}p{exponent:+}", fraction.trim_end_matches(['0', '.']))
    }
}

#[cfg(test)]
mod tests {
    use anekit_ir::{Tensor, Type};

    use super::*;

    #[test]
    fn floats_are_spelt_as_apple_spells_them() {
        let values = [0.0, -0.0, 1.0, 1.0 / 16_777_216.0, -10000.0, 5e-324, f64::NEG_INFINITY, f64::NAN];
        let texts = ["0x0p+0", "-0x0p+0", "0x1p+0", "0x1p-24", "-0x1.388p+13", "0x1p-1074", "-inf", "nan"];
        assert_eq!(values.map(|value| Hex(value).to_string()), texts);
        assert_eq!(
            texts.map(|text| parse_float(text, DType::Fp64).unwrap().to_bits()),
            values.map(f64::to_bits)
        );
    }

    #[test]
    fn every_fp16_survives_both_notations() {
        let bytes = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        let all = Tensor::new(Type::new(DType::Fp16, &[1 << 16]), bytes).unwrap();
        for value in all.values().filter(|value| !value.is_nan()) {
            for text in [Hex(value).to_string(), format!("{value:e}")] {
                assert_eq!(parse_float(&text, DType::Fp16).unwrap().to_bits(), value.to_bits(), "{text}");
            }
        }
    }

    #[test]
    fn literals_are_rounded_once() {
        for (text, dtype, expected) in [
            ("2049", DType::Fp16, 2048.0),
            ("2051", DType::Fp16, 2052.0),
            ("2049.00000000000000000000001", DType::Fp16, 2050.0),
            ("2048.9999999999995454", DType::Fp16, 2048.0),
            ("2048.9999999999995453", DType::Fp16, 2048.0),
            ("0.205099999999999999999999e4", DType::Fp16, 2050.0),
            ("65519.99999999999999999999", DType::Fp16, 65504.0),
            ("1e9", DType::Fp16, f64::INFINITY),
            ("16777217.0000000000000001", DType::Fp32, 16_777_218.0),
            ("0x1.002p+11", DType::Fp16, 2048.0),
            ("0x1.00200000000000000000000000000000000001p+11", DType::Fp16, 2050.0),
            ("0x1p-25", DType::Fp16, 0.0),
            ("0x1.00000000000008p+0", DType::Fp64, 1.0),
            ("0x1.000000000000081p+0", DType::Fp64, 1.0 + f64::EPSILON),
            ("0x1p+99999999999999999999", DType::Fp32, f64::INFINITY),
            ("0x1p-99999999999999999999", DType::Fp32, 0.0),
        ] {
            assert_eq!(parse_float(text, dtype), Some(expected), "{text}");
        }
    }
}
