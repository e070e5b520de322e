"""Times anekit's `cpu` and `sim` devices beside llama.cpp F16, taking turns, and prints the medians."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[1]
ANEKIT = ROOT / "target/release/anekit"
WORK = ROOT / "target/bench"
PEER = "llama.cpp F16"
RATES = ["prefill_tokens_per_s", "decode_tokens_per_s"]
PROSE = (
    "The orchard lay on the south side of the hill, where the frost came late and left early. Each autumn "
    "the family picked the apples by hand, sorted them in the barn, and drove the best of them to market."
)


def run(command: Sequence[object]) -> dict[str, Any]:
    """A command's JSON, with its peak memory added."""
    environment = os.environ | {"ANEKIT_CACHE": str(WORK / "cache")}
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE, env=environment)
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} {command[1]} failed")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return dict(json.loads(output), peak_mb=usage.ru_maxrss * bytes_per_unit / 1e6)


def prompt_of(checkpoint: Path, tokens: int) -> str:
    """Prose that has exactly this many tokens."""
    words = PROSE.split() * tokens
    low, high = 1, tokens
    while low <= high:
        count = (low + high) // 2
        text = " ".join(words[:count])
        command = [ANEKIT, "generate", checkpoint, "--raw", "--prompt", text, "--max-tokens", 0]
        missing = tokens - len(run([*command, "--device", "cpu", "--json"])["prompt_tokens"])
        if 0 <= missing <= 3:
            return text + " a" * missing
        low, high = (count + 1, high) if missing > 0 else (low, count - 1)
    sys.exit(f"cannot make a prompt of {tokens} tokens")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    simd = next(
        (label for flag, label in [("avx512f", "AVX-512"), ("avx2", "AVX2")] if flag in text),
        platform.machine(),
    )
    return f"{name[1] if name else platform.processor()}, {simd}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    checkpoint = Path(arguments.model)
    if not checkpoint.is_dir():
        checkpoint = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors"]))
    WORK.mkdir(parents=True, exist_ok=True)
    sizes = [arguments.threads, arguments.prompt_tokens, arguments.new_tokens]
    # The first new token comes from the prompt, so one more gives the same number of decoding steps.
    generate = [
        ANEKIT,
        "generate",
        checkpoint,
        "--raw",
        "--prompt",
        prompt_of(checkpoint, arguments.prompt_tokens),
    ]
    generate += [
        "--max-tokens",
        arguments.new_tokens + 1,
        "--ignore-eos",
        "--temperature",
        0,
        "--speculate",
        0,
    ]
    generate += ["--threads", arguments.threads, "--json"]
    commands: dict[str, Sequence[object]] = {
        PEER: [sys.executable, ROOT / "bench/peer.py", checkpoint, WORK / f"{checkpoint.name}.gguf", *sizes],
        "anekit cpu": [*generate, "--device", "cpu"],
        "anekit sim": [*generate, "--device", "sim"],
    }
    # The round that converts and compiles is not counted.
    rounds = [
        {name: run(command) for name, command in commands.items()} for _ in range(arguments.rounds + 1)
    ][1:]

    print(f"{arguments.model}, {sizes[1]} + {sizes[2]} tokens, {sizes[0]} threads, on {processor()}")
    print(f"Medians of {arguments.rounds} rounds; each ratio is to the peer in the same round.\n")
    print("| | Prefill tokens/s | Ratio | Decode tokens/s | Ratio | Peak MB |\n|---|---|---|---|---|---|")
    for name in commands:
        cells = [name]
        for rate in RATES:
            cells.append(f"{statistics.median(results[name][rate] for results in rounds):.0f}")
            cells.append(
                f"{statistics.median(results[name][rate] / results[PEER][rate] for results in rounds):.2f}"
            )
        cells.append(f"{max(results[name]['peak_mb'] for results in rounds):.0f}")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
