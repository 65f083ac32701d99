"""Tables, percentages, anchors and shell commands as text."""

from __future__ import annotations

import math
import re
import shlex
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_HEADINGS = {
    "bpr": "BPR",
    "aat": "anchors/target",
    "mean_iou": "mean IoU",
    "served": "best match",
    "seldom_trained": "rarely assigned",
    "training_bpr": "training BPR",
}


def format_table(title: str, rows: Sequence[tuple[str, Mapping[str, float | str]]]) -> str:
    """Return a header and a line for each (name, metrics). Names are left-aligned, and metrics right-aligned."""
    lines = [[title, *(_HEADINGS.get(key, key) for key in rows[0][1])]]
    lines += [[name, *(_format_metric(*item) for item in metrics.items())] for name, metrics in rows]
    widths = [max(map(_get_display_width, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join([name + " " * (widths[0] - _get_display_width(name)), *map(str.rjust, values, widths[1:])])
        for name, *values in lines
    )


def format_comparison(scores: Mapping[str, Any], before_title: str = "before") -> list[str]:
    """Return a line for the metrics under `scores["before"]`, if any, and a line for the others."""
    after = {name: value for name, value in scores.items() if name != "before"}
    rows = {before_title: scores["before"], "after": after} if "before" in scores else {"fit": after}
    return [
        f"{title + ':':23}" + "  ".join(f"{_HEADINGS.get(key, key)} {_format_metric(key, row[key])}" for key in row)
        for title, row in rows.items()
    ]


def _format_metric(key: str, value: float | str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.2f}" if key == "aat" else f"{value:.4f}"


def _get_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def as_numbers(anchors: Tensor, digits: int = 6) -> list:
    """Return nested lists rounded to `digits` significant digits, with integral values as `int`."""
    if anchors.ndim > 1:
        return [as_numbers(part, digits) for part in anchors]
    rounded = (float(f"{side:.{digits}g}") for side in anchors.tolist())
    return [int(side) if side.is_integer() else side for side in rounded]


def format_pairs(layer: Tensor, digits: int = 6) -> str:
    """Return anchors (n, 2) in the notation of model files: `10,13, 16,30`."""
    return ", ".join(f"{width},{height}" for width, height in as_numbers(layer, digits))


def format_yaml_block(
    anchors: Tensor, strides: Tensor | None = None, digits: int = 6, notes: Sequence[str] = ()
) -> str:
    """Return the `anchors:` block of a model file for `anchors` (layers, per layer, 2).

    With `strides`, each row has a comment with its stride and its entry of `notes`, if there are any.
    """
    rows = [f"  - [{format_pairs(layer, digits)}]" for layer in anchors]
    if strides is not None:
        width = max(map(len, rows)) if notes else 0
        rows = [f"{row.ljust(width)}  # stride {stride:g}" for row, stride in zip(rows, strides.tolist())]
        if notes:
            rows = [f"{row}: {note}" for row, note in zip(rows, notes)]
    return "\n".join(["anchors:", *rows])


def format_percent(fraction: float) -> str:
    """Return a percentage with enough decimals that it rounds to neither 0% nor 100%."""
    margin = min(fraction, 1 - fraction)
    if margin >= 0.1 or margin <= 0:
        return f"{fraction:.0%}"
    if margin >= 0.001:
        return f"{fraction:.1%}"
    return f"{fraction:.{max(3, -math.floor(math.log10(100 * margin)))}%}"


def format_command(arguments: Sequence[str]) -> str:
    """Return a command line, quoted for cmd.exe on Windows and for POSIX shells elsewhere."""
    if sys.platform == "win32":
        return " ".join(map(_quote_for_cmd, arguments))
    return shlex.join(arguments)


def _quote_for_cmd(argument: str) -> str:
    if re.fullmatch(r"[\w@+:./\\-]+", argument):
        return argument
    # cmd.exe expands %NAME% even between quotes, but not %"NAME"%, which is undefined. The C runtime reads backslashes
    # before a quote as escapes.
    return "%".join('"' + re.sub(r"(\\+)$", r"\1\1", part) + '"' for part in argument.split("%"))
