"""A trainer's dataset, whose labels and image sizes are already in memory."""

from __future__ import annotations

import os
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._logging import track_progress
from .annotations import Problem

# Concatenation dominates the time on a large dataset, and is fastest while a block's arrays stay in the CPU cache.
_IMAGES_PER_BLOCK = 1024
_MAX_POLYGON_SAMPLES = 255
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_ROTATED_COLUMN_COUNT = 9  # yolov5_obb: a class and four corners in pixels


@dataclass
class TrainerLabels:
    """The N labels of a trainer's dataset of M images, valid or not. The interface is that of `Annotations`.

    No per-label index is stored: computing one takes as long as checking the anchors.
    """

    sizes: np.ndarray  # (N, 2) width and height, normalized by the image size
    centers: np.ndarray  # (N, 2) x and y, normalized by the image size
    offsets: np.ndarray  # (M + 1,) index of each image's first label
    image_sizes: np.ndarray  # (M, 2)
    invalid: np.ndarray  # indices of the labels that are skipped
    label_paths: Any  # (M,) or None
    image_paths: Any  # (M,) or None
    has_polygons: bool

    @cached_property
    def image_file(self) -> np.ndarray:
        return np.arange(len(self.image_sizes))

    @cached_property
    def files(self) -> list[str]:
        if self.label_paths is None:
            return [f"image {index}" for index in range(len(self.image_sizes))]
        return list(map(str, self.label_paths))

    @property
    def problems(self) -> list[Problem]:
        locations = zip(self.get_images(self.invalid).tolist(), self.get_rows(self.invalid).tolist())
        reason = "the box has a NaN, infinite, negative or zero side"
        return sorted(Problem(self.files[image], row, reason) for image, row in locations)

    def get_images(self, indices: np.ndarray) -> np.ndarray:
        return self.offsets.searchsorted(indices, "right") - 1

    def count_boxes_per_image(self) -> np.ndarray:
        counts = np.diff(self.offsets)
        np.subtract.at(counts, self.get_images(self.invalid), 1)
        return counts

    def get_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices - self.offsets[self.get_images(indices)] + 1

    def get_image_path(self, image: int) -> str | None:
        path = "" if self.image_paths is None else str(self.image_paths[image])
        return path if os.path.isfile(path) else None


class TrainerSelection(SimpleNamespace):
    """The images that a composition selects from trainers' datasets, with the attributes of such a dataset."""

    source_dataset: Any  # the trainer's dataset of the first image


def is_trainer_dataset(dataset: Any) -> bool:
    return hasattr(dataset, "shapes") and hasattr(dataset, "labels")


def get_image_sizes(dataset: Any) -> np.ndarray:
    """Return a trainer's `dataset.shapes` as (M, 2) width and height."""
    image_count = len(dataset.labels)
    sizes = np.asarray(dataset.shapes) if image_count else np.empty((0, 2))
    if sizes.shape != (image_count, 2):
        raise ValueError(f"dataset.shapes must have shape ({image_count}, 2), one row per image, got {sizes.shape}")
    return sizes


def get_image_paths(dataset: Any) -> Any:
    return get_per_image_attribute(dataset, "im_files", "img_files")


def read_trainer_dataset(
    dataset: Any, image_sizes: np.ndarray, resized_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, TrainerLabels]:
    """Concatenate `dataset.labels`, a list of M arrays of shape (k, 5 or more).

    Args:
        dataset: A trainer's dataset.
        image_sizes: (M, 2) original width and height of each image.
        resized_sizes: (M, 2) width and height of each image in the network's input.

    Returns:
        The sides (2, K) in pixels and the classes (K,) of the valid labels, their indices among all labels or None if
        all are valid, and the record that locates them.
    """
    labels = dataset.labels
    counts = np.fromiter(map(len, labels), np.intp, len(labels))
    offsets = np.concatenate([[0], counts.cumsum()])
    sides, normalized_sides, centers = np.empty((3, 2, offsets[-1]), np.float32)
    cls = np.empty(offsets[-1], np.int64)
    oversized_count = 0
    all_valid = True
    for start in track_progress(range(0, len(labels), _IMAGES_PER_BLOCK), "Gathering labels", " blocks"):
        images = slice(start, min(start + _IMAGES_PER_BLOCK, len(labels)))
        block = slice(offsets[images.start], offsets[images.stop])
        if block.start == block.stop:
            continue
        rows = concatenate_labels(labels[images], counts[images], image_sizes[images])
        block_sides = normalized_sides[:, block]
        with np.errstate(invalid="ignore"):
            cls[block] = rows[:, 0]
            centers[:, block] = rows.T[1:3]
            block_sides[:] = rows.T[3:5]
        if not block_sides.max() <= 2:
            oversized_count += int(np.count_nonzero(np.maximum(*block_sides) > 2))
        block_sides = np.multiply(block_sides, resized_sizes[images].T.repeat(counts[images], 1), out=sides[:, block])
        all_valid &= block_sides.min() > 0 and block_sides.max() < np.inf
    if 2 * oversized_count > len(cls):
        raise ValueError(
            "dataset.labels must contain width and height normalized from 0 to 1 in columns 3 and 4, but these "
            f"{rows.shape[1]}-column labels are in pixels"
        )
    indices = None
    invalid = np.empty(0, np.intp)
    if not all_valid:
        valid = ((sides > 0) & (sides < np.inf)).all(0)
        indices, invalid = np.flatnonzero(valid), np.flatnonzero(~valid)
        sides, cls = sides.take(indices, 1), cls[indices]
    origin = TrainerLabels(
        sizes=normalized_sides.T,
        centers=centers.T,
        offsets=offsets,
        image_sizes=image_sizes,
        invalid=invalid,
        label_paths=get_per_image_attribute(dataset, "label_files"),
        image_paths=get_image_paths(dataset),
        has_polygons=_has_polygons(dataset, offsets),
    )
    return sides, cls, indices, origin


def sample_indices(count: int, sample_count: int) -> np.ndarray:
    """Return `sample_count` ascending, evenly spaced indices below `count`, which is at least as large."""
    # One index from each interval. A constant step would alias with a dataset whose images all list the same objects.
    bounds = np.arange(sample_count + 1) * count // sample_count
    jitter = np.arange(sample_count) * _GOLDEN_RATIO % 1
    return bounds[:-1] + (jitter * np.diff(bounds)).astype(np.intp)


def _has_polygons(dataset: Any, offsets: np.ndarray) -> bool:
    """Return whether most of a sample of the labels are in images that have `segments`."""
    segments = get_per_image_attribute(dataset, "segments")
    label_count = offsets[-1]
    if segments is None or not label_count:
        return False
    labels = sample_indices(label_count, min(label_count, _MAX_POLYGON_SAMPLES))
    images = (offsets.searchsorted(labels, "right") - 1).tolist()
    polygon_images = [image for image in images if segments[image] is not None and len(segments[image])]
    return 2 * len(polygon_images) > len(images)


def get_per_image_attribute(dataset: Any, *attributes: str) -> Any:
    """Return the first of `attributes` that has one entry per image, or None."""
    candidates = (getattr(dataset, attribute, None) for attribute in attributes)
    return next((value for value in candidates if isinstance(value, Sized) and len(value) == len(dataset.labels)), None)


def concatenate_labels(labels: Any, counts: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Return YOLO rows (N, 5 or more), N > 0, from the `labels` of M images with `counts` (M,) rows each."""
    rows = _concatenate_rows(list(compress(labels, counts.tolist())), counts.sum())
    if rows.shape[1] == _ROTATED_COLUMN_COUNT and rows[:, 1:].max() > 2:
        return _convert_rotated_rows(rows, image_sizes.repeat(counts, 0))
    return rows


def _convert_rotated_rows(rows: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Return rotated boxes as YOLO rows, whose width is the long side and whose height is the short side."""
    corners = rows[:, 1:].reshape(-1, 4, 2).astype(np.float64)
    edges = np.linalg.norm(corners - np.roll(corners, 1, 1), axis=2)
    sides = np.sort((edges[:, :2] + edges[:, 2:]) / 2)[:, ::-1]
    return np.column_stack([rows[:, 0], corners.mean(1) / image_sizes, sides / image_sizes])


def _concatenate_rows(arrays: list[Any], row_count: int) -> np.ndarray:
    with suppress(AttributeError, TypeError, ValueError):  # not all are arrays of one dtype and five columns
        (dtype,) = {array.dtype for array in arrays}
        if arrays[0].shape[1:] == (5,):  # on small arrays, this takes half as long as np.concatenate
            return np.frombuffer(b"".join(map(np.ndarray.tobytes, arrays)), dtype).reshape(row_count, 5)
    try:
        rows = np.concatenate(arrays)
    except ValueError:  # only some images have keypoints
        rows = np.concatenate([np.atleast_2d(array)[:, :5] for array in arrays])
    if rows.ndim != 2 or rows.shape[1] < 5 or len(rows) != row_count:
        raise ValueError("dataset.labels must be arrays of shape (k, 5 or more): class, x, y, width, height")
    return rows
