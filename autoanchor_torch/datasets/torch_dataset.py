"""torch datasets, and their compositions such as `Subset` and `ConcatDataset`, which may contain trainers' datasets."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, Union

import numpy as np
from torch.utils import data

from .._logging import track_progress
from .annotations import Annotations, check_crowd_count, check_majority_valid, clip_boxes_to_images, warn_of_skipped
from .in_memory import (
    TrainerSelection,
    concatenate_labels,
    get_image_paths,
    get_image_sizes,
    get_per_image_attribute,
    is_trainer_dataset,
)
from .torch_items import BACKGROUND, Sample, as_mapping, convert_item, is_complete_item

_COMPOSITIONS = data.ConcatDataset, data.ChainDataset, getattr(data, "StackDataset", ())  # the last is new in torch 2.1
_ITEM_ERRORS = TypeError, ValueError, RuntimeError
_ITEM_LAYOUT = (
    'Return items as (image, {"boxes": (K, 4) xyxy in pixels, "labels": (K,) integers}). Wrap a torchvision dataset '
    "with torchvision.datasets.wrap_dataset_for_transforms_v2, or pass the path of the annotations to load_boxes"
)


class _TrainerImage(NamedTuple):
    """The attributes of one image of a trainer's dataset. Those that it does not have are None."""

    dataset: Any
    labels: Any
    size: np.ndarray
    segments: Any
    label_path: Any
    image_path: Any


_Image = Union[Sample, _TrainerImage]


class _TrainerImages(data.IterableDataset):
    """Replaces a trainer's dataset in a composition: its own items are augmented, and require decoding the images."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._sizes = get_image_sizes(dataset)
        self._optional_columns = (
            get_per_image_attribute(dataset, "segments"),
            get_per_image_attribute(dataset, "label_files"),
            get_image_paths(dataset),
        )

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: Any) -> _TrainerImage:
        index = int(index)
        optional = (None if column is None else column[index] for column in self._optional_columns)
        return _TrainerImage(self._dataset, self._dataset.labels[index], self._sizes[index], *optional)

    def __iter__(self) -> Iterator[_TrainerImage]:
        return map(self.__getitem__, range(len(self)))


def read_torch_dataset(dataset: Any) -> Annotations | TrainerSelection:
    """Load each item of `dataset` once, except those of trainers' datasets. The result may have no boxes."""
    images = _load_images(_replace_trainer_datasets(dataset))
    trainer_images = [image for image in images if isinstance(image, _TrainerImage)]
    if images and len(trainer_images) == len(images):
        return _merge_trainer_images(trainer_images)
    return _merge_samples([image if isinstance(image, Sample) else _convert_trainer_image(image) for image in images])


def has_readable_items(dataset: Any) -> bool:
    """Return whether `read_torch_dataset` finds boxes or a background in the first item, the only one it loads."""
    items, _ = _iterate_items(_replace_trainer_datasets(dataset))
    for item in islice(items, 1):
        try:
            _split_item(item)
        except _ITEM_ERRORS:
            return False
    return True


def _replace_trainer_datasets(dataset: Any) -> Any:
    """Return `dataset` with `_TrainerImages` for each trainer's dataset in it. Compositions are copied, not changed."""
    if is_trainer_dataset(dataset):
        return _TrainerImages(dataset)
    if isinstance(dataset, data.Subset):
        dataset = copy.copy(dataset)
        dataset.dataset = _replace_trainer_datasets(dataset.dataset)
    elif isinstance(dataset, _COMPOSITIONS):
        dataset = copy.copy(dataset)
        if isinstance(dataset.datasets, dict):
            dataset.datasets = {key: _replace_trainer_datasets(part) for key, part in dataset.datasets.items()}
        else:
            dataset.datasets = tuple(map(_replace_trainer_datasets, dataset.datasets))
    return dataset


def _iterate_items(dataset: Any) -> tuple[Iterable[Any], int | None]:
    """Return the items of `dataset`, loaded lazily, and their count if it is known."""
    count = None
    with suppress(TypeError, NotImplementedError):  # a ChainDataset has `__len__` even if its parts do not
        count = len(dataset)
    if count is None or isinstance(dataset, data.IterableDataset):
        return dataset, count
    return map(dataset.__getitem__, range(count)), count


def _load_images(dataset: Any) -> list[_Image]:
    items, count = _iterate_items(dataset)
    images: list[_Image] = []
    for index, item in enumerate(track_progress(items, "Reading the dataset", " images", count)):
        try:
            images += _split_item(item)
        except _ITEM_ERRORS as error:
            raise ValueError(f"dataset[{index}]: {error}. {_ITEM_LAYOUT}") from error
    return images


def _split_item(item: Any) -> list[_Image]:
    """Return the images of `item`. It has several if it is a batch, or from a `StackDataset` of complete datasets."""
    if isinstance(item, _TrainerImage):
        return [item]
    children = (as_mapping(item) or {}).values()
    if any(isinstance(child, _TrainerImage) for child in children) or not is_complete_item(item):
        parts = [child for child in children if isinstance(child, _TrainerImage) or is_complete_item(child)]
        if parts:
            return [image for part in parts for image in _split_item(part)]
    return [convert_item(item)]


def _merge_trainer_images(images: list[_TrainerImage]) -> TrainerSelection:
    datasets, labels, sizes, segments, label_paths, image_paths = map(list, zip(*images))
    return TrainerSelection(
        source_dataset=datasets[0],
        labels=labels,
        shapes=sizes,
        segments=segments,
        label_files=label_paths if all(label_paths) else None,
        im_files=image_paths if all(image_paths) else None,
    )


def _convert_trainer_image(image: _TrainerImage) -> Sample:
    if not len(image.labels):
        return BACKGROUND
    rows = concatenate_labels([image.labels], np.array([len(image.labels)]), image.size[None]).astype(np.float64)
    centers, sides = rows[:, 1:3] * image.size, rows[:, 3:5] * image.size
    corners = np.hstack([centers - sides / 2, centers + sides / 2])
    return Sample(tuple(image.size), corners, rows[:, 0].astype(np.int64), np.zeros(len(rows), bool))


def _merge_samples(samples: list[Sample]) -> Annotations:
    """Return the boxes of `samples` that are not crowd regions, clipped to their images."""
    counts = np.array([len(sample.cls) for sample in samples], np.intp)
    image = np.arange(len(samples)).repeat(counts)
    row = np.arange(1, len(image) + 1) - (counts.cumsum() - counts)[image]
    _, *columns = zip(BACKGROUND, *samples)
    corners, cls, is_crowd = map(np.concatenate, columns)
    check_crowd_count(int(is_crowd.sum()), len(is_crowd), "the dataset")
    kept = ~is_crowd
    image_sizes = np.array([sample.image_size for sample in samples], float).reshape(-1, 2)
    files = [f"image {index}" for index in range(len(samples))]
    annotations = clip_boxes_to_images(
        corners[kept].T, cls[kept], image[kept], row[kept], image_sizes, [""] * len(files), files
    )
    check_majority_valid(annotations.skipped, int(kept.sum()), "xyxy boxes")
    warn_of_skipped(annotations.skipped)
    return annotations
