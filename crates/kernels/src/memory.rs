//! Aligned working memory, and outputs that several threads write at once.

use std::collections::TryReserveError;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; 16]);

// SAFETY: 16 floats fill the 64 bytes without padding, and any bits are a valid float.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Line {}

/// Floats that start on a cache line. The store only grows.
#[derive(Default)]
pub struct Floats(Vec<Line>);

impl Floats {
    /// Makes room for at least `len` floats.
    pub fn try_grow(&mut self, len: usize) -> Result<(), TryReserveError> {
        self.0.try_reserve_exact(len.div_ceil(16).saturating_sub(self.0.len()))?;
        self.first(len);
        Ok(())
    }

    /// The first `len` floats, holding whatever they held before.
    #[inline]
    pub(crate) fn first(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() * 16 < len {
            self.0.resize(len.div_ceil(16), Line([0.0; 16]));
        }
        &mut self[..len]
    }
}

impl Deref for Floats {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl AsRef<[u8]> for Floats {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Floats {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// An output whose parts go to different tasks.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the memory is reached only through unsafe methods whose callers keep their parts apart.
unsafe impl Sync for Shared<'_> {}

impl<'a> Shared<'a> {
    pub fn new(out: &'a mut [f32]) -> Self {
        Self { start: out.as_mut_ptr(), len: out.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is in use at the same time may overlap this one.
    #[inline(always)]
    pub unsafe fn part(self, start: usize, len: usize) -> &'a mut [f32] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// A rectangle of this output, seen as a matrix that is `width` wide.
    ///
    /// # Safety
    /// As for [`Shared::part`].
    #[inline(always)]
    pub unsafe fn block(self, width: usize, rows: Range<usize>, columns: Range<usize>) -> Block<'a> {
        assert!(columns.end <= width);
        Block { out: self, width, rows, columns }
    }
}

/// A rectangle of an output that belongs to one task.
pub(crate) struct Block<'a> {
    out: Shared<'a>,
    width: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<'a> Block<'a> {
    /// Some columns of a matrix that is borrowed whole.
    #[inline(always)]
    pub fn of(matrix: &'a mut [f32], width: usize, columns: Range<usize>) -> Self {
        let rows = 0..matrix.len() / width;
        // SAFETY: the block holds the only borrow of the matrix.
        unsafe { Shared::new(matrix).block(width, rows, columns) }
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns.len()
    }

    #[inline(always)]
    pub fn first_column(&self) -> usize {
        self.columns.start
    }

    /// Where the whole output starts. It serves only to prefetch.
    #[inline(always)]
    pub fn origin(&self) -> *const f32 {
        self.out.start
    }

    /// The position of one of the block's elements in the whole output.
    #[inline(always)]
    pub fn place(&self, row: usize, column: usize) -> usize {
        (self.rows.start + row) * self.width + self.columns.start + column
    }

    /// Some columns of several rows from `first` on, with one check of the bounds.
    #[inline(always)]
    pub fn rows<const ROWS: usize>(&mut self, first: usize, columns: Range<usize>) -> [&mut [f32]; ROWS] {
        assert!(
            first + ROWS <= self.rows.len() && columns.start <= columns.end && columns.end <= self.columns()
        );
        assert!(self.place(first + ROWS - 1, columns.end) <= self.out.len);
        std::array::from_fn(
            #[inline(always)]
            |row| {
                let start = self.place(first + row, columns.start);
                // SAFETY: the parts lie in the output and in different rows of this block's own rectangle, and they
                // borrow the block.
                unsafe {
                    std::slice::from_raw_parts_mut(self.out.start.add(start), columns.end - columns.start)
                }
            },
        )
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows.len());
        // SAFETY: the row lies in this block's own rectangle, and borrows the block.
        unsafe {
            self.out.part((self.rows.start + row) * self.width + self.columns.start, self.columns.len())
        }
    }
}
