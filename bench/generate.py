"""Times prefill and decoding on `cpu` and `sim` beside llama.cpp F16, taking turns."""

import hashlib
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from common import ANEKIT, PROSE, ROOT, WORK, run
from huggingface_hub import snapshot_download
from race import DEVICES, Race, parser, show
from safetensors import safe_open

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def checkpoint_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def copy_of(checkpoint: Path) -> Path:
    """Where the peer keeps its conversion. Another checkpoint, or a changed one, has another place."""
    files = [checkpoint / "config.json", *sorted(checkpoint.glob("*.safetensors"))]
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return WORK / f"{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}.gguf"


def weight_counts(checkpoint: Path) -> tuple[int, int]:
    """The weights in the layers, and those in the vocabulary head."""
    counts: dict[str, int] = {}
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            counts |= {name: math.prod(tensors.get_slice(name).get_shape()) for name in names}
    return sum(count for name, count in counts.items() if ".layers." in name), max(counts.values())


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


def measure(threads: int, rounds: int, model: str = MODEL, prompt: int = 256, new: int = 64) -> list[Race]:
    checkpoint, name = checkpoint_of(model), Path(model).name
    # The first new token comes from the prompt, so one more gives the same number of decoding steps.
    flags = f"--max-tokens {new + 1} --ignore-eos --temperature 0 --speculate 0 --threads {threads} --json"
    generate = [ANEKIT, "generate", checkpoint, "--raw", "--prompt", prompt_of(checkpoint, prompt)]
    commands: dict[str, Sequence[object]] = {
        "peer": [
            sys.executable,
            ROOT / "bench/peer.py",
            checkpoint,
            copy_of(checkpoint),
            threads,
            prompt,
            new,
        ],
        **{device: [*generate, *flags.split(), "--device", device] for device in DEVICES},
    }
    layers, head = weight_counts(checkpoint)
    prefill = Race(f"{name}, prefill", "llama.cpp F16", "tokens", "flops_per_s", 2 * layers)
    decode = Race(f"{name}, decode", "llama.cpp F16", "tokens", "bytes_per_s", 2 * (layers + head))
    peaks = {}
    for number in range(rounds + 1):
        for runner, command in commands.items():
            report = run(command)
            # The round that converts and compiles is not counted.
            if number > 0:
                prefill.rates[runner].append(report["prefill_tokens_per_s"])
                decode.rates[runner].append(report["decode_tokens_per_s"])
                peaks[runner] = report["peak_mb"]
    decode.note = "peak memory " + ", ".join(f"{runner} {peak:.0f} MB" for runner, peak in peaks.items())
    return [prefill, decode]


if __name__ == "__main__":
    flags = parser(__doc__, rounds=7)
    flags.add_argument("--model", default=MODEL, help="a Hub id or a folder")
    flags.add_argument("--prompt-tokens", type=int, default=256)
    flags.add_argument("--new-tokens", type=int, default=64)
    given = flags.parse_args()
    show(
        measure(given.threads, given.rounds, given.model, given.prompt_tokens, given.new_tokens),
        given.threads,
    )
