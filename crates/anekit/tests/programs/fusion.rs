//! The executor's shortcuts give what the ops do one at a time.

use anekit::{DType, Result};
use anekit_ir::{Builder, Value};

use crate::support::{Program, assert_close, data, first, fp16, noise, peak, tensor};

type Step = fn(&mut Builder, Value, [Value; 2]) -> Result<Value>;

/// Each gets the value so far, a row, and a tensor of its shape.
const BIAS: Step = |b, x, [row, _]| b.add(row, x);
const RESIDUAL: Step = |b, x, [_, whole]| b.add(x, whole);
const GATE: Step = |b, x, [_, whole]| b.mul(whole, x);
const GELU: Step = |b, x, _| b.gelu(x, "EXACT");
const GELU_TANH: Step = |b, x, _| b.gelu(x, "TANH_APPROXIMATION");
const SILU: Step = |b, x, _| b.silu(x);
const RELU: Step = |b, x, _| b.relu(x);
const CLIP: Step = |b, x, _| b.clip(x, -0.3, 0.7);

#[test]
fn ops_after_a_product_have_the_same_bits_fused_or_not() {
    let tails: [&[Step]; 6] = [
        &[BIAS, RESIDUAL, GELU, GATE],
        &[SILU, GATE, RESIDUAL],
        &[RESIDUAL, BIAS, CLIP],
        &[RELU, BIAS],
        &[BIAS, BIAS, GELU_TANH, RELU],
        &[GATE, GATE],
    ];
    // A row along the other axis is no bias.
    let (by_width, by_channel): (&[usize], &[usize]) = (&[37], &[5, 1, 1]);
    let cases = [(1, false, by_width), (19, false, by_width), (19, true, by_channel)];
    for (rows, is_conv, row) in cases.into_iter().chain([(19, false, by_channel), (19, true, by_width)]) {
        let (shape, count) = ([1, 5, rows, 37], 5 * rows * 37);
        let inputs =
            [("x", fp16(&shape, &noise(1, count, 1.0))), ("whole", fp16(&shape, &noise(2, count, 1.0)))];
        for tail in tails {
            // A value that is also an output is never fused away.
            let programs = [false, true].map(|shows_all| {
                Program::build(&inputs, |b, ports| {
                    let size: &[usize] = if is_conv { &[5, 5, 1, 1] } else { &[37, 37] };
                    let weights =
                        b.add_constant(data(DType::Fp16, size, &noise(3, size.iter().product(), 0.5)));
                    let row = b.add_constant(data(DType::Fp16, row, &noise(4, row.iter().product(), 1.0)));
                    let mut x = match is_conv {
                        true => b.conv(ports[0], weights, None, &[], "valid", &[], &[], 1)?,
                        false => b.matmul(ports[0], weights, false, true)?,
                    };
                    for (index, step) in tail.iter().enumerate() {
                        if shows_all {
                            b.output(&format!("z{index}"), x)?;
                        }
                        x = step(b, x, [row, ports[1]])?;
                    }
                    Ok(x)
                })
            });
            for device in ["cpu", "sim:m4"] {
                let [fused, apart] = programs.each_ref().map(|program| {
                    let outputs = program.run_as_is(device, &inputs).unwrap();
                    outputs.tensors.into_iter().find(|(name, _)| name == "y").unwrap().1
                });
                assert!(
                    fused == apart && fused.to_f32().iter().any(|&value| value != 0.0),
                    "{rows} rows on {device}"
                );
            }
        }
    }
}

#[test]
fn a_rotation_has_the_same_bits_fused_or_not() {
    for (rows, half) in [(1, 32), (7, 32), (7, 5)] {
        let values = |seed, heads| noise(seed, heads * rows * 2 * half, 1.0);
        let inputs = [("x", 1, 3), ("cos", 2, 1), ("sin", 3, 1)]
            .map(|(name, seed, heads)| (name, fp16(&[1, heads, rows, 2 * half], &values(seed, heads))));
        // Only one order of the last sum is recognised.
        let programs = [false, true].map(|is_swapped| {
            Program::build(&inputs, |b, ports| {
                let (lower, upper) =
                    (b.narrowed(ports[0], 3, 0, half)?, b.narrowed(ports[0], 3, half, half)?);
                let minus_one = b.scalar_like(upper, -1.0);
                let turned = b.mul(upper, minus_one).and_then(|negated| b.joined(&[negated, lower], 3))?;
                let (straight, across) = (b.mul(ports[0], ports[1])?, b.mul(turned, ports[2])?);
                if is_swapped { b.add(across, straight) } else { b.add(straight, across) }
            })
        });
        for device in ["cpu", "sim:m4"] {
            let [fused, apart] =
                programs.each_ref().map(|program| first(&program.run_as_is(device, &inputs).unwrap()));
            assert!(fused == apart && peak(&fused) > 0.5, "{rows} rows of {half} pairs on {device}");
        }
    }
}

#[test]
fn constant_3x3_filters_give_what_the_same_filters_do_as_inputs() {
    let values = |seed, shape: &[usize]| noise(seed, shape.iter().product(), 0.5);
    let weights = |seed, shape: &[usize]| data(DType::Fp32, shape, &values(seed, shape));
    let inputs = [("x", 1, [2, 32, 11, 10]), ("filters", 2, [64, 32, 3, 3]), ("residual", 3, [2, 64, 11, 9])]
        .map(|(name, seed, shape)| (name, tensor(DType::Fp32, &shape, &values(seed, &shape))));
    let [constant, given] = [true, false].map(|is_constant| {
        let program = Program::build(&inputs, |b, ports| {
            let filters = if is_constant { b.add_constant(weights(2, &[64, 32, 3, 3])) } else { ports[1] };
            let bias = b.add_constant(weights(4, &[64]));
            let sums = b.conv(ports[0], filters, Some(bias), &[], "custom", &[2, 0, 0, 1], &[], 1)?;
            let sums = b.add(sums, ports[2])?;
            b.relu(sums)
        });
        first(&program.run("cpu", &inputs).unwrap())
    });
    assert!(peak(&given) > 3.0);
    assert_close("constant filters", &constant, &given, 1e-5);
}
