"""The stand-in for an array. It has numpy's shape and type, and records what is done to it."""

import inspect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from ..errors import InvalidInputError, UnsupportedError
from .tape import ACTIVE, Array, Node, Shape, Tape, refusal, storage

Rule = TypeVar("Rule", bound=Callable[..., Any])

# By numpy's function or ufunc, or by the name of a method that numpy lacks.
RULES: dict[Any, Callable[..., Any]] = {}

_LISTED = "docs/python-jit.md lists what it can"
_NEW_ARRAY = "make a new array, as in `x = x + y` or with np.where"
_FUNCTION_METHODS = [
    "all",
    "any",
    "argmax",
    "argmin",
    "clip",
    "cumsum",
    "dot",
    "max",
    "mean",
    "min",
    "prod",
    "ravel",
    "repeat",
    "round",
    "squeeze",
    "std",
    "sum",
    "swapaxes",
    "take",
    "var",
]


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


def rule(*keys: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register


class Tracer(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("dtype", "position", "shape", "tape")

    def __init__(self, tape: Tape, position: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.tape, self.position, self.shape, self.dtype = tape, position, shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return _apply(np.reshape, "reshape", (self, shape[0] if len(shape) == 1 else shape), keywords)

    def transpose(self, *axes: Any) -> Any:
        return RULES[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def __getattr__(self, name: str) -> Any:
        key = getattr(np, name) if name in _FUNCTION_METHODS else name
        if key not in RULES:
            raise UnsupportedAttributeError(f"jit cannot trace the attribute `{name}`", f"{_LISTED}")
        return lambda *args, **keywords: _apply(key, name, (self, *args), keywords)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        name = f"np.{ufunc.__name__}"
        if method != "__call__":
            raise refusal(f"{name}.{method}", _LISTED)
        if "out" in keywords:
            raise refusal(f"an in-place {name}, such as `+=` or `out=`", _NEW_ARRAY)
        return _apply(ufunc, name, args, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
        return _apply(function, name, args, keywords)

    def _updated(self, ufunc: np.ufunc, other: Any) -> Any:
        # A reduction gives a numpy scalar, and `total += x` on one makes a new value.
        if self.shape or self.position in self.tape.data:
            return self.__array_ufunc__(ufunc, "__call__", self, other, out=self)
        return ufunc(self, other)

    def __iadd__(self, other: Any) -> Any:
        return self._updated(np.add, other)

    def __isub__(self, other: Any) -> Any:
        return self._updated(np.subtract, other)

    def __imul__(self, other: Any) -> Any:
        return self._updated(np.multiply, other)

    def __itruediv__(self, other: Any) -> Any:
        return self._updated(np.divide, other)

    def __getitem__(self, index: Any) -> Any:
        return RULES[operator.getitem](self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise refusal("an in-place write, `x[...] = y`", _NEW_ARRAY)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> NoReturn:
        position_of(self)
        raise refusal("a Python branch on an array's contents", "use np.where, np.maximum or `&` and `|`")

    def _contents(self, *args: Any, **keywords: Any) -> NoReturn:
        position_of(self)
        raise refusal(
            "a use of an array's contents, as in float(x), np.asarray(x) or table[x]",
            "return the array and use it outside, join arrays with np.stack, or make the table an argument",
        )

    __array__ = __float__ = __int__ = __index__ = __complex__ = item = tolist = _contents

    def __copy__(self) -> "Tracer":
        return self

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"


def _apply(key: Any, name: str, args: Any, keywords: dict[str, Any]) -> Any:
    if key not in RULES:
        raise refusal(name, _LISTED)
    try:
        return RULES[key](*args, **keywords)
    except TypeError:
        try:
            inspect.signature(RULES[key]).bind(*args, **keywords)
        except TypeError as mismatch:
            raise refusal(f"{name} with these arguments", str(mismatch)) from None
        raise


def _escaped() -> InvalidInputError:
    return InvalidInputError(
        "a traced array escaped from the call or thread that made it", "return it instead of storing it"
    )


def active_tape() -> Tape:
    tape = ACTIVE.get()
    if tape is None:
        raise _escaped()
    return tape


def position_of(x: Tracer) -> int:
    if x.tape is not ACTIVE.get():
        raise _escaped()
    return x.position


def plain_array(value: Any) -> Array:
    if isinstance(value, np.matrix) or (isinstance(value, np.ndarray) and hasattr(value, "mask")):
        raise refusal(f"a {type(value).__name__}, whose operators differ", "use a plain array")
    return np.asarray(value)


def traced(value: Any, op: str = "captured") -> Tracer:
    if isinstance(value, Tracer):
        return value
    tape, array = active_tape(), plain_array(value)
    return Tracer(tape, tape.add_data(op, array), array.shape, array.dtype.newbyteorder("="))


def record(op: str, result_shape: Shape, result_dtype: Any, /, **operands: Any) -> Tracer:
    """Adds an op. An operand is a tracer, a list of them, or a setting that can be hashed."""
    if 0 in result_shape:
        raise refusal(f"an empty array of shape {result_shape}", "handle that case outside the function")
    values: list[tuple[str, int | tuple[int, ...]]] = []
    settings = []
    for name, operand in operands.items():
        if isinstance(operand, Tracer):
            values.append((name, position_of(operand)))
        elif isinstance(operand, list):
            values.append((name, tuple(map(position_of, operand))))
        else:
            settings.append((name, operand))
    tape = active_tape()
    return Tracer(
        tape, tape.add(Node(op, tuple(values), tuple(settings))), result_shape, np.dtype(result_dtype)
    )


def in_range(x: Tracer, source: str) -> Tracer:
    """Has each run check an integer result, which has 64 bits here and may have fewer in numpy."""
    if x.dtype.kind in "iu":
        x.tape.integers.append((x.position, source, x.dtype))
    return x


@rule("astype")
def cast(value: Any, dtype: Any, *, copy: bool = True) -> Tracer:
    dtype = np.dtype(dtype)
    if not isinstance(value, Tracer):
        return traced(np.asarray(plain_array(value) if isinstance(value, np.ndarray) else value, dtype))
    if value.dtype == dtype:
        return value
    if storage(dtype) == storage(value.dtype):
        result = Tracer(value.tape, value.position, value.shape, dtype)
    elif dtype.kind == "b":
        result = record("not_equal", value.shape, dtype, x=value, y=cast(0, value.dtype))
    else:
        target = "fp32" if dtype.kind == "f" else "int64"
        result = record("cast", value.shape, dtype, x=value, dtype=target)
    return result if np.can_cast(value.dtype, dtype) else in_range(result, "the result of astype")


def promoted(*values: Any) -> list[Tracer]:
    """The values in their common type. Python's numbers adapt to the arrays, as in numpy."""
    given = [value if type(value) in (int, float) else traced(value) for value in values]
    dtype = np.result_type(*(value.dtype if isinstance(value, Tracer) else value for value in given))
    return [cast(value, dtype) for value in given]


def probe(x: Tracer) -> Array:
    """An array in the shape of `x`, on which numpy works out shapes and raises its own errors."""
    return np.empty(x.shape, bool)


def axis_of(axis: Any, ndim: int) -> int:
    index = operator.index(axis)
    if not -ndim <= index < ndim:
        raise np.exceptions.AxisError(index, ndim)
    return index % ndim
