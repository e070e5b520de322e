//! Plans matmul, conv and attention.

use anekit_base::Result;
use anekit_ir::ops::{Convolution, Product};
use anekit_ir::{Call, DType, Op, Shape, Value};
use anekit_kernels::{self as kernels, AttentionPart, Binary, Layout};
use smallvec::SmallVec;

use super::Planner;
use crate::step::Place;

impl Planner<'_> {
    /// `x` as a product with `weight` reads it.
    fn activation(&mut self, x: Value, weight: Value) -> Result<Place> {
        let place = self.raw(x)?;
        let int8 = self.graph.producer(weight).is_some_and(|node| node.op == Op::ConstexprAffineDequantize);
        if int8 && self.mode.quirks().int8_product_overflows {
            self.through_narrow_path(place)
        } else {
            Ok(place)
        }
    }

    /// Multiplies two stacks of matrices, which broadcast to `batch`.
    fn matmul(
        &mut self,
        dtype: DType,
        batch: &[usize],
        left: Place,
        right: Place,
        shape: &[usize],
    ) -> Result<Place> {
        let arithmetic = self.arithmetic_for(dtype);
        let spread = |place: Place| {
            let matrix = &place.shape()[place.shape().len() - 2..];
            place.with(place.layout.broadcast(&[batch, matrix].concat()))
        };
        self.compute([spread(left), spread(right)], shape, move |pool, views, out| {
            kernels::matmul(pool, arithmetic, views[0], views[1], out);
        })
    }

    pub(super) fn matmul_op(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let product = Product::of(call)?;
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
        let result = self.matmul(call.ty("x").dtype, batch, left, right, shape)?;
        if call.op == Op::Linear { self.add_bias(call, result, &[product.n]) } else { Ok(result) }
    }

    fn add_bias(&mut self, call: Call<'_>, sums: Place, shape: &[usize]) -> Result<Place> {
        let Some(bias) = call.optional("bias") else { return Ok(sums) };
        let bias = self.clean(bias).and_then(|bias| self.reshaped(bias, shape))?;
        self.binary(self.arithmetic_for(call.ty("x").dtype), Binary::Add, sums, bias)
    }

    /// The filters times a matrix that holds, for each output position, the patch it sees.
    pub(super) fn conv(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let (conv, weight) = (Convolution::of(call)?, call.value("weight"));
        let x = self.activation(call.value("x"), weight)?;
        let x = self.padded(x, &conv.pads)?;
        let steps = |factors: &Shape| -> Shape {
            x.layout.strides[2..].iter().zip(factors).map(|(a, b)| a * b).collect()
        };
        let patches = Layout {
            offset: x.layout.offset,
            shape: [&x.shape()[..2], &conv.kernel, &conv.output].concat().into(),
            strides: [&x.layout.strides[..2], &steps(&conv.dilations), &steps(&conv.strides)].concat().into(),
        };
        let (depth, positions) = (call.ty("weight").count() / shape[1], conv.output.iter().product());
        let patches = self.reshaped(x.with(patches), &[shape[0], conv.groups, depth, positions])?;
        let filters = self.raw(weight)?;
        let filters = self.reshaped(filters, &[conv.groups, shape[1] / conv.groups, depth])?;
        let sums = self.matmul(call.ty("x").dtype, &[shape[0], conv.groups], filters, patches, shape)?;
        let per_channel: Shape = [shape[1]].into_iter().chain(conv.output.iter().map(|_| 1)).collect();
        self.add_bias(call, sums, &per_channel)
    }

    fn padded(&mut self, x: Place, pads: &[[usize; 2]]) -> Result<Place> {
        if pads.iter().all(|pad| *pad == [0, 0]) {
            return Ok(x);
        }
        let mut shape = Shape::from(x.shape());
        shape[2..].iter_mut().zip(pads).for_each(|(extent, [before, after])| *extent += before + after);
        anekit_ir::Type::new(DType::Fp32, &shape).validate()?;
        let inside = |layout: Layout, (axis, pad): (usize, &[usize; 2])| {
            layout.sliced(axis, pad[0], 1, x.shape()[axis])
        };
        let target = (2..).zip(pads).fold(Layout::dense(&shape), inside);
        self.assemble(vec![(x, target)], &shape, true)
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
        self.rounded(result, call.ty("query").dtype)
    }
}
