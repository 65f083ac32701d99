"""The pairing of YOLO images with label files, and the parsing of their rows."""

import math
import os

import numpy as np
import pytest

from autoanchor_torch import load_boxes
from autoanchor_torch.datasets import yolo
from tests.dataset_fixtures import ROWS, SIZES, assert_sizes, get_warnings
from tests.helpers import create_symlink, write_file, write_image, write_yolo

FACE = [(-0.2, -0.15), (0.2, -0.15), (0, 0.05), (-0.15, 0.25), (0.15, 0.25)]
SQUARE = [(-0.25, -0.25), (0.25, -0.25), (0.25, 0.25), (-0.25, 0.25)]


def format_row(*numbers):
    return "0 " + " ".join(f"{number:.6f}" for number in np.concatenate(numbers, axis=None)) + "\n"


def format_pose(centre, size, offsets):
    return format_row(centre, size, np.add(centre, np.multiply(offsets, size)))


def format_boxes(count, extra=()):
    """Return `count` distinct rows, each followed by the numbers `extra`."""
    return "".join(format_row([0.5, 0.5, 0.01 * (1 + index), 0.1], extra) for index in range(count))


def test_load_boxes_reads_a_yaml_a_directory_and_a_list_without_writing(tmp_path, monkeypatch):
    root = tmp_path / "数据 [v1]"
    data = write_yolo(root, ROWS, "", extra="names: [no, 猫]\ndownload: touch ran")
    image_list = write_file(root / "train.txt", "\ufeff./images/train/0.jpg\r\n\r\ndata\\images\\train\\1.jpg\r\n")
    paths_before = sorted(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    for path in data, root, root / "images/train", image_list:
        boxes = load_boxes(path)
        assert_sizes(boxes, SIZES)
        assert (boxes.cls.tolist(), boxes.problems) == ([0, 1], [])
        assert boxes.source(1) == (str(root / "labels/train/0.txt"), 2)
    assert load_boxes(data).names == {0: "no", 1: "猫"}
    assert sorted(tmp_path.rglob("*")) == paths_before


@pytest.mark.parametrize("images_per_batch", [1, 500])
def test_load_boxes_rotates_images_and_skips_unreadable_ones(tmp_path, monkeypatch, images_per_batch):
    monkeypatch.setattr(yolo, "_IMAGES_PER_BATCH", images_per_batch)
    monkeypatch.setattr(yolo, "_MIN_BATCHES_PER_WORKER", 1)
    write_image(tmp_path / "a.JPG", (480, 640), orientation=6)
    write_image(tmp_path / "b.png", (480, 640), orientation=8)
    write_image(tmp_path / "minimum.png", (10, 10))
    write_image(tmp_path / "small.png", (9, 50))
    write_file(tmp_path / "corrupt.jpg", "not an image")
    write_file(tmp_path / "._a.jpg")
    write_file(tmp_path / "classes.txt", "cat\ndog")
    for name in "a.TXT", "b.txt", "small.txt", "corrupt.txt":
        write_file(tmp_path / name, ROWS)
    boxes = load_boxes(tmp_path)
    assert_sizes(boxes, SIZES * 2)
    assert [os.path.basename(problem.file) for problem in boxes.problems] == ["corrupt.jpg", "small.png"]


@pytest.mark.parametrize(
    "image, label",
    [
        ("Images/train/a.jpg", "Labels/train/a.txt"),
        ("images/a.jpg", "Labels/a.txt"),
        ("JPEGImages/a.jpg", "labels/a.txt"),
        ("images/a.jpg", "images/a.txt"),
        ("images/a.jpg", "labels/a.TXT"),
    ],
)
def test_load_boxes_reads_and_warns_of_labels_that_yolov5_would_not_find(tmp_path, caplog, image, label):
    write_image(tmp_path / image)
    write_file(tmp_path / label, ROWS)
    write_file(tmp_path / "labels/classes.txt", "cat\ndog")
    is_case_sensitive = not (tmp_path / "LABELS").exists()
    for path in tmp_path, (tmp_path / image).parent, write_file(tmp_path / "train.txt", image):
        caplog.clear()
        assert_sizes(load_boxes(path), SIZES)
        assert "yolov5 would not find 1 of" in caplog.text or not is_case_sensitive
        assert "have no image" not in caplog.text


def test_load_boxes_does_not_warn_of_a_standard_layout(tmp_path, caplog):
    write_yolo(tmp_path / "store", ROWS)
    create_symlink(tmp_path / "store/images/train", tmp_path / "link")
    for path in tmp_path / "store", write_file(tmp_path / "d.yaml", "train: link"):
        assert_sizes(load_boxes(path), SIZES)
    assert not get_warnings(caplog)


@pytest.mark.parametrize("image_directory", ["images", "JPEGImages"])
def test_load_boxes_counts_label_files_without_an_image(tmp_path, caplog, image_directory):
    write_image(tmp_path / image_directory / "a.jpg")
    write_file(tmp_path / image_directory / "dusk/notes.md")
    for name in "a.txt", "classes.txt", "b.txt", "dusk/1.txt", "night/deep/2.txt":
        write_file(tmp_path / "labels" / name, ROWS)
    for path in write_file(tmp_path / "d.yaml", f"train: {image_directory}"), tmp_path, tmp_path / image_directory:
        caplog.clear()
        assert_sizes(load_boxes(path), SIZES)
        assert "3 label files have no image" in caplog.text


def test_load_boxes_reads_the_largest_labelled_file_of_an_unknown_type(tmp_path, caplog):
    data = write_yolo(tmp_path, ROWS)
    write_image(tmp_path / "images/train/night/a.gif")
    write_file(tmp_path / "images/train/night/a.wld", "1")
    write_file(tmp_path / "images/train/night/b.jxl", "unknown")
    for name in "a.txt", "b.txt":
        write_file(tmp_path / "labels/train/night" / name, ROWS)
    boxes = load_boxes(data)
    assert_sizes(boxes, SIZES * 2)
    assert [problem.file for problem in boxes.problems] == [str(tmp_path / "images/train/night/b.jxl")]
    assert "2 labelled images are of a type that yolov5" in caplog.text


def test_load_boxes_reports_list_entries_that_are_not_images(tmp_path):
    write_yolo(tmp_path, ROWS, ROWS, ROWS)
    entries = [f"images/train/{index}.jpg" for index in range(4)] + ["", "labels/train/0.txt", "images/train/"]
    boxes = load_boxes(write_file(tmp_path / "list.txt", "\n".join(entries)))
    assert (len(boxes), [problem.row for problem in boxes.problems]) == (6, [4, 6, 7])


def test_load_boxes_reads_an_image_once_per_distinct_path(tmp_path):
    write_yolo(tmp_path, ROWS)
    write_file(tmp_path / "list.txt", "./images/train/0.jpg\n" * 2)
    create_symlink(tmp_path / "images/train", tmp_path / "alias")
    assert_sizes(load_boxes(write_file(tmp_path / "d.yaml", "train: [images/train, list.txt, images, alias]")), SIZES)
    for kind in "images", "labels":
        create_symlink(tmp_path / kind / "train", tmp_path / kind / "again")
    assert_sizes(load_boxes(write_file(tmp_path / "d.yaml", "train: images")), SIZES * 2)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + ROWS,
        ROWS.replace("\n", "\r\n"),
        ROWS.replace("\n", "\r"),
        ROWS.replace(" ", "\t"),
        "\n" + ROWS.replace("\n", "  \n\n"),
        "0.0 5e-1 .5 1E-1 2e-1\n1 0.25 0.25 0.5 0.125",
        ROWS.replace("\n", " 0.9\n"),
        "0 .1 .1 .2 .1 .2 .3\n1 0 0 0.5 0.1 0.2 0.125 0 0.1",
        "0 .1 .1 .2 .1 .2 .3 .1 .3\n1 0 0 .5 0 .5 .125 0 .125",
        ROWS.replace("\n", " .3 .3 2 0 0 0\n"),
        ROWS.replace("\n", " .3 .3 1 0 0 0 .1 .1 1\n"),
        "0 0.5 0.5 0.1 0.2" + " .5 .52" * 5 + "\n1 0.25 0.25 0.5 0.125" + " -1" * 10,
    ],
)
def test_load_boxes_accepts_row_variants(tmp_path, content):
    boxes = load_boxes(write_yolo(tmp_path, content))
    assert_sizes(boxes, SIZES)
    assert not boxes.problems


@pytest.mark.parametrize(
    "row, reason",
    [
        ("0 .5 .5 nan .1", "NaN"),
        ("0 .5 .5 1e99 .1", "infinite"),
        ("0 .5 .5 -.1 .1", "negative"),
        ("0 .5 .5 1.2 .1", "above 1"),
        ("0 .5 .5 0 .1", "zero"),
        (".5 .5 .5 .1 .1", "class"),
        ("0 .5 .5 .1 .1 45", "angle"),
        ("0 .5 .5 .1", "4 columns"),
        ("cat .5 .5 .1 .1", "not all numbers"),
        ("0 0,5 0,5 0,1 0,1", "decimal point"),
        ("0 .5 .5 .1 .2", "duplicate"),
    ],
)
def test_load_boxes_reports_an_invalid_row_and_keeps_the_others(tmp_path, caplog, row, reason):
    boxes = load_boxes(write_yolo(tmp_path, f"{ROWS}\n{row}"))
    assert_sizes(boxes, SIZES)
    (problem,) = boxes.problems
    assert reason in problem.reason
    assert f"0.txt:4: {problem.reason}" in caplog.text


@pytest.mark.parametrize(
    "content, message",
    [
        ("0 .5 .5 .1 2.1", "in pixels"),
        ("0 .5 .5 .1 2", "above 1"),
        ("", "no boxes"),
        (ROWS.encode("utf-16"), "UTF-8"),
        ("0,.5,.5,.1,.1", "CSV"),
    ],
)
def test_load_boxes_names_the_cause_if_no_row_is_valid(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load_boxes(write_yolo(tmp_path, content))


def test_load_boxes_does_not_count_duplicates_or_corrupt_backgrounds_as_invalid(tmp_path):
    data = write_yolo(tmp_path, ROWS * 5)
    for name in "a.jpg", "b.jpg":
        write_file(tmp_path / "images/train" / name)
    boxes = load_boxes(data)
    assert_sizes(boxes, SIZES)
    assert len(boxes.problems) == 10


def test_load_boxes_keeps_line_numbers_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(yolo, "_IMAGES_PER_BATCH", 2)
    boxes = load_boxes(write_yolo(tmp_path, "", f"\n{ROWS}", "\n", "", f"x\n \n{ROWS}"))
    sources = [(file[-5:], row) for file, row in map(boxes.source, range(len(boxes)))]
    assert sources == [("1.txt", 2), ("1.txt", 3), ("4.txt", 3), ("4.txt", 4)]


def test_load_boxes_keeps_and_reports_a_box_among_polygons(tmp_path):
    boxes = load_boxes(write_yolo(tmp_path, "0 0.5 0.5 0.1 0.2\n1 0 0 0.5 0.1 0.2 0.125", ROWS))
    assert_sizes(boxes, SIZES * 2)
    assert [problem[:2] for problem in boxes.problems] == [boxes.source(0)]


def test_load_boxes_raises_if_over_a_tenth_of_the_sixth_column_is_not_a_confidence(tmp_path):
    assert len(load_boxes(write_yolo(tmp_path, format_boxes(18, [0.9]), format_boxes(2, [1.5])))) == 18
    data = write_yolo(tmp_path, format_boxes(17, [0.9]), format_boxes(3, [1.5]))
    with pytest.raises(ValueError, match=r"angle.*--data-format yolo-boxes"):
        load_boxes(data)
    assert len(load_boxes(data, data_format="yolo-boxes")) == 20
    assert len(load_boxes(write_yolo(tmp_path, format_boxes(3), format_boxes(3, [1.5])))) == 3  # not most rows


@pytest.mark.parametrize("keypoints", [" .5 .52" * 5, " .5 .52 .93" * 4])
def test_load_boxes_detects_keypoints_among_plain_boxes(tmp_path, keypoints):
    assert_sizes(load_boxes(write_yolo(tmp_path, "0 .5 .5 .1 .2" + keypoints, "1 .25 .25 .5 .125")), SIZES)


def test_load_boxes_reads_keypoints_by_kpt_shape(tmp_path):
    data = write_yolo(tmp_path, ROWS.replace("\n", " .3 .3 .9 .9\n"), extra="kpt_shape: [2, 2]")
    assert_sizes(load_boxes(data), SIZES)


@pytest.mark.parametrize("offset, expected", [(0.59, [64, 96]), (0.61, [295.04, 144])])
def test_load_boxes_requires_keypoints_within_a_margin_of_their_box(tmp_path, offset, expected):
    assert_sizes(load_boxes(write_yolo(tmp_path, format_pose((0.5, 0.5), (0.1, 0.2), [(offset, 0)] * 3))), [expected])


def test_load_boxes_detects_keypoints_only_in_the_majority_row_length(tmp_path):
    poses = [format_pose((0.5, y), (0.1, 0.2), SQUARE) for y in (0.5, 0.6)]
    polygon = "0 .1 .1 .2 .1 .2 .3\n"
    assert_sizes(load_boxes(write_yolo(tmp_path, polygon + poses[0] + poses[1])), [[64, 96]] * 3)
    assert_sizes(load_boxes(write_yolo(tmp_path, polygon + poses[0])), [[64, 96], [272, 168]])


@pytest.mark.parametrize("centre, size", [((0.5, 0.5), (0.5, 0.6)), ((0.3, 0.4), (0.3, 0.4)), ((0.8, 0.2), (0.1, 0.1))])
def test_load_boxes_reads_a_face_row_as_a_box_at_any_position(tmp_path, centre, size):
    for content in format_pose(centre, size, FACE), format_row(centre, size, [-1] * 10):
        assert_sizes(load_boxes(write_yolo(tmp_path, content)), [np.multiply(size, (640, 480))])


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 7, 8, 32])
@pytest.mark.parametrize("radius", [0.05, 0.15, 0.4])
def test_load_boxes_reads_polygons_of_one_length_as_polygons(tmp_path, vertex_count, radius):
    angles = np.arange(vertex_count) * 2 * math.pi / vertex_count + 0.5
    points = 0.5 + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    assert_sizes(load_boxes(write_yolo(tmp_path, format_row(points))), [np.ptp(points, axis=0) * (640, 480)])


@pytest.mark.parametrize(
    "offsets", [SQUARE, [(0.1, 0.5), (0.5, 0.1), (0.1, 0.1), (0.5, 0.5)]], ids=["central", "self-intersecting"]
)
def test_load_boxes_requires_a_format_if_over_a_tenth_of_rows_are_ambiguous(tmp_path, offsets):
    row = format_pose((0.5, 0.5), (0.5, 0.5), offsets)
    data = write_yolo(tmp_path, row, format_boxes(8))
    with pytest.raises(ValueError, match=r"0\.txt:1: .*--data-format yolo-boxes or yolo-polygons"):
        load_boxes(data)
    assert load_boxes(data, data_format="yolo-boxes").wh[0].tolist() == [320, 240]
    assert load_boxes(data, data_format="yolo-polygons").wh[0].tolist() == [160, 120]
    assert load_boxes(write_yolo(tmp_path, row, format_boxes(9))).wh[0].tolist() == [160, 120]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["yolo_roboflow", "yolo_segmentation", "yolo_obb", "yolo_pose_coco17", "yolo_confidence"]
)
def test_load_boxes_reads_real_yolo_rows(shared, tmp_path, name):
    files = [path for path in sorted((shared / "label-files" / name).rglob("*.txt")) if "README" not in path.name]
    rows = [list(map(float, line.split())) for path in files for line in path.read_text().splitlines() if line]
    is_pose = "pose" in name
    expected = [row[3:5] if len(row) <= 6 or is_pose else (np.ptp(row[1::2]), np.ptp(row[2::2])) for row in rows]
    boxes = load_boxes(write_yolo(tmp_path, *(path.read_bytes() for path in files)))
    assert_sizes(boxes, np.multiply(expected, (640, 480)))


@pytest.mark.parametrize("directory", ["", "labels", "labels/train"])
def test_load_boxes_reads_class_names_from_classes_txt(tmp_path, caplog, directory):
    data = write_yolo(tmp_path, ROWS)
    write_file(tmp_path / directory / "classes.txt", "\ufeffred car \r\n猫\r\n\r\n")
    write_file(tmp_path / "notes.json", '{"categories": [], "info": {}}')
    for path in data, tmp_path, tmp_path / "images", write_file(tmp_path / "train.txt", "images/train/0.jpg"):
        assert load_boxes(path).names == {0: "red car", 1: "猫"}
    assert load_boxes(write_yolo(tmp_path, ROWS, extra="names: [a, b]")).names == {0: "a", 1: "b"}
    assert not get_warnings(caplog)


def test_load_boxes_ignores_class_files_that_disagree_or_are_outside_the_dataset(tmp_path, caplog):
    write_file(tmp_path / "classes.txt", "x\ny")
    for name in "ab":
        write_yolo(tmp_path / name, ROWS)
        assert load_boxes(tmp_path / name).names == {}
        write_file(tmp_path / name / "classes.txt", name)
    assert load_boxes(tmp_path).names == {}
    assert "disagree" in caplog.text
