//! The host's part of a step: it looks rows up in the tables, and adds their gradients back.

use anekit_base::Result;
use anekit_models::{Config, Start};
use anekit_runtime::Port;

use super::weights::Supply;
use crate::engine::Parameters;

pub struct Embedding {
    tokens: usize,
    positions: Option<usize>,
    /// What a token's row is multiplied by.
    factor: f32,
    length: usize,
    rows: [Vec<f32>; 2],
}

impl Embedding {
    /// `length` is that of each sequence.
    pub fn new(config: &Config, supply: &mut Supply<'_>, length: usize) -> Result<Self> {
        let mut table = |name, rows| supply.parameter(name, &[rows, config.width], Start::Random);
        Ok(Self {
            tokens: table(config.embedding_name(), config.vocabulary)?,
            positions: config.family.positions.map(|name| table(name, config.context)).transpose()?,
            factor: config.embedding_factor * config.stream_scale,
            length,
            rows: [(); 2].map(|()| vec![0.0; config.width]),
        })
    }

    /// The table, the row and the factor of each term of a position's sum.
    fn terms(&self, position: usize, token: u32) -> impl Iterator<Item = (usize, usize, f32)> + use<> {
        let learned = self.positions.map(|table| (table, position % self.length, 1.0));
        [(self.tokens, token as usize, self.factor)].into_iter().chain(learned)
    }

    pub fn look_up(&mut self, parameters: &mut Parameters, tokens: &[u32], input: &Port) -> Result<()> {
        for (position, &token) in tokens.iter().enumerate() {
            let (terms, [sums, row]) = (self.terms(position, token), &mut self.rows);
            sums.fill(0.0);
            for (table, index, factor) in terms {
                parameters.read_row(table, index, row);
                sums.iter_mut().zip(&*row).for_each(|(sum, term)| *sum += term * factor);
            }
            input.write_row(position, 0, sums)?;
        }
        Ok(())
    }

    /// `arriving` holds each position's gradient, times `scale`.
    pub fn scatter(&mut self, parameters: &mut Parameters, tokens: &[u32], arriving: &Port, scale: f32) {
        if !parameters.is_trained(self.tokens) {
            return;
        }
        for (position, &token) in tokens.iter().enumerate() {
            let (terms, row) = (self.terms(position, token), &mut self.rows[0]);
            arriving.read_row(position, row);
            for (table, index, factor) in terms {
                let Some(gradient) = parameters.gradient(table) else { continue };
                let sums = &mut gradient[index * row.len()..];
                sums.iter_mut().zip(&*row).for_each(|(sum, term)| *sum += term * factor / scale);
            }
        }
    }
}
