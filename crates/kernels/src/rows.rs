//! Kernels that work along the last axis. Sums are kept in 16 columns on every instruction set, so
//! that the simulator gives the same bits everywhere.

use rten_vecmath::Exp;

use crate::memory::Shared;
use crate::simd::{Lanes, MOST_LANES, Run, Vector, with_lanes};
use crate::walk::Walk;
use crate::{Arithmetic, Format, Pool, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    /// A sum that the chip rounds with ties to even.
    SumTiesToEven,
    Mean,
    MeanMagnitude,
    Max,
    Min,
    /// The largest magnitude.
    Peak,
    L1Norm,
    L2Norm,
    SumOfSquares,
}

/// Folds a run, padded with `identity`, into 16 columns, and then those in pairs.
#[inline(always)]
fn fold<L: Lanes>(
    l: L,
    run: Run<'_>,
    identity: f32,
    step: impl Fn(Vector<L>, Vector<L>) -> Vector<L>,
    pair: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut totals = [Vector::splat(l, identity); 4];
    let totals = &mut totals[..MOST_LANES / L::N];
    let is_plain = run.stride == 1 && run.elements.format == Format::F32;
    let whole = if is_plain { run.len / MOST_LANES * MOST_LANES } else { 0 };
    for bytes in run.elements.bytes[..4 * whole].as_chunks::<{ 4 * MOST_LANES }>().0 {
        for (index, total) in totals.iter_mut().enumerate() {
            *total = step(*total, Vector::widen(l, Format::F32, &bytes[4 * index * L::N..]));
        }
    }
    for start in (whole..run.len).step_by(MOST_LANES) {
        for (index, total) in totals.iter_mut().enumerate() {
            *total = step(*total, run.load(l, start + index * L::N, identity));
        }
    }
    let mut columns = [0.0; MOST_LANES];
    for (index, total) in totals.iter().enumerate() {
        total.store(&mut columns[index * L::N..]);
    }
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|column| columns[column] = pair(columns[column], columns[column + half]));
    }
    columns[0]
}

#[inline(always)]
fn max_or_nan(a: f32, b: f32) -> f32 {
    if a >= b || a.is_nan() { a } else { b }
}

#[inline(always)]
fn sum<L: Lanes>(l: L, run: Run<'_>) -> f32 {
    fold(
        l,
        run,
        0.0,
        #[inline(always)]
        |total, x| total + x,
        |a, b| a + b,
    )
}

#[inline(always)]
fn sum_of_squares<L: Lanes>(l: L, run: Run<'_>) -> f32 {
    fold(
        l,
        run,
        0.0,
        #[inline(always)]
        |total, x| total.add_product(x, x),
        |a, b| a + b,
    )
}

#[inline(always)]
fn sum_of_magnitudes<L: Lanes>(l: L, run: Run<'_>) -> f32 {
    fold(
        l,
        run,
        0.0,
        #[inline(always)]
        |total, x| total + x.abs(),
        |a, b| a + b,
    )
}

#[inline(always)]
fn reduce_run<L: Lanes>(l: L, reduction: Reduction, run: Run<'_>) -> f32 {
    match reduction {
        Reduction::Sum | Reduction::SumTiesToEven => sum(l, run),
        Reduction::Mean => sum(l, run) / run.len as f32,
        Reduction::MeanMagnitude => sum_of_magnitudes(l, run) / run.len as f32,
        Reduction::Max => fold(
            l,
            run,
            f32::NEG_INFINITY,
            #[inline(always)]
            |top, x| top.max_or_nan(x),
            max_or_nan,
        ),
        Reduction::Min => fold(
            l,
            run,
            f32::INFINITY,
            #[inline(always)]
            |low, x| low.min_or_nan(x),
            |a, b| -max_or_nan(-a, -b),
        ),
        Reduction::Peak => fold(
            l,
            run,
            0.0,
            #[inline(always)]
            |top, x| top.max_magnitude(x),
            max_or_nan,
        ),
        Reduction::L1Norm => sum_of_magnitudes(l, run),
        Reduction::L2Norm => sum_of_squares(l, run).sqrt(),
        Reduction::SumOfSquares => sum_of_squares(l, run),
    }
}

/// Runs `$body` on each row of `$x`, with that row's `$width` floats of the dense output.
macro_rules! for_each_row {
    ($pool:expr, $x:expr, $out:expr, $width:expr, |$l:ident, $row:ident, $target:ident| $body:expr) => {{
        let (walk, simd, width) = (&Walk::by_last_axis([$x.layout]), $pool.simd, $width);
        assert_eq!($out.len(), walk.rows * width);
        let out = Shared::new($out);
        walk.share($pool, false, &|rows, columns| {
            with_lanes!(simd, |$l| for index in rows.clone() {
                let $row = walk.run(0, $x, walk.starts(index), &columns);
                // SAFETY: `Walk::share` gives each row to one task.
                let $target = unsafe { out.part(index * width, width) };
                $body
            })
        });
    }};
}

fn width(x: View<'_>) -> usize {
    x.layout.shape.last().copied().unwrap_or(1)
}

pub fn reduce(pool: &mut Pool, arithmetic: Arithmetic, reduction: Reduction, x: View<'_>, out: &mut [f32]) {
    for_each_row!(pool, x, out, 1, |l, row, out| match reduce_run(l, reduction, row) {
        total if reduction == Reduction::SumTiesToEven => {
            Vector::splat(l, total).to_nearest_f16().finish(arithmetic).store(out)
        }
        total => Vector::splat(l, total).finish(arithmetic).store(out),
    });
}

pub fn softmax(pool: &mut Pool, arithmetic: Arithmetic, x: View<'_>, out: &mut [f32]) {
    for_each_row!(pool, x, out, width(x), |l, row, out| {
        row.copy_to(l, 0, out);
        softmax_in_place(l, arithmetic, out);
    });
}

/// `exp(x - top)`. Where the largest element is infinite, the elements equal to it share the whole.
#[inline(always)]
pub(crate) fn relative_weight<L: Lanes>(x: Vector<L>, top: Vector<L>) -> Vector<L> {
    // Below this `exp` is subnormal in fp32: slow on some processors, and of no weight.
    const NEGLIGIBLE: f32 = -80.0;
    let zero = x.all(0.0);
    let shifted = x.equals(top).select(zero, x - top);
    let negligible = x.all(NEGLIGIBLE).at_least(shifted);
    if negligible.all() {
        zero
    } else {
        negligible.select(zero, negligible.select(zero, shifted).apply(&Exp {}))
    }
}

#[inline(always)]
fn softmax_in_place<L: Lanes>(l: L, arithmetic: Arithmetic, row: &mut [f32]) {
    let top = fold(
        l,
        (&*row).into(),
        f32::NEG_INFINITY,
        #[inline(always)]
        |top, x| top.max(x),
        f32::max,
    );
    let (top, zero) = (Vector::splat(l, top), Vector::splat(l, 0.0));
    for lanes in row.chunks_mut(L::N) {
        relative_weight(Run::from(&*lanes).load(l, 0, f32::NEG_INFINITY), top).store(lanes);
    }
    let total = match arithmetic {
        Arithmetic::Chip => sum_in_any_order(row),
        Arithmetic::Float => sum(l, (&*row).into()),
    };
    let share = zero.all(total.recip());
    for lanes in row.chunks_mut(L::N) {
        (Run::from(&*lanes).load(l, 0, 0.0) * share).finish(arithmetic).store(lanes);
    }
}

/// Adds numbers from 0 to 1 without rounding on the way, so that their places do not matter: a decoder's
/// programs of different widths then give the same bits. It is exact for up to 2^14 of them.
#[inline(always)]
fn sum_in_any_order(row: &[f32]) -> f32 {
    // Adding this and taking it away rounds to a multiple of 2^-38.
    const GRID: f64 = 16384.0;
    let (mut totals, (whole, rest)) = ([0.0; MOST_LANES], row.as_chunks::<MOST_LANES>());
    let mut add = |lanes: &[f32]| {
        totals.iter_mut().zip(lanes).for_each(|(total, &x)| *total += (f64::from(x) + GRID) - GRID);
    };
    whole.iter().for_each(|lanes| add(lanes));
    add(rest);
    totals.iter().sum::<f64>() as f32
}

/// `x / sqrt(mean(x * x) + epsilon) * gain + bias`, where `gain` and `bias` have a value for each column.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    /// Whether `x` first loses its mean.
    pub centres: bool,
    pub epsilon: f32,
    pub gain: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
}

/// In fp32, with one rounding at the end.
pub fn norm(pool: &mut Pool, arithmetic: Arithmetic, norm: Norm<'_>, x: View<'_>, out: &mut [f32]) {
    for_each_row!(pool, x, out, width(x), |l, row, out| {
        row.copy_to(l, 0, out);
        if norm.centres {
            let mean = Vector::splat(l, sum(l, (&*out).into()) / row.len as f32);
            for lanes in out.chunks_mut(l.count()) {
                (Vector::load_some(l, lanes) - mean).store(lanes);
            }
        }
        let scale = (sum_of_squares(l, (&*out).into()) / row.len as f32 + norm.epsilon).sqrt().recip();
        for start in (0..row.len).step_by(l.count()) {
            let mut x = Vector::load_some(l, &out[start..]) * Vector::splat(l, scale);
            if let Some(gain) = norm.gain {
                x = x * Vector::load_some(l, &gain[start..]);
            }
            if let Some(bias) = norm.bias {
                x = x + Vector::load_some(l, &bias[start..]);
            }
            x.finish(arithmetic).store(&mut out[start..]);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;
    use crate::testing::{assert_close, halves, pools};

    #[test]
    fn reductions_match_f64_and_have_the_same_bits_on_every_instruction_set() {
        let xs = halves(&mut fastrand::Rng::with_seed(5), 200 * 203, 2, 6);
        let layout = Layout::dense(&[200, 203]);
        type Definition = fn(&mut dyn Iterator<Item = f64>) -> f64;
        let cases: [(Reduction, Definition); 9] = [
            (Reduction::Sum, |xs| xs.sum()),
            (Reduction::Mean, |xs| xs.sum::<f64>() / 203.0),
            (Reduction::MeanMagnitude, |xs| xs.map(f64::abs).sum::<f64>() / 203.0),
            (Reduction::Max, |xs| xs.fold(f64::MIN, f64::max)),
            (Reduction::Min, |xs| xs.fold(f64::MAX, f64::min)),
            (Reduction::Peak, |xs| xs.map(f64::abs).fold(0.0, f64::max)),
            (Reduction::L1Norm, |xs| xs.map(f64::abs).sum()),
            (Reduction::L2Norm, |xs| xs.map(|x| x * x).sum::<f64>().sqrt()),
            (Reduction::SumOfSquares, |xs| xs.map(|x| x * x).sum()),
        ];
        for (reduction, definition) in cases {
            let run = |pool: &mut Pool| {
                let mut out = vec![0.0; 200];
                reduce(pool, Arithmetic::Float, reduction, View::new(&xs[..], &layout), &mut out);
                out
            };
            let results: Vec<Vec<f32>> = pools().iter_mut().map(run).collect();
            assert_close(
                &results[0],
                xs.chunks(203).map(|row| definition(&mut row.iter().map(|&x| x.into()))),
                1e-5,
            );
            assert!(results.iter().all(|result| *result == results[0]), "{reduction:?}");
        }
    }

    #[test]
    fn softmax_stays_finite_on_infinite_rows() {
        let inf = f32::INFINITY;
        let xs = [0.0, 3f32.ln(), -inf, -inf, -inf, -inf, 1.0, inf, 2.0];
        for pool in &mut pools() {
            let mut out = [0.0; 9];
            softmax(pool, Arithmetic::Float, View::new(&xs[..], &Layout::dense(&[3, 3])), &mut out);
            assert_close(&out, [0.25, 0.75, 0.0, 1.0 / 3.0, 1.0 / 3.0, 1.0 / 3.0, 0.0, 1.0, 0.0], 1e-6);
        }
    }
}
