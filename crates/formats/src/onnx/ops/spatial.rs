//! Convolutions and pooling.

use anekit_base::Result;
use anekit_ir::{Builder, Value};

use super::layout::padded;
use super::{Entry, along, one, shape_from_rank};
use crate::onnx::malformed;
use crate::onnx::node::{Node, refuse, sizes};

pub const OPS: &[Entry] = &[
    one("AveragePool", average_pool).limits("no `dilations`"),
    one("Conv", conv),
    one("ConvTranspose", conv_transpose),
    one("MaxPool", max_pool).limits("no `dilations`; no indices"),
];

/// How a kernel slides. Lists have one entry per spatial axis.
struct Sliding {
    input: Vec<usize>,
    kernel: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    /// Before and after, as the attribute gives them.
    pads: Vec<[usize; 2]>,
    auto_pad: &'static str,
}

impl Sliding {
    fn of(b: &Builder, node: &Node<'_>, weight: Option<Value>) -> Result<Self> {
        let input = shape_from_rank(b, node.input(0)?, 3)?.split_off(2);
        let rank = input.len();
        let mut kernel = node.sizes("kernel_shape", 0, rank)?;
        if let Some(weight) = weight {
            let actual = shape_from_rank(b, weight, 3)?.split_off(2);
            if actual.len() != rank || kernel != actual && kernel != vec![0; rank] {
                return Err(malformed(format!(
                    "the weight {} does not fit the input or `kernel_shape`",
                    b.ty(weight)
                )));
            }
            kernel = actual;
        }
        let (strides, dilations) = (node.sizes("strides", 1, rank)?, node.sizes("dilations", 1, rank)?);
        if [&kernel, &strides, &dilations].iter().any(|list| list.contains(&0)) {
            return Err(malformed("`kernel_shape`, `strides` and `dilations` must be at least 1"));
        }
        let flat = node.sizes("pads", 0, 2 * rank)?;
        let auto_pad = node.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
        let pair = |axis: usize| if auto_pad == "NOTSET" { [flat[axis], flat[rank + axis]] } else { [0, 0] };
        Ok(Self { pads: (0..rank).map(pair).collect(), input, kernel, strides, dilations, auto_pad })
    }

    fn reach(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1).saturating_mul(self.dilations[axis]).min(1 << 40) + 1
    }

    /// Turns `auto_pad` into amounts, for an op that is not transposed.
    fn resolved(mut self) -> Self {
        for axis in (0..self.input.len()).filter(|_| self.auto_pad.starts_with("SAME")) {
            let (extent, stride) = (self.input[axis], self.strides[axis]);
            let total = ((extent.div_ceil(stride) - 1) * stride + self.reach(axis)).saturating_sub(extent);
            let before = if self.auto_pad == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
            self.pads[axis] = [before, total - before];
        }
        self
    }

    /// A pool's geometry, and the padding at the ends that `ceil_mode` adds.
    fn of_pool(b: &Builder, node: &Node<'_>) -> Result<(Self, Vec<usize>)> {
        let pool = Self::of(b, node, None)?.resolved();
        if pool.dilations.iter().any(|&dilation| dilation != 1) {
            return Err(refuse(format_args!("`dilations` = {:?}", pool.dilations)));
        }
        let rounds_up = node.flag("ceil_mode", false)? && pool.auto_pad == "NOTSET";
        let extra = |axis: usize| {
            let ([before, after], stride, kernel) = (pool.pads[axis], pool.strides[axis], pool.kernel[axis]);
            let length = before + pool.input[axis] + after;
            let last_start = length.saturating_sub(kernel).next_multiple_of(stride);
            // No window starts in the padding at the end.
            if rounds_up && last_start < length - after { last_start + kernel - length } else { 0 }
        };
        let extra = (0..pool.input.len()).map(extra).collect();
        Ok((pool, extra))
    }

    /// The pads in MIL's order, with `extra` at the ends.
    fn flat_pads(&self, extra: &[usize]) -> Vec<usize> {
        self.pads.iter().zip(extra).flat_map(|(&[before, after], extra)| [before, after + extra]).collect()
    }
}

fn conv(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (x, weight, groups) = (node.input(0)?, node.input(1)?, node.int("group", 1)?);
    let Sliding { strides, dilations, pads, .. } = Sliding::of(b, node, Some(weight))?.resolved();
    b.conv(x, weight, node.optional(2), &strides, "custom", pads.as_flattened(), &dilations, groups)
}

fn conv_transpose(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (x, weight, bias) = (node.input(0)?, node.input(1)?, node.optional(2));
    let conv = Sliding::of(b, node, Some(weight))?;
    let rank = conv.input.len();
    let extra = node.sizes("output_padding", 0, rank)?;
    let wanted = node.ints("output_shape")?.map(|shape| sizes("output_shape", &shape)).transpose()?;
    if let Some(wanted) = wanted.as_ref().filter(|wanted| wanted.len() != rank) {
        return Err(malformed(format!("`output_shape` is {wanted:?}, but must have {rank} entries")));
    }
    // What to take from each end of the full result; a negative amount adds positions that no tap reaches.
    let crop = |axis: usize| {
        let full = (conv.input[axis] - 1).saturating_mul(conv.strides[axis]).min(1 << 60) + conv.reach(axis);
        let same = conv
            .auto_pad
            .starts_with("SAME")
            .then(|| conv.input[axis].saturating_mul(conv.strides[axis]).min(1 << 60));
        let [before, after] = match wanted.as_ref().map(|shape| shape[axis]).or(same) {
            None => conv.pads[axis].map(|amount| amount as isize),
            Some(extent) => {
                let total = (full + extra[axis]) as isize - extent as isize;
                let half = total.max(0) / 2;
                let before = if conv.auto_pad == "SAME_UPPER" { half } else { total.max(0) - half };
                [before, total - before]
            }
        };
        [before, after - extra[axis] as isize]
    };
    let crops: Vec<[isize; 2]> = (0..rank).map(crop).collect();
    let pads: Vec<usize> = crops.as_flattened().iter().map(|&amount| amount.max(0) as usize).collect();
    let grows = crops.as_flattened().iter().any(|&amount| amount < 0);
    let (inner_bias, groups) = (bias.filter(|_| !grows), node.int("group", 1)?);
    let result = b.conv_transpose(
        x,
        weight,
        inner_bias,
        &pads,
        &[],
        "custom",
        &conv.strides,
        &conv.dilations,
        groups,
    )?;
    if !grows {
        return Ok(result);
    }
    let growth = crops.iter().map(|pair| pair.map(|amount| amount.min(0).unsigned_abs()));
    let result =
        padded(b, result, &[[0; 2]; 2].into_iter().chain(growth).collect::<Vec<_>>(), "constant", 0.0)?;
    let bias = bias.map(|bias| along(b, bias, 1, rank + 2)).transpose()?;
    super::add_optional(b, result, bias)
}

fn max_pool(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    // It concerns only the indices.
    node.ignore(&["storage_order"]);
    let (pool, extra) = Sliding::of_pool(b, node)?;
    b.max_pool(node.input(0)?, &pool.kernel, &pool.strides, "custom", &pool.flat_pads(&extra), false)
}

fn average_pool(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let (mut x, (mut pool, extra)) = (node.input(0)?, Sliding::of_pool(b, node)?);
    let mut counts_pads = node.flag("count_include_pad", false)?;
    // The padding of `ceil_mode` never counts, so the other kind has to become data.
    if counts_pads && extra.iter().any(|&amount| amount > 0) {
        x = padded(b, x, &[&[[0; 2]; 2], &*pool.pads].concat(), "constant", 0.0)?;
        pool.pads.fill([0, 0]);
        counts_pads = false;
    }
    b.avg_pool(x, &pool.kernel, &pool.strides, "custom", &pool.flat_pads(&extra), false, !counts_pads)
}
