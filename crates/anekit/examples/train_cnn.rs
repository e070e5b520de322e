//! Trains a small CNN to tell noisy shapes apart: `cargo run --release --example train_cnn -- [DEVICE]`

use anekit::graph::Graph;
use anekit::train::{AdamW, Trainer, cross_entropy};
use anekit::{DType, Options, Result, Tensor};
use fastrand::Rng;

const BATCH: usize = 32;
const SIDE: usize = 16;
const STEPS: usize = 125;
const TEST_BATCHES: usize = 16;

/// A ring, a square, a plus and a cross: whether a pixel is lit, from its distances to the centre.
const SHAPES: [fn(f32, f32, f32) -> bool; 4] = [
    |x, y, radius| (x.hypot(y) - radius).abs() < 0.6,
    |x, y, radius| x.max(y) == radius,
    |x, y, radius| x.min(y) == 0.0 && x + y <= radius,
    |x, y, radius| x == y && x <= radius,
];

fn main() -> Result<()> {
    let device = std::env::args().nth(1).unwrap_or_else(|| "auto".into());
    train(&Options::new().device(device.parse()?)).map(drop)
}

/// Gives the share of unseen images that the trained network names correctly.
pub fn train(options: &Options) -> Result<f32> {
    let mut random = Rng::with_seed(1);
    let (graph, parameters) = network(&mut random)?;
    let mut trainer = Trainer::new(&graph, &parameters, AdamW::new(), options)?;
    for step in 1..=STEPS {
        let (images, labels) = batch(&mut random)?;
        let rate = 0.02 * (1.0 - step as f32 / STEPS as f32);
        let update =
            trainer.step(&[("images", images)], rate, |logits| cross_entropy(&logits[0], &labels))?;
        if step == 1 || step % 25 == 0 {
            println!("step {step:>3}  loss {:.3}", update.loss);
        }
    }

    let mut correct = 0;
    for _ in 0..TEST_BATCHES {
        let (images, labels) = batch(&mut random)?;
        let logits = trainer.predict(&[("images", images)])?[0].to_f32();
        let wins = |row: &[f32], label: usize| row.iter().filter(|&&logit| logit >= row[label]).count() == 1;
        correct += logits.chunks(SHAPES.len()).zip(labels).filter(|&(row, label)| wins(row, label)).count();
    }
    let accuracy = correct as f32 / (TEST_BATCHES * BATCH) as f32;
    println!("{:.1}% of unseen images are right, on {}", 100.0 * accuracy, trainer.device());
    Ok(accuracy)
}

/// Two convolutions and a linear layer, and the values that their weights start from.
fn network(random: &mut Rng) -> Result<(Graph, Vec<(String, Tensor)>)> {
    let (mut graph, mut parameters) = (Graph::new(), Vec::new());
    let mut layer = |name: &str, shape: &[usize]| -> Result<_> {
        let inputs: usize = shape[1..].iter().product();
        let mut parameter = |name: String, shape: &[usize]| {
            let start = |_| (2.0 * random.f32() - 1.0) / (inputs as f32).sqrt();
            let values: Vec<f32> = (0..shape.iter().product()).map(start).collect();
            parameters.push((name.clone(), Tensor::from_f32(shape, &values)?));
            graph.input(&name, DType::Fp32, shape)
        };
        Ok((parameter(format!("{name}.weight"), shape)?, parameter(format!("{name}.bias"), &shape[..1])?))
    };
    let convolutions = [(layer("conv1", &[8, 1, 3, 3])?, 2), (layer("conv2", &[16, 8, 3, 3])?, SIDE / 2)];
    let (weight, bias) = layer("head", &[SHAPES.len(), 16])?;

    let mut x = graph.input("images", DType::Fp32, &[BATCH, 1, SIDE, SIDE])?;
    for ((weight, bias), window) in convolutions {
        x = graph.conv(x, weight, Some(bias), 1, 1)?;
        x = graph.max_pool(x, window, window)?;
        x = graph.relu(x)?;
    }
    let features = graph.reshape(x, &[BATCH, 16])?;
    let logits = graph.linear(features, weight, Some(bias))?;
    graph.output("logits", logits)?;
    Ok((graph, parameters))
}

/// New images, each with one shape of any size in any place, and which shapes they are.
fn batch(random: &mut Rng) -> Result<(Tensor, Vec<usize>)> {
    let labels: Vec<usize> = (0..BATCH).map(|_| random.usize(..SHAPES.len())).collect();
    let mut pixels = Vec::new();
    for &label in &labels {
        let radius = random.usize(3..=5);
        let [column, row] = [(); 2].map(|()| random.usize(radius..SIDE - radius));
        for at in 0..SIDE * SIDE {
            let (x, y) = ((at % SIDE).abs_diff(column), (at / SIDE).abs_diff(row));
            pixels.push(f32::from(SHAPES[label](x as f32, y as f32, radius as f32)) + random.f32() - 0.5);
        }
    }
    Ok((Tensor::from_f32(&[BATCH, 1, SIDE, SIDE], &pixels)?, labels))
}
