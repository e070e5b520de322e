//! Rotary position embeddings in one pass.

use crate::memory::Shared;
use crate::simd::{Lanes, Vector, with_lanes};
use crate::walk::Walk;
use crate::{Arithmetic, Pool, View};

/// `x * cos + [-upper half, lower half] * sin` over the last axis, rounded as those ops would be. All three
/// have one shape, whose last axis is even.
pub fn rotate(pool: &mut Pool, arithmetic: Arithmetic, operands: [View<'_>; 3], out: &mut [f32]) {
    let walk = &Walk::by_last_axis(operands.map(|operand| operand.layout));
    let (simd, half) = (pool.simd, walk.row_len / 2);
    assert_eq!(out.len(), walk.rows * 2 * half);
    let out = Shared::new(out);
    walk.share(pool, false, &|rows, _| {
        with_lanes!(simd, |l| for row in rows.clone() {
            let (starts, all) = (walk.starts(row), 0..2 * half);
            // SAFETY: `Walk::share` gives each row to one task.
            let out = unsafe { out.part(row * 2 * half, 2 * half) };
            let (x, cos) = (walk.run(0, operands[0], starts, &all), walk.run(1, operands[1], starts, &all));
            let sin = walk.run(2, operands[2], starts, &all);
            match (x.as_floats(), cos.as_floats(), sin.as_floats()) {
                (Some(x), Some(cos), Some(sin)) if half.is_multiple_of(l.count()) => turn(
                    arithmetic,
                    out,
                    #[inline(always)]
                    |at| {
                        [Vector::load(l, &x[at..]), Vector::load(l, &cos[at..]), Vector::load(l, &sin[at..])]
                    },
                ),
                _ => turn(
                    arithmetic,
                    out,
                    #[inline(always)]
                    |at| [x.load(l, at, 0.0), cos.load(l, at, 0.0), sin.load(l, at, 0.0)],
                ),
            }
        })
    });
}

/// `load` gives `x`, `cos` and `sin` from a position on.
#[inline(always)]
fn turn<L: Lanes>(arithmetic: Arithmetic, out: &mut [f32], load: impl Fn(usize) -> [Vector<L>; 3]) {
    let half = out.len() / 2;
    let (lower_out, upper_out) = out.split_at_mut(half);
    for start in (0..half).step_by(L::N) {
        let ([lower, lower_cos, lower_sin], [upper, upper_cos, upper_sin]) =
            (load(start), load(half + start));
        let first = (lower * lower_cos).finish(arithmetic) - (upper * lower_sin).finish(arithmetic);
        let second = (upper * upper_cos).finish(arithmetic) + (lower * upper_sin).finish(arithmetic);
        first.finish(arithmetic).store(&mut lower_out[start..]);
        second.finish(arithmetic).store(&mut upper_out[start..]);
    }
}
