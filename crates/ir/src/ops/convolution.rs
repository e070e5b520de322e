//! The geometry and definition of `conv`.

use anekit_base::Result;

use super::product::check_bias;
use crate::call::mistake;
use crate::{Array, Call, Semantics, Shape};

/// A `conv` with its defaults and padding mode resolved. Lists have one entry per spatial axis.
#[derive(Clone, Debug)]
pub struct Convolution {
    pub groups: usize,
    pub input: Shape,
    pub kernel: Shape,
    pub strides: Shape,
    pub dilations: Shape,
    /// Zeros before and after.
    pub pads: Vec<[usize; 2]>,
    pub output: Shape,
}

impl Convolution {
    pub fn of(call: Call<'_>) -> Result<Self> {
        let (x, weight) = (call.numeric("x")?, call.ty("weight"));
        call.expect_alike("x", call.value("weight"))?;
        let groups = call.sizes("groups", 1)?[0];
        if !(3..=5).contains(&x.rank()) || weight.rank() != x.rank() {
            return Err(mistake(format!("{x} and {weight} must both have 3, 4 or 5 axes")));
        }
        if x.shape[1] != weight.shape[1].saturating_mul(groups) || weight.shape[0] % groups != 0 {
            return Err(mistake(format!("the channels of {x} and {weight} do not form {groups} group(s)")));
        }
        check_bias(call, weight.shape[0])?;

        let (input, kernel) = (Shape::from(&x.shape[2..]), Shape::from(&weight.shape[2..]));
        let list = |name: &str, default: usize, length: usize| match call.sizes(name, default)? {
            sizes if sizes.is_empty() => Ok(Shape::from_elem(default, length)),
            sizes if sizes.len() == length => Ok(sizes),
            sizes => Err(mistake(format!("`{name}` is {sizes:?}, but must have {length} entries"))),
        };
        let (strides, dilations) = (list("strides", 1, input.len())?, list("dilations", 1, input.len())?);
        let mode = call.choice("pad_type", &["valid", "custom", "same", "same_lower"])?;
        let (mut pads, mut output) = (Vec::new(), Shape::new());
        for axis in 0..input.len() {
            let reach = (kernel[axis] - 1).saturating_mul(dilations[axis]).min(1 << 60) + 1;
            let same = ((input[axis].div_ceil(strides[axis]) - 1) * strides[axis] + reach)
                .saturating_sub(input[axis]);
            let pad = match mode {
                0 => [0, 0],
                1 => list("pad", 0, 2 * input.len())?.as_chunks().0[axis],
                2 => [same / 2, same.div_ceil(2)],
                _ => [same.div_ceil(2), same / 2],
            };
            let room = (input[axis] + pad[0] + pad[1]).checked_sub(reach);
            let room = room.ok_or_else(|| mistake(format!("the kernel of {weight} is larger than {x}")))?;
            pads.push(pad);
            output.push(room / strides[axis] + 1);
        }
        Ok(Self { groups, input, kernel, strides, dilations, pads, output })
    }

    /// The input position that a kernel tap reads for an output position; `None` in the padding.
    pub fn source(&self, axis: usize, position: usize, tap: usize) -> Option<usize> {
        (position * self.strides[axis] + tap * self.dilations[axis])
            .checked_sub(self.pads[axis][0])
            .filter(|&source| source < self.input[axis])
    }
}

pub const CONV: Semantics = Semantics::General {
    infer: |call| {
        let output = Convolution::of(call)?.output;
        Ok(call.ty("x").with_shape(&[&[call.shape("x")[0], call.shape("weight")[0]], &*output].concat()))
    },
    reference: |call, inputs, shape| {
        let (conv, x, weight) = (Convolution::of(call)?, &inputs[0], &inputs[1]);
        Ok(Array::from_fn(shape, |index| {
            let first_channel = index[1] / (shape[1] / conv.groups) * weight.shape[1];
            let patch = Array::from_fn(&weight.shape[1..], |tap| {
                let spatial =
                    (0..conv.input.len()).map(|axis| conv.source(axis, index[2 + axis], tap[1 + axis]));
                let source: Option<Shape> =
                    [Some(index[0]), Some(first_channel + tap[0])].into_iter().chain(spatial).collect();
                source.map_or(0.0, |source| x.at(&source))
            });
            let filter = &weight.data[index[1] * patch.data.len()..];
            let sum: f64 = patch.data.iter().zip(filter).map(|(x, weight)| x * weight).sum();
            sum + inputs.get(2).map_or(0.0, |bias| bias.data[index[1]])
        }))
    },
};
