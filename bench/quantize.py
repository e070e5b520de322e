"""Measures what --quantize costs against transformers in fp32."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import ANEKIT, ROOT, run
from transformers import AutoModelForCausalLM

FORMS = ["none", "int8", "int4"]
TEXTS = sorted((ROOT / "crates/cli/tests/fixtures/texts").glob("*.txt"))


def anekit(command: str, model: str, form: str, device: str) -> list[object]:
    flag = [] if form == "none" else ["--quantize", form]
    return [ANEKIT, command, model, "--json", "--device", device, *flag]


def accuracy(model: str, device: str) -> None:
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    print(f"| Weights, on {device} | Text | Mean KL | Same top token | Perplexity |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "logits.npy"
        for form in FORMS:
            for text in TEXTS:
                flags = ["--file", text, "--max-tokens", 256, "--logits", file]
                report = run([*anekit("score", model, form, device), *flags])
                with torch.no_grad():
                    expected = reference(torch.tensor([report["tokens"]])).logits[0].double().log_softmax(-1)
                found = torch.from_numpy(np.load(file)).double().log_softmax(-1)
                divergence = (expected.exp() * (expected - found)).sum(-1).mean()
                agreement = (expected.argmax(-1) == found.argmax(-1)).double().mean()
                print(
                    f"| {form} | {text.stem} | {divergence:.4f} | {agreement:.1%} | {report['perplexity']:.2f} |"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    accuracy(arguments.model, arguments.device)


if __name__ == "__main__":
    main()
