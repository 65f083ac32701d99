"""Pascal VOC XML annotation files, and the image sets that select them."""

from __future__ import annotations

import os
import re
import unicodedata
from array import array
from contextlib import suppress
from xml.etree import ElementTree

import numpy as np

from .._io import MAX_LIST_BYTES, MB, as_text, read_bytes, read_head, read_lines
from .._logging import logger, track_progress
from .annotations import Annotations, Problem, check_majority_valid, clip_boxes_to_images, is_image
from .filesystem import FileTree
from .image_size import get_annotated_size

MAX_XML_BYTES = 64 * MB
_CORNER_TAGS = "xmin", "ymin", "xmax", "ymax"
_IMAGE_SETS = os.path.join("", "ImageSets", "Main", "")
# .NET declares UTF-16 in files that it writes as UTF-8.
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf)([\w.-]+)""", re.IGNORECASE)


def read_voc(files: list[str], missing: list[Problem]) -> Annotations:
    """Read `files`. Classes are numbered from 0 in name order. Difficult objects are read; an object's parts are not.

    `missing` has the entries of an image set that have no file.
    """
    table = array("d")  # per object: four corners, class, image and row
    unreadable = list(missing)
    invalid_objects = []
    not_voc = []
    image_sizes = np.zeros((len(files), 2))
    image_names = [""] * len(files)
    class_by_name: dict[str, int] = {}
    for index, path in enumerate(track_progress(files, "Reading annotations", " files")):
        try:
            root = _parse_xml(path)
            if root.tag.rpartition("}")[2].lower() != "annotation":
                reason = f"the file is not a Pascal VOC annotation: its root is <{root.tag[:60]}>"
                not_voc.append(Problem(path, 0, reason))
                continue
            objects = root.findall(".//{*}object")
            if not objects:
                continue
            image_names[index] = root.findtext("{*}filename", "").strip()
            width, height = root.findtext("{*}size/{*}width"), root.findtext("{*}size/{*}height")
            image_sizes[index] = get_annotated_size(width, height, image_names[index], path)
        except (OSError, ValueError) as error:
            unreadable.append(Problem(path, 0, str(error)))
            continue
        for row, element in enumerate(objects, 1):
            values = {child.tag.rpartition("}")[2]: child.text or "" for child in element.iterfind("{*}bndbox/*")}
            try:
                corners = [float(values[tag]) for tag in _CORNER_TAGS]
            except (KeyError, ValueError):
                invalid_objects.append(Problem(path, row, "the object's <bndbox> is not four numbers"))
                continue
            # The name identifies the class, and macOS may write an accent as a separate character.
            name = unicodedata.normalize("NFC", element.findtext("{*}name", "").strip()) or "unnamed"
            if name not in class_by_name and "\\udc" in name:
                logger.warning(f"{path}: the name '{name[:60]}' is not in UTF-8, nor in the declared encoding")
            table.extend((*corners, class_by_name.setdefault(name, len(class_by_name)), index, row))
    voc_count = len(files) + len(missing) - len(not_voc)
    if voc_count:
        check_majority_valid(unreadable, voc_count, "files")
    else:
        check_majority_valid(not_voc, len(files), "files")

    columns = np.asarray(table).reshape(-1, 7).T
    names = sorted(class_by_name)
    cls, image, rows = columns[4:].astype(np.int64)
    cls = np.argsort([class_by_name[name] for name in names])[cls]
    annotations = clip_boxes_to_images(columns[:4], cls, image, rows, image_sizes, image_names, files)
    annotations.skipped += invalid_objects
    check_majority_valid(annotations.skipped, len(cls) + len(invalid_objects), "objects")
    annotations.skipped += unreadable + not_voc
    annotations.names = dict(enumerate(names))
    return annotations


def is_voc(path: str) -> bool:
    """Return whether the root of an XML file is <annotation>, unlike the sidecar files of GIS and photo tools."""
    root = re.search(rb"<(?:\w+:)?(\w+)", re.sub(rb"(?s)<!--.*?(?:-->|\Z)", b"", read_head(path, 4096)))
    return bool(root and root[1].lower() == b"annotation")


def select_split(files: list[str], tree: FileTree, split: str) -> tuple[list[str], list[Problem]]:
    """Return the `files` that the image sets of `split` list, one set per year, and the entries that have no file."""
    directories = [directory for directory in tree if directory.lower().endswith(os.sep + _IMAGE_SETS.lower())]
    split_directories = [directory for directory in directories if f"{split}.txt" in tree[directory]]
    if not split_directories:
        # A name with an underscore is the image set of one class.
        splits = sorted({name[:-4] for directory in directories for name in tree[directory] if "_" not in name})
        message = f"ImageSets/Main has no {split}.txt, only {', '.join(splits)[:200]}"
        if split != "train":
            raise ValueError(message if splits else f"split={split!r} requires ImageSets/Main, or a data.yaml")
        if splits:
            logger.info(f"{message}: reading every annotation. --split (split in Python) selects an image set")
        return files, []

    roots = tuple(directory[: -len(_IMAGE_SETS)] for directory in directories)
    selected = {file for file in files if split == "train" and not file.startswith(roots)}
    missing = []
    for directory in split_directories:
        root = directory[: -len(_IMAGE_SETS)]
        image_set = f"{directory}{split}.txt"
        stems = {file[len(root) : -4].replace(os.sep, "/"): file for file in files if file.startswith(root)}
        # An entry is a base name, or a path relative to Annotations/.
        file_by_entry = {stem.rpartition("/")[2]: file for stem, file in stems.items()}
        file_by_entry.update(
            {stem.partition("/")[2]: file for stem, file in stems.items() if stem.lower().startswith("annotations/")}
        )
        for row, line in enumerate(read_lines(image_set, MAX_LIST_BYTES), 1):
            entry = line.strip().replace("\\", "/")
            file = file_by_entry.get(entry)
            if not file and (is_image(entry) or entry.endswith(".xml")):
                file = file_by_entry.get(os.path.splitext(entry.rpartition("/")[2])[0])
            if file:
                selected.add(file)
            elif entry:
                missing.append(Problem(image_set, row, f"{entry[:200]!r} has no annotation file"))
        logger.info(f"Using the image set {image_set}")
    if not selected and not missing:
        raise ValueError(f"no boxes: {image_set} is empty. --split (split in Python) selects another image set")
    return sorted(selected), missing


def _parse_xml(path: str) -> ElementTree.Element:
    content = read_bytes(path, MAX_XML_BYTES)
    text = as_text(content, path)
    declaration = _DECLARED_ENCODING.match(content)
    if declaration:  # ElementTree rejects multi-byte encodings such as GBK
        with suppress(LookupError):
            text = content.decode(declaration[1].decode(), "surrogateescape")
    if "<!ENTITY" in text:
        raise ValueError("the file declares XML entities, which are not expanded")
    try:
        # labelImg writes directory names in the system's encoding, whatever the file declares.
        return ElementTree.fromstring(text.lstrip("\ufeff \t\r\n").encode("utf-8", "backslashreplace").decode())
    except ElementTree.ParseError as error:
        raise ValueError(f"the file is not valid XML: {error}") from None
