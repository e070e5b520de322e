"""Times Whisper beside faster-whisper in fp32, and measures memory on long recordings. Needs espeak-ng and sox."""

import subprocess
import sys
import time
from typing import Any

from common import ANEKIT, ROOT, WORK, run
from race import DEVICES, Race, parser, show

sys.path.append(str(ROOT / "tools/fixtures"))
import clips

SECONDS = 70


def memory(threads: int) -> None:
    """Before the peer is loaded, since a child's peak starts at that of its parent."""
    clips.save(WORK / "minute.wav", clips.talk(60))
    for minutes in (1, 6, 60):
        path = WORK / "long.flac"
        subprocess.run(["sox", WORK / "minute.wav", path, "repeat", str(minutes - 1)], check=True)
        report = run(
            [
                ANEKIT,
                "transcribe",
                "openai/whisper-tiny",
                path,
                "--device",
                "cpu",
                "--threads",
                threads,
                "--json",
            ]
        )
        # The first run may compile.
        if minutes > 1:
            print(f"whisper-tiny on {minutes} minutes: {report['peak_mb']:.0f} MB at the peak")


def weight_flops(config: Any, windows: int, tokens: int) -> float:
    """Of the products with weights. A window has 1500 frames, whose keys and values each decoder layer projects."""
    square = config.d_model**2
    encoding = 1500 * square * (12 * config.encoder_layers + 2 * config.decoder_layers)
    return float(
        2
        * (
            windows * encoding
            + tokens * (14 * square * config.decoder_layers + config.d_model * config.vocab_size)
        )
    )


def race_of(size: str, threads: int, rounds: int) -> Race:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel
    from transformers import AutoConfig

    model, converted = f"openai/whisper-{size}", WORK / f"whisper-{size}-ct2"
    if not converted.exists():
        TransformersConverter(model, copy_files=["tokenizer.json"]).convert(str(converted))
    peer = WhisperModel(str(converted), device="cpu", compute_type="float32", cpu_threads=threads)
    samples = clips.save(WORK / "talk.wav", clips.talk(SECONDS))
    race = Race(f"whisper-{size}, {SECONDS} s of speech", "faster-whisper", "s of audio", "flops_per_s")
    for _ in range(rounds):
        start = time.perf_counter()
        segments = list(peer.transcribe(samples, language="en", beam_size=1, temperature=0)[0])
        race.rates["peer"].append(SECONDS / (time.perf_counter() - start))
        for device in DEVICES:
            flags = ["--language", "en", "--device", device, "--threads", threads, "--json"]
            race.rates[device].append(
                run([ANEKIT, "transcribe", model, WORK / "talk.wav", *flags])["audio_s_per_s"]
            )
    windows, tokens = len({it.seek for it in segments}), sum(len(it.tokens) for it in segments)
    race.need = weight_flops(AutoConfig.from_pretrained(model), windows, tokens) / SECONDS
    return race


def measure(threads: int, rounds: int) -> list[Race]:
    return [race_of(size, threads, rounds) for size in ("tiny", "base")]


if __name__ == "__main__":
    arguments = parser(__doc__, rounds=5)
    arguments.add_argument("--memory", action="store_true", help="measure memory, and not speed")
    given = arguments.parse_args()
    if given.memory:
        memory(given.threads)
    else:
        show(measure(given.threads, given.rounds), given.threads)
