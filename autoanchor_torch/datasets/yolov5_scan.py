"""A prediction of what yolov5's loader does with a YOLO dataset: unlike the readers, it discards entire images."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .annotations import Problem, Yolov5Scan
from .yolo_files import YoloFiles
from .yolo_rows import LINE_MASK, ParsedRows, enclose_polygons


def find_text_problem(text: str, path: str) -> Problem | None:
    """Return why yolov5 cannot parse `text`, the content of the label file `path`, even if every row is valid."""
    if "\ufeff" in text:
        return Problem(path, 0, "the file has a byte-order mark")
    has_row = False
    for row, line in enumerate(text.rstrip().splitlines(), 1):
        if not line.isspace():
            has_row |= bool(line)
        elif has_row:
            return Problem(path, row, "the line between two rows has only whitespace")
    return None


def predict_yolov5_scan(
    files: YoloFiles,
    images: list[str],
    rows: ParsedRows,
    row_counts: np.ndarray,
    file_problems: dict[int, Problem],
    class_count: int | None,
) -> Yolov5Scan:
    """Apply yolov5's rules to a dataset that has been read.

    Args:
        files: The dataset's files.
        images: The M image paths, in the order of the image indices.
        rows: The rows of the label files that could be read.
        row_counts: (M,) number of rows in each image's label file.
        file_problems: By image index, the images and label files that yolov5 cannot read.
        class_count: The number of classes in the data.yaml, if any.
    """

    def create_problem(key: int, reason: str) -> Problem:
        return Problem(files.pairs[images[key >> 32]] or "", key & LINE_MASK, reason)

    is_unread = np.zeros(len(images), bool)
    unread_images = {*files.unsupported_images, *files.mispaired_images}
    if unread_images:
        is_unread[:] = [image in unread_images for image in images]

    is_discarded = np.zeros(len(images), bool)
    is_discarded[list(file_problems)] = True
    problems = [problem for image, problem in file_problems.items() if not is_unread[image]]
    for keys, reason in _find_rejected_rows(rows, len(images)):
        keys = keys[~is_unread[keys >> 32]]
        if len(keys):
            is_discarded[keys >> 32] = True
            problems.append(create_problem(int(keys[0]), reason))
    is_discarded &= ~is_unread
    if files.missing_image_count:
        problems += files.missing[:1]

    class_problems = []
    if class_count is not None:
        is_trained = ~(is_discarded | is_unread)
        for table, keys in rows.tables.values():
            indices = np.flatnonzero(table[:, 0] >= class_count)
            for index in indices[is_trained[keys[indices] >> 32]][:1]:
                reason = f"the class index {table[index, 0]:g} is not below the dataset's class count of {class_count}"
                class_problems.append(create_problem(int(keys[index]), reason))

    return Yolov5Scan(
        image_count=len(images) + files.missing_image_count,
        label_count=int(row_counts.sum()),
        discarded_image_count=int(is_discarded.sum()) + files.missing_image_count,
        discarded_label_count=int(row_counts[is_discarded].sum()),
        discard_problem=min(problems, default=None),
        unread_label_count=int(row_counts[is_unread].sum()),
        class_count=class_count,
        class_problem=min(class_problems, default=None),
    )


def _find_rejected_rows(rows: ParsedRows, image_count: int) -> Iterator[tuple[np.ndarray, str]]:
    """Yield the ascending keys of rows for which yolov5 discards their image, and the reason."""
    yield np.array([key for key, _ in rows.non_numeric], np.int64), "the row is not all numbers"
    # One row of over 6 columns makes every row of its file a polygon.
    in_polygon_file = np.zeros(image_count, bool)
    for column_count, (_, keys) in rows.tables.items():
        if column_count > 6:
            in_polygon_file[keys >> 32] = True
    for column_count, (table, keys) in rows.tables.items():
        if column_count == 1 or column_count % 2 == 0:
            yield keys, f"the row has {column_count} columns"
            continue
        is_polygon = in_polygon_file[keys >> 32]
        if column_count == 3:
            yield keys[~is_polygon], "the row has 3 columns"
        if not _are_all_in_range(table):
            reason = "the box has a value that is negative, above 1 or NaN"
            yield keys[~is_polygon & ~_is_in_range(table)], reason
            if is_polygon.any():
                yield keys[is_polygon][~_is_in_range(enclose_polygons(table[is_polygon]))], reason


def _are_all_in_range(table: np.ndarray) -> bool:
    """Return `_is_in_range(table).all()`, several times faster."""
    return bool(table.min() >= 0 and np.count_nonzero(table > 1) == np.count_nonzero(table[:, 0] > 1))


def _is_in_range(table: np.ndarray) -> np.ndarray:
    """Return, for each row of `table`, whether the class is not negative and each coordinate is from 0 to 1."""
    return np.logical_and((table >= 0).all(1), (table[:, 1:] <= 1).all(1))
