//! Spells the many ops of MIL in the few that the later passes know.
//!
//! ```text
//! linear, conv with a bias        ->  matmul or conv, then add
//! layer_norm                      ->  sub of the mean, rms_norm, add
//! scaled_dot_product_attention    ->  attention
//! crop, split, slice_by_index     ->  slice_by_size
//! squeeze, expand_dims, stack     ->  reshape, concat
//! softmax(scores + mask)          ->  a sum that stays finite, and in which no masked key wins
//! ```

use std::collections::HashSet;

use anekit_base::Result;
use anekit_ir::ops::{Convolution, Product, channel_shape};
use anekit_ir::{Call, DType, Graph, Node, Op, Operand, Rewriter, Semantics, Shape, Value, Window, rewrite};

use super::masked_sums::MaskedSums;
use super::masks::{Fills, HIDDEN, additive_mask};
use super::{one, signed};

/// What becomes of attention masks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Masking {
    ForFp16,
    AsWritten,
}

pub fn simplify(graph: &Graph, masking: Masking) -> Result<Graph> {
    let is_for_fp16 = masking == Masking::ForFp16;
    let uses = graph.use_counts();
    let softmaxes = graph.nodes().iter().filter(|node| node.op == Op::Softmax);
    let scores: HashSet<Value> =
        softmaxes.flat_map(Node::inputs).filter(|scores| is_for_fp16 && uses[scores.index()] == 1).collect();
    let hidden = if is_for_fp16 { HIDDEN } else { f64::NEG_INFINITY };
    let (mut sums, mut fills) = (MaskedSums::default(), Fills::raising_to(hidden));
    rewrite(graph, |rewriter, node| {
        let (call, shape) = (graph.call(node), graph.shape(node.result()));
        let result = match (node.op, node.op.schema().semantics) {
            (_, Semantics::Windows(windows)) => return slices(rewriter, call, &windows(call)?),
            (_, Semantics::Reshape(_)) => {
                let x = rewriter.get(call.value("x"));
                rewriter.new.reshaped(x, shape)?
            }
            (_, Semantics::Reduce(_)) if call.ty("x").rank() > 0 => {
                let mut operands = node.operands_reading(&[rewriter.get(call.value("x"))]);
                let axes = call.axes()?;
                let ty = anekit_ir::Type::new(DType::Int32, &[axes.len()]);
                operands[1] = Operand::Attribute(anekit_ir::Tensor::from_values(
                    ty,
                    axes.iter().map(|&axis| axis as f64),
                ));
                rewriter.new.apply(node.op, operands)?[0]
            }
            (Op::Square, _) => {
                let x = rewriter.get(call.value("x"));
                rewriter.new.mul(x, x)?
            }
            (Op::Add, _) if scores.contains(&node.result()) => {
                let terms = ["x", "y"].map(|name| rewriter.get(call.value(name)));
                sums.sum(&mut rewriter.new, terms, shape)?
            }
            (Op::Softmax, _) if graph.producer(call.value("x")).is_some_and(|node| node.op == Op::Select) => {
                let scores = rewriter.get(call.value("x"));
                let scores = fills.raised(&mut rewriter.new, scores)?;
                rewriter.new.softmax(scores, call.int("axis"))?
            }
            (Op::Stack, _) => stack(rewriter, call, shape)?,
            (Op::Matmul | Op::Linear, _) => matmul(rewriter, call, shape)?,
            (Op::Conv, _) => conv(rewriter, call, shape)?,
            (Op::LayerNorm, _) => layer_norm(rewriter, call)?,
            (Op::ScaledDotProductAttention, _) => attention(rewriter, call, shape, &mut fills)?,
            _ => return Ok(None),
        };
        Ok(one(result))
    })
}

fn slices(rewriter: &mut Rewriter<'_>, call: Call<'_>, windows: &[Window]) -> Result<Option<Vec<Value>>> {
    if windows.iter().any(|window| window.step.iter().any(|&step| step != 1)) {
        return Ok(None);
    }
    let x = rewriter.get(call.value("x"));
    let slice = |window: &Window| {
        let is_whole = *window.size == *call.shape("x");
        let part = if is_whole { x } else { rewriter.new.slice_by_size(x, &window.begin, &window.size)? };
        rewriter.new.reshaped(part, &window.shape)
    };
    windows.iter().map(slice).collect::<Result<_>>().map(Some)
}

fn stack(rewriter: &mut Rewriter<'_>, call: Call<'_>, shape: &[usize]) -> Result<Value> {
    let (axis, mut layer) = (call.axis(shape.len())?, Shape::from(shape));
    layer[axis] = 1;
    let values = rewriter.get_all(call.values("values"));
    let layers: Vec<Value> =
        values.into_iter().map(|value| rewriter.new.reshaped(value, &layer)).collect::<Result<_>>()?;
    rewriter.new.joined(&layers, axis as isize)
}

fn add_optional(
    rewriter: &mut Rewriter<'_>,
    x: Value,
    term: Option<Value>,
    shape: &[usize],
) -> Result<Value> {
    let Some(term) = term.map(|term| rewriter.get(term)) else { return Ok(x) };
    let term = rewriter.new.reshaped(term, shape)?;
    rewriter.new.add(x, term)
}

fn matmul(rewriter: &mut Rewriter<'_>, call: Call<'_>, shape: &[usize]) -> Result<Value> {
    let product = Product::of(call)?;
    let (x, y) = (rewriter.get(product.x), rewriter.get(product.y));
    let (x, y) = (rewriter.new.reshaped(x, &product.x_shape)?, rewriter.new.reshaped(y, &product.y_shape)?);
    let result = rewriter.new.matmul(x, y, product.transpose_x, product.transpose_y)?;
    let bias = (call.op == Op::Linear).then(|| call.optional("bias")).flatten();
    let result = add_optional(rewriter, result, bias, &[1, product.n])?;
    rewriter.new.reshaped(result, shape)
}

/// Every operand is spelt out, and a 1-D convolution becomes a 2-D one of height 1.
fn conv(rewriter: &mut Rewriter<'_>, call: Call<'_>, shape: &[usize]) -> Result<Value> {
    let mut conv = Convolution::of(call)?;
    let (mut x, mut weight) = (rewriter.get(call.value("x")), rewriter.get(call.value("weight")));
    if let [_] = *conv.kernel {
        for value in [&mut x, &mut weight] {
            let mut shape = Shape::from(rewriter.new.shape(*value));
            shape.insert(2, 1);
            *value = rewriter.new.reshaped(*value, &shape)?;
        }
        conv.strides.insert(0, 1);
        conv.dilations.insert(0, 1);
        conv.pads.insert(0, [0, 0]);
    }
    let pads = conv.pads.as_flattened();
    let pad_type = if pads.iter().all(|&pad| pad == 0) { "valid" } else { "custom" };
    let sums = rewriter.new.conv(
        x,
        weight,
        None,
        &conv.strides,
        pad_type,
        pads,
        &conv.dilations,
        conv.groups as isize,
    )?;
    let per_channel = channel_shape(rewriter.new.shape(sums));
    let result = add_optional(rewriter, sums, call.optional("bias"), &per_channel)?;
    rewriter.new.reshaped(result, shape)
}

fn layer_norm(rewriter: &mut Rewriter<'_>, call: Call<'_>) -> Result<Value> {
    let (mut x, shape) = (rewriter.get(call.value("x")), call.shape("x"));
    let (mut axes, mut weight_shape) = (signed(&call.axes()?), call.norm_weight_shape()?);
    // Applied at rank 4, a wide gain and bias can fail to compile (ANEForge, report 149).
    let (width, rows) = (call.ty("x").width(), call.ty("x").count() / call.ty("x").width());
    if axes == [3] && shape.len() == 4 && width >= 1024 && rows <= 16384 {
        x = rewriter.new.reshape(x, &[rows, width])?;
        (axes, weight_shape) = (vec![1], [1, width].as_slice().into());
    }
    let gamma = call.optional("gamma").map(|gamma| rewriter.get(gamma));
    let mean = rewriter.new.reduce_mean(x, &axes, true)?;
    let centred = rewriter.new.sub(x, mean)?;
    let normed = rewriter.new.rms_norm(centred, &axes, gamma, call.real("epsilon") as f32)?;
    let result = add_optional(rewriter, normed, call.optional("beta"), &weight_shape)?;
    rewriter.new.reshaped(result, shape)
}

fn attention(
    rewriter: &mut Rewriter<'_>,
    call: Call<'_>,
    shape: &[usize],
    fills: &mut Fills,
) -> Result<Value> {
    let batch = &shape[..shape.len() - 3];
    let mut rank_4 = |old: Value| {
        let (mut value, own) = (rewriter.get(old), call.graph.shape(old));
        let own: Shape = std::iter::repeat_n(1, shape.len() - own.len()).chain(own.iter().copied()).collect();
        let (own_batch, rest) = own.split_at(batch.len());
        let mut count = own_batch.iter().product();
        if call.graph.ty(old).dtype == DType::Bool {
            value = additive_mask(&mut rewriter.new, value, fills.floor)?;
        } else if call.optional("attn_mask") == Some(old) {
            value = fills.raised(&mut rewriter.new, value)?;
        }
        // A mask that broadcasts over only some batch axes has to be repeated before they merge.
        if count > 1 && own_batch != batch {
            let reps: Shape = batch.iter().zip(own_batch).map(|(all, own)| all / own).chain([1; 3]).collect();
            value = rewriter.new.reshaped(value, &own).and_then(|value| rewriter.new.tile(value, &reps))?;
            count = batch.iter().product();
        }
        rewriter.new.reshaped(value, &[&[count], rest].concat())
    };
    let (query, key, value) =
        (rank_4(call.value("query"))?, rank_4(call.value("key"))?, rank_4(call.value("value"))?);
    let mask = call.optional("attn_mask").map(rank_4).transpose()?;
    let scale = (call.ty("query").width() as f32).sqrt().recip();
    let result = rewriter.new.attention(query, &[key], &[value], mask.as_slice(), scale)?;
    rewriter.new.reshaped(result, shape)
}
