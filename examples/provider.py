"""Runs an ONNX model through anekit's provider, and compares it with ONNX Runtime's own.

Usage: provider.py MODEL.onnx INPUTS.npz
"""

import sys

import numpy as np
import onnxruntime as ort
from anekit.onnxruntime import library_path

model, inputs = sys.argv[1], dict(np.load(sys.argv[2]))

ort.register_execution_provider_library("anekit", library_path())
options = ort.SessionOptions()
options.add_provider_for_devices([d for d in ort.get_ep_devices() if "anekit" in d.ep_name.lower()], {})
session = ort.InferenceSession(model, options)

expected = ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, inputs)
for port, found, exact in zip(session.get_outputs(), session.run(None, inputs), expected, strict=True):
    print(f"{port.name}: differs by at most {np.abs(np.subtract(found, exact, dtype=float)).max():.2g}")
