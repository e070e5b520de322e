"""Times `embed` with all-MiniLM-L6-v2 on `cpu` and `sim` beside ONNX Runtime, taking turns."""

import argparse
import random
import statistics
import time

import numpy as np
import onnxruntime
from compare import ANEKIT, PROSE, WORK, processor, run
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
PEER = "ONNX Runtime"
BATCH = 32


class Peer:
    def __init__(self, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(256)

    def rate(self, texts: list[str]) -> float:
        """Texts per second, with tokenizing and without pooling, in batches of like length."""
        ordered, start = sorted(texts, key=len), time.perf_counter()
        for first in range(0, len(ordered), BATCH):
            batch = self.tokenizer.encode_batch(ordered[first : first + BATCH])
            ids, mask = np.array([one.ids for one in batch]), np.array([one.attention_mask for one in batch])
            self.session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        return len(texts) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--words", type=int, nargs=2, default=[8, 48], help="the fewest and most in a text")
    parser.add_argument("--devices", nargs="+", default=["cpu", "sim"])
    parser.add_argument("--anekit", default=ANEKIT, help="the command to time")
    arguments = parser.parse_args()
    choose = random.Random(0)
    lengths = [choose.randint(*arguments.words) for _ in range(arguments.texts)]
    texts = [" ".join(choose.choices(PROSE.split(), k=length)) for length in lengths]
    WORK.mkdir(parents=True, exist_ok=True)
    (WORK / "texts.txt").write_text("\n".join(texts))
    command = [arguments.anekit, "embed", MODEL, "--file", WORK / "texts.txt", "-o", WORK / "embeddings.npy"]

    peer = Peer(arguments.threads)
    peer.rate(texts[: 2 * BATCH])
    rates: dict[str, list[float]] = {name: [] for name in [PEER, *arguments.devices]}
    for _ in range(arguments.rounds):
        rates[PEER].append(peer.rate(texts))
        for device in arguments.devices:
            report = run([*command, "--device", device, "--threads", arguments.threads, "--json"])
            rates[device].append(report["texts_per_s"])
    fewest, most = arguments.words
    print(f"{len(texts)} texts of {fewest} to {most} words, {arguments.threads} threads, on {processor()}")
    for name, own in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own, rates[PEER], strict=True))
        print(
            f"{name:>12}: median {statistics.median(own):6.1f} texts/s, best {max(own):6.1f}, ratio {ratio:.2f}"
        )


if __name__ == "__main__":
    main()
