//! The gradients of whole networks on each chip.

use anekit::{Cache, Device, Options};
use anekit_base::Result;
use anekit_ir::{Builder, DType, Tensor, Value};

use super::{Differentiated, train_cnn};
use crate::support::{SIMS, data, noise};

fn inputs(sized: &[(&[usize], f64)]) -> Vec<Tensor> {
    let input = |(seed, &(shape, size)): (usize, &(&[usize], f64))| {
        data(DType::Fp32, shape, &noise(100 + seed as u64, shape.iter().product(), size))
    };
    sized.iter().enumerate().map(input).collect()
}

/// Compares lengths, since rounding may flip a few of `relu`'s and `max_pool`'s choices.
#[track_caller]
fn expect_on_engine(function: &Differentiated, share: f64) {
    let expected = function.gradients_on("cpu").unwrap();
    for sim in SIMS {
        assert_eq!(function.host_ops(sim), [], "on {sim}");
        for (at, (found, expected)) in function.gradients_on(sim).unwrap().iter().zip(&expected).enumerate() {
            let error: f64 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let off = (error / expected.iter().map(|b| b * b).sum::<f64>()).sqrt();
            assert!(off < share, "on {sim} the gradient of input {at} is off by {off} of its length");
        }
    }
}

#[test]
fn a_cnn_is_differentiated_on_the_engine() -> Result<()> {
    let given = inputs(&[
        (&[4, 3, 12, 12], 1.0),
        (&[8, 3, 3, 3], 0.25),
        (&[8], 0.25),
        (&[16, 8, 3, 3], 0.25),
        (&[10, 16], 0.5),
    ]);
    let function = Differentiated::new(given, |b, x| {
        let y = b.conv(x[0], x[1], Some(x[2]), &[], "same", &[], &[], 1).and_then(|y| b.relu(y))?;
        let y = b.max_pool(y, &[2, 2], &[2, 2], "valid", &[], false)?;
        let y = b.conv(y, x[3], None, &[2, 2], "same", &[], &[], 1).and_then(|y| b.gelu(y, "EXACT"))?;
        b.reduce_mean(y, &[2, 3], false).and_then(|y| b.linear(y, x[4], None))
    })?;
    expect_on_engine(&function, 0.03);
    Ok(())
}

#[test]
fn the_example_cnn_learns_its_shapes_on_the_simulator() -> Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let options = Options::new().device(Device::Sim(None)).threads(1).cache(Cache::at(scratch.path()));
    let accuracy = train_cnn::train(&options)?;
    assert!(accuracy >= 0.95, "only {accuracy} of unseen images are right");
    Ok(())
}

const TOKENS: usize = 12;

/// Llama's block with 4 heads of 8 that share 2 key heads.
fn block(b: &mut Builder, inputs: &[Value]) -> Result<Value> {
    let &[x, gain, qkv, out, gate_and_up, down] = inputs else { unreachable!("the test gives these") };
    let all = b.rms_norm(x, &[-1], Some(gain), 1e-5).and_then(|normed| b.linear(normed, qkv, None))?;
    let heads = b.reshape(all, &[2, TOKENS, 8, 8]).and_then(|all| b.transpose(all, &[0, 2, 1, 3]))?;
    let parts = b.split(heads, 1, None, &[4, 2, 2])?;
    let causal = (0..TOKENS * TOKENS).map(|at| f64::from(at % TOKENS <= at / TOKENS));
    let mask = b.add_constant(data(DType::Bool, &[TOKENS, TOKENS], &causal.collect::<Vec<_>>()));
    let mixed = b.scaled_dot_product_attention(parts[0], parts[1], parts[2], Some(mask))?;
    let mixed = b.transpose(mixed, &[0, 2, 1, 3]).and_then(|mixed| b.reshape(mixed, &[2, TOKENS, 32]))?;
    let x = b.linear(mixed, out, None).and_then(|update| b.add(x, update))?;

    let normed = b.layer_norm(x, &[-1], Some(gain), None, 1e-5)?;
    let halves = b.linear(normed, gate_and_up, None).and_then(|both| b.split(both, -1, Some(2), &[]))?;
    let hidden = b.silu(halves[0]).and_then(|gate| b.mul(gate, halves[1]))?;
    b.linear(hidden, down, None).and_then(|update| b.add(x, update))
}

#[test]
fn a_transformer_block_is_differentiated_on_the_engine_even_with_huge_activations() -> Result<()> {
    for size in [1.0, 8192.0] {
        let given = inputs(&[
            (&[2, TOKENS, 32], size),
            (&[32], 2.0),
            (&[64, 32], 0.25),
            (&[32, 32], 0.25),
            (&[96, 32], 0.25),
            (&[32, 48], 0.25),
        ]);
        expect_on_engine(&Differentiated::new(given, block)?, 0.01);
    }
    Ok(())
}
