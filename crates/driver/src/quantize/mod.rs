//! Compresses the weights of a module's products. It knows graphs, and no model family.

mod allotting;
mod matrices;
mod sparing;
mod stored;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anekit_base::{Event, Result};
use anekit_compiler::{Module, RangeKey};
use anekit_cpu::rounding::{self, Moments};
use anekit_cpu::{Pool, Vectors};
use anekit_ir::{Codec, Constant, DType, Tensor, Type};
use anekit_runtime::cache::Key;
use anekit_runtime::device::lock;
use anekit_runtime::{Quantization, Settings};

use self::matrices::{Compressed, Matrix};
use crate::Calibration;
use crate::accuracy::divergence;

/// Moments of fewer rows than this would fit the weights to those few.
const LEAST_ROWS: usize = 256;

/// Runs a language model on a short text, and gives a row of logits for each token.
pub type Probe<'a> = &'a dyn Fn(&Module) -> Result<Tensor>;

pub struct Quantizer<'a> {
    pub module: &'a Module,
    pub form: Quantization,
    /// Runs the module on typical inputs, in a session of the calibration that it is given.
    pub run_samples: &'a dyn Fn(&Calibration) -> Result<()>,
    /// With one, `Int4` measures which matrices to spare.
    pub probe: Option<Probe<'a>>,
    pub settings: &'a Settings,
}

impl Quantizer<'_> {
    /// Compresses every matrix, once for a `key`, which must cover the weights and the samples.
    pub fn run_cached(&self, mut key: Key, name: &str) -> Result<Module> {
        let (matrices, Settings { cache, reporter, .. }) = (matrices::find(self.module), self.settings);
        if matrices.is_empty() {
            return self.finish(&[], &[]);
        }
        key.add(&format!("{} weights", self.form));
        let description = format!("{} weights of {name}", self.form);
        let folder = cache.get_or_build(&key, &description, reporter, |root| {
            stored::write(&self.compress(&matrices)?, root)
        })?;
        self.finish(&matrices, &stored::read(&folder, &matrices, &self.settings.processor()?)?)
    }

    fn finish(&self, matrices: &[Matrix], compressed: &[Option<Compressed>]) -> Result<Module> {
        self.tell_if_none(compressed);
        matrices::replace(self.module, matrices, compressed)
    }

    fn tell_if_none(&self, compressed: &[Option<Compressed>]) {
        if compressed.iter().all(Option::is_none) {
            self.settings
                .reporter
                .notice("nothing was quantized: the weights are too small, or compressed already");
        }
    }

    fn compress(&self, matrices: &[Matrix]) -> Result<Vec<Option<Compressed>>> {
        self.settings.reporter.send(Event::Working(&format!("quantizing to {}", self.form)));
        let mut in_table = vec![false; matrices.len()];
        if self.form == Quantization::Int4 {
            allotting::inner(matrices).into_iter().for_each(|index| in_table[index] = true);
            if self.probe.is_none() {
                allotting::smallest(matrices).into_iter().for_each(|index| in_table[index] = false);
            }
        }
        let tabled = matrices.iter().zip(&in_table).filter(|(_, in_table)| **in_table);
        let moments = self.measure(tabled.map(|(matrix, _)| matrix))?;
        let mut compressed: Vec<Option<Compressed>> = matrices.iter().map(|_| None).collect();
        let tasks = matrices.iter().zip(in_table).zip(&mut compressed);
        self.settings.processor()?.with_pool(|pool| {
            pool.each(tasks, |vectors, ((matrix, in_table), out)| {
                let moments = matrix.input.clone().and_then(|input| moments.get(&(input, matrix.depth)));
                *out = if in_table { to_table(vectors, matrix, moments) } else { to_int8(matrix) };
            });
        });
        if let (Some(probe), Quantization::Int4) = (self.probe, self.form) {
            self.settings
                .reporter
                .send(Event::Working("finding the layers that are sensitive to quantizing"));
            let (width, exact) = probe(self.module).map(|logits| (logits.ty().width(), logits.to_f32()))?;
            let loss = |group: &[usize]| {
                let alone = |(index, own): (usize, &Option<Compressed>)| {
                    own.clone().filter(|_| group.contains(&index))
                };
                let module = matrices::replace(
                    self.module,
                    matrices,
                    &Vec::from_iter(compressed.iter().enumerate().map(alone)),
                )?;
                let found = probe(&module)?.to_f32();
                let rows = exact.chunks(width).zip(found.chunks(width));
                Ok(rows.map(|(exact, found)| divergence(exact, found)).sum::<f64>()
                    / (exact.len() / width) as f64)
            };
            for index in allotting::most_sensitive(matrices, loss)? {
                compressed[index] = to_int8(&matrices[index]);
            }
        }
        Ok(compressed)
    }

    /// The moments of the matrices' inputs, by name and width.
    fn measure<'m>(
        &self,
        matrices: impl Iterator<Item = &'m Matrix>,
    ) -> Result<HashMap<(RangeKey, usize), Moments>> {
        let inputs = matrices.filter_map(|matrix| Some((matrix.input.clone()?, matrix.depth)));
        let moments: HashMap<_, _> = inputs.map(|input| (input.clone(), Moments::new(input.1))).collect();
        if moments.is_empty() {
            return Ok(moments);
        }
        // The device's own threads are in use while it shows its values.
        let host = self.settings.processor()?;
        let shared = Arc::new(Mutex::new((moments, Pool::new(host.with_pool(|pool| pool.threads())))));
        let gathering = shared.clone();
        (self.run_samples)(&Calibration::tapped(&host, move |key, values, width| {
            let (moments, pool) = &mut *lock(&gathering);
            if let Some(moments) = moments.get_mut(&(key.clone(), width)) {
                moments.record(pool, values);
            }
        }))?;
        let mut moments = std::mem::take(&mut lock(&shared).0);
        moments.retain(|_, moments| moments.rows() >= LEAST_ROWS);
        Ok(moments)
    }
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::from_f32(&[values.len()], values)
}

/// `None` if a weight is not finite.
fn to_int8(matrix: &Matrix) -> Option<Compressed> {
    let (mut codes, mut scales) = (Vec::with_capacity(matrix.count()), Vec::new());
    matrix.for_each_row(|row| scales.push(rounding::int8_row(row, &mut codes)));
    let codes = Tensor::new(Type::new(DType::Int8, &matrix.shape()), codes.into()).ok()?;
    let codes = Constant::compressed(codes, Codec::Scales(vector(&scales)));
    scales.iter().all(|scale| scale.is_finite()).then_some(Compressed {
        codes,
        row_scales: None,
        column_scales: None,
    })
}

/// `None` if a weight is not finite, or its square is not.
fn to_table(vectors: Vectors, matrix: &Matrix, moments: Option<&Moments>) -> Option<Compressed> {
    let mut weights = Vec::with_capacity(matrix.count());
    matrix.for_each_row(|row| weights.extend_from_slice(row));
    let palette = rounding::palette(vectors, &weights, matrix.depth, moments)?;
    let codes = Tensor::new(Type::new(DType::Uint4, &matrix.shape()), palette.indices.into()).ok()?;
    Some(Compressed {
        codes: Constant::compressed(codes, Codec::Table(vector(&palette.table))),
        row_scales: Some(vector(&palette.row_scales).into()),
        column_scales: palette.column_scales.map(|scales| vector(&scales).into()),
    })
}
