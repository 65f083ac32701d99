"""A simulation, on the labels alone, of the trainer's augmentation and box filter."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..datasets.boxes import Boxes
from ..ops.device import CPU
from ..ops.metrics import MIN_SIDE
from .hyperparameters import Hyp

DRAW_COUNT = 20_000
STAGES = "label", "scale", "rotation", "crop", "multi_scale"
MAX_DROPPED = 0.01
"""The fraction of the labels that the filter may drop at a sufficient image size."""

_MOSAIC_TILES = 4


class Targets(NamedTuple):
    """A sample of what the loss receives, from D draws."""

    stages: tuple[Tensor, ...]  # the sides (2, D) in pixels after each of `STAGES`
    kept: Tensor  # (M,) indices of the draws that pass the filter

    def get_sizes(self, stage: int, draws: Tensor) -> Tensor:
        """Return the sizes (len(draws), 2) after the stage with this index."""
        return self.stages[stage].index_select(1, draws).T


class Dropped(NamedTuple):
    """The fractions of the labels that fail the filter at the median scale, and so in most epochs."""

    too_thin: float
    too_small: float  # and not too thin, so that a larger image size keeps them

    @property
    def total(self) -> float:
        return self.too_thin + self.too_small


def find_small_and_thin(sides: Tensor, hyp: Hyp) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the two reasons for which the filter drops an uncropped box with `sides` (2, ...)."""
    short, long = np.minimum(*sides.numpy()), np.maximum(*sides.numpy())  # NumPy compares several times faster
    if not hyp.augment:
        return np.zeros(short.shape, bool), np.zeros(short.shape, bool)
    return short <= MIN_SIDE, long >= hyp.max_aspect * short


def passes_filter(sides: Tensor, hyp: Hyp) -> Tensor:
    return torch.from_numpy(~np.logical_or(*find_small_and_thin(sides, hyp)))


def measure_dropped(wh: Tensor, hyp: Hyp) -> Dropped:
    """Return the fractions of the boxes `wh` (N, 2), in pixels, that the filter drops."""
    small, thin = find_small_and_thin(apply_median_rotation(wh, hyp).T, hyp)
    return Dropped(int(np.count_nonzero(thin)) / len(wh), int(np.count_nonzero(small & ~thin)) / len(wh))


def find_min_img_size(boxes: Boxes, hyp: Hyp, stride: float) -> int:
    """Return the smallest multiple of `stride` that is a long side at which 99% of `boxes` pass the filter.

    If over 1% are too thin for any size, the 99% are of the others.
    """
    if not hyp.augment:
        return math.ceil(stride)
    sides = apply_median_rotation(boxes.wh, hyp).T
    short = np.minimum(*sides.numpy())[~find_small_and_thin(sides, hyp)[1]]
    allowed_count = int(MAX_DROPPED * len(boxes)) - (len(boxes) - len(short))
    if allowed_count < 0:
        allowed_count = int(MAX_DROPPED * len(short))
    side = float(np.partition(short, allowed_count)[allowed_count]) if len(short) else math.inf
    side *= 1 - 1e-6  # a side that reaches exactly 2 px is dropped, whichever way float32 rounded it
    return math.ceil((math.floor(max(boxes.input_size) * MIN_SIDE / side / stride) + 1) * stride)


def apply_median_rotation(wh: Tensor, hyp: Hyp) -> Tensor:
    """Return the axis-aligned boxes (N, 2) around the boxes `wh` (N, 2) after the median rotation and shear."""
    if not (hyp.degrees or hyp.shear):
        return wh
    angle = wh.new_tensor([min(hyp.degrees, 90) / 2])
    shear = wh.new_tensor([[hyp.shear / 2], [-hyp.shear / 2]])
    return _transform_vectors(_build_matrices(angle, shear).abs(), wh.T).T


def sample_targets(boxes: Boxes, hyp: Hyp, factors: list[float], draw_count: int) -> Targets:
    """Simulate the augmentation of evenly spaced labels at their own positions. The result is deterministic.

    Multi-scale training resizes a batch by one of `factors` after the loader's filter.
    """
    boxes = boxes.sample_labels(draw_count // 2)
    indices = torch.arange(draw_count, device=CPU) * len(boxes) // draw_count
    centers = None if boxes.centres is None else boxes.centres.T.index_select(1, indices)
    image_sizes = boxes.get_resized_shapes().T.index_select(1, indices)
    targets = simulate_targets(boxes.wh.T.index_select(1, indices), boxes.input_size, hyp, centers, image_sizes)
    resized = targets.stages[-1]
    if factors != [1]:
        resized = resized * (factors[0] + _get_draws()[-1, 0, :draw_count] * (factors[-1] - factors[0]))
    return Targets((*targets.stages, resized), targets.kept)


def simulate_targets(
    sides: Tensor,
    input_size: tuple[float, float],
    hyp: Hyp,
    centers: Tensor | None = None,
    image_sizes: Tensor | None = None,
) -> Targets:
    """Augment each of D boxes once as the loader does, for D up to `DRAW_COUNT`.

    Args:
        sides: (2, D) pixels.
        input_size: The width and height of the network's input.
        hyp: The augmentation.
        centers: (2, D) pixels in the resized image. By default uniformly distributed.
        image_sizes: (2, D) pixels of the resized image. By default `input_size`.
    """
    size = sides.new_tensor(input_size).view(2, 1)
    image_sizes = size if image_sizes is None else image_sizes
    (zoom, mode), tile, mosaic_center, position, shift, (shear, angle) = _get_draws()[:-1, :, : sides.shape[1]]

    # Positions are relative to the middle of the canvas, about which it is scaled and rotated.
    centers = sides / 2 + position * (image_sizes - sides) if centers is None else centers
    mosaic = min(hyp.mosaic, 1)
    in_mosaic = mode < _MOSAIC_TILES * mosaic / (_MOSAIC_TILES * mosaic + 1 - mosaic)
    offsets = torch.where(in_mosaic, (mosaic_center - 0.5) * size - tile.round() * image_sizes, -image_sizes / 2)
    centers, visible = _crop_boxes(centers + offsets, sides, size)

    min_scale, max_scale = hyp.scales
    factor = min_scale + zoom * (max_scale - min_scale)
    centers, visible = centers * factor, visible * factor
    area = torch.mul(*visible)
    scaled = rotated = sides * factor
    if hyp.degrees or hyp.shear:
        shear, angle = 2 * shear - 1, 2 * angle - 1
        matrices = _build_matrices(angle * hyp.degrees, torch.stack([shear, shear.flip(0)]) * hyp.shear)
        centers = _transform_vectors(matrices, centers)
        visible, rotated = (_transform_vectors(matrices.abs(), part) for part in (visible, scaled))
    window = image_sizes if hyp.rect else size
    _, visible = _crop_boxes(centers + (2 * shift - 1) * hyp.translate * window, visible, window / 2)
    if hyp.min_mosaic_area == hyp.min_area:
        min_area = hyp.min_area * area
    else:
        min_area = torch.where(in_mosaic, hyp.min_mosaic_area * area, hyp.min_area * area)
    is_kept = (torch.mul(*visible) > min_area) & passes_filter(visible, hyp)
    return Targets((sides, scaled, rotated, visible), torch.where(is_kept)[0])


@cache
def _get_draws() -> Tensor:
    """Return (7, 2, DRAW_COUNT) numbers in [0, 1): a Kronecker sequence, so that consecutive draws are stratified."""
    steps = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43]) % 1 * 2**32
    draws = steps.astype(np.uint32).reshape(7, 2, 1) * np.arange(1, DRAW_COUNT + 1, dtype=np.uint32)  # modulo 2**32
    return torch.from_numpy((draws >> 8).astype(np.float32) / np.float32(2**24))


def _crop_boxes(centers: Tensor, sides: Tensor, half_size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centers and sides (2, N) of the parts within `half_size` of the origin."""
    start, end = (centers.add(sides, alpha=half).clamp_(-half_size, half_size) for half in (-0.5, 0.5))
    return start.lerp(end, 0.5), end - start


def _build_matrices(angles: Tensor, shears: Tensor) -> Tensor:
    """Return matrices (2, 2, N) that rotate by `angles` (N,) and then shear by `shears` (2, N), in degrees."""
    radians = angles * (math.pi / 180)
    cos, sin = radians.cos(), radians.sin()
    rotation = torch.stack([cos, sin, -sin, cos]).view(2, 2, -1)
    return rotation + (shears * (math.pi / 180)).tan().unsqueeze(1) * rotation.flip(0)


def _transform_vectors(matrices: Tensor, vectors: Tensor) -> Tensor:
    return matrices[:, 0] * vectors[0] + matrices[:, 1] * vectors[1]
