"""Format detection, and the errors that all formats share."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from autoanchor_torch import load_boxes
from tests.dataset_fixtures import ROWS, SIZES, assert_sizes, format_coco, format_voc
from tests.helpers import run_python, write_file, write_image, write_yolo

COCO, VOC = format_coco([1, 1, 30, 40]), format_voc("a", (1, 1, 31, 41))
LABELME = '{"version": "5.0", "shapes": [{"label": "a", "points": [[1, 1], [30, 40]]}], "imageWidth": 64}'
CVAT = '<?xml version="1.0"?><annotations><image><box xtl="1" ytl="1" xbr="9" ybr="9"/></image></annotations>'
DOTA = "imagesource:GoogleEarth\ngsd:0.14\n27 24 28 23 29 24 28 25 plane 0\n"
KITTI = "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"


@pytest.mark.parametrize("name, content, data_format", [("x.json", COCO, "coco"), ("Annotations/0.xml", VOC, "voc")])
def test_load_boxes_requires_a_format_for_a_directory_with_two(tmp_path, name, content, data_format):
    data = write_yolo(tmp_path, ROWS)
    other = write_file(tmp_path / name, content)
    with pytest.raises(ValueError, match=f"--data-format yolo or {data_format}.*data_format") as error:
        load_boxes(tmp_path)
    assert str(other) in str(error.value)
    assert str(tmp_path / "labels/train/0.txt") in str(error.value)
    assert_sizes(load_boxes(tmp_path, data_format=data_format), [[30, 40]])
    assert_sizes(load_boxes(tmp_path, data_format="yolo"), SIZES)
    assert_sizes(load_boxes(data), SIZES)


def test_load_boxes_ignores_an_unsupported_file_if_half_of_the_images_have_labels(tmp_path):
    write_yolo(tmp_path, ROWS)
    write_file(tmp_path / "annotations.xml", CVAT)
    write_image(tmp_path / "images/train/1.jpg")
    assert_sizes(load_boxes(tmp_path), SIZES)
    write_image(tmp_path / "images/train/2.jpg")
    with pytest.raises(ValueError, match=r"CVAT XML.*--data-format yolo"):
        load_boxes(tmp_path)


def test_load_boxes_ignores_sidecar_files(tmp_path):
    for root in "yolo", "voc", "coco":
        for name in "0.jpg.aux.xml", "1.jpg.aux.xml", "0.jpg.xml", "1.jpg.xml":
            write_file(tmp_path / root / "images/train" / name, "<PAMDataset/>")
        write_file(tmp_path / root / "stats.json", '{"images": 1, "annotations": 2}')
    write_yolo(tmp_path / "yolo", ROWS)
    write_file(tmp_path / "voc/a.xml", "<!-- <note> -->" + VOC)
    write_file(tmp_path / "coco/a.json", COCO)
    assert [len(load_boxes(tmp_path / root)) for root in ("yolo", "voc", "coco")] == [2, 1, 1]


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("data.yaml", {"data_format": "kitti"}, "data_format"),
        ("data.yaml", {"data_format": "coco"}, "data_format"),
        ("images", {"split": "val"}, "split"),
        ("train.cache", {}, "not a data.yaml"),
    ],
)
def test_load_boxes_raises_for_an_inapplicable_argument(tmp_path, name, options, message):
    write_yolo(tmp_path, ROWS)
    write_file(tmp_path / "train.cache")
    with pytest.raises(ValueError, match=message):
        load_boxes(tmp_path / name, **options)


@pytest.mark.parametrize(
    "name, content, format_name",
    [
        ("images/a.json", LABELME, "LabelMe"),
        ("annotations.xml", CVAT, "CVAT XML"),
        ("labelTxt/a.txt", DOTA, "DOTA"),
        ("labels/a.txt", DOTA.split("\n", 2)[2], "DOTA"),
        ("label_2/a.txt", KITTI, "KITTI"),
        ("labels/a.txt", KITTI, "KITTI"),
        ("images/_annotations.csv", "filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,1,9,9\n", "CSV"),
        ("annotations/a.txt", "684,8,273,116,0,0,0,0\n", "CSV"),
    ],
)
def test_load_boxes_names_an_unsupported_format(tmp_path, name, content, format_name):
    write_image(tmp_path / "images/a.jpg")
    paths = [tmp_path, write_file(tmp_path / name, content)]
    if not name.startswith("annotations"):
        paths += tmp_path / "images", write_file(tmp_path / "d.yaml", "train: images")
    for path in paths:
        with pytest.raises(ValueError, match=f"is in {format_name} format"):
            load_boxes(path)


def write_partly_invalid(root, kind, invalid_count):
    """Return a dataset with one valid and `invalid_count` invalid elements of `kind`."""
    row = "0 .5 .5 .1 .1\n"
    if kind == "rows":
        return write_yolo(root, row + "0 .5 .5\n" * invalid_count)
    if kind == "images":
        data = write_yolo(root, *[row] * (1 + invalid_count))
        for index in range(invalid_count):
            write_file(root / f"images/train/{index}.jpg", "not an image")
        return data
    if kind == "entries":
        write_yolo(root, row)
        return write_file(root / "list.txt", "images/train/0.jpg\n" + "missing.jpg\n" * invalid_count)
    if kind == "annotations":
        return write_file(root / "a.json", format_coco([1, 1, 9, 9], *[None] * invalid_count))
    if kind == "files":
        for index, content in enumerate([VOC] + ["<annotation>"] * invalid_count):
            write_file(root / f"{index}.xml", content)
        return root
    if kind == "objects":
        return write_file(root / "a.xml", VOC.replace("<object>", "<object/>" * invalid_count + "<object>"))
    return SimpleNamespace(labels=[np.array([[0.5] * 5] + [[0] * 5] * invalid_count)], shapes=[[640, 480]])


@pytest.mark.parametrize("kind", ["rows", "images", "entries", "annotations", "files", "objects", "labels"])
def test_load_boxes_raises_only_if_over_half_of_the_dataset_is_invalid(tmp_path, kind):
    boxes = load_boxes(write_partly_invalid(tmp_path / "half", kind, 1))
    assert len(boxes) == len(boxes.problems) == 1
    with pytest.raises(ValueError, match="2 of 3"):
        load_boxes(write_partly_invalid(tmp_path / "most", kind, 2))


def test_prefetch_labels_needs_no_torch_and_propagates_errors(tmp_path):
    script = """
import sys
from autoanchor_torch.datasets.dispatch import prefetch_labels
for path in sys.argv[1:]:
    with prefetch_labels(path, "train", None) as wait_for_labels:
        try:
            print("rows", wait_for_labels().row.tolist())
        except ValueError as error:
            print(error)
assert "torch" not in sys.modules
"""
    output = run_python("-c", script, write_yolo(tmp_path / "valid", ROWS), write_yolo(tmp_path / "invalid", "x"))
    assert "rows [1, 2]" in output
    assert "1 of 1 rows" in output


def test_check_command_accepts_data_format_and_single_cls(tmp_path, run):
    write_yolo(tmp_path, ROWS)
    write_file(tmp_path / "x.json", COCO)
    assert "--data-format yolo or coco" in run("check", tmp_path, status=2).err
    record = json.loads(run("check", tmp_path, "--data-format", "yolo", "--single-cls", "--format", "json").out)
    assert (record["boxes"], len(record["classes"])) == (2, 1)
