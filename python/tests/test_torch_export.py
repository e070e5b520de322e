"""A torch module as a temporary ONNX file."""

import subprocess
import sys

import anekit
import numpy as np
import pytest
import torch
from anekit.errors import InvalidInputError, UnsupportedError
from anekit.torch_export import exported

X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(4, 4), torch.nn.Dropout()

    def forward(self, features, negate=False, *, shift):
        result = self.dropout(self.linear(features)) + shift
        return -result if negate else result


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_inputs_are_named_and_training_flags_come_back():
    net = Net()
    net.linear.eval()
    with exported(net, {"shift": X.double().numpy() * 2, "features": X, "negate": True}) as (path, inputs):
        assert list(inputs) == ["features", "shift"]
        (found,) = anekit.load(path, device="cpu").predict(inputs).values()
    assert not path.exists()
    assert (net.training, net.dropout.training, net.linear.training) == (True, True, False)
    np.testing.assert_allclose(found, net.eval()(X, True, shift=X * 2).detach(), atol=1e-6)


def test_a_failed_export_says_so_and_restores_the_flag():
    net = Branching()
    with pytest.raises(UnsupportedError, match="cannot export Branching"), exported(net, X):
        pass
    assert net.training


def test_wrong_inputs_name_the_parameters():
    with pytest.raises(InvalidInputError, match="features, negate, shift"), exported(Net(), {"x": X}):
        pass


def test_a_missing_exporter_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UnsupportedError, match="needs `onnxscript`"), exported(Branching(), X):
        pass


def test_importing_anekit_does_not_import_torch():
    code = "import sys, anekit, anekit.torch_export; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
