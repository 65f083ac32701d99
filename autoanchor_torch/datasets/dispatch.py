"""From a path to its reader: by a file's suffix, or by a directory's content.

No file reader imports torch, so they can run while it is imported.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from .._constants import DATA_FORMATS
from .._io import (
    FilePath,
    read_head,
)
from .._logging import logger
from .annotations import Annotations, DatasetError, format_choice_hint, format_problems, warn_of_skipped
from .coco import has_coco_keys, read_coco
from .darknet_data import read_darknet_data
from .data_yaml import read_data_yaml
from .filesystem import (
    FileTree,
    list_files,
    walk_directory,
)
from .processes import run_in_background
from .unsupported import check_supported, find_unsupported
from .voc import is_voc, read_voc, select_split
from .yolo import read_image_list, read_yolo
from .yolo_files import YoloFiles

_FORMAT_BY_SUFFIX = {".yaml": "yolo", ".yml": "yolo", ".data": "yolo", ".txt": "yolo", ".json": "coco", ".xml": "voc"}


def read_labels(path: FilePath, split: str = "train", data_format: str | None = None) -> Annotations:
    """Read at least one box from `path`, and log what is skipped. The arguments and errors are `load_boxes`'s."""
    if data_format is not None and data_format not in DATA_FORMATS:
        raise ValueError(f"data_format must be one of {', '.join(DATA_FORMATS)}, got {data_format!r}")
    if path == "":
        raise ValueError("path is empty")
    path = os.path.abspath(os.path.expanduser(path))
    try:
        if os.path.isdir(path):
            annotations = _read_directory(path, split, data_format)
        else:
            annotations = _read_file(path, split, data_format)
    except DatasetError as error:
        check_supported(error.files)
        raise
    if not len(annotations.cls):
        raise ValueError(f"no boxes in {path}:{format_problems(annotations.skipped) or ' no image has an annotation'}")
    warn_of_skipped(annotations.skipped)
    if annotations.misread:
        misread = annotations.misread
        logger.warning(f"kept {len(misread)} rows that yolov5 misreads:{format_problems(misread)}")
    return annotations


def prefetch_labels(
    path: FilePath, split: str, data_format: str | None
) -> AbstractContextManager[Callable[[], Annotations]]:
    """Run `read_labels` while the caller imports torch. The context yields a function that waits for the result."""
    read = partial(read_labels, path, split, data_format)
    return nullcontext(read) if "torch" in sys.modules else run_in_background(read)


def _read_file(path: str, split: str, data_format: str | None) -> Annotations:
    if not os.path.exists(path):
        raise FileNotFoundError(f"{path} does not exist")
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _FORMAT_BY_SUFFIX:
        expected = "a data.yaml, a directory, an image list (.txt), a darknet .data, a COCO .json or a VOC .xml"
        raise DatasetError(f"{path} is not {expected}", [path])
    file_format = _FORMAT_BY_SUFFIX[suffix]
    if data_format and not data_format.startswith(file_format):
        raise ValueError(f"{path} is read as {file_format}, but --data-format (data_format in Python) is {data_format}")
    if suffix in (".yaml", ".yml"):
        return read_data_yaml(path, split, data_format)
    if suffix == ".data":
        return read_darknet_data(path, split, data_format)
    _check_default_split(path, split)
    if suffix == ".json":
        return read_coco(path)
    if suffix == ".xml":
        return read_voc([path], [])
    return read_image_list(path, [], data_format)


def _read_directory(path: str, split: str, data_format: str | None) -> Annotations:
    tree = walk_directory(path)
    yolo_files = YoloFiles()
    yolo_files.add_directory(path, tree)
    xml_files, json_files = _list_annotation_files(tree, ".xml"), _list_annotation_files(tree, ".json")
    data_format = data_format or _detect_format(path, yolo_files, xml_files, json_files)

    if data_format == "voc":
        if not xml_files:
            raise ValueError(f"{path} contains no Pascal VOC .xml file")
        xml_files, missing = select_split(xml_files, tree, split)
        logger.info(f"Reading {len(xml_files)} Pascal VOC files from {path}")
        return read_voc(xml_files, missing)
    _check_default_split(path, split)
    if data_format == "coco":
        json_files = list(filter(has_coco_keys, json_files)) or json_files
        if len(json_files) != 1:
            remedy = f": pass one COCO file, such as {json_files[0]}" if json_files else ""
            raise ValueError(f"{path} contains {len(json_files)} JSON files{remedy}")
        logger.info(f"Reading COCO annotations from {json_files[0]}")
        return read_coco(json_files[0])
    if "data.yaml" in tree[os.path.join(path, "")]:
        logger.info("Reading the entire directory: pass its data.yaml to read one split, with its class names")
    if not yolo_files.pairs:
        raise ValueError(
            f"no images in {path}: YOLO labels are relative to the image size, so pass the images' directory"
        )
    return read_yolo(yolo_files, data_format)


def _check_default_split(path: str, split: str) -> None:
    if split != "train":
        raise ValueError(f"split={split!r} requires a data.yaml, a .data file or a Pascal VOC directory, got {path}")


def _list_annotation_files(tree: FileTree, suffix: str) -> list[str]:
    """Return the files with `suffix`, except GDAL's sidecar files and second paths to a directory."""
    files: dict[str, list[str]] = {}
    for directory, names in tree.items():
        if suffix in "/".join(names).lower():  # faster than testing each of 100,000 image names
            files.setdefault(os.path.realpath(directory), list_files({directory: names}, suffix))
    return sorted(file for paths in files.values() for file in paths if not file.lower().endswith(".aux.xml"))


def _detect_format(path: str, yolo_files: YoloFiles, xml_files: list[str], json_files: list[str]) -> str:
    """Return the only format in which the directory `path` contains annotations."""
    label_files = list(filter(None, yolo_files.pairs.values()))
    # One JSON file per image is not COCO, and searching them all would be slow.
    stems = {os.path.basename(image).rpartition(".")[0] for image in yolo_files.pairs} if len(json_files) > 1 else ()
    coco_candidates = (file for file in json_files if os.path.basename(file)[:-5] not in stems)
    examples = {
        "yolo": next((file for file in label_files if read_head(file, 100).strip()), None),
        "voc": next(filter(is_voc, xml_files), None),
        "coco": next(filter(has_coco_keys, coco_candidates), None),
    }
    formats = [name for name, example in examples.items() if example]
    if not formats:  # the most likely reader reports the error
        check_supported([*xml_files, *json_files, *yolo_files.list_nearby_files()])
        return "coco" if json_files and not label_files else "yolo"
    sources = [f"{name.upper()} ({examples[name]})" for name in formats]
    # The files that the labels were converted from are ignored, unless most images were not converted.
    if formats == ["yolo"] and 2 * len(label_files) < len(yolo_files.pairs):
        unsupported = find_unsupported(xml_files + json_files)
        if unsupported:
            sources.append(f"{unsupported[0]} ({unsupported[1]}), which is not supported")
    if len(sources) > 1:
        raise ValueError(
            f"{path} contains labels in more than one format: {' and '.join(sources)}. {format_choice_hint(*formats)}"
        )
    return formats[0]
