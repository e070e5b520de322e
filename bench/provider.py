"""Times ResNet-50 through the provider for ONNX Runtime, beside anekit's own Python package.

It needs that package: `tools/python/build --release`, then PYTHONPATH=python.
"""

import statistics
import time
from collections.abc import Callable

import anekit
import numpy as np
import onnxruntime
from anekit.onnxruntime import library_path
from common import WORK
from race import DEVICES, parser
from resnet import MODEL, SHAPE, export


def milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def measure(device: str, threads: int, rounds: int) -> None:
    path, inputs = (
        WORK / "resnet-50.onnx",
        {"image": np.random.default_rng(0).standard_normal(SHAPE, dtype=np.float32)},
    )
    if not path.exists():
        export(MODEL, path)
    options = onnxruntime.SessionOptions()
    devices = [own for own in onnxruntime.get_ep_devices() if own.ep_vendor == "anekit"]
    options.add_provider_for_devices(devices, {"device": device, "threads": str(threads)})
    session, model = (
        onnxruntime.InferenceSession(path, options),
        anekit.load(path, device=device, threads=threads),
    )
    runs: list[Callable[[], object]] = [lambda: model.predict(inputs), lambda: session.run(None, inputs)]
    pairs = [[milliseconds(run) for run in runs] for _ in range(3 + rounds)][3:]
    own, added = (
        statistics.median(own for own, _ in pairs),
        statistics.median(through / own - 1 for own, through in pairs),
    )
    print(f"{device}: anekit takes {own:.1f} ms, and the provider adds {added:+.1%}")


if __name__ == "__main__":
    given = parser(__doc__, rounds=60).parse_args()
    onnxruntime.register_execution_provider_library("anekit", library_path())
    for device in DEVICES:
        measure(device, given.threads, given.rounds)
