"""Times a full training step of 256 tokens beside PyTorch with fused AdamW, and measures peak memory."""

import json
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from common import ANEKIT, WORK, finish
from generate import MODEL, checkpoint_of, weight_counts
from race import DEVICES, Race, parser, show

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
        finished = finish([ANEKIT, "train", model, "--data", data, "--out", out, *flags.split()], quiet=True)
    steps = [json.loads(line) for line in finished.output.splitlines()]
    return statistics.median(step["ms"] for step in steps[WARM_UP:]), finished.peak_bytes / 1e9


def measure(threads: int, rounds: int, model: str = MODEL) -> list[Race]:
    data, tokens = WORK / "tokens.bin", np.random.default_rng(0).integers(100, 1000, 8 * TOKENS + 1)
    tokens.astype("<u2").tofile(data)
    flops = 6 * TOKENS * sum(weight_counts(checkpoint_of(model)))
    race = Race(
        f"{Path(model).name}, a training step of {TOKENS} tokens", "PyTorch", "steps", "flops_per_s", flops
    )
    peaks = {}
    for _ in range(rounds):
        # In a process of its own: a child's peak memory starts at that of its parent.
        with ProcessPoolExecutor(1) as pool:
            race.rates["peer"].append(1e3 / pool.submit(peer, model, data, threads).result())
        for device in DEVICES:
            ms, peaks[device] = ours(model, data, device, threads)
            race.rates[device].append(1e3 / ms)
    race.note = "peak memory " + ", ".join(f"{device} {peak:.2f} GB" for device, peak in peaks.items())
    return [race]


if __name__ == "__main__":
    flags = parser(__doc__, rounds=3)
    flags.add_argument("--model", default=MODEL)
    given = flags.parse_args()
    show(measure(given.threads, given.rounds, given.model), given.threads)
