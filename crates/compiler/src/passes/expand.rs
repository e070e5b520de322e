//! Spells the layers of vision and audio models in forms that have run on the engine.
//!
//! ```text
//! batch_norm                      ->  mul, add
//! instance_norm, l2_norm          ->  layer_norm, rms_norm, which never square
//! relu6, sigmoid_hard, ...        ->  mul, add, clip, ...
//! pools, conv_transpose           ->  the same with every operand given, in 2-D, and no bias
//! gather of a few fixed runs      ->  slices, concat
//! other ops made of simpler ones  ->  those
//! ```

use anekit_base::Result;
use anekit_ir::ops::{Convolution, Pooling, channel_shape, gathered_position};
use anekit_ir::{Builder, Call, DType, Graph, Op, Operand, Semantics, Tensor, Type, Value, rewrite};

/// A `gather` with more runs of adjacent positions stays on the host.
const MOST_RUNS: usize = 16;

pub fn expand(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, node| {
        let (call, shape) = (graph.call(node), graph.shape(node.result()));
        let inputs: Vec<Value> = node.inputs().map(|input| rewriter.get(input)).collect();
        let (b, is_float) = (&mut rewriter.new, graph.ty(node.result()).dtype.is_float());
        let own = match node.op {
            _ if !is_float => None,
            Op::BatchNorm => batch_norm(b, call, inputs[0])?,
            Op::InstanceNorm => Some(instance_norm(b, call, &inputs)?),
            Op::L2Norm => Some(l2_norm(b, call, inputs[0])?),
            Op::AvgPool | Op::MaxPool => pool(b, call, inputs[0], shape)?,
            Op::ConvTranspose => conv_transpose(b, call, &inputs, shape)?,
            Op::Gather => gather(b, call, inputs[0], shape)?,
            Op::UpsampleNearestNeighbor | Op::ResizeNearestNeighbor | Op::UpsampleBilinear => {
                upsample(b, call, inputs[0], shape)?
            }
            Op::DepthToSpace | Op::SpaceToDepth | Op::PixelShuffle => return Ok(None),
            _ if matches!(node.op.schema().semantics, Semantics::Unary(_)) => activation(b, call, inputs[0])?,
            _ => None,
        };
        let composed =
            || matches!(node.op.schema().semantics, Semantics::Composed(_)).then(|| call.compose(b, &inputs));
        Ok(own.map(Ok).or_else(composed).transpose()?.map(|result| vec![result]))
    })
}

fn affine(b: &mut Builder, x: Value, factor: f64, offset: f64) -> Result<Value> {
    let (factor, term) = (b.scalar_like(x, factor), b.scalar_like(x, offset));
    let scaled = b.mul(x, factor)?;
    if offset == 0.0 { Ok(scaled) } else { b.add(scaled, term) }
}

fn activation(b: &mut Builder, call: Call<'_>, x: Value) -> Result<Option<Value>> {
    let [alpha, beta] = call.parameters()?;
    let (first, second) = (b.scalar_like(x, alpha), b.scalar_like(x, beta));
    match call.op {
        Op::Relu6 => b.clip(x, 0.0, 6.0),
        Op::LinearActivation => affine(b, x, alpha, beta),
        Op::SigmoidHard => affine(b, x, alpha, beta).and_then(|x| b.clip(x, 0.0, 1.0)),
        Op::ScaledTanh => b.mul(x, second).and_then(|x| b.tanh(x)).and_then(|x| b.mul(x, first)),
        Op::Threshold => b.maximum(x, first),
        Op::ClampedRelu => b.leaky_relu(x, alpha as f32).and_then(|x| b.minimum(x, second)),
        _ => return Ok(None),
    }
    .map(Some)
}

/// Folds fixed statistics into one factor and one term for each channel.
fn batch_norm(b: &mut Builder, call: Call<'_>, x: Value) -> Result<Option<Value>> {
    let channels = b.shape(x)[1];
    let values = |name: &str, absent: f32| match call.optional(name) {
        None => Some(vec![absent; channels]),
        Some(_) => call
            .constant(name)
            .map(|constant| constant.to_tensor().to_f32())
            .filter(|all| all.len() == channels),
    };
    let (Some(mean), Some(variance), Some(gamma), Some(beta)) =
        (values("mean", 0.0), values("variance", 1.0), values("gamma", 1.0), values("beta", 0.0))
    else {
        return Ok(None);
    };
    let factor = |at: usize| f64::from(gamma[at]) / (f64::from(variance[at]) + call.real("epsilon")).sqrt();
    let term = |at: usize| f64::from(beta[at]) - f64::from(mean[at]) * factor(at);
    let ty = b.ty(x).with_shape(&channel_shape(b.shape(x)));
    let factors = b.add_constant(Tensor::from_values(ty.clone(), (0..channels).map(factor)));
    let terms = b.add_constant(Tensor::from_values(ty, (0..channels).map(term)));
    b.mul(x, factors).and_then(|scaled| b.add(scaled, terms)).map(Some)
}

fn instance_norm(b: &mut Builder, call: Call<'_>, inputs: &[Value]) -> Result<Value> {
    let (shape, mut weights) = (call.shape("x"), inputs[1..].iter());
    let axes: Vec<isize> = (2..shape.len() as isize).collect();
    let mut result = b.layer_norm(inputs[0], &axes, None, None, call.real("epsilon") as f32)?;
    for name in ["gamma", "beta"].into_iter().filter(|name| call.optional(name).is_some()) {
        let weight = b.reshaped(*weights.next().expect("each operand is an input"), &channel_shape(shape))?;
        result = if name == "gamma" { b.mul(result, weight) } else { b.add(result, weight) }?;
    }
    Ok(result)
}

fn l2_norm(b: &mut Builder, call: Call<'_>, x: Value) -> Result<Value> {
    let count = call.shape("x").iter().rev().take(3).product::<usize>() as f64;
    let normed = b.rms_norm(x, &[-3, -2, -1], None, (call.real("epsilon") / count) as f32)?;
    affine(b, normed, count.sqrt().recip(), 0.0)
}

/// A list for two spatial axes, from one for one or two.
fn planar<T: Copy>(list: &[T], filler: T) -> Vec<T> {
    std::iter::repeat_n(filler, 2 - list.len()).chain(list.iter().copied()).collect()
}

fn as_planes(b: &mut Builder, x: Value) -> Result<Value> {
    let shape = [&b.shape(x)[..2], &planar(&b.shape(x)[2..], 1)].concat();
    b.reshaped(x, &shape)
}

fn pool(b: &mut Builder, call: Call<'_>, x: Value, shape: &[usize]) -> Result<Option<Value>> {
    let pool = Pooling::of(call)?;
    if pool.kernel == pool.input && pool.pads.iter().all(|pad| *pad == [0, 0]) {
        let axes: Vec<isize> = (2..shape.len() as isize).collect();
        return if call.op == Op::AvgPool {
            b.reduce_mean(x, &axes, true)
        } else {
            b.reduce_max(x, &axes, true)
        }
        .map(Some);
    }
    if pool.kernel.len() > 2 {
        return Ok(None);
    }
    let (x, kernel, strides, pads) =
        (as_planes(b, x)?, planar(&pool.kernel, 1), planar(&pool.strides, 1), planar(&pool.pads, [0, 0]));
    let (pads, rounds_up) = (pads.as_flattened(), call.flag("ceil_mode"));
    let pooled = match call.op {
        Op::AvgPool => b.avg_pool(x, &kernel, &strides, "custom", pads, rounds_up, !pool.counts_padding)?,
        _ => b.max_pool(x, &kernel, &strides, "custom", pads, rounds_up)?,
    };
    b.reshaped(pooled, shape).map(Some)
}

fn conv_transpose(
    b: &mut Builder,
    call: Call<'_>,
    inputs: &[Value],
    shape: &[usize],
) -> Result<Option<Value>> {
    let conv = Convolution::transposed_by(call)?;
    // A larger `output_shape` is the same as less padding at the end, if there is that much.
    let pad = |axis: usize| {
        let full =
            (conv.output[axis] - 1) * conv.strides[axis] + (conv.kernel[axis] - 1) * conv.dilations[axis] + 1;
        Some([conv.pads[axis][0], full.checked_sub(conv.pads[axis][0] + conv.input[axis])?])
    };
    let Some(pads) =
        (0..conv.kernel.len()).map(pad).collect::<Option<Vec<_>>>().filter(|pads| pads.len() <= 2)
    else {
        return Ok(None);
    };
    let (x, weight, pads) = (as_planes(b, inputs[0])?, as_planes(b, inputs[1])?, planar(&pads, [0, 0]));
    let (strides, dilations) = (planar(&conv.strides, 1), planar(&conv.dilations, 1));
    let sums = b.conv_transpose(
        x,
        weight,
        None,
        pads.as_flattened(),
        &[],
        "custom",
        &strides,
        &dilations,
        conv.groups as isize,
    )?;
    let sums = b.reshaped(sums, shape)?;
    let add_bias = |sums: Value, &bias: &Value| {
        b.reshaped(bias, &channel_shape(shape)).and_then(|bias| b.add(sums, bias))
    };
    inputs[2..].iter().try_fold(sums, add_bias).map(Some)
}

fn gather(b: &mut Builder, call: Call<'_>, x: Value, shape: &[usize]) -> Result<Option<Value>> {
    let Some(indices) = call.constant("indices").filter(|_| call.int("batch_dims") == 0) else {
        return Ok(None);
    };
    let (axis, mut runs) = (call.axis(b.ty(x).rank())?, Vec::<(usize, usize)>::new());
    for index in indices.to_tensor().values() {
        let position = gathered_position(index, b.shape(x)[axis])?;
        match runs.last_mut() {
            Some((first, count)) if *first + *count == position => *count += 1,
            _ => runs.push((position, 1)),
        }
    }
    if runs.len() > MOST_RUNS {
        return Ok(None);
    }
    let parts: Vec<Value> =
        runs.iter().map(|&(first, count)| b.narrowed(x, axis, first, count)).collect::<Result<_>>()?;
    b.joined(&parts, axis as isize).and_then(|joined| b.reshaped(joined, shape)).map(Some)
}

/// Whole factors on an image keep an op of their own, with the types that its attested form has.
fn upsample(b: &mut Builder, call: Call<'_>, x: Value, shape: &[usize]) -> Result<Option<Value>> {
    let from = b.shape(x);
    if from.len() != 4 || !(2..4).all(|axis| shape[axis].is_multiple_of(from[axis])) {
        return Ok(None);
    }
    let is_bilinear = call.op == Op::UpsampleBilinear;
    let factor = |axis: usize| {
        let ty = Type::new(if is_bilinear { DType::Fp32 } else { DType::Int32 }, &[]);
        Operand::Attribute(Tensor::from_values(ty, [(shape[axis] / from[axis]) as f64]))
    };
    let mut operands = vec![Operand::Value(x), factor(2), factor(3)];
    if !is_bilinear {
        return Ok(Some(b.apply(Op::UpsampleNearestNeighbor, operands)?[0]));
    }
    if call.attribute("half_pixel_centers").is_some()
        && call.flag("half_pixel_centers") == call.flag("align_corners")
    {
        return Ok(None);
    }
    operands.extend([call.operand("align_corners").clone(), Operand::Absent]);
    Ok(Some(b.apply(Op::UpsampleBilinear, operands)?[0]))
}
