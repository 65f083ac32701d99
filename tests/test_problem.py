"""Every entry point builds the same problem from the same settings, wherever those are stated."""

import ast
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from matplotlib.text import Text

import autoanchor_torch as at
from autoanchor_torch.fitting.problem import build_problem
from benchmarks.common import make_detector
from tests.helpers import ROOT, generate_sizes, make_dataset, score_with_oracle, write_file, write_yolo
from tests.yolov5_fixtures import COCO, THIN, get_pixel_anchors


def draw_settings(seed):
    rng = np.random.default_rng(seed)
    hyp = {
        "anchor_t": float(rng.choice([2.91, 4, 5])),
        "scale": float(rng.choice([0.2, 0.9])),
        "degrees": seed % 3 * 10,
    }
    strides = [(8, 16, 32), (32, 16, 8), (4, 8, 16, 32)][rng.integers(3)]
    scales = (0.5, 1.5) if seed % 4 == 3 else None
    return hyp, strides, int(rng.choice([320, 640, 1280])), seed % 4 == 1, scales


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_entry_points_give_the_same_anchors_and_scores(seed, tmp_path, run):
    hyp, strides, size, rect, scales = draw_settings(seed)
    n = 3 * len(strides)
    # These fractions are exact in float32, so a file and an array give the same pixels.
    rows = np.random.default_rng(seed).integers(8, 200, (150, 5)) / 1024
    rows[:, 0], rows[:, 1:3] = 0, 4 * rows[:, 1:3] / 2 + 0.25
    data = write_yolo(tmp_path, "".join("0 {} {} {} {}\n".format(*row[1:]) for row in rows))
    dataset = make_dataset([])
    vars(dataset).update(labels=[rows.astype("f")], shapes=np.array([[640, 480]]), hyp=hyp, rect=rect, img_size=size)
    boxes = at.load_boxes(data, 416)
    placeholders = torch.zeros(len(strides), 3, 2)
    options = {"hyp": hyp, "img_size": size, "rect": rect, "scales": scales, "strides": strides}

    expected = at.fit_model(boxes, seed=seed, **options)
    oracle = score_with_oracle(rows[:, 3:] * [size, 0.75 * size], expected.anchors, hyp["anchor_t"])
    assert (float(expected.bpr), float(expected.fitness)) == pytest.approx((oracle.bpr, oracle.fitness), abs=1e-5)

    hooked, with_hyp = make_detector(placeholders, strides), make_detector(placeholders, strides)
    at.check_anchors(dataset, hooked, seed=seed, scales=scales)
    with_hyp.hyp = hyp
    torch.save({"model": with_hyp, "opt": {"imgsz": size}}, tmp_path / "best.pt")
    flags = ["--seed", seed, "--format", "json"]
    flags += ["--rect"] if rect else []
    flags += ["--multi-scale", size // 2, size * 3 // 2] if scales else []
    stated = [
        "--hyp",
        write_file(tmp_path / "hyp.yaml", yaml.safe_dump(hyp)),
        "--img-size",
        size,
        "--strides",
        *strides,
    ]
    fits = [
        at.fit_model(dataset, strides=strides, seed=seed, scales=scales).to_dict(),
        at.fit_model(boxes, with_hyp, img_size=size, rect=rect, seed=seed, scales=scales).to_dict(),
        at.fit_model(data, tmp_path / "best.pt", rect=rect, seed=seed, scales=scales).to_dict(),
        json.loads(run("fit", data, *stated, *flags).out),
        json.loads(run("fit", data, "--model", tmp_path / "best.pt", *flags).out),
    ]
    by_layer = at.fit_by_layer(dataset, strides, seed=seed, scales=scales)
    (row,) = at.sweep_anchors(boxes, [n], seed=seed, **options)
    (command_row,) = json.loads(run("sweep", data, "-n", n, "--sizes", size, *stated, *flags).out)
    for anchors in (
        get_pixel_anchors(hooked),
        at.kmean_anchors(dataset, n, strides=strides, seed=seed, scales=scales),
        by_layer.anchors,
        *(fit["anchors"] for fit in [*fits[-2:], command_row]),
        row.anchors,
    ):
        np.testing.assert_allclose(np.ravel(np.asarray(anchors)), expected.anchors.numpy().ravel(), rtol=1e-5)

    at.write_anchors(with_hyp, expected.anchors)
    torch.save({"model": with_hyp, "opt": {"imgsz": size}}, tmp_path / "best.pt")
    reports = [
        at.check_fit(dataset, hooked, scales=scales).to_dict(),
        at.check_fit(boxes, expected.anchors, **options).to_dict(),
        json.loads(run("check", data, "--model", tmp_path / "best.pt", *flags[2:]).out),
    ]
    for result in fits + reports:
        for name in "bpr", "fitness", "resolved", "training_bpr":
            assert result[name] == pytest.approx(expected.to_dict()[name], abs=1e-4)
    if scales is None:  # otherwise these two average their scores over the scales
        assert [float(by_layer.fitness), row.fitness] == pytest.approx([oracle.fitness] * 2, abs=1e-5)


def test_build_problem_prefers_an_argument_then_the_dataset_then_the_model():
    dataset = make_dataset([[64, 32]])
    model = at.ModelAnchors(COCO, img_size=(160, 160), hyp={"anchor_t": 2, "scale": 0.1, "shear": 1})

    def get_settings(**options):
        problem = build_problem(dataset, model, **options)
        return (
            problem.rule.thr,
            problem.hyp.scale,
            problem.hyp.shear,
            problem.hyp.mosaic,
            round(float(problem.max_label[0])),
        )

    assert get_settings() == (2, 0.1, 1, 1, 16)
    vars(dataset).update(hyp={"anchor_t": 3, "scale": 0.2}, img_size=320, rect=True)
    assert get_settings() == (3, 0.2, 1, 0, 32)
    assert get_settings(hyp={"anchor_t": 5}, img_size=1280, rect=False) == (5, 0.2, 1, 1, 128)
    assert get_settings(hyp={"anchor_t": 5}, thr=6)[0] == 6


def test_build_problem_keeps_the_settings_of_a_composed_or_pickled_dataset():
    dataset = make_dataset([[64, 32]] * 9)
    vars(dataset).update(hyp={"anchor_t": 3}, img_size=1280, mosaic=False)
    pickled = pickle.loads(pickle.dumps(at.load_boxes(dataset, 1280)))
    for source in torch.utils.data.Subset(dataset, [1]), pickled:
        problem = build_problem(source)
        assert (problem.rule.thr, problem.hyp.mosaic, problem.boxes.input_size) == (3, 0, (1280, 1280))
    dataset.augment = False
    assert build_problem(dataset, hyp={"mosaic": 1}).hyp.mosaic == 1


@pytest.mark.slow
def test_evolve_anchors_and_plot_anchors_use_the_threshold_of_the_model():
    model, wh = make_detector(), generate_sizes(300)
    model.hyp = {"anchor_t": 2}
    fit = at.evolve_anchors(wh, model)
    assert float(fit.bpr) == pytest.approx(score_with_oracle(wh, fit.anchors, 2).bpr)
    texts = [text.get_text() for text in at.plot_anchors(wh, model).findobj(Text)]
    assert any(f"{score_with_oracle(wh, COCO, 2).bpr:.4f}" in text for text in texts)


@pytest.mark.parametrize("strides", [(8, 16, 32), (32, 16, 8), (8, 16, 32, 4)])
def test_check_fit_splits_the_result_of_kmean_anchors_among_its_strides(strides):
    anchors = at.kmean_anchors(THIN, 3 * len(strides), strides=strides)
    report = at.check_fit(THIN, anchors, strides=strides).to_dict()
    np.testing.assert_allclose(np.reshape(report["anchors"], (-1, 2)), anchors, rtol=1e-5)


def test_check_anchors_given_only_the_head_updates_the_ema_model():
    model = make_detector()
    ema = SimpleNamespace(ema=make_detector())
    at.check_anchors(THIN, model.model[-1])
    assert torch.equal(get_pixel_anchors(ema.ema), at.fit_model(THIN).anchors)


def test_write_anchors_keeps_pixels_in_a_head_with_a_list_as_anchor_grid():
    head = torch.nn.Module()
    head.register_buffer("anchors", COCO.clone())
    head.stride, head.anchor_grid = torch.tensor([8.0, 16, 32]), [torch.zeros(1)] * 3
    at.write_anchors(head, COCO / 10)
    assert torch.equal(head.anchors, COCO / 10)
    assert torch.equal(at.read_anchors(head).anchors, COCO / 10)


@pytest.mark.parametrize("value", [None, False])
def test_build_problem_ignores_the_attributes_of_a_plain_torch_dataset(value):
    class Detection(torch.utils.data.Dataset):
        augment = mosaic = value
        hyp = {"scale": 0}  # noqa: RUF012
        img_size = 32

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return torch.zeros(3, 640, 640), {"boxes": torch.tensor([[0.0, 0, 60, 14]])}

    problem = build_problem(Detection())
    assert (problem.hyp, problem.boxes.input_size) == (build_problem(THIN).hyp, (640, 640))


@pytest.mark.parametrize(
    "name, call",
    [
        ("boxes", lambda: at.fit_model([[1, 2, 3]])),
        ("model", lambda: at.fit_model(THIN, [1, 2, 3])),
        ("anchors", lambda: at.check_fit(THIN, [1, 2, 3])),
        ("dataset", lambda: at.kmean_anchors([[1, 2, 3]])),
        ("hyp", lambda: at.fit_model(THIN, hyp=5)),
        ("layers", lambda: at.fit_model(THIN, layers=200)),
        ("counts", lambda: at.sweep_anchors(THIN, [0])),
        ("per_layer", lambda: at.fit_by_layer(THIN, (8, 16, 32), per_layer=200)),
    ],
)
def test_errors_name_the_parameter_of_the_caller(name, call):
    with pytest.raises(ValueError, match=f"^{name} "):
        call()


def test_evolve_anchors_accepts_weights_by_name():
    expected = at.evolve_anchors(THIN, COCO[0], weights=at.small_object_weights(THIN)).anchors
    assert torch.equal(at.evolve_anchors(THIN, COCO[0], weights="small").anchors, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_results_do_not_depend_on_the_default_device_or_dtype(dtype, tmp_path):
    dataset = make_dataset(generate_sizes(300), np.arange(300) % 4)
    dataset.hyp = {"degrees": 10, "anchor_t": 5}
    path = write_file(tmp_path / "model.yaml", at.format_anchors(COCO))

    def compute_results(model):
        at.check_anchors(dataset, model, force=True)
        fits = (
            at.fit_model(dataset, path),
            at.fit_model(dataset, metric="iou", strides=[8, 16]),
            at.fit_anchors(THIN.tolist(), weights=list(range(1, 61))),
        )
        return [*map(repr, fits), at.check_fit(dataset, model).to_dict(), at.sweep_anchors(dataset, [6])]

    expected, model = compute_results(make_detector()), make_detector()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            assert compute_results(model) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_package_names_the_device_of_every_new_tensor():
    factories = {
        "tensor",
        "as_tensor",
        "zeros",
        "ones",
        "empty",
        "full",
        "arange",
        "linspace",
        "logspace",
        "rand",
        "eye",
    }
    unnamed = [
        f"{path.name}:{node.lineno}"
        for path in (ROOT / "autoanchor_torch").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in {f"torch.{name}" for name in factories}
        and "device" not in {keyword.arg for keyword in node.keywords}
    ]
    assert not unnamed
