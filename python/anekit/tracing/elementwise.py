"""Ufuncs, choices and activations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .tape import refusal
from .tracer import RULES, Tracer, axis_of, cast, in_range, promoted, record, rule, traced

_UNARY: dict[np.ufunc, str] = {
    np.absolute: "abs", np.fabs: "abs", np.sign: "sign", np.square: "square", np.sqrt: "sqrt",
    np.exp: "exp", np.exp2: "exp2", np.floor: "floor", np.ceil: "ceil",
    np.sin: "sin", np.cos: "cos", np.tan: "tan", np.arcsin: "asin", np.arccos: "acos", np.arctan: "atan",
    np.sinh: "sinh", np.cosh: "cosh", np.tanh: "tanh", np.arctanh: "atanh", np.positive: "identity",
}  # fmt: skip
_BINARY: dict[np.ufunc, str] = {
    np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "real_div",
    np.floor_divide: "floor_div", np.remainder: "mod", np.maximum: "maximum", np.minimum: "minimum",
}  # fmt: skip
_COMPARISONS: dict[np.ufunc, str] = {
    np.less: "less", np.less_equal: "less_equal", np.greater: "greater", np.greater_equal: "greater_equal",
    np.equal: "equal", np.not_equal: "not_equal",
}  # fmt: skip
_LOGICAL = {np.logical_and: "logical_and", np.logical_or: "logical_or", np.logical_xor: "logical_xor"}
# What these do to booleans. On integers, the bitwise ones are refused.
_ON_BOOLEANS: dict[np.ufunc, np.ufunc] = {
    np.add: np.logical_or, np.maximum: np.logical_or, np.bitwise_or: np.logical_or,
    np.multiply: np.logical_and, np.minimum: np.logical_and, np.bitwise_and: np.logical_and,
    np.bitwise_xor: np.logical_xor, np.invert: np.logical_not,
}  # fmt: skip


def _loop_types(ufunc: np.ufunc, args: tuple[Any, ...]) -> tuple[np.dtype[Any], ...]:
    """The types that numpy converts the operands to, then the result's."""

    def given(value: Any) -> Any:
        if type(value) in (int, float):
            return type(value)
        return value.dtype if isinstance(value, Tracer) else np.asarray(value).dtype

    types: tuple[np.dtype[Any], ...] = ufunc.resolve_dtypes((*map(given, args), None))
    return types


def _register(ufunc: np.ufunc, build: Callable[..., Any] | None, kinds: str = "fiu") -> None:
    def apply(*args: Any) -> Any:
        *types, result = _loop_types(ufunc, args)
        if result.kind == "b" and ufunc in _ON_BOOLEANS:
            return _ON_BOOLEANS[ufunc](*args)
        if build is None or types[0].kind not in kinds:
            raise refusal(f"np.{ufunc.__name__} of {types[0]}", "convert with astype first")
        return in_range(build(*map(cast, args, types)), f"the result of np.{ufunc.__name__}")

    RULES[ufunc] = apply


def unary(op: str, x: Tracer, **settings: Any) -> Tracer:
    return record(op, x.shape, x.dtype, x=x, **settings)


def binary(op: str, x: Tracer, y: Tracer, dtype: Any = None) -> Tracer:
    shape = x.shape if x.shape == y.shape or not y.shape else np.broadcast_shapes(x.shape, y.shape)
    return record(op, shape, x.dtype if dtype is None else dtype, x=x, y=y)


def _compared(op: str, x: Tracer, y: Tracer) -> Tracer:
    if x.dtype.kind == "b":
        x, y = cast(x, np.int32), cast(y, np.int32)
    return binary(op, x, y, bool)


def _arithmetic(op: str, x: Tracer, y: Tracer) -> Tracer:
    if op in ("floor_div", "mod") and x.dtype.kind != "f":
        # numpy gives 0 for an integer divided by 0.
        is_zero = _compared("equal", y, cast(0, y.dtype))
        return where(is_zero, 0, binary(op, x, where(is_zero, 1, y)))
    return binary(op, x, y)


def _log(x: Tracer) -> Any:
    return unary("log", x, epsilon=0.0)


def _round_to_even(x: Any) -> Any:
    away = unary("round", x)
    return where(abs(x - away) == 0.5, unary("round", x * 0.5) * 2, away)


def _logaddexp(x: Any, y: Any) -> Any:
    return np.stack(np.broadcast_arrays(x, y), axis=-1).logsumexp(-1)  # type: ignore[attr-defined]


def _register_all() -> None:
    def bound(build: Callable[..., Tracer], op: str) -> Callable[..., Tracer]:
        return lambda *args: build(op, *args)

    def logical(op: str) -> Callable[..., Tracer]:
        return lambda x, y: binary(op, cast(x, bool), cast(y, bool))

    for ufunc, op in _UNARY.items():
        _register(ufunc, bound(unary, op))
    for ufunc, op in _BINARY.items():
        _register(ufunc, bound(_arithmetic, op))
    for ufunc, op in _COMPARISONS.items():
        _register(ufunc, bound(_compared, op), "fiub")
    RULES.update({ufunc: logical(op) for ufunc, op in _LOGICAL.items()})
    RULES[np.logical_not] = lambda x: unary("logical_not", cast(x, bool))
    for bitwise in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert):
        _register(bitwise, None)
    _register(np.negative, lambda x: x * -1, "fi")
    _register(np.reciprocal, lambda x: 1 / x, "f")
    _register(np.log, _log)
    _register(np.log2, lambda x: _log(x) * (1 / math.log(2)))
    _register(np.log10, lambda x: _log(x) * (1 / math.log(10)))
    _register(np.logaddexp, _logaddexp)
    _register(np.rint, _round_to_even, "f")


_register_all()


@rule(np.power)
def power(base: Any, exponent: Any) -> Any:
    dtype = _loop_types(np.power, (base, exponent))[-1]
    x: Any = cast(base, dtype)
    # Products are more exact than the chip's `pow`, and can be scaled.
    if type(exponent) in (int, float) and exponent in (1, 2, 3, 4):
        return x if exponent == 1 else np.square(x) if exponent == 2 else power(x, exponent - 1) * x
    if dtype.kind != "f":
        raise refusal("np.power of integers, but for the exponents 1 to 4", "convert with astype first")
    if type(exponent) is float and exponent == 0.5:
        return unary("sqrt", x)
    return binary("pow", x, cast(exponent, dtype))


@rule(np.where)
def where(condition: Any, x: Any, y: Any, /) -> Tracer:
    cond, (a, b) = cast(condition, bool), promoted(x, y)
    return record("select", np.broadcast_shapes(cond.shape, a.shape, b.shape), a.dtype, cond=cond, a=a, b=b)


@rule(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    raised = a if low is None else np.maximum(a, low)
    return raised if high is None else np.minimum(raised, high)


@rule(np.round, np.around)
def round_(a: Tracer, decimals: int = 0) -> Any:
    if decimals:
        raise refusal("np.round with `decimals`", "multiply before rounding, and divide after")
    return _round_to_even(a) if a.dtype.kind == "f" else a


def floating(x: Tracer) -> Tracer:
    return x if x.dtype.kind == "f" else cast(x, np.float64)


def _activation(op: str) -> Callable[[Tracer], Tracer]:
    return lambda x: unary(op, floating(x))


RULES.update({op: _activation(op) for op in ("gelu", "sigmoid", "silu", "softplus")})


@rule("relu")
def relu(x: Tracer) -> Any:
    return unary("relu", x) if x.dtype.kind == "f" else np.maximum(x, 0)


@rule("softmax")
def softmax(x: Tracer, axis: int = -1) -> Tracer:
    return unary("softmax", floating(x), axis=axis_of(axis, x.ndim))


@rule("log_softmax")
def log_softmax(x: Any, axis: int = -1) -> Any:
    # Through `max`, the top entry's gradient becomes the sum of the others. As `1 - p` it would round to 0.
    shifted = floating(x) - x.max(axis, keepdims=True)
    return shifted - shifted.logsumexp(axis, keepdims=True)


@rule("copy", np.copy)
def copy(a: Any) -> Tracer:
    return traced(a)
