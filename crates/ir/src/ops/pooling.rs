//! The geometry and definition of the pools.

use std::ops::Range;

use anekit_base::Result;

use super::convolution::{padding, per_axis};
use super::norm::largest;
use crate::call::mistake;
use crate::{Array, Call, Op, Semantics, Shape};

/// A pool with its defaults and padding mode resolved. Lists have one entry per spatial axis.
#[derive(Clone, Debug)]
pub struct Pooling {
    pub input: Shape,
    pub kernel: Shape,
    pub strides: Shape,
    /// Before and after. With `ceil_mode` the last window may reach further.
    pub pads: Vec<[usize; 2]>,
    pub output: Shape,
    /// Whether an average divides by the padding in its window too.
    pub counts_padding: bool,
}

impl Pooling {
    pub fn of(call: Call<'_>) -> Result<Self> {
        let (x, kernel) = (call.numeric("x")?, call.sizes("kernel_sizes", 1)?);
        if !(3..=5).contains(&x.rank()) || kernel.len() != x.rank() - 2 {
            return Err(mistake(format!("`kernel_sizes` is {kernel:?}, which does not fit {x}")));
        }
        let (input, strides) = (Shape::from(&x.shape[2..]), per_axis(call, "strides", 1, kernel.len())?);
        let counts_padding = call.op == Op::AvgPool && !call.flag("exclude_padding_from_average");
        let (mut pads, mut output) = (Vec::new(), Shape::new());
        for (axis, (&extent, &stride)) in input.iter().zip(&strides).enumerate() {
            let [before, after] = padding(call, axis, kernel[axis], stride)?;
            let slack = if call.flag("ceil_mode") { stride - 1 } else { 0 };
            let room = (extent + before + after + slack).checked_sub(kernel[axis]);
            let mut last =
                room.ok_or_else(|| mistake(format!("the window {kernel:?} is larger than {x}")))? / stride;
            // Rounding up must not add a window that starts beyond the input.
            last -= usize::from(slack > 0 && last * stride >= extent + before);
            if !counts_padding && (before >= kernel[axis] || last * stride >= extent + before) {
                return Err(mistake(format!("a window of {kernel:?} holds nothing but padding")));
            }
            pads.push([before, after]);
            output.push(last + 1);
        }
        Ok(Self { input, kernel, strides, pads, output, counts_padding })
    }

    /// The input positions in the window of an output position.
    pub fn span(&self, axis: usize, position: usize) -> Range<usize> {
        let inside = |padded: usize| padded.saturating_sub(self.pads[axis][0]).min(self.input[axis]);
        let start = position * self.strides[axis];
        inside(start)..inside(start + self.kernel[axis])
    }

    /// This axis's factor of an average's divisor. What `ceil_mode` adds beyond the padding never counts.
    pub fn divisor(&self, axis: usize, position: usize) -> usize {
        if !self.counts_padding {
            return self.span(axis, position).len();
        }
        let padded = self.pads[axis][0] + self.input[axis] + self.pads[axis][1];
        self.kernel[axis].min(padded - position * self.strides[axis])
    }
}

pub const POOL: Semantics = Semantics::General {
    infer: |call| {
        let output = Pooling::of(call)?.output;
        Ok(call.ty("x").with_shape(&[&call.shape("x")[..2], &output].concat()))
    },
    reference: |call, inputs, shape| {
        let pool = Pooling::of(call)?;
        Ok(Array::from_fn(shape, |index| {
            let positions = || index[2..].iter().copied().enumerate();
            let spans: Vec<_> = positions().map(|(axis, at)| pool.span(axis, at)).collect();
            let window = Array::from_fn(&spans.iter().map(Range::len).collect::<Shape>(), |tap| {
                let spatial = spans.iter().zip(tap).map(|(span, tap)| span.start + tap);
                inputs[0].at(&index[..2].iter().copied().chain(spatial).collect::<Shape>())
            });
            let divisor: f64 = positions().map(|(axis, at)| pool.divisor(axis, at) as f64).product();
            if call.op == Op::MaxPool {
                largest(&window.data)
            } else {
                window.data.iter().sum::<f64>() / divisor
            }
        }))
    },
};
