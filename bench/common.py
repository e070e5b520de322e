"""What the benchmarks share."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
ANEKIT = ROOT / "target/release/anekit"
WORK = ROOT / "target/bench"
PROSE = (
    "The orchard lay on the south side of the hill, where the frost came late and left early. Each autumn "
    "the family picked the apples by hand, sorted them in the barn, and drove the best of them to market."
)


class Finished(NamedTuple):
    output: bytes
    peak_bytes: int
    user_seconds: float
    system_seconds: float


def finish(command: Sequence[object], cache: Path = WORK / "cache", quiet: bool = False) -> Finished:
    """Runs a command, which must succeed. With `quiet`, its stderr is shown only if it does not."""
    words, environment = [str(part) for part in command], os.environ | {"ANEKIT_CACHE": str(cache)}
    with tempfile.TemporaryFile() as messages:
        stderr = messages if quiet else None
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=stderr, env=environment) as child:
            assert child.stdout
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            messages.seek(0)
            said = (messages.read() or output)[-2000:].decode(errors="replace")
            sys.exit(f"{' '.join(words[:2])} ended with {os.waitstatus_to_exitcode(status)}\n{said}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return Finished(output, usage.ru_maxrss * bytes_per_unit, usage.ru_utime, usage.ru_stime)


def run(command: Sequence[object]) -> dict[str, Any]:
    """A command's JSON, with its peak memory added."""
    finished = finish(command)
    return dict(json.loads(finished.output), peak_mb=finished.peak_bytes / 1e6)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    simd = next(
        (label for flag, label in [("avx512f", "AVX-512"), ("avx2", "AVX2")] if flag in text),
        platform.machine(),
    )
    return f"{name[1] if name else platform.processor()}, {simd}"
