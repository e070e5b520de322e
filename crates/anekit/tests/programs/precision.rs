//! Valid models that fp16 alone gets wrong. The expected values are the formulas in f64.

use std::f64::consts::TAU;

use anekit::{DType, Result, Tensor};
use anekit_ir::{Builder, Value};

use crate::support::{
    INF, Inputs, Program, SIMS, assert_close, data, first, noise, peak, product, project, tensor,
};

fn floats(shape: &[usize], values: &[f64]) -> Tensor {
    tensor(DType::Fp32, shape, values)
}

fn row(values: &[f64]) -> [(&'static str, Tensor); 1] {
    [("x", floats(&[1, values.len()], values))]
}

/// `op` of `x` and a number.
fn with(
    b: &mut Builder,
    op: fn(&mut Builder, Value, Value) -> Result<Value>,
    x: Value,
    number: f64,
) -> Result<Value> {
    let number = b.scalar_like(x, number);
    op(b, x, number)
}

/// Right on every route, and no call has to be answered in fp32.
#[track_caller]
fn expect(
    what: &str,
    inputs: &Inputs<'_>,
    expected: &[f64],
    body: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>,
) -> Program {
    let program = Program::build(inputs, body);
    for (route, outputs) in program.run_everywhere(what, inputs) {
        assert_close(&route, &first(&outputs), expected, 3e-3 * peak(expected));
        assert!(!outputs.ran_in_fp32, "{route}");
    }
    program
}

/// The same, and also when the compiler has no sample to learn from.
#[track_caller]
fn expect_unseen(
    what: &str,
    inputs: &Inputs<'_>,
    expected: &[f64],
    body: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>,
) {
    let program = expect(what, inputs, expected, body);
    for sim in SIMS {
        program.compile(sim, None).unwrap();
        let outputs = program.run_folder(sim, inputs).unwrap();
        assert_close(what, &first(&outputs), expected, 3e-3 * peak(expected));
        assert!(!outputs.ran_in_fp32, "{what} on {sim}");
    }
}

#[test]
fn logarithms_of_small_probabilities() {
    let x: [f64; 4] = [28.0, 1.5, -6.0, 13.0];
    let total = x.iter().map(|x| x.exp()).sum::<f64>().ln();
    expect_unseen("log of softmax", &row(&x), &x.map(|x| x - total), |b, x| {
        b.softmax(x[0], -1).and_then(|shares| b.log(shares, 0.0))
    });
    expect_unseen("log-sum-exp", &row(&x), &[total], |b, x| {
        let sum = b.exp(x[0]).and_then(|powers| b.reduce_sum(powers, &[1], true))?;
        b.log(sum, 0.0)
    });
    expect_unseen("with a guard", &row(&x), &x.map(|x| ((x - total).exp() + 1e-8).ln()), |b, x| {
        let shares = b.softmax(x[0], -1).and_then(|shares| with(b, Builder::add, shares, 1e-8))?;
        b.log(shares, 0.0)
    });
    let x: [f64; 3] = [-30.0, -11.0, 4.0];
    expect_unseen("log of sigmoid", &row(&x), &x.map(|x| -(-x).exp().ln_1p()), |b, x| {
        b.sigmoid(x[0]).and_then(|share| b.log(share, 0.0))
    });
}

#[test]
fn activations_that_an_exporter_spells_out() {
    let x: [f64; 4] = [-200.0, -1.5, 0.7, 180.0];
    expect_unseen("softplus", &row(&x[1..3]), &[-1.5f64, 0.7].map(|x| x.exp().ln_1p()), |b, x| {
        let sum = b.exp(x[0]).and_then(|power| with(b, Builder::add, power, 1.0))?;
        b.log(sum, 0.0)
    });
    let gelu = |x: f64| x / 2.0 * (1.0 + (0.797_884_6 * (x + 0.044715 * x.powi(3))).tanh());
    expect_unseen("tanh-GELU", &row(&x), &x.map(gelu), |b, x| {
        let cube = with(b, Builder::pow, x[0], 3.0).and_then(|cube| with(b, Builder::mul, cube, 0.044715))?;
        let inner = b.add(x[0], cube).and_then(|sum| with(b, Builder::mul, sum, 0.797_884_6))?;
        let gate = b.tanh(inner).and_then(|tanh| with(b, Builder::add, tanh, 1.0))?;
        with(b, Builder::mul, x[0], 0.5).and_then(|half| b.mul(half, gate))
    });
    let x: [f64; 3] = [-25.0, -24.0, -27.5];
    let total: f64 = x.iter().map(|x| x.exp()).sum();
    expect_unseen("softmax", &row(&x), &x.map(|x| x.exp() / total), |b, x| {
        let powers = b.exp(x[0])?;
        b.reduce_sum(powers, &[1], true).and_then(|sum| b.real_div(powers, sum))
    });
}

#[test]
fn guards_and_offsets_that_fp16_cannot_hold() {
    expect_unseen("reciprocal", &row(&[0.0, 2e-8]), &[1e9, 1e9 / 21.0], |b, x| {
        with(b, Builder::add, x[0], 1e-9).and_then(|safe| b.inverse(safe, 0.0))
    });
    let rows = [("x", floats(&[2, 2], &[0.0, 0.0, 5.0, -12.0]))];
    expect_unseen("a zero row's direction", &rows, &[0.0, 0.0, 5.0 / 13.0, -12.0 / 13.0], |b, x| {
        let length = b.reduce_l2_norm(x[0], &[1], true)?;
        with(b, Builder::maximum, length, 1e-12).and_then(|length| b.real_div(x[0], length))
    });
    expect_unseen("standard scores", &row(&[1_000_050.0, 51.5078125]), &[2.0, 0.78125], |b, x| {
        let [mean, deviation] =
            [[1e6, 51.5], [25.0, 0.01]].map(|values| b.add_constant(data(DType::Fp32, &[2], &values)));
        b.sub(x[0], mean).and_then(|centred| b.real_div(centred, deviation))
    });
}

#[test]
fn a_log_spectrum_of_loud_quiet_and_silent_frames() {
    let gains = [1.0, 3e-5, 0.0].into_iter().flat_map(|gain| [gain; 48]);
    let x: Vec<f64> = noise(1, 3 * 48, 1.0).into_iter().zip(gains).map(|(x, gain)| x * gain).collect();
    let basis: Vec<f64> = (0..6 * 48).map(|at| (TAU * f64::from(at / 48 * (at % 48)) / 48.0).cos()).collect();
    let expected: Vec<f64> = product(&x, &basis, 48).iter().map(|bin| (bin * bin).max(1e-10).ln()).collect();
    expect_unseen("spectrum", &[("x", floats(&[3, 48], &x))], &expected, |b, x| {
        let power = project(b, x[0], 6, &basis).and_then(|bins| b.square(bins))?;
        with(b, Builder::maximum, power, 1e-10).and_then(|power| b.log(power, 0.0))
    });
}

#[test]
fn whole_numbers_that_pass_through_floats() {
    expect_unseen("floor", &row(&[2999.0, 899.9]), &[9.0, 2.0], |b, x| {
        with(b, Builder::real_div, x[0], 300.0).and_then(|quotient| b.floor(quotient))
    });
    expect_unseen("an index", &row(&[2050.0, 8190.0]), &[2.0, 1.0], |b, x| {
        let index = with(b, Builder::add, x[0], 1.0).and_then(|next| b.cast(next, "int32"))?;
        let table = b.add_constant(data(DType::Fp32, &[9000], &[0.0, 1.0, 2.0]));
        b.gather(table, index, 0, 0, false)
    });
    let mut scores = vec![0.25; 6000];
    scores[5003] = 3.0;
    expect_unseen("a column from a flat position", &row(&scores), &[3.0], |b, x| {
        let position = b.relu(x[0]).and_then(|x| b.reduce_argmax(x, 1, true, "int32"))?;
        let position = b.cast(position, "fp32")?;
        let line = with(b, Builder::real_div, position, 100.0).and_then(|line| b.floor(line))?;
        with(b, Builder::mul, line, 100.0).and_then(|start| b.sub(position, start))
    });
    let ids = [("x", tensor(DType::Int32, &[3], &[50255.0, 50256.0, 50257.0]))];
    expect_unseen("an id as a float", &ids, &[0.0, 1.0, 0.0], |b, x| {
        let is_it = b.cast(x[0], "fp32").and_then(|ids| with(b, Builder::equal, ids, 50256.0))?;
        b.cast(is_it, "fp32")
    });
    let mask = [("x", tensor(DType::Int32, &[4099], &[1.0]))];
    expect_unseen("a count", &mask, &[3.0], |b, x| {
        let count = b.cast(x[0], "fp32").and_then(|ones| b.reduce_sum(ones, &[0], true))?;
        with(b, Builder::sub, count, 4096.0)
    });
}

#[test]
fn large_angles() {
    let rates: Vec<f64> = (0..8).map(|at| DType::Fp32.round(0.3f64.powi(at))).collect();
    let positions = [("x", tensor(DType::Int32, &[2, 1], &[4000.0, 4001.0]))];
    let expected: Vec<f64> = product(&[4000.0, 4001.0], &rates, 1).into_iter().map(f64::cos).collect();
    expect_unseen("rotary", &positions, &expected, |b, x| {
        let angles = b.cast(x[0], "fp32").and_then(|positions| project(b, positions, 8, &rates))?;
        b.cos(angles)
    });
    let expected: Vec<f64> = (1..=4000).map(|step| (f64::from(step) / 64.0 * TAU).sin()).collect();
    expect_unseen("an oscillator", &row(&[1.0 / 64.0; 4000]), &expected, |b, x| {
        let turns = b.cumsum(x[0], 1, false, false)?;
        with(b, Builder::mul, turns, TAU).and_then(|phase| b.sin(phase))
    });
}

/// No pattern knows these, and no analysis sees them.
#[test]
fn what_only_the_samples_show() {
    let x: [f64; 3] = [1e-4, 3e-5, -2e-4];
    expect("exp(x) - 1", &row(&x), &x.map(f64::exp_m1), |b, x| {
        b.exp(x[0]).and_then(|power| with(b, Builder::sub, power, 1.0))
    });
    expect("a variance from raw moments", &row(&[500.5, 499.5]), &[0.25], |b, x| {
        let of_squares = b.square(x[0]).and_then(|squares| b.reduce_mean(squares, &[1], true))?;
        let of_mean = b.reduce_mean(x[0], &[1], true).and_then(|mean| b.square(mean))?;
        b.sub(of_squares, of_mean)
    });
    let (first, second) = ((-19f64).exp(), (-19f64).exp() + (-17f64).exp());
    expect("a running log-sum-exp", &row(&[-19.0, -17.0]), &[first.ln(), second.ln()], |b, x| {
        let sums = b.exp(x[0]).and_then(|powers| b.cumsum(powers, 1, false, false))?;
        b.log(sums, 0.0)
    });
}

#[test]
fn a_loud_row_hides_no_quiet_one() {
    let gains = [1e3, 1e-6].into_iter().flat_map(|gain| [gain; 32]);
    let x: Vec<f64> = noise(1, 64, 1.0).into_iter().zip(gains).map(|(x, gain)| x * gain).collect();
    let (inputs, weight) = ([("x", floats(&[2, 32], &x))], noise(2, 16 * 32, 0.25));
    let program = Program::build(&inputs, |b, x| project(b, x[0], 16, &weight));
    let quiet = &product(&x, &weight, 32)[16..];
    for (route, outputs) in program.run_everywhere("rows", &inputs) {
        assert_close(&route, &first(&outputs)[16..], quiet, 0.02 * peak(quiet));
    }
}

#[test]
fn a_nan_stays_a_nan_and_can_be_caught() {
    let inputs = [("x", floats(&[2], &[0.0, 3.0])), ("z", floats(&[2], &[0.0, 2.0]))];
    let program = Program::build(&inputs, |b, x| b.real_div(x[0], x[1]));
    program.expect_everywhere("0 / 0", &inputs, &[f64::NAN, 1.5], 0.0);
    let program = Program::build(&inputs, |b, x| {
        let (quotient, fallback) = (b.real_div(x[0], x[1])?, b.scalar_like(x[0], -4.0));
        b.not_equal(quotient, quotient).and_then(|is_nan| b.select(is_nan, fallback, quotient))
    });
    program.expect_everywhere("caught", &inputs, &[-4.0, 1.5], 0.0);
}

#[test]
fn masks_of_any_depth_and_scores_that_look_like_one() {
    let inputs = [("x", floats(&[1, 2], &[-45000.0, -33000.0])), ("z", floats(&[1, 2], &[0.0]))];
    expect("scores", &inputs, &[0.0, 1.0], |b, x| b.add(x[0], x[1]).and_then(|sums| b.softmax(sums, -1)));
    for mask in [[0.0, -1e9], [0.0, f32::MIN.into()], [-50000.0, -INF]] {
        let inputs = [
            ("q", floats(&[1, 1, 1, 1], &[1.0])),
            ("k", floats(&[1, 1, 2, 1], &[1.0, 2.0])),
            ("v", floats(&[1, 1, 2, 1], &[3.0, 90.0])),
            ("mask", floats(&[1, 2], &mask)),
        ];
        Program::build(&inputs, |b, x| b.scaled_dot_product_attention(x[0], x[1], x[2], Some(x[3])))
            .expect_everywhere(&format!("{mask:?}"), &inputs, &[3.0], 0.0);
    }
}

#[test]
fn an_infinite_pixel_makes_only_its_neighbours_infinite() {
    let mut pixels = vec![1.0; 64 * 16 * 16];
    pixels[5 * 16 + 9] = INF;
    let inputs = [("x", floats(&[1, 64, 16, 16], &pixels))];
    let program = Program::build(&inputs, |b, x| {
        let taps = b.add_constant(data(DType::Fp32, &[64, 64, 3, 3], &[0.5, 0.75, 1.0, 0.625]));
        b.conv(x[0], taps, None, &[], "same", &[], &[], 1)
    });
    for (at, value) in first(&program.run("cpu", &inputs).unwrap()).into_iter().enumerate() {
        let is_near = (at / 16 % 16).abs_diff(5) <= 1 && (at % 16).abs_diff(9) <= 1;
        assert!(if is_near { value == INF } else { value.is_finite() }, "{value} at {at}");
    }
}
