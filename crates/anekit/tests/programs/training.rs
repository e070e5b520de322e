//! The trainer of graphs: small gradients, the loss scale, and bad input.

use anekit::graph::Graph;
use anekit::train::{AdamW, Loss, Trainer};
use anekit::{Cache, DType, ErrorKind, Options, Result, Tensor};
use tempfile::TempDir;

fn one(value: f32) -> Tensor {
    Tensor::from_f32(&[1, 1], &[value]).unwrap()
}

fn two_scalar_layers(device: &str, optimizer: AdamW) -> (Trainer, TempDir) {
    let (mut graph, cache) = (Graph::new(), TempDir::new().unwrap());
    let [x, first, second] =
        ["x", "first", "second"].map(|name| graph.input(name, DType::Fp32, &[1, 1]).unwrap());
    let y = graph.matmul(x, first).and_then(|hidden| graph.matmul(hidden, second)).unwrap();
    graph.output("y", y).unwrap();
    let options = Options::new().device(device.parse().unwrap()).cache(Cache::at(cache.path()));
    let start = [("first", one(1.0)), ("second", one(1e-4))];
    (Trainer::new(&graph, &start, optimizer, &options).unwrap(), cache)
}

fn slope(slope: f32) -> impl FnOnce(&[Tensor]) -> Result<Loss> {
    move |outputs| Ok(Loss::new(slope * outputs[0].to_f32()[0], vec![one(slope)]))
}

#[test]
fn small_gradients_survive() {
    for device in ["sim:m1", "sim:m4", "sim:m5", "cpu"] {
        let (mut trainer, _cache) = two_scalar_layers(device, AdamW::new());
        for _ in 0..3 {
            trainer.backward(&[("x", one(1.0))], slope(1e-4)).unwrap();
            let gradient = trainer.gradients()[0].1.to_f32()[0];
            assert!((gradient / 1e-8 - 1.0).abs() < 0.01, "{device}: {gradient}");
            assert!(!trainer.update(0.0).unwrap().skipped);
        }
    }
}

#[test]
fn a_loss_scale_that_overflows_skips_the_step_and_drops() {
    let (mut trainer, _cache) = two_scalar_layers("sim", AdamW::new().loss_scale(1e12));
    let start = trainer.parameters();
    let skipped = trainer.step(&[("x", one(1.0))], 0.1, slope(1e-4)).unwrap();
    assert!(skipped.skipped && trainer.parameters() == start);
    let taken = trainer.step(&[("x", one(1.0))], 0.1, slope(1e-4)).unwrap();
    assert!(!taken.skipped && taken.loss_scale < skipped.loss_scale && trainer.parameters() != start);
}

#[test]
fn inputs_that_jump_in_size_cost_no_step_and_no_precision() {
    let (mut trainer, _cache) = two_scalar_layers("sim", AdamW::new());
    for x in [1.0, 1e-3, 20.0, 1e-2] {
        trainer.backward(&[("x", one(x))], slope(1.0)).unwrap();
        let gradients = trainer.gradients();
        for (gradient, expected) in gradients.iter().zip([x * 1e-4, x]) {
            assert!((gradient.1.to_f32()[0] / expected - 1.0).abs() < 0.01, "{x}: {gradients:?}");
        }
        assert!(!trainer.update(0.0).unwrap().skipped);
    }
}

#[test]
fn bad_input_is_named() {
    let (mut trainer, _cache) = two_scalar_layers("sim", AdamW::new());
    let mut failure =
        |name, x, rate, gradient| trainer.step(&[(name, one(x))], rate, slope(gradient)).unwrap_err();
    assert!(failure("z", 1.0, 0.1, 1.0).cause().contains("`z`"));
    assert!(failure("x", 1e9, 0.1, 1.0).cause().contains("`x`"));
    assert!(failure("x", 1.0, f32::NAN, 1.0).cause().contains("learning rate"));
    assert_eq!(failure("x", 1.0, 0.1, f32::NAN).kind(), ErrorKind::Overflow);
}
