//! Shows the chip's accumulator dropping small products, and the compiler curing that:
//! `cargo run --example run_mil`

use anekit::{Device, Model, Options, Tensor};

fn main() -> anekit::Result<()> {
    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/small_sums.mil");
    let x = Tensor::from_f32(&[1, 4], &[0.003, 0.002, 0.001, 0.003])?;

    for (how, options) in [
        ("in fp32", Options::new().device(Device::Cpu)),
        ("as written", Options::new().device(Device::Sim(None)).as_is(true)),
        ("compiled", Options::new().device(Device::Sim(None))),
    ] {
        let mut model = Model::load(program, &options)?;
        let outputs = model.run(&[("x", x.clone())])?;
        println!("{how:<10} on {:<6} {:?}", model.device(), outputs.tensors[0].1.to_f32());
    }
    Ok(())
}
