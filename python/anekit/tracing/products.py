"""Matrix products."""

from typing import Any

import numpy as np

from .layout import ravel, reshape
from .tape import refusal
from .tracer import Tracer, promoted, record, rule, traced


@rule(np.matmul)
def matmul(a: Any, b: Any) -> Tracer:
    x, y = promoted(a, b)
    if x.dtype.kind != "f":
        raise refusal(f"a matrix product of {x.dtype}", "convert with astype first")
    if not x.shape or not y.shape or x.shape[-1] != y.shape[-2:][0]:
        raise ValueError(f"the shapes {x.shape} and {y.shape} have no matrix product")
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    left, right = (x if x.ndim > 1 else reshape(x, (1, -1))), (y if y.ndim > 1 else reshape(y, (-1, 1)))
    product = record("matmul", (*batch, left.shape[-2], right.shape[-1]), x.dtype, x=left, y=right)
    return reshape(product, batch + x.shape[-2:-1] + (y.shape[-1:] if y.ndim > 1 else ()))


@rule(np.dot)
def dot(a: Any, b: Any) -> Any:
    x, y = traced(a), traced(b)
    if x.shape and y.ndim > 2:
        raise refusal("np.dot with more than two axes on the right", "use `@`")
    return matmul(x, y) if x.shape and y.shape else x * y


@rule(np.outer)
def outer(a: Any, b: Any) -> Any:
    return reshape(traced(a), (-1, 1)) * ravel(traced(b))
