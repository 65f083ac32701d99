"""The anchor plot, the sweep plot and the contact sheet."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import autoanchor_torch as at
from autoanchor_torch.datasets.boxes import as_boxes
from autoanchor_torch.diagnostics import background_plot
from autoanchor_torch.diagnostics.background_plot import save_plot_in_background, wait_for_plot
from autoanchor_torch.diagnostics.contact_sheet import save_crops
from autoanchor_torch.diagnostics.label_selection import select_flagged_labels
from autoanchor_torch.ops.layers import COCO_ANCHORS, make_placeholders
from tests.helpers import (
    ROOT,
    generate_matched_sizes,
    generate_sizes,
    make_dataset,
    run_python,
    score_with_oracle,
    write_file,
)
from tests.report_fixtures import write_dataset

COCO = at.ModelAnchors(torch.tensor(COCO_ANCHORS).float(), torch.tensor([8.0, 16.0, 32.0]))
BOXES = as_boxes(generate_sizes(200, low=1))
TRAINER_PROLOGUE = """
import os, signal, sys, time, torch
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits SIG_IGN
from autoanchor_torch import ModelAnchors
from autoanchor_torch.datasets.boxes import as_boxes
from autoanchor_torch.diagnostics.background_plot import save_plot_in_background
os.chdir(sys.argv[1])
def start_plot():
    save_plot_in_background(as_boxes([[9, 9]]), ModelAnchors(torch.full((1, 1, 2), 8.0)), None, 4, "anchors.png")
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and process groups")


def get_legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def get_warnings(log):
    return [record.getMessage() for record in log.records if record.levelname == "WARNING"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "fit", "sweep -n 2 9"])
def test_plot_option_saves_an_image(tmp_path, run, command):
    name, *options = command.split()
    run(name, write_dataset(tmp_path, generate_matched_sizes(99)), *options, "--plot", tmp_path / "plot.png")
    assert np.asarray(Image.open(tmp_path / "plot.png").convert("L")).std() > 10


@pytest.mark.slow
def test_plots_render_in_a_notebook_and_take_a_leading_path(tmp_path):
    boxes = generate_matched_sizes(40)
    for figure in at.plot_anchors(boxes, COCO_ANCHORS), at.plot_sweep(at.sweep_anchors(boxes, [3])):
        assert figure._repr_png_().startswith(b"\x89PNG")
    at.plot_anchors(tmp_path / "a.svg", boxes, COCO_ANCHORS)
    assert "<svg" in (tmp_path / "a.svg").read_text()


# The anchor plot


@pytest.mark.parametrize("thr", [2.5, 4.0])
def test_plot_anchors_shows_the_scores_of_the_oracle(thr):
    wh = torch.cat([BOXES.wh, torch.tensor([[0.0, 5.0], [1.0, 1.0]])])
    expected = score_with_oracle(wh, COCO.anchors, thr)
    axes = at.plot_anchors(wh, COCO, thr=thr).axes[0]
    assert axes.get_title() == f"Anchors: fitness {expected.fitness:.4f}, BPR {expected.bpr:.4f}"
    assert len(axes.collections[-1].get_offsets()) == round(len(wh) * (1 - expected.bpr))


def test_plot_anchors_names_strides_sizes_and_limits():
    reversed_model = at.ModelAnchors(COCO.anchors.flip(0), COCO.strides.flip(0))
    for axes in at.plot_anchors(as_boxes(BOXES.wh, (416, 320)), reversed_model, reversed_model.anchors).axes[:2]:
        assert get_legend(axes)[0] == "stride 8: 10×13, 16×30, 33×23"
        assert [text.get_text() for text in axes.texts] == ["2 px limit", "image size 416×320"]


def test_plot_anchors_states_no_assumption_as_a_fact():
    axes = at.plot_anchors(BOXES.wh, COCO_ANCHORS).axes[0]
    assert get_legend(axes)[0].startswith("stride 8 (assumed): ")
    assert [text.get_text() for text in axes.texts] == ["2 px limit"]
    assert get_legend(at.plot_anchors(BOXES, [[2.54321, 30.4]]).axes[0])[0] == "anchors: 2.543×30.4"


def test_plot_anchors_outlines_the_union_of_a_layers_regions():
    _, _, vertical, horizontal, _ = at.plot_anchors(BOXES, [[20, 20], [40, 40]], thr=2).axes[0].collections
    segments = np.array([*vertical.get_segments(), *horizontal.get_segments()])
    assert np.abs(np.diff(segments, axis=1)).sum() == 4 * (80 - 10)  # no edge inside the union
    assert (segments.min(), segments.max()) == (10, 80)


def test_plot_anchors_draws_no_placeholders():
    assert at.plot_anchors(BOXES, COCO, make_placeholders(3, 3)).axes[0].get_title().startswith("Anchors: ")
    assert at.plot_anchors(BOXES, make_placeholders(3, 3)).axes[0].get_title() == "The anchors are placeholders"


# The plot in the background


@pytest.mark.slow
def test_save_plot_in_background_saves_the_figure_of_plot_anchors(tmp_path):
    save_plot_in_background(BOXES, COCO, COCO, 3.0, tmp_path / "电 $a$.png")
    at.plot_anchors(BOXES, COCO, COCO, 3.0, path=tmp_path / "expected.png")
    wait_for_plot()
    assert np.array_equal(Image.open(tmp_path / "电 $a$.png"), Image.open(tmp_path / "expected.png"))
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "program, status",
    [
        ("start_plot(); os.chdir('..'); sys.exit(3)", 3),
        ("start_plot(); raise RuntimeError", 1),
        pytest.param("start_plot(); os.killpg(0, signal.SIGINT); time.sleep(60)", -signal.SIGINT, marks=posix_only),
        pytest.param(
            "start_plot(); loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, "
            "multiprocessing_context='fork')); next(loader); os.fork() and os.wait()",
            0,
            marks=posix_only,
        ),
        pytest.param(
            "torch.multiprocessing.get_context('fork').Process(target=start_plot).start()", 0, marks=posix_only
        ),
    ],
    ids=["chdir and exit", "exception", "ctrl-c", "forked workers", "trainer in a worker"],
)
def test_background_plot_exists_when_the_process_has_exited(tmp_path, program, status):
    output = run_python("-c", TRAINER_PROLOGUE + program, tmp_path, status=status, cwd=ROOT, start_new_session=True)
    assert "not saved" not in output
    assert os.listdir(tmp_path) == ["anchors.png"]
    Image.open(tmp_path / "anchors.png").load()


def test_background_plot_imports_no_torch():
    program = "import sys, autoanchor_torch.diagnostics.anchor_figure; print('torch' in sys.modules)"
    assert run_python("-c", program, cwd=ROOT).strip() == "False"


@pytest.mark.slow
def test_background_plot_warns_if_it_cannot_write(tmp_path, log):
    (tmp_path / "anchors.png").mkdir()
    save_plot_in_background(BOXES, COCO, None, 4.0, tmp_path / "anchors.png")
    wait_for_plot()
    (warning,) = get_warnings(log)
    assert "anchors.png was not saved" in warning
    assert "Error" in warning
    assert os.listdir(tmp_path) == ["anchors.png"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target, name, value, cause",
    [(background_plot, "_TIMEOUT_SECONDS", 0, "timeout"), (sys, "executable", "missing-python", "FileNotFoundError")],
)
def test_background_plot_warns_if_the_child_does_not_run(tmp_path, monkeypatch, log, target, name, value, cause):
    monkeypatch.setattr(target, name, value)
    save_plot_in_background(BOXES, COCO, None, 4.0, tmp_path / "anchors.png")
    wait_for_plot()
    (warning,) = get_warnings(log)
    assert cause in warning


def test_background_plot_does_nothing_without_matplotlib(tmp_path, monkeypatch, log):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    save_plot_in_background(BOXES, COCO, None, 4.0, tmp_path / "anchors.png")
    wait_for_plot()
    assert not os.listdir(tmp_path)
    assert not log.records


@pytest.mark.slow
def test_background_plot_starts_no_process_in_a_frozen_application(tmp_path, monkeypatch):
    at.plot_anchors(BOXES, COCO)  # matplotlib may start a process to list the fonts
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.delattr(subprocess, "Popen")
    save_plot_in_background(BOXES, COCO, None, 4.0, tmp_path / "anchors.png")
    assert os.listdir(tmp_path) == ["anchors.png"]


# The sweep plot


def make_sweep_rows(**columns):
    (row,) = at.sweep_anchors(BOXES, [9], gen=0)
    return [row._replace(**dict(zip(columns, values))) for values in zip(*columns.values())]


def test_plot_sweep_marks_the_recommended_row_and_its_cost():
    rows = make_sweep_rows(
        img_size=[640, 800], recommended=[False, True], relative_pixels=[1, 1.5625], relative_predictions=[1, 6.3]
    )
    figure = at.plot_sweep(rows)
    expected = "Recommended: 800 px, stride 8/16/32, 9 anchors, for 1.56× the pixels and 6.30× the predictions"
    assert figure.texts[0].get_text() == expected
    assert [label.get_fontweight() for label in figure.axes[0].get_yticklabels()] == ["normal", "bold"]
    assert [bar.get_width() for bars in figure.axes[-1].containers for bar in bars] == [1, 1.5625, 1, 6.3]


def test_plot_sweep_replaces_a_flat_panel_with_a_note():
    figure = at.plot_sweep(make_sweep_rows(bpr=[0.999, 1], resolved=[1, 1], dropped=[0.2, 0.1]))
    assert [axes.get_title() for axes in figure.axes] == ["fitness", "dropped labels", "relative cost"]
    assert figure.axes[1].lines[0].get_xdata().tolist() == [0.2, 0.1]
    assert "BPR 0.999 to 1.000, resolved labels 1.000." in figure.texts[-1].get_text()


def test_plot_sweep_shows_the_mean_iou_of_an_iou_sweep():
    figure = at.plot_sweep(at.sweep_anchors(BOXES, [3, 6], metric="iou", gen=0))
    assert [axes.get_title() for axes in figure.axes] == ["mean IoU", "relative cost"]
    assert not at.plot_sweep([]).axes


# The contact sheet


def save_sheet(root, image, *corners):
    """Return the contact sheet of one `image` whose labels have the `corners` (left, top, right, bottom)."""
    (root / "images").mkdir()
    image.save(root / "images/a.tif")
    xyxy = np.array(corners) / np.tile(image.size, 2)
    rows = np.hstack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]])
    write_file(root / "labels/a.txt", "".join(f"0 {x} {y} {w} {h}\n" for x, y, w, h in rows))
    save_crops(at.load_boxes(root), {index: ["reason"] for index in range(len(corners))}, root / "crops.png")
    return np.asarray(Image.open(root / "crops.png"))


def get_bounds(mask):
    rows, columns = mask.nonzero()
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()])


def test_check_crops_the_flagged_label_from_its_image(tmp_path, run, log):
    data, sheet = write_dataset(tmp_path, [[50, 50], [300, 6]]), tmp_path / "crops.png"
    image = Image.new("RGB", (1280, 960), "gray")
    image.paste((0, 255, 0), (340, 440, 940, 520))  # around the second box
    image.save(tmp_path / "images/train/0.jpg")
    run("check", data, "--crops", sheet, status=1)
    red, green, _ = Image.open(sheet).getpixel((236, 110))
    assert green > 200 > 50 > red
    assert Image.open(sheet).width < 500  # one tile of two columns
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
    is_red = (np.asarray(Image.open(tmp_path / "crops.png"))[:, 236] == (255, 0, 0)).all(1)
    assert np.diff(np.flatnonzero(is_red)).max() > 2


@pytest.mark.parametrize(
    "corners", [(0, 0, 6, 4), (390, 280, 400, 300), (0, 290, 400, 296), (5, 0, 11, 300), (40, 100, 360, 260)]
)
def test_save_crops_fills_the_tile_and_outlines_the_label(tmp_path, corners):
    image = Image.new("RGB", (400, 300), (0, 0, 200))
    image.paste((0, 200, 0), corners)
    tile = save_sheet(tmp_path, image, corners)[8:232, 8:-8].astype(int)
    red, green, blue = tile.transpose(2, 0, 1)
    is_outline = (tile == (255, 0, 0)).all(2)
    assert (is_outline | ((red == 0) & (green + blue > 150))).all()  # neither black nor white padding
    assert np.abs(get_bounds(green > 100) - get_bounds(is_outline)).max() <= 3


@pytest.mark.parametrize(
    "dtype, background, foreground",
    [
        ("uint16", 7000, 7100),
        ("uint16", 3, 60000),
        ("int32", -900, -800),
        ("float32", 0.001, 0.002),
        ("float32", np.nan, 5),
        ("uint8", 1, 15),
        ("bool", False, True),
    ],
)
def test_save_crops_gives_contrast_at_every_bit_depth(tmp_path, dtype, background, foreground):
    pixels = np.full((100, 100), background, dtype)
    pixels[46:54, 46:54] = foreground
    pixels[60, 60] = 0  # a defective pixel
    sheet = save_sheet(tmp_path, Image.fromarray(pixels), (46, 46, 54, 54))
    assert sheet[120, 120].min() > 200 > 50 > sheet[30, 30].max()


def test_save_crops_decodes_an_image_once(tmp_path):
    boxes = at.load_boxes(write_dataset(tmp_path, [[5, 5]] * 9))
    with mock.patch.object(Image, "open", wraps=Image.open) as open_image:
        save_crops(boxes, {index: ["reason"] for index in range(9)}, tmp_path / "crops.png")
    assert open_image.call_args_list.count(mock.call(boxes.get_image_path(0))) == 1


@pytest.mark.parametrize("seed", range(20))
def test_select_flagged_labels_covers_the_reasons_and_the_images(seed):
    rng = np.random.default_rng(seed)
    boxes = as_boxes(make_dataset(generate_sizes(200), per_image=20))
    # One reason occurs only in the first image, where most labels of the others are too.
    probabilities = np.where(np.arange(200) < 20, 0.9, 0.03)
    flagged = {reason: torch.from_numpy(np.flatnonzero(rng.random(200) < probabilities)) for reason in "ab"}
    flagged |= {"c": torch.tensor([7]), "d": torch.zeros(0, dtype=torch.int64)}
    expected = {
        index: [reason for reason, part in flagged.items() if index in part]
        for index in torch.cat(list(flagged.values())).tolist()
    }
    assert select_flagged_labels(boxes, flagged, 0) == select_flagged_labels(boxes, flagged, 999) == expected

    limit = int(rng.integers(3, 15))
    selected = select_flagged_labels(boxes, flagged, limit)
    assert len(selected) == limit
    assert all(reasons == expected[index] for index, reasons in selected.items())
    assert {reason for reasons in selected.values() for reason in reasons} == set("abc")
    image_count = len({index // 20 for index in expected})
    assert len({index // 20 for index in selected}) >= min(image_count, limit - 2)
