//! Cuts a product whose axes exceed the chip's limit into tiles, such as a vocabulary head.
//!
//! The joined result is itself too wide for the engine, so it is left to the host, and each tile
//! becomes an output of its own.

use anekit_base::Result;
use anekit_ir::ops::Product;
use anekit_ir::{Call, Rewriter, Value};

use super::attention::sum;
use crate::{Chip, MOST_WEIGHT_BYTES};

/// Even pieces of at most `limit`, as begin and size. They start at multiples of 32 where they can.
fn pieces(total: usize, limit: usize) -> Vec<(usize, usize)> {
    let size = total.div_ceil(total.div_ceil(limit)).next_multiple_of(32).min(limit);
    (0..total).step_by(size).map(|begin| (begin, size.min(total - begin))).collect()
}

pub fn matmul(
    rewriter: &mut Rewriter<'_>,
    call: Call<'_>,
    chip: Chip,
    watched: &mut Vec<Value>,
) -> Result<Value> {
    let product = Product::of(call)?;
    let (x, y) = (rewriter.get(product.x), rewriter.get(product.y));
    let builder = &mut rewriter.new;
    let axes =
        |rank: usize, transposed: bool| if transposed { (rank - 1, rank - 2) } else { (rank - 2, rank - 1) };
    let (_, x_depth) = axes(product.x_shape.len(), product.transpose_x);
    let (y_depth, y_columns) = axes(product.y_shape.len(), product.transpose_y);

    let depths = pieces(product.k, chip.max_extent());
    let widest = chip.max_extent().min(MOST_WEIGHT_BYTES / 2 / depths[0].1);
    let x_parts: Vec<Value> = depths
        .iter()
        .map(|&(begin, size)| builder.narrowed(x, x_depth, begin, size))
        .collect::<Result<_>>()?;
    let mut tiles = Vec::new();
    for (first, width) in pieces(product.n, widest) {
        let columns = builder.narrowed(y, y_columns, first, width)?;
        let mut terms = Vec::new();
        for (&x, &(begin, size)) in x_parts.iter().zip(&depths) {
            let y = builder.narrowed(columns, y_depth, begin, size)?;
            terms.push(builder.matmul(x, y, product.transpose_x, product.transpose_y)?);
        }
        // Infinite terms could cancel in the sum.
        watched.extend(&terms[1..]);
        tiles.push(sum(builder, &terms)?);
    }
    builder.joined(&tiles, -1)
}
