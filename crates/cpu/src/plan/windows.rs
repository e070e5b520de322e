//! Plans convolutions. Images are kept with their channels contiguous; to the other ops that is
//! just another set of strides.

use anekit_base::Result;
use anekit_ir::ops::Convolution;
use anekit_ir::{Call, Constant, DType, Shape, Type};
use anekit_kernels::{self as kernels, Arithmetic, Binary, Fold, Format, Layout, Patches, View, Winograd};

use super::fusion::Tail;
use super::{Planner, dense_floats};
use crate::Mode;
use crate::step::{Home, Place};

/// How a window slides over the spatial axes.
pub(super) struct Sliding<'a> {
    pub kernel: &'a [usize],
    pub strides: &'a [usize],
    pub dilations: &'a [usize],
    pub output: &'a [usize],
}

impl Sliding<'_> {
    /// The patches of a dense `[batch, spatial.., channels]` image, with a run for each tap.
    pub fn patches(&self, image: &Layout) -> Patches {
        let last = image.shape.len() - 1;
        let offsets = |start: Vec<usize>, counts: &[usize], steps: &[usize]| {
            let axes = counts.iter().zip(steps).zip(&image.strides[1..last]);
            axes.fold(start, |offsets, ((&count, step), stride)| {
                offsets
                    .iter()
                    .flat_map(|offset| (0..count).map(move |at| offset + at * step * stride))
                    .collect()
            })
        };
        let images = (0..image.shape[0]).map(|index| image.offset + index * image.strides[0]).collect();
        Patches {
            positions: offsets(images, self.output, self.strides),
            runs: offsets(vec![0], self.kernel, self.dilations),
            run_len: image.shape[last],
        }
    }
}

/// The axes of `[batch, channels, spatial..]` with the channels last.
fn channels_last(rank: usize) -> Shape {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// A result that lies with its channels last, seen in its logical `shape`.
pub(super) fn as_image(result: &Place, shape: &[usize]) -> Place {
    let stored: Shape = channels_last(shape.len()).iter().map(|&axis| shape[axis]).collect();
    let logical: Shape = [0, shape.len() - 1].into_iter().chain(1..shape.len() - 1).collect();
    result.with(Layout::dense(&stored).permuted(&logical))
}

/// The floats of a tensor in working memory, from its start.
pub(super) fn floats<'a>(view: &View<'a>) -> &'a [f32] {
    bytemuck::cast_slice(view.elements.bytes)
}

/// The shape of `inner` with `pads` on its axes from `first` on, and where `inner` lies within that.
fn padding(inner: &[usize], first: usize, pads: &[[usize; 2]]) -> Result<(Shape, Layout)> {
    let mut shape = Shape::from(inner);
    shape[first..].iter_mut().zip(pads).for_each(|(extent, [before, after])| *extent += before + after);
    Type::new(DType::Fp32, &shape).validate()?;
    let inside =
        |layout: Layout, (axis, pad): (usize, &[usize; 2])| layout.sliced(axis, pad[0], 1, inner[axis]);
    let target = (first..).zip(pads).fold(Layout::dense(&shape), inside);
    Ok((shape, target))
}

impl Planner<'_> {
    /// `x` in working memory with its channels last, and `fill` around it.
    pub(super) fn padded_image(&mut self, x: Place, pads: &[[usize; 2]], fill: f32) -> Result<Place> {
        let x = x.with(x.layout.permuted(&channels_last(x.shape().len())));
        if pads.iter().all(|pad| *pad == [0, 0]) {
            return Ok(self.in_slot(x));
        }
        let ((shape, target), arithmetic) = (padding(x.shape(), 1, pads)?, self.mode.arithmetic());
        let borders = (1..).zip(pads).flat_map(|(axis, &[before, after])| {
            let border = |(begin, size)| Layout::dense(&shape).sliced(axis, begin, 1, size);
            [(0, before), (shape[axis] - after, after)]
                .into_iter()
                .filter(|(_, size)| *size > 0)
                .map(border)
                .collect::<Vec<_>>()
        });
        let borders: Vec<[Layout; 2]> =
            borders.map(|border| [Layout::dense(&[]).broadcast(&border.shape), border]).collect();
        let pad = move |pool: &mut kernels::Pool, views: &[View<'_>], out: &mut [f32]| {
            for [spread, border] in &borders {
                kernels::copy(pool, Arithmetic::Float, View::new([fill].as_slice(), spread), border, out);
            }
            let (last, from) = (target.shape.len() - 1, views[0]);
            // A few channels that lie apart are quicker to copy one by one.
            let step =
                if target.shape[last] < 8 && from.layout.strides[last] > 1 { 1 } else { target.shape[last] };
            for first in (0..target.shape[last]).step_by(step) {
                let [from_part, to_part] =
                    [from.layout, &target].map(|layout| layout.clone().sliced(last, first, 1, step));
                kernels::copy(pool, arithmetic, View::new(from.elements, &from_part), &to_part, out);
            }
            Ok(())
        };
        Ok(self.push(vec![x], &shape, Box::new(pad)))
    }

    /// A convolution, and the ops of its `tail`.
    pub(super) fn conv(&mut self, call: Call<'_>, shape: &[usize], tail: Tail) -> Result<Place> {
        let (conv, weight) = (Convolution::of(call)?, call.value("weight"));
        let arithmetic = self.arithmetic_for(call.ty("x").dtype);
        let is_depthwise =
            conv.groups == shape[1] && call.shape("weight")[1] == 1 && arithmetic == Arithmetic::Float;
        if conv.groups > 1 && !is_depthwise {
            return self.grouped_conv(call, &conv, shape);
        }
        if let Some(winograd) = self.winograd(call, &conv)? {
            return self.conv_by_winograd(call, shape, winograd, tail);
        }
        let x = self.activation(call.value("x"), weight)?;
        let image = self.padded_image(x, &conv.pads, 0.0)?;
        let sliding = Sliding {
            kernel: &conv.kernel,
            strides: &conv.strides,
            dilations: &conv.dilations,
            output: &conv.output,
        };
        let (mut patches, filters) = (sliding.patches(&image.layout), self.filters(call)?);

        if conv.groups > 1 {
            let bias = call.optional("bias").map(|bias| self.clean(bias)).transpose()?;
            let reads = [image, self.dense(filters)?];
            let sums = self.compute(reads, shape, move |pool, views, out| {
                kernels::fold_patches(
                    pool,
                    Fold::Weighted(dense_floats(&views[1])),
                    (floats(&views[0]), &patches),
                    out,
                );
            })?;
            let rows = sums.with(Layout::dense(&[sums.layout.count() / shape[1], shape[1]]));
            let biased = bias
                .into_iter()
                .try_fold(rows, |rows, bias| self.binary(arithmetic, Binary::Add, rows, bias))?;
            return Ok(as_image(&biased, shape));
        }

        // The taps along the last axis lie side by side, and make one longer run.
        if let (Some(1), Some(&taps)) = (conv.dilations.last(), conv.kernel.last()) {
            patches.runs = patches.runs.into_iter().step_by(taps).collect();
            patches.run_len *= taps;
        }
        let result = (shape, Some(&channels_last(shape.len())[..]));
        let sums =
            self.compute_with_tail([image, filters], result, tail, move |pool, views, epilogue, out| {
                kernels::convolve(pool, arithmetic, (floats(&views[0]), &patches), views[1], epilogue, out);
            })?;
        Ok(as_image(&sums, shape))
    }

    /// Whether the filters are worth rearranging once. Those in 16 bits would double in size.
    fn has_fp32_filters(&mut self, call: Call<'_>) -> Result<bool> {
        let home = self.raw(call.value("weight"))?.home;
        Ok(matches!(home, Home::Constant(index) if self.constants[index].0 == Format::F32))
    }

    fn winograd(&mut self, call: Call<'_>, conv: &Convolution) -> Result<Option<Winograd>> {
        let is_plain = conv.groups == 1 && conv.strides.iter().chain(&conv.dilations).all(|&step| step == 1);
        let (&[batch, channels, height, width], &[filters, _, 3, 3]) =
            (call.shape("x"), call.shape("weight"))
        else {
            return Ok(None);
        };
        let winograd = Winograd {
            image: [batch, height, width, channels],
            pads: [conv.pads[0][0], conv.pads[1][0]],
            output: [conv.output[0], conv.output[1], filters],
        };
        let is_float = self.mode == Mode::Float && call.ty("x").dtype.is_float();
        let suits = is_plain && is_float && winograd.pays() && self.has_fp32_filters(call)?;
        let is_finite = |taps: &Constant| taps.to_tensor().to_f32().iter().all(|tap| tap.is_finite());
        Ok((suits && self.weights(call.value("weight")).is_none_or(|taps| is_finite(&taps)))
            .then_some(winograd))
    }

    fn conv_by_winograd(
        &mut self,
        call: Call<'_>,
        shape: &[usize],
        conv: Winograd,
        tail: Tail,
    ) -> Result<Place> {
        let (x, weights) = (self.raw(call.value("x"))?, self.raw(call.value("weight"))?);
        let filters = self.compute([weights.clone()], &[conv.filters_len()], move |pool, views, out| {
            conv.transform_filters(pool, views[0], out);
        })?;
        let (reads, order) =
            ([self.padded_image(x, &[], 0.0)?, filters, weights], channels_last(shape.len()));
        let sums =
            self.compute_with_tail(reads, (shape, Some(&order)), tail, move |pool, views, epilogue, out| {
                conv.convolve(
                    pool,
                    [dense_floats(&views[0]), dense_floats(&views[1])],
                    views[2],
                    epilogue,
                    out,
                );
            })?;
        Ok(as_image(&sums, shape))
    }

    /// The weights with a column for each filter, and a row for each tap and channel in that order.
    fn filters(&mut self, call: Call<'_>) -> Result<Place> {
        let (weights, rank) = (self.raw(call.value("weight"))?, call.ty("weight").rank());
        let order: Shape = (2..rank).chain([1, 0]).collect();
        let (columns, moved) = (weights.shape()[0], weights.with(weights.layout.permuted(&order)));
        let shape = [moved.layout.count() / columns, columns];
        let (is_fp32_constant, strip) = (self.has_fp32_filters(call)?, self.pool.strip_width());
        if is_fp32_constant
            && self.mode == Mode::Float
            && columns.is_multiple_of(strip)
            && call.int("groups") == 1
        {
            // Stored as the kernel reads them, they need no packing when it runs.
            let mut strips = moved.layout.clone().sliced(rank - 1, 0, 1, strip);
            strips.shape.insert(0, columns / strip);
            strips.strides.insert(0, strip * moved.layout.strides[rank - 1]);
            let shape = [columns / strip, shape[0], strip];
            return Ok(self.copied(weights.with(strips))?.with(Layout::dense(&shape)));
        }
        match (moved.layout.reshaped(&shape), is_fp32_constant) {
            (Some(layout), false) => Ok(weights.with(layout)),
            _ => Ok(self.copied(moved)?.with(Layout::dense(&shape))),
        }
    }

    /// For each group, its filters times a matrix that holds the patch of each output position.
    fn grouped_conv(&mut self, call: Call<'_>, conv: &Convolution, shape: &[usize]) -> Result<Place> {
        let (weight, rank) = (call.value("weight"), shape.len());
        let x = self.activation(call.value("x"), weight)?;
        let x = self.zero_padded(x, &conv.pads)?;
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
        let (dtype, batch) = (call.ty("x").dtype, [shape[0], conv.groups]);
        if let Some(bias) = call.optional("bias").filter(|_| self.arithmetic_for(dtype) == Arithmetic::Chip) {
            // The accumulator's first value is one more term, with a factor of 1.
            let bias = self
                .raw(bias)
                .and_then(|bias| self.reshaped(bias, &[conv.groups, shape[1] / conv.groups, 1]))?;
            let one = self.scalar(1.0);
            let ones = one.with(one.layout.broadcast(&[shape[0], conv.groups, 1, positions]));
            let operands = [self.prefixed(bias, filters, 2)?, self.prefixed(ones, patches, 2)?];
            return self.matmul(dtype, &batch, operands, shape, Tail::default());
        }
        let sums = self.matmul(dtype, &batch, [filters, patches], shape, Tail::default())?;
        let per_channel: Shape = [shape[1]].into_iter().chain((2..rank).map(|_| 1)).collect();
        self.add_bias(call, sums, &per_channel)
    }

    /// `first`, which has one position on `axis`, and then `rest`.
    fn prefixed(&mut self, first: Place, rest: Place, axis: usize) -> Result<Place> {
        let mut shape = Shape::from(rest.shape());
        shape[axis] += 1;
        let part = |begin, size| Layout::dense(&shape).sliced(axis, begin, 1, size);
        self.assemble(vec![(first, part(0, 1)), (rest, part(1, shape[axis] - 1))], &shape, false)
    }

    fn zero_padded(&mut self, x: Place, pads: &[[usize; 2]]) -> Result<Place> {
        let (shape, target) = padding(x.shape(), 2, pads)?;
        self.assemble(vec![(x, target)], &shape, true)
    }
}
