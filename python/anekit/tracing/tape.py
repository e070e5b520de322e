"""What one call of a function did. Calls whose nodes are equal share a compiled program."""

from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidInputError, UnsupportedError

Array = NDArray[Any]
Shape = tuple[int, ...]

_STORAGE = {"f": "float32", "i": "int64", "u": "int64", "b": "bool"}


class Node(NamedTuple):
    """An op of docs/ops.md, or `argument`, `captured`, `gradients` or `gradient`."""

    op: str
    # Operands by name: the position of an earlier node, or several.
    values: tuple[tuple[str, int | tuple[int, ...]], ...]
    settings: tuple[tuple[str, Any], ...]


class Tape:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # The contents of `argument` and `captured` nodes.
        self.data: dict[int, Array] = {}
        # Integer results that could leave their range, with the op's name and numpy's type.
        self.integers: list[tuple[int, str, np.dtype[Any]]] = []

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def add_data(self, op: str, array: Array) -> int:
        data = stored(array)
        position = self.add(Node(op, (), (("dtype", storage(array.dtype)), ("shape", data.shape))))
        self.data[position] = data
        return position


ACTIVE: ContextVar[Tape | None] = ContextVar("anekit_tape", default=None)


def refusal(what: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"jit cannot trace {what}", remedy)


def storage(dtype: np.dtype[Any]) -> str:
    """The type that stands for one of numpy's in a graph."""
    if dtype.kind not in _STORAGE:
        raise refusal(f"values of type {dtype}", "use floats, integers or booleans")
    return _STORAGE[dtype.kind]


def stored(array: Array) -> Array:
    """A copy in its graph type. The function may go on to change the original."""
    target = storage(array.dtype)
    if array.size == 0:
        raise refusal(f"an empty array of shape {array.shape}", "handle that case outside the function")
    if target == "int64":
        check_integers(array, "an array", array.dtype)
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.array(array, dtype=target, order="C")
    except FloatingPointError:
        raise InvalidInputError("an array holds a number beyond float32's range", "scale it down") from None


def check_integers(array: Array, source: str, dtype: np.dtype[Any]) -> None:
    limits = np.iinfo(dtype)
    low, high = limits.min, min(limits.max, np.iinfo(np.int64).max)
    if int(array.min()) < low or int(array.max()) > high:
        raise InvalidInputError(
            f"{source} has an integer outside {low} to {high}, the range of {dtype} under jit", "use floats"
        )
