"""Functions that rearrange, join and split arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .tape import Shape, refusal
from .tracer import RULES, Tracer, axis_of, probe, promoted, record, rule, traced


def _in_shape(x: Tracer, shape: Shape) -> Tracer:
    if shape == x.shape:
        return x
    return (
        record("reshape", shape, x.dtype, x=x, shape=shape) if shape else record("squeeze", (), x.dtype, x=x)
    )


@rule(np.reshape)
def reshape(a: Tracer, shape: Any, order: str = "C") -> Tracer:
    if order != "C":
        raise refusal(f"a reshape with `order={order!r}`", "transpose first")
    return _in_shape(a, probe(a).reshape(shape).shape)


@rule(np.ravel, "flatten")
def ravel(a: Tracer, order: str = "C") -> Tracer:
    return reshape(a, -1, order)


@rule(np.squeeze)
def squeeze(a: Tracer, axis: Any = None) -> Tracer:
    return _in_shape(a, probe(a).squeeze(axis).shape)


@rule(np.expand_dims)
def expand_dims(a: Tracer, axis: Any) -> Tracer:
    return _in_shape(a, np.expand_dims(probe(a), axis).shape)


def _reordering(function: Callable[..., Any]) -> Callable[..., Tracer]:
    def reordered(a: Tracer, *args: Any, **keywords: Any) -> Tracer:
        # Each axis of this array is as long as its number, so the result's shape is the permutation.
        perm = function(np.empty(tuple(range(a.ndim))), *args, **keywords).shape
        if perm == tuple(range(a.ndim)):
            return a
        return record("transpose", tuple(a.shape[axis] for axis in perm), a.dtype, x=a, perm=perm)

    return reordered


RULES.update({function: _reordering(function) for function in (np.transpose, np.swapaxes, np.moveaxis)})


@rule(np.tile)
def tile(A: Any, reps: Any) -> Tracer:
    x, counts = traced(A), tuple(np.atleast_1d(reps).tolist())
    if any(not isinstance(count, int) or count < 0 for count in counts):
        raise ValueError(f"np.tile needs whole counts from 0 up, not {reps}")
    x, counts = _in_shape(x, (1,) * (len(counts) - x.ndim) + x.shape), (1,) * (x.ndim - len(counts)) + counts
    shape = tuple(extent * count for extent, count in zip(x.shape, counts, strict=True))
    return x if shape == x.shape else record("tile", shape, x.dtype, x=x, reps=counts)


@rule(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tracer:
    x = traced(array)
    target = np.broadcast_to(probe(x), shape).shape
    padded = (1,) * (len(target) - x.ndim) + x.shape
    return tile(x, [full // own for full, own in zip(target, padded, strict=True)])


@rule(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Tracer, ...]:
    arrays = [traced(array) for array in args]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(broadcast_to(array, shape) for array in arrays)


@rule(np.repeat)
def repeat(a: Tracer, repeats: Any, axis: int | None = None) -> Tracer:
    if np.ndim(repeats):
        raise refusal("np.repeat with several counts", "index with np.repeat(np.arange(n), counts)")
    x = ravel(a) if axis is None else a
    at = axis_of(axis or 0, x.ndim)
    copies = tile(expand_dims(x, at + 1), (repeats,) + (1,) * (x.ndim - at - 1))
    return reshape(copies, (*x.shape[:at], -1, *x.shape[at + 1 :]))


@rule(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0) -> Tracer:
    parts = promoted(*(ravel(traced(part)) if axis is None else part for part in arrays))
    at, first = axis_of(axis or 0, parts[0].ndim), parts[0]
    before, after = first.shape[:at], first.shape[at + 1 :]
    if any(
        (part.ndim, part.shape[:at], part.shape[at + 1 :]) != (first.ndim, before, after) for part in parts
    ):
        raise ValueError(f"the shapes {[part.shape for part in parts]} cannot be joined along axis {at}")
    shape = (*before, sum(part.shape[at] for part in parts), *after)
    return first if len(parts) == 1 else record("concat", shape, first.dtype, values=parts, axis=at)


@rule(np.stack)
def stack(arrays: Any, axis: int = 0) -> Tracer:
    return concatenate([expand_dims(traced(part), axis) for part in arrays], axis)


@rule(np.hstack)
def hstack(tup: Any) -> Tracer:
    parts = [_in_shape(part, part.shape or (1,)) for part in map(traced, tup)]
    return concatenate(parts, min(1, parts[0].ndim - 1))


@rule(np.vstack)
def vstack(tup: Any) -> Tracer:
    return concatenate([_in_shape(part, (1,) * (2 - part.ndim) + part.shape) for part in map(traced, tup)])


def _splitting(function: Callable[..., Any]) -> Callable[..., list[Tracer]]:
    def split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
        at = axis_of(axis, ary.ndim)
        runs = function(np.arange(ary.shape[at]), indices_or_sections)
        cuts = [slice(run[0], run[-1] + 1) if len(run) else slice(0) for run in runs]
        return [ary[(*[slice(None)] * at, cut)] for cut in cuts]

    return split


RULES.update({function: _splitting(function) for function in (np.split, np.array_split)})


@rule(np.flip)
def flip(m: Tracer, axis: Any = None) -> Any:
    given = range(m.ndim) if axis is None else np.atleast_1d(axis)
    axes = {axis_of(one, m.ndim) for one in given}
    return m[tuple(slice(None, None, -1 if at in axes else 1) for at in range(m.ndim))]


@rule(np.pad)
def pad(array: Tracer, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tracer:
    if mode != "constant" or np.ndim(constant_values):
        raise refusal(f"np.pad with `mode={mode!r}` or several values", "pad with one constant")
    for axis, widths in enumerate(np.broadcast_to(pad_width, (array.ndim, 2)).tolist()):
        shapes = [(*array.shape[:axis], width, *array.shape[axis + 1 :]) for width in widths]
        before, after = (np.full(shape, constant_values, array.dtype) for shape in shapes)
        array = concatenate([part for part in (before, array, after) if part.size], axis)
    return array


def _triangle(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, k=0: np.where(function(np.ones(m.shape[-2:], bool), k), m, np.zeros((), m.dtype))


RULES.update({function: _triangle(function) for function in (np.tril, np.triu)})


@rule(np.full_like)
def full_like(a: Tracer, fill_value: Any, dtype: Any = None) -> Tracer:
    return broadcast_to(RULES["astype"](fill_value, a.dtype if dtype is None else dtype), a.shape)


RULES[np.zeros_like] = lambda a, dtype=None: full_like(a, 0, dtype)
RULES[np.ones_like] = lambda a, dtype=None: full_like(a, 1, dtype)
RULES[np.shape] = lambda a: a.shape
RULES[np.ndim] = lambda a: a.ndim
RULES[np.size] = lambda a, axis=None: np.size(probe(a), axis)
