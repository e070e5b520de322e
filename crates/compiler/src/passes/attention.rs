//! Attention as matmul, add, softmax and matmul, since the chip's own op ignores masks.
//!
//! Query heads that share a key head become rows of one product, so keys are never repeated. Only
//! the parts' scores are joined, so a cache is read where it lies.

use anekit_base::Result;
use anekit_ir::{Builder, Call, Graph, Op, Rewriter, Value, rewrite};

/// The longest softmax that every chip takes.
const MOST_SCORES: usize = 16384;

#[derive(Clone, Copy)]
struct Part {
    keys: Value,
    values: Value,
    mask: Option<Value>,
    len: usize,
}

/// Gives what a part's scores become under its mask.
type Masking<'a> = dyn FnMut(&mut Builder, Value, Option<Value>) -> Result<Value> + 'a;

/// Attention over some of the parts alone.
struct Partial {
    scores: Value,
    shares: Value,
    result: Value,
}

/// Decomposes a canonical graph's attention alone, so that each of its products can be scaled.
/// Masks are added as they are, so the result must be made canonical again for a chip.
pub fn split_attention(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, node| {
        if node.op != Op::Attention {
            return Ok(None);
        }
        decompose(rewriter, graph.call(node), &mut add_mask).map(super::one)
    })
}

pub fn add_mask(b: &mut Builder, scores: Value, mask: Option<Value>) -> Result<Value> {
    mask.map_or(Ok(scores), |mask| b.add(scores, mask))
}

pub fn decompose(rewriter: &mut Rewriter<'_>, call: Call<'_>, masking: &mut Masking<'_>) -> Result<Value> {
    let masks = rewriter.get_all(call.values("masks"));
    let query = rewriter.get(call.value("query"));
    let (keys, values) = (rewriter.get_all(call.values("keys")), rewriter.get_all(call.values("values")));
    let builder = &mut rewriter.new;
    let (shape, key_heads) = (call.shape("query"), call.shape("keys")[1]);

    let mut groups: Vec<Vec<Part>> = Vec::new();
    for (index, (keys, values)) in keys.into_iter().zip(values).enumerate() {
        let part = Part { keys, values, mask: masks.get(index).copied(), len: builder.shape(keys)[2] };
        match groups.last_mut() {
            Some(group) if group.iter().map(|part| part.len).sum::<usize>() + part.len <= MOST_SCORES => {
                group.push(part)
            }
            _ => groups.push(vec![part]),
        }
    }

    let scale = builder.scalar_like(query, call.real("scale"));
    let query = builder.mul(query, scale)?;
    let rows = builder.reshaped(query, &[shape[0], key_heads, shape[1] / key_heads * shape[2], shape[3]])?;
    let partials: Vec<Partial> =
        groups.iter().map(|group| attend(builder, rows, shape, group, masking)).collect::<Result<_>>()?;
    let result = if let [only] = &partials[..] { only.result } else { merge(builder, &partials)? };
    builder.reshaped(result, &[shape[0], shape[1], shape[2], call.ty("values").width()])
}

fn attend(
    builder: &mut Builder,
    rows: Value,
    query_shape: &[usize],
    parts: &[Part],
    masking: &mut Masking<'_>,
) -> Result<Partial> {
    let row_shape = builder.shape(rows)[..3].to_vec();
    let grouped = |builder: &mut Builder, value: Value| {
        builder.reshaped(value, &[&row_shape[..], &[builder.ty(value).width()]].concat())
    };
    let mut scores = Vec::new();
    for part in parts {
        let mut own = builder.matmul(rows, part.keys, false, true)?;
        if part.mask.is_some_and(|mask| builder.ty(mask).count() > builder.ty(mask).width()) {
            own = builder.reshaped(own, &[&query_shape[..3], &[part.len]].concat())?;
        }
        own = masking(builder, own, part.mask)?;
        // A lone part goes straight into the softmax, where `simplify` looks for masks.
        scores.push(if parts.len() > 1 { grouped(builder, own)? } else { own });
    }
    let scores = builder.joined(&scores, 3)?;
    let shares = builder.softmax(scores, 3)?;
    let (scores, shares) = (grouped(builder, scores)?, grouped(builder, shares)?);
    let (mut terms, mut begin) = (Vec::new(), 0);
    for part in parts {
        let own = builder.narrowed(shares, 3, begin, part.len)?;
        terms.push(builder.matmul(own, part.values, false, false)?);
        begin += part.len;
    }
    Ok(Partial { scores, shares, result: sum(builder, &terms)? })
}

/// Each part's weight in a softmax over all of them, given the parts' top scores and top shares along
/// the last axis. It is `exp(top score)` over the top share, which needs no sum that could overflow.
pub fn softmax_weights(builder: &mut Builder, top_scores: Value, top_shares: Value) -> Result<Value> {
    let relative = builder.softmax(top_scores, 3)?;
    let masses = builder.real_div(relative, top_shares)?;
    let total = builder.reduce_sum(masses, &[3], true)?;
    builder.real_div(masses, total)
}

fn merge(builder: &mut Builder, partials: &[Partial]) -> Result<Value> {
    let mut tops = |pick: fn(&Partial) -> Value| {
        let tops: Vec<Value> = partials
            .iter()
            .map(|partial| builder.reduce_max(pick(partial), &[3], true))
            .collect::<Result<_>>()?;
        builder.joined(&tops, 3)
    };
    let (top_scores, top_shares) = (tops(|partial| partial.scores)?, tops(|partial| partial.shares)?);
    let weights = softmax_weights(builder, top_scores, top_shares)?;
    let term = |(index, partial): (usize, &Partial)| {
        let weight = builder.narrowed(weights, 3, index, 1)?;
        builder.mul(partial.result, weight)
    };
    let terms: Vec<Value> = partials.iter().enumerate().map(term).collect::<Result<_>>()?;
    sum(builder, &terms)
}

pub fn sum(builder: &mut Builder, terms: &[Value]) -> Result<Value> {
    terms[1..].iter().try_fold(terms[0], |total, &term| builder.add(total, term))
}
