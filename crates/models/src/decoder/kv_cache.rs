//! The keys and values of one context bucket, in device buffers.

use std::ops::Range;

use anekit_base::{Error, Result};
use anekit_runtime::device::Buffer;
use anekit_runtime::{Port, Session};

use super::port;
use super::spec::{Phase, Spec};

pub struct KvCache {
    pub bucket: usize,
    /// 0 for the rows that are filled, -inf for the others.
    pub mask: Port,
    /// For each stage, its keys and its values.
    pub stages: Vec<[Port; 2]>,
}

/// Fails unless a compiled function's port has the shape that the decoder's sizes imply.
pub fn shaped(port: Port, shape: [usize; 4]) -> Result<Port> {
    if port.spec.shape == shape {
        return Ok(port);
    }
    let cause = format!(
        "plan.json gives the port `{}` the shape {:?}, not {shape:?}",
        port.spec.name, port.spec.shape
    );
    Err(Error::invalid(cause, "compile the model again"))
}

/// The buffer row that holds a position of one key head.
fn row_of(cache: &Port, head: usize, position: usize) -> usize {
    let (heads, rows) = (cache.spec.shape[1], cache.spec.shape[2]);
    (position / rows * heads + head) * rows + position % rows
}

impl KvCache {
    pub fn new(session: &Session, spec: &Spec, bucket: usize) -> Result<Self> {
        let fresh = |stage: usize, name: &str, shape| {
            shaped(session.port(&Phase::Decode.stage_function(bucket, stage), name)?, shape)
        };
        let stage = |stage: usize| {
            let shape = spec.cache_shape(bucket, stage);
            Ok([fresh(stage, port::CACHED[0], shape)?, fresh(stage, port::CACHED[1], shape)?])
        };
        let stages = (0..spec.stages.len()).map(stage).collect::<Result<_>>()?;
        let [segments, _, rows, _] = spec.cache_shape(bucket, 0);
        let cache = Self { bucket, mask: fresh(0, port::MASK, [segments, 1, 1, rows])?, stages };
        cache.set_mask(0..segments * rows, f32::NEG_INFINITY)?;
        Ok(cache)
    }

    /// Takes over the first `len` positions of another bucket's cache.
    pub fn inherit(&self, other: &Self, len: usize) -> Result<()> {
        for (ours, theirs) in self.stages.iter().flatten().zip(other.stages.iter().flatten()) {
            let places =
                (0..ours.spec.shape[1]).flat_map(|head| (0..len).map(move |position| (head, position)));
            ours.buffer.copy_rows(
                &theirs.buffer,
                places.map(|(head, at)| (row_of(theirs, head, at), row_of(ours, head, at))),
            );
        }
        self.set_mask(0..len, 0.0)
    }

    /// Files the leading rows of each stage's new keys and values under `positions`.
    pub fn append(&self, new: &[[Buffer; 2]], positions: Range<usize>) -> Result<()> {
        for (cache, new) in self.stages.iter().flatten().zip(new.iter().flatten()) {
            let tokens = new.layout().rows / cache.spec.shape[1];
            let rows = |head: usize| {
                positions
                    .clone()
                    .enumerate()
                    .map(move |(token, at)| (head * tokens + token, row_of(cache, head, at)))
            };
            cache.buffer.copy_rows(new, (0..cache.spec.shape[1]).flat_map(rows));
        }
        self.set_mask(positions, 0.0)
    }

    pub fn forget(&self, positions: Range<usize>) -> Result<()> {
        self.set_mask(positions, f32::NEG_INFINITY)
    }

    fn set_mask(&self, mut positions: Range<usize>, value: f32) -> Result<()> {
        let rows = self.mask.spec.shape[3];
        positions.try_for_each(|position| self.mask.write_row(position / rows, position % rows, &[value]))
    }
}
