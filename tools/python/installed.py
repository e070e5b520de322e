"""Tries the package that install-check has put in this interpreter's environment."""

import ctypes
import json
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import anekit
import numpy as np
from anekit.onnxruntime import library_path

MODEL = Path(__file__).parents[2] / "crates/anekit/tests/fixtures/coreml/compressed.mlpackage"


def main() -> None:
    package = Path(anekit.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
    assert [name.split(">")[0] for name in requires("anekit") or []] == ["numpy"]
    assert hasattr(ctypes.CDLL(library_path()), "CreateEpFactories")

    model = anekit.LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
    answer = model.generate("What is the capital of France?", max_tokens=12, temperature=0)
    assert "Paris" in answer, answer

    encoder = anekit.Encoder("sentence-transformers/all-MiniLM-L6-v2")
    kettle, water, train = encoder.encode(["The kettle is on.", "Water is boiling.", "The train is late."])
    assert kettle @ water > kettle @ train

    inputs, expected = (np.load(MODEL.with_suffix(f".{side}.npz")) for side in ("inputs", "outputs"))
    y = anekit.load(MODEL).predict(inputs)["y"]
    np.testing.assert_allclose(y, expected["y"], atol=0.02 * np.abs(y).max())

    printed = subprocess.check_output([Path(sys.prefix) / "bin/anekit", "check", MODEL, "--json"])
    assert json.loads(printed)["reports"][0]["verdict"].startswith("runs")
    print(f"passed on {model.device}: {answer}")


if __name__ == "__main__":
    main()
