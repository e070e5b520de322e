//! Strided views, so that reshaping, slicing, transposing and broadcasting move no data.

use half::{bf16, f16};
use smallvec::SmallVec;

pub(crate) type Axes = SmallVec<[usize; 8]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

/// Numbers as they lie in memory, at any alignment.
#[derive(Clone, Copy)]
pub struct Elements<'a> {
    pub format: Format,
    pub bytes: &'a [u8],
}

impl<'a> From<&'a [f32]> for Elements<'a> {
    #[inline(always)]
    fn from(values: &'a [f32]) -> Self {
        Self { format: Format::F32, bytes: bytemuck::cast_slice(values) }
    }
}

impl Elements<'_> {
    #[inline(always)]
    pub fn get(self, index: usize) -> f32 {
        match self.format {
            Format::F32 => f32::from_le_bytes(self.bytes.as_chunks().0[index]),
            Format::F16 => f16::from_le_bytes(self.bytes.as_chunks().0[index]).to_f32_const(),
            Format::Bf16 => bf16::from_le_bytes(self.bytes.as_chunks().0[index]).into(),
        }
    }

    #[inline(always)]
    pub(crate) fn skip(self, count: usize) -> Self {
        Self { bytes: &self.bytes[count * self.format.size()..], ..self }
    }
}

/// Where each element of a tensor lies. Offset and strides count elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub offset: usize,
    pub shape: Axes,
    pub strides: Axes,
}

impl Layout {
    pub fn dense(shape: &[usize]) -> Self {
        Self::with_row_stride(shape, shape.last().copied().unwrap_or(1))
    }

    /// Row-major, with each run of the last axis padded to `row_stride` elements.
    pub fn with_row_stride(shape: &[usize], row_stride: usize) -> Self {
        let mut strides = Axes::from_elem(1, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] =
                if axis + 1 == shape.len() { row_stride } else { strides[axis] * shape[axis] };
        }
        Self { offset: 0, shape: shape.into(), strides }
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements follow each other in row-major order.
    pub fn is_dense(&self) -> bool {
        self.reshaped(&[self.count()]).is_some_and(|flat| flat.count() == 1 || flat.strides[0] == 1)
    }

    /// Broadcasts as numpy does; `shape` must allow that.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let added = shape.len() - self.shape.len();
        let own = self
            .shape
            .iter()
            .zip(&self.strides)
            .map(|(&extent, &stride)| if extent == 1 { 0 } else { stride });
        Self {
            offset: self.offset,
            shape: shape.into(),
            strides: std::iter::repeat_n(0, added).chain(own).collect(),
        }
    }

    /// Axis `i` of the result is axis `order[i]` of this layout.
    pub fn permuted(&self, order: &[usize]) -> Self {
        let pick = |axes: &Axes| order.iter().map(|&axis| axes[axis]).collect();
        Self { offset: self.offset, shape: pick(&self.shape), strides: pick(&self.strides) }
    }

    /// With the last two axes exchanged.
    pub fn transposed(mut self) -> Self {
        let last = self.shape.len() - 1;
        self.shape.swap(last - 1, last);
        self.strides.swap(last - 1, last);
        self
    }

    /// `size` positions of `axis`, `step` apart, from `begin`.
    pub fn sliced(mut self, axis: usize, begin: usize, step: usize, size: usize) -> Self {
        self.offset += begin * self.strides[axis];
        self.strides[axis] *= if size > 1 { step } else { 1 };
        self.shape[axis] = size;
        self
    }

    /// The same elements in another shape, if strides can express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut old = self.shape.iter().zip(&self.strides).rev().filter(|(extent, _)| **extent > 1);
        let mut strides = Axes::from_elem(1, shape.len());
        // The run of evenly spaced elements that is being shared out among the new axes.
        let (mut left, mut stride) = (1, 1);
        for (axis, &extent) in shape.iter().enumerate().rev() {
            while left % extent != 0 {
                let (&next_extent, &next_stride) = old.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != stride * left {
                    return None;
                }
                left *= next_extent;
            }
            strides[axis] = stride;
            (left, stride) = (left / extent, stride * extent);
        }
        Some(Self { offset: self.offset, shape: shape.into(), strides })
    }

    /// The offset of a row-major position among the first `axes` axes.
    #[inline]
    pub(crate) fn offset_of(&self, mut position: usize, axes: usize) -> usize {
        let mut offset = self.offset;
        for (&extent, &stride) in self.shape[..axes].iter().zip(&self.strides).rev().filter(|(n, _)| **n > 1)
        {
            offset += position % extent * stride;
            position /= extent;
        }
        offset
    }
}

/// A tensor to read.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub elements: Elements<'a>,
    pub layout: &'a Layout,
}

impl<'a> View<'a> {
    pub fn new(elements: impl Into<Elements<'a>>, layout: &'a Layout) -> Self {
        Self { elements: elements.into(), layout }
    }

    /// The element at a row-major position.
    pub fn get(self, position: usize) -> f32 {
        self.elements.get(self.layout.offset_of(position, self.layout.shape.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(layout: &Layout) -> Vec<usize> {
        (0..layout.count()).map(|position| layout.offset_of(position, layout.shape.len())).collect()
    }

    #[test]
    fn a_reshape_keeps_every_offset_or_is_refused() {
        let padded = Layout::with_row_stride(&[2, 3, 4], 32);
        let sources =
            [Layout::dense(&[2, 3, 4]), Layout::dense(&[4, 3, 2]).permuted(&[2, 1, 0]), padded.clone()];
        for source in &sources {
            for shape in [&[24][..], &[6, 4], &[2, 12], &[1, 2, 1, 3, 2, 2], &[3, 2, 4], &[4, 6], &[8, 3]] {
                assert!(
                    source.reshaped(shape).is_none_or(|view| offsets(&view) == offsets(source)),
                    "{shape:?}"
                );
            }
        }
        assert!(padded.reshaped(&[3, 2, 2, 2]).is_some() && padded.reshaped(&[2, 12]).is_none());
        assert!(sources[0].is_dense() && !sources[1].is_dense() && !padded.is_dense());
    }
}
