"""Slices, and lookups by arrays of integers."""

import operator
from typing import Any

import numpy as np

from .layout import broadcast_arrays, broadcast_to, ravel, reshape, stack
from .tape import refusal
from .tracer import Tracer, axis_of, probe, record, rule, traced


def _is_array(entry: Any) -> bool:
    return isinstance(entry, (Tracer, np.ndarray, list, tuple, range, bool, np.bool_))


def _indices(entry: Any) -> Tracer:
    indices = traced(entry)
    if indices.dtype.kind == "b":
        raise refusal("an index of booleans, since shapes are fixed", "use np.where(mask, x, 0)")
    if indices.dtype.kind == "f":
        raise IndexError(f"an index must hold integers, not {indices.dtype}")
    return indices


@rule(operator.getitem)
def getitem(x: Tracer, index: Any) -> Tracer:
    entries = index if isinstance(index, tuple) else (index,)
    if any(map(_is_array, entries)):
        return _looked_up(x, entries)
    shape = probe(x)[index].shape
    windows = []
    for entry, extent in zip(_one_per_axis(x, entries), x.shape, strict=True):
        picked = range(extent)[entry]
        windows.append(picked if isinstance(picked, range) else range(picked, picked + 1))
    return reshape(_sliced(x, windows), shape)


def _one_per_axis(x: Tracer, entries: tuple[Any, ...]) -> list[Any]:
    given = [entry for entry in entries if entry is not None]
    gap = next((at for at, entry in enumerate(given) if entry is Ellipsis), len(given))
    before, after = given[:gap], given[gap + 1 :]
    if len(before) + len(after) > x.ndim:
        raise IndexError(f"too many indices for the shape {x.shape}")
    return before + [slice(None)] * (x.ndim - len(before) - len(after)) + after


def _sliced(x: Tracer, windows: list[range]) -> Tracer:
    if windows == [range(extent) for extent in x.shape]:
        return x
    return record(
        "slice_by_index",
        tuple(map(len, windows)),
        x.dtype,
        x=x,
        begin=tuple(window.start for window in windows),
        end=tuple(max(window.stop, 0) for window in windows),
        stride=tuple(window.step for window in windows),
        # A reversed slice that takes position 0 has no end to name.
        end_mask=tuple(window.stop < 0 for window in windows),
    )


def _looked_up(x: Tracer, entries: tuple[Any, ...]) -> Tracer:
    """One array among slices, as in `x[:, ids]`, or arrays for the first axes, as in `x[rows, ids]`."""
    arrays = [at for at, entry in enumerate(entries) if not (isinstance(entry, slice) or entry is Ellipsis)]
    if any(entry is None for entry in entries) or (len(arrays) > 1 and arrays[-1] >= len(arrays)):
        raise refusal("this mix of arrays and other indices", "index in two steps")
    indices = [_indices(entries[at]) for at in arrays]
    x = getitem(x, tuple(slice(None) if at in arrays else entry for at, entry in enumerate(entries)))
    if len(indices) == 1:
        is_after_gap = any(entry is Ellipsis for entry in entries[: arrays[0]])
        return take(x, indices[0], arrays[0] - len(entries) if is_after_gap else arrays[0])
    rows = stack(broadcast_arrays(*indices), -1)
    return record("gather_nd", rows.shape[:-1] + x.shape[len(indices) :], x.dtype, x=x, indices=rows)


@rule(np.take)
def take(a: Tracer, indices: Any, axis: int | None = None) -> Tracer:
    x, positions = (ravel(a) if axis is None else a), _indices(indices)
    at = axis_of(axis or 0, x.ndim)
    shape = x.shape[:at] + positions.shape + x.shape[at + 1 :]
    return record("gather", shape, x.dtype, x=x, indices=positions, axis=at)


@rule(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tracer:
    x, positions = (ravel(traced(arr)) if axis is None else traced(arr)), _indices(indices)
    if x.ndim != positions.ndim:
        raise ValueError(f"the indices have the shape {positions.shape}, but need {x.ndim} axes")
    at = axis_of(axis or 0, x.ndim)
    before = np.broadcast_shapes(x.shape[:at], positions.shape[:at])
    after = np.broadcast_shapes(x.shape[at + 1 :], positions.shape[at + 1 :])
    x, positions = (broadcast_to(part, (*before, part.shape[at], *after)) for part in (x, positions))
    return record("gather_along_axis", positions.shape, x.dtype, x=x, indices=positions, axis=at)
