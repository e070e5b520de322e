"""anekit as an execution provider of ONNX Runtime 1.24 or later."""

from anekit import _native

__all__ = ["library_path"]


def library_path() -> str:
    """The library to give to `onnxruntime.register_execution_provider_library`."""
    return str(_native.__file__)
