"""From a path to its reader: by suffix, by a directory's content, or through a data.yaml or a darknet .data.

No file reader imports torch, so they can run while it is imported.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from .._constants import DATA_FORMATS
from .._io import (
    MAX_DARKNET_BYTES,
    MAX_YAML_BYTES,
    FilePath,
    parse_sections,
    parse_yaml,
    read_head,
    read_lines,
    read_text,
)
from .._logging import logger
from .annotations import Annotations, DatasetError, format_choice_hint, format_problems, is_image, warn_of_skipped
from .coco import has_coco_keys, read_coco
from .filesystem import (
    FileTree,
    format_windows_hint,
    list_files,
    normalize_path,
    resolve_path,
    run_in_background,
    walk_directory,
)
from .voc import is_voc, read_voc, select_split
from .yolo import DARKNET_LOOKUP, YoloFiles, read_image_list, read_yolo

_YAML_NULLS = "", "null", "Null", "NULL", "~"
_FORMAT_BY_SUFFIX = {".yaml": "yolo", ".yml": "yolo", ".data": "yolo", ".txt": "yolo", ".json": "coco", ".xml": "voc"}
_NUMBER, _NAME = rb"-?[\d.]+(?:[eE][-+]?\d+)?", rb"[A-Za-z]\S*"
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
_MAX_PROBED_FILES, _PROBED_BYTES = 50, 4096


def read_labels(path: FilePath, split: str = "train", data_format: str | None = None) -> Annotations:
    """Read at least one box from `path`, and log what is skipped. The arguments and errors are `load_boxes`'s."""
    if data_format is not None and data_format not in DATA_FORMATS:
        raise ValueError(f"data_format must be one of {', '.join(DATA_FORMATS)}, got {data_format!r}")
    if path == "":
        raise ValueError("path is empty")
    path = os.path.abspath(os.path.expanduser(path))
    try:
        annotations = (_read_directory if os.path.isdir(path) else _read_file)(path, split, data_format)
    except DatasetError as error:
        _check_supported(error.files)
        raise
    if not len(annotations.cls):
        raise ValueError(f"no boxes in {path}:{format_problems(annotations.skipped) or ' every label file is empty'}")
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
        return _read_data_yaml(path, split, data_format)
    if suffix == ".data":
        return _read_darknet_data(path, split, data_format)
    _check_default_split(path, split)
    if suffix == ".json":
        return read_coco(path)
    if suffix == ".xml":
        return read_voc([path], [])
    return read_image_list(path, [], data_format)


def _read_directory(path: str, split: str, data_format: str | None) -> Annotations:
    tree, yolo_files = walk_directory(path), YoloFiles()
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
        _check_supported([*xml_files, *json_files, *yolo_files.list_nearby_files()])
        return "coco" if json_files and not label_files else "yolo"
    sources = [f"{name.upper()} ({examples[name]})" for name in formats]
    # The files that the labels were converted from are ignored, unless most images were not converted.
    if formats == ["yolo"] and 2 * len(label_files) < len(yolo_files.pairs):
        unsupported = _find_unsupported(xml_files + json_files)
        if unsupported:
            sources.append(f"{unsupported[0]} ({unsupported[1]}), which is not supported")
    if len(sources) > 1:
        raise ValueError(
            f"{path} contains labels in more than one format: {' and '.join(sources)}. {format_choice_hint(*formats)}"
        )
    return formats[0]


def _check_supported(files: Sequence[str]) -> None:
    unsupported = _find_unsupported(files)
    if unsupported:
        raise ValueError(
            f"{unsupported[1]} is in {unsupported[0]} format, which is not supported: convert the labels to COCO, "
            "Pascal VOC, or YOLO's rows of space-separated numbers"
        ) from None


def _find_unsupported(files: Sequence[str]) -> tuple[str, str] | None:
    """Return the format name and path of a file in an unsupported format, among the first `files` of each suffix."""
    for suffix, signatures in _UNSUPPORTED_SIGNATURES.items():
        for path in [path for path in files if path.lower().endswith(suffix)][:_MAX_PROBED_FILES]:
            head = read_head(path, _PROBED_BYTES)
            for name, signature in signatures.items():
                if re.search(signature, head):
                    return name, path
    return None


def _read_data_yaml(path: str, split: str, data_format: str | None) -> Annotations:
    config, _ = parse_yaml(read_text(path, MAX_YAML_BYTES), path)
    sources, roots = _locate_split(config, path, split)
    files = YoloFiles()
    for source in sources:
        if os.path.isdir(source):
            files.add_directory(source, walk_directory(source))
        elif is_image(source) or source.lower().endswith((".json", ".xml")):
            raise ValueError(f"{path}: '{split}:' must be a directory or an image list. Pass a COCO file directly")
        else:
            files.add_list(source, roots)
    if not files.pairs:
        cause = files.missing[0] if files.missing else source
        raise DatasetError(f"{path}: no images in '{split}:' ({cause}). Pass a VOC directory directly", sources)
    annotations = read_yolo(files, data_format, _count_pose_columns(config, path))
    names = config.get("names")
    items = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ()
    annotations.names = {int(cls): name for cls, name in items if str(cls).isdecimal() and isinstance(name, str)}
    return annotations


def _locate_split(config: dict[str, Any], path: str, split: str) -> tuple[list[str], list[str]]:
    """Return the directories and image lists of `split` in the data.yaml `path`, and the roots for listed paths."""
    entries, root = config.get(split, ""), config.get("path", "")
    entries = entries if isinstance(entries, list) else [entries]
    if not entries or any(entry in _YAML_NULLS for entry in entries):
        raise ValueError(f"{path} has no '{split}:' entry that locates the images; it has {', '.join(config)[:200]}")
    if not all(isinstance(entry, str) for entry in (*entries, root)):
        raise ValueError(f"{path}: 'path:' must be a path, and '{split}:' a path or a list of paths")

    # yolov5 resolves a relative path against its repository root.
    repository = [parent for parent in Path(path).parents if os.path.isfile(parent / "utils/autoanchor.py")][:1]
    bases = list(map(str, (*repository, Path(path).parent, Path(path).parent.parent, Path.cwd())))
    roots = [os.path.join(base, "" if root in _YAML_NULLS else normalize_path(root)) for base in bases]
    sources = []
    for entry in entries:
        # Roboflow writes ../train/images for a directory that is next to the file.
        forms = normalize_path(entry), normalize_path(entry).removeprefix("../")
        subject = f"{path}: '{split}: {entry[:200]}'{format_windows_hint(entry, root)}"
        sources.append(resolve_path((os.path.join(base, form) for base in roots for form in forms), subject))
    return sources, [*roots, *bases]


def _count_pose_columns(config: dict[str, Any], path: str) -> int | None:
    shape = config.get("kpt_shape", "")
    if shape in _YAML_NULLS:
        return None
    try:
        keypoint_count, dimension_count = map(int, shape if isinstance(shape, list) else ())
    except (TypeError, ValueError):
        raise ValueError(f"{path}: 'kpt_shape:' must be two integers, such as [17, 3]") from None
    return 5 + keypoint_count * dimension_count


def _read_darknet_data(path: str, split: str, data_format: str | None) -> Annotations:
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
