"""Times ResNet-50 from ONNX on anekit's `cpu` device beside ONNX Runtime, and `check` beside its loading."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime
from compare import ANEKIT, WORK, processor, run

SHAPE = (1, 3, 224, 224)


def export(target: Path) -> None:
    """The weights are random, which does not change the time."""
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, return_dict=False)).eval()
    torch.onnx.export(model, (torch.zeros(SHAPE),), target, input_names=["image"], dynamo=False)


def peer(model: Path, image: np.ndarray, threads: int) -> tuple[float, float]:
    """Milliseconds to load, and for a warm run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(model, options)
    loading, times = time.perf_counter() - start, []
    for _ in range(8):
        start = time.perf_counter()
        session.run(None, {session.get_inputs()[0].name: image})
        times.append(time.perf_counter() - start)
    return 1e3 * loading, 1e3 * statistics.median(times[3:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    model, sample = WORK / "resnet50.onnx", WORK / "image.npy"
    if not model.exists():
        export(model)
    image = np.random.default_rng(0).standard_normal(SHAPE, dtype=np.float32)
    np.save(sample, image)

    rounds = []
    for _ in range(arguments.rounds):
        loading, theirs = peer(model, image, arguments.threads)
        ours = run(
            [
                ANEKIT,
                "run",
                model,
                "--input",
                sample,
                "--device",
                "cpu",
                "--threads",
                arguments.threads,
                "--json",
            ]
        )
        start = time.perf_counter()
        run([ANEKIT, "check", model, "--json"])
        checking = 1e3 * (time.perf_counter() - start)
        rounds.append([theirs, ours["ms"], theirs / ours["ms"], loading, checking, checking / loading])
    theirs, ms, speed, loading, checking, share = map(statistics.median, zip(*rounds, strict=True))
    print(f"ResNet-50, {arguments.threads} threads, on {processor()}; medians of {arguments.rounds} rounds")
    print(f"run:   ONNX Runtime {theirs:.1f} ms, anekit cpu {ms:.1f} ms, {speed:.2f} times as fast")
    print(f"check: {checking:.0f} ms, {share:.2f} times the {loading:.0f} ms that ONNX Runtime takes to load")


if __name__ == "__main__":
    main()
