"""Times the README's `generate` from its start to its first token, beside llama.cpp, and cold compiling."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import ANEKIT, WORK, run
from generate import MODEL, checkpoint_of, llama_cpp
from race import DEVICES, Race, parser, show

ASK = ["generate", MODEL, "--prompt", "What is the capital of France?"]


def seconds(anekit: Path, device: str, threads: int, cache: Path) -> float:
    command = [str(word) for word in (anekit, *ASK, "--device", device, "--threads", threads)]
    start, environment = time.perf_counter(), os.environ | {"ANEKIT_CACHE": str(cache)}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    ) as child:
        assert child.stdout and child.stdout.read(1), "it wrote nothing"
        taken = time.perf_counter() - start
        child.stdout.read()
    return taken


def cold_and_warm(anekit: Path, threads: int, rounds: int) -> str:
    with tempfile.TemporaryDirectory(dir=WORK) as cache:
        cold, *warm = (seconds(anekit, "sim", threads, Path(cache)) for _ in range(1 + rounds))
    return f"{cold:.1f} s on `sim` with an empty compile cache, then {statistics.median(warm):.2f} s"


def measure(threads: int, rounds: int) -> list[Race]:
    race = Race("the first token, from the process's start", "llama.cpp F16", "starts", None)
    prompt = len(run([ANEKIT, *ASK, "--device", "sim", "--json"])["prompt_tokens"])
    for _ in range(rounds):
        race.rates["peer"].append(
            1 / run(llama_cpp(checkpoint_of(MODEL), "F16", threads, 1, prompt, 1))["first_token_s"]
        )
        for device in DEVICES:
            race.rates[device].append(1 / seconds(ANEKIT, device, threads, WORK / "cache"))
    race.note = cold_and_warm(ANEKIT, threads, rounds)
    return [race]


if __name__ == "__main__":
    flags = parser(__doc__, rounds=7)
    flags.add_argument("--other", type=Path, action="append", default=[], help="another build of anekit")
    given = flags.parse_args()
    show(measure(given.threads, given.rounds), given.threads)
    for other in given.other:
        print(f"{other}: {cold_and_warm(other, given.threads, given.rounds)}")
