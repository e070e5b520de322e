//! The error and the estimated cost of each activation as the compiler spells it, beside the chip's own op.

use anekit::{DType, Result, Tensor};
use anekit_ir::{Builder, Value, gradients};

use crate::support::{Inputs, Program, data, distance, first, tensor};

type Activation = fn(&mut Builder, Value) -> Result<Value>;
type Exact = fn(f64) -> f64;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// With the limit on the error of its value and of its slope.
const ACTIVATIONS: [(&str, Activation, Exact, [f64; 2]); 5] = [
    ("sigmoid", Builder::sigmoid, sigmoid, [1.3e-3, 1.3e-3]),
    ("silu", Builder::silu, |x| x * sigmoid(x), [6e-3, 6e-3]),
    ("gelu", |b, x| b.gelu(x, "EXACT"), |x| x / 2.0 * (1.0 + libm::erf(x / 2f64.sqrt())), [3e-3, 3e-3]),
    ("softplus", Builder::softplus, |x| x.exp().ln_1p(), [3e-3, 2e-3]),
    (
        "mish",
        |b, x| b.softplus(x).and_then(|soft| b.tanh(soft)).and_then(|gate| b.mul(x, gate)),
        |x| x * x.exp().ln_1p().tanh(),
        [6e-3, 6e-3],
    ),
];

fn on_the_engine(program: &Program, inputs: &Inputs<'_>) -> Vec<f64> {
    assert_eq!(program.compile("sim:m4", None).unwrap().host_steps, 0);
    let outputs = program.run_folder("sim", inputs).unwrap();
    assert!(!outputs.ran_in_fp32);
    first(&outputs)
}

#[test]
fn each_activation_and_its_gradient_is_closer_than_the_chip_s_own_op() {
    let x: Vec<f64> = (-1024..1024).map(|step| f64::from(step) / 64.0).cycle().take(8192).collect();
    let inputs: [(_, Tensor); 1] = [("x", tensor(DType::Fp16, &[1, x.len()], &x))];
    for (name, activation, exact, [most, most_in_slope]) in ACTIVATIONS {
        let expected: Vec<f64> = x.iter().copied().map(exact).collect();
        let program = Program::build(&inputs, |b, x| activation(b, x[0]));
        let own = distance(&first(&program.run_as_is("sim:m4", &inputs).unwrap()), &expected);
        let spelt = distance(&on_the_engine(&program, &inputs), &expected);
        let wide = Program::build(&[("x", tensor(DType::Fp16, &[1, 1536, 1, 512], &[0.0]))], |b, x| {
            activation(b, x[0])
        });
        let [own_ms, ms] = [true, false].map(|as_is| {
            let reports =
                anekit::check(&wide.path, &[Default::default()], &[], &wide.options("sim").as_is(as_is));
            reports.unwrap()[0].estimate_ms.unwrap_or(f64::NAN)
        });

        let slopes: Vec<f64> = x.iter().map(|x| (exact(x + 1e-6) - exact(x - 1e-6)) / 2e-6).collect();
        let gradient = Program::build(&inputs, |b, x| {
            let (y, seed) = (activation(b, x[0])?, b.add_constant(data(DType::Fp16, b.shape(x[0]), &[1.0])));
            Ok(gradients(b, &[(y, seed)], &[x[0]])?[0])
        });
        let in_slope = distance(&on_the_engine(&gradient, &inputs), &slopes);
        println!(
            "{name}: as is {own:.1e} in {own_ms:.3} ms, spelt {spelt:.1e} in {ms:.3} ms, its gradient {in_slope:.1e}"
        );
        assert!(spelt < own && spelt <= most && in_slope <= most_in_slope, "{name}");
    }
}
