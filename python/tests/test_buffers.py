import gc
from concurrent.futures import wait

import anekit
import numpy as np
import pytest
from anekit.errors import InvalidInputError, RangeError
from numpy.testing import assert_allclose, assert_array_equal

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("shape", [(24,), (2, 3, 4), (2, 1, 4, 3)])
def test_views_are_the_devices_memory(mil, device, shape):
    request = anekit.load(mil(shape=shape), device=device).request()
    x, y = request["x"].view(), request["y"].view()
    for values in (X.reshape(shape), -X.reshape(shape)):
        x[...] = values
        request.run()
        assert_array_equal(y, 2 * values)
        assert_array_equal(request["y"].read(), 2 * values)
    assert np.shares_memory(x, request["x"].view())


def test_a_view_outlives_its_model(mil):
    # Large enough that freed memory would go back to the system.
    path = mil(shape=(512, 1024))
    model = anekit.load(path)
    request = model.request()
    request["x"].view()[...] = 3
    request.run()
    part = request["y"].view()[1:]
    del model, request
    gc.collect()
    anekit.load(path).predict({"x": np.ones((512, 1024))})
    part += 1
    assert (part == 7).all()


def test_queued_runs_share_buffers_in_order(mil):
    model = anekit.load(mil())
    chain = [model.request()]
    for _ in range(3):
        chain.append(model.request({"x": chain[-1]["y"]}))
    chain[0]["x"].write(X)
    futures = [request.submit() for request in chain]
    assert not futures[-1].cancel()
    assert [future.result() for future in wait(futures).done] == [None] * 4
    assert_array_equal(chain[-1]["y"].view(), 16 * X)


def test_a_future_holds_the_failure(mil):
    request = anekit.load(mil(), device="sim").request()
    request["x"].view()[...] = 40000
    assert isinstance(request.submit().exception(), RangeError)


def test_a_result_beyond_the_engine_s_range_can_be_read(mil):
    request = anekit.load(mil(dtype="fp32"), device="sim").request()
    request["x"].view()[...] = 40000
    request.submit().result()
    assert_array_equal(request["y"].read(), 80000)


def test_a_scaled_buffer_is_not_mistaken_for_its_values(mil):
    model = anekit.load(mil(dtype="fp32"), device="sim")
    model.predict({"x": X * 1e6})
    buffer = model.request()["x"]
    buffer.write(X * 1e6)
    with pytest.raises(InvalidInputError, match="scaled=True"):
        buffer.view()
    assert_allclose(buffer.view(scaled=True).astype(float) / buffer.scale, X * 1e6, rtol=1e-3)


def test_bad_ports_and_shapes(mil):
    model = anekit.load(mil())
    with pytest.raises(InvalidInputError, match="one of: x, y"):
        model.request()["z"]
    with pytest.raises(InvalidInputError, match=r"\[2, 3, 4\]"):
        model.request()["x"].write(X[0])
    with pytest.raises(InvalidInputError, match="one shape"):
        anekit.load(mil(shape=(5,))).request({"x": model.request()["y"]})
