"""Runs each page's Python examples in order. Tiny models stand where the examples name files and Hub ids."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if re.search(r"^(import|from) anekit", page.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, recorded, counting, encoders, networks, media, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(recorded("compressed.mlpackage")[0], "model.mlpackage")
    shutil.copytree(recorded("state.mlpackage")[0], "stateful.mlpackage")
    shutil.copy(recorded("text.onnx")[0], "model.onnx")
    shutil.copytree(counting, "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(encoders / "dense", "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(encoders / "bert-reranker", "cross-encoder/ms-marco-MiniLM-L6-v2")
    shutil.copytree(networks / "whisper", "openai/whisper-tiny")
    shutil.copytree(networks / "vit", "google/vit-base-patch16-224")
    shutil.copy(media / "tone.mp3", "talk.mp3")
    shutil.copy(media / "picture.jpg", "cat.jpg")
    Path("notes.txt").write_text("w8 w9 w10 " * 500)
    text, names = page.read_text(), {}
    examples = list(EXAMPLE.finditer(text))
    assert examples
    for example in examples:
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], page, "exec"), names)  # noqa: S102
    if "ort" in names:
        del names["session"]
        names["ort"].unregister_execution_provider_library("anekit")
