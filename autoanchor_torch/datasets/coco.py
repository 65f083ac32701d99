"""COCO JSON annotation files.

The file is decoded in chunks, which takes a third of the memory of one call and is faster. A chunk ends between two
objects and is closed with brackets. It decodes only if the split is between two items of a top-level list, so a split
inside a string or a record is detected, and a later one is tried.
"""

from __future__ import annotations

import codecs
import json
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from typing import Any, Optional

import msgspec
import numpy as np

from .._io import MB, check_file
from .._logging import track_progress
from .annotations import (
    Annotations,
    DatasetError,
    Problem,
    check_crowd_count,
    check_majority_valid,
    clip_boxes_to_images,
)
from .image_size import get_annotated_size

MAX_JSON_BYTES = 2048 * MB
_CHUNK_BYTES = MB // 2
_OBJECT_BOUNDARY = re.compile(rb"\}\s*,\s*(?=\{)")
_TERMINATOR = b"null]}"  # the null identifies the list that was split
_NON_FINITE_LITERALS = b"NaN", b"-Infinity", b"Infinity"  # not JSON, but Python writes them


class _Image(msgspec.Struct, gc=False):
    id: Any = None
    width: Any = None
    height: Any = None
    file_name: Any = ""


class _Annotation(msgspec.Struct, gc=False):
    image_id: Any = None
    category_id: Any = "unnamed"
    bbox: Any = None
    iscrowd: Any = 0


class _Chunk(msgspec.Struct):
    """A list is None if no part of it is in this chunk."""

    images: Optional[list[Optional[_Image]]] = None  # noqa: UP045 (msgspec evaluates these, on Python 3.9 too)
    annotations: Optional[list[Optional[_Annotation]]] = None  # noqa: UP045
    categories: Any = None


class _IdColumn:
    """A column of ids of any type, stored as consecutive integer codes."""

    def __init__(self) -> None:
        self.codes = array("i")
        self._code_by_id: dict[Any, int] = defaultdict(count().__next__)

    def extend(self, ids: list[Any]) -> None:
        try:
            self.codes.fromlist(list(map(self._code_by_id.__getitem__, ids)))
        except TypeError:  # an unhashable id
            self.extend(list(map(_normalize_id, ids)))

    def list_ids(self) -> list[str]:
        """Return the id of each code."""
        return list(map(_normalize_id, self._code_by_id))


def read_coco(path: str) -> Annotations:
    """Read `path`. Classes are numbered from 0 in the order of `categories`. As in trainers, crowds are skipped."""
    # Columns, because an object per annotation would take as much memory as the file.
    image_ids, category_ids = _IdColumn(), _IdColumn()
    crowd_flags = bytearray()
    bboxes = [np.empty((4, 0))]
    categories: list[dict[str, Any]] = []
    size_by_id: dict[str, tuple[float, float] | str] = {}  # or the reason why there is none
    name_by_id: dict[str, str] = {}
    chunks = track_progress(
        _read_records(path), "Reading annotations", " chunks", os.path.getsize(path) // _CHUNK_BYTES
    )
    for images, records, chunk_categories in chunks:
        bboxes.append(_convert_bboxes([record.bbox for record in records]).T)
        image_ids.extend([record.image_id for record in records])
        category_ids.extend([record.category_id for record in records])
        crowd_flags.extend([record.iscrowd in (1, "1") for record in records])
        categories += chunk_categories
        for image in images:
            key = _normalize_id(image.id)
            name = name_by_id[key] = str(image.file_name)
            try:
                size: Any = get_annotated_size(image.width, image.height, name, path)
            except ValueError as error:
                size = f"{name[:200]}: {error}"
            if size_by_id.setdefault(key, size) != size:
                size_by_id[key] = f"two images of different sizes have the id {key}"

    keys = image_ids.list_ids()
    sizes = [size_by_id.get(key) or f"no image has the id {key[:60]}" for key in keys]
    image_sizes = np.array([(0, 0) if isinstance(size, str) else size for size in sizes], float).reshape(-1, 2)
    image_index = np.asarray(image_ids.codes)
    is_crowd = np.asarray(crowd_flags, bool)
    has_image = (image_sizes[:, 0] > 0)[image_index]
    check_crowd_count(int(is_crowd.sum()), len(is_crowd), path)

    indices = np.flatnonzero(has_image & ~is_crowd)
    corners = np.concatenate(bboxes, 1)
    bboxes.clear()  # lowers the peak memory
    corners = corners.take(indices, 1)
    with np.errstate(invalid="ignore", over="ignore"):
        corners[2:] += corners[:2]
    cls, names = _number_classes(np.asarray(category_ids.codes)[indices], category_ids.list_ids(), categories)
    image_names = [name_by_id.get(key, "") for key in keys]
    annotations = clip_boxes_to_images(
        corners, cls, image_index[indices], indices + 1, image_sizes, image_names, [path]
    )
    annotations.names = names
    for index in np.flatnonzero(~has_image & ~is_crowd).tolist():
        annotations.skipped.append(Problem(path, index + 1, str(sizes[image_index[index]])))
    check_majority_valid(annotations.skipped, len(is_crowd), "annotations")
    return annotations


def has_coco_keys(path: str) -> bool:
    """Return whether a JSON file contains the keys of a COCO file with boxes, without decoding it."""
    missing = {b'"annotations"', b'"bbox"'}
    overlap = b""
    with suppress(OSError, ValueError):
        for block in _read_blocks(path):
            missing = {key for key in missing if key not in block and key not in overlap + block[:20]}
            if not missing:
                return True
            overlap = block[-20:]
    return False


def _convert_bboxes(bboxes: list[Any]) -> np.ndarray:
    """Return `bboxes` as (N, 4) floats, with NaN for each that is not a list of four numbers."""
    with suppress(TypeError, ValueError, OverflowError):
        if set(map(list.__len__, bboxes)) == {4}:
            return np.fromiter(chain.from_iterable(bboxes), float, 4 * len(bboxes)).reshape(-1, 4)
    numbers: list[float] = []
    for bbox in bboxes:
        try:
            left, top, width, height = map(float, bbox if isinstance(bbox, list) else ())
        except (TypeError, ValueError, OverflowError):
            left = top = width = height = np.nan
        numbers += left, top, width, height
    return np.array(numbers, float).reshape(-1, 4)


def _number_classes(
    codes: np.ndarray, ids: list[str], categories: list[dict[str, Any]]
) -> tuple[np.ndarray, dict[int, str]]:
    """Return each box's class, and the class names. An id that is not in `categories` is numbered after those."""
    class_by_id = {_normalize_id(category.get("id")): index for index, category in enumerate(categories)}
    names = {index: str(category.get("name") or index).strip() for index, category in enumerate(categories)}
    for code in np.flatnonzero(np.bincount(codes)):
        if ids[code] not in class_by_id:
            class_by_id[ids[code]] = len(names)
            names[len(names)] = ids[code]
    return np.array([class_by_id.get(key, 0) for key in ids], np.int32)[codes], names


def _normalize_id(value: Any) -> str:
    """Return the same string for 1, 1.0 and "1", which some tools mix."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_records(path: str) -> Iterator[tuple[list[_Image], list[_Annotation], list[dict[str, Any]]]]:
    """Yield the images, annotations and categories of each chunk."""
    not_coco = DatasetError(
        f"{path} is not a COCO annotation file: it needs lists of 'images' and 'annotations'", [path]
    )
    has_images = has_annotations = False
    try:
        for chunk in _decode_chunks(path):
            has_images |= chunk.images is not None
            has_annotations |= chunk.annotations is not None
            images: Any = chunk.images or []
            annotations: Any = chunk.annotations or []
            if not (all(images) and all(annotations)):
                raise not_coco
            yield images, annotations, msgspec.convert(chunk.categories or [], list[dict[str, Any]])
    except msgspec.ValidationError:
        raise not_coco from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a COCO file") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if not (has_images and has_annotations):
        raise not_coco


def _read_blocks(path: str) -> Iterator[bytes]:
    """Yield the content of `path` as UTF-8."""
    check_file(path, MAX_JSON_BYTES)
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.peek(4))
        blocks = iter(lambda: file.read(_CHUNK_BYTES), b"")
        if encoding == "utf-8":
            yield from blocks
        else:
            yield from map(str.encode, codecs.iterdecode(blocks, encoding))


def _decode_chunks(path: str) -> Iterator[_Chunk]:
    pending = bytearray()
    min_length = 1  # of `pending`, before the next split is tried
    offset = 0
    for block in _read_blocks(path):
        boundary = _OBJECT_BOUNDARY.search(block) if len(pending) >= min_length else None
        if boundary:
            text = pending + block[: boundary.end()]
            text += _TERMINATOR
            try:
                chunk = _decode_chunk(text)
            except msgspec.ValidationError:
                raise
            except (msgspec.DecodeError, json.JSONDecodeError):
                min_length = len(pending) * 5 // 4  # geometric growth keeps the time linear on a malformed file
            else:
                prefix = b'{"%b":[' % _pop_terminator(chunk).encode()
                offset += len(pending) + boundary.end() - len(prefix)
                pending = bytearray(prefix)
                min_length = 1
                block = block[boundary.end() :]
                yield chunk
        pending += block
    try:
        yield _decode_chunk(pending, is_last=True)
    except json.JSONDecodeError as error:
        detail = f"{error.msg}: near byte {offset + error.pos}" if offset else error
        raise ValueError(f"{path} is not valid JSON: {detail}") from None


def _decode_chunk(text: bytearray, is_last: bool = False) -> _Chunk:
    """Decode `text`, in which non-finite literals may be overwritten."""
    for literal in (*_NON_FINITE_LITERALS, None):
        try:
            return msgspec.json.decode(text, type=_Chunk)
        except msgspec.ValidationError:
            break
        except msgspec.DecodeError:
            if literal:
                _erase_literal(text, literal)
            elif not is_last:
                raise
    # Python's parser accepts more, such as 1e999, and its errors give the position.
    return msgspec.convert(json.loads(text), _Chunk)


def _erase_literal(text: bytearray, literal: bytes) -> None:
    """Overwrite each `literal` that is outside a JSON string with an empty string, padded to the same length."""
    unescaped = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
    is_quote = np.frombuffer(unescaped, np.uint8) == ord('"')
    quote_count = 0
    end = 0
    for match in re.finditer(literal, unescaped):
        quote_count += int(np.count_nonzero(is_quote[end : match.start()]))
        end = match.end()
        if quote_count % 2 == 0:
            text[match.start() : end] = b'""'.ljust(len(literal))


def _pop_terminator(chunk: _Chunk) -> str:
    """Remove the terminating null, and return the name of its list, or "" if that list is not decoded."""
    for name in chunk.__struct_fields__:
        items = getattr(chunk, name)
        if isinstance(items, list) and items and items[-1] is None:
            items.pop()
            return name
    return ""
