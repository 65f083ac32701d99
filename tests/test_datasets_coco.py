"""COCO JSON files."""

import json
import math

import pytest

from autoanchor_torch import load_boxes
from autoanchor_torch.datasets import coco
from tests.dataset_fixtures import SIZES, assert_sizes, format_coco, get_warnings
from tests.helpers import write_file, write_image

NAMES = ["not NaN here", "猫", 'a", NaN, "b', "c\\", "[ -Infinity, Infinity]"]
DOCUMENT = {
    "info": {"notes": [{"text": '}, {"a": ['}, {"annotations": [{}, {}]}] * 5},
    "licenses": [{"id": 1}] * 40,
    "annotations": [
        {
            "image_id": index % 7,
            "attributes": [{"a": 1}, {"b": "}, {"}] * (index % 3),
            "area": [math.nan, -math.inf, math.inf, 1][index % 4],
            "category_id": index % 5,
            "bbox": [0, 0, math.nan if index == 20 else index + 1, 10],
        }
        for index in range(60)
    ],
    "categories": [{"id": index, "name": name, "weight": math.nan} for index, name in enumerate(NAMES)],
    "images": [{"id": index, "width": 640, "height": 480} for index in range(7)],
}


def test_load_boxes_reads_coco_and_reports_invalid_annotations(tmp_path):
    write_image(tmp_path / "b.jpg", (320, 240))
    document = {
        "images": [{"id": 20180000001, "width": 1280, "height": 720}, {"id": 2, "width": 0, "file_name": "b.jpg"}],
        "categories": [{"id": 5, "name": "cat"}, {"id": 9, "name": "dog"}],
        "annotations": [
            {"image_id": "20180000001", "category_id": 9, "bbox": [10, 10, 128, 192]},
            {"image_id": 2, "category_id": 5, "bbox": [0, 0, 99, 99], "iscrowd": 1},
            {"image_id": 2.0, "category_id": 5, "bbox": [-40, 0, 200, 30]},
            {"image_id": 3, "category_id": 5, "bbox": [0, 0, 9, 9]},
            {"image_id": 2, "category_id": 5, "bbox": []},
            {"image_id": 2, "category_id": 5, "bbox": [5, 5, 0, 9]},
        ],
    }
    write_file(tmp_path / "instances.json", "\ufeff" + json.dumps(document))
    boxes = load_boxes(tmp_path)
    assert_sizes(boxes, SIZES)
    assert ([boxes.names[cls] for cls in boxes.cls.tolist()], boxes.row.tolist()) == (["dog", "cat"], [1, 3])
    assert [problem.row for problem in boxes.problems] == [4, 5, 6]


@pytest.mark.parametrize("chunk_bytes", [16, 100, 333, 1 << 20])
@pytest.mark.parametrize("indent, encoding", [(None, "utf-8"), (2, "utf-8-sig"), (None, "utf-16")])
def test_load_boxes_reads_the_same_boxes_and_names_at_any_chunk_size(
    tmp_path, monkeypatch, chunk_bytes, indent, encoding
):
    monkeypatch.setattr(coco, "_CHUNK_BYTES", chunk_bytes)
    write_file(tmp_path / "a.json", json.dumps(DOCUMENT, indent=indent, ensure_ascii=False).encode(encoding))
    boxes, valid = load_boxes(tmp_path), [index for index in range(60) if index != 20]
    assert_sizes(boxes, [[index + 1, 10] for index in valid])
    assert boxes.cls.tolist() == [index % 5 for index in valid]
    assert (list(boxes.names.values()), [problem.row for problem in boxes.problems]) == (NAMES, [21])


@pytest.mark.parametrize("chunk_bytes", [100, 1 << 20])
def test_load_boxes_never_reads_part_of_a_malformed_file(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(coco, "_CHUNK_BYTES", chunk_bytes)
    text = json.dumps(DOCUMENT)
    for malformed in text[:-1], text[: len(text) // 2], text + text, text.replace("31, 10]", "31 10]"):
        with pytest.raises(ValueError, match="not valid JSON"):
            load_boxes(write_file(tmp_path / "a.json", malformed))
    with pytest.raises(ValueError, match="not a COCO"):
        load_boxes(write_file(tmp_path / "a.json", text.replace('"images": [', '"images": [null, ')))


@pytest.mark.parametrize("content, message", [("[" * 10**6, "nested"), ("[1]", "not a COCO")], ids=["deep", "list"])
def test_load_boxes_raises_for_other_json(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load_boxes(write_file(tmp_path / "a.json", content))


@pytest.mark.parametrize("left, warning_count", [(-50, 0), (-51, 1)])
def test_load_boxes_warns_if_over_half_of_a_side_is_outside_the_image(tmp_path, caplog, left, warning_count):
    assert_sizes(load_boxes(write_file(tmp_path / "a.json", format_coco([left, 0, 100, 9]))), [[100 + left, 9]])
    assert len(get_warnings(caplog)) == warning_count


def test_load_boxes_raises_if_most_boxes_are_normalized(tmp_path):
    normalized, one_pixel = [0.5, 0.5, 0.5, 0.5], [0, 0, 1, 1]
    assert len(load_boxes(write_file(tmp_path / "a.json", format_coco(normalized, one_pixel)))) == 2
    with pytest.raises(ValueError, match="requires pixels"):
        load_boxes(write_file(tmp_path / "a.json", format_coco(normalized, normalized, one_pixel)))


@pytest.mark.slow
def test_load_boxes_reads_real_coco_files(shared):
    for path in (shared / "label-files").glob("coco_*/*.json"):
        annotations = json.loads(path.read_text())["annotations"]
        assert len(load_boxes(path)) == sum(not annotation.get("iscrowd") for annotation in annotations)


def test_load_boxes_names_crowd_regions_as_the_cause_if_most_annotations_are_skipped(tmp_path, caplog):
    content = json.loads(format_coco(*[[1, 1, 9, 9]] * 3))
    for annotation in content["annotations"][:2]:
        annotation["iscrowd"] = 1
    assert len(load_boxes(write_file(tmp_path / "a.json", json.dumps(content)))) == 1
    assert "2 of 3 annotations have iscrowd=1" in caplog.text
    content["annotations"].pop()
    with pytest.raises(ValueError, match=r"2 of 2 annotations have iscrowd=1.*set iscrowd to 0"):
        load_boxes(write_file(tmp_path / "a.json", json.dumps(content)))
