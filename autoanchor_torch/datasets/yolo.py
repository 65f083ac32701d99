"""Reading a YOLO dataset: the size of each image, and the rows of its label file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from .._io import MB, read_head, read_text
from .._logging import logger, track_progress
from .annotations import Annotations, DatasetError, Problem, check_majority_valid
from .image_size import read_image_size
from .processes import map_in_processes
from .yolo_files import YOLOV5_LOOKUP, LabelLookup, YoloFiles
from .yolo_rows import ParsedRows, RowConverter, merge_rows, parse_rows
from .yolov5_scan import find_text_problem, predict_yolov5_scan

MAX_LABEL_BYTES = 64 * MB
MIN_IMAGE_SIDE = 10
_IMAGES_PER_BATCH = 500
_MIN_BATCHES_PER_WORKER = 4


class _ScannedBatch(NamedTuple):
    image_sizes: np.ndarray  # (images, 2); 0 unless the image's label file was read
    rows: ParsedRows
    unreadable: dict[int, Problem]  # by image index
    text_problems: dict[int, Problem]  # by image index: label files that are read here, but not by yolov5
    row_counts: np.ndarray  # (images,) rows in each label file, valid or not


def read_image_list(
    path: str, bases: Sequence[str], data_format: str | None, lookup: LabelLookup = YOLOV5_LOOKUP
) -> Annotations:
    """Read the labels of the images that `path` lists. Relative entries may start from `bases`."""
    files = YoloFiles(lookup)
    files.add_list(path, bases)
    if not files.pairs:
        example = f": {files.missing[0]}" if files.missing else ""
        raise DatasetError(f"{path} lists no image that exists{example}", [path])
    return read_yolo(files, data_format)


def read_yolo(
    files: YoloFiles,
    data_format: str | None,
    *,
    names: dict[int, str] | None = None,
    class_count: int | None = None,
    pose_column_count: int | None = None,
) -> Annotations:
    """Read the labels of `files`, which has at least one image.

    The keywords are from a data.yaml, in which `kpt_shape` determines `pose_column_count`.
    """
    images = sorted(files.pairs)
    labels = list(map(files.pairs.get, images))
    if not any(labels):
        example = files.get_expected_label(images[0])
        message = f"no boxes: none of the {len(images)} images has a label file, such as {example}"
        raise DatasetError(message, files.list_nearby_files())
    location = " ... ".join(dict.fromkeys(map(os.path.dirname, (images[0], images[-1]))))
    background_count = labels.count(None)
    logger.info(f"Reading YOLO labels of {len(images)} images, {background_count} with no label file, in {location}")

    step = _IMAGES_PER_BATCH
    batches = [
        (start, images[start : start + step], labels[start : start + step]) for start in range(0, len(images), step)
    ]
    with map_in_processes(_scan_batch, batches, _MIN_BATCHES_PER_WORKER) as results:
        files.warn_of_differences()
        scans = list(track_progress(results, "Scanning labels", f" x {step} images", len(batches)))

    unreadable = {image: problem for scan in scans for image, problem in scan.unreadable.items()}
    invalid = [problem for image, problem in unreadable.items() if labels[image]]
    check_majority_valid(invalid, len(images) - background_count, "labelled images")
    check_majority_valid(invalid + files.missing, len(images) + len(files.missing), "listed images")

    label_paths = [label or "" for label in labels]
    rows = merge_rows([scan.rows for scan in scans])
    converter = RowConverter(label_paths, data_format, pose_column_count)
    table, image, row = converter.convert_rows(rows)
    yolov5_scan = None
    if files.lookup is YOLOV5_LOOKUP and not converter.has_extra_columns:  # otherwise they are for another trainer
        text_problems = {image: problem for scan in scans for image, problem in scan.text_problems.items()}
        row_counts = np.concatenate([scan.row_counts for scan in scans])
        yolov5_scan = predict_yolov5_scan(files, images, rows, row_counts, unreadable | text_problems, class_count)
    image_sizes = np.concatenate([scan.image_sizes for scan in scans])
    was_read = image_sizes[:, 0] > 0
    return Annotations(
        sizes=np.ascontiguousarray(table[:, 3:]),
        centers=np.ascontiguousarray(table[:, 1:3]),
        cls=table[:, 0].astype(np.int32),
        image=image,
        row=row,
        image_sizes=image_sizes,
        image_file=was_read.cumsum(dtype=np.int32) - 1,
        image_names=images,
        files=[label for label, read in zip(label_paths, was_read.tolist()) if read],
        skipped=[*files.missing, *unreadable.values(), *converter.skipped],
        names=names or files.read_class_names(),
        misread=converter.misread,
        has_polygons=converter.has_polygons,
        yolov5_scan=yolov5_scan,
    )


def _scan_batch(batch: tuple[int, list[str], list[str | None]]) -> _ScannedBatch:
    first_index, images, labels = batch
    sizes = [(0, 0)] * len(images)
    texts = [""] * len(images)
    unreadable = {}
    for index, (image, label) in enumerate(zip(images, labels)):
        current_file = image
        try:
            size = read_image_size(image)
            if min(size) < MIN_IMAGE_SIDE:
                raise ValueError(f"trainers skip an image with a side under {MIN_IMAGE_SIDE} px")
            if label:
                current_file = label
                texts[index] = read_text(label, MAX_LABEL_BYTES)
                sizes[index] = size
        except (OSError, ValueError) as error:
            unreadable[first_index + index] = Problem(current_file, 0, str(error))

    contents = [text.replace("\ufeff", "").splitlines() for text in texts]
    rows = parse_rows(contents, first_index)
    row_counts = np.fromiter(map(len, contents), np.int64)
    has_blank_lines = rows.count_rows() < row_counts.sum()
    text_problems = {}
    if has_blank_lines or not all(map(str.isascii, texts)):
        for index, (text, label) in enumerate(zip(texts, labels)):
            row_counts[index] = sum(1 for line in contents[index] if line.strip())
            problem = find_text_problem(text, label or "")
            if problem:
                text_problems[first_index + index] = problem
    for index in unreadable:
        row_counts[index - first_index] = _count_unparsed_rows(labels[index - first_index])
    return _ScannedBatch(np.array(sizes, np.float32), rows, unreadable, text_problems, row_counts)


def _count_unparsed_rows(label: str | None) -> int:
    """Return the number of rows in the file `label`, in any encoding, or 0 if it cannot be read."""
    with suppress(OSError):
        if label:
            content = read_head(label, min(os.path.getsize(label), MAX_LABEL_BYTES))
            return sum(1 for line in content.splitlines() if line.strip())
    return 0
