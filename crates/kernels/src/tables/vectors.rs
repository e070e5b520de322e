//! [`super::Table::at`] on vectors. The caller rounds the results to fp16.

use rten_vecmath::Erf;

use super::knots::{self, Segments};
use super::{Curve, LN_2, LOG_OF_ZERO, LOG2_E, POWERS};
use crate::Arithmetic;
use crate::simd::{Ints, Lanes, Vector};

const INFINITY: f32 = f32::INFINITY;

#[inline(always)]
fn rounded<L: Lanes>(x: Vector<L>) -> Vector<L> {
    x.finish(Arithmetic::Chip)
}

/// A place outside the table gives some number.
#[inline(always)]
fn interpolated<L: Lanes>(table: &Segments, place: Vector<L>, first: f32) -> Vector<L> {
    let whole = place.max(place.all(first)).min(place.all(first + 31.0)).floor();
    let index = (whole - place.all(first)).truncate();
    index.pick(&table.starts).add_product(place - whole, index.pick(&table.rises))
}

#[inline(always)]
fn with_sign<L: Lanes>(size: Vector<L>, x: Vector<L>) -> Vector<L> {
    size | (x & x.all(-0.0))
}

/// The fraction from 1/2 to 1 of a positive number, and its power of two.
#[inline(always)]
fn split<L: Lanes>(x: Vector<L>) -> (Vector<L>, Ints<L>) {
    let bits = x.bits();
    (
        ((bits & bits.all(0x7F_FFFF)) | x.all(0.5).bits()).as_floats(),
        bits.shifted_right::<23>() - bits.all(126),
    )
}

#[inline(always)]
fn two_to<L: Lanes>(exponent: Ints<L>) -> Vector<L> {
    (exponent + exponent.all(127)).shifted_left::<23>().as_floats()
}

/// `result` for finite positive numbers, 0 for negative ones, and the given values for 0 and infinity.
#[inline(always)]
fn at_edges<L: Lanes>(x: Vector<L>, result: Vector<L>, [of_zero, of_infinity]: [f32; 2]) -> Vector<L> {
    let zero = x.all(0.0);
    let result = x.equals(x.all(INFINITY)).select(x.all(of_infinity), result);
    x.equals(zero).select(x.all(of_zero), x.at_least(zero).select(result, zero))
}

#[inline(always)]
pub fn curve<L: Lanes>(curve: Curve, x: Vector<L>) -> Vector<L> {
    let [below, above] = curve.tails;
    let inner = interpolated(curve.segments, x * x.all(16.0 / curve.reach), -16.0);
    let y = x.at_least(x.all(-curve.reach)).select(inner, x.all(below[1]).add_product(x, x.all(below[0])));
    let y = x.all(curve.reach).at_least(x).select(y, x.all(above[1]).add_product(x, x.all(above[0])));
    let y = x.at_least(x.all(curve.clamps[1])).select(x.all(1.0), y);
    x.at_least(x.all(curve.clamps[0])).select(y, x.all(0.0))
}

#[inline(always)]
pub fn tanh<L: Lanes>(x: Vector<L>) -> Vector<L> {
    let inner = interpolated(&knots::TANH, x.abs() * x.all(8.0), 0.0);
    with_sign(x.abs().at_least(x.all(4.0)).select(x.all(1.0), inner), x)
}

#[inline(always)]
pub fn erf<L: Lanes>(x: Vector<L>) -> Vector<L> {
    let is_inside = x.all(2.0).at_least(x.abs());
    let inner = with_sign(interpolated(&knots::ERF, x.abs() * x.all(16.0), 0.0), x);
    if is_inside.all() { inner } else { is_inside.select(inner, x.apply(&Erf {})) }
}

#[inline(always)]
pub fn exp2<L: Lanes>(x: Vector<L>) -> Vector<L> {
    // At the upper end the result is 65536, which rounds to infinity.
    let power = x.max(x.all(POWERS[0])).min(x.all(POWERS[1]));
    let (whole, table) = (power.floor(), &*knots::EXP2);
    let place = (power - whole) * x.all(32.0);
    let index = place.truncate();
    let rise = rounded((place - index.to_floats()) * index.pick(&table.rises));
    let result = rounded(index.pick(&table.starts) + rise) * two_to(whole.truncate());
    x.at_least(x.all(POWERS[0])).select(result, x.all(0.0))
}

#[inline(always)]
pub fn exp<L: Lanes>(x: Vector<L>) -> Vector<L> {
    exp2(rounded(x * x.all(LOG2_E)))
}

#[inline(always)]
pub fn log<L: Lanes>(x: Vector<L>) -> Vector<L> {
    let (fraction, exponent) = split(x);
    let power = rounded(interpolated(&knots::LOG2, fraction * x.all(64.0), 32.0)) + exponent.to_floats();
    at_edges(x, rounded(power) * x.all(LN_2), [LOG_OF_ZERO, INFINITY])
}

/// The table's value for the fraction, and half the power of two.
#[inline(always)]
fn root<L: Lanes>(table: &Segments, x: Vector<L>) -> (Vector<L>, Ints<L>) {
    let (fraction, exponent) = split(x);
    let place = fraction * two_to((exponent & exponent.all(1)) + exponent.all(4));
    (rounded(interpolated(table, place, 0.0)), exponent.shifted_right::<1>())
}

#[inline(always)]
pub fn sqrt<L: Lanes>(x: Vector<L>) -> Vector<L> {
    let (value, exponent) = root(&knots::SQRT, x);
    at_edges(x, value * two_to(exponent), [0.0, INFINITY])
}

#[inline(always)]
pub fn rsqrt<L: Lanes>(x: Vector<L>) -> Vector<L> {
    let (value, exponent) = root(&knots::RSQRT, x);
    at_edges(x, value * two_to(exponent.all(0) - exponent), [INFINITY, 0.0])
}

#[inline(always)]
pub fn inverse<L: Lanes>(x: Vector<L>) -> Vector<L> {
    let (fraction, exponent) = split(x.abs());
    let value = rounded(interpolated(&knots::INVERSE, fraction * x.all(64.0), 32.0));
    with_sign(at_edges(x.abs(), value * two_to(exponent.all(0) - exponent), [INFINITY, 0.0]), x + x.all(0.0))
}
