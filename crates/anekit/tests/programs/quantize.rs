//! Compressed weights: made by `compile`, or there from the start.

use std::fs;

use anekit::{DType, Model, Quantization, Sample, Tensor};
use anekit_ir::{Builder, Codec, Constant, Type};

use crate::support::{Program, SIMS, first, first_in_fp32, tensor};

const ROWS: usize = 300;
const DEPTH: usize = 96;
const WIDTH: usize = 160;
const INT8: &str = "constexpr_affine_dequantize()";
const PALETTE: &str = "constexpr_lut_to_dense(indices, lut)";

fn random(seed: u64, count: usize, size: f64) -> Vec<f64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| DType::Fp16.round((random.f64() + random.f64() - 1.0) * size)).collect()
}

fn values(dtype: DType, shape: &[usize], values: &[f64]) -> anekit_ir::Tensor {
    anekit_ir::Tensor::from_values(Type::new(dtype, shape), values.iter().copied())
}

fn turned(values: &[f64], width: usize) -> Vec<f64> {
    (0..width).flat_map(|column| values[column..].iter().step_by(width).copied()).collect()
}

fn product(x: &[f64], w: &[f64]) -> Vec<f64> {
    let dot = |x: &[f64], w: &[f64]| x.iter().zip(w).map(|(x, w)| x * w).sum();
    x.chunks(DEPTH).flat_map(|x| w.chunks(DEPTH).map(move |w| dot(x, w))).collect()
}

fn relative_error(found: &[f64], expected: &[f64]) -> f64 {
    let error: f64 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|b| b * b).sum::<f64>()).sqrt()
}

/// The error of the compiled folder, and the bits that it spends on a weight.
fn quantized(
    program: &Program,
    x: &Tensor,
    expected: &[f64],
    form: Quantization,
    sampled: bool,
) -> (f64, f64) {
    let sample = sampled.then(|| Sample::Tensors(vec![("x".into(), x.clone())]));
    let (chip, options) = ("m2".parse().unwrap(), program.options("sim").quantize(form));
    anekit::compile(&program.path, program.out(), chip, sample.as_slice(), &options).unwrap();
    let wanted = if form == Quantization::Int8 { INT8 } else { PALETTE };
    assert!(program.emitted_forms().iter().any(|form| form == wanted));
    let found = first(&program.run_folder("sim", &[("x", x.clone())]).unwrap());
    // The fp32 reference has a record of its own for the scales.
    let bytes = fs::metadata(program.out().join("weights/weight.bin")).unwrap().len();
    (relative_error(&found, expected), 8.0 * bytes as f64 / (DEPTH * WIDTH) as f64)
}

#[test]
fn products_in_any_spelling_lose_what_their_bits_predict() {
    // Channels differ 128-fold in size.
    let sizes = (0..DEPTH * WIDTH).map(|at| 0.5f64.powi((at / DEPTH % 8) as i32));
    let w: Vec<f64> = random(1, DEPTH * WIDTH, 0.5).iter().zip(sizes).map(|(w, size)| w * size).collect();
    let x = random(2, ROWS * DEPTH, 1.0);
    let (rows, expected) = (tensor(DType::Fp16, &[ROWS, DEPTH], &x), product(&x, &w));
    let channels = tensor(DType::Fp16, &[1, DEPTH, 1, ROWS], &turned(&x, DEPTH));
    let linear = Program::build(&[("x", rows.clone())], |b, x| {
        let w = b.add_constant(values(DType::Fp16, &[WIDTH, DEPTH], &w));
        b.linear(x[0], w, None)
    });
    let matmul = Program::build(&[("x", rows.clone())], |b, x| {
        let w = b.add_constant(values(DType::Fp16, &[DEPTH, WIDTH], &turned(&w, DEPTH)));
        b.matmul(x[0], w, false, false)
    });
    let conv = Program::build(&[("x", channels.clone())], |b, x| {
        let w = b.add_constant(values(DType::Fp16, &[WIDTH, DEPTH, 1, 1], &w));
        b.conv(x[0], w, None, &[1, 1], "valid", &[0; 4], &[1, 1], 1)
    });
    let by_channel = turned(&expected, WIDTH);
    for (program, x, expected) in
        [(linear, &rows, &expected), (matmul, &rows, &expected), (conv, &channels, &by_channel)]
    {
        let (error, bits) = quantized(&program, x, expected, Quantization::Int8, true);
        assert!(error < 0.007 && bits < 8.7, "{error} with {bits} bits");
        // The best 16 levels for a normal distribution err by 0.097.
        let (error, bits) = quantized(&program, x, expected, Quantization::Int4, false);
        assert!(error < 0.097 && bits < 4.8, "{error} with {bits} bits");
    }
}

#[test]
fn samples_let_weights_make_up_for_each_other() {
    // The inputs span only 8 of their 96 dimensions.
    let (sources, w) = (random(3, ROWS * 8, 1.0), random(4, DEPTH * WIDTH, 0.5));
    let x: Vec<f64> = (0..ROWS * DEPTH).map(|at| sources[at / DEPTH * 8 + at % 8]).collect();
    let (rows, expected) = (tensor(DType::Fp16, &[ROWS, DEPTH], &x), product(&x, &w));
    let program = Program::build(&[("x", rows.clone())], |b, x| {
        let w = b.add_constant(values(DType::Fp16, &[WIDTH, DEPTH], &w));
        b.linear(x[0], w, None)
    });
    let [blind, informed] =
        [false, true].map(|sampled| quantized(&program, &rows, &expected, Quantization::Int4, sampled).0);
    assert!(informed < blind / 2.0, "{informed} against {blind}");

    let refusal =
        Model::load(&program.path, &program.options("cpu").quantize(Quantization::Int8)).err().unwrap();
    assert!(refusal.remedy().contains("compile it with int8"), "{refusal}");
}

#[test]
fn weights_that_arrive_compressed_stay_so_and_are_scaled() {
    let codes = |low: f64, count: f64| -> Vec<f64> {
        random(5, DEPTH * WIDTH, 0.49).iter().map(|share| low + ((share + 0.5) * count).floor()).collect()
    };
    let (bytes, indices) = (codes(-128.0, 256.0), codes(0.0, 16.0));
    let (scales, table) = (random(6, WIDTH, 1.0 / 1024.0), random(7, 16, 0.125));
    let scaled: Vec<f64> = (0..DEPTH * WIDTH).map(|at| bytes[at] * scales[at / DEPTH]).collect();
    let looked_up: Vec<f64> = indices.iter().map(|&index| table[index as usize]).collect();
    let forms = [
        (INT8, DType::Int8, bytes, Codec::Scales(values(DType::Fp16, &[WIDTH], &scales)), scaled),
        (PALETTE, DType::Uint4, indices, Codec::Table(values(DType::Fp16, &[16], &table)), looked_up),
    ];
    for (form, dtype, codes, codec, w) in forms {
        let weights = Constant::compressed(values(dtype, &[WIDTH, DEPTH], &codes), codec);
        // Products that the accumulator would drop, and inputs past the 4094 that int8 weights allow.
        for size in [1.0 / 1024.0, 9000.0] {
            let x = random(8, 2 * DEPTH, size);
            let inputs = [("x", tensor(DType::Fp16, &[2, DEPTH], &x))];
            let program = Program::build(&inputs, |b: &mut Builder, x| {
                let w = b.add_weights(weights.clone())?;
                b.linear(x[0], w, None)
            });
            for (route, outputs) in program.run_everywhere(form, &inputs) {
                let error = relative_error(&first(&outputs), &product(&x, &w));
                assert!(error < 0.002, "{route}: {error} at {size}");
            }
            let products = program.emitted_forms().iter().filter(|own| own.starts_with("matmul")).count();
            assert_eq!(program.emitted_forms().iter().filter(|own| *own == form).count(), products);
            assert!(products >= SIMS.len());
            if form == INT8 && size > 4094.0 {
                program.compile("sim:m2", None).unwrap();
                let found = first_in_fp32(program.run_folder("sim:m2", &inputs));
                assert!(relative_error(&found, &product(&x, &w)) < 0.002);
            }
        }
    }
}

#[test]
fn a_layer_that_int8_would_ruin_keeps_its_weights() {
    // One huge weight in each row meets an input of zero, and leaves the others no codes.
    let spiky = |(at, w): (usize, f64)| if at % DEPTH == 0 { 500.0 } else { w };
    let sensitive: Vec<f64> = random(1, DEPTH * DEPTH, 0.25).into_iter().enumerate().map(spiky).collect();
    let (plain, mut x) = (random(2, DEPTH * WIDTH, 0.25), random(3, ROWS * DEPTH, 1.0));
    x.iter_mut().step_by(DEPTH).for_each(|first| *first = 0.0);
    let rows = tensor(DType::Fp16, &[ROWS, DEPTH], &x);
    let program = Program::build(&[("x", rows.clone())], |b, x| {
        let w = b.add_constant(values(DType::Fp16, &[DEPTH, DEPTH], &sensitive));
        let hidden = b.label("sensitive").linear(x[0], w, None)?;
        let w = b.add_constant(values(DType::Fp16, &[WIDTH, DEPTH], &plain));
        b.label("plain").linear(hidden, w, None)
    });
    let expected = product(&product(&x, &sensitive), &plain);
    let [blind, informed] =
        [false, true].map(|sampled| quantized(&program, &rows, &expected, Quantization::Int8, sampled).0);
    assert!(blind > 0.5 && informed < 0.01, "{blind} and {informed}");
}
