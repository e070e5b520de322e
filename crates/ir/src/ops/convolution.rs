//! The geometry and definition of `conv` and `conv_transpose`.

use anekit_base::{Error, Result};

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

/// A list of `length` entries that are at least `default`, which they all are if it is absent.
pub(super) fn per_axis(call: Call<'_>, name: &str, default: usize, length: usize) -> Result<Shape> {
    match call.sizes(name, default)? {
        sizes if sizes.is_empty() => Ok(Shape::from_elem(default, length)),
        sizes if sizes.len() == length => Ok(sizes),
        sizes => Err(mistake(format!("`{name}` is {sizes:?}, but must have {length} entries"))),
    }
}

/// What `pad_type` and `pad` ask for on a spatial axis, for a window that spans `reach` positions.
pub(super) fn padding(call: Call<'_>, axis: usize, reach: usize, stride: usize) -> Result<[usize; 2]> {
    let input = &call.shape("x")[2..];
    let same = ((input[axis].div_ceil(stride) - 1) * stride + reach).saturating_sub(input[axis]);
    Ok(match call.choice("pad_type", &["valid", "custom", "same", "same_lower"])? {
        0 => [0, 0],
        1 => per_axis(call, "pad", 0, 2 * input.len())?.as_chunks().0[axis],
        2 => [same / 2, same.div_ceil(2)],
        _ => [same.div_ceil(2), same / 2],
    })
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
        let (strides, dilations) =
            (per_axis(call, "strides", 1, input.len())?, per_axis(call, "dilations", 1, input.len())?);
        let (mut pads, mut output) = (Vec::new(), Shape::new());
        for axis in 0..input.len() {
            let reach = (kernel[axis] - 1).saturating_mul(dilations[axis]).min(1 << 60) + 1;
            let pad = padding(call, axis, reach, strides[axis])?;
            let room = (input[axis] + pad[0] + pad[1]).checked_sub(reach);
            let room = room.ok_or_else(|| mistake(format!("the kernel of {weight} is larger than {x}")))?;
            pads.push(pad);
            output.push(room / strides[axis] + 1);
        }
        Ok(Self { groups, input, kernel, strides, dilations, pads, output })
    }

    /// The `conv` that a `conv_transpose` is the transpose of: its `input` is the op's result.
    pub fn transposed_by(call: Call<'_>) -> Result<Self> {
        let (x, weight) = (call.numeric("x")?, call.ty("weight"));
        call.expect_alike("x", call.value("weight"))?;
        let groups = call.sizes("groups", 1)?[0];
        if !(3..=5).contains(&x.rank()) || weight.rank() != x.rank() {
            return Err(mistake(format!("{x} and {weight} must both have 3, 4 or 5 axes")));
        }
        if x.shape[1] != weight.shape[0] || x.shape[1] % groups != 0 {
            return Err(mistake(format!("the channels of {x} and {weight} do not form {groups} group(s)")));
        }
        check_bias(call, weight.shape[1] * groups)?;
        let asked = call.sizes("output_shape", 1)?;
        if !asked.is_empty()
            && (asked.len() != x.rank() || asked[..2] != [x.shape[0], weight.shape[1] * groups])
        {
            return Err(mistake(format!("`output_shape` is {asked:?}, which does not fit {x} and {weight}")));
        }

        let (output, kernel) = (Shape::from(&x.shape[2..]), Shape::from(&weight.shape[2..]));
        let (strides, dilations) =
            (per_axis(call, "strides", 1, kernel.len())?, per_axis(call, "dilations", 1, kernel.len())?);
        let mode = call.choice("pad_type", &["valid", "custom", "same"])?;
        let (mut pads, mut input) = (Vec::new(), Shape::new());
        for (axis, &stride) in strides.iter().enumerate() {
            let span = |count: usize, step: usize| (count - 1).saturating_mul(step).min(1 << 60);
            let full = span(output[axis], stride) + span(kernel[axis], dilations[axis]) + 1;
            let (pad, usual) = if mode == 2 {
                let usual = span(output[axis] + 1, stride);
                let excess = full.saturating_sub(asked.get(2 + axis).copied().unwrap_or(usual));
                ([excess / 2, excess.div_ceil(2)], usual)
            } else {
                let pad = padding(call, axis, 1, 1)?;
                (pad, full.saturating_sub(pad[0] + pad[1]))
            };
            let extent = asked.get(2 + axis).copied().unwrap_or(usual);
            if mode != 2 && extent < usual {
                return Err(Error::unsupported(
                    format!("`output_shape` is {asked:?}, which is smaller than the padding leaves"),
                    "crop with `pad` instead",
                ));
            }
            pads.push(pad);
            input.push(extent);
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

pub const CONV_TRANSPOSE: Semantics = Semantics::General {
    infer: |call| {
        let (conv, x) = (Convolution::transposed_by(call)?, call.ty("x"));
        Ok(x.with_shape(&[&[x.shape[0], call.shape("weight")[1] * conv.groups], &*conv.input].concat()))
    },
    reference: |call, inputs, shape| {
        let (conv, x, weight) = (Convolution::transposed_by(call)?, &inputs[0], &inputs[1]);
        let depth = x.shape[1] / conv.groups;
        let taps = [&[depth], &*conv.kernel].concat();
        Ok(Array::from_fn(shape, |index| {
            let terms = Array::from_fn(&taps, |tap| {
                let channel = index[1] / weight.shape[1] * depth + tap[0];
                let spatial = (0..conv.kernel.len()).map(|axis| {
                    let moved = (index[2 + axis] + conv.pads[axis][0])
                        .checked_sub(tap[1 + axis] * conv.dilations[axis])?;
                    let position = moved / conv.strides[axis];
                    (moved % conv.strides[axis] == 0 && position < conv.output[axis]).then_some(position)
                });
                let source: Option<Shape> =
                    [Some(index[0]), Some(channel)].into_iter().chain(spatial).collect();
                let filter = [channel, index[1] % weight.shape[1]];
                source.map_or(0.0, |source| x.at(&source) * weight.at(&[&filter, &tap[1..]].concat()))
            });
            terms.data.iter().sum::<f64>() + inputs.get(2).map_or(0.0, |bias| bias.data[index[1]])
        }))
    },
};
