//! A masked key gets no weight, however far its score is above the others.

use anekit::{DType, Model, Tensor};
use anekit_base::Result;
use anekit_compiler::{canonicalize, split_attention};
use anekit_ir::{Builder, Value, gradients};

use crate::support::*;

/// The first query sees only the first key, and the second sees both.
const CAUSAL: [f64; 4] = [0.0, -INF, 0.0, 0.0];
/// The values are 1 and 2, and the second key has by far the higher score.
const EXPECTED: [f64; 2] = [1.0, 2.0];
/// With queries of 100: scores far apart, a masked one above 30000, and a kept one below -30000.
const KEYS: [[f64; 2]; 3] = [[-200.0, 200.0], [0.0, 310.0], [-310.0, 0.0]];

/// Two heads, of which each has the two queries.
fn inputs(dtype: DType, keys: [f64; 2]) -> [(&'static str, Tensor); 5] {
    let rows = |values: &[f64]| tensor(dtype, &[1, 2, 2, 1], values);
    [
        ("q", rows(&[100.0])),
        ("k", rows(&keys)),
        ("v", rows(&[1.0, 2.0])),
        ("mask", tensor(dtype, &[2, 2], &CAUSAL)),
        ("keeps", tensor(dtype, &[2, 2], &[1.0, 0.0, 1.0, 1.0])),
    ]
}

/// From the ports of [`inputs`].
type Spelling = fn(&mut Builder, &[Value]) -> Result<Value>;

fn constant(b: &mut Builder, x: &[Value], values: &[f64]) -> Value {
    b.add_constant(data(b.ty(x[0]).dtype, &[2, 2], values))
}

fn scores(b: &mut Builder, x: &[Value]) -> Result<Value> {
    b.matmul(x[0], x[1], false, true)
}

/// `kept` where the input `keeps` is 1, and -inf elsewhere.
fn filled(b: &mut Builder, x: &[Value], kept: Value) -> Result<Value> {
    let (keeps, fill) = (b.cast(x[4], "bool")?, b.scalar_like(kept, -INF));
    b.select(keeps, kept, fill)
}

fn weighed(b: &mut Builder, x: &[Value], scores: Value) -> Result<Value> {
    b.softmax(scores, -1).and_then(|shares| b.matmul(shares, x[2], false, false))
}

fn fused(b: &mut Builder, x: &[Value], mask: Value) -> Result<Value> {
    b.scaled_dot_product_attention(x[0], x[1], x[2], Some(mask))
}

const MASKS: [Spelling; 5] = [
    |_, x| Ok(x[3]),
    |b, x| Ok(constant(b, x, &CAUSAL)),
    |b, x| Ok(constant(b, x, &[-3.0, -INF, 0.5, 0.0])),
    |b, x| {
        let zero = b.scalar_like(x[0], 0.0);
        filled(b, x, zero)
    },
    |b, x| {
        let [one, lowest] = [1.0, -65504.0].map(|value| b.scalar_like(x[0], value));
        b.sub(one, x[4]).and_then(|drops| b.mul(drops, lowest))
    },
];

/// With samples of these inputs and with none, and that folder also in fp32.
fn check(what: &str, dtype: DType, body: impl Fn(&mut Builder, &[Value]) -> Result<Value>) {
    let program = Program::build(&inputs(dtype, KEYS[0]), body);
    program.compile("sim:m4", None).unwrap();
    for keys in KEYS {
        let inputs = inputs(dtype, keys);
        let routes = [
            ("cpu", program.run("cpu", &inputs)),
            ("sim", program.run("sim", &inputs)),
            ("the folder on cpu", program.run_folder("cpu", &inputs)),
            ("the folder on sim", program.run_folder("sim", &inputs)),
        ];
        for (route, outcome) in routes {
            let what = format!("{what}, {dtype} keys {keys:?}, {route}");
            let outputs = outcome.unwrap_or_else(|error| panic!("{what}: {error}"));
            assert_close(&what, &first(&outputs), &EXPECTED.repeat(2), 0.0);
        }
    }
}

#[test]
fn the_attention_op_hides_scores_of_any_size() {
    for (index, mask) in MASKS.iter().enumerate() {
        check(&format!("mask {index}"), DType::Fp16, |b, x| mask(b, x).and_then(|mask| fused(b, x, mask)));
    }
    check("flags", DType::Fp32, |b, x| b.cast(x[4], "bool").and_then(|keeps| fused(b, x, keeps)));
}

#[test]
fn a_sum_hides_scores_of_any_size() {
    for (index, mask) in MASKS.iter().enumerate() {
        for (dtype, is_swapped) in [(DType::Fp16, false), (DType::Fp32, true)] {
            check(&format!("mask {index}"), dtype, |b, x| {
                let (scores, mask) = (scores(b, x)?, mask(b, x)?);
                let sum = if is_swapped { b.add(mask, scores) } else { b.add(scores, mask) }?;
                weighed(b, x, sum)
            });
        }
    }
}

#[test]
fn a_select_hides_scores_of_any_size() {
    check("alone", DType::Fp16, |b, x| {
        scores(b, x).and_then(|scores| filled(b, x, scores)).and_then(|scores| weighed(b, x, scores))
    });
    // As in GPT-2: a causal select, and then a mask for padding, which here is 0 throughout.
    check("before a sum", DType::Fp32, |b, x| {
        let (scores, padding) = (scores(b, x).and_then(|scores| filled(b, x, scores))?, b.sub(x[4], x[4])?);
        b.add(scores, padding).and_then(|scores| weighed(b, x, scores))
    });
}

#[test]
fn scores_that_are_an_input_are_not_taken_for_a_mask() {
    let inputs = [("x", fp16(&[2, 2], &[-40000.0, 50000.0, -40000.0, -50000.0]))];
    let program = Program::build(&inputs, |b, x| {
        let mask = constant(b, x, &CAUSAL);
        b.add(x[0], mask).and_then(|scores| b.softmax(scores, -1))
    });
    program.expect_everywhere("scores", &inputs, &[1.0, 0.0, 1.0, 0.0], 0.0);
}

#[test]
fn scores_that_outgrow_the_samples_are_scaled_again_or_answered_in_fp32() {
    let small = inputs(DType::Fp16, [-1.0, 1.0]);
    let program = Program::build(&small, |b, x| fused(b.label("heads"), x, x[3]));
    for sim in SIMS {
        program.compile(sim, Some(&small)).unwrap();
        // Scores of 16000 are below a quarter of fp16's end, but further apart than a mask is deep.
        for keys in KEYS.into_iter().chain([[-160.0, 160.0]]) {
            let (large, mut model) =
                (inputs(DType::Fp16, keys), Model::load(&program.path, &program.options(sim)).unwrap());
            model.run(&small).unwrap();
            assert_eq!(first(&model.run(&large).unwrap()), EXPECTED.repeat(2), "{sim} {keys:?}");
            assert_eq!(first_in_fp32(program.run_folder(sim, &large)), EXPECTED.repeat(2), "{sim} {keys:?}");
        }
        let within = program.run_folder(sim, &inputs(DType::Fp16, [-80.0, 80.0])).unwrap();
        assert_eq!(first(&within), EXPECTED.repeat(2), "{sim}");
    }
}

#[test]
fn a_bias_that_makes_small_scores_overflow_is_answered_in_fp32() {
    let mut inputs = inputs(DType::Fp16, [1.0, 2.0]);
    let program = Program::build(&inputs, |b, x| fused(b, x, x[3]));
    program.compile("sim:m4", Some(&inputs)).unwrap();
    inputs[3].1 = fp16(&[2, 2], &[65472.0]);
    assert_eq!(first_in_fp32(program.run_folder("sim", &inputs)), [2.0; 4]);
}

/// Of the sum of the results by the values, which is the weight that each key gets from both queries.
#[test]
fn a_masked_key_gets_no_gradient() {
    let given = inputs(DType::Fp32, KEYS[0]);
    let program = Program::build(&given, |b, x| {
        let result = b.cast(x[4], "bool").and_then(|keeps| fused(b, x, keeps))?;
        let seed = b.add_constant(data(DType::Fp32, b.shape(result), &[1.0]));
        Ok(gradients(b, &[(result, seed)], &[x[2]])?[0])
    });
    program.expect_everywhere("gradient", &given, &[1.0; 4], 0.0);
}

/// Training splits attention before it lowers it. Here both heads share the keys and values.
#[test]
fn split_attention_hides_scores_of_any_size() {
    let mut b = Builder::new();
    let queries = b.input("q", data(DType::Fp32, &[1, 2, 2, 1], &[0.0]).ty().clone()).unwrap();
    let [keys, values] =
        [KEYS[0], [1.0, 2.0]].map(|rows| b.add_constant(data(DType::Fp32, &[1, 1, 2, 1], &rows)));
    let mask = b.add_constant(data(DType::Fp32, &[1, 1, 2, 2], &CAUSAL));
    let result = b.attention(queries, &[keys], &[values], &[mask], 1.0).unwrap();
    b.output("y", result).unwrap();
    let program = Program::from_graph(&split_attention(canonicalize(&b.finish()).unwrap().graph()).unwrap());
    let given = &inputs(DType::Fp32, KEYS[0])[..1];
    program.expect_everywhere("split", given, &EXPECTED.repeat(2), 0.0);
    assert_eq!(program.compile("sim:m4", None).unwrap().host_steps, 0);
}
