//! Plans products that read their weights compressed.

use anekit_base::Result;
use anekit_ir::ops::Product;
use anekit_ir::{Codec, Constant, DType, Tensor, Value};
use anekit_kernels::{self as kernels, Compressed};

use super::Planner;
use super::fusion::Tail;
use crate::Mode;
use crate::step::Place;

impl Planner<'_> {
    /// A constant, or the result of an op that gives weights which stay compressed.
    pub(super) fn weights(&self, value: Value) -> Option<Constant> {
        let compressed = || self.graph.call(self.graph.producer(value)?).compressed();
        self.graph.constant(value).cloned().or_else(compressed)
    }

    /// `None` unless the weights are compressed, and lie as the kernels read them.
    pub(super) fn compressed_product(
        &mut self,
        product: &Product,
        shape: &[usize],
        tail: Tail,
    ) -> Result<Option<Place>> {
        let lies_right = product.transpose_y && !product.transpose_x && self.graph.ty(product.y).rank() == 2;
        let Some(weights) = self.weights(product.y).filter(|_| lies_right) else { return Ok(None) };
        let (Some(codec), depth) = (weights.codec(), product.k) else { return Ok(None) };
        let numbers =
            Constant::from(codec.numbers().clone()).with_dtype(DType::Fp32).scaled(weights.factor());
        let (scales, halves) = (numbers.to_tensor().to_f32(), numbers.with_dtype(DType::Fp16).to_tensor());
        // The kernels take a table, and on the chip scales too, in fp16.
        let is_exact = halves.to_f32() == scales;
        let table = match codec {
            Codec::Scales(_) if self.mode == Mode::Float || is_exact => None,
            Codec::Scales(_) => return Ok(None),
            _ if depth % 2 == 1 || self.mode == Mode::Float && !is_exact => return Ok(None),
            _ => Some(byte_planes(&halves)),
        };
        // The kernels pad with zeros, which an infinite weight would turn into NaN.
        let most = if table.is_some() { 65504.0 } else { 65504.0 / 128.0 };
        if self.mode != Mode::Float && scales.iter().any(|scale| scale.abs() > most) {
            return Ok(None);
        }
        let x = self.activation(product.x, product.y)?;
        let x = self.reshaped(x, &[product.x_shape.iter().product::<usize>() / depth, depth])?;
        let (codes, arithmetic) = (weights.stored().bytes().clone(), self.mode.arithmetic());
        let result = self.compute_with_tail([x], (shape, None), tail, move |pool, views, epilogue, out| {
            let codec = table.as_ref().map_or(kernels::Codec::Scales(&scales), kernels::Codec::Table);
            let weights = Compressed { codes: &codes, depth, codec };
            kernels::matmul_compressed(pool, arithmetic, (views[0], weights), epilogue, out);
        });
        result.map(Some)
    }
}

/// The low bytes of 16 fp16 values, and their high bytes.
fn byte_planes(halves: &Tensor) -> [[u8; 16]; 2] {
    [0, 1].map(|plane| std::array::from_fn(|entry| halves.bytes()[2 * entry + plane]))
}
