"""Sums, extremes and statistics along axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .elementwise import floating
from .layout import reshape
from .tape import Shape, refusal
from .tracer import RULES, Tracer, axis_of, cast, in_range, record, rule


def _axes(x: Tracer, axis: Any) -> Shape:
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = tuple(sorted(axis_of(one, x.ndim) for one in given))
    if len(set(axes)) < len(axes):
        raise ValueError(f"the axes {axis} name one twice")
    return axes


def _without(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if at in axes else extent for at, extent in enumerate(shape) if keepdims or at not in axes)


def _reduced(op: str, x: Tracer, axis: Any, keepdims: bool) -> Tracer:
    axes = _axes(x, axis)
    if not axes:
        return x
    return record(op, _without(x.shape, axes, keepdims), x.dtype, x=x, axes=axes, keep_dims=bool(keepdims))


def _summable(x: Tracer, dtype: Any) -> Tracer:
    if dtype is not None and np.dtype(dtype).kind == "b":
        raise refusal("a sum or product with `dtype=bool`", "use np.any or np.all")
    widened = {"b": np.int_, "i": np.int_, "u": np.uint}.get(x.dtype.kind, x.dtype)
    return cast(x, widened if dtype is None else dtype)


@rule(np.sum)
def sum_(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    return in_range(_reduced("reduce_sum", _summable(a, dtype), axis, keepdims), "the result of np.sum")


@rule(np.prod)
def prod(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    return in_range(_reduced("reduce_prod", _summable(a, dtype), axis, keepdims), "the result of np.prod")


@rule(np.cumsum)
def cumsum(a: Tracer, axis: int | None = None, dtype: Any = None) -> Tracer:
    x = _summable(reshape(a, -1) if axis is None else a, dtype)
    sums = record("cumsum", x.shape, x.dtype, x=x, axis=axis_of(axis or 0, x.ndim))
    return in_range(sums, "the result of np.cumsum")


@rule(np.mean)
def mean(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    x = floating(a) if dtype is None else cast(a, dtype)
    if x.dtype.kind != "f":
        raise refusal(f"np.mean with `dtype={x.dtype}`", "leave it out")
    return _reduced("reduce_mean", x, axis, keepdims)


@rule(np.var)
def var(a: Tracer, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    spread = mean(np.square(a - mean(a, axis, keepdims=True)), axis, keepdims=keepdims)
    count = math.prod(a.shape[at] for at in _axes(a, axis))
    if ddof >= count:
        raise refusal(f"a variance of {count} elements with `ddof={ddof}`", "lower it")
    return spread * float(count / (count - ddof)) if ddof else spread


@rule(np.std)
def std(a: Tracer, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


@rule(np.linalg.norm)
def norm(x: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tracer:
    ops = {1: "reduce_l1_norm", 2: "reduce_l2_norm"} if len(_axes(x, axis)) == 1 else {}
    if ord is not None and ord not in ops:
        raise refusal(f"np.linalg.norm with `ord={ord!r}`", "leave it out, or use 1 or 2 along one axis")
    return _reduced(ops.get(ord, "reduce_l2_norm"), floating(x if x.shape else abs(x)), axis, keepdims)


@rule("logsumexp")
def logsumexp(x: Tracer, axis: Any = -1, *, keepdims: bool = False) -> Tracer:
    return _reduced("reduce_log_sum_exp", floating(x), axis, keepdims)


def _ordered(x: Tracer) -> Tracer:
    return cast(x, np.int32) if x.dtype.kind == "b" else x


def _extreme(op: str, dtype: Any = None) -> Callable[..., Tracer]:
    def extreme(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        x = cast(a, dtype or a.dtype)
        return cast(_reduced(op, _ordered(x), axis, keepdims), x.dtype)

    return extreme


def _position(op: str) -> Callable[..., Tracer]:
    def position(a: Tracer, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
        x = _ordered(reshape(a, -1) if axis is None else a)
        along = axis_of(axis or 0, x.ndim)
        found = record(op, _without(x.shape, (along,), False), np.intp, x=x, axis=along)
        return reshape(in_range(found, "a position"), _without(a.shape, _axes(a, axis), keepdims))

    return position


RULES[np.max] = RULES[np.amax] = _extreme("reduce_max")
RULES[np.min] = RULES[np.amin] = _extreme("reduce_min")
RULES[np.any], RULES[np.all] = _extreme("reduce_max", bool), _extreme("reduce_min", bool)
RULES[np.argmax], RULES[np.argmin] = _position("reduce_argmax"), _position("reduce_argmin")
