"""Decoding with and without guessed tokens."""

import argparse
import json
import subprocess
import sys
from typing import Any

from common import ANEKIT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The ferry leaves the north pier at seven each morning, weather permitting. It carries twelve cars and "
    "ninety passengers, calls at two small islands, and returns before dusk. Tickets are sold on board, "
    "and bicycles travel free. In winter the second island is served only on Tuesdays and Fridays."
)
PROMPTS = {
    "copying": f"Repeat this text exactly, word for word:\n\n{PASSAGE}",
    "writing": "Why is the sky blue?",
}
ROUNDS = 3


def generate(anekit: str, device: str, prompt: str, guesses: int) -> Any:
    flags = f"--json --temperature 0 --max-tokens 96 --device {device} --speculate {guesses}".split()
    return json.loads(subprocess.check_output([anekit, "generate", MODEL, "--prompt", prompt, *flags]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("anekit", nargs="?", default=str(ANEKIT), help="the command to measure")
    parser.add_argument("devices", nargs="*", default=["cpu", "sim"])
    given = parser.parse_args()
    anekit = given.anekit
    for device in given.devices:
        for task, prompt in PROMPTS.items():
            runs = [generate(anekit, device, prompt, guesses) for _ in range(ROUNDS) for guesses in (0, 4)]
            if any(run["tokens"] != runs[0]["tokens"] for run in runs):
                sys.exit(f"guessing changed the answer: {task} on {device}")
            plain, guessed = (max(run["decode_tokens_per_s"] for run in runs[at::2]) for at in (0, 1))
            print(
                f"{device}, {task}: {plain:.1f} -> {guessed:.1f} tokens/s, "
                f"{runs[0]['dispatches_per_token']:.2f} -> {runs[1]['dispatches_per_token']:.2f} dispatches "
                f"a token, {runs[1]['accepted_tokens']} of {runs[1]['drafted_tokens']} guesses right"
            )


if __name__ == "__main__":
    main()
