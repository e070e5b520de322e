"""Each traced function gives numpy's values, shapes and types."""

import anekit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from anekit.tracing import plain

rng = np.random.default_rng(0)
ARRAYS = {
    "x": rng.normal(size=(4, 6)).astype(np.float32),
    "y": rng.normal(size=(4, 6)).astype(np.float32),
    "w": rng.normal(size=(6, 3)).astype(np.float32),
    "v": rng.normal(size=6).astype(np.float32),
    "t": rng.normal(size=(2, 4, 6)).astype(np.float32),
    "p": rng.uniform(0.1, 0.9, size=(4, 6)).astype(np.float32),
    "s": np.array(1.5, np.float32),
    "double": rng.normal(size=(6, 4)).T,
    "half": rng.normal(size=(4, 6)).astype(np.float16),
    "halves": np.arange(-3, 3, 0.5, dtype=np.float32),
    "i": np.array([5, 0, -2, 3]),
    "big": np.array([100_001, -4099, 16_000_001], np.int32),
    "byte": np.array([3, 200, 0, 7], np.uint8),
    "m": rng.random((4, 6)) < 0.5,
}

# A case is an expression over the arrays above. Each part of its tuple is compared.
CASES = [
    "x + y, x - v, 2 - x, x * s, x / p, 3 / p, -x, +x, abs(x), s * s, x[:, :1] * v",
    "x**2, x**3, x**4, x**5, x**1, x**0, p**0.5, p**-1, p**y, 2**x, np.square(x), np.reciprocal(p)",
    "halves // 0.75, halves % 0.75, halves % -2, np.floor(halves), np.ceil(halves), np.sign(halves)",
    "np.round(halves), np.rint(halves), halves.astype(int), halves.astype(bool), i.round()",
    "np.exp(x), np.exp2(x), np.log(p), np.log2(p), np.log10(p), np.sqrt(p), np.logaddexp(x, v), np.fabs(x)",
    "np.sin(x), np.cos(x), np.tan(p), np.arcsin(p), np.arccos(p), np.arctan(x)",
    "np.sinh(x), np.cosh(x), np.tanh(x), np.arctanh(p)",
    "np.maximum(x, 0), np.minimum(x, y), np.clip(x, -0.5, 1), x.clip(max=p), np.clip(i, 0, 4)",
    "x < y, x <= 0, x > v, 0 >= x, i == 3, i != 0, m == (x > 0), i < 2.5",
    "m & (x > 0), m | (x > 0), m ^ (x > 0), ~m, m + m, m * m, np.logical_and(x, m), np.logical_not(i)",
    "np.where(m, x, 0), np.where(x > 0, 1, -1), np.where(i, 0.5, i), np.where(m, half, 2.0), x * m",
    "np.where(m, x, -np.inf).max(1), np.tril(x), np.triu(t, 1)",
    "i + 1, i * i, -i, i // 2, i % 3, i // -2, 7 // i, 7 % i, i / 2, i**2, abs(i), i * 0.5, np.exp(i)",
    "big + 1, big // 7, big % 7, big.sum(), big.max(), big[::-1], big == 100_001, byte + 1, byte / 255",
    "double * x, half * 2, half + x, x * np.float64(2), x + [1, 2, 3, 4, 5, 6], x.astype(np.float64)",
    "x.sum(), x.sum(0), t.sum((0, 2), keepdims=True), x.sum(()), s.sum(), m.sum(1), byte.sum(), i.prod()",
    "x.mean(), np.mean(t, axis=-1), i.mean(), m.mean(), p.prod(1), x.cumsum(1), i.cumsum(), p.cumsum()",
    "x.var(), x.var(1, ddof=1), t.std(axis=(1, 2), keepdims=True), np.std(i)",
    "np.linalg.norm(x), np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(v, 1), np.linalg.norm(-s)",
    "x.max(), np.min(x, 1), i.min(), m.max(0), m.any(1), np.all(x > -9), i.all()",
    "x.argmax(), x.argmax(1), np.argmin(t, 0, keepdims=True), v.argmin(), m.argmax(1), x.argmax(keepdims=True)",
    "x @ w, t @ w, x @ v, v @ w, v @ v, t @ t.mT, v @ t.mT, np.dot(x, w), s.dot(v), np.outer(v, i)",
    "np.ones((2, 4)) @ x, np.arange(6) - x",
    "x.reshape(2, -1), np.reshape(x, (3, 8)), t.ravel(), t.flatten(), s.reshape(1).reshape(()) + 1, x.copy()",
    "x.T, t.transpose(1, 0, 2), np.transpose(t), t.swapaxes(0, -1), np.moveaxis(t, 0, 2), v.T",
    "np.expand_dims(x, (0, 2)), x[:1].squeeze(), np.broadcast_to(v, (3, 6)), np.tile(x, (2, 1, 2))",
    "np.repeat(x, 2, axis=0), v.repeat(3), np.flip(x), np.flip(t, 1), np.pad(x, ((1, 0), (2, 1)))",
    "np.concatenate([x, y]), np.concatenate((x, double, m), 1), np.concatenate([x, v], axis=None)",
    "np.stack([x, y], -1), np.stack([s, s]), np.hstack([v, s]), np.hstack([x, y]), np.vstack([x, v])",
    "*np.split(x, 3, axis=1), *np.split(v, [1, 4]), *np.array_split(v, 4), *x",
    "np.zeros_like(x), np.ones_like(i), np.full_like(x, 2) * x, x / len(x) / x.size * np.ndim(t)",
    "x[1], x[-1, 2], x[1:3, ::2], x[::-1], x[:, 4:1:-2], x[2::-3], t[..., 0], t[:, None, 1], s[None], x[:99]",
    "v[i], x[:, i], t[..., i], x[[0, 2], 1:], x[np.arange(4), i], t[1, [0, 3]], v[i[0]], w[i.reshape(2, 2)]",
    "np.take(x, i), x.take(i, axis=1), np.take_along_axis(x, i[:, None], 1), np.take_along_axis(x, i[None], 1)",
]

TOLERANCES = {"cpu": 1e-5, "sim": 5e-3}


def assert_close(found, expected, tolerance, label=""):
    assert (type(found), found.shape, found.dtype) == (type(expected), expected.shape, expected.dtype), label
    if expected.dtype.kind == "f":
        scale = max(tolerance, np.finfo(expected.dtype).eps) * max(1, np.abs(expected).max())
        np.testing.assert_allclose(found, expected, rtol=0, atol=scale, err_msg=label)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=label)


@pytest.mark.filterwarnings("error:invalid value. a result")
@pytest.mark.parametrize("device", TOLERANCES)
@pytest.mark.parametrize("case", CASES)
def test_values_are_numpys(case, device):
    def function(arrays):
        return eval(f"({case},)", {"np": np, **arrays})

    with np.errstate(divide="ignore"):
        expected = function(ARRAYS)
    for part, pair in enumerate(zip(anekit.jit(function, device=device)(ARRAYS), expected, strict=True)):
        assert_close(*pair, TOLERANCES[device], f"part {part}")


METHODS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "sigmoid": F.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
}


@pytest.mark.parametrize("size", [1, 60])
@pytest.mark.parametrize("name", METHODS)
def test_added_methods_are_pytorchs_on_each_device_and_in_numpy(name, size):
    def function(x):
        return getattr(x, name)()

    x = ARRAYS["x"] * size
    expected = METHODS[name](torch.from_numpy(x)).numpy()
    assert_close(np.asarray(plain.call(function, (x,), {})), expected, 1e-6)
    for device, tolerance in TOLERANCES.items():
        assert_close(anekit.jit(function, device=device)(x), expected, tolerance, device)
