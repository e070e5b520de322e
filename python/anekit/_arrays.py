"""Takes whatever users give as an array apart, for the extension."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidInputError

Array = NDArray[Any]

_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bhiqBHIQefd"}
# Pillow's modes whose numbers are neither gray levels nor RGB.
_PLAIN_MODES = dict.fromkeys(["1", "LA"], "L") | dict.fromkeys(["P", "PA", "CMYK", "YCbCr", "HSV"], "RGB")


def packed(name: str, value: object) -> tuple[str, tuple[int, ...], bytes]:
    """The type's name, the shape, and the elements in row-major order."""
    if type(value) is not np.ndarray or value.dtype not in _NAMES:
        value = _plain(name, value)
    return _NAMES[value.dtype], value.shape, value.tobytes()


def _plain(name: str, value: Any) -> Array:
    remedy = "give an array of floats, integers or bools"
    if np.ma.is_masked(value):
        raise InvalidInputError(f"`{name}` has masked elements", "fill them in with `.filled(value)`")
    try:
        if hasattr(value, "getbands") and value.mode in _PLAIN_MODES:
            value = value.convert(_PLAIN_MODES[value.mode])
        elif hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
            value = value.numpy()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"`{name}` is not an array: {error}", remedy) from error
    dtype = array.dtype.newbyteorder("=") if array.dtype.kind in "biuf" else array.dtype
    if dtype not in _NAMES:
        raise InvalidInputError(f"`{name}` holds elements of type {array.dtype}", remedy)
    return array.astype(dtype, copy=False)
