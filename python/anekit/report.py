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
        host_steps: How many steps run on the host.
        kept_in_fp32: The layers that stay on the host because fp16 would get them wrong.
    """

    ok: bool
    chip: str
    verdict: str
    findings: list[Finding]
    estimate_ms: float | None
    estimate_with_copies_ms: float | None
    output_error: float | None
    host_steps: int
    kept_in_fp32: list[str]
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
    quantize: str | None = None,
    tolerance: float | None = None,
) -> Report:
    """Says whether a model runs on a chip, why not, and how fast it may be. It needs no Mac.

    Args:
        model: What `anekit.load` takes, or a language model's Hub id or folder.
        inputs: Arrays by name, or the only one. With them the simulator runs beside fp32, and the report
            names the first op that overflows, underflows or drifts. A torch module needs them. For a file,
            a list of dicts gives several samples.
        chip: `m1` to `m6`, with `-pro`, `-max` or `-ultra`; by default this Mac's, or else m4.
        as_is: Check the program as it is written, with no rewriting or scaling.
        function: Of a model with several, the one to check.
        shapes: Fixes flexible inputs, by name.
        quantize: Check it with `int8` or `int4` weights.
        tolerance: The largest error against fp32 that passes; by default 0.1.
    """
    settings = {
        "as_is": as_is,
        "function": function,
        "shapes": list((shapes or {}).items()),
        "quantize": quantize,
        "tolerance": tolerance,
    }
    is_several = isinstance(inputs, list) and bool(inputs) and all(isinstance(one, Mapping) for one in inputs)
    first, *others = inputs if is_several and not is_torch_module(model) else [inputs]
    with on_disk(model, first) as (path, arrays):
        title = type(model).__name__ if is_torch_module(model) else path
        samples = [arrays, *map(dict, others)]
        ok, as_json, text, page = interruptibly(lambda: _native.check(path, title, samples, chip, settings))
    found = json.loads(as_json)
    return Report(
        ok,
        found["chip"],
        found["verdict"],
        [Finding(**finding) for finding in found["findings"]],
        found["estimate_ms"],
        found["estimate_with_copies_ms"],
        found["output_error"],
        found["host_steps"],
        found["kept_in_fp32"],
        as_json,
        text,
        page,
    )
