//! Matrix products.

use anekit_base::Result;

use crate::call::{broadcast, mistake};
use crate::{Array, Call, Op, Semantics, Shape, Value};

/// A `matmul` or `linear` as `batch` products of `[m, k]` and `[k, n]`.
#[derive(Clone, Debug)]
pub struct Product {
    pub x: Value,
    pub y: Value,
    /// The operands' shapes, with a vector made a matrix.
    pub x_shape: Shape,
    pub y_shape: Shape,
    pub transpose_x: bool,
    pub transpose_y: bool,
    pub batch: Shape,
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

impl Product {
    pub fn of(call: Call<'_>) -> Result<Self> {
        let (y_name, transpose_x, transpose_y) = match call.op {
            Op::Linear => ("weight", false, true),
            _ => ("y", call.flag("transpose_x"), call.flag("transpose_y")),
        };
        let (x, y) = (call.numeric("x")?, call.ty(y_name));
        call.expect_alike("x", call.value(y_name))?;
        let fault = || mistake(format!("{x} and {y} cannot be multiplied as matrices"));
        let (x_shape, transpose_x): (Shape, _) = match *x.shape {
            [] => return Err(fault()),
            [k] => ([1, k].as_slice().into(), false),
            _ => (x.shape.clone(), transpose_x),
        };
        let (y_shape, transpose_y): (Shape, _) = match *y.shape {
            [] => return Err(fault()),
            [k] => ([1, k].as_slice().into(), true),
            _ => (y.shape.clone(), transpose_y),
        };
        let ((x_batch, m, k), (y_batch, depth, n)) =
            (parts(&x_shape, transpose_x), parts(&y_shape, transpose_y));
        if k != depth {
            return Err(fault());
        }
        let batch = broadcast(x_batch, y_batch)?;
        Ok(Self {
            x: call.value("x"),
            y: call.value(y_name),
            x_shape,
            y_shape,
            transpose_x,
            transpose_y,
            batch,
            m,
            k,
            n,
        })
    }

    /// `batch`, `m`, `n`, even where an operand was a vector.
    pub fn full_shape(&self) -> Shape {
        self.batch.iter().copied().chain([self.m, self.n]).collect()
    }

    fn result_shape(&self, call: Call<'_>) -> Shape {
        let keep = |extent: usize, operand: Value| (call.graph.ty(operand).rank() > 1).then_some(extent);
        self.batch.iter().copied().chain(keep(self.m, self.x)).chain(keep(self.n, self.y)).collect()
    }

    fn multiply(&self, x: &Array, y: &Array) -> Array {
        let x = Array { shape: self.x_shape.clone(), data: x.data.clone() };
        let y = Array { shape: self.y_shape.clone(), data: y.data.clone() };
        Array::from_fn(&self.full_shape(), |index| {
            let (batch, &[row, column]) = index.split_last_chunk().expect("a product has two axes");
            let at = |matrix: &Array, transposed: bool, i: usize, j: usize| {
                matrix.at(&batch
                    .iter()
                    .copied()
                    .chain(if transposed { [j, i] } else { [i, j] })
                    .collect::<Shape>())
            };
            (0..self.k).map(|k| at(&x, self.transpose_x, row, k) * at(&y, self.transpose_y, k, column)).sum()
        })
    }
}

/// The batch axes, rows and columns.
fn parts(shape: &[usize], transposed: bool) -> (&[usize], usize, usize) {
    let (batch, &[rows, columns]) = shape.split_last_chunk().expect("a matrix has two axes");
    if transposed { (batch, columns, rows) } else { (batch, rows, columns) }
}

pub const MATMUL: Semantics = Semantics::General {
    infer: |call| Ok(call.ty("x").with_shape(&Product::of(call)?.result_shape(call))),
    reference: |call, inputs, _| Ok(Product::of(call)?.multiply(&inputs[0], &inputs[1])),
};

/// Checks that a `bias`, if there is one, has one entry for each of `channels`.
pub(super) fn check_bias(call: Call<'_>, channels: usize) -> Result<()> {
    let Some(bias) = call.optional("bias") else { return Ok(()) };
    match call.graph.shape(bias) {
        shape if shape == [channels] => call.expect_alike("x", bias),
        shape => Err(mistake(format!("`bias` has the shape {shape:?}, but must have [{channels}]"))),
    }
}

pub const LINEAR: Semantics = Semantics::General {
    infer: |call| {
        if call.ty("weight").rank() != 2 {
            return Err(mistake(format!("`weight` is {}, but must be a matrix", call.ty("weight"))));
        }
        let product = Product::of(call)?;
        check_bias(call, product.n)?;
        Ok(call.ty("x").with_shape(&product.result_shape(call)))
    },
    reference: |call, inputs, _| {
        let product = Product::of(call)?.multiply(&inputs[0], &inputs[1]);
        Ok(inputs[2..].iter().fold(product, |product, bias| product.zip(bias, |x, bias| x + bias)))
    },
};
