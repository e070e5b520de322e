//! The error figures that sbryngelson/ANEForge published in bench/results, from seeded numpy inputs.

use std::path::Path;
use std::process::Command;

use anekit::{Outputs, Tensor};

use crate::support::{Program, path_from_environment, values};

/// The arguments of tools/fixtures/probes.py, the chip generations, and the error on silicon.
const PUBLISHED: [(&str, &[u8], f64); 21] = [
    ("square 512", &[2, 4, 5], 0.00257800397023792),
    ("square 1024", &[1, 2, 4, 5], 0.005528352999597525),
    ("square 2048", &[1, 2, 4, 5], 0.012131920427695623),
    ("square 4096", &[1, 2, 4, 5], 0.027237621125542212),
    ("square 6144", &[4, 5], 0.043990474210234866),
    ("square 8192", &[4, 5], 0.061638068725750665),
    ("rect 64 256 256", &[1, 2, 5], 0.0012522854527169441),
    ("rect 128 1024 1024", &[1, 2, 5], 0.0055214934910669524),
    ("rect 256 4096 4096", &[1, 2, 5], 0.027275490149715084),
    ("rect 1 512 512", &[5], 0.0024445968323742575),
    ("rect 1 1024 1024", &[5], 0.005398935782845327),
    ("rect 1 2048 2048", &[5], 0.01207323982683335),
    ("rect 1 4096 4096", &[5], 0.026957951213090588),
    ("rect 1 8192 2048", &[5], 0.06285746046434972),
    ("rect 1 2048 8192", &[5], 0.012062673496956096),
    ("rect 1 4096 11008", &[5], 0.027021826933622362),
    ("dft 1024", &[1, 2, 5], 0.00035014059095186414),
    // The M5 measured 0.00052 to 0.00056 on these, for no known reason. Its simulator is like the others.
    ("conv 64 8", &[1, 2, 4, 5], 0.0003671660721200674),
    ("conv 128 8", &[1, 2, 4, 5], 0.00037520404231831814),
    ("conv 256 4", &[1, 2, 4, 5], 0.0003900783744201333),
    ("conv 512 2", &[1, 2, 4, 5], 0.0004190581983637057),
];

fn generate(arguments: &str) -> (Program, [(&'static str, Tensor); 1]) {
    let program = Program::from_text("");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/fixtures/probes.py");
    let mut python = Command::new(path_from_environment("ANEKIT_PYTHON"));
    assert!(
        python.arg(script).arg(program.scratch.path()).args(arguments.split(' ')).status().unwrap().success()
    );
    let x = Tensor::read_npy(program.path.with_file_name("x.npy")).unwrap();
    (program, [("x", x)])
}

/// The mean over the outputs of `norm(found - exact) / norm(exact)`.
fn relative_error(program: &Program, outputs: &Outputs) -> f64 {
    let error = |(name, found): &(String, Tensor)| {
        let exact = values(&Tensor::read_npy(program.path.with_file_name(format!("{name}.npy"))).unwrap());
        assert_eq!(exact.len(), values(found).len());
        let off: f64 = values(found).iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        (off / exact.iter().map(|value| value * value).sum::<f64>()).sqrt()
    };
    outputs.tensors.iter().map(error).sum::<f64>() / outputs.tensors.len() as f64
}

#[test]
#[ignore = "needs ANEKIT_PYTHON, with numpy"]
fn the_simulator_reproduces_published_errors_to_nine_digits() {
    let mut misses = Vec::new();
    for (arguments, generations, published) in PUBLISHED {
        let (program, inputs) = generate(arguments);
        for generation in generations {
            let outputs = program.run_as_is(&format!("sim:m{generation}"), &inputs).unwrap();
            let found = relative_error(&program, &outputs);
            if found.is_nan() || (found / published - 1.0).abs() > 5e-10 {
                misses.push(format!("{arguments} on m{generation}: {found}, not {published}"));
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
#[ignore = "needs ANEKIT_PYTHON, with numpy"]
fn compiling_with_a_sample_removes_the_accumulator_error() {
    let (program, inputs) = generate("rect 1 4096 4096");
    let before = relative_error(&program, &program.run_as_is("sim:m4", &inputs).unwrap());
    program.compile("sim:m4", Some(&inputs)).unwrap();
    let after = relative_error(&program, &program.run_folder("sim", &inputs).unwrap());
    println!("the error falls from {before} to {after}");
    assert!(before > 0.026 && after <= 0.0005, "from {before} to {after}");
}
