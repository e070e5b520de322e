//! Faults that other tools have shipped: norms that square, a residual that outgrows fp16, and masks.

use anekit::{DType, Result};
use anekit_ir::{Builder, Value};

use crate::support::{INF, Program, SIMS, assert_close, data, first, first_in_fp32, tensor};

const FLOATS: [DType; 2] = [DType::Fp16, DType::Fp32];
const ROW: [f64; 4] = [900.0, -300.0, 600.0, 1200.0];
const EPSILON: f32 = 1e-6;

type Spelling = fn(&mut Builder, Value) -> Result<Value>;
type Binary = fn(&mut Builder, Value, Value) -> Result<Value>;

fn with(builder: &mut Builder, op: Binary, x: Value, scalar: f64) -> Result<Value> {
    let scalar = builder.scalar_like(x, scalar);
    op(builder, x, scalar)
}

fn sum_of_squares(builder: &mut Builder, x: Value) -> Result<Value> {
    builder.mul(x, x).and_then(|squares| builder.reduce_sum(squares, &[-1], true))
}

const MEAN_SQUARES: [Spelling; 6] = [
    |b, x| b.mul(x, x).and_then(|squares| b.reduce_mean(squares, &[-1], true)),
    |b, x| b.square(x).and_then(|squares| b.reduce_mean(squares, &[1], true)),
    |b, x| with(b, Builder::pow, x, 2.0).and_then(|squares| b.reduce_mean(squares, &[-1], true)),
    |b, x| sum_of_squares(b, x).and_then(|sum| with(b, Builder::mul, sum, 0.25)),
    |b, x| sum_of_squares(b, x).and_then(|sum| with(b, Builder::real_div, sum, 4.0)),
    |b, x| b.reduce_sum_square(x, &[-1], true).and_then(|sum| with(b, Builder::mul, sum, 0.25)),
];

fn root(builder: &mut Builder, mean: Value) -> Result<Value> {
    with(builder, Builder::add, mean, EPSILON.into()).and_then(|sum| builder.sqrt(sum))
}

fn power(builder: &mut Builder, mean: Value, power: f64) -> Result<Value> {
    with(builder, Builder::add, mean, EPSILON.into()).and_then(|sum| with(builder, Builder::pow, sum, power))
}

/// From `x` and the mean of its squares to the norm.
const DIVISIONS: [Binary; 7] = [
    |b, x, mean| b.rsqrt(mean, EPSILON).and_then(|factor| b.mul(x, factor)),
    |b, x, mean| {
        let sum = with(b, Builder::add, mean, EPSILON.into())?;
        b.rsqrt(sum, 1e-12).and_then(|factor| b.mul(factor, x))
    },
    |b, x, mean| power(b, mean, -0.5).and_then(|factor| b.mul(x, factor)),
    |b, x, mean| power(b, mean, 0.5).and_then(|root| b.real_div(x, root)),
    |b, x, mean| root(b, mean).and_then(|root| b.real_div(x, root)),
    |b, x, mean| root(b, mean).and_then(|root| b.inverse(root, 0.0)).and_then(|factor| b.mul(x, factor)),
    |b, x, mean| {
        let (one, root) = (b.scalar_like(x, 1.0), root(b, mean)?);
        b.real_div(one, root).and_then(|factor| b.mul(x, factor))
    },
];

fn rms_norm(builder: &mut Builder, x: Value) -> Result<Value> {
    MEAN_SQUARES[0](builder, x).and_then(|mean| DIVISIONS[0](builder, x, mean))
}

/// A norm must be right with samples and without.
fn check_norm(
    what: &str,
    dtype: DType,
    norm: impl Fn(&mut Builder, Value) -> Result<Value>,
    expected: [f64; 4],
) {
    let inputs = [("x", tensor(dtype, &[1, 4], &ROW))];
    let program = Program::build(&inputs, |builder, ports| norm(builder, ports[0]));
    program.expect_everywhere(what, &inputs, &expected, 0.005);
    program.compile("sim:m4", None).unwrap();
    assert_close(what, &first(&program.run_folder("sim", &inputs).unwrap()), &expected, 0.005);
}

#[test]
fn no_spelling_of_the_rms_norm_squares_raw_values() {
    for dtype in FLOATS {
        for (i, mean_square) in MEAN_SQUARES.iter().enumerate() {
            for (j, divide) in DIVISIONS.iter().enumerate() {
                let norm = |b: &mut Builder, x| mean_square(b, x).and_then(|mean| divide(b, x, mean));
                check_norm(&format!("{dtype} spelling {i}, {j}"), dtype, norm, [1.095, -0.365, 0.730, 1.461]);
            }
        }
    }
}

#[test]
fn layer_norm_does_not_square_raw_values() {
    let spellings: [Spelling; 2] = [
        |b, x| b.layer_norm(x, &[-1], None, None, EPSILON),
        |b, x| b.reduce_mean(x, &[-1], true).and_then(|mean| b.sub(x, mean)).and_then(|x| rms_norm(b, x)),
    ];
    for dtype in FLOATS {
        for norm in spellings {
            check_norm("layer norm", dtype, norm, [0.535, -1.604, 0.0, 1.069]);
        }
    }
}

#[test]
fn a_residual_that_outgrows_fp16_is_scaled_or_answered_in_fp32() {
    for dtype in FLOATS {
        let inputs = [("x", tensor(dtype, &[1, 4], &[40000.0, 20000.0, -20000.0, 10000.0]))];
        let program = Program::build(&inputs, |builder, ports| {
            let stream = builder.label("residual").add(ports[0], ports[0])?;
            rms_norm(builder.label("norm"), stream)
        });
        program.expect_everywhere("residual", &inputs, &[1.6, 0.8, -0.8, 0.4], 0.005);
        for sim in SIMS {
            program.compile(sim, None).unwrap();
            assert_close(
                sim,
                &first_in_fp32(program.run_folder(sim, &inputs)),
                &[1.6, 0.8, -0.8, 0.4],
                0.001,
            );
        }
    }
}

/// Causal attention over three positions, of which the first is padding.
const KEEPS: [f64; 9] = [0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1.0, 1.0];

/// From queries that are also the keys, the values and the mask, to the result.
type Attend = fn(&mut Builder, Value, Value, Value) -> Result<Value>;

fn weigh(builder: &mut Builder, scores: Value, values: Value) -> Result<Value> {
    builder.softmax(scores, -1).and_then(|shares| builder.matmul(shares, values, false, false))
}

const ATTENTIONS: [Attend; 3] = [
    |b, q, v, mask| b.scaled_dot_product_attention(q, q, v, Some(mask)),
    |b, q, v, mask| b.matmul(q, q, false, true).and_then(|s| b.add(s, mask)).and_then(|s| weigh(b, s, v)),
    |b, q, v, mask| b.matmul(q, q, false, true).and_then(|s| b.add(mask, s)).and_then(|s| weigh(b, s, v)),
];

/// Two layers, given the queries, the values and the input `mask`.
fn check_attention(
    what: &str,
    dtype: DType,
    mask: &[f64],
    attend: impl Fn(&mut Builder, [Value; 3]) -> Result<Value>,
) {
    let mut inputs = [
        ("q", tensor(dtype, &[1, 1, 3, 1], &[0.0])),
        ("v", tensor(dtype, &[1, 1, 3, 1], &[1.0, 2.0, 3.0])),
        ("mask", tensor(dtype, &[1, 1, 3, 3], mask)),
    ];
    let program = Program::build(&inputs, |builder, ports| {
        let lower = attend(builder, [ports[0], ports[1], ports[2]])?;
        let upper = attend(builder, [lower, lower, ports[2]])?;
        builder.joined(&[lower, upper], 2)
    });
    // Masks usually come in fp32, whatever the port's type.
    inputs[2].1 = tensor(DType::Fp32, &[1, 1, 3, 3], mask);
    let mut results = program.run_everywhere(what, &inputs);
    program.compile("sim:m4", None).unwrap();
    let unscaled = program.run_folder("sim", &inputs).unwrap_or_else(|error| panic!("{what}: {error}"));
    results.push((format!("{what} without samples"), unscaled));
    for (route, outputs) in results {
        let found = first(&outputs);
        assert!(found.iter().all(|value| value.is_finite()), "{route}: {found:?}");
        // The last position weighs 2 and 2.5 by the softmax of 5 and 6.25.
        assert_close(&route, &[&found[1..3], &found[4..]].concat(), &[2.0, 2.5, 2.0, 2.3886], 0.005);
    }
}

#[test]
fn huge_masks_do_not_make_nan() {
    for dtype in FLOATS {
        for masked in [-INF, f32::MIN.into(), -1e9] {
            let mask = KEEPS.map(|keep| if keep == 1.0 { 0.0 } else { masked });
            for (index, attend) in ATTENTIONS.iter().enumerate() {
                let what = format!("{dtype} attention {index} with {masked:e}");
                check_attention(&format!("{what} as an input"), dtype, &mask, |b, [q, v, mask]| {
                    attend(b, q, v, mask)
                });
                check_attention(&format!("{what} as a constant"), dtype, &mask, |b, [q, v, _]| {
                    let mask = b.add_constant(data(dtype, &[3, 3], &mask));
                    attend(b, q, v, mask)
                });
            }
            check_attention(
                &format!("{dtype} scores filled with {masked:e}"),
                dtype,
                &KEEPS,
                |b, [q, v, keeps]| {
                    let (keeps, scores) = (b.cast(keeps, "bool")?, b.matmul(q, q, false, true)?);
                    let fill = b.scalar_like(q, masked);
                    b.select(keeps, scores, fill).and_then(|scores| weigh(b, scores, v))
                },
            );
            check_attention(
                &format!("{dtype} mask filled with {masked:e}"),
                dtype,
                &KEEPS,
                |b, [q, v, keeps]| {
                    let (keeps, zero, fill) =
                        (b.cast(keeps, "bool")?, b.scalar_like(q, 0.0), b.scalar_like(q, masked));
                    b.select(keeps, zero, fill).and_then(|mask| ATTENTIONS[1](b, q, v, mask))
                },
            );
        }
    }
}

/// `(1 - keeps) * lowest`, as BERT has it.
#[test]
fn a_mask_computed_by_multiplying_does_not_overflow() {
    for masked in [f32::MIN.into(), -1e9] {
        for attend in ATTENTIONS {
            check_attention(&format!("a factor of {masked:e}"), DType::Fp32, &KEEPS, |b, [q, v, keeps]| {
                let one = b.scalar_like(keeps, 1.0);
                let mask = b.sub(one, keeps).and_then(|drops| with(b, Builder::mul, drops, masked))?;
                attend(b, q, v, mask)
            });
        }
    }
}
