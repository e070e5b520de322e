//! Products with a few rows, as in decoding: each column of weights is streamed once, unpacked.

use super::columns::{CHUNK, Column, Plain, Turns, padded};
use super::packing::{DEPTH, Packing};
use super::{Product, chip_dots, few_rows};
use crate::memory::Block;
use crate::simd::{Lanes, MOST_LANES, Vector, stream_past};
use crate::{Arithmetic, Format};

/// The most that [`Tuning::chains`](crate::simd::Tuning::chains) may be.
const CHAINS: usize = 2;
/// How many bytes early weights are fetched, when several rows share them.
const AHEAD: usize = 8192;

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
    macro_rules! sizes {
        ($size:expr; $([$rows:literal, $columns:literal]),*) => {
            match $size {
                $([$rows, $columns] => in_blocks::<L, BYTES, C, $rows, $columns>(l, product, packing, out, turns, column),)*
                _ => unreachable!("no tuning has this size"),
            }
        };
    }
    match product.left.rows {
        1 => sizes!([1, L::TUNING.abreast[usize::from(BYTES < CHUNK)]]; [1, 1], [1, 2], [1, 4]),
        2 => sizes!([2, 2]; [2, 2]),
        _ => sizes!(L::TUNING.block; [2, 2], [4, 2]),
    }
}

/// Each lane is the total of one vector.
#[inline(always)]
fn totals<L: Lanes>(l: L, mut vectors: [L::F32; MOST_LANES]) -> Vector<L> {
    l.transpose(&mut vectors);
    let mut total = Vector(l, vectors[0]);
    for &lanes in &vectors[1..L::N] {
        total = total + Vector(l, lanes);
    }
    total
}

/// `ROWS` rows share each decoded weight, and `COLUMNS` columns each value. Every sum adds in the same
/// order, so a row's result does not depend on the others.
#[inline(always)]
fn in_blocks<L: Lanes, const BYTES: usize, C: Column<BYTES>, const ROWS: usize, const COLUMNS: usize>(
    l: L,
    product: Product<'_>,
    packing: &Packing,
    out: &mut Block<'_>,
    turns: Turns,
    column: impl Fn(usize) -> C,
) {
    let (rows, columns, stride) =
        (product.left.rows, product.right.columns, product.right.rows.next_multiple_of(DEPTH));
    let (zero, chains) = (Vector::splat(l, 0.0), L::TUNING.chains);
    let mut all = [[zero.1; MOST_LANES]; few_rows(Arithmetic::Float)];
    for first in (0..columns).step_by(L::N) {
        let count = L::N.min(columns - first);
        for lane in (0..count).step_by(COLUMNS) {
            // Past the last row or column, that one is taken again.
            let mut own = [column(turns.column::<L>(first + lane)); COLUMNS];
            for (at, own) in own.iter_mut().enumerate().skip(1) {
                *own = column(turns.column::<L>(first + (lane + at).min(count - 1)));
            }
            let (length, mut whole) = (own[0].bytes().len() / BYTES, [&[][..]; COLUMNS]);
            for (whole, own) in whole.iter_mut().zip(&own) {
                *whole = &own.bytes().as_chunks::<BYTES>().0[..length];
            }
            for top in (0..rows).step_by(ROWS) {
                let (mut sums, mut x) = ([[[zero; CHAINS]; COLUMNS]; ROWS], [&[][..]; ROWS]);
                for (row, x) in x.iter_mut().enumerate() {
                    *x = packing.left.values[(top + row).min(rows - 1) * stride..][..stride]
                        .as_chunks::<CHUNK>()
                        .0;
                }
                macro_rules! add {
                    ($at:expr, $chunks:expr) => {
                        let mut values = [&[0.0; CHUNK]; ROWS];
                        for row in 0..ROWS {
                            values[row] = &x[row][$at];
                        }
                        // With a loop over the chains inside, the sums stay in registers even if this one is not unrolled.
                        for step in 0..CHUNK / L::N / chains {
                            for chain in 0..chains {
                                let (index, mut weights) = (step * chains + chain, [zero; COLUMNS]);
                                for at in 0..COLUMNS {
                                    weights[at] = own[at].vector(l, $chunks[at], index);
                                }
                                for row in 0..ROWS {
                                    let value = Vector::load(l, &values[row][index * L::N..]);
                                    for (sums, weight) in sums[row].iter_mut().zip(weights) {
                                        sums[chain] = sums[chain].add_product(value, weight);
                                    }
                                }
                            }
                        }
                    };
                }
                assert!(length <= stride / CHUNK);
                // Each group of rows fetches its share of what comes next, so that memory is busy throughout.
                let share = BYTES.div_ceil(rows.div_ceil(ROWS));
                let first_ahead = AHEAD + top / ROWS * share * length;
                for chunk in 0..length {
                    for whole in whole {
                        for line in (0..BYTES).step_by(64) {
                            match ROWS {
                                1 => stream_past(l, whole[chunk].as_ptr().wrapping_add(line)),
                                _ => l.prefetch(
                                    whole
                                        .as_ptr()
                                        .cast::<u8>()
                                        .wrapping_add(first_ahead + chunk * share + line),
                                ),
                            }
                        }
                    }
                    let mut chunks = [&[0; BYTES]; COLUMNS];
                    for at in 0..COLUMNS {
                        chunks[at] = &whole[at][chunk];
                    }
                    add!(chunk, chunks);
                }
                if length * BYTES < own[0].bytes().len() {
                    let last = own.map(|own| padded::<BYTES>(&own.bytes()[length * BYTES..]));
                    let chunks = last.each_ref();
                    add!(length, chunks);
                }
                for row in 0..ROWS {
                    for at in 0..COLUMNS {
                        let mut total = sums[row][at][0];
                        for &sum in &sums[row][at][1..chains] {
                            total = total + sum;
                        }
                        all[top + row][lane + at] = (total * total.all(own[at].scale())).1;
                    }
                }
            }
        }
        for (row, &sums) in all[..rows].iter().enumerate() {
            turns.store(totals(l, sums), [first, count], out.row(row));
        }
    }
}
