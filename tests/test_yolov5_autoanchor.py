"""`check_anchors`, `kmean_anchors` and `check_anchor_order`, on stub models."""

import copy
import logging
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import autoanchor_torch as at
from autoanchor_torch import check_anchor_order, check_anchors, kmean_anchors
from autoanchor_torch.diagnostics.background_plot import wait_for_plot
from autoanchor_torch.diagnostics.metrics import FitMetrics
from autoanchor_torch.fitting.evaluation import Evaluation
from autoanchor_torch.models.head import Head
from autoanchor_torch.yolov5 import autoanchor
from benchmarks.common import get_pixel_sizes, load_dataset, make_detector
from tests.helpers import (
    generate_matched_sizes,
    generate_sizes,
    get_objective_value,
    make_dataset,
    score_with_oracle,
    write_file,
    write_yolo,
)
from tests.yolov5_fixtures import COCO, PLACEHOLDERS, THIN, get_pixel_anchors

SIMILAR_SIZES = torch.tensor([[[30.0, 26]], [[37, 37]], [[80, 40]]])
"""Anchors that increase in pixels but decrease in grid units."""


def run_check(wh, cls=0, model=None, **options):
    model = model or make_detector()
    check_anchors(make_dataset(wh, cls), model, **options)
    return get_pixel_anchors(model)


def run_check_in_trainer(wh, model, directory, plots=True, **options):
    opt = SimpleNamespace(save_dir=str(directory), **options)  # noqa: F841  # found by name, like `plots`
    check_anchors(make_dataset(wh), model)
    wait_for_plot()


def parse_logged_anchors(log):
    rows = yaml.safe_load(re.search(r"anchors:(\n  - .*)+", log.text)[0])["anchors"]
    return torch.tensor(rows).float().view(len(rows), -1, 2)


def get_warnings(log):
    return [record.getMessage() for record in log.records if record.levelno == logging.WARNING]


def raise_error(*args, **kwargs):
    raise ZeroDivisionError


# When the anchors change


def test_check_anchors_keeps_passing_anchors(log):
    wh = generate_matched_sizes(300)
    assert torch.equal(run_check(wh), COCO)
    summary = f"{score_with_oracle(wh, COCO).aat:.2f} anchors/target, 1.000 Best Possible Recall (BPR)."
    assert log.messages[0] == f"AutoAnchor: {summary} Current anchors are a good fit to dataset"
    assert torch.equal(parse_logged_anchors(log), COCO)


@pytest.mark.parametrize(
    "unmatched_count, min_bpr, is_refitted", [(9, 0.98, False), (10, 0.98, True), (10, 0.97, False)]
)
def test_check_anchors_refits_if_bpr_is_at_most_min_bpr(unmatched_count, min_bpr, is_refitted):
    wh = generate_matched_sizes(500)
    wh[:unmatched_count] = 300, 5
    anchors = run_check(wh, min_bpr=min_bpr)
    assert score_with_oracle(wh, anchors).bpr == 1 if is_refitted else torch.equal(anchors, COCO)


def test_check_anchors_with_force_replaces_only_worse_anchors(log):
    wh, model = generate_sizes(300, low=20, high=30), make_detector()
    anchors = run_check(wh, model=model, force=True)
    assert get_objective_value(score_with_oracle(wh, anchors)) > get_objective_value(score_with_oracle(wh, COCO))
    assert "proceeding with original anchors" not in log.text
    assert torch.equal(run_check(wh, model=model, force=True), anchors)
    assert "proceeding with original anchors" in log.text


def test_check_anchors_replaces_placeholders_that_match_every_label():
    wh = generate_sizes(200, low=5, high=12)
    assert score_with_oracle(wh, PLACEHOLDERS).bpr == 1
    assert score_with_oracle(wh, run_check(wh, model=make_detector(PLACEHOLDERS))).fitness > 0.75


def test_check_anchors_without_labels_keeps_anchors_and_rejects_placeholders(log):
    assert torch.equal(run_check([]), COCO)
    assert "no labels" in get_warnings(log)[0]
    with pytest.raises(ValueError, match="no labels"):
        run_check([], model=make_detector(PLACEHOLDERS))


@pytest.mark.parametrize("majority_count", [900, 100_000])
@pytest.mark.parametrize("rare_count, is_refitted", [(9, False), (10, True)])
def test_check_anchors_refits_for_an_unmatched_class_of_10_boxes(majority_count, rare_count, is_refitted):
    wh = np.vstack([generate_matched_sizes(majority_count), [[600, 8]] * rare_count])
    anchors = run_check(wh, [0] * majority_count + [1] * rare_count)
    assert score_with_oracle(wh[-900:], anchors).bpr == 1 if is_refitted else torch.equal(anchors, COCO)


def test_check_anchors_warns_of_a_class_that_no_anchor_can_match(log):
    wh = np.vstack([generate_matched_sizes(900), [[0.3, 0.3]] * 12])
    assert torch.equal(run_check(wh, [0] * 900 + [7] * 12), COCO)
    assert any("class 7 (0 of 12 boxes matched)" in warning for warning in get_warnings(log))


@pytest.mark.slow
def test_check_anchors_refits_the_same_real_datasets_as_yolov5(shared):
    for path in (shared / "boxes").glob("*.npz"):
        dataset, model = load_dataset(path), make_detector()
        check_anchors(dataset, model)
        ratios = get_pixel_sizes(dataset)[:, None] / COCO.view(9, 2)
        bpr = (torch.max(ratios, 1 / ratios).amax(2).amin(1) < 4).float().mean()
        assert torch.equal(get_pixel_anchors(model), COCO) == (bpr > 0.98), path.name


def test_check_anchors_does_not_trade_recall_for_fitness():
    wh = np.repeat([[12, 12], [40, 40], [500, 500]], [1500, 1500, 150], 0)
    assert score_with_oracle(wh, run_check(wh, model=make_detector([[[12, 12]], [[40, 40]]], (8, 16)))).bpr == 1
    assert (
        score_with_oracle(wh, run_check(wh, model=make_detector([[[22, 22]], [[400, 400]]], (8, 16)), force=True)).bpr
        == 1
    )


# Models


@pytest.mark.slow
@pytest.mark.parametrize("strides", [(8, 16, 32), (32, 16, 8), (16, 8, 32), (16, 32), (4, 8, 16, 32, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_check_anchors_updates_every_copy_in_stride_order(strides, dtype, device, log):
    model = make_detector(torch.full((len(strides), 2, 2), 60), strides, buffer=True).to(device, dtype)
    loss_anchors = model.model[-1].anchors
    anchors = run_check(THIN, model=model, device=device)
    assert model.model[-1].anchors is loss_anchors
    assert score_with_oracle(THIN, anchors[np.argmin(strides)]).bpr == 1
    assert anchors[np.argmin(strides)].prod(1).mean() < anchors[np.argmax(strides)].prod(1).mean()
    assert torch.equal(model.model[-1].anchor_grid.float().cpu().view_as(anchors), anchors)
    for other in torch.tensor(model.yaml["anchors"]).float().view_as(anchors), parse_logged_anchors(log):
        torch.testing.assert_close(other, anchors, rtol=6e-4, atol=0)
    assert f"on {device}" in log.text


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(9, 2), (3, 3, 2), (3, 1, 3, 1, 1, 2)])
@pytest.mark.parametrize("stride_attribute", ["stride", "strides", None])
def test_check_anchors_refits_a_model_with_only_anchor_grid(shape, stride_attribute, log):
    model = torch.nn.Module()
    model.register_buffer("anchor_grid", COCO.clone().view(shape))
    if stride_attribute:
        setattr(model, stride_attribute, [8, 16, 32])
    check_anchors(make_dataset(generate_matched_sizes(100)), model)
    assert torch.equal(model.anchor_grid, COCO.view(shape))
    check_anchors(make_dataset(THIN), model)
    is_one_layer = stride_attribute is None and len(shape) == 2
    torch.testing.assert_close(model.anchor_grid, run_check(THIN, plain=is_one_layer).view(shape))
    assert log.text.count("Assuming strides 8 16 32") == (2 if stride_attribute is None and not is_one_layer else 0)
    assert at.check_fit(make_dataset(THIN), model).good


def test_check_anchors_keeps_the_unit_of_a_head_in_pixels():
    model = make_detector(buffer=True)
    head = model.model[-1]
    head.anchors.copy_(COCO)
    check_anchors(make_dataset(COCO.view(9, 2).repeat(20, 1)), model)
    assert torch.equal(head.anchors, COCO)
    check_anchors(make_dataset(THIN), model)
    assert torch.equal(head.anchors, run_check(THIN))
    assert torch.equal(head.anchor_grid.view_as(COCO), head.anchors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        torch.nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"model": model}), "nms": torch.nn.Identity()}),
        lambda model: SimpleNamespace(module=SimpleNamespace(model=list(model.model))),
    ],
)
def test_check_anchors_refits_a_wrapped_model(wrap):
    model = make_detector()
    check_anchors(make_dataset(THIN), wrap(model))
    assert score_with_oracle(THIN, get_pixel_anchors(model)).bpr == 1


@pytest.mark.parametrize("wh", [[[35, 35]] * 20, []])
def test_check_anchors_restores_layers_that_an_old_trainer_rescaled(wh):
    model = make_detector(SIMILAR_SIZES)
    model.model[-1].anchors.copy_(model.model[-1].anchors.flip(0))
    assert torch.equal(run_check(wh, model=model), SIMILAR_SIZES)


def test_check_anchors_sets_an_inconsistent_anchor_grid_to_anchors():
    model = make_detector(buffer=True)
    model.model[-1].anchor_grid *= 4
    run_check(generate_matched_sizes(50), model=model)
    assert torch.equal(model.model[-1].anchor_grid.view(3, 3, 2), COCO)


def test_check_anchors_warns_of_passing_anchors_on_the_wrong_strides(log):
    assert torch.equal(run_check(generate_matched_sizes(50), model=make_detector(strides=(16, 8, 32))), COCO)
    assert "a finer stride has larger anchors" in get_warnings(log)[0]


def test_check_anchors_invalidates_cached_grids():
    model = make_detector()
    head = model.model[-1]
    head.grid, head.anchor_grid = ([torch.ones(1, 3, 4, 4, 2)] * 3 for _ in range(2))
    run_check(THIN, model=model)
    assert [grid.shape[2:4] for grid in head.grid + head.anchor_grid] == [()] * 6


@pytest.mark.parametrize("buffer", [False, True])
def test_check_anchors_updates_only_the_ema_copy_of_its_model(buffer):
    model = make_detector(buffer=buffer)
    ema = SimpleNamespace(ema=copy.deepcopy(model))
    check_anchors(make_dataset(THIN), make_detector())
    assert torch.equal(get_pixel_anchors(ema.ema), COCO)
    check_anchors(make_dataset(THIN), model)
    assert score_with_oracle(THIN, get_pixel_anchors(ema.ema)).bpr == 1
    torch.testing.assert_close(ema.ema.state_dict(), model.state_dict())


# Datasets and options


class TorchDataset(torch.utils.data.Dataset):
    """One 640 px image for each of the sizes `wh`."""

    def __init__(self, wh):
        self.sizes, self.read_count = wh, 0

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        self.read_count += 1
        return torch.zeros(()).expand(3, 640, 640), {"boxes": torch.tensor([[0.0, 0, *self.sizes[index]]])}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["path", "boxes", "tensor", "array", "list", "torch_dataset"])
def test_check_anchors_equals_fit_model_for_every_dataset_type(source, tmp_path):
    path = write_yolo(tmp_path, "".join(f"0 .5 .5 {w / 640} {h / 480}\n" for w, h in THIN))
    dataset = {
        "path": path,
        "boxes": at.load_boxes(path),
        "tensor": torch.from_numpy(THIN),
        "array": THIN,
        "list": THIN.tolist(),
        "torch_dataset": TorchDataset(THIN),
    }[source]
    model = make_detector()
    check_anchors(dataset, model)
    assert source != "torch_dataset" or dataset.read_count == len(THIN)
    torch.testing.assert_close(get_pixel_anchors(model), at.fit_model(dataset, make_detector()).anchors)
    assert score_with_oracle(THIN, get_pixel_anchors(model)).bpr == 1


def test_check_anchors_fits_for_the_augmentation_of_the_dataset():
    dataset, model = make_dataset(THIN), make_detector()
    dataset.hyp = {"scale": 0.9}
    check_anchors(dataset, model)
    torch.testing.assert_close(get_pixel_anchors(model), at.fit_model(dataset, hyp=dataset.hyp).anchors)
    assert not torch.equal(get_pixel_anchors(model), run_check(THIN))


@pytest.mark.parametrize("name", ["small", "balanced"])
def test_check_anchors_accepts_weights_by_name(name):
    wh, cls = [*THIN, *generate_matched_sizes(400)], [1] * len(THIN) + [0] * 400
    boxes = at.load_boxes(make_dataset(wh, cls))
    weights = at.small_object_weights(boxes.wh) if name == "small" else at.class_balanced_weights(boxes.cls)
    anchors = run_check(wh, cls, weights=name)
    assert torch.equal(anchors, run_check(wh, cls, weights=weights))
    assert not torch.equal(anchors, run_check(wh, cls))


@pytest.mark.parametrize("side", [np.nan, np.inf, -5, 0])
def test_check_anchors_skips_and_counts_an_invalid_label(side, log):
    assert torch.equal(run_check([*THIN, (side, 20)]), run_check(THIN))
    assert "skipped 1 of 61 labels" in get_warnings(log)[0]


@pytest.mark.parametrize(
    "message, arguments",
    [
        ("^thr ", {"thr": 1}),
        ("^imgsz ", {"imgsz": 0}),
        ("^min_bpr ", {"min_bpr": 98}),
        ("^weights ", {"weights": "large"}),
        ("^weights ", {"weights": [1, 2]}),
        ("^scales ", {"scales": (320, 960)}),
        ("^model ", {"model": torch.nn.Linear(2, 2)}),
        ("^dataset.labels", {"dataset": SimpleNamespace(shapes=[(640, 640)], labels=[np.full((4, 5), 200.0)])}),
        ("^dataset.shapes", {"dataset": SimpleNamespace(shapes=[640], labels=[np.ones((4, 5))])}),
        ("^dataset.labels", {"dataset": SimpleNamespace(shapes=[(640, 640)], labels=[np.ones((4, 4))])}),
    ],
)
def test_check_anchors_rejects_an_invalid_argument_before_writing(message, arguments):
    model = make_detector()
    with pytest.raises(ValueError, match=message):
        check_anchors(**{"dataset": make_dataset(THIN), "model": model, **arguments})
    assert torch.equal(get_pixel_anchors(model), COCO)


@pytest.mark.parametrize("stage", ["search", "write"])
def test_check_anchors_leaves_the_model_unchanged_after_keyboard_interrupt(stage, monkeypatch):
    model, write_state, calls = make_detector(buffer=True), Head._write_state, []
    expected = copy.deepcopy(model)

    def interrupt_once(*args, **kwargs):
        calls.append(stage == "write" and write_state(*args))
        if len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(
        *((autoanchor, "refit_anchors") if stage == "search" else (Head, "_write_state")), interrupt_once
    )
    with pytest.raises(KeyboardInterrupt):
        run_check(THIN, model=model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert model.yaml == expected.yaml


# Advice


def test_check_anchors_reports_unresolved_labels_but_not_a_loose_fit(log):
    assert torch.equal(run_check(generate_sizes(300, low=20, high=24) * torch.tensor([1, 3])), COCO)
    assert "whose stride is at most" not in log.text
    assert torch.equal(run_check([[14, 150]] * 20), COCO)
    assert "whose stride is at most" in log.text


def test_check_anchors_counts_labels_under_3_pixels(log):
    run_check([*generate_matched_sizes(20), (2.99, 9), (3.01, 9)])
    assert "Extremely small objects found: 1 of 22 labels are <3 pixels" in get_warnings(log)[0]


@pytest.mark.parametrize("dropped_count, is_good_fit", [(10, True), (11, False)])
def test_check_anchors_reports_no_good_fit_if_over_10_percent_are_dropped(dropped_count, is_good_fit, log):
    run_check(
        [*generate_matched_sizes(100 - dropped_count), *[(1.5, 1.5)] * dropped_count], min_bpr=0.5, cls=range(100)
    )
    assert ("good fit" in log.messages[1]) == is_good_fit
    assert any("augmentation drops" in warning for warning in get_warnings(log)) != is_good_fit


@pytest.mark.parametrize("is_refitted", [False, True])
@pytest.mark.parametrize(
    "owner, name, replacement",
    [
        (FitMetrics, "dropped", property(raise_error)),
        (autoanchor, "list_quick_findings", raise_error),
        (Evaluation, "list_unmet_criteria", raise_error),
        (Evaluation, "training_bpr", property(raise_error)),
    ],
)
def test_check_anchors_logs_an_error_in_the_advice(owner, name, replacement, is_refitted, monkeypatch, log):
    wh = THIN if is_refitted else generate_matched_sizes(100)
    monkeypatch.setattr(owner, name, replacement)
    anchors = run_check(wh)
    assert score_with_oracle(wh, anchors).bpr == 1
    torch.testing.assert_close(parse_logged_anchors(log), anchors)
    if is_refitted or owner is not Evaluation:  # a passing check needs neither of its two values
        assert any("ZeroDivisionError" in warning for warning in get_warnings(log))
    log.clear()


# The run's directory


@pytest.mark.slow
@pytest.mark.parametrize("initial", [COCO, PLACEHOLDERS])
@pytest.mark.parametrize("plots", [False, True])
def test_check_anchors_saves_a_refit_to_the_run_directory(initial, plots, tmp_path):
    model = make_detector(initial, strides=(16, 8, 32))
    run_check_in_trainer(THIN, model, tmp_path, plots)
    torch.testing.assert_close(at.read_anchors(tmp_path / "anchors.yaml").anchors, get_pixel_anchors(model))
    assert at.read_anchors(tmp_path / "anchors.yaml").strides.tolist() == [16, 8, 32]
    assert (tmp_path / "anchors.png").exists() == plots
    if plots:
        with Image.open(tmp_path / "anchors.png") as image:
            image.verify()


@pytest.mark.slow
def test_check_anchors_saves_passing_anchors_and_plots_them_only_over_an_earlier_plot(tmp_path):
    run_check_in_trainer(generate_matched_sizes(50), make_detector(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["anchors.yaml"]
    assert torch.equal(at.read_anchors(tmp_path / "anchors.yaml").anchors, COCO)
    write_file(tmp_path / "anchors.png")
    run_check_in_trainer(generate_matched_sizes(50), make_detector(), tmp_path)
    assert (tmp_path / "anchors.png").read_bytes().startswith(b"\x89PNG")


def test_check_anchors_under_evolve_saves_nothing_and_gives_no_advice_to_reuse_a_generation(tmp_path, log):
    dataset, model = make_dataset(THIN), make_detector(PLACEHOLDERS)
    dataset.hyp = {"anchors": 3}
    opt = SimpleNamespace(save_dir=str(tmp_path), evolve=300)
    check_anchors(dataset, model)
    assert score_with_oracle(THIN, get_pixel_anchors(model)).bpr == 1
    assert not list(tmp_path.iterdir())
    assert not re.search("paste|delete that key", log.text)
    opt.evolve = None
    check_anchors(dataset, model)
    assert "delete that key" in log.text


def test_check_anchors_takes_multi_scale_from_the_trainer(tmp_path):
    model = make_detector()
    run_check_in_trainer(THIN, model, tmp_path, plots=False, multi_scale=True)
    assert torch.equal(get_pixel_anchors(model), run_check(THIN, scales=(0.5, 1.5)))
    assert not torch.equal(get_pixel_anchors(model), run_check(THIN))


def test_check_anchors_saves_nothing_outside_a_trainer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, save_dir = make_detector(), tmp_path
    check_anchors(make_dataset(THIN), model)
    assert not list(save_dir.iterdir())


def test_check_anchors_saves_only_the_yaml_without_matplotlib(tmp_path, monkeypatch, log):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    run_check_in_trainer(THIN, make_detector(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["anchors.yaml"]
    assert not any("not saved" in warning for warning in get_warnings(log))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["anchors.yaml", "anchors.png"])
def test_check_anchors_warns_if_a_file_cannot_be_saved(name, tmp_path, log):
    (tmp_path / name).mkdir()
    model = make_detector()
    run_check_in_trainer(THIN, model, tmp_path)
    assert score_with_oracle(THIN, get_pixel_anchors(model)).bpr == 1
    assert "not saved" in get_warnings(log)[-1]


# kmean_anchors


@pytest.mark.parametrize(
    "wh",
    [[[6, 6]] * 50, [[w, 8] for w in range(100, 501, 5)], *(generate_sizes(count, count) for count in range(1, 9))],
)
def test_kmean_anchors_matches_few_identical_or_collinear_labels(wh):
    anchors = kmean_anchors(make_dataset(wh))
    assert (anchors.shape, anchors.dtype) == ((9, 2), np.float32)
    assert score_with_oracle(wh, anchors).bpr == 1
    assert score_with_oracle(wh, anchors).fitness > 0.9


@pytest.mark.parametrize("options", [{}, {"metric": "iou"}, {"weights": np.arange(300)}, {"scales": (0.5, 1.5)}])
def test_kmean_anchors_without_strides_equals_fit_anchors(options):
    wh = generate_sizes(300)
    assert np.array_equal(kmean_anchors(wh, **options), at.fit_anchors(wh, **options).anchors)


@pytest.mark.parametrize(
    "n, strides, shape", [(9, None, (3, 3, 2)), (4, None, (1, 4, 2)), (8, (32, 16, 8, 4), (4, 2, 2))]
)
def test_kmean_anchors_logs_its_result_as_yaml(n, strides, shape, log):
    anchors = torch.from_numpy(kmean_anchors(generate_sizes(300), n, strides=strides))
    torch.testing.assert_close(parse_logged_anchors(log), anchors.view(shape), rtol=6e-4, atol=0)
    assert re.findall(r"# stride (\d+)", log.text) == list(map(str, strides or ()))


def test_kmean_anchors_reads_a_data_yaml(tmp_path, log):
    data = write_yolo(tmp_path, "0 .5 .5 .1 .2\n0 .5 .5 .5 .5")
    for anchors in kmean_anchors(data, 2), kmean_anchors(path=str(data), n=2, gen=0):
        np.testing.assert_allclose(anchors, [[64, 96], [320, 240]], rtol=1e-3)
    assert "thr=0.25: 1.0000 best possible recall" in log.text


def test_kmean_anchors_accepts_labels_with_extra_columns_or_as_tensors():
    dataset, expected = make_dataset(THIN), kmean_anchors(make_dataset(THIN))
    dataset.labels[0] = np.pad(dataset.labels[0], ((0, 0), (0, 10)), constant_values=-1)
    dataset.labels[1] = torch.from_numpy(dataset.labels[1])
    assert np.array_equal(kmean_anchors(dataset), expected)


def test_kmean_anchors_fits_rotated_labels_by_long_and_short_side():
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [15, 200]  # 30 x 400 in an image of 1280
    rotations = [np.array([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]]) for a in np.linspace(0, 3, 20)]
    rows = np.array([[0, *(corners @ rotation + 500).ravel()] for rotation in rotations])
    anchors = kmean_anchors(SimpleNamespace(labels=[rows], shapes=[(1280, 960)]), 1)
    np.testing.assert_allclose(anchors, [[200, 15]], rtol=1e-3)


@pytest.mark.parametrize(
    "error, arguments",
    [
        (TypeError, {}),
        (TypeError, {"dataset": THIN, "path": "data.yaml"}),
        (ValueError, {"dataset": "absent.yaml", "n": 8, "strides": (8, 16, 32)}),
        (ValueError, {"dataset": "absent.yaml", "metric": "giou"}),
    ],
)
def test_kmean_anchors_rejects_invalid_arguments_before_reading(error, arguments):
    with pytest.raises(error):
        kmean_anchors(**arguments)


# check_anchor_order


@pytest.mark.parametrize("buffer", [False, True])
def test_check_anchor_order_sorts_the_layers_of_an_unbuilt_head(buffer):
    for anchors in COCO, COCO.flip(0):
        head = SimpleNamespace(anchors=anchors.clone(), stride=torch.tensor([8.0, 16, 32]), anchor_grid=[])
        if buffer:
            head.anchor_grid = anchors.clone().view(3, 1, 3, 1, 1, 2)
        check_anchor_order(head)
        assert torch.equal(head.anchors, COCO)
        assert not buffer or torch.equal(head.anchor_grid.view(3, 3, 2), COCO)


@pytest.mark.parametrize("attributes, is_reversed", [({"onnx_dynamic": False}, True), ({"export": False}, False)])
def test_check_anchor_order_compares_single_anchors_before_v6_2(attributes, is_reversed):
    anchors = torch.tensor([[[30.0, 30], [10, 10]], [[90, 90], [20, 20]]])  # the mean rises, but the last is smaller
    head = SimpleNamespace(anchors=anchors.clone(), stride=torch.tensor([8.0, 16]), **attributes)
    check_anchor_order(head)
    assert torch.equal(head.anchors, anchors.flip(0) if is_reversed else anchors)


@pytest.mark.parametrize("buffer", [False, True])
def test_check_anchor_order_does_not_rescale_a_built_head(buffer):
    for expected in COCO, SIMILAR_SIZES:
        for anchors in expected, expected.flip(0):
            model = make_detector(anchors, buffer=buffer)
            check_anchor_order(model.model[-1])
            assert torch.equal(get_pixel_anchors(model), expected)
