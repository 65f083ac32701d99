"""A model's anchors by layer, and the rules that pair layers with strides."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Union

import numpy as np
import torch
from torch import Tensor, nn

from .._formatting import as_numbers
from .._io import FilePath
from .._logging import logger
from ..ops.layers import are_misplaced, are_placeholders, get_default_strides, is_order_reversed
from ..ops.validation import ArrayLike, as_anchors, as_layers, as_strides

CHECKPOINT_HINT = "Run `autoanchor show` on the checkpoint that it was exported from, such as best.pt"


@dataclass(frozen=True, eq=False)
class DarknetHeads:
    """The sections of a darknet cfg that have anchors, in file order.

    Attributes:
        table: (num, 2) pixels: the `anchors=` list that every section repeats.
        masks: Each section's indices into `table`. Masks may overlap, differ in length, or omit an anchor.
        strides: Each section's stride, in pixels.
        img_size: The input's (width, height), in pixels.
        region: Whether the only section is YOLOv2's [region], whose anchors the file has in grid units.
        stretch: Whether images are stretched to the input size instead of letterboxed.
    """

    table: Tensor
    masks: tuple[tuple[int, ...], ...]
    strides: tuple[float, ...]
    img_size: tuple[int, int]
    region: bool = False
    stretch: bool = True

    @property
    def cell(self) -> float | None:
        """The size of a grid cell in pixels if the file has grid units, and otherwise None."""
        return self.strides[0] if self.region else None

    @property
    def used(self) -> list[int]:
        """The indices into `table` that occur in a mask, ascending."""
        return sorted({index for mask in self.masks for index in mask})

    def as_model(self) -> ModelAnchors:
        """Return one layer per section. A short mask is padded with its last anchor, which changes no best match."""
        max_length = max(map(len, self.masks))
        indices = torch.tensor([mask + mask[-1:] * (max_length - len(mask)) for mask in self.masks], device="cpu")
        strides = torch.tensor(self.strides, dtype=torch.float32, device="cpu")
        return ModelAnchors(self.table[indices], strides, img_size=self.img_size, darknet=self)


@dataclass(frozen=True, eq=False)
class ModelAnchors:
    """The anchors of a model, and the related settings that its file contains.

    Attributes:
        anchors: (layers, per layer, 2) widths and heights in pixels, in the model's layer order.
        strides: (layers,) pixels, or None if they are neither stored nor inferable.
        stale_yaml: Whether the YAML embedded in a checkpoint has other anchors than its head.
        loss_disagrees: Whether a checkpoint's loss used other anchors than `anchors`, which inference uses.
        unbuilt: Whether these are the rows of a model file with a `head:`. A trainer reverses such rows if their
            sizes decrease as the strides increase.
        img_size: The (width, height) in pixels of the training or export input, if the file specifies it.
        hyp: The hyperparameters that a checkpoint was trained with.
        darknet: The masks and other settings of a darknet cfg.
    """

    anchors: Tensor
    strides: Tensor | None = None
    stale_yaml: bool = False
    loss_disagrees: bool = False
    unbuilt: bool = False
    img_size: tuple[int, int] | None = None
    hyp: dict[str, Any] = field(default_factory=dict)
    darknet: DarknetHeads | None = None

    @property
    def placeholders(self) -> bool:
        """Whether the anchors were never fitted, as with `anchors: 3`."""
        return are_placeholders(self.anchors)

    def round_to_integers(self) -> ModelAnchors:
        """Return a copy with integer pixels of at least 1. Placeholders stay placeholders."""
        if self.placeholders:
            return self
        darknet = self.darknet and replace(self.darknet, table=round_sides(self.darknet.table))
        return replace(self, anchors=round_sides(self.anchors), darknet=darknet)

    def apply_strides(self, strides: ArrayLike | None) -> ModelAnchors:
        """Return a copy with `strides` (layers,), or `self` if that is None.

        A permutation of the model's own strides reorders the layers, so that each keeps its stride. A darknet cfg
        keeps the order of its sections. Any other values override the model's, with a warning.
        """
        if strides is None:
            return self
        strides = as_strides(strides)
        _check_stride_count(strides, self.anchors)
        if self.strides is None:
            return replace(self, strides=strides)
        if not is_permutation(self.strides, strides):
            logger.warning(f"--strides overrides the strides of the model, {as_numbers(self.strides)}")
            return replace(self, strides=strides)
        if self.darknet or self.strides.tolist() == strides.tolist():
            return self
        return replace(self, anchors=self._reorder_layers(strides), strides=strides, unbuilt=False)

    def as_built(self, strides: ArrayLike | None = None) -> ModelAnchors:
        """Return the anchors as a trainer would use them, with strides that are never None.

        Args:
            strides: (layers,) pixels. Defaults to the model's. Anchors without a `head:` default to 8, 16, 32 and so
                on, assigned to the layers in the order of their anchors' sizes.

        Returns:
            A copy whose layers are in the order of its `strides`.

        Raises:
            ValueError: If `strides` has the wrong length, or is None for a multi-layer model file with a `head:`
                whose strides could not be inferred.
        """
        model = self.apply_strides(strides)
        strides = model._get_strides()
        is_reversed = model.unbuilt and is_order_reversed(model.anchors, strides)
        anchors = model.anchors.flip(0) if is_reversed else model.anchors
        return replace(model, anchors=anchors, strides=strides, unbuilt=False)

    def _get_strides(self) -> Tensor:
        if self.strides is not None:
            return self.strides
        if self.unbuilt and len(self.anchors) > 1:
            raise ValueError(
                f"the strides of the model file's {len(self.anchors)} layers cannot be inferred from its modules: pass "
                "--strides (strides in Python), in the order of the head's inputs. A built model has them as "
                "`model.stride`, and `autoanchor show` prints those of a checkpoint"
            )
        strides = get_default_strides(len(self.anchors))
        if is_order_reversed(self.anchors, strides):
            strides = strides.flip(0)
        if are_misplaced(self.anchors, strides):  # such as a head that adds P2 last
            return get_default_strides(len(self.anchors))[_rank_values(self.anchors.prod(2).mean(1))]
        return strides

    def _reorder_layers(self, strides: Tensor) -> Tensor:
        """Return the built layers, ordered so that their strides rank as `strides` do."""
        return self.as_built().anchors[get_layer_order(self._get_strides(), strides)]


class LayerFit(Protocol):
    """An `AnchorFit`."""

    @property
    def anchors(self) -> Tensor: ...

    @property
    def strides(self) -> Tensor | None: ...


class CfgFit(Protocol):
    """A `DarknetFit`."""

    @property
    def model(self) -> ModelAnchors: ...


Fit = Union[LayerFit, CfgFit]


def unwrap_fit(value: Any) -> Any:
    """Return the anchors of a `Fit`, as `ModelAnchors` if it has strides. Any other `value` is unchanged."""
    if isinstance(value, (ModelAnchors, nn.Module)):
        return value
    if isinstance(getattr(value, "model", None), ModelAnchors):
        return value.model
    if not hasattr(value, "anchors") or not hasattr(value, "strides"):
        return value
    if value.strides is None:
        return value.anchors
    return ModelAnchors(as_layers(value.anchors).float().cpu(), as_strides(value.strides))


def get_layer_order(source_strides: Tensor, target_strides: Tensor) -> Tensor:
    """Return, for each of `target_strides`, the index of the stride of the same rank in `source_strides`."""
    return source_strides.argsort(stable=True)[_rank_values(target_strides)]


def round_sides(anchors: Tensor) -> Tensor:
    return anchors.round().clamp_min(1)


def _check_stride_count(strides: Tensor, layers: Tensor) -> None:
    if len(strides) != len(layers):
        raise ValueError(f"strides has {len(strides)} numbers, but the model has {len(layers)} layers")


def _rank_values(values: Tensor) -> Tensor:
    return values.argsort(stable=True).argsort()


def is_permutation(first: Tensor | None, second: Tensor) -> bool:
    return first is not None and sorted(first.tolist()) == sorted(second.tolist())


def arrange_layers(
    anchors: ModelAnchors | ArrayLike, target: ModelAnchors, name: FilePath, strides: ArrayLike | None = None
) -> Tensor:
    """Return `anchors` as (layers, per layer, 2) pixels in the layer order of `target`, which errors call `name`.

    `strides` apply to `target`, and to `anchors` if those have none. An array of layers without strides keeps its
    order, and an (n, 2) array with as many anchors as `target` is split as in `split_layers`.
    """
    if strides is not None:
        strides = as_strides(strides)
        if not is_permutation(target.strides, strides):
            target = target.apply_strides(strides)

    if isinstance(anchors, ModelAnchors):
        source = replace(anchors, anchors=anchors.anchors.float().cpu())
    else:
        values = as_anchors(anchors).float().cpu()
        if values.shape == target.anchors.flatten(0, 1).shape:
            source = split_layers(values, target, strides)
        else:
            source = ModelAnchors(as_layers(values))
    layer_count = len(target.anchors)
    if len(source.anchors) != layer_count:
        raise ValueError(
            f"{name} has {layer_count} layers, so anchors must have shape ({layer_count}, per layer, 2), got "
            f"{tuple(source.anchors.shape)}"
        )
    if source.placeholders:
        raise ValueError(f"anchors must be positive and finite, not placeholders, to be written to {name}")

    target_strides = target._get_strides()
    if source.strides is None:
        if strides is None and (target.strides is None or not isinstance(anchors, ModelAnchors)):
            return source.anchors
        source = source.apply_strides(strides)
    if source.strides is not None and target.strides is not None and not is_permutation(source.strides, target_strides):
        raise ValueError(
            f"{name} has strides {as_numbers(target_strides)}, but the anchors are for {as_numbers(source.strides)}"
        )
    return source._reorder_layers(target_strides)


def split_layers(anchors: Tensor, target: ModelAnchors, strides: Tensor | None) -> ModelAnchors:
    """Split `anchors` (n, 2) into the shape of `target`, and pair each layer with its stride.

    `kmean_anchors` lists anchors ascending by area or, with strides, layer by layer. Their sizes show which it is.
    The order of the layers is that of `strides`, or else of `target`.
    """
    layers = anchors.reshape_as(target.anchors)
    if strides is not None:
        _check_stride_count(strides, layers)
    listed_strides = target._get_strides() if strides is None else strides
    ascending_strides = listed_strides.sort().values
    if (anchors.prod(1).diff() >= 0).all():
        return ModelAnchors(layers, ascending_strides)
    for candidate in listed_strides, ascending_strides:
        if not are_misplaced(layers, candidate):
            return ModelAnchors(layers, candidate)
    if strides is None:
        raise ValueError(
            "anchors are neither ascending by area nor in the order of the model's layers: pass the strides of their "
            f"layers, or anchors of shape {tuple(layers.shape)}"
        )
    return ModelAnchors(layers, strides)


def untile_anchors(values: np.ndarray) -> np.ndarray | None:
    """Return (per layer, 2) from an export's (batch, per layer, rows, columns, 2), or None if its grid cells differ."""
    values = values.reshape((1,) * (5 - values.ndim) + values.shape)
    if values.shape[4:] != (2,) or not (values == values[:1, :, :1, :1]).all():
        return None
    return values[0, :, 0, 0]


class UnsupportedModelError(Exception):
    """A file has no readable anchors. `translate_errors` prepends its path to the message."""


@contextmanager
def translate_errors(path: FilePath, file_type: str) -> Iterator[None]:
    """Raise any error from reading `path`, which should be of `file_type`, as a ValueError that names the file."""
    try:
        yield
    except UnsupportedModelError as error:
        raise ValueError(f"{path} {error}") from None
    except Exception as error:  # a damaged file can raise anything
        raise ValueError(f"{path} is damaged, or not {file_type} ({type(error).__name__})") from error
