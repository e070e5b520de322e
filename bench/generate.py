"""Times prefill and decoding on `cpu` and `sim` beside llama.cpp, in 16, 8 and 4 bits, taking turns."""

import math
import sys
from pathlib import Path

from common import ANEKIT, PROSE, ROOT, run
from huggingface_hub import snapshot_download
from race import DEVICES, Race, parser, show
from safetensors import safe_open

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each value of --quantize, with llama.cpp's counterpart.
FORMS = {"int4": "Q4_0", "int8": "Q8_0", "16 bits": "F16"}


def checkpoint_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def llama_cpp(
    checkpoint: Path, kind: str, threads: int, sequences: int, prompt: int, new: int
) -> list[object]:
    return [sys.executable, ROOT / "bench/peer.py", checkpoint, kind, threads, sequences, prompt, new]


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


def quantized_bytes(checkpoint: Path, form: str) -> int:
    """The size of the weights in the compile cache, once they are there."""
    entries = run([ANEKIT, "cache", "--json"])["entries"]
    return next(int(it["bytes"]) for it in entries if it["description"] == f"{form} weights of {checkpoint}")


def races_of(
    checkpoint: Path, name: str, form: str, text: str, threads: int, rounds: int, prompt: int, new: int
) -> list[Race]:
    # The first new token comes from the prompt, so one more gives the same number of decoding steps.
    flags = f"--max-tokens {new + 1} --ignore-eos --temperature 0 --speculate 0 --threads {threads} --json"
    quantize = ["--quantize", form] if form.startswith("int") else []
    generate = [ANEKIT, "generate", checkpoint, "--raw", "--prompt", text, *flags.split(), *quantize]
    commands = {"peer": llama_cpp(checkpoint, FORMS[form], threads, 1, prompt, new)}
    commands |= {device: [*generate, "--device", device] for device in DEVICES}
    (layers, head), peer, peaks = weight_counts(checkpoint), f"llama.cpp {FORMS[form]}", {}
    prefill = Race(f"{name}, prefill, {form}", peer, "tokens", "flops_per_s", 2 * layers)
    decode = Race(f"{name}, decode, {form}", peer, "tokens", "bytes_per_s", 2 * (layers + head))
    for number in range(rounds + 1):
        for runner, command in commands.items():
            report = run(command)
            # The round that converts and compiles is not counted.
            if number > 0:
                prefill.rates[runner].append(report["prefill_tokens_per_s"])
                decode.rates[runner].append(report["decode_tokens_per_s"])
                peaks[runner] = report["peak_mb"]
    if quantize:
        decode.need = quantized_bytes(checkpoint, form)
    decode.note = "peak memory " + ", ".join(f"{runner} {peak:.0f} MB" for runner, peak in peaks.items())
    return [decode, prefill]


def measure(threads: int, rounds: int, model: str = MODEL, prompt: int = 256, new: int = 64) -> list[Race]:
    checkpoint, name = checkpoint_of(model), Path(model).name
    text = prompt_of(checkpoint, prompt)
    return [
        race
        for form in FORMS
        for race in races_of(checkpoint, name, form, text, threads, rounds, prompt, new)
    ]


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
