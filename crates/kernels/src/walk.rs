//! Visits the rows of several tensors of one shape in step.

use std::ops::Range;

use crate::simd::Run;
use crate::{Layout, Pool, View};

const MOST_AXES: usize = 16;
/// Elements below which a second thread does not pay.
const PARALLEL_ELEMENTS: usize = 1 << 14;

pub(crate) struct Walk<const N: usize> {
    /// The axes outside the rows, innermost first: the extent, and each tensor's stride.
    outer: [(usize, [usize; N]); MOST_AXES],
    axes: usize,
    offsets: [usize; N],
    pub rows: usize,
    pub row_len: usize,
    /// Each tensor's stride along a row.
    pub strides: [usize; N],
}

impl<const N: usize> Walk<N> {
    /// Rows are as long as the strides allow.
    pub fn merged(layouts: [&Layout; N]) -> Self {
        Self::new(layouts, true)
    }

    /// Rows are the runs of the last axis.
    pub fn by_last_axis(layouts: [&Layout; N]) -> Self {
        Self::new(layouts, false)
    }

    fn new(layouts: [&Layout; N], merge_rows: bool) -> Self {
        let shape = layouts[0].shape.as_slice();
        assert!(layouts.iter().all(|layout| *layout.shape == *shape), "operands differ in shape");
        let (outer, offsets) = ([(1, [0; N]); MOST_AXES], layouts.map(|layout| layout.offset));
        let mut walk = Self { outer, axes: 0, offsets, rows: 1, row_len: 1, strides: [1; N] };
        for (axis, &extent) in shape.iter().enumerate().rev().filter(|(_, extent)| **extent > 1) {
            let strides = layouts.map(|layout| layout.strides[axis]);
            let continues = |(inner, steps): (usize, [usize; N])| steps.map(|step| step * inner) == strides;
            if axis + 1 == shape.len() || merge_rows && walk.row_len == 1 {
                (walk.row_len, walk.strides) = (extent, strides);
            } else if merge_rows && walk.axes == 0 && continues((walk.row_len, walk.strides)) {
                walk.row_len *= extent;
            } else {
                walk.rows *= extent;
                if walk.axes > 0 && continues(walk.outer[walk.axes - 1]) {
                    walk.outer[walk.axes - 1].0 *= extent;
                } else {
                    walk.outer[walk.axes] = (extent, strides);
                    walk.axes += 1;
                }
            }
        }
        walk
    }

    /// Each tensor's offset at the start of a row.
    #[inline(always)]
    pub fn starts(&self, mut row: usize) -> [usize; N] {
        let mut starts = self.offsets;
        for (axis, (extent, strides)) in self.outer[..self.axes].iter().enumerate() {
            let position = if axis + 1 == self.axes { row } else { row % extent };
            starts.iter_mut().zip(strides).for_each(|(start, stride)| *start += position * stride);
            row /= extent;
        }
        starts
    }

    /// Part of a row of tensor `index`, given the row's [`Walk::starts`].
    #[inline(always)]
    pub fn run<'a>(
        &self,
        index: usize,
        view: View<'a>,
        starts: [usize; N],
        columns: &Range<usize>,
    ) -> Run<'a> {
        let stride = self.strides[index];
        Run {
            elements: view.elements.skip(starts[index] + columns.start * stride),
            stride,
            len: columns.len(),
        }
    }

    /// Shares the tensor out as rectangles of rows and columns. Rows are split only if `split_rows`.
    pub fn share(
        &self,
        pool: &mut Pool,
        split_rows: bool,
        task: &(dyn Fn(Range<usize>, Range<usize>) + Sync),
    ) {
        let parts = pool.threads().min(self.rows * self.row_len / PARALLEL_ELEMENTS + 1);
        let part = |index: usize, total: usize| total * index / parts..total * (index + 1) / parts;
        if parts == 1 {
            task(0..self.rows, 0..self.row_len);
        } else if split_rows && self.rows < 4 * parts {
            let aligned = |line: usize| self.row_len.min(line * 16);
            pool.run(parts, &|index, _| {
                let lines = part(index, self.row_len.div_ceil(16));
                if !lines.is_empty() {
                    task(0..self.rows, aligned(lines.start)..aligned(lines.end));
                }
            });
        } else {
            pool.run(parts, &|index, _| task(part(index, self.rows), 0..self.row_len));
        }
    }
}
