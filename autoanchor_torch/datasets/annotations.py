"""The NumPy records that every reader returns, and the reporting of invalid rows and files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .._logging import logger

YOLOV5_SUFFIXES = (".jpg", ".png", ".jpeg", ".bmp", ".dng", ".mpo", ".pfm", ".tif", ".tiff", ".webp")
IMAGE_SUFFIXES = (*YOLOV5_SUFFIXES, ".avif", ".heic", ".heif", ".jfif")
_MAX_LISTED_PROBLEMS = 10


class Problem(NamedTuple):
    """A row or file that was skipped, or that trainers misread. `row` starts at 1, and is 0 for an entire file."""

    file: str
    row: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.row}: {self.reason}" if self.row else f"{self.file}: {self.reason}"


class Yolov5Scan(NamedTuple):
    """What yolov5's loader does with a YOLO dataset. A label is a row of a label file, valid or not.

    Attributes:
        image_count: The number of images, including backgrounds.
        label_count: The number of labels.
        discarded_image_count: The number of images that yolov5 discards as corrupt.
        discarded_label_count: The number of labels in those images.
        discard_problem: The first reason for discarding an image, or None.
        unread_label_count: The number of labels whose file yolov5 does not find, or whose image type it does not read.
        class_count: The number of classes in the data.yaml, or None if that is unknown.
        class_problem: The first label at which yolov5 stops because its class is not below `class_count`, or None.
    """

    image_count: int
    label_count: int
    discarded_image_count: int
    discarded_label_count: int
    discard_problem: Problem | None
    unread_label_count: int
    class_count: int | None
    class_problem: Problem | None


class DatasetError(ValueError):
    """A dataset has no usable annotations. `files` may contain annotations in an unsupported format."""

    def __init__(self, message: str, files: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.files = files


@dataclass
class Annotations:
    """N boxes in M images, independent of the network's input size."""

    sizes: np.ndarray  # (N, 2) width and height, normalized by the image size
    centers: np.ndarray  # (N, 2) x and y, normalized by the image size
    cls: np.ndarray  # (N,)
    image: np.ndarray  # (N,) image index
    row: np.ndarray  # (N,) position in the annotation file, from 1
    image_sizes: np.ndarray  # (M, 2) width and height in pixels
    image_file: np.ndarray  # (M,) index into `files`
    image_names: Sequence[str]  # (M,) as the dataset specifies them: see `find_image`
    files: list[str]
    skipped: list[Problem]
    names: dict[int, str] = field(default_factory=dict)
    misread: list[Problem] = field(default_factory=list)  # kept, although trainers misread them
    has_polygons: bool = False  # most boxes are in label files that yolov5 reads as polygons
    yolov5_scan: Yolov5Scan | None = None

    @property
    def problems(self) -> list[Problem]:
        return sorted(self.skipped + self.misread)

    def get_images(self, indices: np.ndarray) -> np.ndarray:
        return self.image[indices]

    def count_boxes_per_image(self) -> np.ndarray:
        return np.bincount(self.image, minlength=len(self.image_sizes))

    def get_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.row[indices]

    def get_image_path(self, image: int) -> str | None:
        return find_image(self.image_names[image], self.files[self.image_file[image]])


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def find_image(name: str, annotation_path: str) -> str | None:
    """Return the path of the image that the file `annotation_path` calls `name`, or None if it does not exist."""
    directory, annotation_name = os.path.split(annotation_path)
    stem = os.path.splitext(annotation_name)[0]
    name = name.replace("\\", "/")
    names = [name, name.rpartition("/")[2]]
    if annotation_name.lower().endswith(".xml"):  # <filename> is stale if the files were renamed
        names[:0] = [stem + form for suffix in IMAGE_SUFFIXES for form in (suffix, suffix.upper())]
    split = stem.rpartition("_")[2]  # COCO has the images of annotations/instances_val2017.json in val2017/
    relatives = "", "../JPEGImages", "images", f"../{split}", f"../images/{split}", "../images", ".."
    directories = filter(os.path.isdir, (os.path.join(directory, relative) for relative in relatives))
    paths = (os.path.join(directory, name) for directory in directories for name in names)
    return next((os.path.normpath(path) for path in paths if os.path.isfile(path)), None)


def clip_boxes_to_images(
    corners: np.ndarray,
    cls: np.ndarray,
    image: np.ndarray,
    row: np.ndarray,
    image_sizes: np.ndarray,
    image_names: Sequence[str],
    files: list[str],
) -> Annotations:
    """Convert `corners` (4, N), which are xyxy in pixels, to annotations.

    `files` has one file per image, or one for all. The other arguments are as in `Annotations`.
    """
    image_file = np.arange(len(image_sizes)) % len(files)
    valid = np.isfinite(corners).all(0)
    mostly_outside = np.zeros(len(cls), bool)
    normalized = (corners[2:] <= 1.01).all(0)
    sizes = np.empty((2, len(cls)))
    centers = np.empty((2, len(cls)), np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        for axis in range(2):
            start, end = corners[axis], corners[axis + 2]
            image_side = image_sizes[:, axis].take(image)
            side = end - start
            clipped_side = end.clip(0, image_side) - start.clip(0, image_side)
            normalized &= side < 1
            valid &= clipped_side > 0
            mostly_outside |= 2 * clipped_side < side
            np.divide(clipped_side, image_side, out=sizes[axis])
            centers[axis] = (start + side / 2) / image_side

    def create_problem(index: np.intp, reason: str) -> Problem:
        return Problem(files[image_file[image[index]]], int(row[index]), reason)

    if 2 * normalized.sum() > len(cls):
        reason = "the boxes are normalized from 0 to 1, but this format requires pixels"
        raise ValueError(str(create_problem(normalized.argmax(), reason)))
    mostly_outside &= valid
    if mostly_outside.any():
        example = create_problem(mostly_outside.argmax(), "is the image size correct?")
        logger.warning(f"{mostly_outside.sum()} boxes lie mostly outside their image, and are clipped to it. {example}")
    reason = "the box is not four finite numbers, or has no area in the image"
    skipped = [create_problem(index, reason) for index in np.flatnonzero(~valid)]
    if skipped:
        sizes, centers, cls, image, row = (column.compress(valid, -1) for column in (sizes, centers, cls, image, row))
    return Annotations(sizes.T, centers.T, cls, image, row, image_sizes, image_file, image_names, files, skipped)


def format_choice_hint(*formats: str) -> str:
    return f"Choose with --data-format {' or '.join(formats)} (data_format in Python)"


def format_problems(problems: Sequence[Problem]) -> str:
    """Return an indented line for each of the first `problems`, each preceded by a line break."""
    omitted_count = len(problems) - _MAX_LISTED_PROBLEMS
    lines = "".join(f"\n  {problem}" for problem in sorted(problems)[:_MAX_LISTED_PROBLEMS])
    return lines + (f"\n  and {omitted_count} more" if omitted_count > 0 else "")


def check_majority_valid(invalid: Sequence[Problem], total_count: int, unit: str) -> None:
    """Raise if more than half of `total_count` are `invalid`: the remainder would not represent the dataset."""
    if 2 * len(invalid) > total_count:
        summary = "no boxes" if len(invalid) == total_count else "more than half of the dataset is invalid"
        raise DatasetError(
            f"{summary}: {len(invalid)} of {total_count} {unit} cannot be used:{format_problems(invalid)}",
            list(dict.fromkeys(problem.file for problem in invalid)),
        )


def check_crowd_count(crowd_count: int, total_count: int, source: str) -> None:
    """Log that `crowd_count` of the `total_count` annotations of `source` are skipped, or raise if all are."""
    if not crowd_count:
        return
    summary = (
        f"{crowd_count} of {total_count} annotations have iscrowd=1, and crowd regions are skipped, as in trainers"
    )
    remedy = "If they are single objects, such as the masks that CVAT exports, set iscrowd to 0"
    if crowd_count == total_count:
        raise ValueError(f"no boxes in {source}: {summary}. {remedy}")
    if 2 * crowd_count > total_count:
        logger.warning(f"{source}: {summary}. {remedy}")
    else:
        logger.info(f"Skipped {crowd_count} crowd regions")


def warn_of_skipped(skipped: Sequence[Problem]) -> None:
    if skipped:
        unit = "row or file" if len(skipped) == 1 else "rows or files"
        logger.warning(f"skipped {len(skipped)} invalid {unit}:{format_problems(skipped)}")
