//! Kernels that treat each element on its own.

use std::ops::Range;

use rten_vecmath::{ApproxGelu, Erf, Exp, Sigmoid, Silu, Tanh};

use crate::gelu::gelu;
use crate::memory::Shared;
use crate::simd::{Lanes, MOST_LANES, Run, Simd, Vector, with_lanes};
use crate::tables::{Curve, vectors};
use crate::walk::Walk;
use crate::{Arithmetic, Format, Layout, Pool, Table, View};

#[derive(Clone, Copy)]
pub enum Unary<'a> {
    /// Only rounds, as the arithmetic does.
    Identity,
    Abs,
    Erf,
    Exp,
    Gelu,
    GeluTanh,
    Relu,
    Sigmoid,
    Silu,
    Tanh,
    /// A function as the chip has it. Only for [`Arithmetic::Chip`].
    Table(Table),
    /// Any other function, one element at a time.
    Scalar(&'a (dyn Fn(f32) -> f32 + Sync)),
}

#[derive(Clone, Copy)]
pub enum Binary<'a> {
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    /// Any other function, one pair at a time.
    Scalar(&'a (dyn Fn(f32, f32) -> f32 + Sync)),
}

/// A task's share of an elementwise op with a dense result.
struct Share<'a, const N: usize> {
    walk: &'a Walk<N>,
    inputs: [View<'a>; N],
    out: Shared<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
    arithmetic: Arithmetic,
}

impl<const N: usize> Share<'_, N> {
    #[inline(always)]
    fn map<L: Lanes>(&self, l: L, function: impl Fn([Vector<L>; N]) -> Vector<L>) {
        let (walk, zero, arithmetic) = (self.walk, Vector::splat(l, 0.0), self.arithmetic);
        for row in self.rows.clone() {
            let starts = walk.starts(row);
            let runs: [Run<'_>; N] =
                std::array::from_fn(|i| walk.run(i, self.inputs[i], starts, &self.columns));
            // SAFETY: `Walk::share` gives each task its own rectangle of the dense result.
            let out = unsafe { self.out.part(row * walk.row_len + self.columns.start, self.columns.len()) };
            let mut operands = [zero; N];
            let mut done = 0;
            // The common case, fp32 that is contiguous or broadcast, without a decision per vector.
            if runs.iter().all(|run| run.elements.format == Format::F32 && run.stride <= 1) {
                done = out.len() / L::N * L::N;
                match arithmetic {
                    Arithmetic::Float => map_whole(
                        l,
                        runs,
                        &mut out[..done],
                        #[inline(always)]
                        |operands| function(operands).finish(Arithmetic::Float),
                    ),
                    Arithmetic::Chip => map_whole(
                        l,
                        runs,
                        &mut out[..done],
                        #[inline(always)]
                        |operands| function(operands).finish(Arithmetic::Chip),
                    ),
                }
            }
            for start in (done..out.len()).step_by(L::N) {
                for (operand, run) in operands.iter_mut().zip(runs) {
                    *operand = run.load(l, start, 0.0);
                }
                function(operands).finish(arithmetic).store(&mut out[start..]);
            }
        }
    }

    #[inline(always)]
    fn map_scalar<L: Lanes>(&self, l: L, function: impl Fn([f32; N]) -> f32) {
        self.map(
            l,
            #[inline(always)]
            |operands| {
                let (lanes, mut results) = (operands.map(Vector::to_array), [0.0; 16]);
                (0..L::N).for_each(|lane| results[lane] = function(lanes.map(|lanes| lanes[lane])));
                Vector::load(l, &results)
            },
        );
    }
}

/// Fills `out`, a whole number of vectors, from fp32 runs whose strides are 0 or 1.
#[inline(always)]
fn map_whole<L: Lanes, const N: usize>(
    l: L,
    runs: [Run<'_>; N],
    out: &mut [f32],
    function: impl Fn([Vector<L>; N]) -> Vector<L>,
) {
    let (mut repeated, mut operands) = ([[0.0; MOST_LANES]; N], [Vector::splat(l, 0.0); N]);
    let mut sources: [(&[u8], usize); N] = [(&[], 0); N];
    for ((source, repeated), run) in sources.iter_mut().zip(&mut repeated).zip(runs) {
        Vector::splat(l, run.get(0)).store(repeated);
        *source = match run.stride {
            0 => (bytemuck::cast_slice(repeated), 0),
            _ => (&run.elements.bytes[..4 * out.len()], 4 * L::N),
        };
    }
    for (index, out) in out.chunks_exact_mut(L::N).enumerate() {
        for (operand, (bytes, step)) in operands.iter_mut().zip(sources) {
            // SAFETY: a source is one vector with no step, or as long as `out`.
            let bytes = unsafe { bytes.get_unchecked(index * step..index * step + 4 * L::N) };
            *operand = Vector::widen(l, Format::F32, bytes);
        }
        function(operands).store(out);
    }
}

fn share_out<const N: usize>(
    pool: &mut Pool,
    arithmetic: Arithmetic,
    inputs: [View<'_>; N],
    out: &mut [f32],
    task: &(dyn Fn(Share<'_, N>) + Sync),
) {
    let walk = &Walk::merged(inputs.map(|input| input.layout));
    assert_eq!(out.len(), walk.rows * walk.row_len);
    let out = Shared::new(out);
    walk.share(pool, true, &|rows, columns| task(Share { walk, inputs, out, rows, columns, arithmetic }));
}

/// Compiles each arm as its own loop for each instruction set.
macro_rules! map_each {
    ($simd:expr, $share:expr, match $op:ident { $($variant:pat => |$operands:pat_param| $result:expr,)* @ $scalar:pat => $function:expr, $(@ $other:pat => $arm:expr,)? }) => {
        match $op {
            $($other => $arm,)?
            $($variant => with_lanes!($simd, |l| $share.map(l, #[inline(always)] |$operands| $result)),)*
            $scalar => with_lanes!($simd, |l| $share.map_scalar(l, $function)),
        }
    };
}

pub fn unary(pool: &mut Pool, arithmetic: Arithmetic, op: Unary<'_>, x: View<'_>, out: &mut [f32]) {
    let simd = pool.simd;
    share_out(pool, arithmetic, [x], out, &|share| {
        map_each!(simd, share, match op {
            Unary::Identity => |[x]| x,
            Unary::Abs => |[x]| x.abs(),
            Unary::Erf => |[x]| erf(x),
            Unary::Exp => |[x]| x.apply(&Exp {}),
            Unary::Gelu => |[x]| gelu(x),
            Unary::GeluTanh => |[x]| x.apply(&ApproxGelu {}),
            Unary::Relu => |[x]| x.max_or_nan(x.all(0.0)),
            Unary::Sigmoid => |[x]| x.apply(&Sigmoid {}),
            Unary::Silu => |[x]| x.apply(&Silu {}),
            Unary::Tanh => |[x]| x.apply(&Tanh {}),
            @ Unary::Scalar(function) => |[x]| function(x),
            @ Unary::Table(table) => look_up(simd, table, &share),
        })
    });
}

/// The library's is off by 4e-7 at any size, so small numbers take the series.
#[inline(always)]
fn erf<L: Lanes>(x: Vector<L>) -> Vector<L> {
    let (square, mut series) = (x * x, x.all(-1.0 / 1320.0));
    for term in [1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0] {
        series = x.all(term).add_product(square, series);
    }
    x.all(0.25)
        .at_least(square)
        .select(x * series * x.all(std::f32::consts::FRAC_2_SQRT_PI), x.apply(&Erf {}))
}

fn look_up(simd: Simd, table: Table, share: &Share<'_, 1>) {
    let curve = Curve::of(table);
    map_each!(simd, share, match table {
        Table::Sigmoid | Table::Gelu | Table::Silu => |[x]| vectors::curve(curve, x),
        Table::Erf => |[x]| vectors::erf(x),
        Table::Exp => |[x]| vectors::exp(x),
        Table::Exp2 => |[x]| vectors::exp2(x),
        Table::Inverse => |[x]| vectors::inverse(x),
        Table::Log => |[x]| vectors::log(x),
        Table::Rsqrt => |[x]| vectors::rsqrt(x),
        Table::Sqrt => |[x]| vectors::sqrt(x),
        Table::Tanh => |[x]| vectors::tanh(x),
        // The compiler leaves these to the host, so only programs that run as they are have them.
        @ Table::Sin | Table::Cos => |[x]| table.at(x),
    })
}

/// `x` and `y` have one shape: broadcasting is in their strides.
pub fn binary(
    pool: &mut Pool,
    arithmetic: Arithmetic,
    op: Binary<'_>,
    x: View<'_>,
    y: View<'_>,
    out: &mut [f32],
) {
    let simd = pool.simd;
    share_out(pool, arithmetic, [x, y], out, &|share| {
        map_each!(simd, share, match op {
            Binary::Add => |[x, y]| x + y,
            Binary::Sub => |[x, y]| x - y,
            Binary::Mul => |[x, y]| x * y,
            Binary::Div => |[x, y]| x / y,
            Binary::Max => |[x, y]| x.max_or_nan(y),
            Binary::Min => |[x, y]| x.min_or_nan(y),
            @ Binary::Scalar(function) => |[x, y]| function(x, y),
        })
    });
}

/// Copies `from` to the places that `to` names in `out`, which must all differ. The chip reads NaN
/// as +inf and -0 as +0.
pub fn copy(pool: &mut Pool, arithmetic: Arithmetic, from: View<'_>, to: &Layout, out: &mut [f32]) {
    let mut reach = 1;
    for (&extent, &stride) in to.shape.iter().zip(&to.strides).rev().filter(|(extent, _)| **extent > 1) {
        assert!(stride >= reach, "the target's places overlap");
        reach += (extent - 1) * stride;
    }
    let (walk, simd, out) = (&Walk::merged([from.layout, to]), pool.simd, Shared::new(out));
    walk.share(pool, true, &|rows, columns| {
        with_lanes!(simd, |l| {
            let stride = walk.strides[1];
            for row in rows.clone() {
                let starts = walk.starts(row);
                let run = walk.run(0, from, starts, &columns);
                // SAFETY: the strides were checked above, so the spans of different rectangles are apart.
                let out = unsafe { out.part(starts[1] + columns.start * stride, (run.len - 1) * stride + 1) };
                copy_run(l, arithmetic, run, stride, out);
            }
        })
    });
}

#[inline(always)]
fn copy_run<L: Lanes>(l: L, arithmetic: Arithmetic, run: Run<'_>, stride: usize, out: &mut [f32]) {
    if stride == 1 && arithmetic == Arithmetic::Float {
        return run.copy_to(l, 0, out);
    }
    for start in (0..run.len).step_by(L::N) {
        let mut x = run.load(l, start, 0.0);
        if arithmetic == Arithmetic::Chip {
            x = x.is_number().select(x + x.all(0.0), x.all(f32::INFINITY));
        }
        match stride {
            1 => x.store(&mut out[start..]),
            _ => {
                let targets = out[start * stride..].iter_mut().step_by(stride).take(L::N);
                targets.zip(x.to_array()).for_each(|(target, lane)| *target = lane);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::testing::{assert_close, halves, pools};

    #[test]
    fn activations_match_f64_over_all_of_fp16() {
        let xs: Vec<f32> =
            (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).filter(|x| !x.is_nan()).collect();
        type Definition = fn(f64) -> f64;
        let cases: [(Unary<'_>, Definition); 6] = [
            (Unary::Abs, f64::abs),
            (Unary::Exp, |x| f64::from(x.exp() as f32)),
            (Unary::Relu, |x| x.max(0.0)),
            (Unary::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
            (Unary::Tanh, f64::tanh),
            (Unary::Scalar(&f32::floor), f64::floor),
        ];
        for pool in &mut pools() {
            for (op, definition) in cases {
                let mut out = vec![0.0; xs.len()];
                unary(pool, Arithmetic::Float, op, View::new(&xs[..], &Layout::dense(&[xs.len()])), &mut out);
                assert_close(&out, xs.iter().map(|&x| definition(x.into())), 1e-6);
            }
        }
    }

    #[test]
    fn erf_keeps_the_digits_of_small_numbers() {
        let xs: Vec<f32> = (-400..20).map(|step| -(1.1f32.powi(step))).collect();
        for pool in &mut pools() {
            let mut out = vec![0.0; xs.len()];
            unary(
                pool,
                Arithmetic::Float,
                Unary::Erf,
                View::new(&xs[..], &Layout::dense(&[xs.len()])),
                &mut out,
            );
            assert!(xs.iter().zip(out).all(|(&x, found)| (found / libm::erff(x) - 1.0).abs() < 2e-6));
        }
    }

    #[test]
    fn the_chip_rounds_broadcast_and_strided_operands_to_fp16() {
        let mut random = fastrand::Rng::with_seed(4);
        let (xs, ys) = (halves(&mut random, 5 * 70 * 61, 9, 20), halves(&mut random, 70 * 61, 9, 20));
        let shape = [5, 70, 61];
        let x_layout = Layout::dense(&shape);
        for y_layout in [Layout::dense(&[70, 1]), Layout::dense(&[61]), Layout::dense(&[61, 70]).transposed()]
        {
            let y_layout = y_layout.broadcast(&shape);
            let (x, y) = (View::new(&xs[..], &x_layout), View::new(&ys[..], &y_layout));
            let quotient = |at| crate::mac::round_ties_away(f64::from(x.get(at)) / f64::from(y.get(at)));
            let expected: Vec<u32> = (0..xs.len())
                .map(quotient)
                .map(|q| if q.is_nan() || q == 0.0 { 0 } else { q.to_bits() })
                .collect();
            for pool in &mut pools() {
                let mut out = vec![0.0; xs.len()];
                binary(pool, Arithmetic::Chip, Binary::Div, x, y, &mut out);
                assert!(out.iter().map(|q| q.to_bits()).eq(expected.iter().copied()));
            }
        }
    }

    #[test]
    fn a_copy_fills_only_its_own_places() {
        let (from, layout) = ([1.0, f32::NAN, 3.0], Layout::dense(&[3, 1]));
        let column = Layout::dense(&[3, 2]).sliced(1, 1, 1, 1);
        for pool in &mut pools() {
            let mut out = [9.0; 6];
            copy(pool, Arithmetic::Chip, View::new(&from[..], &layout), &column, &mut out);
            assert_eq!(out, [9.0, 1.0, 9.0, f32::INFINITY, 9.0, 3.0]);
        }
    }
}
