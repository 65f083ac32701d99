"""The prediction of the images that yolov5 discards, and of the label at which it stops."""

import json
import os
import random

import pytest

from autoanchor_torch import load_boxes
from autoanchor_torch.datasets import yolo
from benchmarks import hosts
from tests.dataset_fixtures import ROWS, format_coco
from tests.helpers import ROOT, run_python, write_file, write_image, write_yolo

POLYGON = "1 .1 .1 .2 .1 .2 .3\n"
KEPT = [
    "",
    "\n \n",
    f" \n{ROWS}\n{POLYGON} \n",
    ROWS.replace("\n", "\r\r\n"),
    ROWS + "0 .5 .5 0 .1\n",
    ROWS + "0.5 .5 .5 .1 .1\n",
    ROWS + "0 1 1 1 1\n",
    POLYGON + "0 .5 .5\n",
    POLYGON + "0 .9 .9 1.05 .9 .9 .95\n",
    POLYGON + "0 -.1 .5 .3 .6\n",
]
DISCARDED = [
    "\ufeff" + ROWS,
    ROWS.encode("utf-16"),
    ROWS.replace("\n", "\n \n"),
    ROWS.replace("\n", " 0.9\n"),
    *(ROWS + row for row in ("0", "0 .5 .5", "0 .5 .5 .1", "cat .5 .5 .1 .1", "0 .5 .5 nan .1", "-1 .5 .5 .1 .1")),
    *(ROWS + row for row in ("0 .5 .5 -.1 .1", "0 1.001 .5 .1 .1", "0 .5 .5 .1 .1 .9")),
    *(POLYGON + row for row in ("0", "0 .1 .1 .2 .2 .3", "0 .1 .1 .2 .1 .2 .3 .4", "0 -.1 .1 1.1 .1 .2 .3")),
]
LOADER_SCRIPT = """\
import json, sys
from yolov5.utils.dataloaders import LoadImagesAndLabels
from yolov5.utils.general import check_dataset
data = check_dataset(sys.argv[1], autodownload=False)
dataset = LoadImagesAndLabels(data["train"], workers=0)
classes = {path: labels[:, 0].tolist() for path, labels in zip(dataset.label_files, dataset.labels)}
with open(sys.argv[2], "w") as file:
    json.dump([data["nc"], classes], file)
"""


def count_rows(content):
    text = content.decode("utf-16") if isinstance(content, bytes) else content
    return len([line for line in text.splitlines() if line.strip()])


@pytest.mark.parametrize("content", KEPT + DISCARDED)
def test_yolov5_scan_counts_the_labels_of_a_discarded_image(tmp_path, content):
    scan = load_boxes(write_yolo(tmp_path, ROWS, content, ROWS)).yolov5_scan
    assert (scan.image_count, scan.label_count) == (3, 4 + count_rows(content))
    if content in KEPT:
        assert (scan.discarded_image_count, scan.discarded_label_count, scan.discard_problem) == (0, 0, None)
    else:
        assert (scan.discarded_image_count, scan.discarded_label_count) == (1, count_rows(content))
        assert scan.discard_problem.file == str(tmp_path / "labels/train/1.txt")


@pytest.mark.trainer
def test_yolov5_scan_equals_the_real_loader(tmp_path, monkeypatch):
    trainer = hosts.get_directory(hosts.RELEASES[0])
    if not trainer.exists():
        pytest.skip("the trainers are not installed: run `python -m benchmarks.hosts`")
    monkeypatch.setattr(yolo, "_IMAGES_PER_BATCH", 7)
    contents = KEPT + DISCARDED + [ROWS] * 10 + [ROWS + "2 .5 .5 .1 .1", "3 .5 .5 .1 .1\nx"]
    random.Random(0).shuffle(contents)
    data = write_yolo(tmp_path, *contents, extra=f"val: images/train\npath: {tmp_path}\nnc: 9\nnames: [a, b]")
    write_image(tmp_path / "images/train/small.png", (9, 50))
    write_file(tmp_path / "images/train/corrupt.jpg", "not an image")
    write_file(tmp_path / "images/train/background.jpg")
    write_image(tmp_path / "images/train/animation.gif")
    for stem in "small", "corrupt", "animation":
        write_file(tmp_path / f"labels/train/{stem}.txt", ROWS)
    scan = load_boxes(data).yolov5_scan

    write_file(tmp_path / "run_loader.py", LOADER_SCRIPT)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (trainer, ROOT)))}
    run_python("-m", "tests.trainer_launcher", "run_loader", data, "result.json", cwd=tmp_path, env=environment)
    class_count, classes = json.loads((tmp_path / "result.json").read_text())
    assert scan.image_count - scan.discarded_image_count - 1 == len(classes)  # yolov5 does not list the GIF
    assert scan.label_count - scan.discarded_label_count - scan.unread_label_count == sum(map(len, classes.values()))
    paths = [str(tmp_path / f"labels/train/{index}.txt") for index in range(len(contents))]
    assert all((path in classes) == (text in KEPT) for path, text in zip(paths, contents) if text in KEPT + DISCARDED)
    (path,) = [path for path, values in classes.items() if max(values, default=0) >= class_count]
    assert (scan.class_count, scan.class_problem[:2]) == (class_count, (path, 3))


@pytest.mark.parametrize(
    "extra, class_count, row",
    [
        ("names: [a]", 1, 2),
        ("names: [a, b]", 2, None),
        ("nc: 1", 1, 2),
        ("names: {0: a}\nnc: 2", 1, 2),
        ("", None, None),
    ],
)
def test_yolov5_scan_locates_the_first_class_beyond_the_class_count(tmp_path, extra, class_count, row):
    data = write_yolo(tmp_path, "5 .5 .5 .1 .1\nx", ROWS, ROWS, extra=extra)  # yolov5 discards the first file
    scan = load_boxes(data).yolov5_scan
    assert scan.class_count == class_count
    if row is None:
        assert scan.class_problem is None
    else:
        assert scan.class_problem[:2] == (str(tmp_path / "labels/train/1.txt"), row)
    assert load_boxes(data, single_cls=True).yolov5_scan.class_problem is None


def test_yolov5_scan_counts_missing_images_and_unread_labels(tmp_path):
    write_yolo(tmp_path, ROWS, ROWS)
    write_image(tmp_path / "images/night/a.jpg")
    write_file(tmp_path / "images/night/a.txt", ROWS + "x")
    entries = "images/train/0.jpg", "images/train/1.jpg", "images/train/9.jpg", "notes.md", "images/night/a.jpg"
    scan = load_boxes(write_file(tmp_path / "list.txt", "\n".join(entries))).yolov5_scan
    assert (scan.image_count, scan.discarded_image_count, scan.discard_problem.row) == (4, 1, 3)
    assert (scan.label_count, scan.discarded_label_count, scan.unread_label_count) == (7, 0, 3)


def test_yolov5_scan_is_none_for_the_labels_of_other_trainers(tmp_path):
    poses = write_yolo(tmp_path / "poses", ROWS.replace("\n", " .3 .3 2 0 0 0\n"))
    write_yolo(tmp_path, ROWS)
    write_file(tmp_path / "list.txt", "images/train/0.jpg")
    darknet = write_file(tmp_path / "obj.data", "train = list.txt")
    for path in poses, darknet, write_file(tmp_path / "coco.json", format_coco([1, 1, 9, 9])):
        assert load_boxes(path).yolov5_scan is None
