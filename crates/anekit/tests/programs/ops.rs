//! Every op against PyTorch, on every device.

use std::collections::HashMap;
use std::path::Path;

use anekit::DType;
use serde::Deserialize;

use crate::support::{Program, assert_close, peak, tensor, values};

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

#[test]
fn every_op_matches_pytorch_on_cpu_and_compiled_for_each_chip() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/tests/fixtures/ops.json");
    let cases: Vec<Case> = anekit_base::files::read_json(&fixture).unwrap();
    assert!(cases.len() >= 100);
    for case in cases {
        let inputs = case.inputs.iter();
        let inputs: Vec<_> = inputs
            .map(|(name, given)| (name.as_str(), tensor(given.dtype, &given.shape, &given.values)))
            .collect();
        for (route, outputs) in Program::from_text(&case.mil).run_everywhere(&case.name, &inputs) {
            assert_eq!(outputs.tensors.len(), case.outputs.len(), "{route}");
            for (name, found) in &outputs.tensors {
                let expected = &case.outputs[name];
                assert_eq!((found.dtype(), found.shape()), (expected.dtype, &*expected.shape), "{route}");
                let share = match expected.dtype {
                    DType::Fp32 if route.ends_with("cpu") => 1e-6,
                    // The chip's `exp` is off by up to 9 units in the last place.
                    DType::Fp32 | DType::Fp16 if case.name == "exp" => 5e-3,
                    DType::Fp32 | DType::Fp16 => 2e-3,
                    _ => 0.0,
                };
                assert_close(&route, &values(found), &expected.values, share * peak(&expected.values));
            }
        }
    }
}
