"""The tile protocol: small tiles at the object scale of the complete images, on which a CPU trains near convergence."""

import copy
from pathlib import Path

import numpy as np

TRAIN_TILE_COUNT = 1600
VALIDATION_TILE_COUNT = 1200
RANDOM_TILE_INTERVAL = 4  # every fourth tile is at a random position, and the others contain a random label
MIN_VISIBLE_AREA = 0.3  # as a fraction of the label's


def cut_tile(image, labels, origin, size):
    """Return the `size` px square at `origin` (x, y), padded with black, and its labels (class, normalized xywh)."""
    x, y = origin
    window = image[y : y + size, x : x + size]
    tile = np.zeros((size, size, 3), image.dtype)
    tile[: window.shape[0], : window.shape[1]] = window

    image_size = image.shape[1::-1]
    centers = labels[:, 1:3] * image_size - origin
    sides = labels[:, 3:5] * image_size
    low = (centers - sides / 2).clip(0, size)
    high = (centers + sides / 2).clip(0, size)
    is_visible = (high - low).prod(1) > MIN_VISIBLE_AREA * sides.prod(1)
    rows = np.column_stack([labels[:, 0], (low + high) / 2 / size, (high - low) / size])
    return tile, rows[is_visible].astype(np.float32)


def sample_tiles(images, labels, tile_count, size):
    """Yield (tile, labels) from `images` in turn. The tiles are the same for every seed and arm."""
    generator = np.random.default_rng(0)
    order = np.resize(generator.permutation(len(images)), tile_count)
    for tile_index, index in enumerate(order):
        image_size = np.array(images[index].shape[1::-1])
        max_origin = (image_size - size).clip(0)
        if len(labels[index]) and tile_index % RANDOM_TILE_INTERVAL:
            center = generator.choice(labels[index])[1:3] * image_size
            origin = (center - generator.uniform(0.1, 0.9, 2) * size).clip(0, max_origin)
        else:
            origin = generator.uniform(0, max_origin)
        yield cut_tile(images[index], labels[index], origin.round().astype(int), size)


def build_tile_dataset(dataset, tile_count, size):
    """Return a copy of yolov5's `dataset`, which must be cached in RAM, whose images are tiles of `size` px."""
    tiles = copy.copy(dataset)
    tiles.ims, tiles.labels = zip(*sample_tiles(dataset.ims, dataset.labels, tile_count, size))
    tiles.n = tile_count
    tiles.indices = range(tile_count)
    tiles.im_files = tiles.npy_files = [Path(f"tile_{index}") for index in tiles.indices]
    tiles.segments = [[]] * tile_count
    tiles.img_size = size
    tiles.im_hw0 = tiles.im_hw = [(size, size)] * tile_count
    tiles.mosaic_border = [-size // 2] * 2
    tiles.batch = np.zeros(tile_count, int)
    tiles.batch_shapes = np.array([[size + dataset.stride] * 2])  # the padding of yolov5's validation
    return tiles


def compute_label_density(dataset):
    """Return the number of labels per pixel."""
    return sum(map(len, dataset.labels)) / sum(height * width for height, width in dataset.im_hw)
