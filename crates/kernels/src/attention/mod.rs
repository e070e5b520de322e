//! Attention in fp32. Keys that a mask of -inf hides from a whole block of queries are not read.

mod block;
mod masks;
#[cfg(test)]
mod tests;

use std::ops::Range;

use smallvec::SmallVec;

use self::block::{Queries, padded};
use self::masks::{packed_blocks, visible_len};
use crate::matmul::{Matrix, piece};
use crate::memory::Shared;
use crate::pool::Scratch;
use crate::simd::{Simd, with_lanes};
use crate::{Pool, View};

const BLOCK_QUERIES: usize = 64;

/// Keys and values as `[batch, key heads, length, width]`, and a mask with the shape of their scores.
#[derive(Clone, Copy)]
pub struct AttentionPart<'a> {
    pub keys: View<'a>,
    pub values: View<'a>,
    pub mask: View<'a>,
}

/// What one block of queries sees of a part.
#[derive(Clone, Copy)]
struct Visible<'a> {
    keys: Matrix<'a>,
    values: Matrix<'a>,
    mask: Matrix<'a>,
}

type Parts<'a> = SmallVec<[Visible<'a>; 20]>;

impl<'a> Visible<'a> {
    fn of(part: &AttentionPart<'a>, key_head: usize, mask: Matrix<'a>) -> Self {
        Self { keys: Matrix::of(part.keys, key_head), values: Matrix::of(part.values, key_head), mask }
    }

    fn with_keys(self, keys: Range<usize>) -> Self {
        let (values, mask) = (self.values.with_rows(keys.clone()), self.mask.with_columns(keys.clone()));
        Self { keys: self.keys.with_rows(keys), values, mask }
    }
}

/// `query` is `[batch, heads, length, width]`; consecutive heads share a key head. The result is
/// `[batch, length, heads, width]`, as the next product reads it.
pub fn attention<'a>(
    pool: &mut Pool,
    query: View<'a>,
    parts: &[AttentionPart<'a>],
    scale: f32,
    out: &mut [f32],
) {
    let (shape, value_shape) = (&query.layout.shape, &parts[0].values.layout.shape);
    let (heads, queries, group, width) = (shape[1], shape[2], shape[1] / value_shape[1], value_shape[3]);
    assert_eq!(out.len(), shape[0] * heads * queries * width);
    if queries == 1 && group <= BLOCK_QUERIES {
        return attend_once(pool, query, parts, scale, out);
    }
    let (simd, out) = (pool.simd, Shared::new(out));
    let packed = packed_blocks(simd, parts);
    let blocks = if packed.is_empty() { queries.div_ceil(BLOCK_QUERIES) } else { packed.len() };
    pool.run(shape[0] * heads * blocks, &|task, scratch| {
        let (head, own) = (task / blocks, packed.get(task % blocks));
        let block =
            own.map_or_else(|| piece(task % blocks, BLOCK_QUERIES, queries), |own| own.queries.clone());
        let rows_of = |view| Matrix::of(view, head).with_rows(block.clone());
        let matrix = rows_of(query);
        reserve(scratch, parts, matrix);
        let mut seen = Parts::new();
        parts.iter().for_each(|part| seen.push(Visible::of(part, head / group, rows_of(part.mask))));
        match own {
            Some(own) => seen[0] = seen[0].with_keys(own.keys.clone()),
            None => drop_hidden_ends(simd, &mut seen),
        }
        let (first, column) = (head / heads * queries, head % heads * width);
        let rows = first + block.start..first + block.end;
        // SAFETY: each task has its own rectangle of the result.
        let mut out = unsafe { out.block(heads * width, rows, column..column + width) };
        Queries { matrix, scale, are_packed: own.is_some() }.attend(simd, scratch, &seen, &mut out);
    });
}

/// With one query each, the heads of a group become the rows of one block and share its reads. As that
/// leaves few blocks for the threads, the keys are divided into stretches, whose results are merged.
fn attend_once<'a>(
    pool: &mut Pool,
    query: View<'a>,
    parts: &[AttentionPart<'a>],
    scale: f32,
    out: &mut [f32],
) {
    const SHORTEST_STRETCH: usize = 64;
    let value_shape = &parts[0].values.layout.shape;
    let (group, width) = (query.layout.shape[1] / value_shape[1], value_shape[3]);
    let capacity: usize = parts.iter().map(|part| part.keys.layout.shape[2]).sum();
    let stretches = 2 * (capacity / 1024).clamp(1, 8);
    // A row has the mean of a stretch's values, then its top and its sum, padded to a cache line.
    let (row_len, tasks) = ((width + 2).next_multiple_of(16), out.len() / (group * width) * stretches);
    let mut memory = std::mem::take(&mut pool.partial_results);
    let partial = memory.first(tasks * group * row_len);
    let (simd, shared) = (pool.simd, Shared::new(partial));
    pool.run(tasks, &|task, scratch| {
        let (key_head, stretch) = (task / stretches, task % stretches);
        let rows_of = |view: View<'a>| Matrix {
            rows: group,
            row_stride: view.layout.strides[1],
            ..Matrix::of(view, key_head * group)
        };
        let matrix = rows_of(query);
        reserve(scratch, parts, matrix);
        let mut seen = Parts::new();
        parts.iter().for_each(|part| seen.push(Visible::of(part, key_head, rows_of(part.mask))));
        drop_hidden_ends(simd, &mut seen);
        let len: usize = seen.iter().map(|part| part.keys.rows).sum();
        let mut keys = piece(stretch, len.div_ceil(stretches).max(SHORTEST_STRETCH), len);
        seen.retain(|part| {
            let (len, own) = (part.keys.rows, keys.start..keys.end.min(part.keys.rows));
            keys = keys.start.saturating_sub(len)..keys.end.saturating_sub(len);
            !own.is_empty() && {
                *part = part.with_keys(own);
                true
            }
        });
        // SAFETY: each task has its own rows, and its two blocks their own columns.
        let [mut means, mut totals] = [0..width, width..width + 2]
            .map(|columns| unsafe { shared.block(row_len, task * group..(task + 1) * group, columns) });
        let found = (!seen.is_empty())
            .then(|| Queries { matrix, scale, are_packed: false }.attend(simd, scratch, &seen, &mut means));
        for row in 0..group {
            let own =
                found.as_ref().map_or([f32::NEG_INFINITY, 0.0], |found| [found.tops[row], found.sums[row]]);
            totals.row(row).copy_from_slice(&own);
        }
    });
    for (head, out) in out.chunks_exact_mut(width).enumerate() {
        let rows =
            partial[(head / group * stretches * group + head % group) * row_len..].chunks(group * row_len);
        merge(rows.take(stretches).filter(|row| row[width + 1] != 0.0), out);
    }
    pool.partial_results = memory;
}

/// The mean of several means, each followed by its top and its sum.
fn merge<'a>(rows: impl Iterator<Item = &'a [f32]> + Clone, out: &mut [f32]) {
    let width = out.len();
    let top = rows.clone().map(|row| row[width]).fold(f32::NEG_INFINITY, f32::max);
    let weight =
        |row: &[f32]| row[width + 1] * if row[width] == top { 1.0 } else { (row[width] - top).exp() };
    let total: f32 = rows.clone().map(weight).sum();
    out.fill(0.0);
    for row in rows {
        let share = weight(row) / total;
        out.iter_mut().zip(row).for_each(|(out, mean)| *out += share * mean);
    }
}

/// Makes room for all the keys now, so that a growing cache never allocates.
fn reserve(scratch: &mut Scratch, parts: &[AttentionPart<'_>], query: Matrix<'_>) {
    scratch.packing.reserve(query.rows, query.columns);
    scratch
        .values
        .first(query.rows * parts.iter().map(|part| padded(part.keys.layout.shape[2])).sum::<usize>());
}

/// Cuts each part after the last key that a query sees, unless none sees any.
fn drop_hidden_ends(simd: Simd, parts: &mut Parts<'_>) {
    let len = |part: &Visible<'_>| with_lanes!(simd, |l| visible_len(l, part.mask));
    let lens: SmallVec<[usize; 20]> = parts.iter().map(len).collect();
    if lens.iter().any(|&len| len > 0) {
        parts.iter_mut().zip(lens).for_each(|(part, len)| *part = part.with_keys(0..len));
        parts.retain(|part| part.keys.rows > 0);
    }
}
