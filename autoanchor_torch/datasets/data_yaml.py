"""yolov5's data.yaml, which specifies the images of each split and the classes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .._io import MAX_YAML_BYTES, parse_yaml, read_text
from .annotations import Annotations, DatasetError, is_image
from .filesystem import format_windows_hint, normalize_path, resolve_path, walk_directory
from .yolo import read_yolo
from .yolo_files import YoloFiles

_YAML_NULLS = "", "null", "Null", "NULL", "~"


def read_data_yaml(path: str, split: str, data_format: str | None) -> Annotations:
    """Read the labels of the images under the key `split` of the file `path`."""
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
    return read_yolo(
        files,
        data_format,
        names=_get_class_names(config),
        class_count=_count_classes(config),
        pose_column_count=_count_pose_columns(config, path),
    )


def find_missing_root(path: str) -> str | None:
    """Return the absolute `path:` that yolov5 needs in the data.yaml `path`, or None if it finds the images as it is.

    yolov5 resolves relative paths against its own directory, which has a train.py, and not against the file's.
    """
    path = os.path.abspath(os.path.expanduser(path))
    config, _ = parse_yaml(read_text(path, MAX_YAML_BYTES), path)
    (source, *_), _ = _locate_split(config, path, "train")
    entry = normalize_path(config["train"][0] if isinstance(config["train"], list) else config["train"])
    root = "" if config.get("path", "") in _YAML_NULLS else normalize_path(config["path"])
    if os.path.isabs(os.path.join(root, entry)):
        return None

    def has_source(directory: Path) -> bool:
        candidates = directory / root / entry, directory / root / entry.removeprefix("../")
        return any(os.path.exists(candidate) and candidate.samefile(source) for candidate in candidates)

    directories = [directory for directory in (*Path(path).parents, Path.cwd()) if has_source(directory)]
    if not directories or any(os.path.isfile(directory / "train.py") for directory in directories):
        return None
    return os.path.normpath(directories[0] / root)


def _get_class_names(config: dict[str, Any]) -> dict[int, str]:
    names = config.get("names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        return {}
    return {int(cls): name for cls, name in names.items() if str(cls).isdecimal() and isinstance(name, str)}


def _count_classes(config: dict[str, Any]) -> int | None:
    """Return the length of `names`, which has precedence in yolov5, or else `nc`, or None if there is neither."""
    if isinstance(config.get("names"), (list, dict)):
        return len(config["names"])
    class_count = str(config.get("nc"))
    return int(class_count) if class_count.isdecimal() else None


def _locate_split(config: dict[str, Any], path: str, split: str) -> tuple[list[str], list[str]]:
    """Return the directories and image lists of `split` in the data.yaml `path`, and the roots for listed paths."""
    root = config.get("path", "")
    entries = config.get(split, "")
    if not isinstance(entries, list):
        entries = [entries]
    if not entries or any(entry in _YAML_NULLS for entry in entries):
        raise ValueError(f"{path} has no '{split}:' entry that locates the images; it has {', '.join(config)[:200]}")
    if not all(isinstance(entry, str) for entry in (*entries, root)):
        raise ValueError(f"{path}: 'path:' must be a path, and '{split}:' a path or a list of paths")

    # yolov5 resolves a relative path against its repository root.
    repository = [parent for parent in Path(path).parents if os.path.isfile(parent / "utils/autoanchor.py")][:1]
    bases = list(map(str, (*repository, Path(path).parent, Path(path).parent.parent, Path.cwd())))
    if root in _YAML_NULLS:
        root = ""
    roots = [os.path.join(base, normalize_path(root)) for base in bases]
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
