"""Turns a torch module into an ONNX file. torch is imported only when this is used."""

import contextlib
import importlib
import inspect
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidInputError, UnsupportedError


@contextlib.contextmanager
def exported(module: Any, example_inputs: Any) -> Iterator[tuple[Path, dict[str, NDArray[Any]]]]:
    """Gives a temporary .onnx of the module in evaluation mode, and the inputs as arrays by name.

    `example_inputs` is a tensor or array, a sequence of them, or a dict. Inputs are named after the parameters
    of `forward`. Arguments that are not tensors, such as flags, are fixed in the model.
    """
    torch = _import_exporter()
    if not isinstance(module, torch.nn.Module):
        raise InvalidInputError(f"expected a torch.nn.Module, not {type(module).__name__}")
    positional, by_keyword = _arguments(torch, module, example_inputs)
    tensors = {name: value for name, value in (positional | by_keyword).items() if torch.is_tensor(value)}
    with tempfile.TemporaryDirectory(prefix="anekit-") as folder:
        path = Path(folder) / "model.onnx"
        try:
            with _evaluating(module):
                torch.onnx.export(
                    module,
                    tuple(positional.values()),
                    path,
                    kwargs=by_keyword,
                    input_names=list(tensors),
                    dynamo=True,
                    verbose=False,
                )
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UnsupportedError(
                f"torch cannot export {type(module).__name__}: {cause}",
                "check that the module runs on these inputs, and that torch.export.export accepts it",
            ) from error
        yield path, {name: _array(torch, tensor) for name, tensor in tensors.items()}


def _import_exporter() -> Any:
    for name in ("torch", "onnx", "onnxscript"):
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise UnsupportedError(
                f"exporting a torch module needs `{name}`", "pip install torch onnx onnxscript"
            ) from error
    return importlib.import_module("torch")


def _arguments(torch: Any, module: Any, given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The positional and the keyword arguments of `forward`, both by name."""
    if given is None:
        raise InvalidInputError("a torch module needs example inputs", "pass a tensor, a tuple or a dict")
    args = () if isinstance(given, Mapping) else given if isinstance(given, (tuple, list)) else (given,)
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*args, **(given if isinstance(given, Mapping) else {}))
    except TypeError as error:
        expected = ", ".join(signature.parameters)
        raise InvalidInputError(f"the example inputs do not fit forward({expected})", f"{error}") from None
    names: list[str] = []
    for name, value in bound.arguments.items():
        is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{at}" for at in range(len(value))] if is_variadic else [name]
    dtype = next(
        (weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32
    )
    return (
        {name: _tensor(torch, name, value, dtype) for name, value in zip(names, bound.args, strict=False)},
        {name: _tensor(torch, name, value, dtype) for name, value in bound.kwargs.items()},
    )


def _tensor(torch: Any, name: str, value: Any, float_dtype: Any) -> Any:
    if isinstance(value, (tuple, list, Mapping)):
        raise UnsupportedError(
            f"the input `{name}` is nested", "wrap the module so that it takes plain tensors"
        )
    if isinstance(value, np.ndarray):
        tensor = torch.from_numpy(value.copy())
        return tensor.to(float_dtype) if tensor.is_floating_point() else tensor
    # The exporter would take one tensor that is given twice for one input.
    return value.detach().clone() if torch.is_tensor(value) else value


def _array(torch: Any, tensor: Any) -> NDArray[Any]:
    return np.asarray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy())


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    # Each part gets its own flag back, since a model in training may hold frozen layers.
    flags = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, flag in flags:
            part.training = flag
