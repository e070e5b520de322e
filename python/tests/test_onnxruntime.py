"""The execution provider in stock ONNX Runtime, against its CPU provider."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from anekit.onnxruntime import library_path
from huggingface_hub import hf_hub_download

RANDOM = np.random.default_rng(0)
PROVIDER = "AnekitExecutionProvider"


@pytest.fixture(scope="module", autouse=True)
def registered():
    ort.register_execution_provider_library("anekit", library_path())
    yield
    ort.unregister_execution_provider_library("anekit")


def session(model, profile=None, **settings):
    options = ort.SessionOptions()
    devices = [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]
    options.add_provider_for_devices(devices, {"device": "sim", **settings})
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile / "profile")
    return ort.InferenceSession(model, options, enable_fallback=False)


def error(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def compare(model, runs, folder, **settings):
    """Gives the largest error, the number of our pieces that ran, and the ops that ONNX Runtime ran."""
    ours, theirs = session(model, folder, **settings), ort.InferenceSession(model)
    worst = max(
        error(*pair)
        for inputs in runs
        for pair in zip(ours.run(None, inputs), theirs.run(None, inputs), strict=True)
    )
    ran = [
        event["args"]
        for event in json.loads(Path(ours.end_profiling()).read_text())
        if event["cat"] == "Node"
    ]
    pieces, others = (
        {node["op_name"] for node in ran if (node["provider"] == PROVIDER) == is_ours}
        for is_ours in (True, False)
    )
    print(f"off by {worst:.2%}, in {len(pieces)} piece(s), beside {others or 'nothing'}")
    return worst, len(pieces), others


def tiny(body, x="float[N, 32]", y="float[N, 32]"):
    """With the weights `a` and `b`, and `q` and `scale` of int8."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 19]> tiny ({x} x) => ({y} y) {{ {body} }}'
    )
    weights = {name: RANDOM.standard_normal((32, 32), np.float32) / 4 for name in "ab"}
    weights |= {"q": RANDOM.integers(-100, 100, (32, 32), np.int8), "scale": np.array(0.01, np.float32)}
    words = re.findall(r"\w+", body)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(own, name) for name, own in weights.items() if name in words
    )
    return model.SerializeToString()


def rows(*counts):
    return [{"x": RANDOM.standard_normal((count, 32), np.float32)} for count in counts]


def test_minilm_at_several_lengths(tmp_path):
    def text(length):
        ids = RANDOM.integers(1000, 9000, (1, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    worst, pieces, others = compare(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), map(text, [7, 32, 100, 7]), tmp_path
    )
    assert 0 < worst < 0.02 and pieces == 1 and not others


def test_resnet_50(tmp_path, media):
    import torch
    import transformers
    from PIL import Image

    name, path = "microsoft/resnet-50", tmp_path / "resnet.onnx"
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(
        Image.open(media / "picture.jpg"), return_tensors="pt"
    ).pixel_values
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    torch.onnx.export(model, (pixels,), path, input_names=["image"], dynamo=False)
    worst, pieces, others = compare(path, [{"image": pixels.numpy()}], tmp_path)
    assert 0 < worst < 0.02 and pieces == 1 and not others


def test_silero_vad_with_its_branches_and_its_state(tmp_path):
    model = str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))
    theirs, state, runs = ort.InferenceSession(model), np.zeros((2, 1, 128), np.float32), []
    for rate, count in [(16000, 576)] * 4 + [(8000, 288)]:
        time = (np.arange(count) + len(runs) * count) / rate
        vowel = sum(np.sin(2 * np.pi * 130 * harmonic * time) / harmonic for harmonic in range(1, 20))
        runs.append({"input": 0.2 * vowel[None].astype(np.float32), "state": state, "sr": np.array(rate)})
        state = theirs.run(None, runs[-1])[1]
    worst, pieces, others = compare(model, runs, tmp_path)
    assert 0 < worst < 0.02 and pieces == 1 and not others


@pytest.mark.parametrize(
    ("between", "op", "reason"),
    [
        (
            "u, i, j, n = Unique(h) first = ReduceMin(u) k = Add(h, first)",
            "Unique",
            "the op Unique is not implemented",
        ),
        (
            """one = Constant<value = int64[1] {1}>() r = Unsqueeze(h, one) p, i = MaxPool<kernel_shape = [1]>(r)
            f = Cast<to = 1>(i) s = Squeeze(f, one) k = Mul(h, s)""",
            "MaxPool",
            "output 1",
        ),
        ("d = Cast<to = 11>(h) e = Sin(d) k = Cast<to = 1>(e)", "Sin", "float64"),
    ],
)
def test_a_model_is_split_around_what_we_lack(between, op, reason, tmp_path, capfd):
    model = tiny(f"w = DequantizeLinear(q, scale) h = MatMul(x, a) {between} y = MatMul(k, w)")
    worst, pieces, others = compare(model, rows(3, 5), tmp_path)
    assert worst < 0.02 and pieces == 2 and op in others and not {"MatMul", "DequantizeLinear"} & others
    assert reason in capfd.readouterr().err


def test_light_work_and_loops_stay_with_onnx_runtime(tmp_path):
    turn = "turn (int64 i, bool c, float[N, 32] v) => (bool d, float[N, 32] w) { d = Identity(c) w = MatMul(v, a) }"
    model = tiny(f'h = Relu(x) n = Constant<value = int64 {{3}}>() y = Loop<body = {turn}>(n, "", h)')
    worst, pieces, others = compare(model, rows(2), tmp_path)
    assert worst < 0.02 and pieces == 1 and others == {"Relu", "Loop"}


def test_quantizing_and_the_cache(tmp_path):
    model, runs, cache = tiny("y = MatMul(x, a)"), rows(64, 64, 9), tmp_path / "cache"
    plain, *_ = compare(model, runs, tmp_path, device="cpu")
    for device in ["sim", "cpu"]:
        lost, *_ = compare(model, runs, tmp_path, device=device, quantize="int8", cache=str(cache))
        assert plain < 1e-6 and 1e-3 < lost < 0.02
    assert len(list(cache.glob("compiled/*/plan.json"))) == 2


@pytest.mark.parametrize(
    ("settings", "word"),
    [({"devise": "sim"}, "`devise`"), ({"device": "gpu"}, "gpu"), ({"threads": "0"}, "threads")],
)
def test_a_wrong_option_is_refused(settings, word):
    with pytest.raises(Exception, match=word):
        session(tiny("y = MatMul(x, a)"), **settings)


def test_a_failed_run_is_an_error_and_the_next_one_works():
    ours = session(tiny("y = MatMul(x, a)", x="float[N, K]"))
    for _ in range(2):
        with pytest.raises(Exception, match="anekit: "):
            ours.run(None, {"x": np.ones((2, 31), np.float32)})
        assert ours.run(None, rows(2)[0])[0].shape == (2, 32)
    assert ours.run(None, rows(0)[0])[0].shape == (0, 32)


def test_many_sessions_and_threads():
    def held():
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return np.array(
            [int(status[key].split()[0]) for key in ["VmRSS", "Threads"]]
            + [len(list(Path("/proc/self/fd").iterdir()))]
        )

    model, runs = tiny("h = MatMul(x, a) y = MatMul(h, b)"), rows(*[1, 2, 3, 4] * 25)
    expected = [ort.InferenceSession(model).run(None, inputs)[0] for inputs in runs]
    for count in range(220):
        assert error(session(model).run(None, runs[0])[0], expected[0]) < 0.02
        if count == 19:
            before = held()
    assert (held() - before <= [4000, 2, 0]).all()
    shared = session(model)
    with ThreadPoolExecutor(4) as threads:
        for make in [lambda: shared, lambda: session(model)]:
            found = threads.map(lambda inputs, make=make: make().run(None, inputs)[0], runs)
            assert max(map(error, found, expected)) < 0.02


def test_the_example(root, recorded):
    model = recorded("text.onnx")[0]
    command = [sys.executable, root / "examples/provider.py", model, model.with_suffix(".inputs.npz")]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines and all(float(line.split()[-1]) < 0.05 for line in lines)
