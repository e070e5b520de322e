"""Times eight requests at once through `serve`, beside eight sequences in llama.cpp."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from common import ANEKIT, run
from generate import MODEL, checkpoint_of, llama_cpp, weight_counts
from race import DEVICES, Race, parser, show
from serve import TOPICS, send
from serving import Server, serving

TOKENS = 64


def rate(server: Server) -> tuple[float, int]:
    """Tokens a second in all, with the prompts' time, and a prompt's length."""

    def usage(topic: str) -> Any:
        settings = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
        return json.load(send(server, "completions", prompt=f"This is the story of {topic}.", **settings))[
            "usage"
        ]

    start = time.perf_counter()
    with ThreadPoolExecutor(len(TOPICS)) as pool:
        used = list(pool.map(usage, TOPICS))
    return sum(it["completion_tokens"] for it in used) / (time.perf_counter() - start), used[0][
        "prompt_tokens"
    ]


def measure(threads: int, rounds: int) -> list[Race]:
    checkpoint = checkpoint_of(MODEL)
    race = Race(
        f"{len(TOPICS)} requests at once, 16 bits",
        "llama.cpp F16",
        "tokens",
        "flops_per_s",
        2 * sum(weight_counts(checkpoint)),
    )
    with ExitStack() as stack:
        servers = {
            device: stack.enter_context(serving(ANEKIT, MODEL, "--device", device, "--threads", threads))
            for device in DEVICES
        }
        # These requests also load the programs.
        prompt = max(rate(server)[1] for server in servers.values())
        for _ in range(rounds):
            race.rates["peer"].append(
                run(llama_cpp(checkpoint, "F16", threads, len(TOPICS), prompt, TOKENS - 1))["tokens_per_s"]
            )
            for device, server in servers.items():
                race.rates[device].append(rate(server)[0])
    return [race]


if __name__ == "__main__":
    given = parser(__doc__, rounds=5).parse_args()
    show(measure(given.threads, given.rounds), given.threads)
