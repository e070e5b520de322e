//! What a mask lets the queries see.

use std::ops::Range;

use smallvec::SmallVec;

use super::{AttentionPart, BLOCK_QUERIES};
use crate::matmul::Matrix;
use crate::simd::{Lanes, Run, Simd, with_lanes};

/// Queries that all see the same stretch of keys.
pub struct PackedBlock {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

pub type PackedBlocks = SmallVec<[PackedBlock; 256]>;

/// The blocks of a mask whose queries see stretches of keys that do not overlap, as when several texts
/// are packed into one sequence. Each text then gets exactly what it would alone. Empty for any other mask.
pub fn packed_blocks(simd: Simd, parts: &[AttentionPart<'_>]) -> PackedBlocks {
    let mut blocks = PackedBlocks::new();
    let [part] = parts else { return blocks };
    let (layout, mask) = (part.mask.layout, Matrix::of(part.mask, 0));
    let is_shared = (0..2).all(|axis| layout.shape[axis] == 1 || layout.strides[axis] == 0);
    if !is_shared || mask.rows != mask.columns || mask.rows == 1 || mask.row_stride == 0 {
        return blocks;
    }
    let bytes = |row: usize| &mask.row(row).elements.bytes[..mask.columns * mask.elements.format.size()];
    with_lanes!(simd, |l| for row in 0..mask.rows {
        let keys = match blocks.last() {
            Some(last) if mask.column_stride == 1 && bytes(row) == bytes(row - 1) => last.keys.clone(),
            _ => visible_stretch(l, mask.row(row)),
        };
        match blocks.last_mut() {
            Some(last) if last.keys == keys && last.queries.len() < BLOCK_QUERIES => {
                last.queries.end += 1;
                continue;
            }
            last if keys.is_empty()
                || last.as_ref().is_some_and(|last| last.keys != keys && last.keys.end > keys.start) =>
            {
                blocks.clear();
                break;
            }
            _ => {}
        }
        blocks.push(PackedBlock { queries: row..row + 1, keys });
    });
    blocks
}

/// From the first key that is not hidden to the last.
#[inline(always)]
fn visible_stretch<L: Lanes>(l: L, mask: Run<'_>) -> Range<usize> {
    let end = visible_end(l, mask, 0);
    for start in (0..end).step_by(L::N) {
        match seen(l, mask, start) {
            0 => {}
            keys => return start + keys.trailing_zeros() as usize..end,
        }
    }
    0..0
}

/// The place after the last key that any row sees.
#[inline(always)]
pub fn visible_len<L: Lanes>(l: L, mask: Matrix<'_>) -> usize {
    let mut len = 0;
    for row in (0..if mask.row_stride == 0 { 1 } else { mask.rows }).rev() {
        len = visible_end(l, mask.row(row), len);
    }
    len
}

/// The place after the last key that is not hidden, or `known` if that is later.
#[inline(always)]
fn visible_end<L: Lanes>(l: L, mask: Run<'_>, known: usize) -> usize {
    for vector in (known / L::N..mask.len.div_ceil(L::N)).rev() {
        if let Some(last) = seen(l, mask, vector * L::N).checked_ilog2() {
            return known.max(vector * L::N + last as usize + 1);
        }
    }
    known
}

/// A bit for each key of a vector that is not hidden.
#[inline(always)]
fn seen<L: Lanes>(l: L, mask: Run<'_>, start: usize) -> u64 {
    let x = mask.load(l, start, f32::NEG_INFINITY);
    x.equals(x.all(f32::NEG_INFINITY)).bits() ^ ((1 << L::N) - 1)
}
