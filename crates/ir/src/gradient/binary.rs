//! Functions of two elements, which broadcast.

use anekit_base::Result;

use super::Step;
use crate::{Builder, Op, Value};

pub fn binary(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (x, y, result) = (step.call.value("x"), step.call.value("y"), step.result);
    match step.call.op {
        Op::Add => ["x", "y"].into_iter().try_for_each(|name| step.give_summed(b, name, |_| Ok(g))),
        Op::Sub => {
            step.give_summed(b, "x", |_| Ok(g))?;
            take_from_y(b, step, |_| Ok(g))
        }
        Op::Mul => {
            step.give_summed(b, "x", |b| b.mul(g, y))?;
            step.give_summed(b, "y", |b| b.mul(g, x))
        }
        Op::RealDiv => {
            let share = b.real_div(g, y)?;
            step.give_summed(b, "x", |_| Ok(share))?;
            take_from_y(b, step, |b| b.mul(share, result))
        }
        Op::Mod => {
            step.give_summed(b, "x", |_| Ok(g))?;
            take_from_y(b, step, |b| b.floor_div(x, y).and_then(|times| b.mul(g, times)))
        }
        Op::Maximum | Op::Minimum => {
            // A tie gives each operand half, as in PyTorch.
            let side = b.sub(x, y).and_then(|lead| b.sign(lead))?;
            let lean = b.times(side, if step.call.op == Op::Maximum { 0.5 } else { -0.5 })?;
            step.give_summed(b, "x", |b| b.plus(lean, 0.5).and_then(|share| b.mul(g, share)))?;
            step.give_summed(b, "y", |b| b.rest_of(0.5, lean).and_then(|share| b.mul(g, share)))
        }
        Op::Pow => {
            step.give_summed(b, "x", |b| of_base(b, g, x, y))?;
            // The least epsilon keeps a base of 0 from giving 0 times infinity.
            step.give_summed(b, "y", |b| {
                b.log(x, f32::MIN_POSITIVE).and_then(|log| b.product(g, &[result, log]))
            })
        }
        op => unreachable!("{op} needs a rule, and a case in the tests of gradients"),
    }
}

/// Gives `y` the negative of what `make` builds. Summing comes first, which leaves less to negate.
fn take_from_y(
    b: &mut Builder,
    step: &mut Step<'_>,
    make: impl FnOnce(&mut Builder) -> Result<Value>,
) -> Result<()> {
    let (own, full) = (step.call.shape("y"), step.result_shape());
    step.give("y", || {
        let sums = make(b).and_then(|gradient| b.summed_to(gradient, full, own))?;
        b.times(sums, -1.0)
    })
}

fn of_base(b: &mut Builder, g: Value, base: Value, exponent: Value) -> Result<Value> {
    if b.constant(exponent).and_then(|exponent| exponent.as_scalar()) == Some(2.0) {
        return b.product(g, &[exponent, base]);
    }
    // An exponent of 0 is not lowered, or a base of 0 would give 0 times infinity.
    let step = b.sign(exponent).and_then(|sign| b.abs(sign))?;
    let power = b.sub(exponent, step).and_then(|lower| b.pow(base, lower))?;
    b.product(g, &[exponent, power])
}

pub fn select(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (cond, zero) = (step.call.value("cond"), b.scalar_like(g, 0.0));
    // A fixed condition is a fixed factor, which the engine can apply.
    if let Some(keeps) = b.constant(cond).map(|cond| cond.to_tensor().cast(b.ty(g).dtype)) {
        let keeps = b.add_constant(keeps);
        step.give_summed(b, "a", |b| b.mul(g, keeps))?;
        return step.give_summed(b, "b", |b| b.rest_of(1.0, keeps).and_then(|drops| b.mul(g, drops)));
    }
    step.give_summed(b, "a", |b| b.select(cond, g, zero))?;
    step.give_summed(b, "b", |b| b.select(cond, zero, g))
}
