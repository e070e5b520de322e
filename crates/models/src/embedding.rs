//! The tables from which the host makes a token's first hidden row.

use std::path::Path;

use anekit_base::Result;
use anekit_ir::Tensor;

use crate::checkpoint::{self, Checkpoint};
use crate::decoder::Spec;

/// In a compiled folder each is a file with one tensor of the same name.
const TOKENS: &str = "embedding";
const POSITIONS: &str = "positions";

pub struct Embedding {
    pub tokens: Tensor,
    /// A row for each position, if they are learned.
    pub positions: Option<Tensor>,
}

impl Embedding {
    pub fn of_compiled(folder: &Path, spec: &Spec) -> Result<Self> {
        let table = |name: &str, rows: usize| {
            Checkpoint::open_file(&folder.join(format!("{name}.safetensors")))
                .and_then(|file| file.tensor(name, &[rows, spec.width]))
                .map_err(|error| error.with_remedy("compile the model again"))
        };
        let positions = spec.rotary_frequencies.is_empty().then(|| table(POSITIONS, spec.context));
        Ok(Self { tokens: table(TOKENS, spec.vocabulary)?, positions: positions.transpose()? })
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut tables =
            [(TOKENS, &self.tokens)].into_iter().chain(self.positions.iter().map(|it| (POSITIONS, it)));
        tables.try_for_each(|(name, table)| {
            checkpoint::write_tensor(&folder.join(format!("{name}.safetensors")), name, table)
        })
    }

    /// Fills `row` with the token's row times `factor`, plus its position's. Padding may lie past the last.
    pub fn read(&self, token: usize, position: usize, factor: f32, row: &mut [f32]) {
        const RUN: usize = 256;
        self.tokens.read_f32(token * row.len(), row);
        row.iter_mut().for_each(|value| *value *= factor);
        let Some(table) = &self.positions else { return };
        let (start, mut terms) = (position.min(table.shape()[0] - 1) * row.len(), [0.0; RUN]);
        for (index, sums) in row.chunks_mut(RUN).enumerate() {
            table.read_f32(start + index * RUN, &mut terms[..sums.len()]);
            sums.iter_mut().zip(&terms).for_each(|(sum, term)| *sum += term);
        }
    }
}
