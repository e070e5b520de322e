//! A language model as blocks: one for each layer, and the head with the loss.

use anekit_base::Result;
use anekit_compiler::softmax_weights;
use anekit_ir::{Builder, DType, Tensor, Type, Value};
use anekit_models::{Config, Net, Positions, rotary};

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
    rotary: [Tensor; 2],
    causal: Tensor,
}

impl Whole {
    pub fn new(config: &Config, &Setup { sequences, length, .. }: &Setup) -> Self {
        let rotary = [f32::cos, f32::sin].map(|function: fn(f32) -> f32| {
            let mut table = vec![0.0; length * config.head_width];
            for (position, row) in table.chunks_mut(config.head_width).enumerate() {
                rotary::fill_row(&config.rotary_frequencies, position, function, row);
            }
            Tensor::from_f32(&[1, 1, length, config.head_width], &table)
        });
        let causal =
            (0..length * length).map(|at| if at % length <= at / length { 0.0 } else { f64::NEG_INFINITY });
        Self { sequences, rotary, causal: Tensor::from_values(floats(length, length), causal) }
    }
}

impl Positions for &Whole {
    fn sequences(&self) -> usize {
        self.sequences
    }

    fn rotate(&mut self, b: &mut Builder, x: Value) -> Result<Value> {
        let [cos, sin] = self.rotary.clone().map(|table| b.add_constant(table));
        rotary::rotate(b, x, cos, sin)
    }

    fn attend(&mut self, b: &mut Builder, name: &str, heads: [Value; 3], scale: f32) -> Result<Value> {
        let ([queries, keys, values], mask) = (heads, b.add_constant(self.causal.clone()));
        b.label(name).attention(queries, &[keys], &[values], &[mask], scale)
    }
}

type Named = (String, Block, Vec<Use>);

pub fn layer(config: &Config, supply: &mut Supply<'_>, mut at: &Whole, index: usize) -> Result<Named> {
    let (mut b, mut inputs) = (Builder::new(), Inputs::new(supply));
    let ty = floats(at.sequences * at.causal.ty().width(), config.width);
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
