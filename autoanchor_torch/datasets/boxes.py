"""`Boxes`: a dataset's boxes in pixels of the network's input, with the origin of each."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Union

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .._logging import logger
from ..ops.validation import as_pixel_sizes, as_sizes, check_above
from .annotations import Annotations, Problem, Yolov5Scan, check_majority_valid, warn_of_skipped
from .in_memory import (
    TrainerLabels,
    TrainerSelection,
    get_image_sizes,
    is_trainer_dataset,
    read_trainer_dataset,
    sample_indices,
)

InputSize = Union[float, Sequence[float]]
"""The network's input size in pixels: the long side, or (width, height)."""

DEFAULT_INPUT_SIZE = 640
_DATASET_SETTINGS = "hyp", "augment", "mosaic", "rect", "downsample_ratio"


@dataclass(frozen=True, eq=False)
class Boxes:
    """N boxes as CPU tensors, created by `load_boxes`. The properties are computed on first access.

    Attributes:
        wh: (N, 2) float32 width and height in pixels of the network's input.
        cls: (N,) int64 class index.
        names: Class names by index, if the dataset specifies them.
        input_size: Width and height of the network's input in pixels.
        stretched: True if the images were stretched to `input_size`, False if they were letterboxed.
        input_row_count: For plain sizes of which some were skipped, the number of rows before that.
        has_polygons: True if yolov5 would train most of the labels as polygons.
        source_dataset: The trainer's dataset that was read (the first of several), or None. Only its settings are
            pickled.
        yolov5_scan: For YOLO files, the images that yolov5 would discard and the label at which it would stop.
    """

    wh: Tensor
    cls: Tensor
    names: dict[int, str] = field(repr=False)
    input_size: tuple[float, float]
    stretched: bool = False
    _origin: Annotations | TrainerLabels | None = field(default=None, repr=False)  # None for plain sizes
    _subset: np.ndarray | None = field(default=None, repr=False)  # ascending indices into the origin; None for all
    input_row_count: int | None = field(default=None, repr=False)
    has_polygons: bool = field(default=False, repr=False)
    source_dataset: Any = field(default=None, repr=False)
    yolov5_scan: Yolov5Scan | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        dataset = self.source_dataset
        if dataset is None:
            return vars(self)
        # The dataset may contain every decoded image.
        settings = {name: getattr(dataset, name) for name in _DATASET_SETTINGS if hasattr(dataset, name)}
        return {**vars(self), "source_dataset": SimpleNamespace(**settings)}

    def __copy__(self) -> Boxes:
        return replace(self)

    def __len__(self) -> int:
        return len(self.wh)

    @cached_property
    def image(self) -> Tensor | None:
        """(N,) int64 index that the boxes of one image have in common, or None if unknown."""
        return _to_int64(self._images) if self._origin else None

    @cached_property
    def shapes(self) -> Tensor | None:
        """(N, 2) float32 width and height of each box's image before resizing, or None if unknown."""
        return _to_float32(self._origin.image_sizes.take(self._images, 0)) if self._origin else None

    @cached_property
    def centres(self) -> Tensor | None:
        """(N, 2) float32 x and y in pixels of the resized image, or None if unknown."""
        if self._origin is None:
            return None
        centers = np.stack([column[self._indices] for column in self._origin.centers.T], 1)
        return torch.from_numpy(np.multiply(centers, self.get_resized_shapes().numpy(), dtype=np.float32))

    @cached_property
    def files(self) -> list[str]:
        """The paths of the annotation files."""
        return self._origin.files if self._origin else ["wh"]

    @cached_property
    def file(self) -> Tensor:
        """(N,) int64 index into `files`."""
        return _to_int64(self._origin.image_file.take(self._images) if self._origin else self._images)

    @cached_property
    def row(self) -> Tensor:
        """(N,) int64 position in the file, from 1: a YOLO line, a VOC object, a COCO annotation or a row of sizes."""
        return _to_int64(self._origin.get_rows(self._indices) if self._origin else self._indices + 1)

    @cached_property
    def problems(self) -> list[Problem]:
        """The `(file, row, reason)` of the rows and files that were skipped, or that trainers misread."""
        return self._origin.problems if self._origin else []

    @property
    def _indices(self) -> np.ndarray:
        return np.arange(len(self)) if self._subset is None else self._subset

    @cached_property
    def _images(self) -> np.ndarray:
        return self._origin.get_images(self._indices) if self._origin else np.zeros(len(self), np.int64)

    def get_source(self, index: int) -> tuple[str, int]:
        """Return the annotation file and the row, from 1, of the box `index`."""
        return self.files[int(self.file[index])], int(self.row[index])

    source = get_source

    def count_boxes_per_image(self) -> np.ndarray | None:
        """Return the number of boxes (M,) in each image before any `sample_labels`, or None if it is unknown."""
        return self._origin.count_boxes_per_image() if self._origin else None

    def get_image_path(self, index: int) -> str | None:
        """Return the path of the image of the box `index`, or None if it is unknown or the file does not exist."""
        return self._origin.get_image_path(int(self._images[int(index)])) if self._origin else None

    def get_resized_shapes(self, indices: Tensor | None = None) -> Tensor:
        """Return the (K, 2) float32 size in the network's input of the image of each box, or of `indices` (K,)."""
        if self.shapes is None:
            return _to_float32(np.tile(self.input_size, (len(self if indices is None else indices), 1)))
        shapes = self.shapes.numpy() if indices is None else self.shapes.numpy().take(indices, 0)
        return _to_float32(_resize_images(shapes, self.input_size, self.stretched))

    def at_scale(self, factor: float) -> Boxes:
        """Return the same boxes in an input that is `factor` times as large."""
        width, height = self.input_size
        return replace(self, wh=self.wh * factor, input_size=(width * factor, height * factor))

    def sample_labels(self, max_count: int) -> Boxes:
        """Return a deterministic, evenly spaced sample of `max_count` boxes, or `self` if it has no more."""
        if len(self) <= max_count:
            return self
        indices = sample_indices(len(self), max_count)
        wh = np.stack([side[indices] for side in self.wh.numpy().T], 1)
        subset = indices if self._subset is None else self._subset[indices]
        return replace(self, wh=torch.from_numpy(wh), cls=_to_int64(self.cls.numpy()[indices]), _subset=subset)


def load_boxes(
    path: Any,
    img_size: InputSize = DEFAULT_INPUT_SIZE,
    *,
    stretch: bool = False,
    split: str = "train",
    data_format: str | None = None,
    single_cls: bool = False,
) -> Boxes:
    """Read a dataset's boxes, in pixels of the network's input. No file is written.

    Args:
        path: A data.yaml, a darknet .data file, a directory, an image list, a COCO JSON file, a Pascal VOC XML file,
            a trainer's dataset, which has `shapes` and `labels`, or a torch `Dataset` of
            `(image, {"boxes": (K, 4) xyxy in pixels, "labels": (K,)})`, whose items are each loaded once. Datasets
            may be composed with `Subset`, `ConcatDataset`, `ChainDataset` and `StackDataset`.
        img_size: The network's input size in pixels: the long side, or (width, height).
        stretch: Stretch the images to `img_size` instead of letterboxing them.
        split: The key of a data.yaml or .data file, or the image set of a Pascal VOC directory.
        data_format: Disambiguates a dataset: "yolo", "yolo-boxes", "yolo-polygons", "coco" or "voc".
        single_cls: Assign class 0 to every box.

    Returns:
        At least one box. Invalid rows and files are skipped, logged and listed in `Boxes.problems`.

    Raises:
        ValueError: If the dataset has no boxes, its format is ambiguous or unsupported, or more than half of its rows
            or files are invalid.
        FileNotFoundError: If `path`, or a directory or list that it specifies, does not exist.
        TypeError: If `path` is neither a path nor a dataset.
    """
    check_input_size(img_size, "img_size")
    if isinstance(path, (str, os.PathLike)):
        from .dispatch import read_labels  # PyYAML and msgspec would slow down every trainer's first call

        path = read_labels(path, split, data_format)
    elif _is_torch_dataset(path):
        path = _read_torch_dataset(path)
    if isinstance(path, Annotations):  # the command line reads them while torch is imported
        boxes = _convert_annotations(path, img_size, stretch)
    elif is_trainer_dataset(path):
        boxes = _convert_trainer_dataset(path, img_size, stretch)
        boxes = replace(boxes, wh=_to_float32(boxes.wh.numpy()))
        check_majority_valid(boxes.problems, len(boxes) + len(boxes.problems), "labels")
        warn_of_skipped(boxes.problems)
    else:
        raise _create_type_error(path, "path must be a path")
    if not len(boxes):
        raise ValueError("no boxes in the dataset")
    return _merge_classes(boxes) if single_cls else boxes


def as_boxes(value: Any, img_size: InputSize | None = None, *, allow_empty: bool = False, name: str = "wh") -> Boxes:
    """Convert any supported description of a dataset to `Boxes`.

    Args:
        value: `Boxes`, any dataset that `load_boxes` reads, or (N, 2) widths and heights in pixels at `img_size`.
        img_size: The network's input size in pixels, 640 by default. `Boxes` are rescaled to it, unless it is None or
            a single number that equals their long side.
        allow_empty: Return empty `Boxes` instead of raising if an in-memory `value` has no valid box.
        name: The caller's parameter for `value`, which errors name.

    Returns:
        The boxes. Rows of sizes with a NaN, infinite or negative side are skipped with a warning, and `Boxes.row - 1`
        is the index into `value`. A trainer's labels with a zero side are skipped too.

    Raises:
        ValueError: If `value` has no valid box, or its shape or unit is wrong.
        TypeError: If `value` is none of these types.
    """
    input_size = DEFAULT_INPUT_SIZE if img_size is None else img_size
    check_input_size(input_size, "img_size")
    if _is_torch_dataset(value):
        value = _read_torch_dataset(value)
    if isinstance(value, Boxes):
        boxes = value if img_size is None else _rescale_boxes(value, img_size)
    elif is_trainer_dataset(value):
        boxes = _convert_trainer_dataset(value, input_size, stretch=False)
        assert isinstance(boxes._origin, TrainerLabels)
        _log_skipped_count(len(boxes._origin.invalid), len(boxes), "labels with a NaN, infinite, negative or zero side")
    elif isinstance(value, Annotations):
        boxes = _convert_annotations(value, input_size, stretch=False)
    elif _has_sizes(value):
        boxes = _convert_sizes(value, input_size, name)
    elif isinstance(value, (str, os.PathLike)):
        boxes = load_boxes(value, input_size)
    else:
        raise _create_type_error(value, f"{name} must be Boxes, (N, 2) sizes, a path")
    if not len(boxes) and not allow_empty:
        raise ValueError("the dataset has no labels" if boxes._origin else f"{name} contains no valid boxes")
    return boxes


def is_readable(value: Any) -> bool:
    """Return whether `as_boxes` supports the type of `value` and, for a torch dataset, the layout of its items."""
    if _is_torch_dataset(value):
        from .torch_dataset import has_readable_items

        return has_readable_items(value)
    return is_trainer_dataset(value) or _has_sizes(value) or isinstance(value, (Annotations, str, os.PathLike))


def as_width_and_height(size: InputSize) -> tuple[float, float]:
    width, height = np.broadcast_to(np.asarray(size, np.float64), 2).tolist()
    return width, height


def check_input_size(size: InputSize, name: str) -> None:
    """Raise a ValueError that names the parameter `name` unless `size` is one or two positive numbers."""
    if np.shape(size) not in ((), (2,)):
        raise ValueError(f"{name} must be a number or (width, height), got {size!r}")
    for side in np.ravel(size).tolist():
        check_above(side, name, 0)


def _has_sizes(value: Any) -> bool:
    return isinstance(value, (Tensor, np.ndarray, list, tuple)) or hasattr(value, "wh")


def _is_torch_dataset(value: Any) -> bool:
    """Return whether `value` is a `Dataset`, or has its methods, and is not a trainer's, a container or an array."""
    if is_trainer_dataset(value):
        return False
    if isinstance(value, Dataset):
        return True
    if isinstance(value, (Sequence, Mapping)) or hasattr(value, "__array__"):
        return False
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")


def _read_torch_dataset(dataset: Any) -> Annotations | TrainerSelection:
    from .torch_dataset import read_torch_dataset  # the import would slow down every trainer's first call

    return read_torch_dataset(dataset)


def _create_type_error(value: Any, requirement: str) -> TypeError:
    message = f"{requirement} or a torch Dataset, or have `shapes` and `labels`, got {type(value).__name__}"
    if hasattr(value, "dataset"):
        message += ": pass its `dataset` attribute"
    return TypeError(message)


def _merge_classes(boxes: Boxes) -> Boxes:
    name = next(iter(boxes.names.values())) if len(boxes.names) == 1 else "item"
    scan = boxes.yolov5_scan
    if scan is not None:
        scan = scan._replace(class_count=1, class_problem=None)
    return replace(boxes, cls=torch.zeros_like(boxes.cls), names={0: name}, yolov5_scan=scan)


def _rescale_boxes(boxes: Boxes, img_size: InputSize) -> Boxes:
    """Return `boxes` as if they had been loaded at `img_size`."""
    input_size = as_width_and_height(img_size)
    is_same_long_side = np.ndim(img_size) == 0 and max(input_size) == max(boxes.input_size)
    if is_same_long_side or input_size == boxes.input_size:
        return boxes
    origin = boxes._origin
    if origin is None:
        return replace(boxes, wh=boxes.wh * (max(input_size) / max(boxes.input_size)), input_size=input_size)
    # Scaling `wh` would round twice, which moves boxes across thresholds such as 2 px.
    sizes = origin.sizes if boxes._subset is None else origin.sizes[boxes._subset]
    wh = _convert_to_pixels(sizes, boxes._images, _resize_images(origin.image_sizes, input_size, boxes.stretched))
    return replace(boxes, wh=wh, input_size=input_size)


def _convert_sizes(value: Any, img_size: InputSize, name: str) -> Boxes:
    wh = as_sizes(value, name).float().cpu()
    subset = row_count = None
    sides = wh.numpy()
    if not (sides.min(initial=0) >= 0 and sides.max(initial=0) < np.inf):
        subset = np.flatnonzero(((sides >= 0) & (sides < np.inf)).all(1))
        _log_skipped_count(len(wh) - len(subset), len(subset), "boxes with a NaN, infinite or negative side")
        row_count = len(wh)
        wh = torch.from_numpy(sides[subset])
    if len(wh):
        as_pixel_sizes(wh, name)
    return Boxes(
        wh,
        _to_int64(np.zeros(len(wh), np.int64)),
        {},
        as_width_and_height(img_size),
        input_row_count=row_count,
        _subset=subset,
    )


def _convert_trainer_dataset(dataset: Any, img_size: InputSize, stretch: bool) -> Boxes:
    image_sizes = get_image_sizes(dataset)
    resized_sizes = _resize_images(image_sizes, img_size, stretch)
    sides, cls, subset, origin = read_trainer_dataset(dataset, image_sizes, resized_sizes)
    return Boxes(
        wh=torch.from_numpy(sides.T),  # a transposed view, because scoring reads each side contiguously
        cls=_to_int64(cls),
        names={},
        input_size=as_width_and_height(img_size),
        stretched=stretch,
        has_polygons=origin.has_polygons,
        source_dataset=dataset.source_dataset if isinstance(dataset, TrainerSelection) else dataset,
        _origin=origin,
        _subset=subset,
    )


def _convert_annotations(annotations: Annotations, img_size: InputSize, stretch: bool) -> Boxes:
    resized_sizes = _resize_images(annotations.image_sizes, img_size, stretch)
    return Boxes(
        wh=_convert_to_pixels(annotations.sizes, annotations.image, resized_sizes),
        cls=_to_int64(annotations.cls),
        names=annotations.names,
        input_size=as_width_and_height(img_size),
        stretched=stretch,
        has_polygons=annotations.has_polygons,
        yolov5_scan=annotations.yolov5_scan,
        _origin=annotations,
    )


def _convert_to_pixels(sizes: np.ndarray, images: np.ndarray, resized_sizes: np.ndarray) -> Tensor:
    """Multiply the normalized `sizes` (N, 2) by the `resized_sizes` (M, 2) of their `images` (N,)."""
    wh = np.empty(sizes.shape, np.float32)
    np.multiply(sizes, np.ascontiguousarray(resized_sizes).take(images, 0), out=wh)
    return torch.from_numpy(wh)


def _resize_images(image_sizes: np.ndarray, img_size: InputSize, stretch: bool) -> np.ndarray:
    """Return the (M, 2) width and height in the network's input of images of `image_sizes` (M, 2)."""
    width, height = as_width_and_height(img_size)
    if stretch:
        return np.broadcast_to([width, height], image_sizes.shape)
    image_sizes = np.asfortranarray(image_sizes, np.float64)
    # Letterboxing preserves the aspect ratio, so the side that exceeds the input more determines the scale.
    with np.errstate(divide="ignore", invalid="ignore"):
        return image_sizes * width / np.maximum(image_sizes[:, 0], image_sizes[:, 1] * (width / height))[:, None]


def _log_skipped_count(skipped_count: int, valid_count: int, description: str) -> None:
    if skipped_count:
        logger.warning(f"skipped {skipped_count} of {skipped_count + valid_count} {description}")


def _to_float32(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32, order="C"))


def _to_int64(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.int64))
