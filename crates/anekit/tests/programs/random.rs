//! Random graphs whose inputs and weights differ widely in size. Compiled for the chip, each must
//! agree with fp32 within fp16's error, or fail with an overflow.

use std::collections::HashMap;

use anekit::{DType, ErrorKind, Result};
use anekit_ir::{Array, Builder, Graph, Op, Type, Value};
use fastrand::Rng;

use crate::support::*;

const GRAPHS: u64 = 600;
const SIDE: usize = 8;
const SHAPE: [usize; 2] = [SIDE; 2];

fn sized_noise(random: &mut Rng) -> Vec<f64> {
    noise(random.u64(..), SIDE * SIDE, 2f64.powi(random.i32(-12..=10)))
}

fn random_op(random: &mut Rng, b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    let weight = b.add_constant(data(b.ty(x).dtype, &SHAPE, &sized_noise(random)));
    match random.usize(..20) {
        0 => b.matmul(x, weight, false, true),
        1 => b.matmul(weight, x, random.bool(), false),
        2 => b.matmul(x, y, false, random.bool()),
        3 => b.add(x, y),
        4 => b.sub(y, x),
        5 => b.mul(x, y),
        6 => b.mul(x, weight),
        7 => b.add(x, weight),
        8 => b.maximum(x, y),
        9 => b.relu(x),
        10 => b.tanh(x),
        11 => b.silu(x),
        12 => b.softmax(x, -1),
        13 => b.transpose(x, &[1, 0]),
        14 => b.layer_norm(x, &[1], None, None, 1e-5),
        15 => b.reduce_sum(y, &[0], true).and_then(|sums| b.add(x, sums)),
        16 => b.joined(&[x, y], 1).and_then(|both| b.slice_by_size(both, &[0, 3], &SHAPE)),
        17 => {
            let (image, filters) =
                (b.reshaped(x, &[1, SIDE, 1, SIDE])?, b.reshaped(weight, &[SIDE, SIDE, 1, 1])?);
            b.conv(image, filters, None, &[], "valid", &[], &[], 1).and_then(|sums| b.reshaped(sums, &SHAPE))
        }
        18 => b.atan(x),
        _ => b.square(x),
    }
}

fn random_graph(random: &mut Rng, dtype: DType) -> Result<Graph> {
    let mut builder = Builder::new();
    let mut values =
        vec![builder.input("a", Type::new(dtype, &SHAPE))?, builder.input("b", Type::new(dtype, &SHAPE))?];
    for _ in 0..random.usize(2..=6) {
        let (x, y) = (values[values.len() - 1], values[random.usize(..values.len())]);
        values.push(random_op(random, &mut builder, x, y)?);
    }
    builder.output("y", values[values.len() - 1])?;
    Ok(builder.finish())
}

/// The output in f64, with each value disturbed by up to `steps` of fp16's roundings. Only next to a
/// function that cannot be scaled does fp16's smallest step count too.
fn disturbed(graph: &Graph, inputs: &Inputs<'_>, random: &mut Rng, steps: f64) -> Vec<f64> {
    let mut disturb = |array: &Array, smallest: f64| {
        let mut jolt =
            |value: &f64| value + (2.0 * random.f64() - 1.0) * steps * (value.abs() / 2048.0 + smallest);
        Array { shape: array.shape.clone(), data: array.data.iter().map(&mut jolt).collect() }
    };
    let given = inputs.iter().map(|(_, given)| Array { shape: given.shape().into(), data: values(given) });
    let mut known: HashMap<Value, Array> = graph.inputs().iter().map(|port| port.value).zip(given).collect();
    for node in graph.nodes() {
        let is_fixed = matches!(node.op, Op::Tanh | Op::Silu | Op::Softmax | Op::Atan);
        let smallest = if is_fixed { 2f64.powi(-24) } else { 0.0 };
        let operand = |value| match graph.constant(value) {
            Some(constant) => Array::from(&constant.to_tensor()),
            None => disturb(&known[&value], smallest),
        };
        let results = graph.call(node).reference(&node.inputs().map(operand).collect::<Vec<_>>()).unwrap();
        known.insert(node.result(), disturb(&results[0], smallest));
    }
    known.remove(&graph.outputs()[0].value).unwrap().data
}

#[test]
fn random_graphs_are_right_or_fail_with_an_overflow() {
    let (mut wrong, mut overflows) = (Vec::new(), 0);
    for seed in 0..GRAPHS {
        let mut random = Rng::with_seed(seed);
        let dtype = if seed % 4 == 0 { DType::Fp16 } else { DType::Fp32 };
        let graph = random_graph(&mut random, dtype).unwrap();
        let inputs = ["a", "b"].map(|name| (name, tensor(dtype, &SHAPE, &sized_noise(&mut random))));
        let exact = disturbed(&graph, &inputs, &mut random, 0.0);
        let spreads = (0..4).map(|_| distance(&disturbed(&graph, &inputs, &mut random, 1.0), &exact));
        let port_step = if dtype == DType::Fp16 { 2f64.powi(-24) } else { 0.0 };
        let tolerance = 4.0 * spreads.fold(0.0, f64::max) + port_step;

        let program = Program::from_graph(&graph);
        for device in ["cpu", SIMS[seed as usize % SIMS.len()]] {
            match program.run(device, &inputs).map(|outputs| distance(&first(&outputs), &exact)) {
                Ok(off) if off <= tolerance => {}
                Err(error) if error.kind() == ErrorKind::Overflow => overflows += u64::from(device != "cpu"),
                outcome => {
                    let ops: Vec<Op> = graph.nodes().iter().map(|node| node.op).collect();
                    wrong.push(format!(
                        "{seed} on {device}, {dtype} {ops:?}: {outcome:?}, over {tolerance:e}"
                    ));
                }
            }
        }
    }
    println!("{overflows} of {GRAPHS} graphs overflow");
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(overflows <= GRAPHS / 8, "{overflows} graphs overflow");
}
