"""Times a full training step of 256 tokens beside PyTorch with fused AdamW, and measures peak memory."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from compare import ANEKIT, WORK, processor

TOKENS = 256
# The first steps settle the scales and touch all memory.
WARM_UP, STEPS = 2, 6


def peer(name: str, data: Path, threads: int) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)
    tokens, times = torch.tensor(np.fromfile(data, "<u2")[None, :TOKENS].astype(np.int64)), []
    for _ in range(STEPS):
        start = time.perf_counter()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UP:])


def ours(model: str, data: Path, device: str, threads: int) -> tuple[float, float]:
    """Milliseconds for a step, and the peak of resident memory in GB."""
    with tempfile.TemporaryDirectory(dir=WORK) as out:
        flags = f"--steps {STEPS} --seq-len {TOKENS} --batch 1 --device {device} --threads {threads} --json"
        command = [str(ANEKIT), "train", model, "--data", str(data), "--out", out, *flags.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            steps = [json.loads(line) for line in process.stdout or []]
            _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"this failed: {' '.join(command)}")
    unit = 1 if os.uname().sysname == "Darwin" else 1024
    return statistics.median(step["ms"] for step in steps[WARM_UP:]), usage.ru_maxrss * unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    data, tokens = WORK / "tokens.bin", np.random.default_rng(0).integers(100, 1000, 8 * TOKENS + 1)
    tokens.astype("<u2").tofile(data)

    rounds = []
    for _ in range(arguments.rounds):
        # In a process of its own: a child's peak memory starts at that of its parent.
        with ProcessPoolExecutor(1) as pool:
            theirs = pool.submit(peer, arguments.model, data, arguments.threads).result()
        own = [ours(arguments.model, data, device, arguments.threads) for device in ("cpu", "sim")]
        rounds.append([theirs, *(figure for ms, memory in own for figure in (ms, theirs / ms, memory))])
    theirs, *figures = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{arguments.model}, {arguments.threads} threads, on {processor()}; medians of {arguments.rounds} rounds"
    )
    print(f"PyTorch: {theirs:.0f} ms")
    for device, (ms, speed, memory) in (("cpu", figures[:3]), ("sim", figures[3:])):
        print(f"anekit {device}: {ms:.0f} ms, {speed:.2f} times as fast, peak {memory:.2f} GB")


if __name__ == "__main__":
    main()
