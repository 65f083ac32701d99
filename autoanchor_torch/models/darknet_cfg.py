"""The anchors of a darknet .cfg, read and rewritten without changing any other byte."""

from __future__ import annotations

import re
from dataclasses import replace

import torch
from torch import Tensor

from .._darknet_syntax import Option, Section, parse_sections
from .._formatting import as_numbers
from .._io import MAX_DARKNET_BYTES, FilePath, read_text, write_text
from .._logging import logger
from ..ops.layers import are_placeholders
from ..ops.validation import MAX_ANCHORS, MAX_STRIDE, ArrayLike, as_anchors, as_layers, as_strides
from .anchors import DarknetHeads, ModelAnchors, arrange_layers, split_layers

_HEAD_SECTIONS = "yolo", "Gaussian_yolo", "region"
_GRIDLESS_SECTIONS = "avg", "avgpool", "conn", "connected", "implicit"
_NUMBER = re.compile(r"[-+]?(\d{1,9}(\.\d*)?|\.\d+)([eE][-+]?0?\d)?")  # bounded, so that it fits in float32


def read_darknet_cfg(path: FilePath) -> ModelAnchors:
    """Read the anchors in pixels, with one layer per [yolo], [Gaussian_yolo] or [region] section, in file order."""
    return _parse_cfg(read_text(path, MAX_DARKNET_BYTES), path)[0].as_model()


def write_darknet_cfg(
    path: FilePath, anchors: ModelAnchors | ArrayLike, strides: ArrayLike | None = None, output: FilePath | None = None
) -> None:
    """Write `anchors` to every section of a cfg. The arguments are as in `write_anchors`.

    Layers without strides are taken to be in order of size, ascending or descending.
    """
    text = read_text(path, MAX_DARKNET_BYTES)
    heads, options = _parse_cfg(text, path)
    numbers = as_numbers(_build_table(heads, anchors, strides, path).flatten() / (heads.cell or 1))
    chunks: list[str] = []
    position = 0
    for option in options:
        for old, new in zip(re.finditer(r"[^,\s]+", option.text), numbers):
            chunks += text[position : option.start + old.start()], str(new)
            position = option.start + old.start() + len(_strip_comment(old[0]))
    write_text(output or path, "".join(chunks) + text[position:])


def _build_table(
    heads: DarknetHeads, anchors: ModelAnchors | ArrayLike, strides: ArrayLike | None, path: FilePath
) -> Tensor:
    """Return the cfg's (num, 2) list of anchors, in pixels, after writing `anchors` to it."""
    if not isinstance(anchors, ModelAnchors):
        anchors = _convert_array(heads, as_anchors(anchors).float().cpu(), strides)
    if anchors.img_size is not None and tuple(anchors.img_size) != heads.img_size:
        size = "{:g}x{:g}".format(*anchors.img_size)
        cfg_size = "{:g}x{:g}".format(*heads.img_size)
        raise ValueError(
            f"the anchors are for an input of {size} px, but {path} has {cfg_size}: set width and height in its [net] "
            f"section, or fit at {cfg_size}"
        )
    source = anchors.darknet
    if source and (source.masks, source.strides, source.table.shape) == (heads.masks, heads.strides, heads.table.shape):
        if are_placeholders(source.table):
            raise ValueError(f"anchors must be positive and finite to be written to {path}")
        return source.table  # this includes anchors that are in no mask

    target = heads.as_model()
    if anchors.anchors.shape != target.anchors.shape:
        raise ValueError(
            f"{path} has sections of {[len(mask) for mask in heads.masks]} anchors, which cannot take "
            f"{len(anchors.anchors)} layers of {anchors.anchors.shape[1]}"
        )
    layers = arrange_layers(anchors.apply_strides(strides), target, path)
    table = heads.table.clone()
    for mask, layer in zip(heads.masks, layers):
        table[list(mask)] = layer[: len(mask)].to(table)
    if not torch.equal(replace(heads, table=table).as_model().anchors, layers.to(table)):
        raise ValueError(
            f"{path} has masks {[list(mask) for mask in heads.masks]} that share an anchor or differ in length, so it "
            "cannot store these layers: list as many anchors in each `mask` as a layer has, and none twice"
        )
    return table


def _convert_array(heads: DarknetHeads, values: Tensor, strides: ArrayLike | None) -> ModelAnchors:
    """Convert (layers, per layer, 2), the cfg's own (num, 2) list or, with `strides`, (n, 2) listed by layer."""
    target = heads.as_model()
    if strides is not None and values.shape == target.anchors.flatten(0, 1).shape and len(heads.used) == len(values):
        return split_layers(values, target, as_strides(strides))
    if values.shape == heads.table.shape:
        return replace(heads, table=values).as_model()
    return ModelAnchors(as_layers(values))


def _parse_cfg(text: str, path: FilePath) -> tuple[DarknetHeads, list[Option]]:
    """Return the cfg's heads, and the `anchors=` option of each."""
    sections = parse_sections(text)[1:]
    if not sections or sections[0].name not in ("net", "network"):
        raise ValueError(f"{path} is not a darknet cfg: its first section is not [net]")
    net, *layers = sections
    try:
        found = [
            (layer, stride) for layer, stride in zip(layers, _compute_strides(layers)) if layer.name in _HEAD_SECTIONS
        ]
        if not found:
            other = next((section for section in sections if "anchors" in section.options), None)
            if other is None:
                raise ValueError("it has no [yolo], [Gaussian_yolo] or [region] section, and so no anchors")
            raise ValueError(
                f"line {other.options['anchors'].line}: `anchors` is in [{other.name[:60]}], but only darknet's format "
                "is supported, with `anchors` in [yolo], [Gaussian_yolo] or [region] sections"
            )
        if len(found) > 1 and any(section.name == "region" for section, _ in found):
            raise ValueError("a [region] section must be the only one with anchors")
        for section, stride in found:
            if not 1 <= stride <= MAX_STRIDE:
                raise ValueError(f"line {section.line}: [{section.name}] has no single stride")
        sections = [section for section, _ in found]
        strides = tuple(stride for _, stride in found)
        table, masks = _parse_table_and_masks(sections, path)
        size = _get_integer(net, "width", 0), _get_integer(net, "height", 0)
        if min(size) < 1:
            raise ValueError("[net] needs a width and a height above 0")
        region = sections[0].name == "region"
        stretch = not _get_integer(net, "letter_box", 0)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    heads = DarknetHeads(table * strides[0] if region else table, masks, strides, size, region, stretch)
    return heads, [section.options["anchors"] for section in sections]


def _parse_table_and_masks(sections: list[Section], path: FilePath) -> tuple[Tensor, tuple[tuple[int, ...], ...]]:
    """Return the (num, 2) anchors in the file's unit, each from a section whose mask uses it, and the masks."""
    used: dict[int, list[float]] = {}
    tables: list[list[list[float]]] = []
    masks: list[tuple[int, ...]] = []
    for section in sections:
        location = f"line {section.line}: [{section.name}]"
        sides = _get_numbers(section, "anchors")
        count = _get_integer(section, "num", 1)
        if len(sides) != 2 * count or min(sides, default=-1) < 0:
            raise ValueError(
                f"{location} has num={count}, so `anchors` needs {2 * count} numbers, none negative, got {len(sides)}"
            )
        indices = [] if section.name == "region" else _get_numbers(section, "mask")
        if not all(index.is_integer() and 0 <= index < count for index in indices):
            raise ValueError(f"{location} has num={count}, so its mask must be integers from 0 to {count - 1}")
        masks.append(tuple(map(int, indices or range(count))))
        if max(count, sum(map(len, masks))) > MAX_ANCHORS:
            raise ValueError(f"it has more than the limit of {MAX_ANCHORS} anchors")
        table = [sides[start : start + 2] for start in range(0, len(sides), 2)]
        tables.append(table)
        if count != len(tables[0]) or any(used.setdefault(index, table[index]) != table[index] for index in masks[-1]):
            raise ValueError(f"{location} has other anchors than a section above: use the same `anchors` and `num`")
    if any(table != tables[0] for table in tables):
        logger.warning(f"the sections of {path} list different anchors: using those in each section's mask")
    pairs = [used.get(index, pair) for index, pair in enumerate(tables[0])]
    return torch.tensor(pairs, dtype=torch.float32, device="cpu"), tuple(masks)


def _compute_strides(layers: list[Section]) -> list[float]:
    """Return the stride of each layer's output, or 0 where it has no single stride."""
    strides: list[float] = []
    for layer in layers:
        key = {"route": "layers", "scale_channels": "from"}.get(layer.name)
        if key:
            sources = _get_numbers(layer, key)
            if not sources or not all(-len(strides) <= source < len(strides) for source in sources):
                raise ValueError(f"line {layer.line}: [{layer.name}] needs `{key}` to name layers above it")
            input_strides = {strides[int(source)] for source in sources}
            strides.append(input_strides.pop() if len(input_strides) == 1 else 0.0)
        else:
            strides.append((strides[-1] if strides else 1.0) * _get_stride_factor(layer))
    return strides


def _get_stride_factor(layer: Section) -> float:
    """Return the ratio of a layer's output stride to its input stride, or 0 if it has no single ratio."""
    stride = _get_integer(layer, "stride", 2 if layer.name == "upsample" else 1)
    stride_x, stride_y = _get_integer(layer, "stride_x", stride), _get_integer(layer, "stride_y", stride)
    if layer.name in _GRIDLESS_SECTIONS or stride_x != stride_y or not stride_x:
        return 0
    if _get_integer(layer, "maxpool_depth", 0):  # it pools channels
        return 1
    is_upsampling = layer.name in ("upsample", "deconvolutional") or _get_integer(layer, "reverse", 0)
    return 1 / stride_x if is_upsampling and stride_x > 0 else abs(stride_x)


def _get_integer(section: Section, key: str, default: int) -> int:
    return int(next(iter(_get_numbers(section, key)), default))


def _get_numbers(section: Section, key: str) -> list[float]:
    option = section.options.get(key)
    if option is None:
        return []
    tokens = [token.strip() for token in _strip_comment(option.text).strip().removesuffix(",").split(",")]
    for token in tokens:
        if not _NUMBER.fullmatch(token):
            raise ValueError(f"line {option.line}: `{key}` must be numbers with commas between, not {token[:60]!r}")
    return list(map(float, tokens))


def _strip_comment(text: str) -> str:
    return re.split("[#;]", text, maxsplit=1)[0]
