"""The displayed size of an image, read without decoding its pixels.

Common formats are parsed here. Pillow takes ten times as long on JPEG and PNG, and rejects what it could not decode:
HEIC, a TIFF with many bands, and any image of more than 179 million pixels.
"""

from __future__ import annotations

import io
import math
import os
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from struct import unpack, unpack_from
from typing import Any

from .._io import MB, READ_FLAGS
from .annotations import find_image

ImageSize = tuple[int, int]
_ReadAt = Callable[[int, int], bytes]  # reads a byte count at a file offset

_BLOCK_BYTES = 2048
_MAX_READ_BYTES = 16 * MB
_MAX_SEGMENTS = 1000
_WIDTH, _HEIGHT, _ORIENTATION = 256, 257, 274
_PARSE_ERRORS = OSError, ValueError, LookupError, ArithmeticError, struct.error
_TIFF_INTEGERS = {3: "H", 4: "I", 8: "h", 9: "i", 16: "Q"}
_PNG_CHUNK_OVERHEAD = 12  # length, type and CRC
_JPEG_FRAMES = 0xFFC0, 0xFFC1, 0xFFC2
_JPEG_SCAN = 0xFFDA
_JPEG_APP1 = 0xFFE1
_JPEG_SKIPPED = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0))) - {_JPEG_APP1}
_unpack_uint16_pair = struct.Struct(">HH").unpack_from


def read_image_size(path: str) -> ImageSize:
    """Return the width and height after EXIF rotation, or raise a ValueError with the reason."""
    return _parse_header(path) or _read_with_pillow(path)


def get_annotated_size(width: Any, height: Any, image_name: str, annotation_path: str) -> tuple[float, float]:
    """Return the size that an annotation specifies or, if it is missing or 0, the size of the image file."""
    try:
        if 0 < float(width) < math.inf and 0 < float(height) < math.inf:
            return float(width), float(height)
    except (TypeError, ValueError, OverflowError):
        pass
    path = find_image(image_name, annotation_path)
    if path is None:
        raise ValueError("the image size is missing or 0, and the image file was not found")
    return read_image_size(path)


def _read_with_pillow(path: str) -> ImageSize:
    from PIL import Image  # most datasets never need it

    if not os.path.isfile(path):
        raise ValueError("the image is missing")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # huge images and malformed EXIF do not affect the size
            with Image.open(path) as image, suppress(Exception):  # malformed EXIF means upright
                size = image.size
                # getexif decodes a PNG that has no EXIF in its header. The size of a TIFF is already rotated.
                if "exif" in image.info and image.format != "TIFF":
                    size = _apply_orientation(size, image.getexif())
    except Exception as error:  # Pillow's plugins raise many types on malformed input
        raise ValueError(f"the image is unreadable ({error})") from None
    return size


def _parse_header(path: str) -> ImageSize | None:
    """Return the size, or None if the file is in another format or its header is malformed."""
    try:
        file = os.open(path, READ_FLAGS)
    except (OSError, ValueError):
        return None

    def read(position: int, count: int) -> bytes:
        if position + count <= len(head):
            return head[position : position + count]
        os.lseek(file, position, os.SEEK_SET)
        return os.read(file, min(count, _MAX_READ_BYTES))

    try:
        head = os.read(file, _BLOCK_BYTES)
        magic = head[:2]
        if magic == b"\xff\xd8":
            size = _parse_jpeg(head, read)
        elif magic == b"\x89P":
            size = _parse_png(head, read, os.lseek(file, 0, os.SEEK_END))
        elif magic == b"BM":
            size = _parse_bmp(head)
        elif magic in (b"II", b"MM"):
            size = _parse_tiff(read)
        elif head[4:8] == b"ftyp":
            size = _parse_heif(read)
        else:
            return None
    except _PARSE_ERRORS:
        return None
    finally:
        os.close(file)
    return size if size and size[0] > 0 and size[1] > 0 else None


def _parse_jpeg(block: bytes, read: _ReadAt) -> ImageSize | None:
    start = 0  # of `block` in the file
    offset = 2  # of the segment in `block`
    size = exif = None
    in_xmp = False
    for _ in range(_MAX_SEGMENTS):
        if offset + 10 > len(block):
            start += offset
            offset = 0
            block = read(start, _BLOCK_BYTES)
        marker, length = _unpack_uint16_pair(block, offset)
        if marker in _JPEG_SKIPPED:
            pass
        elif marker in _JPEG_FRAMES:
            height, width = _unpack_uint16_pair(block, offset + 5)
            size = width, height
        elif marker == _JPEG_APP1:
            if block[offset + 4 : offset + 10] != b"Exif\0\0":
                in_xmp |= b"tiff:Orientation" in read(start + offset, length + 2)
            elif exif is None:
                exif = _read_exif(read, start + offset + 10, length - 8)
        elif marker == _JPEG_SCAN and size and read(start + offset + length + 1, 1):
            if in_xmp and _ORIENTATION not in (exif or ()):
                return None  # Pillow reads the orientation from the XMP data
            return _apply_orientation(size, exif)
        else:
            return None
        offset += 2 + length
    return None


def _parse_png(head: bytes, read: _ReadAt, file_size: int) -> ImageSize | None:
    if head[:16] != b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" or zlib.crc32(head[12:29]) != int.from_bytes(head[29:33], "big"):
        return None
    offset = 33  # after the signature and the IHDR chunk
    exif = None
    for _ in range(_MAX_SEGMENTS):
        length, kind = unpack(">I4s", read(offset, 8))
        if kind == b"IDAT":
            exif = exif or _read_trailing_exif(read, offset, length, file_size)
            return _apply_orientation(unpack_from(">II", head, 16), exif)
        chunk = read(offset + 4, length + 8)
        if zlib.crc32(chunk[:-4]) != int.from_bytes(chunk[-4:], "big"):
            return None
        if kind == b"eXIf":
            exif = _read_exif(read, offset + 8, length)
        offset += _PNG_CHUNK_OVERHEAD + length
    return None


def _read_trailing_exif(read: _ReadAt, start: int, length: int, file_size: int) -> dict[int, int] | None:
    """Return the tags of an eXIf chunk after the first IDAT chunk, which has `length` bytes at the offset `start`."""
    end = file_size - _PNG_CHUNK_OVERHEAD  # IEND is last, and empty
    step = length + _PNG_CHUNK_OVERHEAD
    # Most encoders write IDAT chunks of equal length, so the last one is found without a read per chunk.
    offset = start + max(end - start - 1, 0) // step * step
    header = read(offset, 8)
    if header[4:] != b"IDAT":
        offset = start
        header = read(start, 8)
    while header[4:] not in (b"eXIf", b"IEND") and header[4:].isalpha():
        offset += int.from_bytes(header[:4], "big") + _PNG_CHUNK_OVERHEAD
        if offset >= end:
            return None
        header = read(offset, 8)
    return _read_exif(read, offset + 8, int.from_bytes(header[:4], "big")) if header[4:] == b"eXIf" else None


def _parse_bmp(head: bytes) -> ImageSize | None:
    header_bytes, width, height = unpack_from("<Iii", head, 14)
    return (width, abs(height)) if header_bytes in (40, 108, 124) and len(head) > 14 + header_bytes else None


def _parse_tiff(read: _ReadAt) -> ImageSize:
    tags = _read_tiff_tags(read, 0)
    size = tags[_WIDTH], tags[_HEIGHT]
    return size[::-1] if tags.get(_ORIENTATION) in (5, 6, 7, 8) else size


def _apply_orientation(size: ImageSize, exif: Mapping[int, Any] | None) -> ImageSize:
    """Rotate `size` as yolov5 does: not for the orientations 5 and 7, which also mirror the image."""
    return size[::-1] if exif and exif.get(_ORIENTATION) in (6, 8) else size


def _read_exif(read: _ReadAt, start: int, length: int) -> dict[int, int]:
    """Return no tags if the EXIF data is malformed, in which case some versions of Pillow reject the entire image."""
    try:
        return _read_tiff_tags(lambda offset, count: read(offset, min(count, start + length - offset)), start)
    except _PARSE_ERRORS:
        return {}


def _read_tiff_tags(read: _ReadAt, start: int) -> dict[int, int]:
    """Return the size and orientation tags of the TIFF, BigTIFF or EXIF data at the offset `start`."""
    header = read(start, 16)
    order = {b"II": "<", b"MM": ">"}[header[:2]]
    layouts = {42: ("4xI", "H", "HHI4s"), 43: ("8xQ", "Q", "HHQ8s")}
    pointer, counter, entry = (order + part for part in layouts[unpack_from(order + "H", header, 2)[0]])
    directory = start + unpack_from(pointer, header)[0]
    (count,) = unpack(counter, read(directory, struct.calcsize(counter)))
    entry_size = struct.calcsize(entry)
    entries = read(directory + struct.calcsize(counter), count * entry_size)
    if len(entries) < count * entry_size:
        raise ValueError("the directory is truncated")
    return {
        tag: unpack_from(order + _TIFF_INTEGERS[kind], value)[0]
        for tag, kind, value_count, value in struct.iter_unpack(entry, entries)
        if tag in (_WIDTH, _HEIGHT, _ORIENTATION) and kind in _TIFF_INTEGERS and value_count == 1
    }


def _parse_heif(read: _ReadAt) -> ImageSize | None:
    """Parse AVIF or HEIC. Tiles and thumbnails have sizes too, so only the primary item's properties are read."""
    meta = dict(_split_heif_boxes(dict(_split_heif_boxes(read(0, MB)))[b"meta"][4:]))
    groups = dict(_split_heif_boxes(meta[b"iprp"]))
    properties = [(b"", b""), *_split_heif_boxes(groups[b"ipco"])]  # numbered from 1
    size = None
    for index in _list_heif_properties(groups[b"ipma"], int.from_bytes(meta[b"pitm"][4:], "big")):
        kind, content = properties[index]
        if kind == b"ispe":
            size = unpack_from(">II", content, 4)
        elif kind == b"clap":  # a crop, as two fractions
            width, width_unit, height, height_unit = unpack_from(">4I", content)
            size = width // width_unit, height // height_unit
        elif kind == b"irot" and size and content[0] % 2:
            size = size[::-1]
    return size


def _split_heif_boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset = 0
    while offset + 8 <= len(content):
        length, kind = unpack_from(">I4s", content, offset)
        if length < 8:  # the pixel data, which extends to the end of the file or exceeds 4 GB
            return
        yield kind, content[offset + 8 : offset + length]
        offset += length


def _list_heif_properties(content: bytes, item: int) -> list[int]:
    """Return the indices of the properties of `item`."""
    version, flags, count = unpack_from(">B2xBI", content)
    entry_format = ">IB" if version else ">HB"
    index_format = "H" if flags & 1 else "B"
    index_bytes = struct.calcsize(index_format)
    mask = (1 << (8 * index_bytes - 1)) - 1  # the highest bit is a flag
    stream = io.BytesIO(content[8:])
    for _ in range(count):
        item_id, length = unpack(entry_format, stream.read(struct.calcsize(entry_format)))
        indices = unpack(f">{length}{index_format}", stream.read(length * index_bytes))
        if item_id == item:
            return [index & mask for index in indices]
    return []
