"""Datasets that are Python objects: a trainer's, and a torch `Dataset` in torchvision's detection layout."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from .._logging import track_progress
from .annotations import Annotations, Problem, check_majority_valid, clip_boxes_to_images, warn_of_skipped

# Concatenation dominates the time on a large dataset, and is fastest while a block's arrays stay in the CPU cache.
_IMAGES_PER_BLOCK = 1024
_MAX_POLYGON_SAMPLES = 255
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_ROTATED_COLUMN_COUNT = 9  # yolov5_obb: a class and four corners in pixels
_ITEM_LAYOUT = (
    'Each item must be (image, {"boxes": (K, 4) xyxy in pixels, "labels": (K,) integers}). Wrap a torchvision dataset '
    "with torchvision.datasets.wrap_dataset_for_transforms_v2, or pass the path of the annotations to load_boxes"
)


@dataclass
class TrainerLabels:
    """The N labels of a trainer's dataset of M images, valid or not. The interface is that of `Annotations`.

    No per-label index is stored: computing one takes as long as checking the anchors.
    """

    sizes: np.ndarray  # (N, 2) width and height, normalized by the image size
    centres: np.ndarray  # (N, 2) x and y, normalized by the image size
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

    def get_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices - self.offsets[self.get_images(indices)] + 1

    def get_image_path(self, image: int) -> str | None:
        path = "" if self.image_paths is None else str(self.image_paths[image])
        return path if os.path.isfile(path) else None


def is_trainer_dataset(dataset: Any) -> bool:
    return hasattr(dataset, "shapes") and hasattr(dataset, "labels")


def get_image_sizes(dataset: Any) -> np.ndarray:
    """Return a trainer's `dataset.shapes` as (M, 2) width and height."""
    image_count = len(dataset.labels)
    sizes = np.asarray(dataset.shapes) if image_count else np.empty((0, 2))
    if sizes.shape != (image_count, 2):
        raise ValueError(f"dataset.shapes must have shape ({image_count}, 2), one row per image, got {sizes.shape}")
    return sizes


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
    lengths = list(map(len, labels))
    counts = np.fromiter(lengths, np.intp, len(lengths))
    offsets = np.concatenate([[0], counts.cumsum()])
    sides, normalized_sides, centres = np.empty((3, 2, offsets[-1]), np.float32)
    cls = np.empty(offsets[-1], np.int64)
    oversized_count, all_valid = 0, True
    for start in track_progress(range(0, len(labels), _IMAGES_PER_BLOCK), "Gathering labels", " blocks"):
        images = slice(start, min(start + _IMAGES_PER_BLOCK, len(labels)))
        block = slice(offsets[images.start], offsets[images.stop])
        if block.start == block.stop:
            continue
        rows = _concatenate_rows(list(compress(labels[images], lengths[images])), block.stop - block.start)
        if rows.shape[1] == _ROTATED_COLUMN_COUNT and rows[:, 1:].max() > 2:
            rows = _convert_rotated_rows(rows, image_sizes[images].repeat(counts[images], 0))
        block_sides = normalized_sides[:, block]
        with np.errstate(invalid="ignore"):
            cls[block], centres[:, block], block_sides[:] = rows[:, 0], rows.T[1:3], rows.T[3:5]
        if not block_sides.max() <= 2:
            oversized_count += int(np.count_nonzero(np.maximum(*block_sides) > 2))
        block_sides = np.multiply(block_sides, resized_sizes[images].T.repeat(counts[images], 1), out=sides[:, block])
        all_valid &= block_sides.min() > 0 and block_sides.max() < np.inf
    if 2 * oversized_count > len(cls):
        raise ValueError(
            "dataset.labels must contain width and height normalized from 0 to 1 in columns 3 and 4, but these "
            f"{rows.shape[1]}-column labels are in pixels"
        )
    indices, invalid = None, np.empty(0, np.intp)
    if not all_valid:
        valid = ((sides > 0) & (sides < np.inf)).all(0)
        indices, invalid = np.flatnonzero(valid), np.flatnonzero(~valid)
        sides, cls = sides.take(indices, 1), cls[indices]
    origin = TrainerLabels(
        sizes=normalized_sides.T,
        centres=centres.T,
        offsets=offsets,
        image_sizes=image_sizes,
        invalid=invalid,
        label_paths=_get_per_image_attribute(dataset, "label_files"),
        image_paths=_get_per_image_attribute(dataset, "im_files", "img_files"),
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
    segments = _get_per_image_attribute(dataset, "segments")
    label_count = offsets[-1]
    if segments is None or not label_count:
        return False
    labels = sample_indices(label_count, min(label_count, _MAX_POLYGON_SAMPLES))
    images = (offsets.searchsorted(labels, "right") - 1).tolist()
    polygon_images = [image for image in images if segments[image] is not None and len(segments[image])]
    return 2 * len(polygon_images) > len(images)


def _get_per_image_attribute(dataset: Any, *attributes: str) -> Any:
    """Return the first of `attributes` that has one entry per image, or None."""
    candidates = (getattr(dataset, attribute, None) for attribute in attributes)
    return next((value for value in candidates if isinstance(value, Sized) and len(value) == len(dataset.labels)), None)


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


def read_torch_dataset(dataset: Dataset) -> Annotations:
    """Load each item of `dataset` once, and return its boxes clipped to their images. The result may be empty."""
    source: Any = dataset
    count = len(source) if hasattr(source, "__len__") else None
    items = source if isinstance(source, IterableDataset) or count is None else map(source.__getitem__, range(count))
    sizes, corners, classes = [], [np.empty((0, 4))], [np.empty(0, np.int64)]
    for index, item in enumerate(track_progress(items, "Reading the dataset", " images", count)):
        try:
            image_size, item_corners, item_classes = _convert_item(item)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"dataset[{index}]: {error}. {_ITEM_LAYOUT}") from error
        sizes.append(image_size)
        corners.append(item_corners)
        classes.append(item_classes)
    counts = np.array(list(map(len, classes[1:])), np.intp)
    image = np.arange(len(counts)).repeat(counts)
    row = np.arange(1, len(image) + 1) - (counts.cumsum() - counts)[image]
    image_sizes, files = np.array(sizes, float).reshape(-1, 2), [f"image {index}" for index in range(len(sizes))]
    annotations = clip_boxes_to_images(
        np.concatenate(corners).T, np.concatenate(classes), image, row, image_sizes, [""] * len(files), files
    )
    check_majority_valid(annotations.skipped, len(image), "xyxy boxes")
    warn_of_skipped(annotations.skipped)
    return annotations


def _convert_item(item: Any) -> tuple[tuple[int, int], np.ndarray, np.ndarray]:
    """Return the image's width and height, the xyxy corners (K, 4) and the classes (K,) of a dataset item."""
    if not isinstance(item, (tuple, list)) or len(item) < 2:
        raise TypeError(f"the item is a {type(item).__name__}, not an (image, target) pair")
    image, target = item[:2]
    if not isinstance(target, Mapping):
        raise TypeError(f"the target is a {type(target).__name__}, not a dict")
    if "boxes" not in target and target.keys() - {"image_id"}:  # torchvision's COCO background has only an image_id
        raise ValueError(f'the target has no "boxes", only {list(target)[:10]}')
    boxes = target.get("boxes", ())
    corners = torch.as_tensor(boxes).detach().as_subclass(torch.Tensor).cpu().double()
    if not corners.numel():
        return (1, 1), np.empty((0, 4)), np.empty(0, np.int64)
    box_format = boxes.format.name.lower() if hasattr(boxes, "format") else "xyxy"
    if box_format != "xyxy":
        corners = _convert_to_xyxy(corners, box_format)
    if corners.shape[1:] != (4,):
        raise ValueError(f'"boxes" has shape {tuple(corners.shape)}')
    classes = torch.as_tensor(target.get("labels", [0] * len(corners))).detach().cpu()
    if classes.numel() != len(corners) or (classes != classes.long()).any():
        raise ValueError(f'"labels" is {classes.dtype} of shape {tuple(classes.shape)}, for {len(corners)} boxes')
    height, width = boxes.canvas_size if hasattr(boxes, "canvas_size") else _get_height_and_width(image)
    # Both are copied, because a dataset may reuse its buffers.
    return (width, height), corners.numpy().copy(), classes.long().numpy().flatten()


def _convert_to_xyxy(boxes: torch.Tensor, box_format: str) -> torch.Tensor:
    """Convert from a format of `tv_tensors.BoundingBoxes`. A rotated box becomes the upright box that encloses it."""
    from torchvision.ops import box_convert  # type: ignore  # installed, since `boxes` came from it

    if boxes.shape[-1] == 4:
        return box_convert(boxes, box_format, "xyxy")
    points = box_convert(boxes, box_format, "xyxyxyxy").view(-1, 4, 2)
    return torch.cat([points.amin(1), points.amax(1)], 1)


def _get_height_and_width(image: Any) -> tuple[int, int]:
    if hasattr(image, "getbands"):  # a Pillow image
        return image.height, image.width
    shape: Any = getattr(image, "shape", ())
    if len(shape) < 2:
        raise TypeError(f"the image is a {type(image).__name__}, not a Pillow image, or a tensor or array of pixels")
    is_channels_last = len(shape) == 3 and shape[2] <= 4 < shape[0]
    return shape[:2] if is_channels_last else shape[-2:]
