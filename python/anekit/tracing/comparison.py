"""Whether the engine helps a function: its time and error beside numpy's."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from ..errors import InvalidInputError
from . import plain, trees
from .transforms import jitted

_TIMING_SECONDS = 0.2
_FEWEST_RUNS, _MOST_RUNS = 3, 200


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found."""

    numpy_ms: float
    """The best wall time in numpy, on this machine."""
    engine_ms: float
    """The best wall time of a whole call on the chip, or else the cost model's estimate for the graph."""
    measured: bool
    """Whether `engine_ms` was measured."""
    chip: str
    """The chip that `engine_ms` is for."""
    device: str
    """Where the values were computed."""
    max_error: float
    """The largest difference from numpy's results."""
    relative_error: float
    """The largest difference as a share of numpy's largest magnitude, for the worst of the results."""

    @property
    def speedup(self) -> float:
        """numpy's time over the engine's. It is an estimate unless `measured`."""
        return self.numpy_ms / self.engine_ms if self.engine_ms else math.inf

    def __repr__(self) -> str:
        ratio = f"{self.speedup:.1f}x faster" if self.speedup >= 1 else f"{1 / self.speedup:.1f}x slower"
        verdict = (
            f"measured on {self.chip}: {ratio}"
            if self.measured
            else f"estimate for {self.chip}, with copies but not Python: about {ratio}"
        )
        return (
            f"numpy   {self.numpy_ms:9.3f} ms  measured here\n"
            f"engine  {self.engine_ms:9.3f} ms  {verdict}\n"
            f"error   {self.max_error:9.1e}     {self.relative_error:.1e} of the largest value, on {self.device}"
        )


def compare(
    function: Callable[..., Any], /, *args: Any, device: str | None = None, **keywords: Any
) -> Comparison:
    """Runs `function(*args, **keywords)` in numpy and under `jit`, and gives both times and the error.

    Off the chip, the engine's time is the cost model's estimate. The simulator is never timed.
    """
    compiled = jitted(function, function, device)
    found, program = compiled._run(args, keywords)
    if program is None:
        raise InvalidInputError("the function computes nothing from an array argument", "pass numpy arrays")
    expected = plain.call(function, args, keywords)
    errors = [_error(*pair) for pair in zip(trees.leaves(found), trees.leaves(expected), strict=True)]
    kind, _, own_chip = program.device.partition(":")
    measured = kind == "ane"
    if measured:
        chip, engine_ms = own_chip or kind, _best_ms(lambda: compiled(*args, **keywords))
    else:
        chip, engine_ms = _native.estimate_graph_ms(program.graph(), own_chip if kind == "sim" else None)
    return Comparison(
        numpy_ms=_best_ms(lambda: plain.call(function, args, keywords)),
        engine_ms=engine_ms,
        measured=measured,
        chip=chip,
        device=program.device,
        max_error=max(error for error, _ in errors),
        relative_error=max(share for _, share in errors),
    )


def _error(found: Any, expected: Any) -> tuple[float, float]:
    if found is None or isinstance(found, (str, bytes)):
        return 0.0, 0.0
    ours, theirs = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    gaps = np.abs(ours[differs] - theirs[differs])
    error = math.inf if np.isnan(gaps).any() else float(gaps.max(initial=0))
    size = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    return error, error / size if size else math.inf if error else 0.0


def _best_ms(run: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (sum(times) < _TIMING_SECONDS and len(times) < _MOST_RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)
