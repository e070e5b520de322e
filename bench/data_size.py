"""Runs `embed` and `train` on the usual amount of data and on ten times as much, with tiny models.

With those the time and memory are the data's, not the model's. Times are the command's CPU seconds.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

from common import ANEKIT, PROSE, ROOT, finish

ENCODER = ROOT / "crates/cli/tests/fixtures/encoders/plain"
LINES = 20_000


def cost(arguments: list[object], cache: Path) -> str:
    finished = finish([ANEKIT, *arguments, "--device", "cpu", "--threads", 1, "--json"], cache, quiet=True)
    return f"{finished.user_seconds + finished.system_seconds:.2f} s, {finished.peak_bytes / 1e6:.0f} MB"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    choose, words = random.Random(0), PROSE.split()
    print("| Lines | `embed` | `train`, text | `train`, JSON Lines |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for count in (LINES, 10 * LINES):
            with (work / "data.txt").open("w") as plain, (work / "data.jsonl").open("w") as objects:
                for _ in range(count):
                    text = " ".join(choose.choices(words, k=choose.randint(8, 48)))
                    plain.write(text + "\n")
                    objects.write(json.dumps({"text": text}) + "\n")
            cells = [
                cost(["embed", ENCODER, "--file", work / "data.txt", "-o", work / "out.npy"], work / "cache")
            ]
            for data in ("data.txt", "data.jsonl"):
                flags = ["--data", work / data, "--steps", 2, "--out", work / "run"]
                cells.append(cost(["train", "tiny", "--from-scratch", *flags], work / "cache"))
                shutil.rmtree(work / "run")
            print(f"| {count:,}, {(work / 'data.txt').stat().st_size / 1e6:.0f} MB | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
