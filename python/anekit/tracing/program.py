"""A tape as a compiled model, kept right for the values of each later call."""

import threading
import warnings
from typing import Any

import numpy as np

from .. import _native
from ..model import Model
from . import domains
from .tape import Array, Node, Tape

# Gradients this many times smaller than those that a model was scaled for would lose precision.
MOST_SHRINKAGE = 16.0
# After this much growth the runtime may have widened its scales, which then no longer fit small gradients.
MOST_GROWTH = 1024.0


class Program:
    """Captured values are constants, which suit the chip best. One that changes becomes an input."""

    def __init__(self, tape: Tape, results: tuple[int, ...], device: str) -> None:
        self._device = device
        self._nodes = tape.nodes
        self._live = _needed(tape.nodes, results)
        self._gradients = [at for at in self._live if tape.nodes[at].op == "gradient"]
        integers = [at for at, _, _ in tape.integers if at in self._live and at not in tape.data]
        self._outputs = sorted({*results, *self._gradients, *integers})
        self._sources = [at for at in tape.data if at in self._live]
        self._constants = {at: tape.data[at] for at in self._sources if tape.nodes[at].op == "captured"}
        self._lock = threading.Lock()
        self._model: Model | None = None
        self._host_model: Model | None = None
        self._checks: list[domains.Check] = []
        self._holds_nan = False
        # The largest gradient of the run that the model was scaled for.
        self._scaled_for: float | None = None
        self.compiles = 0

    @property
    def device(self) -> str:
        return self._model.device if self._model else self._device

    def run(self, data: dict[int, Array]) -> dict[int, Array]:
        with self._lock:
            for at in [at for at, old in self._constants.items() if old.tobytes() != data[at].tobytes()]:
                del self._constants[at]
                self._model = self._host_model = None
            inputs = {_name(at): data[at] for at in self._sources if at not in self._constants}
            outputs = self._predict(inputs)
            if not self.device.startswith("cpu"):
                outputs = self._corrected(inputs, outputs)
        return {at: outputs[_output(at)] for at in self._outputs}

    def _corrected(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> dict[str, Array]:
        failed = (check for at, check in enumerate(self._checks) if check.fails(outputs[_checked(at)]))
        fault = "a constant" if self._holds_nan else next((check.op for check in failed), None)
        if fault:
            message = f"invalid value in {fault}: the engine has no NaN, so this call ran on the cpu"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
            return self._predict_on_host(inputs)
        if self._gradients and self._is_stale(inputs, outputs):
            self._model = None
            return self._predict(inputs)
        return outputs

    def _predict(self, inputs: dict[str, Array]) -> dict[str, Array]:
        if self._model is None:
            if self._device != "cpu":
                self._checks = domains.checks(self._nodes, self._live, self._constants)
                self._holds_nan = any(np.isnan(constant).any() for constant in self._constants.values())
            self._model, self._scaled_for = Model.from_graph(self.graph(), device=self._device), None
            self.compiles += 1
        outputs = self._model.predict(inputs)
        if self._scaled_for is None:
            self._scaled_for = self._peak(outputs)
        return outputs

    def _predict_on_host(self, inputs: dict[str, Array]) -> dict[str, Array]:
        self._host_model = self._host_model or Model.from_graph(self.graph(), device="cpu")
        return self._host_model.predict(inputs)

    def _peak(self, outputs: dict[str, Array]) -> float:
        return max((float(np.abs(outputs[_output(at)]).max()) for at in self._gradients), default=0.0)

    def _is_stale(self, inputs: dict[str, Array], outputs: dict[str, Array]) -> bool:
        """The runtime notices inputs that shrink, but gradients shrink while the inputs keep their size."""
        peak, before = self._peak(outputs), self._scaled_for or 0.0
        if peak == 0:
            # Only fp32 tells gradients that vanished from those that are zero.
            return self._peak(self._predict_on_host(inputs)) > before * 2**-24
        if before and peak > before * MOST_GROWTH:
            self._scaled_for = peak
        return before == 0 or peak * MOST_SHRINKAGE < before

    def graph(self) -> _native.Graph:
        graph = _native.Graph()
        ids: dict[int, Any] = {}
        for at in self._live:
            ids[at] = self._add(graph, at, ids)
        for at in self._outputs:
            graph.output(_output(at), ids[at])
        for at, check in enumerate(self._checks):
            graph.output(_checked(at), check.add_to(graph, ids[check.operand]))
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


def _checked(number: int) -> str:
    return f"check_{number}"


def _positions(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else value


def _needed(nodes: list[Node], results: tuple[int, ...]) -> dict[int, None]:
    """The nodes that the results depend on, in order."""
    needed = set(results)
    for at in reversed(range(len(nodes))):
        if at in needed:
            needed.update(position for _, value in nodes[at].values for position in _positions(value))
    return dict.fromkeys(sorted(needed))
