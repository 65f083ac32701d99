"""darknet's .data file, which specifies an image list and the class names."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .._darknet_syntax import parse_sections
from .._io import MAX_DARKNET_BYTES, read_lines, read_text
from .._logging import logger
from .annotations import Annotations
from .filesystem import format_windows_hint, normalize_path, resolve_path
from .yolo import read_image_list
from .yolo_files import DARKNET_LOOKUP


def read_darknet_data(path: str, split: str, data_format: str | None) -> Annotations:
    """Read the labels of the images that the key `split` of the file `path` lists."""
    entries: dict[str, str] = {}
    for section in parse_sections(read_text(path, MAX_DARKNET_BYTES)):  # darknet ignores [section] lines here
        for key, option in section.options.items():
            entries.setdefault(key, re.split(r"\s#", option.text)[0].strip().strip("\"'"))
    key = "valid" if split == "val" and "val" not in entries else split
    if not entries.get(key):
        keys = ", ".join(entries)[:200] or "no 'key = value' lines"
        raise ValueError(f"{path} has no '{key} =' line that specifies an image list; it has {keys}")
    # darknet resolves a path against its working directory, which is almost always an ancestor of the file.
    roots = [*map(str, Path(path).parents), os.getcwd()]

    def resolve_entry(key: str) -> str:
        entry = normalize_path(entries[key])
        sibling = os.path.join(os.path.dirname(path), os.path.basename(entry))  # the dataset was exported or moved
        subject = f"{path}: '{key} = {entries[key][:200]}'{format_windows_hint(entry)}"
        return resolve_path([*(os.path.join(root, entry) for root in roots), sibling], subject, os.path.isfile)

    annotations = read_image_list(resolve_entry(key), roots, data_format, DARKNET_LOOKUP)
    try:
        if entries.get("names"):
            names = read_lines(resolve_entry("names"), MAX_DARKNET_BYTES)
            annotations.names = {cls: name.strip() for cls, name in enumerate(names) if name.strip()}
    except (OSError, ValueError) as error:  # the anchors do not depend on the names
        logger.warning(f"the classes are read without names: {error}")
    return annotations
