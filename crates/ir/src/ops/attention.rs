//! Attention, as MIL has it and in the more general form that decoders use.

use anekit_base::Result;

use super::norm::softmax;
use crate::call::{broadcast, mistake};
use crate::{Array, Call, DType, Semantics, Shape, Type, Value};

/// Checks one set of keys, values and mask, and gives the result's type.
fn infer_part(call: Call<'_>, key: Value, value: Value, mask: Option<Value>) -> Result<Type> {
    let (query, graph) = (call.numeric("query")?, call.graph);
    call.expect_alike("query", key).and(call.expect_alike("query", value))?;
    let (key, value, rank) = (graph.ty(key), graph.ty(value), query.rank());
    let fits = rank >= 3
        && (key.rank(), value.rank()) == (rank, rank)
        && key.shape[..rank - 1] == value.shape[..rank - 1]
        && key.shape[..rank - 3] == query.shape[..rank - 3]
        && query.shape[rank - 3] % key.shape[rank - 3] == 0
        && key.width() == query.width();
    if !fits {
        return Err(mistake(format!("the query {query}, key {key} and value {value} do not fit together")));
    }
    let with_width = |width: usize| [&query.shape[..rank - 1], &[width]].concat();
    let scores = with_width(key.shape[rank - 2]);
    if let Some(mask) = mask
        && *broadcast(graph.shape(mask), &scores)? != *scores
    {
        return Err(mistake(format!("the mask {} is larger than the scores {scores:?}", graph.ty(mask))));
    }
    Ok(query.with_shape(&with_width(value.width())))
}

fn attend(
    query: &Array,
    keys: &[Array],
    values: &[Array],
    masks: &[Array],
    scale: f64,
    shape: &[usize],
) -> Array {
    let rank = shape.len();
    let group = shape[rank - 3] / keys[0].shape[rank - 3];
    let positions: Vec<(usize, usize)> = keys
        .iter()
        .enumerate()
        .flat_map(|(part, key)| (0..key.shape[rank - 2]).map(move |at| (part, at)))
        .collect();
    let with_last =
        |index: &[usize], last: usize| -> Shape { index[..rank - 1].iter().copied().chain([last]).collect() };
    let shared = |tensor: &Array, index: &[usize], position: usize, feature: usize| {
        let tail = [index[rank - 3] / group, position, feature];
        tensor.at(&index[..rank - 3].iter().copied().chain(tail).collect::<Shape>())
    };
    let scores = Array::from_fn(&with_last(shape, positions.len()), |index| {
        let (part, at) = positions[index[rank - 1]];
        let term = |feature| query.at(&with_last(index, feature)) * shared(&keys[part], index, at, feature);
        let mask = masks.get(part).map_or(0.0, |mask| mask.at(&with_last(index, at)));
        (0..query.shape[rank - 1]).map(term).sum::<f64>() * scale + mask
    });
    let shares = softmax(&scores, rank - 1);
    Array::from_fn(shape, |index| {
        let term = |(column, &(part, at)): (usize, &(usize, usize))| {
            shares.at(&with_last(index, column)) * shared(&values[part], index, at, index[rank - 1])
        };
        positions.iter().enumerate().map(term).sum()
    })
}

pub const SCALED_DOT_PRODUCT: Semantics = Semantics::General {
    infer: |call| {
        let mask = call.optional("attn_mask");
        if let Some(mask) = mask.filter(|&mask| call.graph.ty(mask).dtype != DType::Bool) {
            call.expect_alike("query", mask)?;
        }
        infer_part(call, call.value("key"), call.value("value"), mask)
    },
    reference: |call, inputs, shape| {
        let additive = |mask: &Array| match call.ty("attn_mask").dtype {
            DType::Bool => mask.map(|keep| if keep != 0.0 { 0.0 } else { f64::NEG_INFINITY }),
            _ => mask.clone(),
        };
        let masks: Vec<Array> = inputs[3..].iter().map(additive).collect();
        let scale = (call.ty("query").width() as f64).sqrt().recip();
        Ok(attend(&inputs[0], &inputs[1..2], &inputs[2..3], &masks, scale, shape))
    },
};

pub const ATTENTION: Semantics = Semantics::General {
    infer: |call| {
        let (keys, values, masks) = (call.values("keys"), call.values("values"), call.values("masks"));
        if call.ty("query").rank() != 4
            || values.len() != keys.len()
            || ![0, keys.len()].contains(&masks.len())
        {
            return Err(mistake("it takes a query of rank 4, and a value and a mask for each key"));
        }
        masks.iter().try_for_each(|&mask| call.expect_alike("query", mask))?;
        let part = |part: usize| infer_part(call, keys[part], values[part], masks.get(part).copied());
        let result = part(0)?;
        for (other, &key) in keys.iter().enumerate() {
            if part(other)? != result || call.graph.shape(key)[1] != call.shape("keys")[1] {
                return Err(mistake("its parts differ in their heads or widths"));
            }
        }
        Ok(result)
    },
    reference: |call, inputs, shape| {
        let parts = call.values("keys").len();
        let (keys, rest) = inputs[1..].split_at(parts);
        let (values, masks) = rest.split_at(parts);
        Ok(attend(&inputs[0], keys, values, masks, call.real("scale"), shape))
    },
};
