//! Products with a few rows, as in decoding: each column of weights is streamed once, unpacked. Memory is
//! fastest when it is read in order, so neighbouring columns are not read side by side.

use super::columns::{CHUNK, Column, Plain, Turns};
use super::packing::{DEPTH, Packing};
use super::{Product, chip_dots};
use crate::Format;
use crate::memory::Block;
use crate::simd::{Lanes, MOST_LANES, Vector};

/// The most sums that share a column, so that none waits for the one before.
const CHAINS: usize = 4;

/// For a right matrix whose columns are contiguous.
#[inline(always)]
pub fn multiply<L: Lanes, const CHIP: bool>(
    l: L,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
) {
    let right = product.right;
    macro_rules! by_format {
        ($($format:ident $size:literal),*) => {
            match right.elements.format {
                $(Format::$format => multiply_columns::<L, CHIP, { $size * CHUNK }, _>(l, product, packing, out, #[inline(always)] |column| {
                    let bytes = &right.elements.bytes[column * right.column_stride * $size..][..right.rows * $size];
                    Plain { format: Format::$format, bytes }
                }),)*
            }
        };
    }
    by_format!(F32 4, F16 2, Bf16 2)
}

#[inline(always)]
pub fn multiply_columns<L: Lanes, const CHIP: bool, const BYTES: usize, C: Column<BYTES>>(
    l: L,
    product: Product<'_>,
    packing: &mut Packing,
    out: &mut Block<'_>,
    column: impl Fn(usize) -> C,
) {
    let (columns, passes) = (product.right.columns, product.right.rows.div_ceil(DEPTH));
    packing.left.pack::<L, CHIP>(l, product, |row, pass| row * passes + pass);
    let turns = Turns::new::<L>(columns, product.right.rows * BYTES / CHUNK);
    if CHIP {
        return chip_dots::multiply(l, product, packing, out, turns, column);
    }
    let mut sums = [Vector::splat(l, 0.0).1; MOST_LANES];
    for first in (0..columns).step_by(L::N) {
        let count = L::N.min(columns - first);
        for row in 0..product.left.rows {
            let x = packing.left.values[row * passes * DEPTH..][..passes * DEPTH].as_chunks().0;
            for (index, sum) in sums[..count].iter_mut().enumerate() {
                *sum = lane_sums(l, x, column(turns.column::<L>(first + index))).1;
            }
            let mut turned = sums;
            l.transpose(&mut turned);
            let mut total = Vector(l, turned[0]);
            for &lanes in &turned[1..L::N] {
                total = total + Vector(l, lanes);
            }
            turns.store(total, [first, count], out.row(row));
        }
    }
}

/// A vector whose lanes add up to the column's sum.
#[inline(always)]
fn lane_sums<L: Lanes, const BYTES: usize>(
    l: L,
    x: &[[f32; CHUNK]],
    column: impl Column<BYTES>,
) -> Vector<L> {
    let (mut sums, chains) = ([Vector::splat(l, 0.0); CHAINS], CHAINS.min(CHUNK / L::N));
    column.each_chunk(
        l,
        x.iter(),
        #[inline(always)]
        |chunk, x| {
            for index in 0..CHUNK / L::N {
                let (x, w) = (Vector::load(l, &x[index * L::N..]), column.vector(l, chunk, index));
                sums[index % chains] = sums[index % chains].add_product(x, w);
            }
        },
    );
    let mut total = sums[0];
    for &sum in &sums[1..chains] {
        total = total + sum;
    }
    total * total.all(column.scale())
}
