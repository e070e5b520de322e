"""Saves a random checkpoint of Qwen3-0.6B's size, checks and runs it, and measures the peak memory.

It needs about 5 GB of temporary disk space. The memory includes the pages of mapped files.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import finish

TOKENIZER = Path(__file__).resolve().parents[1] / "crates/models/tests/fixtures/tokenizer"
SIZES = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
# In a process of its own, since a child's peak memory starts from its parent's.
SAVE = """
import json, sys, torch
from transformers import AutoModelForCausalLM, Qwen3Config
model = AutoModelForCausalLM.from_config(Qwen3Config(**json.loads(sys.argv[2])), dtype=torch.bfloat16)
model.save_pretrained(sys.argv[1])
"""


def measure(command: list[str], cache: Path) -> tuple[Any, int, float]:
    """The command's JSON, its peak resident bytes and its seconds."""
    start = time.monotonic()
    finished = finish([*command, "--json"], cache)
    return json.loads(finished.output), finished.peak_bytes, time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("anekit", help="the command to measure")
    anekit = parser.parse_args().anekit

    with tempfile.TemporaryDirectory() as temporary:
        model, cache = Path(temporary) / "model", Path(temporary) / "cache"
        subprocess.run([sys.executable, "-c", SAVE, model, json.dumps(SIZES)], check=True)
        shutil.copytree(TOKENIZER, model, dirs_exist_ok=True)
        size, largest = (model / "model.safetensors").stat().st_size, 0
        print(f"the weights take {size / 1e6:.0f} MB in 16 bits", flush=True)
        for chip in ("m1", "m4"):
            generate = [anekit, "generate", str(model), "--prompt", "w5 " * 20, "--max-tokens", "4"]
            for run in ("compiling", "cached"):
                result, peak, seconds = measure([*generate, "--ignore-eos", "--device", f"sim:{chip}"], cache)
                largest = max(largest, peak)
                figures = f"{peak / 1e6:.0f} MB, {peak / size:.2f} times the weights, {seconds:.0f} s"
                print(f"{chip}, {run}: {len(result['tokens'])} tokens, {figures}", flush=True)
            compiled = next(cache.rglob("plan.json")).parent
            report = measure([anekit, "check", str(compiled), "--chip", chip], cache)[0]["reports"][0]
            rules = sorted({f"{finding['severity']} {finding['rule']}" for finding in report["findings"]})
            print(
                f"{chip}: {report['verdict']}, estimated {report['estimate_ms']:.1f} ms a token, {rules}",
                flush=True,
            )
            shutil.rmtree(cache)
    if largest > 2 * size:
        sys.exit("the memory passed twice the weights' size")


if __name__ == "__main__":
    main()
