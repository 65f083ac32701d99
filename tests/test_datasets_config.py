"""data.yaml, and darknet's .data."""

import os

import pytest

from autoanchor_torch import load_boxes
from tests.dataset_fixtures import ROWS, SIZES, assert_sizes, get_warnings
from tests.helpers import write_file, write_image, write_yolo

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    "name, content",
    [
        ("data/d.yaml", "train: ../images/train"),
        ("data/d.yaml", "path: .\ntrain: [images/train]"),
        ("data/d.yaml", "path:\ntrain: images\\train\\"),
        ("data/d.YML", b"\xef\xbb\xbf# \xca\xfd\xbe\xdd\r\ntrain: images/train\r\n"),
        ("data/d.yaml", "# アンカーについて\ntrain: images/train".encode("sjis")),
        ("data/d.yaml", b"# \xc2\x85 a: [ \xe2\x80\xa8 [\xef\xbf\xbf\ntrain: images/train"),
        ("d.yaml", "path: data\ntrain: images/train"),
        ("yolov5/data/d.yaml", "path: ../data\ntrain: images/train"),
    ],
)
def test_load_boxes_resolves_data_yaml_paths_from_any_directory(tmp_path, name, content):
    write_yolo(tmp_path / "data", ROWS)
    assert_sizes(load_boxes(write_file(tmp_path / name, content)), SIZES)


def test_load_boxes_prefers_the_trainer_root_and_warns_of_a_second_match(tmp_path, caplog):
    write_file(tmp_path / "utils/autoanchor.py")
    write_yolo(tmp_path, ROWS)
    assert_sizes(load_boxes(write_yolo(tmp_path / "data", "0 .5 .5 .5 .5")), SIZES)
    (warning,) = get_warnings(caplog)
    assert str(tmp_path / "data/images/train") in warning


def test_load_boxes_lists_the_paths_tried_for_a_missing_directory(tmp_path):
    with pytest.raises(FileNotFoundError) as error:
        load_boxes(write_file(tmp_path / "d.yaml", "path: data\ntrain: images"))
    assert str(tmp_path / "data/images") in str(error.value)
    with pytest.raises(FileNotFoundError, match=r"E:.data.images" if os.name == "nt" else "Windows path"):
        load_boxes(write_file(tmp_path / "d.yaml", "path: E:\\data\ntrain: images"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "content, message",
    [
        (ALIAS_BOMB + "train: *a12", "aliases"),
        ("train: " + "[" * 5000, "nested"),
        ("train: &a [*a]", "nested"),
        ("#" * (3 << 20), "limit"),
        ("train: !!python/object/apply:os.getcwd {a: b}", "must be a path"),
        ("- 1", "YAML"),
        ("val: x", "no 'train:'"),
        ("train: 'x", "not valid YAML"),
        ("train: images\nkpt_shape: 17", "kpt_shape"),
    ],
    ids=lambda text: text[:20],
)
def test_load_boxes_raises_for_an_invalid_data_yaml(tmp_path, content, message):
    write_yolo(tmp_path, ROWS)
    with pytest.raises(ValueError, match=message):
        load_boxes(write_file(tmp_path / "d.yaml", content))


def write_darknet(root, image, *label_files):
    """Write a .data file for one image. The box in `label_files[i]` has the class i."""
    write_image(root / image)
    for cls, name in enumerate(label_files):
        write_file(root / name, f"{cls} .5 .5 .1 .1")
    write_file(root / "train.txt", str(root / image))
    return write_file(root / "obj.data", "train = train.txt")


@pytest.mark.parametrize(
    "image, label_files",
    [
        ("images/a.jpg", ["images/a.txt"]),
        ("images/a.jpg", ["images/a.txt", "labels/a.txt"]),
        ("images/train/a.jpg", ["images/train/a.txt", "labels/train/a.txt"]),
        ("images/a.ppm", ["images/a.txt"]),
        ("JPEGImages/a.jpg", ["labels/a.txt", "JPEGImages/a.txt"]),
        ("JPEGImages/JPEGImages/a.jpg", ["labels/JPEGImages/a.txt", "JPEGImages/labels/a.txt"]),
        ("images/train2017/a.jpg", ["labels/train2017/a.txt", "images/train2017/a.txt"]),
        ("images/val2014/a.jpg", ["labels/val2014/a.txt", "images/val2014/a.txt"]),
    ],
)
def test_load_boxes_uses_darknets_label_lookup_for_a_data_file(tmp_path, caplog, image, label_files):
    boxes = load_boxes(write_darknet(tmp_path, image, *label_files))
    assert (boxes.cls.tolist(), boxes.get_image_path(0), get_warnings(caplog)) == ([0], str(tmp_path / image), [])


@pytest.mark.parametrize(
    "image, label, expected_path",
    [
        ("images/a.jpg", "labels/a.txt", "images/a.txt"),
        ("JPEGImages/a.jpg", "JPEGImages/a.txt", "labels/a.txt"),
        ("images/a.webp", "images/a.txt", "images/a.webp"),
    ],
)
def test_load_boxes_warns_of_files_that_darknet_would_not_read(tmp_path, caplog, image, label, expected_path):
    assert len(load_boxes(write_darknet(tmp_path, image, label))) == 1
    (warning,) = get_warnings(caplog)
    assert "darknet" in warning
    assert str(tmp_path / expected_path) in warning


@pytest.mark.parametrize("key", ["val", "valid"])
def test_load_boxes_ignores_section_lines_in_a_data_file(tmp_path, key):
    path = write_darknet(tmp_path, "a.jpg", "a.txt")
    write_file(path, f"[model]\nclasses=1\n[lists]\ntrain=train.txt\n{key}=train.txt\n[other]\ntrain=missing.txt")
    assert len(load_boxes(path)) == len(load_boxes(path, split="val")) == 1
