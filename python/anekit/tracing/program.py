"""A tape as a compiled model."""

import threading
import warnings
from typing import Any

import numpy as np

from .. import _native
from ..model import Model
from .tape import Array, Node, Tape


class Program:
    """Captured values are constants, which suit the chip best. One that changes becomes an input."""

    def __init__(self, tape: Tape, results: tuple[int, ...], device: str) -> None:
        self._device = device
        self._nodes = tape.nodes
        self._live = _needed(tape.nodes, results)
        # As outputs, gradients are verified even where the function only adds them to something larger.
        gradients = [at for at in self._live if tape.nodes[at].op == "gradient"]
        integers = [at for at, _, _ in tape.integers if at in self._live and at not in tape.data]
        self._outputs = sorted({*results, *gradients, *integers})
        self._sources = [at for at in tape.data if at in self._live]
        self._constants = {at: tape.data[at] for at in self._sources if tape.nodes[at].op == "captured"}
        self._lock = threading.Lock()
        self._model: Model | None = None
        self.compiles = 0

    @property
    def device(self) -> str:
        return self._model.device if self._model else self._device

    def run(self, data: dict[int, Array]) -> dict[int, Array]:
        with self._lock:
            for at in [at for at, old in self._constants.items() if old.tobytes() != data[at].tobytes()]:
                del self._constants[at]
                self._model = None
            inputs = {_name(at): data[at] for at in self._sources if at not in self._constants}
            if self._model is None:
                self._model = Model.from_graph(self.graph(), device=self._device)
                self.compiles += 1
            outputs = self._model.predict(inputs)
        if _has_special_values(outputs) and not _has_special_values(inputs):
            warnings.warn("invalid value: a result is NaN or infinite", RuntimeWarning, stacklevel=4)
        return {at: outputs[_output(at)] for at in self._outputs}

    def graph(self) -> _native.Graph:
        graph = _native.Graph()
        ids: dict[int, Any] = {}
        for at in self._live:
            ids[at] = self._add(graph, at, ids)
        for at in self._outputs:
            graph.output(_output(at), ids[at])
        return graph

    def _add(self, graph: _native.Graph, at: int, ids: dict[int, Any]) -> Any:
        op, values, settings = self._nodes[at]
        operands: dict[str, Any] = {
            name: list(setting) if isinstance(setting, tuple) else setting for name, setting in settings
        }
        for name, value in values:
            is_one = isinstance(value, int)
            found = [ids[position] for position in _positions(value)]
            operands[name] = ("value", found[0]) if is_one else ("values", found)
        if at in self._constants:
            return graph.constant(self._constants[at])
        if op in ("argument", "captured"):
            return graph.input(_name(at), operands["dtype"], operands["shape"])
        if op == "gradients":
            seed = graph.constant(np.ones((), np.float32))
            return graph.gradients([(operands["of"][1], seed)], operands["wrt"][1])
        if op == "gradient":
            return operands["among"][1][operands["index"]]
        return graph.op(op, operands)[0]


def _name(position: int) -> str:
    return f"array_{position}"


def _output(position: int) -> str:
    return f"result_{position}"


def _has_special_values(arrays: dict[str, Array]) -> bool:
    return not all(np.isfinite(array).all() for array in arrays.values())


def _positions(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else value


def _needed(nodes: list[Node], results: tuple[int, ...]) -> dict[int, None]:
    """The nodes that the results depend on, in order."""
    needed = set(results)
    for at in reversed(range(len(nodes))):
        if at in needed:
            needed.update(position for _, value in nodes[at].values for position in _positions(value))
    return dict.fromkeys(sorted(needed))
