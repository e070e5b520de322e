//! Matrix products.

use anekit_base::Result;

use super::Step;
use super::arithmetic::with_rank;
use crate::ops::Product;
use crate::{Builder, Op, Shape, Value};

pub fn matmul(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (call, product) = (step.call, Product::of(step.call)?);
    if call.op == Op::Linear {
        step.give_summed(b, "bias", |_| Ok(g))?;
    }
    let (turns_x, turns_y) = (product.transpose_x, product.transpose_y);
    step.give("x", || {
        let (g, y) = (b.reshaped(g, &product.full_shape())?, b.reshaped(product.y, &product.y_shape)?);
        let each = if turns_x { b.matmul(y, g, turns_y, true) } else { b.matmul(g, y, false, !turns_y) }?;
        over_batch(b, each, &product.x_shape, call.shape("x"))
    })?;
    step.give(if call.op == Op::Linear { "weight" } else { "y" }, || {
        let (x_shape, g_shape) = with_shared_rows(&product);
        let (x, g) = (b.reshaped(product.x, &x_shape)?, b.reshaped(g, &g_shape)?);
        let each = if turns_y { b.matmul(g, x, true, turns_x) } else { b.matmul(x, g, !turns_x, false) }?;
        over_batch(b, each, &product.y_shape, call.graph.shape(product.y))
    })
}

/// The shapes of `x` and the result, with the last batch axes that share one `y` made into rows.
fn with_shared_rows(product: &Product) -> (Shape, Shape) {
    let mut full = product.full_shape();
    let (mut x, y) = (with_rank(&product.x_shape, full.len()), with_rank(&product.y_shape, full.len()));
    let rows = product.batch.len();
    for axis in (0..rows).rev().take_while(|&axis| y[axis] == 1 && !product.transpose_x) {
        for shape in [&mut x, &mut full] {
            shape[rows] *= std::mem::replace(&mut shape[axis], 1);
        }
    }
    (x, full)
}

/// Adds up the matrices of `each` that belong to one of an operand, which the product views as `view`.
fn over_batch(b: &mut Builder, each: Value, view: &[usize], shape: &[usize]) -> Result<Value> {
    let full = Shape::from(b.shape(each));
    b.summed_to(each, &full, view).and_then(|sums| b.reshaped(sums, shape))
}
