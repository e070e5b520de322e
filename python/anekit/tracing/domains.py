"""The engine has no NaN: it gives `log(-1)` as 0. These checks find the runs in which that happened."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .tape import Array, Node


class Sign(IntEnum):
    UNKNOWN = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


_NEVER_NEGATIVE = {"square", "abs", "relu", "exp", "exp2", "sigmoid", "softmax", "softplus", "reduce_l2_norm"}
_KEEP_SIGN = {"sqrt", "identity", "reshape", "transpose", "tile", "reduce_sum", "reduce_mean", "reduce_max"}


class Check(NamedTuple):
    """A reduction of one operand, and the results that are outside the op's domain."""

    op: str
    operand: int

    def add_to(self, graph: _native.Graph, value: int) -> int:
        if self.op not in ("log", "sqrt", "pow"):
            value = graph.op("abs", {"x": ("value", value)})[0]
        reduction = "reduce_max" if self.op in ("asin", "acos", "atanh") else "reduce_min"
        return graph.op(reduction, {"x": ("value", value)})[0] if graph.shape(value) else value

    def fails(self, extreme: Array) -> bool:
        if self.op in ("asin", "acos", "atanh"):
            return bool(extreme >= 1 if self.op == "atanh" else extreme > 1)
        return bool(extreme < 0 if self.op in ("sqrt", "pow") else extreme <= 0)


def checks(nodes: list[Node], live: Iterable[int], constants: dict[int, Array]) -> list[Check]:
    """Operands whose sign is known get none, which leaves norms for the compiler to fuse."""
    signs: dict[int, Sign] = {}
    found = []
    for at in live:
        op, values = nodes[at].op, dict[str, Any](nodes[at].values)
        signs[at] = _sign_of_constant(constants[at]) if at in constants else _sign(op, values, signs)
        if op in ("real_div", "floor_div", "mod"):
            divisor = constants.get(values["y"])
            if signs[values["y"]] < Sign.POSITIVE and (divisor is None or not divisor.all()):
                found.append(Check(op, values["y"]))
        elif op in ("log", "sqrt", "pow"):
            exponent = constants.get(values.get("y", -1))
            is_whole = exponent is not None and np.array_equal(exponent, exponent.round())
            if not is_whole and signs[values["x"]] < (Sign.POSITIVE if op == "log" else Sign.NOT_NEGATIVE):
                found.append(Check(op, values["x"]))
        elif op in ("asin", "acos", "atanh"):
            found.append(Check(op, values["x"]))
    return list(dict.fromkeys(found))


def _sign_of_constant(constant: Array) -> Sign:
    least = constant.min()
    return Sign.POSITIVE if least > 0 else Sign.NOT_NEGATIVE if least == 0 else Sign.UNKNOWN


def _sign(op: str, values: dict[str, Any], signs: dict[int, Sign]) -> Sign:
    if op in _NEVER_NEGATIVE or (op == "mul" and values["x"] == values["y"]):
        return Sign.NOT_NEGATIVE
    if op in _KEEP_SIGN:
        return signs[values["x"]]
    if op in ("add", "mul", "real_div", "maximum"):
        low, high = sorted((signs[values["x"]], signs[values["y"]]))
        return high if op == "maximum" or (op == "add" and low) else low
    return Sign.UNKNOWN
