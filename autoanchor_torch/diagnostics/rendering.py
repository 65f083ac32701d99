"""Reports as text and as JSON."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._formatting import as_numbers, format_pairs, format_percent, format_table
from .._logging import escape_control_characters
from ..datasets.boxes import Boxes
from ..models.formats import anchors_to_dict
from ..ops.metrics import MIN_SIDE
from .label_selection import select_flagged_labels
from .metrics import FitMetrics, scores_to_dict
from .verdict import Finding

_MAX_LINES = 25  # for one class
_MIN_ADVICE_LINES = 3


def findings_to_dict(findings: list[Finding]) -> dict[str, Any]:
    return {
        "advice": [finding.message for finding in findings],
        "findings": [finding.to_dict() for finding in findings],
    }


def metrics_to_dict(metrics: FitMetrics) -> dict[str, Any]:
    boxes = metrics.boxes
    scan = boxes.yolov5_scan
    anchors = metrics.evaluation.anchors
    fractions = "resolved", "training_bpr", "dropped", "under_a_cell"
    label_lists = "unmatched", "tiny", "seldom_trained", "crowded", "undecodable"
    layers = zip(metrics.strides, _list_layer_rows(metrics), anchors, metrics.is_out_of_range)
    return {
        **anchors_to_dict(anchors, metrics.evaluation.problem.strides),
        **scores_to_dict(metrics.overall),
        **{name: round(getattr(metrics, name), 6) for name in fractions},
        "suggested_img_size": metrics.suggested_img_size,
        "recommended_img_size": metrics.recommended_img_size,
        "recommended_p2": metrics.recommendation.add_layer,
        "boxes": len(boxes),
        "placeholders": metrics.evaluation.has_placeholders,
        "classes": [
            {"class": label, "name": boxes.names.get(label), **row, "starved": label in metrics.starved}
            for label, row in metrics.class_rows.items()
        ],
        "layers": [
            {"stride": stride, **row, "far_anchors": as_numbers(layer[mask])} for stride, row, layer, mask in layers
        ],
        **{name: labels_to_dicts(boxes, getattr(metrics, name)) for name in label_lists},
        "problems": [problem._asdict() for problem in boxes.problems],
        "discarded_images": scan.discarded_image_count if scan else None,
    }


def format_report(metrics: FitMetrics, advice: list[str], limit: int | None, plan: str) -> str:
    """Return the `advice` lines, the tables, `limit` flagged labels (all for 0, and none for None), and `plan`."""
    boxes = metrics.boxes
    total = {"boxes": len(boxes), **scores_to_dict(metrics.overall), "seldom_trained": len(metrics.seldom_trained)}
    layers = [
        (f"stride {stride:g}: {format_pairs(anchors, 4)}", row)
        for stride, anchors, row in zip(metrics.strides, metrics.evaluation.anchors, _list_layer_rows(metrics))
    ]
    summary = (
        f"Augmentation drops {format_percent(metrics.dropped)} of the labels, and BPR after it (training BPR) is "
        f"{metrics.training_bpr:.4f}. Recommended --img-size: {metrics.recommended_img_size}.\n"
        f"{format_percent(metrics.resolved)} of the labels over {MIN_SIDE:g} px match on the finest layer or on a "
        "stride up to their short side."
    )
    if flagged := format_flagged_labels(boxes, metrics.get_flagged_labels(), limit):
        summary += f"\n{flagged}"
    tail = join_paragraphs(format_table("layer", layers), summary, plan)

    # The table of one class takes 4 lines, with the blank ones around it.
    max_count = max(_MAX_LINES - 4 - len(tail.splitlines()), _MIN_ADVICE_LINES)
    if limit is None and len(advice) > max_count:
        shown = advice[: max_count - 1]
        advice = [*shown, f"--limit also prints {len(advice) - len(shown)} more findings"]
    advice_text = "\n- ".join(line.replace("\n", "\\n") for line in advice)
    return join_paragraphs(advice_text, format_class_table(boxes, total, metrics.class_rows), tail)


def _list_layer_rows(metrics: FitMetrics) -> list[dict[str, float]]:
    layers = zip(metrics.layers, metrics.served)
    return [{**scores_to_dict(scores), "served": round(best_matches, 6)} for scores, best_matches in layers]


def labels_to_dicts(boxes: Boxes, indices: Tensor) -> list[dict[str, Any]]:
    columns = (column[indices].tolist() for column in (boxes.file, boxes.row, boxes.cls, boxes.wh))
    return [
        {"file": boxes.files[file], "row": row, "class": cls, "wh": [round(side, 3) for side in wh]}
        for file, row, cls, wh in zip(*columns)
    ]


def format_flagged_labels(boxes: Boxes, flagged: Mapping[str, Tensor], limit: int | None) -> str:
    """Return the counts of `flagged` labels and of invalid rows and, unless `limit` is None, that many of each."""
    count = int(torch.cat(list(flagged.values())).bincount().count_nonzero())
    problems = boxes.problems
    summary = ", ".join(f"{reason}: {len(part):,}" for reason, part in flagged.items() if len(part))
    titles = []
    if count:
        titles.append(f"Flagged labels: {count:,} ({summary})")
    if problems:
        titles.append(f"Invalid rows and files: {len(problems):,}")
    if not titles:
        return ""
    if limit is None:
        return f"{'. '.join(titles)}. To list them, pass --limit N (0 for all)."
    reasons = select_flagged_labels(boxes, flagged, limit)
    rows = []
    for label, label_reasons in zip(labels_to_dicts(boxes, boxes.cls.new_tensor(list(reasons))), reasons.values()):
        width, height = label["wh"]
        text = f"class {label['class']}, {width:.4g} x {height:.4g} px: {', '.join(label_reasons)}"
        rows.append((label["file"], label["row"], text))
    rows += problems[: limit or None]
    directory = os.path.dirname(os.path.commonprefix([file for file, _, _ in rows]))  # noqa: RUF071
    lines = [f"Listing {len(rows):,} of {count + len(problems):,}{f', in {directory}' if directory else ''}:"]
    for file, row, text in rows:
        path = file[len(directory) :].lstrip("/\\") if directory else file
        lines.append(f"  {path}{f':{row}' if row else ''}: {text}".replace("\n", "\\n"))
    return "\n".join(titles + lines)


def format_class_table(boxes: Boxes, total: Mapping[str, float], classes: Mapping[int, Mapping[str, float]]) -> str:
    rows = [
        (escape_control_characters(f"{label} {boxes.names.get(label, '')}").replace("\n", " "), metrics)
        for label, metrics in classes.items()
    ]
    return format_table("class", rows if len(rows) == 1 else [("all", total), *rows])


def join_paragraphs(*paragraphs: str) -> str:
    return escape_control_characters("\n\n".join(filter(None, paragraphs)))
