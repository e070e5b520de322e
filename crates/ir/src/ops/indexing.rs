//! Ops that read or write at computed positions, and those that find positions.

use std::cmp::Ordering;

use anekit_base::Result;

use super::elementwise::{max, min};
use super::slicing::{by_index, gathered_position};
use crate::call::mistake;
use crate::{Array, Call, DType, Op, Semantics, Shape, Type, contiguous_strides};

fn offset(shape: &[usize], index: &[usize]) -> usize {
    shape.iter().zip(index).fold(0, |offset, (extent, at)| offset * extent + at)
}

/// How a gather or scatter names the elements of its first operand.
struct Selection<'g> {
    call: Call<'g>,
    source: &'g [usize],
    /// The leading axes that the operand and the indices share.
    batch: usize,
    /// The shape of what is selected.
    shape: Shape,
}

impl<'g> Selection<'g> {
    fn of(call: Call<'g>) -> Result<Self> {
        let (x, indices) = (call.ty(call.op.schema().slots[0].name), call.ty("indices"));
        if !indices.dtype.is_integer() {
            return Err(mistake(format!("`indices` is {}, but must hold integers", indices.dtype)));
        }
        let has_batch = matches!(call.op, Op::Gather | Op::GatherNd);
        let batch = if has_batch { call.sizes("batch_dims", 0)?[0] } else { 0 };
        let (source, given) = (x.shape.as_slice(), indices.shape.as_slice());
        let shape = match call.op {
            _ if source.get(..batch).is_none_or(|shared| !given.starts_with(shared)) => None,
            Op::Gather | Op::Scatter => {
                let axis = call.axis(source.len())?;
                (batch <= axis).then(|| [&source[..axis], &given[batch..], &source[axis + 1..]].concat())
            }
            Op::GatherNd | Op::ScatterNd => given
                .split_last()
                .filter(|(depth, outer)| batch <= outer.len() && batch + **depth <= source.len())
                .map(|(depth, outer)| [outer, &source[batch + depth..]].concat()),
            _ => {
                let axis = call.axis(source.len())?;
                let fits = |other: usize| other == axis || given[other] <= source[other];
                (given.len() == source.len() && (0..given.len()).all(fits)).then(|| given.to_vec())
            }
        };
        let shape =
            shape.ok_or_else(|| mistake(format!("`indices` is {indices}, which does not fit {x}")))?;
        Ok(Self { call, source, batch, shape: shape.into() })
    }

    /// The row-major position of each selected element.
    fn offsets(&self, indices: &Array) -> Result<Vec<usize>> {
        let (source, batch, rank) = (self.source, self.batch, indices.shape.len());
        let is_nd = matches!(self.call.op, Op::GatherNd | Op::ScatterNd);
        let axis = if is_nd { batch } else { self.call.axis(source.len())? };
        let resolve = |(at, &index): (usize, &f64)| {
            gathered_position(index, source[if is_nd { axis + at % indices.shape[rank - 1] } else { axis }])
        };
        let positions: Vec<usize> = indices.data.iter().enumerate().map(resolve).collect::<Result<_>>()?;
        let offsets = Array::from_fn(&self.shape, |index| {
            let (named, rest) = match self.call.op {
                Op::Gather | Op::Scatter => {
                    let (own, rest) = index[axis..].split_at(rank - batch);
                    (&positions[offset(&indices.shape, &[&index[..batch], own].concat())..][..1], rest)
                }
                _ if is_nd => {
                    let (depth, (own, rest)) = (indices.shape[rank - 1], index.split_at(rank - 1));
                    (&positions[offset(&indices.shape, own) * depth..][..depth], rest)
                }
                _ => (&positions[offset(&indices.shape, index)..][..1], &index[axis + 1..]),
            };
            offset(source, &index[..axis].iter().chain(named).chain(rest).copied().collect::<Shape>()) as f64
        });
        Ok(offsets.data.into_iter().map(|offset| offset as usize).collect())
    }
}

pub const GATHER: Semantics = Semantics::General {
    infer: |call| Ok(call.ty("x").with_shape(&Selection::of(call)?.shape)),
    reference: |call, inputs, shape| {
        let offsets = Selection::of(call)?.offsets(&inputs[1])?;
        Ok(Array { shape: shape.into(), data: offsets.into_iter().map(|at| inputs[0].data[at]).collect() })
    },
};

fn combination(call: Call<'_>) -> Result<fn(f64, f64) -> f64> {
    let functions: [fn(f64, f64) -> f64; 7] =
        [|_, new| new, |x, y| x + y, |x, y| x - y, |x, y| x * y, |x, y| x / y, max, min];
    Ok(functions[call.choice("mode", &["update", "add", "sub", "mul", "div", "max", "min"])?])
}

/// The type of the operand `into`, once `name` is known to fill `shape` with its kind of element.
fn updated(call: Call<'_>, into: &str, name: &str, shape: &[usize]) -> Result<Type> {
    call.expect_alike(into, call.value(name))?;
    match call.shape(name) {
        found if found == shape => Ok(call.ty(into).clone()),
        found => Err(mistake(format!("`{name}` has the shape {found:?}, but must have {shape:?}"))),
    }
}

pub const SCATTER: Semantics = Semantics::General {
    infer: |call| combination(call).and(updated(call, "data", "updates", &Selection::of(call)?.shape)),
    reference: |call, inputs, _| {
        let (mut result, combine) = (inputs[0].clone(), combination(call)?);
        for (at, &update) in Selection::of(call)?.offsets(&inputs[1])?.into_iter().zip(&inputs[2].data) {
            result.data[at] = combine(result.data[at], update);
        }
        Ok(result)
    },
};

pub const SLICE_UPDATE: Semantics = Semantics::General {
    infer: |call| updated(call, "x", "update", &by_index(call)?[0].shape),
    reference: |call, inputs, shape| {
        let mut result = inputs[0].clone();
        let offsets = by_index(call)?[0].read(&Array::from_fn(shape, |index| offset(shape, index) as f64));
        offsets.data.iter().zip(&inputs[1].data).for_each(|(&at, &update)| result.data[at as usize] = update);
        Ok(result)
    },
};

/// Replaces each line along `axis` by the `length` values that `function` makes of it.
fn map_lines(x: &Array, axis: usize, length: usize, function: impl Fn(&[f64]) -> Vec<f64>) -> Array {
    let (extent, inner) = (x.shape[axis], contiguous_strides(&x.shape)[axis]);
    let mut result = Array { shape: x.shape.clone(), data: vec![0.0; x.data.len() / extent * length] };
    result.shape[axis] = length;
    for (block, out) in x.data.chunks(extent * inner).zip(result.data.chunks_mut(length * inner)) {
        for first in 0..inner {
            let line: Vec<f64> = block[first..].iter().step_by(inner).copied().collect();
            out[first..].iter_mut().step_by(inner).zip(function(&line)).for_each(|(out, value)| *out = value);
        }
    }
    result
}

/// The positions of the first `count` elements in order. Ties keep their order, and NaN is the largest.
fn ranking(line: &[f64], ascending: bool, count: usize) -> Vec<f64> {
    let order = |a: &usize, b: &usize| -> Ordering {
        let (x, y) = (line[*a], line[*b]);
        let order = x.partial_cmp(&y).unwrap_or_else(|| x.is_nan().cmp(&y.is_nan()));
        (if ascending { order } else { order.reverse() }).then(a.cmp(b))
    };
    let mut positions: Vec<usize> = (0..line.len()).collect();
    positions.select_nth_unstable_by(count - 1, order);
    positions[..count].sort_unstable_by(order);
    positions[..count].iter().map(|&position| position as f64).collect()
}

fn index_dtype(call: Call<'_>, name: &str) -> Result<DType> {
    Ok([DType::Int32, DType::Uint16][call.choice(name, &["int32", "uint16"])?])
}

pub const ARG_EXTREME: Semantics = Semantics::General {
    infer: |call| {
        let mut ty = call.ty("x").with_dtype(index_dtype(call, "output_dtype")?);
        let axis = call.axis(ty.rank())?;
        ty.shape[axis] = 1;
        if !call.flag("keep_dims") {
            ty.shape.remove(axis);
        }
        Ok(ty)
    },
    reference: |call, inputs, _| {
        let axis = call.axis(inputs[0].shape.len())?;
        Ok(map_lines(&inputs[0], axis, 1, |line| ranking(line, call.op == Op::ReduceArgmin, 1)))
    },
};

pub const ARGSORT: Semantics = Semantics::General {
    infer: |call| call.axis(call.ty("x").rank()).map(|_| call.ty("x").with_dtype(DType::Int32)),
    reference: |call, inputs, shape| {
        let axis = call.axis(shape.len())?;
        Ok(map_lines(&inputs[0], axis, shape[axis], |line| ranking(line, call.flag("ascending"), line.len())))
    },
};

/// The axis, and how many of its positions `topk` keeps.
fn top(call: Call<'_>) -> Result<(usize, usize)> {
    let axis = call.axis(call.ty("x").rank())?;
    match (call.sizes("k", 1)?[0], call.shape("x")[axis]) {
        (k, extent) if k > extent => Err(mistake(format!("`k` is {k}, but axis {axis} has {extent}"))),
        (k, _) => Ok((axis, k)),
    }
}

pub const TOPK: Semantics = Semantics::Several {
    infer: |call| {
        let (mut values, (axis, k)) = (call.numeric("x")?.clone(), top(call)?);
        values.shape[axis] = k;
        let indices = values.with_dtype(index_dtype(call, "output_indices_dtype")?);
        Ok(if call.flag("return_indices") { vec![values, indices] } else { vec![values] })
    },
    reference: |call, inputs| {
        let (axis, k) = top(call)?;
        let best = |line: &[f64]| ranking(line, call.flag("ascending"), k);
        let values =
            map_lines(&inputs[0], axis, k, |line| best(line).iter().map(|&at| line[at as usize]).collect());
        let indices = call.flag("return_indices").then(|| map_lines(&inputs[0], axis, k, best));
        Ok([values].into_iter().chain(indices).collect())
    },
};

pub const CUMSUM: Semantics = Semantics::General {
    infer: |call| call.axis(call.ty("x").rank()).and_then(|_| call.numeric("x").cloned()),
    reference: |call, inputs, shape| {
        let (axis, reverse, exclusive) =
            (call.axis(shape.len())?, call.flag("reverse"), call.flag("exclusive"));
        Ok(map_lines(&inputs[0], axis, shape[axis], |line| {
            let (mut sums, mut sum) = (vec![0.0; line.len()], 0.0);
            for at in (0..line.len()).map(|at| if reverse { line.len() - 1 - at } else { at }) {
                sums[at] = if exclusive { sum } else { sum + line[at] };
                sum += line[at];
            }
            sums
        }))
    },
};
