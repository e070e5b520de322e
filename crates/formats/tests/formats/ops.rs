//! Each op's reference against PyTorch and numpy.

use std::collections::{HashMap, HashSet};

use anekit_ir::{DType, Op, Tensor, Type};
use serde::Deserialize;

use crate::{evaluate, fixture, print_and_read, read_text};

#[derive(Deserialize)]
struct Case {
    name: String,
    mil: String,
    inputs: HashMap<String, Recorded>,
    outputs: HashMap<String, Recorded>,
}

#[derive(Deserialize)]
struct Recorded {
    dtype: DType,
    shape: Vec<usize>,
    values: Vec<f64>,
}

impl Recorded {
    fn tensor(&self) -> Tensor {
        Tensor::from_values(Type::new(self.dtype, &self.shape), self.values.iter().copied())
    }
}

#[test]
fn every_op_matches_pytorch_as_written_and_as_printed() {
    let cases: Vec<Case> = anekit_base::files::read_json(&fixture("ops.json")).unwrap();
    let mut covered = HashSet::new();
    for Case { name, mil, inputs, outputs } in cases {
        let written = read_text(&mil).unwrap_or_else(|error| panic!("{name}: {error}"));
        covered.extend(written.nodes().iter().map(|node| node.op));
        for graph in [print_and_read(&written).1, written] {
            let results = evaluate(&graph, |port| inputs[port].tensor());
            assert_eq!(results.len(), outputs.len(), "{name}");
            for (port, result) in graph.outputs().iter().zip(results) {
                let expected = &outputs[&port.name];
                assert_eq!(*result.shape, *expected.shape, "{name}");
                let close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-6 * (1.0 + b.abs());
                assert!(result.data.iter().zip(&expected.values).all(close), "{name}: {result:?}");
            }
        }
    }
    let missing: Vec<_> = Op::ALL.iter().filter(|op| !op.is_composite() && !covered.contains(op)).collect();
    assert!(missing.is_empty(), "tools/fixtures/ops.py has no case for {missing:?}");
}
