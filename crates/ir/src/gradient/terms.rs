//! Collects the terms of each value's gradient, and adds them up when all have arrived.

use std::collections::{BTreeMap, HashMap};

use anekit_base::Result;

use crate::{Builder, Shape, Value};

/// The gradient of a block of a value that starts at `begin`.
struct Block {
    begin: Shape,
    gradient: Value,
}

#[derive(Default)]
struct Sum {
    /// Terms that broadcast to the value.
    whole: Vec<Value>,
    blocks: Vec<Block>,
}

pub struct Terms {
    wanted: Vec<bool>,
    sums: HashMap<Value, Sum>,
}

impl Terms {
    pub fn new(wanted: Vec<bool>) -> Self {
        Self { wanted, sums: HashMap::new() }
    }

    pub fn wants(&self, value: Value) -> bool {
        self.wanted[value.index()]
    }

    /// A term for the block of `value` that starts at `begin`, or else one that broadcasts to all of it.
    pub fn add(&mut self, value: Value, begin: Option<Shape>, gradient: Value) {
        if self.wants(value) {
            let sum = self.sums.entry(value).or_default();
            match begin {
                Some(begin) => sum.blocks.push(Block { begin, gradient }),
                None => sum.whole.push(gradient),
            }
        }
    }

    /// The sum of the terms, which may need broadcasting. `None` if there are none.
    pub fn total(&mut self, b: &mut Builder, value: Value) -> Result<Option<Value>> {
        let Some(Sum { whole, blocks }) = self.sums.get_mut(&value) else { return Ok(None) };
        let mut blocks = std::mem::take(blocks);
        for (axis, extent) in Shape::from(b.shape(value)).into_iter().enumerate() {
            blocks = widened(b, blocks, axis, extent)?;
        }
        whole.extend(blocks.iter().map(|block| block.gradient));
        let total = whole[1..].iter().try_fold(whole[0], |total, &term| b.add(total, term))?;
        *whole = vec![total];
        Ok(Some(total))
    }
}

/// Makes blocks that span all of `axis`. Those that lie side by side share one `concat`.
fn widened(b: &mut Builder, blocks: Vec<Block>, axis: usize, extent: usize) -> Result<Vec<Block>> {
    // Keyed by their place on the other axes, and then by their start and length on this one.
    let mut lines: BTreeMap<(Shape, Shape), BTreeMap<(usize, usize), Value>> = BTreeMap::new();
    for Block { mut begin, gradient } in blocks {
        let mut size = Shape::from(b.shape(gradient));
        let span = (std::mem::take(&mut begin[axis]), std::mem::take(&mut size[axis]));
        let line = lines.entry((begin, size)).or_default();
        let sum = line.get(&span).map_or(Ok(gradient), |&earlier| b.add(earlier, gradient))?;
        line.insert(span, sum);
    }
    let mut wide = Vec::new();
    for ((begin, _), mut line) in lines {
        while !line.is_empty() {
            wide.push(Block { begin: begin.clone(), gradient: take_row(b, &mut line, axis, extent)? });
        }
    }
    Ok(wide)
}

/// Removes spans that do not overlap from `line`, and joins them with zeros in the gaps.
fn take_row(
    b: &mut Builder,
    line: &mut BTreeMap<(usize, usize), Value>,
    axis: usize,
    extent: usize,
) -> Result<Value> {
    let mut gap = b.ty(*line.values().next().expect("the line has a span")).clone();
    let (mut parts, mut end) = (Vec::new(), 0);
    while end < extent {
        let next = line.range((end, 0)..).next().map(|(&span, _)| span);
        let (start, length) = next.unwrap_or((extent, 0));
        if start > end {
            gap.shape[axis] = start - end;
            parts.push(b.zeros(gap.clone())?);
        }
        parts.extend(line.remove(&(start, length)));
        end = start + length;
    }
    b.joined(&parts, axis as isize)
}
