//! Integers are exact at their width, and wrap as Rust's and ONNX Runtime's do.

use anekit::{DType, Result, Tensor};
use anekit_ir::{Builder, Value};

use crate::support::Program;

type Binary = fn(&mut Builder, Value, Value) -> Result<Value>;
type Exact = fn(i64, i64) -> i64;

fn integers(dtype: DType, values: &[i64]) -> Tensor {
    let bytes = values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(dtype.bits() / 8));
    Tensor::from_bytes(dtype, &[values.len()], bytes.collect()).unwrap()
}

#[test]
fn arithmetic_is_exact_and_wraps_at_each_width() {
    let x = [i64::MAX - 6, 30521 * 31337, (1 << 24) + 1, -77, 200];
    let y = [9, 1000, 3, 125, 100];
    let ops: [(&str, Binary, Exact); 3] = [
        ("add", Builder::add, i64::wrapping_add),
        ("sub", Builder::sub, i64::wrapping_sub),
        ("mul", Builder::mul, i64::wrapping_mul),
    ];
    for dtype in [DType::Uint8, DType::Int8, DType::Int16, DType::Int32, DType::Int64] {
        for (name, op, exact) in ops {
            let inputs = [("x", integers(dtype, &x)), ("z", integers(dtype, &y))];
            let expected: Vec<i64> = x.iter().zip(y).map(|(&x, y)| exact(x, y)).collect();
            for (route, outputs) in
                Program::build(&inputs, |b, x| op(b, x[0], x[1])).run_everywhere(name, &inputs)
            {
                assert_eq!(outputs.tensors[0].1, integers(dtype, &expected), "{route} in {dtype}");
            }
        }
    }
}

#[test]
fn a_hash_of_ids_and_a_running_count_keep_every_digit() {
    let ids = [50257, 2_000_000_011, 7];
    let inputs = [("x", integers(DType::Int64, &ids))];
    let program = Program::build(&inputs, |b, x| {
        let [factor, buckets] = [1_000_003.0, 997.0].map(|number| b.scalar_like(x[0], number));
        let mixed = b.cumsum(x[0], 0, false, false).and_then(|sums| b.mul(sums, factor))?;
        b.r#mod(mixed, buckets)
    });
    let expected: Vec<i64> = (1..=3).map(|len| ids[..len].iter().sum::<i64>() * 1_000_003 % 997).collect();
    for (route, outputs) in program.run_everywhere("hash", &inputs) {
        assert_eq!(outputs.tensors[0].1, integers(DType::Int64, &expected), "{route}");
    }
}

#[test]
fn a_division_by_zero_is_an_error() {
    let inputs = [("x", integers(DType::Int32, &[5])), ("z", integers(DType::Int32, &[0]))];
    let program = Program::build(&inputs, |b, x| b.floor_div(x[0], x[1]));
    for device in ["cpu", "sim"] {
        let error = program.run(device, &inputs).unwrap_err();
        assert!(error.cause().contains("zero"), "{error}");
    }
}
