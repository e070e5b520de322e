"""Models and texts as the extension takes them: a path, and valid Unicode."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .errors import InvalidInputError

Path = str | os.PathLike[str]


def path_of(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        raise InvalidInputError(f"a {type(model).__name__} is not a model", "give its path or its Hub id")
    return os.fsdecode(model)


def whole(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"character {error.start} of a text is half of a surrogate pair"
        raise InvalidInputError(cause, "decode the text with the encoding that it was saved in") from None
    return text


def is_torch_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


@contextmanager
def on_disk(model: Any, inputs: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The model's path, and its inputs by name. An only input may have no name."""
    if is_torch_module(model):
        from .torch_export import exported

        with exported(model, inputs) as (path, arrays):
            yield os.fspath(path), dict(arrays)
    elif inputs is None:
        yield path_of(model), {}
    else:
        yield path_of(model), dict(inputs) if isinstance(inputs, Mapping) else {"": inputs}
