//! The magnitudes that a graph's values took on sample inputs.

use std::collections::HashMap;
use std::sync::Arc;

use anekit_ir::{Graph, Op};

/// Names a value across the functions of a module, which repeat the same layers in other shapes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Port(String),
    /// A layer's label, an op, and how many results of that op the layer had before.
    Result(Arc<str>, Op, usize),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Range {
    /// The largest magnitude.
    pub peak: f32,
    /// The largest Euclidean length of a row.
    pub length: f32,
    /// The smallest root mean square of a row that is not all zeros.
    faintest: f32,
    log_sum: f64,
    rows: usize,
}

impl Range {
    /// The geometric mean of the rows' root mean squares, which a few huge rows do not move.
    pub fn typical(&self) -> f32 {
        (self.log_sum / self.rows as f64).exp() as f32
    }
}

#[derive(Clone, Debug, Default)]
pub struct Ranges(HashMap<Key, Range>);

impl Ranges {
    /// The key of each value that is not a constant, by [`anekit_ir::Value::index`].
    pub fn keys(graph: &Graph) -> Vec<Option<Key>> {
        let (mut keys, mut seen) = (vec![None; graph.value_count()], HashMap::new());
        graph.inputs().iter().for_each(|port| keys[port.value.index()] = Some(Key::Port(port.name.clone())));
        for node in graph.nodes() {
            for result in &node.results {
                let count = seen.entry((&node.label, node.op)).or_insert(0);
                keys[result.index()] = Some(Key::Result(node.label.clone(), node.op, *count));
                *count += 1;
            }
        }
        keys
    }

    /// Takes in values whose rows are `width` long. Infinities, and the huge numbers that masks use
    /// in their place, are passed over.
    pub fn record(&mut self, key: &Key, values: &[f32], width: usize) {
        const AS_GOOD_AS_INFINITE: f32 = 1e17;
        let range = self.0.entry(key.clone()).or_default();
        for row in values.chunks(width) {
            let (mut peaks, mut squares) = ([0f32; 16], [0f32; 16]);
            for lanes in row.chunks(16) {
                for ((peak, square), value) in peaks.iter_mut().zip(&mut squares).zip(lanes) {
                    let magnitude = if value.abs() < AS_GOOD_AS_INFINITE { value.abs() } else { 0.0 };
                    *peak = if magnitude > *peak { magnitude } else { *peak };
                    *square += magnitude * magnitude;
                }
            }
            let length = squares.iter().sum::<f32>().min(f32::MAX).sqrt();
            if length > 0.0 {
                range.peak = peaks.into_iter().fold(range.peak, f32::max);
                range.length = range.length.max(length);
                let size = length / (width as f32).sqrt();
                range.faintest = if range.rows == 0 { size } else { range.faintest.min(size) };
                range.log_sum += f64::from(size.ln());
                range.rows += 1;
            }
        }
    }

    /// The same, as if each value's smallest row were its typical one, as far as fp16 can hold both it and the peak.
    pub(crate) fn of_smallest_rows(&self) -> Self {
        const SPAN: f32 = (1 << 26) as f32;
        let lowered = |range: &Range| Range {
            log_sum: f64::from(range.faintest.max(range.peak / SPAN).ln()) * range.rows as f64,
            ..*range
        };
        Self(self.0.iter().map(|(key, range)| (key.clone(), lowered(range))).collect())
    }

    /// `None` for a value that was never seen, or only as zeros.
    pub(super) fn get(&self, key: &Key) -> Option<Range> {
        self.0.get(key).copied().filter(|range| range.rows > 0)
    }
}
