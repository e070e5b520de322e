//! Plans the two pools, on images whose channels are contiguous.

use anekit_base::Result;
use anekit_ir::ops::Pooling;
use anekit_ir::{Array, Call, Op, Shape};
use anekit_kernels::{self as kernels, Arithmetic, Binary, Fold, Layout};

use super::Planner;
use super::windows::{Sliding, as_image, floats};
use crate::step::Place;

impl Planner<'_> {
    pub(super) fn pool(&mut self, call: Call<'_>, shape: &[usize]) -> Result<Place> {
        let (pool, is_max) = (Pooling::of(call)?, call.op == Op::MaxPool);
        // With `ceil_mode` the last window reaches past the padding.
        let pad = |axis: usize| {
            let reach = (pool.output[axis] - 1) * pool.strides[axis] + pool.kernel[axis];
            [pool.pads[axis][0], reach.saturating_sub(pool.pads[axis][0] + pool.input[axis])]
        };
        let (x, pads): (_, Vec<_>) =
            (self.clean_operand(call, "x")?, (0..pool.kernel.len()).map(pad).collect());
        let image = self.padded_image(x, &pads, if is_max { f32::NEG_INFINITY } else { 0.0 })?;
        let dilations = Shape::from_elem(1, pool.kernel.len());
        let sliding = Sliding {
            kernel: &pool.kernel,
            strides: &pool.strides,
            dilations: &dilations,
            output: &pool.output,
        };
        let patches = sliding.patches(&image.layout);
        let mut pooled = self.compute([image], shape, move |pool, views, out| {
            kernels::fold_patches(
                pool,
                if is_max { Fold::Max } else { Fold::Sum },
                (floats(&views[0]), &patches),
                out,
            );
        })?;
        if !is_max {
            let divisor = |index: &[usize]| {
                index.iter().enumerate().map(|(axis, &at)| pool.divisor(axis, at) as f64).product()
            };
            let divisors = Array::from_fn(&pool.output, divisor).data;
            let bytes = divisors.iter().flat_map(|&divisor| (divisor as f32).to_le_bytes()).collect();
            let divisors = self.add_constant((kernels::Format::F32, bytes), &[divisors.len(), 1]);
            let sums = pooled.with(Layout::dense(&[shape[0], divisors.shape()[0], shape[1]]));
            pooled = self.binary(Arithmetic::Float, Binary::Div, sums, divisors)?;
            pooled = self.rounded(pooled, call.ty("x").dtype)?;
        }
        Ok(as_image(&pooled, shape))
    }
}
