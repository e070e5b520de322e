"""Whether a model runs on a chip, and how well."""

import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._background import interruptibly
from ._sources import is_torch_module, on_disk


@dataclass(frozen=True)
class Finding:
    """One rule, at the layer that `op` names. `severity` is `error`, `warning` or `note`."""

    rule: str
    op: str
    severity: str
    message: str
    fix: str
    evidence: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `anekit.check` found. It prints as `anekit check` does, and is a page in a notebook.

    Attributes:
        ok: False for the verdicts `blocked` and `unknown`, and if any finding is an error.
        chip: The chip that it is about.
        verdict: `runs`, `runs-rewritten`, `needs-host`, `blocked` or `unknown`.
        findings: The gravest first.
        estimate_ms: The estimated time on the engine, without steps on the host; None if nothing runs there.
        estimate_with_copies_ms: The same, with inputs copied in and outputs copied out.
        output_error: Given inputs, the largest relative error among the simulator's outputs, against fp32.
    """

    ok: bool
    chip: str
    verdict: str
    findings: list[Finding]
    estimate_ms: float | None
    estimate_with_copies_ms: float | None
    output_error: float | None
    _json: str = field(compare=False)
    _text: str = field(compare=False)
    _page: str = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """All of it, with each layer and program, as in `anekit check --json`."""
        return dict(json.loads(self._json))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles from reaching the notebook.
        style = "width: 100%; height: 36em; border: 0"
        return f'<iframe sandbox title="anekit check" style="{style}" srcdoc="{html.escape(self._page)}"></iframe>'


def check(
    model: Any,
    inputs: Any = None,
    *,
    chip: str | None = None,
    as_is: bool = False,
    function: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Report:
    """Says whether a model runs on a chip, why not, and how fast it may be. It needs no Mac.

    Args:
        model: What `anekit.load` takes, or a language model's Hub id or folder.
        inputs: Arrays by name, or the only one. With them the simulator runs beside fp32, and the report
            names the first op that overflows, underflows or drifts. A torch module needs them.
        chip: `m1` to `m6`, with `-pro`, `-max` or `-ultra`; by default this Mac's, or else m4.
        as_is: Check the program as it is written, with no rewriting or scaling.
        function: Of a model with several, the one to check.
        shapes: Fixes flexible inputs, by name.
    """
    settings = {"as_is": as_is, "function": function, "shapes": list((shapes or {}).items())}
    with on_disk(model, inputs) as (path, arrays):
        title = type(model).__name__ if is_torch_module(model) else path
        ok, as_json, text, page = interruptibly(lambda: _native.check(path, title, arrays, chip, settings))
    found = json.loads(as_json)
    return Report(
        ok,
        found["chip"],
        found["verdict"],
        [Finding(**finding) for finding in found["findings"]],
        found["estimate_ms"],
        found["estimate_with_copies_ms"],
        found["output_error"],
        as_json,
        text,
        page,
    )
