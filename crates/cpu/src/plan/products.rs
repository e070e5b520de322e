//! Plans matmul and attention.

use anekit_base::Result;
use anekit_ir::ops::Product;
use anekit_ir::{Call, DType, Op, Value};
use anekit_kernels::{self as kernels, AttentionPart, Binary, Layout};
use smallvec::SmallVec;

use super::Planner;
use super::fusion::Tail;
use crate::step::Place;

impl Planner<'_> {
    /// `x` as a product with `weight` reads it.
    pub(super) fn activation(&mut self, x: Value, weight: Value) -> Result<Place> {
        let place = self.raw(x)?;
        let int8 = self.graph.producer(weight).is_some_and(|node| node.op == Op::ConstexprAffineDequantize);
        if int8 && self.mode.quirks().int8_product_overflows {
            self.through_narrow_path(place)
        } else {
            Ok(place)
        }
    }

    /// Multiplies two stacks of matrices, which broadcast to `batch`.
    pub(super) fn matmul(
        &mut self,
        dtype: DType,
        batch: &[usize],
        operands: [Place; 2],
        shape: &[usize],
        tail: Tail,
    ) -> Result<Place> {
        let arithmetic = self.arithmetic_for(dtype);
        let spread = |place: Place| {
            let matrix = &place.shape()[place.shape().len() - 2..];
            place.with(place.layout.broadcast(&[batch, matrix].concat()))
        };
        self.compute_with_tail(
            operands.map(spread),
            (shape, None),
            tail,
            move |pool, views, epilogue, out| {
                kernels::matmul(pool, arithmetic, [views[0], views[1]], epilogue, out);
            },
        )
    }

    pub(super) fn matmul_op(&mut self, call: Call<'_>, shape: &[usize], tail: Tail) -> Result<Place> {
        let product = Product::of(call)?;
        if let Some(result) = self.compressed_product(&product, shape, tail)? {
            return Ok(result);
        }
        let (x, y) = (self.activation(product.x, product.y)?, self.raw(product.y)?);
        let mut matrix = |place: Place, shape: &[usize], transposed: bool| {
            let place = self.reshaped(place, shape)?;
            Result::<Place>::Ok(if transposed {
                place.with(place.layout.clone().transposed())
            } else {
                place
            })
        };
        let mut left = matrix(x, &product.x_shape, product.transpose_x)?;
        let mut right = matrix(y, &product.y_shape, product.transpose_y)?;
        let mut batch = product.batch.as_slice();
        // One matrix of weights for the whole batch is one tall product, which reads it once.
        if right.layout.count() == product.k * product.n
            && let Some(tall) = left.layout.reshaped(&[left.layout.count() / product.k, product.k])
        {
            (left, right, batch) = (left.with(tall), self.reshaped(right, &[product.k, product.n])?, &[]);
        }
        self.matmul(call.ty("x").dtype, batch, [left, right], shape, tail)
    }

    pub(super) fn add_bias(&mut self, call: Call<'_>, sums: Place, shape: &[usize]) -> Result<Place> {
        let Some(bias) = call.optional("bias") else { return Ok(sums) };
        let bias = self.clean(bias).and_then(|bias| self.reshaped(bias, shape))?;
        self.binary(self.arithmetic_for(call.ty("x").dtype), Binary::Add, sums, bias)
    }

    /// Either attention op, in fp32 with one rounding at the end.
    pub(super) fn attention(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let (keys, values, masks, scale) = match call.op {
            Op::Attention => {
                (call.values("keys"), call.values("values"), call.values("masks"), call.real("scale"))
            }
            _ => {
                let masks =
                    if self.mode.quirks().ignores_attention_mask { &[] } else { call.values("attn_mask") };
                (
                    call.values("key"),
                    call.values("value"),
                    masks,
                    (call.ty("query").width() as f64).sqrt().recip(),
                )
            }
        };
        let mut operands = vec![self.clean_operand(call, "query")?];
        for (part, (&key, &value)) in keys.iter().zip(values).enumerate() {
            let mask = match masks.get(part) {
                None => self.scalar(0.0),
                Some(&mask) if self.graph.ty(mask).dtype != DType::Bool => self.clean(mask)?,
                Some(&mask) => {
                    let keeps = self.clean(mask)?;
                    self.map(keeps, DType::Fp32, |keep| if keep != 0.0 { 0.0 } else { f64::NEG_INFINITY })?
                }
            };
            let scores = [&shape[..shape.len() - 1], &[self.graph.shape(key)[shape.len() - 2]]].concat();
            operands.extend([
                self.clean(key)?,
                self.clean(value)?,
                mask.with(mask.layout.broadcast(&scores)),
            ]);
        }
        let rank_4 = |place: Place| {
            let (batch, rest) = place.shape().split_at(shape.len() - 3);
            let shape = [&[batch.iter().product()], rest].concat();
            self.reshaped(place, &shape)
        };
        let operands: Vec<Place> = operands.into_iter().map(rank_4).collect::<Result<_>>()?;
        let result = self.compute(operands, shape, move |pool, views, out| {
            let part = |&[keys, values, mask]: &[_; 3]| AttentionPart { keys, values, mask };
            let parts: SmallVec<[AttentionPart<'_>; 20]> =
                views[1..].as_chunks().0.iter().map(part).collect();
            kernels::attention(pool, views[0], &parts, scale as f32, out);
        })?;
        let (mut by_query, rank) = (shape.to_vec(), shape.len());
        by_query.swap(rank - 3, rank - 2);
        let order: Vec<usize> = (0..rank - 3).chain([rank - 2, rank - 3, rank - 1]).collect();
        self.rounded(result.with(Layout::dense(&by_query).permuted(&order)), call.ty("query").dtype)
    }
}
