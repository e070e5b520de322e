//! Attention, rotary embeddings, and the guard that PyTorch puts after attention's softmax.

use anekit_base::Result;
use anekit_ir::{Builder, DType, Op, Value};

use super::{Entry, add_optional, cast, extents, generate, many, one, scaled, with_scalar};
use crate::onnx::malformed;
use crate::onnx::node::{Node, refuse};

pub const OPS: &[Entry] = &[
    many("Attention", attention)
        .limits("no windows, `nonpad_kv_seqlen`, short masks or output of the scores"),
    one("RotaryEmbedding", rotary),
];

/// Recognises `Where(IsNaN(p), 0, p)` of a softmax, which zeroes the rows that are masked throughout.
/// MIL's softmax gives no NaN for those, so they are found from the mask.
pub fn guarded_softmax(
    b: &mut Builder,
    condition: Value,
    fill: Value,
    shares: Value,
) -> Result<Option<Value>> {
    let made_by = |value: Value, op: Op| b.producer(value).filter(|node| node.op == op);
    let is_guard = made_by(condition, Op::NotEqual).is_some_and(|test| test.inputs().eq([shares, shares]))
        && b.constant(fill).and_then(|fill| fill.as_scalar()) == Some(0.0)
        && b.ty(fill).rank() <= b.ty(shares).rank();
    let Some(softmax) = made_by(shares, Op::Softmax).filter(|_| is_guard).map(|node| b.call(node)) else {
        return Ok(None);
    };
    let (scores, rank) = (softmax.value("x"), b.ty(shares).rank());
    let axis = softmax.axis(rank)? as isize - rank as isize;
    let sum = made_by(scores, Op::Add).map(|sum| b.call(sum));
    let mask = match sum.filter(|sum| made_by(sum.value("x"), Op::Matmul).is_some()) {
        _ if made_by(scores, Op::Matmul).is_some() => return Ok(Some(shares)),
        Some(sum) if b.ty(sum.value("y")).rank() >= axis.unsigned_abs() => sum.value("y"),
        _ => scores,
    };
    without_masked_rows(b, shares, mask, axis).map(Some)
}

fn without_masked_rows(b: &mut Builder, shares: Value, mask: Value, axis: isize) -> Result<Value> {
    let choice = b.producer(mask).filter(|node| node.op == Op::Select).map(|node| b.call(node));
    let choice = choice.filter(|choice| choice.shape("cond") == b.shape(mask)).and_then(|choice| {
        let is_open = |name| choice.constant(name)?.as_scalar().map(|bias| bias != f64::NEG_INFINITY);
        Some((choice.value("cond"), is_open("a")?, is_open("b")?))
    });
    // A mask that is chosen by a condition is judged by that, which keeps infinities off the engine.
    let is_open = match choice {
        Some((_, true, true)) => return Ok(shares),
        Some((condition, true, false)) => condition,
        _ => with_scalar(b, Builder::greater, mask, f64::NEG_INFINITY)?,
    };
    let factor = cast(b, is_open, b.ty(shares).dtype).and_then(|open| b.reduce_max(open, &[axis], true))?;
    if b.constant(factor).is_some_and(|rows| rows.to_tensor().values().all(|open| open == 1.0)) {
        return Ok(shares);
    }
    b.mul(shares, factor)
}

/// As `[batch, heads, length, width]`. An operand with three axes has its heads counted in an attribute.
fn by_heads(b: &mut Builder, node: &Node<'_>, index: usize, heads: &str) -> Result<Value> {
    node.ignore(&[heads]);
    let x = node.input(index)?;
    if b.ty(x).rank() == 4 {
        return Ok(x);
    }
    let ([batch, length, width], heads) = (extents(b, x)?, node.count(heads)?);
    let parts = b.reshaped(x, &[batch, length, heads, width / heads])?;
    b.transpose(parts, &[0, 2, 1, 3])
}

/// Undoes [`by_heads`] of the first input.
fn like_first_input(b: &mut Builder, node: &Node<'_>, x: Value) -> Result<Value> {
    if b.ty(node.input(0)?).rank() == 4 {
        return Ok(x);
    }
    let [batch, heads, length, width] = extents(b, x)?;
    let parts = b.transpose(x, &[0, 2, 1, 3])?;
    b.reshaped(parts, &[batch, length, heads * width])
}

fn attention(b: &mut Builder, node: &Node<'_>) -> Result<Vec<Value>> {
    node.ignore(&["qk_matmul_output_mode", "softmax_precision"]);
    node.only("left_window_size", -1).and(node.only("right_window_size", -1))?;
    let query = by_heads(b, node, 0, "q_num_heads")?;
    let mut with_past = |index: usize| {
        let new = by_heads(b, node, index, "kv_num_heads")?;
        b.joined(&node.optional(index + 3).into_iter().chain([new]).collect::<Vec<_>>(), 2)
    };
    let (keys, values) = (with_past(1)?, with_past(2)?);
    let ([_, heads, length, width], [_, _, total, _]) = (extents(b, query)?, extents(b, keys)?);
    let dtype = b.ty(query).dtype;

    let mut mask = node.optional(3);
    if let Some(given) = mask {
        if b.ty(given).width() != total {
            return Err(refuse("a mask that is shorter than the keys"));
        }
        let (open, closed) = (b.scalar_like(query, 0.0), b.scalar_like(query, f64::NEG_INFINITY));
        mask = Some(if b.ty(given).dtype == DType::Bool { b.select(given, open, closed)? } else { given });
    }
    if node.flag("is_causal", false)? {
        let past = node.optional(4).map_or(0, |past| b.shape(past)[2]);
        let bias = |index: usize| if index % total <= index / total + past { 0.0 } else { f64::NEG_INFINITY };
        mask = Some(
            generate(b, dtype, &[length, total], bias).and_then(|causal| add_optional(b, causal, mask))?,
        );
    }

    let scale = node.optional_float("scale")?.map_or((width as f64).sqrt().recip(), f64::from);
    let (query, all_keys) = (scaled(b, query, scale)?, repeated(b, keys, heads)?);
    let mut scores = b.matmul(query, all_keys, false, true)?;
    let cap = f64::from(node.float("softcap", 0.0)?);
    if cap > 0.0 {
        let squashed = scaled(b, scores, cap.recip()).and_then(|scores| b.tanh(scores))?;
        scores = scaled(b, squashed, cap)?;
    }
    let shares = add_optional(b, scores, mask).and_then(|scores| b.softmax(scores, -1))?;
    let shares = mask.map_or(Ok(shares), |mask| without_masked_rows(b, shares, mask, -1))?;
    let all_values = repeated(b, values, heads).and_then(|values| cast(b, values, dtype))?;
    let result = b.matmul(shares, all_values, false, false)?;
    Ok(vec![like_first_input(b, node, result)?, keys, values])
}

/// Repeats each head for the query heads that share it.
fn repeated(b: &mut Builder, x: Value, heads: usize) -> Result<Value> {
    let [batch, own, length, width] = extents(b, x)?;
    if own == heads || own == 1 {
        return Ok(x);
    }
    if !heads.is_multiple_of(own) {
        return Err(malformed(format!("{heads} query heads cannot share {own} key heads")));
    }
    let tiled = b.tile(x, &[1, 1, heads / own, 1])?;
    b.reshaped(tiled, &[batch, heads, length, width])
}

fn rotary(b: &mut Builder, node: &Node<'_>) -> Result<Value> {
    let x = by_heads(b, node, 0, "num_heads")?;
    let [batch, heads, length, width] = extents(b, x)?;
    let turned = match node.int("rotary_embedding_dim", 0)? {
        0 => width,
        _ => node.count("rotary_embedding_dim")?,
    };
    if turned > width || turned % 2 != 0 {
        return Err(malformed(format!("{turned} of {width} channels cannot be turned in pairs")));
    }
    // The two members of each pair lie along an axis of their own.
    let (pair, axis) =
        if node.flag("interleaved", false)? { ([turned / 2, 2], 4) } else { ([2, turned / 2], 3) };
    let mut table = |index: usize| {
        let all = node.input(index)?;
        let rows = node.optional(3).map_or(Ok(all), |positions| b.gather(all, positions, 0, 0, false))?;
        let mut shape = [extents::<3>(b, rows)?[0], 1, length, pair[0], pair[1]];
        shape[axis] = 1;
        b.reshaped(rows, &shape)
    };
    let (cos, sin) = (table(1)?, table(2)?);
    let pairs = b
        .narrowed(x, 3, 0, turned)
        .and_then(|part| b.reshaped(part, &[batch, heads, length, pair[0], pair[1]]))?;
    let (first, second) = (b.narrowed(pairs, axis, 0, 1)?, b.narrowed(pairs, axis, 1, 1)?);
    let products = [b.mul(first, cos)?, b.mul(second, sin)?, b.mul(first, sin)?, b.mul(second, cos)?];
    let halves = [b.sub(products[0], products[1])?, b.add(products[2], products[3])?];
    let mut result = b
        .joined(&halves, axis as isize)
        .and_then(|pairs| b.reshaped(pairs, &[batch, heads, length, turned]))?;
    if turned < width {
        let rest = b.narrowed(x, 3, turned, width - turned)?;
        result = b.joined(&[result, rest], 3)?;
    }
    like_first_input(b, node, result)
}
