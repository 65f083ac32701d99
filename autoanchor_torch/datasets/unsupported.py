"""Recognition of the annotation formats that are not read, so that an error can name them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .._io import read_head

_NUMBER = rb"-?[\d.]+(?:[eE][-+]?\d+)?"
_NAME = rb"[A-Za-z]\S*"
_UNSUPPORTED_SIGNATURES = {
    ".json": {"LabelMe": rb'"(?:shapes|imageData|imagePath)"\s*:'},
    ".xml": {"CVAT XML": rb"<annotations[\s>]", "LabelMe": rb"<polygon>[\s\S]{0,200}<pt>"},
    ".txt": {
        "DOTA": rb"(?m)^imagesource:|^(?:%b[ \t]+){8}%b" % (_NUMBER, _NAME),
        "KITTI": rb"(?m)^%b(?:[ \t]+%b){14,15}\s*$" % (_NAME, _NUMBER),
        "CSV": rb"\A(?:[^,;\s]*[,;] ?){4}",
    },
    ".csv": {"CSV": rb"(?m)^(?:[^,;\t\n]*[,;\t]){4}"},
}
_MAX_PROBED_FILES = 50
_PROBED_BYTES = 4096


def check_supported(files: Sequence[str]) -> None:
    unsupported = find_unsupported(files)
    if unsupported:
        raise ValueError(
            f"{unsupported[1]} is in {unsupported[0]} format, which is not supported: convert the labels to COCO, "
            "Pascal VOC, or YOLO's rows of space-separated numbers"
        ) from None


def find_unsupported(files: Sequence[str]) -> tuple[str, str] | None:
    """Return the format name and path of a file in an unsupported format, among the first `files` of each suffix."""
    for suffix, signatures in _UNSUPPORTED_SIGNATURES.items():
        for path in [path for path in files if path.lower().endswith(suffix)][:_MAX_PROBED_FILES]:
            head = read_head(path, _PROBED_BYTES)
            for name, signature in signatures.items():
                if re.search(signature, head):
                    return name, path
    return None
