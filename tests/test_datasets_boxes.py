"""Boxes, and the conversion of sizes and trainers' datasets to it."""

import copy
import json
import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autoanchor_torch import load_boxes
from autoanchor_torch.datasets import in_memory
from autoanchor_torch.datasets.boxes import as_boxes
from tests.dataset_fixtures import ROWS, SIZES, assert_sizes, format_coco, format_voc, get_warnings
from tests.helpers import run_python, write_file, write_image, write_yolo

PER_BOX_ATTRIBUTES = "wh", "cls", "centres", "image", "shapes", "file", "row"


def create_dataset(*labels, **attributes):
    """Return a trainer's dataset of 1280x960 images, with the rows `labels[i]` in image i."""
    arrays = [np.array(rows, np.float32) for rows in labels]
    return SimpleNamespace(labels=arrays, shapes=np.tile([1280, 960], (len(labels), 1)), **attributes)


def create_numbered_dataset(counts, invalid=()):
    """Return a dataset with `counts[i]` labels in image i, whose class is their index in the dataset."""
    rows = np.random.default_rng(0).uniform(0.1, 0.9, (sum(counts), 5))
    rows[:, 0], rows[list(invalid), 3] = np.arange(len(rows)), math.nan
    return create_dataset(*np.split(rows, np.cumsum(counts)[:-1]))


@pytest.mark.parametrize("images_per_block", [1, 2, 1024])
@pytest.mark.parametrize("side", [math.nan, math.inf, -0.1, 0])
def test_as_boxes_skips_and_locates_invalid_trainer_labels(monkeypatch, caplog, images_per_block, side):
    monkeypatch.setattr(in_memory, "_IMAGES_PER_BLOCK", images_per_block)
    dataset = create_dataset([[5, 0.5, 0.5, side, 0.1], [4, 0.5, 0.5, 0.1, 0.2]], [], [], [[6, 0.25, 0.25, 0.5, 0.125]])
    boxes = as_boxes(dataset)
    assert_sizes(boxes, SIZES)
    assert (boxes.cls.tolist(), boxes.image.tolist(), boxes.shapes.tolist()) == ([4, 6], [0, 3], [[1280, 960]] * 2)
    assert boxes.centres.tolist() == [[320, 240], [160, 120]]
    assert [boxes.source(0), boxes.source(1), boxes.problems[0][:2]] == [("image 0", 2), ("image 3", 1), ("image 0", 1)]
    (warning,) = get_warnings(caplog)
    assert "1 of 3" in warning


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows.astype(np.float64),
        lambda rows: rows.astype(">f4"),
        lambda rows: np.hstack([rows, -np.ones((len(rows), 10), np.float32)]),
        lambda rows: rows.repeat(2, 1)[:, ::2],
        np.ndarray.tolist,
        torch.from_numpy,
    ],
    ids=["float64", "big-endian", "landmarks", "strided", "list", "tensor"],
)
@pytest.mark.parametrize("indices", [[0], [1], [0, 1]])
def test_as_boxes_accepts_mixed_label_array_types(convert, indices):
    dataset = create_dataset([[0, 0.5, 0.5, 0.1, 0.2]], [[1, 0.25, 0.25, 0.5, 0.125]])
    for index in indices:
        dataset.labels[index] = convert(dataset.labels[index])
    assert_sizes(as_boxes(dataset), SIZES)


def test_as_boxes_reads_nine_columns_as_rotated_corners_only_in_pixels():
    assert_sizes(as_boxes(create_dataset([[0, 100, 100, 160, 180, 144, 192, 84, 112]])), [[50, 10]])
    assert_sizes(as_boxes(create_dataset([[0, 0.5, 0.5, 0.1, 0.2, 0.5, 0.5, 2, 2]])), SIZES[:1])


def test_as_boxes_raises_if_most_trainer_labels_are_in_pixels():
    normalized, pixels = [0, 0.5, 0.5, 2, 2], [0, 50, 50, 2.1, 1]
    assert len(as_boxes(create_dataset([normalized, pixels]))) == 2
    with pytest.raises(ValueError, match="pixels"):
        as_boxes(create_dataset([normalized, pixels, pixels]))


@pytest.mark.parametrize(
    "labels, shapes", [([np.ones((2, 4))], [[9, 9]]), ([np.ones(5)], [[9, 9]]), ([np.ones((2, 5))], [[9, 9, 3]])]
)
def test_as_boxes_raises_for_wrong_array_shapes(labels, shapes):
    with pytest.raises(ValueError, match="must"):
        as_boxes(SimpleNamespace(labels=labels, shapes=shapes))


@pytest.mark.parametrize(
    "value",
    [create_dataset(), create_dataset([], []), create_dataset([[0, 0, 0, 0, 0]]), torch.empty(0, 2), [[math.nan, 5]]],
)
def test_as_boxes_returns_empty_boxes_only_if_allowed(value):
    boxes = as_boxes(value, allow_empty=True)
    assert (boxes.wh.shape, boxes.cls.shape, boxes.row.shape) == ((0, 2), (0,), (0,))
    assert boxes.sample_labels(5) is boxes
    with pytest.raises(ValueError, match="no "):
        as_boxes(value)


def test_as_boxes_skips_invalid_sizes_and_keeps_the_input_index(caplog):
    boxes = as_boxes([[math.nan, 5], [10, 20], [-1, 5], [0, 30], [5, math.inf]], 320)
    assert (boxes.wh.tolist(), (boxes.row - 1).tolist()) == ([[10, 20], [0, 30]], [1, 3])
    assert (boxes.centres, boxes.image, boxes.shapes, boxes.get_image_path(0)) == (None,) * 4
    assert boxes.get_resized_shapes().tolist() == [[320, 320]] * 2
    assert len(get_warnings(caplog)) == 1


def test_as_boxes_raises_for_normalized_sizes():
    with pytest.raises(ValueError, match="pixels"):
        as_boxes([[0.1, 1.0]])


def test_as_boxes_reads_a_path_and_returns_boxes_unchanged(tmp_path, caplog):
    boxes = as_boxes(write_yolo(tmp_path, ROWS), 1280)
    assert_sizes(boxes, np.multiply(SIZES, 2))
    assert as_boxes(boxes) is as_boxes(boxes, 1280) is as_boxes(boxes, (1280, 1280)) is boxes
    rectangular = as_boxes(boxes, (1280, 720))
    assert as_boxes(rectangular, 1280) is rectangular
    assert not get_warnings(caplog)


@pytest.mark.parametrize("stretch", [False, True])
@pytest.mark.parametrize("img_size", [1000, (640, 352), (300, 700)])
def test_as_boxes_rescales_boxes_exactly_as_loading_does(tmp_path, caplog, img_size, stretch):
    dataset = create_numbered_dataset([30, 0, 70], invalid=[3])
    dataset.shapes[0] = 333, 777
    coco = write_file(tmp_path / "coco.json", format_coco([1, 1, 9, 7], [3, 5, 91, 13]))
    for source in dataset, coco, write_yolo(tmp_path, ROWS):
        boxes = load_boxes(source, (640, 480), stretch=stretch)
        expected = load_boxes(source, img_size, stretch=stretch)
        caplog.clear()
        rescaled = as_boxes(boxes, img_size)
        assert all(torch.equal(getattr(rescaled, name), getattr(expected, name)) for name in PER_BOX_ATTRIBUTES)
        assert (rescaled.input_size, rescaled.stretched) == (expected.input_size, stretch)
        assert torch.equal(as_boxes(boxes.sample_labels(9), img_size).wh, expected.sample_labels(9).wh)
        assert not get_warnings(caplog)


def test_as_boxes_rescales_plain_sizes_by_the_ratio_of_the_long_sides():
    boxes = as_boxes(as_boxes([[10, 20]], 320), (352, 640))
    assert (boxes.wh.tolist(), boxes.input_size) == ([[20, 40]], (352, 640))


@pytest.mark.parametrize("value", [[[1, 2, 3]], [[1], [2, 3]], [[0.1, 0.1]], [[math.nan, 5]], object()])
def test_as_boxes_names_the_parameter_of_its_caller(value):
    with pytest.raises((TypeError, ValueError), match=r"^samples "):
        as_boxes(value, name="samples")


@pytest.mark.parametrize("polygon_count, box_count", [(0, 3), (2, 2), (3, 2), (400, 600), (600, 400)])
def test_has_polygons_follows_the_majority_of_the_labels(tmp_path, polygon_count, box_count):
    dataset = create_numbered_dataset([polygon_count, 0, box_count - 1, 1])
    assert not as_boxes(dataset).has_polygons
    dataset.segments = [[np.ones((3, 2))] * polygon_count, [], [], []]
    polygon_rows = "".join(f"{cls} .2 .4 .3 .4 .3 .6\n" for cls in range(polygon_count))
    box_rows = "".join(f"{cls} .5 .5 .1 .1\n" for cls in range(box_count))
    for source in dataset, write_yolo(tmp_path, polygon_rows, box_rows):
        assert as_boxes(load_boxes(source), 320).has_polygons is (polygon_count > box_count)


def test_source_dataset_is_kept_but_its_labels_are_not_pickled():
    dataset = create_numbered_dataset([5])
    dataset.transform = lambda image: image  # cannot be pickled
    boxes = load_boxes(dataset, single_cls=True)
    for derived in boxes, as_boxes(boxes, 320), boxes.at_scale(2), boxes.sample_labels(2), copy.copy(boxes):
        assert derived.source_dataset is dataset
    for restored in pickle.loads(pickle.dumps(boxes)), copy.deepcopy(boxes):
        assert not hasattr(restored.source_dataset, "labels")
    assert boxes.source_dataset is dataset
    assert "transform" not in repr(boxes)


@pytest.mark.slow
def test_as_boxes_imports_no_file_format_library():
    script = """
import sys, types, numpy, torch
before = set(sys.modules)
from autoanchor_torch.datasets.boxes import as_boxes
as_boxes(types.SimpleNamespace(labels=[numpy.full((1, 5), 0.5)], shapes=[[9, 9]])).centres
assert not {"PIL", "yaml", "msgspec", "torchvision"} & (set(sys.modules) - before)
"""
    run_python("-c", script)


def test_load_boxes_raises_type_error_for_an_unknown_object():
    with pytest.raises(TypeError):
        load_boxes(object())


def test_load_boxes_accepts_paths_in_an_ndarray():
    rows = [[0, 0.5, 0.5, 0.1, 0.2]]
    boxes = load_boxes(create_dataset(rows, rows, label_files=np.array(["a.txt", "b.txt"])))
    assert (boxes.source(1), boxes.wh.is_contiguous()) == (("b.txt", 1), True)


@pytest.mark.parametrize(
    "options, resized", [({"img_size": 320}, [320, 240]), ({"img_size": np.array([640, 240])}, [320, 240]),
                         ({"img_size": (640, 240), "stretch": True}, [640, 240])]
)  # fmt: skip
def test_load_boxes_resizes_to_the_input_size(tmp_path, options, resized):
    for source in write_yolo(tmp_path, "0 .5 .5 .5 .5"), create_dataset([[0, 0.5, 0.5, 0.5, 0.5]]):
        boxes = load_boxes(source, **options)
        assert_sizes(boxes, [np.divide(resized, 2)])
        assert boxes.get_resized_shapes(torch.tensor([0, 0])).tolist() == [resized] * 2
        assert boxes.at_scale(2).wh.tolist() == boxes.at_scale(2).centres.tolist() == [resized]


def test_load_boxes_single_cls_assigns_class_zero(tmp_path):
    for source in write_yolo(tmp_path, ROWS, extra="names: [a, b]"), create_numbered_dataset([2]):
        boxes = load_boxes(source, single_cls=True)
        assert (boxes.cls.tolist(), boxes.names) == ([0, 0], {0: "item"})


def test_load_boxes_gives_centres_and_images_in_every_format(tmp_path):
    images = [{"id": name, "width": 1280, "height": 960} for name in "ab"]
    annotations = [{"image_id": name, "category_id": 1, "bbox": [256, 384, 128, 192]} for name in "aba"]
    coco = write_file(tmp_path / "coco.json", json.dumps({"images": images, "annotations": annotations}))
    voc = write_file(tmp_path / "a.xml", format_voc("ant", (128, 192, 192, 288)))
    yolo = write_yolo(tmp_path / "yolo", "0 .25 .5 .1 .2", "0 .2 .4 .3 .4 .3 .6 .2 .6")
    for path, in_first_image in (coco, [True, False, True]), (voc, [True]), (yolo, [True, False]):
        boxes = load_boxes(path)
        np.testing.assert_allclose(boxes.centres, [[160, 240]] * len(in_first_image), rtol=1e-5)
        assert (boxes.image == boxes.image[0]).tolist() == in_first_image


def test_boxes_survive_pickling(tmp_path):
    for source in write_yolo(tmp_path, ROWS + "x"), create_numbered_dataset([2, 0, 3], invalid=[1]):
        boxes = as_boxes(source)
        restored = pickle.loads(pickle.dumps(boxes))
        assert all(torch.equal(getattr(restored, name), getattr(boxes, name)) for name in PER_BOX_ATTRIBUTES)
        assert (restored.files, restored.problems) == (boxes.files, boxes.problems)


@pytest.mark.parametrize("invalid", [(), range(0, 1000, 7)])
def test_sample_labels_keeps_the_attributes_of_its_boxes(invalid):
    boxes = as_boxes(create_numbered_dataset([3, 0, 7] * 100, invalid))
    assert boxes.sample_labels(len(boxes)) is boxes
    sample = boxes.sample_labels(300)
    assert len(sample) == 300
    for subset in sample, sample.sample_labels(50):
        indices = torch.searchsorted(boxes.cls, subset.cls)
        assert (indices.diff() > 0).all()
        assert all(torch.equal(getattr(subset, name), getattr(boxes, name)[indices]) for name in PER_BOX_ATTRIBUTES)


def test_sample_labels_does_not_alias_with_periodic_labels():
    sample = as_boxes(create_numbered_dataset([10] * 1000)).sample_labels(1000)
    assert sample.row.bincount()[1:].tolist() == pytest.approx([100] * 10, abs=5)


@pytest.mark.parametrize(
    "annotation, image",
    [
        ("_annotations.coco.json", "a.jpg"),
        ("result.json", "images/a.jpg"),
        ("annotations/instances_val2017.json", "val2017/a.jpg"),
        ("annotations/instances_val2017.json", "images/val2017/a.jpg"),
        ("annotations/instances_default.json", "images/a.jpg"),
        ("Annotations/b.xml", "JPEGImages/b.PNG"),
        ("b.xml", "b.jpg"),
    ],
)
def test_get_image_path_finds_coco_and_voc_images(tmp_path, annotation, image):
    content = format_voc("a", (1, 1, 9, 9)) if annotation.endswith("xml") else format_coco([1, 1, 9, 9])
    boxes = load_boxes(write_file(tmp_path / annotation, content))
    assert boxes.get_image_path(0) is None
    write_image(tmp_path / image)
    assert Path(boxes.get_image_path(0)) == tmp_path / image


@pytest.mark.parametrize("attribute", ["im_files", "img_files"])
def test_get_image_path_finds_yolo_and_trainer_images(tmp_path, attribute):
    data = write_yolo(tmp_path, "", ROWS)
    paths = [tmp_path / f"images/train/{index}.jpg" for index in range(2)]
    dataset = create_numbered_dataset([0, 2])
    assert as_boxes(dataset).get_image_path(1) is None
    setattr(dataset, attribute, paths)
    assert as_boxes(data).get_image_path(1) == as_boxes(dataset).get_image_path(torch.tensor(1)) == str(paths[1])
