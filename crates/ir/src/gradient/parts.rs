//! Ops that are differentiated through simpler ones. What the parts compute is computed again.

use anekit_base::Result;

use super::{Step, sweep};
use crate::{Builder, Call, DType, Op, Value};

/// Hides a score, and is still finite in fp16 when added to one.
const MASKED: f64 = -30000.0;

pub fn composed(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let call = step.call;
    through(b, step, g, |b| call.compose(b, &inputs(call)))
}

pub fn attention(b: &mut Builder, step: &mut Step<'_>, g: Value) -> Result<()> {
    let (call, shape) = (step.call, step.result_shape());
    through(b, step, g, |b| attend(b, call).and_then(|result| b.reshaped(result, shape)))
}

fn inputs(call: Call<'_>) -> Vec<Value> {
    call.operands.iter().flat_map(|operand| operand.values()).copied().collect()
}

fn through(
    b: &mut Builder,
    step: &mut Step<'_>,
    g: Value,
    spell: impl FnOnce(&mut Builder) -> Result<Value>,
) -> Result<()> {
    let mut wanted = inputs(step.call);
    wanted.retain(|&input| step.terms.wants(input));
    wanted.sort_unstable();
    wanted.dedup();
    let first = b.nodes().len();
    let result = spell(b)?;
    for (&input, gradient) in wanted.iter().zip(sweep(b, first, &[(result, g)], &wanted)?) {
        gradient.into_iter().for_each(|gradient| step.terms.add(input, None, gradient));
    }
    Ok(())
}

/// Query heads that share a key head become rows of one product, so keys are never repeated.
fn attend(b: &mut Builder, call: Call<'_>) -> Result<Value> {
    let ([keys, values, masks], scale) = match call.op {
        Op::Attention => (["keys", "values", "masks"], call.real("scale")),
        _ => (["key", "value", "attn_mask"], (call.ty("query").width() as f64).sqrt().recip()),
    };
    let (keys, values, masks) = (call.values(keys), call.values(values), call.values(masks));
    let (batch, &[heads, rows, width]) = call.shape("query").split_last_chunk().expect("a query has heads");
    let (key_heads, last) = (call.graph.shape(keys[0])[batch.len()], batch.len() + 2);
    let grouped = |width: usize| [batch, &[key_heads, heads / key_heads * rows, width]].concat();
    let length = |key: Value| call.graph.shape(key)[last - 1];

    let query = b.times(call.value("query"), scale).and_then(|query| b.reshaped(query, &grouped(width)))?;
    let mut scores = Vec::new();
    for (part, &key) in keys.iter().enumerate() {
        let own = b.matmul(query, key, false, true)?;
        let own = b.reshaped(own, &[batch, &[heads, rows, length(key)]].concat())?;
        scores.push(masks.get(part).map_or(Ok(own), |&mask| masked(b, own, mask, keys.len() > 1))?);
    }
    let shares = b.joined(&scores, last as isize).and_then(|scores| b.softmax(scores, last as isize))?;
    let shares = b.reshaped(shares, &grouped(b.ty(shares).width()))?;

    let (mut total, mut begin) = (None, 0);
    for (&key, &value) in keys.iter().zip(values) {
        let own = b.narrowed(shares, last, begin, length(key))?;
        let term = b.matmul(own, value, false, false)?;
        total = Some(total.map_or(Ok(term), |total| b.add(total, term))?);
        begin += length(key);
    }
    Ok(total.expect("there is a key"))
}

/// The compiler makes a mask finite only where its sum goes straight into a softmax, so not if `is_joined`.
fn masked(b: &mut Builder, scores: Value, mask: Value, is_joined: bool) -> Result<Value> {
    let [kept, hidden, floor] = [0.0, f64::NEG_INFINITY, MASKED].map(|value| b.scalar_like(scores, value));
    let mask = if b.ty(mask).dtype == DType::Bool { b.select(mask, kept, hidden)? } else { mask };
    let mask = if is_joined { b.maximum(mask, floor)? } else { mask };
    b.add(scores, mask)
}
