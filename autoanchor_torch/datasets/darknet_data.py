"""darknet's data sets: a list of images, and the .data file that names its lists and its classes."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .._io import MAX_DARKNET_BYTES, parse_sections, read_lines, read_text
from .._logging import logger
from .annotations import Annotations
from .foreign import refuse_foreign
from .yolo import read_yolo
from .yolo_files import YoloFiles, windows_hint


def read_darknet_data(path: str, split: str, data_format: str | None) -> Annotations:
    options = parse_sections(read_text(path, MAX_DARKNET_BYTES))[0].options
    entries = {key: re.split(r"\s#", option.text)[0].strip().strip("\"'") for key, option in options.items()}
    key = "valid" if split == "val" else split
    if not entries.get(key):
        keys = ", ".join(entries)[:200] or "no 'key = value' lines"
        raise ValueError(f"{path} has no '{key} =' line to name a list of images; it has {keys}")
    # darknet starts from its working directory, which is nearly always above the file.
    roots = [*map(str, Path(path).parents), os.getcwd()]
    labels = read_image_list(_locate(path, key, entries[key], roots), roots, data_format)
    try:
        if entries.get("names"):
            names = read_lines(_locate(path, "names", entries["names"], roots), MAX_DARKNET_BYTES)
            labels.names = {label: name.strip() for label, name in enumerate(names) if name.strip()}
    except (OSError, ValueError) as error:  # anchors do not depend on them
        logger.warning(f"the classes go without names: {error}")
    return labels


def read_image_list(path: str, bases: list[str], data_format: str | None) -> Annotations:
    """The labels of the images in one list, whose relative paths may start from `bases`."""
    files = YoloFiles()
    files.add_list(path, bases)
    if not files.pairs:
        refuse_foreign([path])
        raise ValueError(f"{path} lists no image that exists" + (f": {files.missing[0]}" if files.missing else ""))
    return read_yolo(files, data_format)


def _locate(path: str, key: str, entry: str, roots: list[str]) -> str:
    native = os.path.expanduser(entry.replace("\\", "/"))
    places = [os.path.abspath(os.path.join(root, native)) for root in roots]
    beside = os.path.join(os.path.dirname(path), os.path.basename(native))  # a set that was exported or moved
    found = [place for place in (*places, beside) if os.path.isfile(place)]
    subject = f"{path}: '{key} = {entry[:200]}'"
    if not found:
        tried = "\n  ".join(place[:400] for place in dict.fromkeys([*places, beside]))
        raise FileNotFoundError(f"{subject} is not a file that was found{windows_hint(entry)}. Tried:\n  {tried}")
    other = next((place for place in found if not os.path.samefile(place, found[0])), None)
    if other:
        logger.warning(f"{subject} is read from {found[0]}, but {other} exists too. An absolute path settles it")
    return found[0]
