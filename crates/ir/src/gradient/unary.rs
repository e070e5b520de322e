//! Functions of one element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LN_2};

use anekit_base::Result;

use super::Step;
use crate::{Builder, Op, Value};

/// Beyond this, Gaussian tails are 0 in fp32's precision. Clipping there keeps squares small.
const TAIL: f32 = 8.0;

pub fn cast(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let dtype = step.call.ty("x").dtype;
    step.give("x", || b.cast(g, dtype.name()))
}

pub fn unary(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (op, x, y) = (step.call.op, step.call.value("x"), step.result);
    let [alpha, beta] = step.call.parameters()?;
    // Powers are applied to the gradient one factor at a time, since they could overflow alone.
    step.give("x", || match op {
        Op::LinearActivation => b.times(g, alpha),
        Op::Square => b.times(g, 2.0).and_then(|g| b.mul(g, x)),
        Op::Sqrt => b.times(g, 0.5).and_then(|g| b.real_div(g, y)),
        Op::Rsqrt => b.times(g, -0.5).and_then(|g| b.product(g, &[y, y, y])),
        Op::Inverse => b.times(g, -1.0).and_then(|g| b.product(g, &[y, y])),
        Op::Log => b.plus(x, alpha).and_then(|x| b.real_div(g, x)),
        _ => slope(b, op, x, y, [alpha, beta]).and_then(|slope| b.mul(g, slope)),
    })
}

/// The derivative of `y = op(x)`.
fn slope(b: &mut Builder, op: Op, x: Value, y: Value, [alpha, beta]: [f64; 2]) -> Result<Value> {
    match op {
        Op::Abs => b.sign(x),
        Op::Relu => b.sign(y),
        Op::LeakyRelu => leaky(b, x, alpha),
        Op::Clip | Op::Threshold => b.is_same(x, y),
        Op::Relu6 => is_between(b, y, 6.0),
        Op::SigmoidHard => is_between(b, y, 1.0).and_then(|inside| b.times(inside, alpha)),
        Op::ClampedRelu => {
            let below = b.rest_of(beta, y).and_then(|room| b.is_positive(room))?;
            leaky(b, x, alpha).and_then(|slope| b.mul(slope, below))
        }
        Op::ThresholdedRelu => {
            let below = b.rest_of(alpha, x).and_then(|lack| b.is_positive(lack))?;
            b.rest_of(1.0, below)
        }
        Op::Elu => {
            let (zero, above) = (b.scalar_like(x, 0.0), b.is_positive(x)?);
            let curve = b.minimum(x, zero).and_then(|low| b.exp(low))?;
            let curve = b.sub(curve, above).and_then(|curve| b.times(curve, alpha))?;
            b.add(curve, above)
        }
        Op::Exp => Ok(y),
        Op::Exp2 => b.times(y, LN_2),
        Op::Sigmoid => b.rest_of(1.0, y).and_then(|rest| b.mul(y, rest)),
        Op::Softplus => b.sigmoid(x),
        Op::Softsign => {
            let rest = b.abs(y).and_then(|size| b.rest_of(1.0, size))?;
            b.mul(rest, rest)
        }
        Op::Silu => b.sigmoid(x).and_then(|gate| gated(b, gate, y)),
        Op::Gelu => gelu(b, x, alpha as usize),
        Op::Erf => {
            let bell = b.clip(x, -TAIL, TAIL).and_then(|x| gaussian(b, x, 1.0))?;
            b.times(bell, FRAC_2_SQRT_PI)
        }
        Op::Tanh => one_minus_square(b, y),
        Op::ScaledTanh => {
            let tanh = b.times(x, beta).and_then(|x| b.tanh(x))?;
            one_minus_square(b, tanh).and_then(|slope| b.times(slope, alpha * beta))
        }
        _ => trigonometric(b, op, x, y),
    }
}

fn trigonometric(b: &mut Builder, op: Op, x: Value, y: Value) -> Result<Value> {
    match op {
        Op::Sin => b.cos(x),
        Op::Cos => b.sin(x).and_then(|sine| b.times(sine, -1.0)),
        Op::Tan => b.mul(y, y).and_then(|square| b.plus(square, 1.0)),
        Op::Sinh => b.cosh(x),
        Op::Cosh => b.sinh(x),
        Op::Asin | Op::Acos => {
            let slope = one_minus_square(b, x).and_then(|rest| b.rsqrt(rest, 0.0))?;
            b.times(slope, if op == Op::Asin { 1.0 } else { -1.0 })
        }
        Op::Atan => b.cos(y).and_then(|cosine| b.mul(cosine, cosine)),
        Op::Atanh => one_minus_square(b, x).and_then(|rest| b.inverse(rest, 0.0)),
        _ => unreachable!("{op} needs a slope, and a case in the tests of gradients"),
    }
}

fn leaky(b: &mut Builder, x: Value, alpha: f64) -> Result<Value> {
    let rise = b.is_positive(x).and_then(|above| b.times(above, 1.0 - alpha))?;
    b.plus(rise, alpha)
}

/// For `y` from 0 to `top`, 1 where it is at neither end.
fn is_between(b: &mut Builder, y: Value, top: f64) -> Result<Value> {
    let room = b.rest_of(top, y)?;
    b.minimum(y, room).and_then(|nearest| b.is_positive(nearest))
}

fn one_minus_square(b: &mut Builder, x: Value) -> Result<Value> {
    b.mul(x, x).and_then(|square| b.rest_of(1.0, square))
}

/// `exp(-rate * x^2)`.
fn gaussian(b: &mut Builder, x: Value, rate: f64) -> Result<Value> {
    let power = b.times(x, -rate).and_then(|scaled| b.mul(scaled, x))?;
    b.exp(power)
}

/// The slope of `x * gate`, where `gate` is `sigmoid(u)` and `reach` is `x * gate * du/dx`.
fn gated(b: &mut Builder, gate: Value, reach: Value) -> Result<Value> {
    let bend = b.rest_of(1.0, gate).and_then(|rest| b.mul(reach, rest))?;
    b.add(gate, bend)
}

/// `mode` counts as in [`crate::ops::GELU_MODES`].
fn gelu(b: &mut Builder, x: Value, mode: usize) -> Result<Value> {
    let x = b.clip(x, -2.0 * TAIL, 2.0 * TAIL)?;
    let (u, stretch) = match mode {
        0 => {
            let erf = b.times(x, FRAC_1_SQRT_2).and_then(|x| b.erf(x))?;
            let bell = gaussian(b, x, 0.5).and_then(|bell| b.mul(bell, x))?;
            let twice = b.times(bell, FRAC_2_PI.sqrt()).and_then(|bell| b.add(erf, bell))?;
            return b.plus(twice, 1.0).and_then(|twice| b.times(twice, 0.5));
        }
        // `(1 + tanh(v)) / 2` is `sigmoid(2 * v)`.
        1 => {
            let linear = b.times(x, 2.0 * FRAC_2_PI.sqrt())?;
            let cubic = b.times(linear, 0.044715).and_then(|small| b.product(small, &[x, x]))?;
            (b.add(linear, cubic)?, b.times(cubic, 3.0).and_then(|thrice| b.add(linear, thrice))?)
        }
        _ => b.times(x, 1.702).map(|u| (u, u))?,
    };
    let gate = b.sigmoid(u)?;
    b.mul(stretch, gate).and_then(|reach| gated(b, gate, reach))
}
