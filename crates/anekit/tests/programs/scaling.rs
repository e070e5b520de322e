//! Values that are too large or too small for the chip.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anekit::{DType, ErrorKind, Event, Model};
use anekit_ir::{Builder, Value};

use crate::support::*;

const DEPTH: usize = 256;

/// Runs one loaded product on inputs of each size in turn, and counts its compilations.
fn compilations_for(sizes: &[f64]) -> usize {
    let weight = noise(2, 16 * DEPTH, 1.0 / 64.0);
    let input = |x: &[f64]| [("x", tensor(DType::Fp32, &[1, DEPTH], x))];
    let program = Program::build(&input(&[0.0]), |builder, ports| project(builder, ports[0], 16, &weight));
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    let options = program.options("sim").on_event(move |event| {
        counter.fetch_add(matches!(event, Event::Working(_)).into(), Ordering::Relaxed);
    });
    let mut model = Model::load(&program.path, &options).unwrap();
    for (seed, &size) in (10..).zip(sizes) {
        let x = noise(seed, DEPTH, size);
        let (found, expected) = (first(&model.run(&input(&x)).unwrap()), product(&x, &weight, DEPTH));
        assert_close(&format!("{size} in {sizes:?}"), &found, &expected, 2e-3 * peak(&expected));
    }
    count.load(Ordering::Relaxed)
}

#[test]
fn inputs_of_like_size_are_compiled_for_once() {
    assert_eq!(compilations_for(&[1.0, 2.0, 0.5, 0.0, 1.0]), 1);
}

#[test]
fn a_later_input_that_overflows_is_scaled_for() {
    assert_eq!(compilations_for(&[1.0 / 64.0, 32768.0, 32768.0, 1e7]), 3);
}

#[test]
fn a_later_input_that_is_far_smaller_is_scaled_for() {
    assert_eq!(compilations_for(&[1000.0, 1.0 / 64.0, 1.0 / 64.0]), 2);
    assert_eq!(compilations_for(&[0.0, 1.0 / 64.0, 1.0 / 64.0]), 2);
}

#[test]
fn fp32_ports_carry_values_outside_the_range_of_fp16() {
    type Body = fn(&mut Builder, Value, Value) -> anekit::Result<Value>;
    type Exact = fn(f64, f64) -> f64;
    let cases: [(&str, Body, Exact); 4] = [
        ("add", Builder::add, |a, b| a + b),
        ("mul", Builder::mul, |a, b| a * b),
        ("real_div", Builder::real_div, |a, b| a / b),
        ("square", |builder, a, _| builder.square(a), |a, _| a * a),
    ];
    for (name, body, exact) in cases {
        for sizes in [[1e-8, 1e-8], [1e-7, 1e3], [1e3, 1e-7], [1e7, 1e6]] {
            let [a, b] = sizes.map(|size| [size, -2.0 * size, 3.0 * size]);
            let inputs = [("a", tensor(DType::Fp32, &[3], &a)), ("b", tensor(DType::Fp32, &[3], &b))];
            let expected: Vec<f64> = a.iter().zip(b).map(|(&a, b)| exact(a, b)).collect();
            let program = Program::build(&inputs, |builder, ports| body(builder, ports[0], ports[1]));
            program.expect_everywhere(
                &format!("{name} of {sizes:?}"),
                &inputs,
                &expected,
                2e-3 * peak(&expected),
            );
        }
    }
}

#[test]
fn an_overflow_that_an_activation_would_hide_is_answered_in_fp32() {
    let inputs = [("x", fp16(&[1, 3], &[20000.0, 20000.0, -40000.0]))];
    let program = Program::build(&inputs, |builder, ports| {
        project(builder.label("layer"), ports[0], 1, &[1.0])
            .and_then(|sum| builder.label("gate").sigmoid(sum))
    });
    assert_eq!(first(&program.run_as_is("sim:m4", &inputs).unwrap()), [1.0]);
    program.compile("sim:m4", None).unwrap();
    assert_eq!(first_in_fp32(program.run_folder("sim", &inputs)), [0.5]);
}

#[test]
fn an_output_too_large_for_its_fp16_port_is_an_error_on_every_device() {
    let inputs = [("x", fp16(&[1], &[40000.0]))];
    let program = Program::build(&inputs, |builder, ports| builder.add(ports[0], ports[0]));
    for device in ["cpu", "sim"] {
        let error = program.run(device, &inputs).unwrap_err();
        assert!(error.kind() == ErrorKind::Overflow && error.cause().contains("80000"), "{error}");
    }
}

#[test]
fn attention_keeps_the_precision_of_small_values() {
    let small = noise(1, 16, 1.0 / 16384.0);
    let inputs = [("q", vec![0.0]), ("v", small.clone())]
        .map(|(name, values)| (name, tensor(DType::Fp32, &[1, 4, 4], &values)));
    // Queries of zero give each position the same share.
    let means: Vec<f64> = (0..16).map(|at| small.iter().skip(at % 4).step_by(4).sum::<f64>() / 4.0).collect();
    Program::build(&inputs, |b, x| b.scaled_dot_product_attention(x[0], x[0], x[1], None)).expect_everywhere(
        "attention",
        &inputs,
        &means,
        peak(&means) / 256.0,
    );
}

#[test]
fn a_norm_keeps_the_precision_of_rows_far_below_its_epsilon() {
    let row = [3e-10, -3e-10, 1e-10, -1e-10];
    let (inputs, expected) = ([("x", tensor(DType::Fp32, &[1, 4], &row))], row.map(|x| x / 1e-5f64.sqrt()));
    Program::build(&inputs, |b, x| b.layer_norm(x[0], &[1], None, None, 1e-5)).expect_everywhere(
        "layer_norm",
        &inputs,
        &expected,
        peak(&expected) / 256.0,
    );
}

#[test]
fn instance_and_l2_norms_take_values_whose_squares_overflow() {
    let inputs = [("x", fp16(&[1, 1, 4], &[3000.0, -3000.0]))];
    let program = Program::build(&inputs, |b, x| {
        let [gamma, beta] = [2.0, 1.0].map(|value| b.add_constant(data(DType::Fp16, &[1], &[value])));
        b.instance_norm(x[0], Some(gamma), Some(beta), 1e-5)
    });
    program.expect_everywhere("instance_norm", &inputs, &[3.0, -1.0, 3.0, -1.0], 0.01);
    Program::build(&inputs, |b, x| b.l2_norm(x[0], 1e-6)).expect_everywhere(
        "l2_norm",
        &inputs,
        &[0.5, -0.5, 0.5, -0.5],
        0.002,
    );
}

#[test]
fn an_epsilon_too_small_for_fp16_keeps_its_value() {
    let inputs = [("x", tensor(DType::Fp32, &[2], &[0.0, 4.0]))];
    let outputs = Program::build(&inputs, |b, x| b.rsqrt(x[0], 1e-12)).run("sim", &inputs).unwrap();
    assert_eq!(first(&outputs), [1e6, 0.5]);
}

#[test]
fn a_chain_of_reshapes_may_be_longer_than_the_stack_is_deep() {
    let inputs = [("x", fp16(&[1, 2], &[1.0]))];
    let program = Program::build(&inputs, |b, x| {
        let mask = (0..6000).try_fold(x[0], |mask, step| b.reshape(mask, &[2 - step % 2, 1 + step % 2]))?;
        b.add(x[0], mask).and_then(|scores| b.softmax(scores, -1))
    });
    let check = || anekit::check(&program.path, &[Default::default()], &[], &program.options("sim"));
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    let reports = std::thread::scope(|scope| small_stack.spawn_scoped(scope, check).unwrap().join().unwrap());
    assert!(reports.unwrap()[0].ok());
}
