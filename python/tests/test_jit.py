"""What `jit` compiles, what it refuses, and `compare`."""

import collections
import re
from concurrent.futures import ThreadPoolExecutor

import anekit
import numpy as np
import pytest
import torch
from anekit.errors import AnekitError, InvalidInputError, UnsupportedError
from anekit.tracing.transforms import MOST_PROGRAMS
from numpy.testing import assert_allclose, assert_array_equal

X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "left right")


def test_arguments_and_results_nest():
    @anekit.jit(device="sim")
    def function(tree, *, shift):
        total = tree["pair"].left + tree["list"][0] + shift
        return {"pair": Pair(total, total), "rest": [tree["pair"].right, None, "text"]}

    result = function({"pair": Pair(X, X + 0.001), "list": [X]}, shift=X)
    assert_array_equal(result["pair"].left, 3 * X)
    assert not np.shares_memory(*result["pair"])
    assert_array_equal(result["rest"][0], X + 0.001)
    assert result["rest"][1:] == [None, "text"]


def test_it_compiles_once_for_each_shape_and_keeps_a_bounded_number():
    double = anekit.jit(lambda x: x * 2, device="cpu")
    for x in (X, X + 1, X.T, X, X.T - 1):
        assert_array_equal(double(x), x * 2)
    assert double.compiles == 2
    for length in range(1, MOST_PROGRAMS + 1):
        double(np.ones(length))
    double(X)
    assert double.compiles == 3 + MOST_PROGRAMS


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_numbers_and_captured_arrays_neither_go_stale_nor_keep_compiling(device):
    state = {"gain": 1.0, "bias": np.ones(3)}
    function = anekit.jit(lambda x, rate: x * rate * state["gain"] + state["bias"], device=device)
    for rate in (0.5, 1, 1.5, 2.0, -3.0):
        assert_allclose(function(X, rate), X * rate * state["gain"] + state["bias"], rtol=2e-3)
        state["gain"] += 1
        state["bias"] += 1
    assert function.compiles == 2


def test_python_values_may_steer_the_function():
    function = anekit.jit(lambda x, axis, negate: -x.sum(axis) if negate else x.sum(axis), device="cpu")
    assert_array_equal(function(X, 0, True), -X.sum(0))
    assert_array_equal(function(X, 1, False), X.sum(1))


def test_methods_nested_calls_and_running_totals():
    class Layer:
        weight = X.T

        @anekit.jit
        def __call__(self, x):
            return (x @ self.weight).relu()

    @anekit.jit(device="cpu")
    def outer(x):
        total = x.sum()
        total += Layer()(x).sum()
        return total

    assert outer(X) == X.sum() + np.maximum(X @ X.T, 0).sum()


def test_threads_share_a_function():
    function = anekit.jit(lambda x, gain: x * gain, device="cpu")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda gain: function(X, gain), range(100)))
    assert_array_equal(results, [X * gain for gain in range(100)])


REFUSALS = {
    "y = x if x.sum() > 0 else -x": "a Python branch",
    "y = float(x.sum())": "float(x)",
    "y = np.asarray(x)": "np.asarray(x)",
    "y = np.eye(3)[x.argmax(1)]": "table[x]",
    "y = np.linalg.svd(x)": "np.linalg.svd",
    "y = np.hypot(x, x)": "np.hypot",
    "y = np.add.reduce(x)": "np.add.reduce",
    "y = x.sort()": "`sort`",
    "y = x.sum(where=x > 0)": "where",
    "y = np.exp(x, dtype=np.float64)": "dtype",
    "y = x.reshape(3, 2, order='F')": "order='F'",
    "y = np.where(x > 0)": "np.where",
    "y = x[x > 0]": "booleans",
    "y = x[:0]": "empty",
    "y = x * 1j": "complex",
    "y = x.argmax(1) & 1": "np.bitwise_and",
    "y = object()": "object",
    "x += 1": "in-place",
    "x[0] = 1": "in-place",
    "y = np.zeros((2, 3)); y += x": "in-place",
    "box[0] = -x": "in-place",
}


@pytest.mark.parametrize("code", REFUSALS)
def test_what_cannot_be_traced_is_refused_by_name(code):
    def function(x, box):
        names = {"np": np, "x": x, "box": box}
        exec(code, names)  # noqa: S102
        return names.get("y")

    with pytest.raises(UnsupportedError, match=re.escape(REFUSALS[code])):
        anekit.jit(function, device="cpu")(X, [X])


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (lambda x: x + 1, np.array([2**63], np.uint64), "an array has an integer"),
        (lambda x: x * x > 0, np.array([65536], np.int32), "the range of int32"),
        (lambda x: x + x, np.array([200], np.uint8), "0 to 255"),
        (lambda x: x.astype(np.uint8), np.array([-1]), "astype"),
        (lambda x: x + 1, np.array([1e300]), "float32's range"),
        (lambda x: x[x], np.array([0, 2]), "index"),
        (lambda x: x + 1, np.ma.array([1.0]), "MaskedArray"),
        (lambda x: x + 1, torch.ones(1), "Tensor"),
    ],
)
def test_values_that_would_come_out_wrong_are_errors(function, x, message, device):
    with pytest.raises(AnekitError, match=message):
        anekit.jit(function, device=device)(x)


@pytest.mark.parametrize(
    "code", ["x @ x", "x + x.T", "x.reshape(4)", "x[2]", "x.sum(2)", "np.concatenate([x, x.T])", "-(x > 0)"]
)
def test_mistakes_raise_what_numpy_raises(code):
    def function(x):
        return eval(code, {"np": np, "x": x})

    with pytest.raises((ValueError, IndexError, TypeError)) as numpys:
        function(X)
    with pytest.raises(numpys.type):
        anekit.jit(function, device="cpu")(X)


@pytest.mark.parametrize(
    "code",
    [
        "np.log(x)",
        "np.log(abs(x))",
        "np.sqrt(x)",
        "x**0.3",
        "x / x",
        "np.arcsin(x)",
        "np.where(x, x, np.nan)",
    ],
)
def test_what_numpy_gives_as_nan_is_no_number_on_the_simulator(code):
    def function(x):
        return eval(code, {"np": np, "x": x})

    with np.errstate(all="ignore"):
        expected = function(X)
    with pytest.warns(RuntimeWarning, match="invalid value"):
        assert_allclose(anekit.jit(function, device="sim")(X), expected, rtol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_large_integers_are_exact(device):
    def mixed(ids):
        return (ids * 2654435761 + ids.sum()) % 1000 + ids // 7

    ids = np.array([50257, -(2**24) - 1, 2**40 + 3])
    assert anekit.jit(mixed, device=device)(ids).tolist() == mixed(ids).tolist()


def test_an_escaped_array_is_refused():
    kept = []
    anekit.jit(lambda x: kept.append(x * 2), device="cpu")(X)
    for use in (lambda x: x + kept[0], lambda x: kept[0], lambda x: np.asarray(kept[0])):
        for function in (use, anekit.jit(use, device="cpu")):
            with pytest.raises(InvalidInputError, match="escaped"):
                np.asarray(function(X))


def test_compare_gives_the_chips_error_and_labels_its_estimate():
    a, b = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    function = anekit.jit(lambda a, b: np.where(a > -9, a @ b, 0).relu(), device="sim:m1")
    comparison = anekit.compare(function, a, b)
    expected = np.maximum(a @ b, 0)
    assert comparison.max_error == pytest.approx(np.abs(function(a, b) - expected).max(), rel=1e-3)
    assert 0 < comparison.relative_error == pytest.approx(comparison.max_error / expected.max())
    assert (comparison.measured, comparison.chip, comparison.device) == (False, "m1", "sim:m1")
    assert "estimate for m1" in repr(comparison)
    # A wall time would differ from run to run.
    assert anekit.compare(function, a, b).engine_ms == comparison.engine_ms > 0


def test_compare_refuses_what_has_no_counterpart():
    with pytest.raises(UnsupportedError, match="no gradients"):
        anekit.compare(anekit.grad(lambda x: (x * x).sum(), device="cpu"), X)
    with pytest.raises(InvalidInputError, match="computes nothing"):
        anekit.compare(lambda: X @ X.T)
