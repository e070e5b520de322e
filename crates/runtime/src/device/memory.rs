//! The memory behind a buffer.

use std::any::Any;

use anekit_base::{Error, ErrorKind, Result};

use super::PortLayout;

pub trait Memory: Any + Send + Sync {
    /// Where the rows lie now. Only their distance can differ from the buffer's own layout.
    fn layout(&self) -> PortLayout;
    fn bytes(&self) -> &[u8];
    fn bytes_mut(&mut self) -> &mut [u8];

    /// `other` has the same rows, at any distance.
    fn copy_from(&mut self, other: &dyn Memory) {
        let (ours, theirs, source, target) = (self.layout(), other.layout(), other.bytes(), self.bytes_mut());
        for row in 0..ours.rows {
            target[ours.span(row, 0, ours.width)].copy_from_slice(&source[theirs.span(row, 0, ours.width)]);
        }
    }

    fn to_f32(&self) -> Vec<f32> {
        let (layout, bytes) = (self.layout(), self.bytes());
        let mut values = vec![0.0; layout.rows * layout.width];
        for (row, values) in values.chunks_mut(layout.width).enumerate() {
            layout.decode(&bytes[layout.span(row, 0, layout.width)], values);
        }
        values
    }

    fn fill_from_f32(&mut self, values: &[f32]) {
        let (layout, bytes) = (self.layout(), self.bytes_mut());
        for (row, values) in values.chunks(layout.width).enumerate() {
            layout.encode(values, &mut bytes[layout.span(row, 0, layout.width)]);
        }
    }
}

/// Ordinary memory that starts on a cache line.
pub struct Heap {
    layout: PortLayout,
    /// With spare bytes for the alignment.
    bytes: Box<[u8]>,
}

impl Heap {
    pub fn zeroed(layout: PortLayout) -> Result<Self> {
        let bytes = bytemuck::allocation::try_zeroed_slice_box(layout.byte_len() + 63).map_err(|()| {
            let cause = format!("there is not enough memory for a buffer of {} MB", layout.byte_len() >> 20);
            Error::new(ErrorKind::System, cause, "use a shorter context or smaller shapes")
        })?;
        Ok(Self { layout, bytes })
    }

    /// The contents of `other`, laid out as `layout`.
    pub fn copy_of(other: &dyn Memory, layout: PortLayout) -> Result<Self> {
        let mut copy = Self::zeroed(layout)?;
        copy.copy_from(other);
        Ok(copy)
    }

    fn start(&self) -> usize {
        self.bytes.as_ptr().addr().wrapping_neg() % 64
    }
}

impl Memory for Heap {
    fn layout(&self) -> PortLayout {
        self.layout
    }

    fn bytes(&self) -> &[u8] {
        &self.bytes[self.start()..]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let start = self.start();
        &mut self.bytes[start..]
    }
}
