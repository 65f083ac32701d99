"""The anchor plot, the sweep plot and the contact sheet."""

import json

import numpy as np
import pytest
from PIL import Image

import autoanchor_torch as at
from autoanchor_torch.ops.layers import COCO_ANCHORS
from tests.helpers import generate_matched_sizes, write_file
from tests.report_fixtures import write_dataset


@pytest.mark.parametrize("command", ["check", "fit", "sweep -n 2 9"])
def test_plot_option_saves_an_image(tmp_path, run, command):
    name, *options = command.split()
    run(name, write_dataset(tmp_path, generate_matched_sizes(99)), *options, "--plot", tmp_path / "plot.png")
    assert np.asarray(Image.open(tmp_path / "plot.png").convert("L")).std() > 10


def test_check_crops_the_flagged_label_from_its_image(tmp_path, run, log):
    data, sheet = write_dataset(tmp_path, [[50, 50], [300, 6]]), tmp_path / "crops.png"
    image = Image.new("RGB", (1280, 960), "gray")
    image.paste((0, 255, 0), (340, 440, 940, 520))  # around the second box
    image.save(tmp_path / "images/train/0.jpg")
    run("check", data, "--crops", sheet, status=1)
    red, green, _ = Image.open(sheet).getpixel((120, 114))
    assert green > 200 > 50 > red
    assert Image.open(sheet).width < 300  # one tile
    run("check", write_dataset(tmp_path / "good", [[50, 50]]), "--crops", tmp_path / "none.png")
    assert not (tmp_path / "none.png").exists()


def test_check_crops_without_images_warns_and_writes_captions(tmp_path, run, log):
    images, annotations = [{"id": 1, "file_name": "电.jpg", "width": 640, "height": 640}], []
    annotations.append({"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 600, 7]})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "电线"}]}
    run("check", write_file(tmp_path / "电.json", json.dumps(content)), "--crops", tmp_path / "crops.png", status=1)
    assert log.records[-1].levelname == "WARNING"
    assert (tmp_path / "crops.png").exists()


def test_check_crops_leaves_a_thin_label_visible(tmp_path, run):
    data = write_dataset(tmp_path, [[30, 30], [600, 12]])
    run("check", data, "--crops", tmp_path / "crops.png", status=1)
    is_red = (np.asarray(Image.open(tmp_path / "crops.png"))[:, 120] == (255, 0, 0)).all(1)
    assert np.diff(np.flatnonzero(is_red)).max() > 2


def test_plots_render_in_a_notebook_and_take_a_leading_path(tmp_path):
    boxes = generate_matched_sizes(40)
    for figure in at.plot_anchors(boxes, COCO_ANCHORS), at.plot_sweep(at.sweep_anchors(boxes, [3])):
        assert figure._repr_png_().startswith(b"\x89PNG")
    at.plot_anchors(tmp_path / "a.svg", boxes, COCO_ANCHORS)
    assert "<svg" in (tmp_path / "a.svg").read_text()
