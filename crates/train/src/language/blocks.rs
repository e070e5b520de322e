//! A language model as blocks: one for each layer, and the head with the loss.

use anekit_base::Result;
use anekit_compiler::softmax_weights;
use anekit_ir::{Builder, DType, Tensor, Type, Value};
use anekit_models::{Config, Net, Positions, Reach, rotary};

use super::Setup;
use super::weights::{Inputs, Supply};
use crate::engine::{Block, Use, port};

/// The longest axis that every chip takes.
pub const TILE: usize = 16384;
/// For each position and each tile: the top logits, then the top shares, then the target's logits.
pub const SUMMARY: &str = "summary";
const SEEDED: &str = "arriving";

/// The input that holds 1 at each position's target, if that lies in the tile.
pub fn targets_port(tile: usize) -> String {
    format!("targets{tile}")
}

fn floats(rows: usize, width: usize) -> Type {
    Type::new(DType::Fp32, &[1, 1, rows, width])
}

/// Sequences that all start at position 0, so that the tables and the mask are constants.
pub struct Whole {
    sequences: usize,
    length: usize,
    /// These two are by [`Reach`].
    rotary: [[Tensor; 2]; 2],
    causal: [Tensor; 2],
}

impl Whole {
    pub fn new(config: &Config, &Setup { sequences, length, .. }: &Setup) -> Self {
        let table = |frequencies: &[f32], function: fn(f32) -> f32| {
            let (width, mut table) = (2 * frequencies.len(), vec![0.0; length * 2 * frequencies.len()]);
            for position in 0..length {
                rotary::fill_row(frequencies, position, function, &mut table[position * width..][..width]);
            }
            Tensor::from_f32(&[1, 1, length, width], &table)
        };
        let global = &config.rotary_frequencies;
        let rotary = [global, config.local_rotary_frequencies.as_ref().unwrap_or(global)]
            .map(|frequencies| [table(frequencies, f32::cos), table(frequencies, f32::sin)]);
        let causal = [Reach::Whole, Reach::Window].map(|reach| reach.causal_mask(length, config.window));
        Self { sequences, length, rotary, causal }
    }
}

impl Positions for &Whole {
    fn sequences(&self) -> usize {
        self.sequences
    }

    fn rotate(&mut self, b: &mut Builder, x: Value, reach: Reach) -> Result<Value> {
        let [cos, sin] = self.rotary[reach as usize].clone().map(|table| b.add_constant(table));
        rotary::rotate(b, x, cos, sin)
    }

    fn attend(
        &mut self,
        b: &mut Builder,
        name: &str,
        heads: [Value; 3],
        scale: f32,
        reach: Reach,
    ) -> Result<Value> {
        let ([queries, keys, values], mask) = (heads, b.add_constant(self.causal[reach as usize].clone()));
        b.label(name).attention(queries, &[keys], &[values], &[mask], scale)
    }
}

type Named = (String, Block, Vec<Use>);

pub fn layer(config: &Config, supply: &mut Supply<'_>, mut at: &Whole, index: usize) -> Result<Named> {
    let (mut b, mut inputs) = (Builder::new(), Inputs::new(supply));
    let ty = floats(at.sequences * at.length, config.width);
    let (x, seed) = (b.input(port::INPUT, ty.clone())?, b.input(port::SEED, ty)?);
    let y = config.layer(&mut Net { b: &mut b, weights: &mut inputs }, &mut at, index, x)?;
    b.output(port::OUTPUT, y)?;
    b.output(SEEDED, seed)?;
    let name = config.layer_name(index);
    let block = Block {
        graph: b.finish().relabelled(|label| label.trim_start_matches(&format!("{name}.")).into()),
        results: vec![port::OUTPUT.into()],
        seeded: vec![[port::OUTPUT.into(), SEEDED.into()]],
        trained: inputs.trained_ports(),
        is_fused: false,
    };
    Ok((name, block, inputs.uses))
}

/// The logits' gradient is `(softmax - target) * seed`, where the seed is each position's weight in the
/// loss. The loss itself needs logarithms, so the host finishes it from a few numbers for each position.
pub fn head(config: &Config, supply: &mut Supply<'_>, tokens: usize) -> Result<Named> {
    let (mut b, mut inputs) = (Builder::new(), Inputs::new(supply));
    let (x, seed) =
        (b.input(port::INPUT, floats(tokens, config.width))?, b.input(port::SEED, floats(tokens, 1))?);
    let normed = config.final_norm(&mut Net { b: &mut b, weights: &mut inputs }, x)?;
    let name = if config.ties_embeddings { config.embedding_name() } else { config.head_name() };

    let (mut tiles, mut columns) = (Vec::new(), [const { Vec::new() }; 3]);
    for (tile, first) in (0..config.vocabulary).step_by(TILE).enumerate() {
        let rows = first..config.vocabulary.min(first + TILE);
        let targets = b.input(&targets_port(tile), floats(tokens, rows.len()))?;
        let weight = inputs.rows(&mut b, name, [config.vocabulary, config.width], rows)?;
        let logits = b.label("lm_head").linear(normed, weight, None)?;
        let (shares, picked) = (b.label("loss").softmax(logits, 3)?, b.mul(logits, targets)?);
        columns[0].push(b.reduce_max(logits, &[3], true)?);
        columns[1].push(b.reduce_max(shares, &[3], true)?);
        columns[2].push(b.reduce_sum(picked, &[3], true)?);
        tiles.push([logits, shares, targets]);
    }
    let joined: Vec<Value> = columns.iter().map(|column| b.joined(column, 3)).collect::<Result<_>>()?;
    let (summary, weights) = (b.joined(&joined, 3)?, softmax_weights(&mut b, joined[0], joined[1])?);
    b.output(SUMMARY, summary)?;

    let mut seeded = Vec::new();
    for (tile, &[logits, mut shares, targets]) in tiles.iter().enumerate() {
        if tiles.len() > 1 {
            shares = b.narrowed(weights, 3, tile, 1).and_then(|weight| b.mul(shares, weight))?;
        }
        let arriving = b.sub(shares, targets).and_then(|error| b.mul(error, seed))?;
        let names = [format!("logits{tile}"), format!("{SEEDED}{tile}")];
        b.output(&names[0], logits)?;
        b.output(&names[1], arriving)?;
        seeded.push(names);
    }
    let (results, trained) = (vec![SUMMARY.into()], inputs.trained_ports());
    let block = Block { graph: b.finish(), results, seeded, trained, is_fused: true };
    Ok(("the vocabulary head".into(), block, inputs.uses))
}

/// One position's negative log-likelihood, from its row of [`SUMMARY`].
pub fn loss(summary: &[f32]) -> f64 {
    let tiles = summary.len() / 3;
    let column = |index: usize| summary[index * tiles..][..tiles].iter().map(|&value| f64::from(value));
    let top = column(0).fold(f64::MIN, f64::max);
    let total: f64 = column(0).zip(column(1)).map(|(logit, share)| (logit - top).exp() / share).sum();
    total.ln() + top - column(2).sum::<f64>()
}
