"""Image sizes from headers."""

import struct
import zlib

import pytest
from PIL import Image, ImageOps, features

from autoanchor_torch.datasets.image_size import _parse_header, _read_with_pillow, read_image_size
from tests.helpers import write_file, write_image

ROTATED_EXIF = b"MM\0*" + struct.pack(">IHHHIH2xI", 8, 1, 274, 3, 1, 6, 0)


def pack_png_chunk(kind, content=b""):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def pack_png(size, idat_lengths, *trailing_chunks):
    """Return an 8-bit grayscale PNG, whose first IDAT chunks have `idat_lengths` and whose last has the remainder."""
    data = zlib.compress(bytes((size[0] + 1) * size[1]) if max(size) < 1000 else b"", 0)
    chunks = [pack_png_chunk(b"IHDR", struct.pack(">IIB4x", *size, 8))]
    for length in *idat_lengths, len(data):
        chunks.append(pack_png_chunk(b"IDAT", data[:length]))
        data = data[length:]
    return b"\x89PNG\r\n\x1a\n" + b"".join([*chunks, *trailing_chunks, pack_png_chunk(b"IEND")])


def pack_tiff(order, is_big, width, height, orientation=1):
    """Return the header of an image with 8 bands."""
    tags = {256: width, 257: height, 274: orientation, 277: 8}
    header = struct.pack(order + "HHHQQ", 43, 8, 0, 16, 4) if is_big else struct.pack(order + "HIH", 42, 8, 4)
    entries = (struct.pack(order + ("HHQI4x" if is_big else "HHII"), tag, 4, 1, value) for tag, value in tags.items())
    return (b"II" if order == "<" else b"MM") + header + b"".join(entries)


def pack_heif_box(kind, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


@pytest.mark.parametrize("orientation", [None, 3, 5, 6, 8])
@pytest.mark.parametrize("suffix", ["jpg", "jfif", "png", "webp", "bmp"])
def test_read_image_size_agrees_with_pillow(tmp_path, suffix, orientation):
    path = str(write_image(tmp_path / f"a.{suffix}", (48, 32), orientation))
    expected = (32, 48) if orientation in (6, 8) and suffix != "bmp" else (48, 32)
    assert read_image_size(path) == _read_with_pillow(path) == expected
    assert _parse_header(path) or suffix == "webp"


def test_parse_header_skips_long_jpeg_metadata_and_a_thumbnail(tmp_path):
    exif = Image.Exif()
    exif[274], exif[37500] = 6, write_image(tmp_path / "thumbnail.jpg", (16, 12)).read_bytes()
    Image.new("RGB", (48, 32)).save(tmp_path / "a.jpg", exif=exif, icc_profile=bytes(200_000), progressive=True)
    assert _parse_header(str(tmp_path / "a.jpg")) == (32, 48)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif"])
def test_parse_header_returns_no_wrong_size_for_a_truncated_file(tmp_path, suffix):
    content = write_image(tmp_path / f"a.{suffix}", (48, 32)).read_bytes()
    sizes = {
        _parse_header(str(write_file(tmp_path / "b", content[:length]))) for length in range(min(400, len(content)))
    }
    assert sizes == {None, (48, 32)}


@pytest.mark.parametrize("idat_lengths", [[], [1000] * 3, [50, 2000, 7], [0], [3000]])
@pytest.mark.parametrize("text_length", [0, 5000])
def test_read_image_size_applies_exif_that_follows_png_pixels(tmp_path, idat_lengths, text_length):
    text, exif = pack_png_chunk(b"tEXt", b"a\0" + b"x" * text_length), pack_png_chunk(b"eXIf", ROTATED_EXIF)
    for chunks in [], [text], [exif], [text, exif], [exif, text]:
        path = write_file(tmp_path / "a.png", pack_png((80, 40), idat_lengths, *chunks))
        with Image.open(path) as image:
            assert read_image_size(str(path)) == ImageOps.exif_transpose(image).size
        assert read_image_size(str(path)) == ((40, 80) if exif in chunks else (80, 40))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_read_image_size_never_fails_on_corrupt_exif(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    variants = [ROTATED_EXIF[:length] for length in range(len(ROTATED_EXIF))]
    for index in range(len(ROTATED_EXIF)):
        variants += [ROTATED_EXIF[:index] + bytes([value]) + ROTATED_EXIF[index + 1 :] for value in (0, 2, 5, 128, 255)]
    for exif in variants:
        Image.new("L", (48, 32)).save(path, exif=b"Exif\0\0" + exif)
        assert read_image_size(str(path)) in {(48, 32), (32, 48)}
        assert _parse_header(str(path)) or suffix == "webp"


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("index", [9, 17], ids=["entry count", "value count"])
def test_read_image_size_treats_exif_with_a_corrupt_count_as_upright(tmp_path, suffix, index):
    if (suffix, index) == ("webp", 9) and Image.__version__.startswith("9."):
        pytest.skip("Pillow 9 reads the entries before the corruption")
    exif = b"Exif\0\0" + ROTATED_EXIF[:index] + b"\x80" + ROTATED_EXIF[index + 1 :]
    Image.effect_noise((480, 320), 50).save(tmp_path / f"a.{suffix}", exif=exif)
    assert read_image_size(str(tmp_path / f"a.{suffix}")) == (480, 320)


def test_read_image_size_converts_any_pillow_exception_to_value_error(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "open", {}.__getitem__)  # raises KeyError
    with pytest.raises(ValueError, match="unreadable"):
        read_image_size(str(write_file(tmp_path / "a.webp", "RIFF")))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("is_big", [False, True])
def test_read_image_size_reads_large_multiband_tiffs(tmp_path, order, is_big):
    assert read_image_size(str(write_file(tmp_path / "a.tif", pack_tiff(order, is_big, 70_000, 30_000)))) == (
        70_000,
        30_000,
    )
    assert read_image_size(str(write_file(tmp_path / "a.tif", pack_tiff(order, is_big, 70, 30, orientation=6)))) == (
        30,
        70,
    )


def test_read_image_size_reads_a_png_of_a_billion_pixels(tmp_path):
    assert read_image_size(str(write_file(tmp_path / "a.png", pack_png((40_000, 25_000), [])))) == (40_000, 25_000)


def test_read_image_size_reads_the_primary_item_of_a_rotated_heic(tmp_path):
    sizes = [pack_heif_box(b"ispe", struct.pack(">III", 0, *size)) for size in ((512, 512), (4032, 3024))]
    associations = pack_heif_box(b"ipma", struct.pack(">II", 0, 2), struct.pack(">HBBHBBB", 1, 1, 1, 49, 2, 2, 0x83))
    properties = pack_heif_box(b"iprp", pack_heif_box(b"ipco", *sizes, pack_heif_box(b"irot", b"\3")), associations)
    meta = pack_heif_box(b"meta", bytes(4), pack_heif_box(b"pitm", struct.pack(">IH", 0, 49)), properties)
    path = write_file(tmp_path / "a.HEIC", pack_heif_box(b"ftyp", b"heic", bytes(4)) + meta)
    assert read_image_size(str(path)) == (3024, 4032)


@pytest.mark.skipif("avif" not in features.get_supported_modules(), reason="this Pillow cannot write AVIF")
def test_parse_header_reads_avif(tmp_path):
    assert _parse_header(str(write_image(tmp_path / "a.avif", (48, 32)))) == (48, 32)
    assert _parse_header(str(write_image(tmp_path / "b.avif", (48, 32), orientation=6))) == (32, 48)
