"""An optimizer for the gradients that `anekit.grad` gives."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .errors import InvalidInputError
from .tracing import trees


@dataclass(eq=False)
class Adam:
    """Adam with decoupled weight decay (AdamW), on arrays nested in tuples, lists and dicts.

    It runs in numpy, outside `jit`, since fp16 would lose small updates. Set `lr` between steps for a schedule.
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    _steps: int = field(default=0, init=False, repr=False)
    _moments: dict[str, tuple[Any, Any]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        is_valid = 0 <= self.lr < math.inf and 0 <= self.weight_decay < math.inf and self.eps > 0
        if not (is_valid and all(0 <= beta < 1 for beta in self.betas)):
            raise InvalidInputError(
                f"{self} is out of range",
                "lr and weight_decay start at 0, eps is above 0, betas are 0 to below 1",
            )

    def step(self, parameters: Any, gradients: Any) -> Any:
        """The parameters after one update, in new arrays. A step that fails leaves the optimizer as it was."""
        self.__post_init__()
        values = {path: np.asarray(leaf) for path, leaf in trees.by_path(parameters)}
        slopes = {path: np.asarray(leaf) for path, leaf in trees.by_path(gradients)}
        self._check(values, slopes)
        self._steps += 1
        return trees.refilled(
            parameters, [self._updated(path, values[path], slopes[path]) for path in values]
        )

    def _check(self, values: dict[str, Any], slopes: dict[str, Any]) -> None:
        _expect_shapes(values, slopes, "the gradients")
        if self._moments:
            _expect_shapes(values, {path: pair[0] for path, pair in self._moments.items()}, "earlier steps")
        for path, value in values.items():
            if value.dtype.kind != "f":
                raise InvalidInputError(f"parameters{path} is {value.dtype}", "only floats can be trained")
            if not np.isfinite(slopes[path]).all():
                raise InvalidInputError(f"gradients{path} is not finite", "check the loss, or lower lr")

    def _updated(self, path: str, value: Any, slope: Any) -> Any:
        wide = np.promote_types(value.dtype, np.float32)
        slope, (first, second) = slope.astype(wide), self.betas
        mean, square = self._moments.get(path, (0.0, 0.0))
        mean, square = first * mean + (1 - first) * slope, second * square + (1 - second) * slope * slope
        self._moments[path] = mean, square
        spread = np.sqrt(square / (1 - second**self._steps)) + self.eps
        decayed = value.astype(wide) * (1 - self.lr * self.weight_decay)
        return (decayed - self.lr / (1 - first**self._steps) * mean / spread).astype(value.dtype)


def _expect_shapes(values: dict[str, Any], others: dict[str, Any], source: str) -> None:
    for path in {**values, **others}:
        own, other = (
            f"of shape {side[path].shape}" if path in side else "absent" for side in (values, others)
        )
        if own != other:
            raise InvalidInputError(f"parameters{path} is {own}, but in {source} it is {other}")
