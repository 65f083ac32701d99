"""Finding the image, the boxes and the classes in an item of a torch `Dataset`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_IMAGE_KEYS = "image", "img"
_CLASS_KEYS = "labels", "label"
_MAX_COLOR_CHANNELS = 4
_MIN_ASPECT_RATIO_FACTOR = 4  # by which an unconventional axis order must give a squarer image


class Sample(NamedTuple):
    """The K boxes of one image."""

    image_size: tuple[float, float]  # width and height in pixels
    corners: np.ndarray  # (K, 4) xyxy in pixels
    cls: np.ndarray  # (K,)
    is_crowd: np.ndarray  # (K,)


BACKGROUND = Sample((1, 1), np.empty((0, 4)), np.empty(0, np.int64), np.empty(0, bool))


class _Field(NamedTuple):
    """A value in an item's nested tuples, lists and dicts."""

    parent: Mapping[Any, Any]  # a tuple or list is a mapping from its indices
    key: Any
    value: Any


def convert_item(item: Any) -> Sample:
    """Return the boxes of `item`, or raise a TypeError or ValueError with the reason why there are none."""
    children = as_mapping(item)
    if children is None:
        raise TypeError(f"the item is a {type(item).__name__}, not a tuple or a dict")
    fields = list(_walk_fields(children))
    boxes = _find_boxes(children, fields) or _find_unnamed_boxes(fields)
    if boxes is None:
        # A None later in a tuple is metadata, such as the `shapes` of a yolov5 mosaic.
        if any(_is_empty_target(value) for key, value in children.items() if key == 1 or isinstance(key, str)):
            return BACKGROUND
        found = [field.key if isinstance(field.key, str) else type(field.value).__name__ for field in fields[:10]]
        raise ValueError(f'the item has no BoundingBoxes and no "boxes", only {found}')

    corners = _convert_boxes(boxes.value)
    if not len(corners):
        return BACKGROUND
    cls = _convert_column(_find_classes(boxes, len(corners)), "labels", len(corners))
    is_crowd = _convert_column(boxes.parent.get("iscrowd"), "iscrowd", len(corners)) == 1
    if _is_bounding_boxes(boxes.value):
        height, width = boxes.value.canvas_size
    else:
        height, width = _get_height_and_width(_find_image(fields, boxes), corners)
    count = len(corners)
    if not isinstance(boxes.key, str):  # a TensorDataset pads its boxes to one length, with 0 or -1
        count = len(np.trim_zeros(corners.max(1).clip(min=0), "b"))
    return Sample((width, height), corners[:count], cls[:count], is_crowd[:count])


def is_complete_item(value: Any) -> bool:
    """Return whether `value` is an item with an image of its own, and not only a target."""
    children = as_mapping(value)
    return children is not None and any(_is_image(children.get(key)) for key in (0, *_IMAGE_KEYS))


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the children of a dict, tuple or list by key or index, or None for another `value`."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    return None


def _walk_fields(parent: Mapping[Any, Any]) -> Iterator[_Field]:
    for key, value in parent.items():
        is_data = isinstance(key, str) and isinstance(value, list)  # such as the vertices of polygons
        children = None if is_data or key == "boxes" else as_mapping(value)
        if children is None:
            yield _Field(parent, key, value)
        else:
            yield from _walk_fields(children)


def _is_bounding_boxes(value: Any) -> bool:
    """Return whether `value` is a `tv_tensors.BoundingBoxes`, without importing torchvision."""
    return isinstance(value, Tensor) and hasattr(value, "format") and hasattr(value, "canvas_size")


def _is_image(value: Any) -> bool:
    is_pillow_image = hasattr(value, "getbands")
    return is_pillow_image or (len(getattr(value, "shape", ())) >= 2 and not _is_bounding_boxes(value))


def _is_empty_target(value: Any) -> bool:
    # torchvision's COCO background has only an image_id.
    return value is None or (isinstance(value, Mapping) and value.keys() <= {"image_id"})


def _find_boxes(item: Mapping[Any, Any], fields: list[_Field]) -> _Field | None:
    for target in item, item.get(1):
        if isinstance(target, Mapping) and "boxes" in target:
            return _Field(target, "boxes", target["boxes"])
    candidates = [field for field in fields if field.key == "boxes"]
    if not candidates:
        candidates = [field for field in fields if _is_bounding_boxes(field.value)]
    if len(candidates) > 1:
        keys = [field.key for field in candidates[:10]]
        raise ValueError(f'the item has boxes under {keys}: use the key "boxes" only for those that are trained')
    return candidates[0] if candidates else None


def _find_unnamed_boxes(fields: list[_Field]) -> _Field | None:
    """Return the second of `fields` if it has no name and the shape (K, 4)."""
    for field in fields[1:2]:
        if isinstance(field.key, int) and tuple(getattr(field.value, "shape", ()))[1:] == (4,):
            return field
    return None


def _find_classes(boxes: _Field, box_count: int) -> Any:
    """Return the value that has the classes of `boxes`, or None."""
    if isinstance(boxes.key, int):
        following: Any = boxes.parent.get(boxes.key + 1)
        return following if np.shape(following) in ((box_count,), (box_count, 1)) else None
    return next((boxes.parent[key] for key in _CLASS_KEYS if key in boxes.parent), None)


def _find_image(fields: list[_Field], boxes: _Field) -> Any:
    candidates = [field for field in fields[:1] if field.key == 0]
    candidates += [field for field in fields if field.key in _IMAGE_KEYS]
    # The other arrays in a target's dict are not images.
    candidates += [field for field in fields if field.parent is not boxes.parent or isinstance(field.key, int)]
    for field in candidates:
        if field.value is not boxes.value and _is_image(field.value):
            return field.value
    raise TypeError('the item has no Pillow image, tensor or array of pixels outside its target or under "image"')


def _convert_boxes(boxes: Any) -> np.ndarray:
    """Return `boxes` as (K, 4) xyxy. The result is a copy, because a dataset may reuse its buffers."""
    corners = _to_float64(boxes)
    if not corners.numel():
        return BACKGROUND.corners
    if _is_bounding_boxes(boxes):
        corners = _convert_to_xyxy(corners, boxes.format.name.lower())
    if corners.shape[1:] != (4,):
        raise ValueError(f'"boxes" has shape {tuple(corners.shape)}')
    return corners.numpy().copy()


def _convert_to_xyxy(boxes: Tensor, box_format: str) -> Tensor:
    """Convert from a format of `tv_tensors.BoundingBoxes`. A rotated box becomes the upright box that encloses it."""
    from torchvision.ops import box_convert  # type: ignore  # installed, since `boxes` came from it

    if boxes.shape[-1] == 4:
        return box_convert(boxes, box_format, "xyxy")
    points = box_convert(boxes, box_format, "xyxyxyxy").view(-1, 4, 2)
    return torch.cat([points.amin(1), points.amax(1)], 1)


def _convert_column(value: Any, name: str, box_count: int) -> np.ndarray:
    """Return `value` as (box_count,) integers, which are all 0 if it is None."""
    if value is None:
        return np.zeros(box_count, np.int64)
    column = _to_float64(value).numpy()
    if column.size != box_count or (column != column.round()).any():
        raise ValueError(f'"{name}" of shape {column.shape} is not one integer for each of {box_count} boxes')
    return column.astype(np.int64).ravel()


def _to_float64(value: Any) -> Tensor:
    if isinstance(value, np.ndarray):  # torch takes neither reversed nor read-only arrays
        value = value.astype(np.float64)
    return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().as_subclass(Tensor)


def _get_height_and_width(image: Any, corners: np.ndarray) -> tuple[int, int]:
    """Return the size of `image`. Its boxes `corners` (K, 4) help to tell (C, H, W) from (H, W, C)."""
    if hasattr(image, "getbands"):
        return image.height, image.width
    shape: Any = tuple(image.shape[-3:])
    channels_first, channels_last = shape[-2:], shape[:2]
    if len(shape) == 2 or shape[0] <= _MAX_COLOR_CHANNELS:
        return channels_first
    if shape[2] <= _MAX_COLOR_CHANNELS:
        return channels_last

    # Tensors are (C, H, W) by convention, and arrays (H, W, C), but rasterio and `torch.from_numpy` break both rules.
    if isinstance(image, Tensor):
        conventional, other = channels_first, channels_last
    else:
        conventional, other = channels_last, channels_first
    centers = (corners[:, :2] + corners[:, 2:]) / 2
    inside_counts = [np.count_nonzero((centers < size[::-1]).all(1)) for size in (conventional, other)]
    if inside_counts[0] != inside_counts[1]:
        return conventional if inside_counts[0] > inside_counts[1] else other
    conventional_aspect, other_aspect = (max(size) / min(size) for size in (conventional, other))
    if conventional_aspect <= other_aspect:
        return conventional
    if other_aspect == 1 or conventional_aspect >= _MIN_ASPECT_RATIO_FACTOR * other_aspect:
        return other
    raise ValueError(
        f"the image of shape {shape} may be (C, H, W) or (H, W, C): return the boxes as tv_tensors.BoundingBoxes, "
        "whose canvas_size is the image's size"
    )
