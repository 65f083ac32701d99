"""The rows of YOLO label files: boxes, polygons, oriented boxes and poses, all converted to boxes.

A row's key is one int64, with the index of its image in the high 32 bits and its line number in the low 32 bits.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from .._logging import logger
from .annotations import Problem, check_majority_valid, format_choice_hint

_LINE_MASK = 0xFFFFFFFF
_FACE_COLUMN_COUNT = 15
_MAX_SAMPLED_ROWS, _MAX_SAMPLED_VERTICES = 1000, 32


class ParsedRows(NamedTuple):
    tables: dict[int, tuple[np.ndarray, np.ndarray]]  # by column count: values (N, columns) and keys (N,)
    non_numeric: list[tuple[int, str]]  # key and reason


def parse_rows(contents: list[list[str]], first_image: int) -> ParsedRows:
    """Parse `contents`, the lines of the label files of consecutive images from the index `first_image`."""
    lines, counts = list(chain.from_iterable(contents)), np.fromiter(map(len, contents), np.int64)
    starts = (np.arange(first_image, first_image + len(counts), dtype=np.int64) << 32) - (counts.cumsum() - counts)
    keys = starts.repeat(counts) + np.arange(1, len(lines) + 1)
    if any(map(str.strip, lines)):
        with suppress(ValueError):  # the rows differ in length, or one is not numeric
            table = np.loadtxt(lines, np.float32, comments=None, ndmin=2)
            row_keys = keys if len(table) == len(lines) else keys[[bool(line.strip()) for line in lines]]
            return ParsedRows({table.shape[1]: (table, row_keys)}, [])

    values: dict[int, array] = defaultdict(lambda: array("f"))
    keys_by_length, non_numeric = defaultdict(list), []
    for key, line in zip(keys.tolist(), lines):
        try:
            numbers = list(map(float, line.split()))
        except ValueError:
            hint = ": use spaces as separators, and a decimal point" if "," in line or ";" in line else ""
            non_numeric.append((key, f"the row {line.strip()[:60]!r} is not all numbers{hint}"))
            continue
        if numbers:
            values[len(numbers)].fromlist(numbers)
            keys_by_length[len(numbers)].append(key)
    tables = {n: (np.asarray(values[n]).reshape(-1, n), np.array(keys_by_length[n], np.int64)) for n in values}
    return ParsedRows(tables, non_numeric)


class RowConverter:
    """Converts parsed rows to boxes, and collects the problems in `skipped` and `misread`.

    `files` has each image's label file, and `pose_column_count` is the row length that `kpt_shape` specifies.
    """

    def __init__(self, files: list[str], data_format: str | None, pose_column_count: int | None) -> None:
        self._files, self._data_format, self._pose_column_count = files, data_format, pose_column_count
        self.skipped: list[Problem] = []
        self.misread: list[Problem] = []
        self.has_polygons = False

    def convert_rows(self, batches: Sequence[ParsedRows]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the valid rows in order: class, x, y, width and height (N, 5), image index (N,) and line (N,)."""
        groups = defaultdict(list)
        for batch in batches:
            self.skipped += [self._create_problem(key, reason) for key, reason in batch.non_numeric]
            for column_count, rows in batch.tables.items():
                groups[column_count].append(rows)
        counts = {column_count: sum(len(keys) for _, keys in group) for column_count, group in groups.items()}
        total_count = len(self.skipped) + sum(counts.values())
        long_count = sum(count for column_count, count in counts.items() if column_count > 6)

        parts = [(np.empty((0, 5), np.float32), np.empty(0, np.int64))]
        box_keys, has_polygon = np.empty(0, np.int64), np.zeros(len(self._files), bool)
        for column_count, group in groups.items():
            table, keys = map(np.concatenate, zip(*group))
            may_be_polygon = self._data_format == "yolo-polygons" or not self._pose_column_count
            if column_count == 5:
                box_keys = keys
            elif column_count == 6 and self._data_format != "yolo-boxes":
                table, keys = self._filter_confidences(table, keys, total_count)
            elif column_count > 5 and self._starts_with_box(table, keys, long_count, total_count):
                pass
            elif column_count >= 7 and column_count % 2 and may_be_polygon:
                table, has_polygon[keys >> 32] = _enclose_polygons(table), True
            else:
                pose_count = self._pose_column_count
                expected = f"{pose_count} for its kpt_shape" if pose_count else "5 for a box, or a class and x y pairs"
                self._skip_rows(keys, f"the row has {column_count} columns, expected {expected}")
                continue
            parts.append((table[:, :5], keys))
        table, keys = map(np.concatenate, zip(*parts))
        if len(groups) > 1:
            order = keys.argsort(kind="stable")
            table, keys = table.take(order, 0), keys[order]

        valid = self._validate_rows(table, keys)
        check_majority_valid(self.skipped, total_count, "rows")
        duplicates = _find_duplicates(table, keys >> 32)
        self._skip_rows(keys[duplicates[valid[duplicates]]], "the row is a duplicate of an earlier one")
        valid[duplicates] = False
        table, keys = table.compress(valid, 0), keys[valid]
        polygon_keys = keys[has_polygon[keys >> 32]]
        self.has_polygons = 2 * len(polygon_keys) > len(keys)
        misread_keys = np.intersect1d(box_keys[has_polygon[box_keys >> 32]], polygon_keys)
        reason = "the row is a box in a file with polygons, so yolov5 parses it as a polygon and trains on a wrong box"
        self.misread = [self._create_problem(key, reason) for key in misread_keys.tolist()]
        return table, (keys >> 32).astype(np.int32), (keys & _LINE_MASK).astype(np.int32)

    def _create_problem(self, key: int, reason: str) -> Problem:
        return Problem(self._files[key >> 32], int(key & _LINE_MASK), reason)

    def _skip_rows(self, keys: np.ndarray, reason: str) -> None:
        self.skipped += [self._create_problem(key, reason) for key in keys.tolist()]

    def _filter_confidences(
        self, table: np.ndarray, keys: np.ndarray, total_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        invalid = (table[:, 5] > 1) | (table[:, 5] < 0)
        reason = "the row's 6th column is not a confidence from 0 to 1: is it an angle?"
        # Many angles are also from 0 to 1, and those rows alone would be a biased sample.
        if 2 * len(table) > total_count and invalid.sum() > max(1, len(table) / 10):
            raise ValueError(
                f"{self._create_problem(keys[invalid.argmax()], reason)} This applies to {invalid.sum()} of "
                f"{total_count} rows. {format_choice_hint('yolo-boxes')} to ignore that column"
            )
        self._skip_rows(keys[invalid], reason)
        if not invalid.all():
            logger.warning(
                f"{(~invalid).sum()} rows have a 6th column, read as a confidence; yolov5 skips their images"
            )
        return table[~invalid], keys[~invalid]

    def _starts_with_box(self, table: np.ndarray, keys: np.ndarray, long_count: int, total_count: int) -> bool:
        column_count = table.shape[1]
        if self._data_format in ("yolo-boxes", "yolo-polygons"):
            return self._data_format == "yolo-boxes"
        if self._pose_column_count:
            return column_count == self._pose_column_count
        has_keypoints = _detect_keypoints(table, is_majority_length=2 * len(table) > long_count)
        if has_keypoints is None and column_count % 2:
            reason = f"rows of {column_count} columns may be a box and keypoints, or a polygon"
            message = f"{self._create_problem(keys[0], reason)}. {format_choice_hint('yolo-boxes', 'yolo-polygons')}"
            if 10 * len(table) > total_count:
                raise ValueError(message)
            logger.warning(f"{message}. They are at most 10% of the rows, and are read as polygons, as in yolov5")
            return False
        if has_keypoints is not False:
            logger.info(f"Read {len(table)} rows of {column_count} columns as a box and keypoints")
        return has_keypoints is not False

    def _validate_rows(self, table: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return the mask (N,) of the valid rows of `table` (N, 5), and record the others."""
        columns = np.ascontiguousarray(table.T)
        cls, coordinates = columns[0], columns[1:]
        in_pixels = (coordinates > 2).any(0)
        if 2 * in_pixels.sum() > len(table):
            reason = (
                "the labels are in pixels, but YOLO labels must be normalized from 0 to 1: "
                "divide x and width by the image's width, and y and height by its height"
            )
            raise ValueError(str(self._create_problem(keys[in_pixels.argmax()], reason)))
        invalid_by_reason = {
            "the row has a NaN or infinite value": ~np.isfinite(columns).all(0),
            "the row has a negative value": (columns < 0).any(0),
            "the row has a value above 1, but coordinates must be from 0 to 1, not pixels": (coordinates > 1).any(0),
            "the class is not an integer below 2**24": (cls != np.floor(cls)) | (cls >= 2**24),
            "the box has a side of zero": (columns[3:] == 0).any(0),
        }
        valid = np.ones(len(table), bool)
        for reason, invalid in invalid_by_reason.items():
            self._skip_rows(keys[valid & invalid], reason)
            valid &= ~invalid
        return valid


@np.errstate(invalid="ignore", over="ignore")
def _enclose_polygons(table: np.ndarray) -> np.ndarray:
    points = np.ascontiguousarray(table[:, 1:].T).reshape(-1, 2, len(table))
    low, high = points.min(0), points.max(0)
    return np.vstack([table[:, 0], (low + high) / 2, high - low]).T


def _find_duplicates(table: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return the indices of the rows of `table` (N, 5) that equal an earlier row with the same `image` (N,)."""
    bits = (table + np.float32(0)).view(np.uint32)  # -0 becomes 0
    # Sorting entire rows would take longer than parsing them, so only rows with equal hashes are compared.
    hashes = image.astype(np.uint64)
    for column in bits.T:
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes += column
    sorted_hashes = np.sort(hashes)
    collisions = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    if not len(collisions):
        return np.empty(0, np.intp)
    candidates = np.flatnonzero(collisions.take(collisions.searchsorted(hashes), mode="clip") == hashes)
    records = np.column_stack([image[candidates].astype(np.uint32), bits[candidates]])
    return np.delete(candidates, np.unique(np.ascontiguousarray(records).view("V24"), return_index=True)[1])


@np.errstate(invalid="ignore", over="ignore")
def _detect_keypoints(table: np.ndarray, is_majority_length: bool) -> bool | None:
    """Return True if rows of one length are a box and keypoints, False if they are not, and None if it is ambiguous.

    `is_majority_length` is True if most rows of over 6 columns have this length, as poses do and polygons rarely do.
    """
    column_count = table.shape[1]
    if column_count >= 8 and column_count % 3 == 2:
        visibility = table[:, 7::3]  # a polygon has no value of 2, and always an odd column count
        if np.isin(visibility, (0, 1, 2)).all() and (column_count % 2 == 0 or (visibility == 2).any()):
            return True
    if not is_majority_length or column_count < 11:
        return False
    table = table[:: 1 + len(table) // _MAX_SAMPLED_ROWS]
    centre, size = table[:, None, 1:3], table[:, None, 3:5]
    result: bool | None = False
    for dimension_count in (count for count in (2, 3) if (column_count - 5) % count == 0):
        points = table[:, 5:].reshape(len(table), -1, dimension_count)[..., :2]
        in_box = ((abs(points - centre) <= 0.6 * size) | (points <= 0)).all((1, 2))
        # Many polygons satisfy `in_box` too, but then their second vertex, read here as `size`, is also in the box.
        not_polygon = (abs(size - centre) > size / 2).any((1, 2)) | (points == -1).any((1, 2))
        if column_count == _FACE_COLUMN_COUNT:
            not_polygon |= _is_in_face_order(points)
        if np.mean(in_box & not_polygon) > 0.5:
            return True
        # A polygon rarely intersects itself, or has its first vertex, read here as `centre`, near its middle.
        low, high = points.min(1), points.max(1)
        is_central = (abs(centre[:, 0] - (low + high) / 2) < (high - low) / 3).all(1)
        if np.mean(in_box & (not_polygon | is_central | _is_self_intersecting(table))) > 0.5:
            result = None
    return result


def _is_self_intersecting(table: np.ndarray) -> np.ndarray:
    """Return, for each row read as a polygon, whether two of its first edges intersect."""
    vertex_count = min(table.shape[1] // 2, _MAX_SAMPLED_VERTICES)
    x, y = table[:, 1 : 1 + 2 * vertex_count : 2], table[:, 2 : 1 + 2 * vertex_count : 2]
    if vertex_count < _MAX_SAMPLED_VERTICES:
        x, y = np.column_stack([x, x[:, 0]]), np.column_stack([y, y[:, 0]])
    dx, dy = x[:, None] - x[:, :-1, None], y[:, None] - y[:, :-1, None]  # (rows, edges, vertices)
    cross_product = np.diff(x)[..., None] * dy - np.diff(y)[..., None] * dx
    straddles = cross_product[..., :-1] * cross_product[..., 1:] < 0
    return (straddles & straddles.transpose(0, 2, 1)).any((1, 2))


def _is_in_face_order(points: np.ndarray) -> np.ndarray:
    """Return whether `points` (N, 5, 2) are in yolov5-face's order: eyes, nose and mouth corners, left to right."""
    (left_eye, right_eye, _, left_lip, right_lip), y = points.T
    return (left_eye < right_eye) & (left_lip < right_lip) & (y[:2].max(0) < y[3:].min(0))
