//! Measurements published from silicon, run as they are on the simulator of each chip that they name.
//!
//! "ane-guide" is sbryngelson/ane-guide, "ANEForge" is sbryngelson/ANEForge, and "maderix" is maderix/ANE.
//! "The M6 study" is 751K/Apple-Neural-Engine-Microarchitecture-Study-M6.

use anekit::{DType, Result, Tensor};
use anekit_ir::{Builder, Value};

use crate::support::{INF, Program, assert_close, data, distance, first, fp16, noise, project};

const NAN: f64 = f64::NAN;
const SMALLEST: f64 = 1.0 / 16_777_216.0;
const MEASURED: &[u8] = &[1, 2, 4, 5];

/// What `body` makes of `x`, which must be the same on each generation.
fn on(generations: &[u8], x: Tensor, body: impl FnOnce(&mut Builder, Value) -> Result<Value>) -> Vec<f64> {
    let inputs = [("x", x)];
    let program = Program::build(&inputs, |builder, ports| body(builder, ports[0]));
    let run = |generation: &u8| first(&program.run_as_is(&format!("sim:m{generation}"), &inputs).unwrap());
    let mut results: Vec<Vec<f64>> = generations.iter().map(run).collect();
    results.dedup();
    assert_eq!(results.len(), 1, "the generations {generations:?} differ: {results:?}");
    results.remove(0)
}

fn row(values: &[f64]) -> Tensor {
    fp16(&[1, values.len()], values)
}

/// The result of one op on `x`, given as MIL text.
fn op(generation: u8, call: &str, x: &[f64]) -> Vec<f64> {
    let ty = format!("tensor<fp16, [1, {}]>", x.len());
    let program = Program::from_parts(&format!("{ty} x"), &format!("{ty} y = {call};"), "y");
    first(&program.run_as_is(&format!("sim:m{generation}"), &[("x", row(x))]).unwrap())
}

fn dot_with_ones(generations: &[u8], terms: &[f64]) -> f64 {
    let sums = on(generations, row(terms), |builder, x| project(builder, x, 16, &[1.0]));
    assert_eq!(sums, [sums[0]; 16]);
    sums[0]
}

fn pointwise(builder: &mut Builder, x: Value, filters: usize, weight: &[f64]) -> Result<Value> {
    let weight = builder.add_constant(data(DType::Fp16, &[filters, builder.shape(x)[1], 1, 1], weight));
    builder.conv(x, weight, None, &[], "valid", &[], &[], 1)
}

fn cancelling(size: f64) -> [Vec<f64>; 2] {
    [[size, -size, 1.0].repeat(16), [size, 1.0, -size].repeat(16)]
}

#[test]
fn sums_in_the_accumulator() {
    let probes: [(&str, &[u8], Vec<f64>, f64); 10] = [
        // ANEForge, bench/results/ROOFLINES.md.
        ("matmul-limit-k4-32752", MEASURED, vec![8188.0; 4], 32752.0),
        ("matmul-limit-k4-32768", MEASURED, vec![8192.0; 4], INF),
        ("matmul-limit-k128-32752", MEASURED, vec![255.875; 128], 32752.0),
        ("matmul-limit-k128-32768", MEASURED, vec![256.0; 128], INF),
        // ANEForge, report 115.
        ("matmul-1000x32", &[5], vec![1000.0; 32], 32000.0),
        ("matmul-1000x33", &[5], vec![1000.0; 33], INF),
        // ane-guide, chapter 3.
        ("matmul-partial-overflow", &[1], vec![20000.0, 20000.0, -20000.0], INF),
        ("sum-16000-ones", &[1], vec![1.0; 16000], 16000.0),
        ("tie-2049-m5", &[5], vec![2048.0, 1.0], 2050.0),
        ("subnormal-sum-m1", &[1], vec![SMALLEST; 2], 0.0),
    ];
    for (id, generations, terms, expected) in probes {
        assert_eq!(dot_with_ones(generations, &terms), expected, "{id}");
    }
    // ane-guide, chapters 3 and 20.
    for size in [1024.0, 3000.0, 4000.0, 4090.0] {
        assert_eq!(cancelling(size).map(|terms| dot_with_ones(&[1], &terms)), [16.0; 2], "cancel-{size}");
    }
}

/// ane-guide, chapter 3.
#[test]
fn linear_and_conv_overflow_at_32768() {
    for (total, expected) in [(32752.0, 32752.0), (32768.0, INF)] {
        for terms in [vec![total], vec![total / 2.0; 2]] {
            let found = on(&[1], row(&terms), |builder, x| {
                let ones = builder.add_constant(data(DType::Fp16, &[1, terms.len()], &[1.0]));
                builder.linear(x, ones, None)
            });
            assert_eq!(found, [expected], "linear-{total}");
        }
        let x = fp16(&[1, 2, 1, 1], &[total / 2.0]);
        assert_eq!(on(&[1], x, |builder, x| pointwise(builder, x, 1, &[1.0])), [expected]);
    }
}

/// The simulator follows one model of the accumulator, and the tables that are published. These
/// measurements do not fit that, and each comment gives what the chip did.
#[test]
fn probes_that_the_simulator_does_not_meet() {
    for size in [4096.0, 8000.0, 16000.0, 30000.0] {
        assert_eq!(cancelling(size).map(|terms| dot_with_ones(&[1], &terms)), [16.0; 2]); // cancel-*: 4
    }
    let ones = [vec![4096.0], vec![1.0; 1024]].concat();
    assert_eq!(dot_with_ones(&[1], &ones), 5120.0); // sum-4096-then-ones: 5116
    assert_eq!(dot_with_ones(&[1], &[2048.0, 1.0]), 2050.0); // tie-2049-m1: 2048
    assert_eq!(dot_with_ones(&[5], &[SMALLEST; 2]), 0.0); // subnormal-sum-m5: not flushed
    assert_close("gelu-at-zero", &op(1, "gelu(x = x)", &[0.0]), &[-0.000754], 1e-6); // -0.000543
    assert_close("silu-at-zero", &op(1, "silu(x = x)", &[0.0]), &[-0.001704], 1e-6); // -0.001259

    let one_tap = on(&[1], fp16(&[1; 4], &[60000.0]), |builder, x| pointwise(builder, x, 1, &[1.0]));
    assert_eq!(one_tap, [INF]); // conv-one-channel-60000: finite

    let transposed = on(&[5], fp16(&[15, 31], &[1152.0]), |builder, x| {
        builder.transpose(x, &[1, 0]).and_then(|x| project(builder, x, 16, &[1.0]))
    });
    assert_eq!(transposed, [17280.0; 31 * 16]); // matmul-after-transpose-inf: infinite
}

/// The M6 study, table 8-7.
#[test]
fn activations_have_the_worst_errors_of_silicon() {
    let every_fp16: Vec<f64> = (0..=u16::MAX).map(|bits| DType::Fp16.read(&bits.to_le_bytes())).collect();
    let x: Vec<f64> = every_fp16.into_iter().filter(|x| x.abs() <= 8.0).collect();
    type Exact = fn(f64) -> f64;
    let functions: [(_, Exact, _); 5] = [
        ("sigmoid", |x| 1.0 / (1.0 + (-x).exp()), 3.355e-3),
        ("tanh", f64::tanh, 1.613e-3),
        ("gelu", |x| x / 2.0 * (1.0 + libm::erf(x / 2f64.sqrt())), 6.159e-3),
        ("silu", |x| x / (1.0 + (-x).exp()), 1.491e-2),
        ("erf", libm::erf, 8.6e-4),
    ];
    for (name, exact, measured) in functions {
        let expected: Vec<f64> = x.iter().copied().map(exact).collect();
        let worst = distance(&op(6, &format!("{name}(x = x)"), &x), &expected);
        println!("{name}: {worst:.4e}");
        assert!(
            (worst / measured - 1.0).abs() < 0.05,
            "{name} errs by {worst}, and by {measured} on silicon"
        );
    }
}

/// The M6 study, section 8.4.
#[test]
fn elementwise_ops_round_ties_away_from_zero() {
    for chip in [2, 4, 6] {
        assert_eq!(
            op(chip, "add(x = x, y = fp16(1))", &[2048.0, -2050.0, 2050.0]),
            [2050.0, -2050.0, 2052.0]
        );
        assert_eq!(op(chip, "mul(x = x, y = fp16(3))", &[683.0, -683.0]), [2050.0, -2050.0]);
    }
}

/// The M6 study, tables 8-1 and 8-3.
#[test]
fn a_bias_is_the_first_value_of_the_accumulator() {
    let probes: [(f64, &[f64], f64); 5] = [
        (-16384.0, &[16384.0, 16384.0], 16384.0),
        (32.0, &[32736.0], INF),
        (2f64.powi(-20), &[0.0], 0.0),
        (2f64.powi(-17), &[0.0], 2f64.powi(-16)),
        (0.0, &[16384.0, 16384.0, -16384.0, -16384.0, 1.0], INF),
    ];
    for (bias, terms, expected) in probes {
        let found = on(&[4, 6], row(terms), |builder, x| {
            let weight = builder.add_constant(data(DType::Fp16, &[1, terms.len()], &[1.0]));
            let bias = builder.add_constant(data(DType::Fp16, &[1], &[bias]));
            builder.linear(x, weight, Some(bias))
        });
        assert_eq!(found, [expected], "{bias} and {terms:?}");
    }
}

/// ane-guide, chapter 3, on the M1. Zeros are compared with their signs.
#[test]
fn special_values() {
    let probes = [
        ("nan-add-zero", "add(x = x, y = fp16(0))", NAN, INF),
        ("nan-relu", "relu(x = x)", NAN, INF),
        ("nan-sigmoid", "sigmoid(x = x)", NAN, 1.0),
        ("nan-tanh", "tanh(x = x)", NAN, 1.0),
        ("nan-erf", "erf(x = x)", NAN, 1.0),
        ("nan-exp", "exp(x = x)", NAN, INF),
        ("nan-maximum", "maximum(x = x, y = fp16(3))", NAN, INF),
        ("inf-minus-inf", "sub(x = x, y = x)", INF, 0.0),
        ("zero-times-inf", "mul(x = fp16(0), y = x)", INF, 0.0),
        ("sqrt-negative", "sqrt(x = x)", -1.0, 0.0),
        ("rsqrt-negative", "rsqrt(x = x)", -1.0, 0.0),
        ("log-negative", "log(x = x)", -1.0, 0.0),
        ("log-zero", "log(x = x)", 0.0, -45440.0),
        ("inverse-negative-zero", "inverse(x = x, epsilon = fp16(0))", -0.0, INF),
        ("rsqrt-negative-zero", "rsqrt(x = x)", -0.0, INF),
        ("sqrt-negative-zero", "sqrt(x = x)", -0.0, 0.0),
        ("negative-zero-add", "add(x = x, y = fp16(0))", -0.0, 0.0),
        ("subnormal-add", "add(x = x, y = fp16(0))", SMALLEST, SMALLEST),
        ("subnormal-mul", "mul(x = x, y = fp16(1))", SMALLEST, SMALLEST),
        ("softplus-inf", "softplus(x = x)", INF, 0.0),
        ("softsign-inf", "softsign(x = x)", INF, 0.0),
        ("exp-overflow", "exp(x = x)", 11.094, INF),
        ("square-overflow", "square(x = x)", 256.0, INF),
    ];
    for (id, call, x, expected) in probes {
        let found = op(1, call, &[x])[0];
        assert_eq!(found.to_bits(), expected.to_bits(), "{id}: {found}");
    }
    let softmaxes = [
        ("softmax-large", [1000.0, 1.0, 2.0, 3.0], [1.0, 0.0, 0.0, 0.0]),
        ("softmax-equal", [7.0; 4], [0.25; 4]),
        ("nan-softmax", [1.0, NAN, 2.0, 3.0], [0.0, 1.0, 0.0, 0.0]),
    ];
    for (id, x, expected) in softmaxes {
        assert_eq!(op(1, "softmax(x = x)", &x), expected, "{id}");
    }
}

/// ANEForge, bench/results/ROOFLINES.md.
#[test]
fn reduce_sum_rounds_ties_away() {
    for (generations, head, expected) in [(MEASURED, 256.0, 2048.0), (&[2, 4, 5], 257.0, 2050.0)] {
        let x = row(&[vec![head], vec![256.0; 7]].concat());
        assert_eq!(on(generations, x, |builder, x| builder.reduce_sum(x, &[1], true)), [expected]);
    }
}

#[test]
fn slices_inside_the_last_axis_overflow_on_early_chips() {
    // crop-width-*: ANEForge, bench/results/ROOFLINES.md.
    for (generations, value, expected) in
        [([1, 2], 4094.0, 4094.0), ([1, 2], 4096.0, INF), ([4, 5], 6e4, 6e4)]
    {
        let x = fp16(&[1, 1, 1, 8], &[0.0, 0.0, 0.0, 0.0, value, 0.0, 0.0, 0.0]);
        let found = on(&generations, x, |builder, x| builder.crop(x, &[0, 0], &[1, 0]));
        assert_eq!(found, [0.0, 0.0, 0.0, expected, 0.0, 0.0, 0.0], "crop-width-{value}");
    }
    // ane-guide, chapters 3, 12 and 19.
    let probes: [(_, &[u8], _, _, _); 4] = [
        ("slice-width-4094", &[1, 2], [0, 0, 0, 1], 4094.0, 4094.0),
        ("slice-width-4100", &[1, 2], [0, 0, 0, 1], 4100.0, INF),
        ("slice-zero-start-60000", &[1], [0; 4], 60000.0, 60000.0),
        ("slice-other-axis-4096", &[1], [1, 1, 1, 0], 4096.0, 4096.0),
    ];
    for (id, generations, begin, value, expected) in probes {
        let found =
            on(generations, fp16(&[2; 4], &[value]), |builder, x| builder.slice_by_size(x, &begin, &[1; 4]));
        assert_eq!(found, [expected], "{id}");
    }
}

/// ANEForge, aneforge/_targets.py.
#[test]
fn int8_weights_limit_activations_to_4094() {
    for (value, expected) in [(4094.0, 2047.0), (4096.0, INF)] {
        let found = on(&[1, 2, 5], row(&[value, 0.0]), |builder, x| {
            let (codes, zero) = (data(DType::Int8, &[1, 2], &[1.0]), data(DType::Int8, &[], &[0.0]));
            let weight =
                builder.constexpr_affine_dequantize(codes, zero, data(DType::Fp16, &[], &[0.5]), 0)?;
            builder.matmul(x, weight, false, true)
        });
        assert_eq!(found, [expected], "int8-weight-activation-{value}");
    }
}

/// backward-underflow: maderix, README.md. A loss scale of 256 cured it.
#[test]
fn small_products_vanish() {
    for (scale, expected) in [(1.0, 0.0), (256.0, 64.0 * 256.0 * 8e-5 * 0.036)] {
        let inputs = [("x", row(&[8e-5 * scale; 64])), ("weight", row(&[0.036; 64]))];
        let program =
            Program::build(&inputs, |builder, ports| builder.matmul(ports[0], ports[1], false, true));
        let found = first(&program.run_as_is("sim:m4", &inputs).unwrap());
        assert_close("backward-underflow", &found, &[expected], 0.02 * expected);
    }
}

/// ANEForge, reports 112 and 113, and pull request 116.
#[test]
fn faults_of_softplus_round_and_floor() {
    for chip in 1..=6 {
        let softplus = op(chip, "softplus(x = x)", &[5.0, 10.0, 11.0, 12.0, 88.0, 1000.0]);
        assert_close("softplus-cliff", &softplus, &[5.008, 10.0, 0.0, 0.0, 0.0, 0.0], 5e-4);
        assert_eq!(
            op(chip, "round(x = x)", &[1024.0, 1025.0, -2047.0]),
            [1025.0, 1026.0, -2048.0],
            "round-large"
        );
        assert_eq!(op(chip, "round(x = x)", &[0.5, 2.5, -2.5]), [1.0, 3.0, -3.0], "round-ties");
    }
    let scaled = on(&[5], row(&[2.5]), |builder, x| {
        let (floor, factor) = (builder.floor(x)?, builder.scalar_like(x, 3.0));
        builder.mul(floor, factor)
    });
    assert_eq!(scaled, [2.0], "floor-scale-dropped");
}

/// identity-conv: maderix, training/m5result.md, printed to four decimals.
#[test]
fn an_identity_conv_gives_its_input() {
    let x = fp16(&[1, 4, 1, 1], &[0.1, 0.2, 0.3, 0.4]);
    let found = on(&[5], x, |builder, x| pointwise(builder, x, 4, &[1.0, 0.0, 0.0, 0.0, 0.0]));
    assert_close("identity-conv", &found, &[0.1, 0.2, 0.3, 0.3999], 5e-5);
}

/// sdpa-mask-ignored: maderix, README.md.
#[test]
fn the_m4_ignores_attention_masks() {
    let attend = |causal: bool| {
        on(&[4], fp16(&[1, 1, 2, 4], &noise(0, 8, 1.0)), |builder, x| {
            let mask = builder.add_constant(data(DType::Fp16, &[2, 2], &[0.0, -INF, 0.0, 0.0]));
            builder.scaled_dot_product_attention(x, x, x, causal.then_some(mask))
        })
    };
    assert_eq!(attend(true), attend(false));
}

/// repeatability: ane-guide, chapter 3.
#[test]
fn a_row_gives_the_same_bits_alone_and_in_a_batch() {
    let (x, weight) = (noise(1, 96, 1.0), noise(2, 40 * 96, 0.125));
    let run = |rows: usize| on(&[1], fp16(&[rows, 96], &x), |builder, x| project(builder, x, 40, &weight));
    for rows in [2, 7, 128] {
        assert_eq!(run(rows), run(1).repeat(rows));
    }
}
