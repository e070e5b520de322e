//! A parameter's gradient in fp32. The host's time goes into passes over memory, so a gradient is neither
//! cleared after an update nor read again for its norm, where that can be helped.

use std::ops::Range;

use anekit_ir::DType;
use anekit_kernels::{Elements, Format, Pool};
use anekit_runtime::device::PortLayout;

use super::CHUNK;

enum Knowledge {
    /// The gradient is zero, whatever the values are.
    Cleared,
    /// Its sum of squares.
    Measured(f64),
    Nothing,
}

pub struct Gradient {
    values: Vec<f32>,
    known: Knowledge,
}

impl Gradient {
    pub fn new(room: Vec<f32>) -> Self {
        Self { values: room, known: Knowledge::Cleared }
    }

    pub fn clear(&mut self) {
        self.known = Knowledge::Cleared;
    }

    pub fn values(&mut self) -> &mut [f32] {
        if let Knowledge::Cleared = std::mem::replace(&mut self.known, Knowledge::Nothing) {
            self.values.fill(0.0);
        }
        &mut self.values
    }

    /// Adds `factor` times a device buffer to some rows.
    pub fn add(
        &mut self,
        pool: &mut Pool,
        rows: Range<usize>,
        (layout, bytes): (PortLayout, &[u8]),
        factor: f32,
    ) {
        let format = if layout.dtype == DType::Fp16 { Format::F16 } else { Format::F32 };
        let (span, height) =
            (rows.start * layout.width..rows.end * layout.width, CHUNK.div_ceil(layout.width));
        let is_whole = span.len() == self.values.len();
        let replace = is_whole && matches!(self.known, Knowledge::Cleared);
        let sums = if replace { &mut self.values } else { &mut self.values()[span] };
        let mut squares = vec![0.0; rows.len().div_ceil(height)];
        let chunks = sums.chunks_mut(height * layout.width).zip(bytes.chunks(height * layout.row_bytes));
        pool.each(chunks.zip(&mut squares), |vectors, ((sums, bytes), squares)| {
            for (sums, bytes) in sums.chunks_mut(layout.width).zip(bytes.chunks(layout.row_bytes)) {
                vectors.add_scaled(sums, Elements { format, bytes }, factor, replace);
            }
            if is_whole {
                *squares = vectors.sum_of_squares(sums);
            }
        });
        if is_whole {
            self.known = Knowledge::Measured(squares.iter().sum());
        }
    }

    pub fn sum_of_squares(&mut self, pool: &mut Pool) -> f64 {
        if let Knowledge::Measured(sum) = self.known {
            return sum;
        }
        let values = self.values();
        let mut squares = vec![0.0; values.len().div_ceil(CHUNK)];
        pool.each(values.chunks(CHUNK).zip(&mut squares), |vectors, (chunk, squares)| {
            *squares = vectors.sum_of_squares(chunk);
        });
        squares.iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(gradient: &mut Gradient, rows: Range<usize>, terms: &[f32]) -> f64 {
        let (layout, pool) =
            (PortLayout { dtype: DType::Fp32, rows: rows.len(), width: 2, row_bytes: 8 }, &mut Pool::new(2));
        gradient.add(pool, rows, (layout, bytemuck::cast_slice(terms)), 0.5);
        gradient.sum_of_squares(pool)
    }

    #[test]
    fn neither_old_values_nor_an_old_norm_outlast_a_change() {
        let gradient = &mut Gradient::new(vec![f32::NAN; 4]);
        assert_eq!(add(gradient, 0..2, &[2.0, 4.0, 0.0, -2.0]), 6.0);
        assert_eq!(add(gradient, 0..2, &[2.0, 0.0, 0.0, 0.0]), 9.0);
        assert_eq!(add(gradient, 1..2, &[6.0, 2.0]), 17.0);
        assert_eq!(gradient.values(), [2.0, 2.0, 3.0, 0.0]);

        gradient.clear();
        assert_eq!(add(gradient, 1..2, &[6.0, 8.0]), 25.0);
        assert_eq!(add(gradient, 0..2, &[2.0, 0.0, 0.0, 0.0]), 26.0);
        gradient.values()[0] = 0.0;
        assert_eq!(gradient.sum_of_squares(&mut Pool::new(1)), 25.0);

        gradient.clear();
        assert_eq!(gradient.sum_of_squares(&mut Pool::new(1)), 0.0);
    }
}
