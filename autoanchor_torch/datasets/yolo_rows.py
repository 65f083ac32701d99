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
from .yolo_keypoints import detect_keypoints

LINE_MASK = 0xFFFFFFFF
_MISREAD_REASON = "the row is a box in a file with polygons, so yolov5 parses it as a polygon and trains on a wrong box"


class ParsedRows(NamedTuple):
    tables: dict[int, tuple[np.ndarray, np.ndarray]]  # by column count: values (N, columns) and keys (N,)
    non_numeric: list[tuple[int, str]]  # key and reason

    def count_rows(self) -> int:
        return len(self.non_numeric) + sum(len(keys) for _, keys in self.tables.values())


def parse_rows(contents: list[list[str]], first_image: int) -> ParsedRows:
    """Parse `contents`, the lines of the label files of consecutive images from the index `first_image`."""
    lines = list(chain.from_iterable(contents))
    counts = np.fromiter(map(len, contents), np.int64)
    starts = (np.arange(first_image, first_image + len(counts), dtype=np.int64) << 32) - (counts.cumsum() - counts)
    keys = starts.repeat(counts) + np.arange(1, len(lines) + 1)
    if any(map(str.strip, lines)):
        with suppress(ValueError):  # the rows differ in length, or one is not numeric
            table = np.loadtxt(lines, np.float32, comments=None, ndmin=2)
            if len(table) < len(lines):
                keys = keys[[bool(line.strip()) for line in lines]]
            return ParsedRows({table.shape[1]: (table, keys)}, [])

    values: dict[int, array] = defaultdict(lambda: array("f"))
    keys_by_length = defaultdict(list)
    non_numeric = []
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


def merge_rows(batches: Sequence[ParsedRows]) -> ParsedRows:
    """Concatenate `batches`, whose tables are removed to limit the peak memory."""
    tables = {}
    for column_count in dict.fromkeys(chain.from_iterable(batch.tables for batch in batches)):
        values, keys = zip(*(batch.tables.pop(column_count) for batch in batches if column_count in batch.tables))
        tables[column_count] = np.concatenate(values), np.concatenate(keys)
    return ParsedRows(tables, [row for batch in batches for row in batch.non_numeric])


class RowConverter:
    """Converts parsed rows to boxes, and collects the problems in `skipped` and `misread`.

    `files` has each image's label file, and `pose_column_count` is the row length that `kpt_shape` specifies.
    """

    def __init__(self, files: list[str], data_format: str | None, pose_column_count: int | None) -> None:
        self._files = files
        self._data_format = data_format
        self._pose_column_count = pose_column_count
        self.skipped: list[Problem] = []
        self.misread: list[Problem] = []
        self.has_polygons = False  # most valid rows are in files with polygons
        self.has_extra_columns = False  # most rows are a box followed by keypoints, an angle or a track id

    def convert_rows(self, rows: ParsedRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the valid rows in order: class, x, y, width and height (N, 5), image index (N,) and line (N,)."""
        self.skipped += [self._create_problem(key, reason) for key, reason in rows.non_numeric]
        table, keys, has_polygon = self._convert_tables(rows)
        valid = self._validate_rows(table, keys)
        check_majority_valid(self.skipped, rows.count_rows(), "rows")
        duplicates = _find_duplicates(table, keys >> 32)
        self._skip_rows(keys[duplicates[valid[duplicates]]], "the row is a duplicate of an earlier one")
        valid[duplicates] = False
        table, keys = table.compress(valid, 0), keys[valid]

        polygon_keys = keys[has_polygon[keys >> 32]]
        self.has_polygons = 2 * len(polygon_keys) > len(keys)
        if 5 in rows.tables:
            _, box_keys = rows.tables[5]
            misread_keys = np.intersect1d(box_keys[has_polygon[box_keys >> 32]], polygon_keys)
            self.misread = [self._create_problem(key, _MISREAD_REASON) for key in misread_keys.tolist()]
        return table, (keys >> 32).astype(np.int32), (keys & LINE_MASK).astype(np.int32)

    def _convert_tables(self, rows: ParsedRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the boxes (N, 5) and keys (N,) in order, and whether each image's file has a polygon (M,)."""
        total_count = rows.count_rows()
        long_count = sum(len(keys) for column_count, (_, keys) in rows.tables.items() if column_count > 6)
        may_be_polygon = self._data_format == "yolo-polygons" or not self._pose_column_count
        has_polygon = np.zeros(len(self._files), bool)
        extra_column_row_count = 0
        parts = [(np.empty((0, 5), np.float32), np.empty(0, np.int64))]
        for column_count, (table, keys) in rows.tables.items():
            if column_count == 6 and self._data_format != "yolo-boxes":
                table, keys = self._filter_confidences(table, keys, total_count)
            elif column_count > 5 and self._starts_with_box(table, keys, long_count, total_count):
                extra_column_row_count += len(table)
            elif column_count >= 7 and column_count % 2 and may_be_polygon:
                table = enclose_polygons(table)
                has_polygon[keys >> 32] = True
            elif column_count != 5:
                pose_count = self._pose_column_count
                expected = f"{pose_count} for its kpt_shape" if pose_count else "5 for a box, or a class and x y pairs"
                self._skip_rows(keys, f"the row has {column_count} columns, expected {expected}")
                continue
            parts.append((table[:, :5], keys))
        self.has_extra_columns = 2 * extra_column_row_count > total_count
        table, keys = map(np.concatenate, zip(*parts))
        if len(rows.tables) > 1:
            order = keys.argsort(kind="stable")
            table, keys = table.take(order, 0), keys[order]
        return table, keys, has_polygon

    def _create_problem(self, key: int, reason: str) -> Problem:
        return Problem(self._files[key >> 32], int(key & LINE_MASK), reason)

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
        has_keypoints = detect_keypoints(table, is_majority_length=2 * len(table) > long_count)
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
def enclose_polygons(table: np.ndarray) -> np.ndarray:
    """Convert rows of a class and x y pairs to the (N, 5) class, x, y, width and height of their enclosing boxes."""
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
