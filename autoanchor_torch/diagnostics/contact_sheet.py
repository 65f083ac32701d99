"""A contact sheet of flagged labels, each cropped from its image."""

from __future__ import annotations

import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from .._logging import logger
from ..datasets.boxes import Boxes

_MAX_COLUMNS = 6  # even, so that tiles of two columns fill their rows
_CAPTION_COLUMNS = 36  # characters of Pillow's default font
_CONTEXT_FACTOR = 1.5  # the size of a crop relative to its label
_MAX_DARK_VALUE = 64  # an 8-bit crop without a brighter value gets its contrast stretched
_CLIPPED_PERCENT = 0.5  # at each end of a stretched range, so that a defective pixel does not determine it

# Pixels.
_TILE_SIDE = 224
_MARGIN = 8
_CAPTION_HEIGHT = 72
_CELL_WIDTH = _TILE_SIDE + _MARGIN
_CELL_HEIGHT = _TILE_SIDE + _MARGIN + _CAPTION_HEIGHT
_MIN_CROP_SIDE = 32
_OUTLINE_WIDTH = 2


def save_crops(boxes: Boxes, reasons: Mapping[int, Sequence[str]], path: str) -> None:
    """Save a contact sheet of the labels in `reasons`, by index, captioned with their file, row and reasons."""
    if not reasons:
        logger.info(f"No label is flagged, so {path} was not written")
        return
    spans = {index: _select_column_span(boxes, index) for index in reasons}
    cell_count = sum(spans.values())
    row_count = math.ceil(cell_count / _MAX_COLUMNS)
    sheet = Image.new("RGB", (min(cell_count, _MAX_COLUMNS) * _CELL_WIDTH + _MARGIN, row_count * _CELL_HEIGHT), "white")
    draw = ImageDraw.Draw(sheet)

    origins, cell = {}, 0
    for index in sorted(spans, key=lambda index: -spans[index]):
        row, column = divmod(cell, _MAX_COLUMNS)
        origins[index] = column * _CELL_WIDTH + _MARGIN, row * _CELL_HEIGHT + _MARGIN
        cell += spans[index]

    unreadable_count = 0
    for index, tile in _iterate_tiles(boxes, spans):
        left, top = origins[index]
        if tile is None:
            unreadable_count += 1
            draw.text((left, top + _TILE_SIDE // 2), "image missing or unreadable", "gray")
        else:
            sheet.paste(tile, (left, top + _TILE_SIDE - tile.height))
        caption = _format_caption(boxes, index, reasons[index], spans[index] * _CAPTION_COLUMNS)
        draw.multiline_text((left, top + _TILE_SIDE + 2), caption, "black", spacing=3)
    sheet.save(path)
    logger.info(f"Wrote {len(reasons)} flagged labels to {path}: each is outlined in red, and its neighbors in blue")
    if unreadable_count:
        logger.warning(f"the images of {unreadable_count} of them are missing or unreadable")


def _select_column_span(boxes: Boxes, index: int) -> int:
    """Return 2 for a label that is long and flat, or wider than any square in its image, and otherwise 1."""
    width, height = boxes.wh[index].tolist()
    image_height = float(boxes.get_resized_shapes(torch.tensor([index], device="cpu"))[0, 1])
    return 2 if width > min(max(2 * height, _MIN_CROP_SIDE), image_height) else 1


def _format_caption(boxes: Boxes, index: int, reasons: Sequence[str], max_length: int) -> str:
    file, row = boxes.source(index)
    width, height = boxes.wh[index].tolist()
    class_index = int(boxes.cls[index])
    # The default font has only Latin glyphs.
    source = ascii(f"{os.path.basename(file)}, row {row}")[1:-1]
    name = ascii(boxes.names.get(class_index, ""))[1:-1]
    if len(source) > max_length:
        source = "..." + source[3 - max_length :]
    description = f"{round(width, 1):g} x {round(height, 1):g} px, class {class_index} {name}"
    return "\n".join([source, description[:max_length], *textwrap.wrap(", ".join(reasons), max_length, max_lines=3)])


def _iterate_tiles(boxes: Boxes, spans: Mapping[int, int]) -> Iterator[tuple[int, Image.Image | None]]:
    """Yield each index in `spans` with its tile, or with None if its image is unreadable. Decodes each image once."""
    indices_by_path = defaultdict(list)
    for index in spans:
        indices_by_path[boxes.get_image_path(index)].append(index)
    for path, indices in indices_by_path.items():
        image = None if path is None else _decode_image(path)
        for index in indices:
            yield index, None if image is None else _crop_label(image, boxes, index, spans[index])


def _decode_image(path: str) -> Image.Image | None:
    """Return the upright image as RGB or, if it has over 8 bits, as floats. Return None if it is unreadable."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file) or file
            if image.mode.startswith(("I", "F")):  # converting to RGB would clip values above 255
                return Image.fromarray(np.asarray(image, np.float32))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # Pillow raises all four
        return None


def _crop_label(image: Image.Image, boxes: Boxes, index: int, span: int) -> Image.Image:
    """Return a tile of `span` columns around the box `index`, with the outlines of the boxes in `image`."""
    assert boxes.centres is not None
    assert boxes.image is not None
    image_size = np.array(image.size)
    scale = image_size / boxes.get_resized_shapes(torch.tensor([index], device="cpu"))[0].numpy()
    in_image = np.flatnonzero(boxes.image.numpy() == int(boxes.image[index]))
    indices = np.append(in_image[in_image != index], index)
    centres, sizes = boxes.centres.numpy()[indices] * scale, boxes.wh.numpy()[indices] * scale

    max_tile_size = np.array([span * _CELL_WIDTH - _MARGIN, _TILE_SIDE])
    origin, crop_size = _select_window(centres[-1], sizes[-1], image_size, max_tile_size)
    zoom = (max_tile_size / crop_size).min()
    tile_size = ((crop_size + 1) * zoom).clip(1, max_tile_size).astype(int)  # `crop_size` may be rounded down
    tile = _as_visible_rgb(image.crop((*origin.tolist(), *(origin + crop_size).tolist())))
    # Nearest or bicubic, whose names differ between Pillow versions. The first shows a small label's true pixels.
    tile = tile.resize(tuple(tile_size.tolist()), 0 if zoom > 2 else 3)

    rectangles = np.hstack([(centres + half * sizes - origin) * tile_size / crop_size for half in (-0.5, 0.5)])
    draw = ImageDraw.Draw(tile)
    for rectangle in rectangles[:-1].tolist():
        draw.rectangle(rectangle, outline="deepskyblue")
    # Pillow draws the outline inward, which would cover a thin label.
    outline = rectangles[-1] + _OUTLINE_WIDTH * np.array([-1, -1, 1, 1])
    draw.rectangle(outline.clip(0, np.tile(tile_size - 1, 2)).tolist(), outline="red", width=_OUTLINE_WIDTH)
    return tile


def _select_window(
    centre: np.ndarray, label_size: np.ndarray, image_size: np.ndarray, tile_size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the integer origin and size of a window that contains the label and lies inside the image.

    It has the aspect ratio of `tile_size` unless no such window exists. Each array is (2,) pixels.
    """
    label_scale = (label_size / tile_size).max()
    preferred_scale = max(_CONTEXT_FACTOR * label_scale, _MIN_CROP_SIDE / _TILE_SIDE)
    scale = max(min(preferred_scale, (image_size / tile_size).min()), label_scale)
    size = (tile_size * scale).round().clip(1, image_size).astype(int)
    return (centre - size / 2).round().clip(0, image_size - size).astype(int), size


def _as_visible_rgb(crop: Image.Image) -> Image.Image:
    """Return `crop` as RGB. If it has over 8 bits or is dark, its range of values is stretched to 0 to 255."""
    pixels = np.asarray(crop)
    if crop.mode == "RGB" and pixels.max() > _MAX_DARK_VALUE:
        return crop
    finite = pixels[np.isfinite(pixels)].astype(np.float64)
    low, high = np.percentile(finite, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT]) if finite.size else (0, 1)
    if low == high:  # a small object on a uniform background
        low, high = finite.min(), finite.max()
    levels = np.nan_to_num((pixels - low) / (high - low or 1)).clip(0, 1)
    return Image.fromarray((255 * levels).astype(np.uint8)).convert("RGB")
