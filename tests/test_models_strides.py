"""Inferring a model file's strides, and pairing layers with strides when reading and writing."""

import json

import pytest
import torch
import yaml

from autoanchor_torch import ModelAnchors, check_fit, fit_model, read_anchors, write_anchors
from autoanchor_torch.models.io import as_model
from autoanchor_torch.models.strides import MAX_CONNECTIONS
from benchmarks import hosts
from benchmarks.common import make_detector
from tests.helpers import write_file

DOWN = [-1, 1, "Conv", [8, 3, 2]]
IDENTITY = [-1, 1, "nn.Identity", []]
UP = [-1, 1, "nn.Upsample", ["None", 2, "nearest"]]
UNKNOWN = [-1, 1, "Unknown", [16]]
UNSORTED = [8, 16, 32, 4]


def write_model(directory, stem=IDENTITY, neck=IDENTITY, down=DOWN, inputs=(3, 8, 5), head="Detect", anchors=3):
    """Rows 2 to 5 have strides 4, 8, 16 and 32 if `stem` and `neck` keep the size. Row 8 concatenates 4 and 7."""
    config = {
        "anchors": anchors,
        "backbone": [stem, down, down, down, down, down],
        "head": [neck, UP, [[-1, 4], 1, "Concat", [1]], [inputs, 1, head, ["nc", "anchors"]]],
    }
    return write_file(directory / "model.yaml", json.dumps(config))


def read_strides(path, layers=None):
    strides = read_anchors(path, layers).strides
    return None if strides is None else strides.tolist()


def make_layers(strides):
    return [[[stride, 2 * stride]] for stride in strides]


def read_rows(path):
    return [[row] for row in yaml.safe_load(path.read_text())["anchors"]]


@pytest.mark.parametrize(
    "module, arguments, factor",
    [
        ("Focus", [8, 3], 2),
        ("Conv", [8], 1),
        ("CrossConv", [8], 1),
        ("CrossConv", [8, 3, 2], 2),
        ("MP", [], 2),
        ("nn.MaxPool2d", [2], 2),
        ("nn.MaxPool2d", [3, 1, 1], 1),
        ("Expand", [2], 0.5),
        ("StemBlock", [8, 3, 2], 4),
        ("C3STR", [8, False], 1),
        ("CoordAtt", [8], 1),
        ("BottleneckX", [8, 1], 1),
        ("BottleneckX", [8, 2], None),
        ("GhostBottleneck", [16, 48, 3, 2], None),  # a fork's argument order
        ("Conv", [8, 3, [1, 2]], None),
        ("Conv", [8, 3, [2, 2]], 2),
        ("BottleneckX", [8, [2, 2]], None),
        ("nn.Conv2d", [8, 1], 1),
        ("nn.Conv2d", [8, 8, 1, 1], 1),
        ("nn.Conv2d", [8, 8, 2, 2], 2),
        ("Unknown", [8], None),
    ],
)
def test_read_anchors_applies_the_stride_factor_of_a_module(tmp_path, module, arguments, factor):
    expected = factor and [8 * factor, 16 * factor, 32 * factor]
    assert read_strides(write_model(tmp_path, stem=[-1, 1, module, arguments])) == expected


@pytest.mark.parametrize(
    "rows, expected",
    [
        ({"neck": UNKNOWN, "inputs": [3, 7, 6]}, [8, 16, 32]),
        ({"neck": [[5, 4], 1, "Fusion", []], "inputs": [3, 7, 6]}, [8, 16, 32]),
        ({"neck": DOWN}, None),  # contradicts the Concat
        ({"stem": UNKNOWN, "neck": [-1, 1, "Unknown", [8]]}, [8, 16, 32]),
        ({"stem": UNKNOWN, "neck": [-1, 1, "Unknown", [7]]}, None),  # not a channel count
        ({"stem": UNKNOWN, "neck": [-1, 1, "Unknown", [16, 1]]}, None),
        ({"down": UNKNOWN}, [8, 16, 32]),
        ({"stem": [-1, 2, "Unknown", [16]]}, [8, 16, 32]),
        ({"stem": [-1, 2, "Unknown", [16, 2]]}, None),
        ({"stem": [-1, 2, "Conv", [16, 3, 2]]}, None),
        ({"stem": [-1, 2, "Conv", [16, 3, [2, 2]]]}, None),
        ({"stem": [-1, 2, "Conv", [16, 3, 3]]}, None),
        ({"stem": [-1, 2, "Unknown", [16, "(2, 2)"]]}, None),
        ({"down": [-1, 1, "nn.Conv2d", [16, 16, 4, 2, 1]]}, [8, 16, 32]),  # yolov5's arguments
        ({"down": [-1, 1, "nn.Conv2d", [16, 4, 2, 1]]}, [8, 16, 32]),  # yolov7's
        ({"stem": [-1, 1, "nn.Conv2d", [3, 16, 2]]}, [8, 16, 32]),
        ({"stem": [-1, 1, "nn.ConvTranspose2d", [3, 16, 2, 1]]}, [8, 16, 32]),
        ({"stem": [-1, 1, "RepVGGBlock", [16, 3, 1]]}, [8, 16, 32]),
    ],
)
def test_read_anchors_solves_for_the_factors_of_unknown_modules(tmp_path, rows, expected):
    assert read_strides(write_model(tmp_path, **rows)) == expected


@pytest.mark.parametrize(
    "stem, inputs, expected",
    [
        (IDENTITY, [2, 3, 4], None),
        (IDENTITY, [2, 3, 5], [4, 8, 32]),
        (DOWN, [2, 3, 5], [8, 16, 64]),
        (DOWN, [3, 4, 5], None),
    ],
)
def test_read_anchors_accepts_assumed_factors_only_at_the_usual_scale(tmp_path, stem, inputs, expected):
    assert read_strides(write_model(tmp_path, stem=stem, down=UNKNOWN, inputs=inputs)) == expected


@pytest.mark.parametrize("inputs, expected", [([5, 6, 4, 8, 3, 3], [32, 16, 8]), ([2, 3, 4, 5], None)])
def test_read_anchors_groups_the_inputs_of_a_custom_head_by_stride(tmp_path, inputs, expected):
    assert read_strides(write_model(tmp_path, inputs=inputs, head="DecoupledDetect"), 3) == expected


@pytest.mark.parametrize("inputs", [[3, 4, 9], [3, 4, -11], [3, 4, "x"]])
def test_read_anchors_has_no_strides_for_an_invalid_index(tmp_path, inputs):
    assert read_strides(write_model(tmp_path, inputs=inputs)) is None


@pytest.mark.parametrize("excess, expected", [(0, [8, 16, 32]), (1, None)])
def test_read_anchors_limits_the_number_of_connections(tmp_path, excess, expected):
    neck = [[5] * (MAX_CONNECTIONS - 12 + excess), 1, "Concat", [1]]
    assert read_strides(write_model(tmp_path, neck=neck)) == expected


def test_read_anchors_infers_the_strides_of_yolov5s_model_files():
    directory = hosts.get_directory(hosts.RELEASES[0]) / "yolov5/models"
    if not directory.exists():
        pytest.skip("the trainers are not installed")
    expected = {"yolov5s": [8, 16, 32], "yolov3": [8, 16, 32], "yolov3-tiny": [16, 32], "yolov5-p2": [4, 8, 16, 32]}
    expected |= {"yolov5-p34": [8, 16], "yolov5s6": [8, 16, 32, 64], "yolov5s-ghost": [8, 16, 32]}
    assert {name: read_strides(next(directory.rglob(f"{name}.yaml"))) for name in expected} == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda path: read_anchors(path).as_built(),
        lambda path: check_fit([[20, 30]] * 9, path),
        lambda path: fit_model([[20, 30]] * 9, path),
        lambda path: write_anchors(path, make_layers([8, 16, 32])),
        lambda path: write_anchors(path, as_model(make_detector())),
        lambda path: write_anchors(make_detector(make_layers([8, 16, 32])), read_anchors(path)),
    ],
)
def test_unknown_strides_of_a_model_file_raise_where_order_matters(tmp_path, call):
    path = write_model(tmp_path, stem=UNKNOWN, anchors=[[1, 2], [3, 4], [5, 6]])
    with pytest.raises(ValueError, match="--strides"):
        call(path)
    assert read_rows(path) == [[[1, 2]], [[3, 4]], [[5, 6]]]


def test_as_built_has_default_strides_for_one_layer_or_without_a_head(tmp_path):
    assert read_anchors(write_model(tmp_path, stem=UNKNOWN, inputs=[5])).as_built().strides.tolist() == [8]
    path = write_file(tmp_path / "anchors.yaml", "anchors: [[30, 40], [1, 2]]")
    assert read_anchors(path).as_built().strides.tolist() == [16, 8]


@pytest.mark.parametrize("inputs, strides", [([3, 4, 5], [8, 16, 32]), ([5, 4, 3], [32, 16, 8])])
def test_as_built_reverses_rows_whose_sizes_oppose_the_strides(tmp_path, inputs, strides):
    path = write_model(tmp_path, inputs=inputs, anchors=[[32, 64], [16, 32], [8, 16]])
    assert read_anchors(path).as_built().anchors.tolist() == make_layers(strides)


@pytest.mark.parametrize("stem, strides", [(IDENTITY, None), (IDENTITY, sorted(UNSORTED)), (UNKNOWN, UNSORTED)])
def test_write_anchors_copies_each_layer_to_the_row_of_its_stride(tmp_path, stem, strides):
    torch.save({"model": make_detector(make_layers([32, 16, 8, 4]), [32, 16, 8, 4])}, tmp_path / "best.pt")
    path = write_model(tmp_path, stem=stem, inputs=[3, 4, 5, 2])
    write_anchors(path, read_anchors(tmp_path / "best.pt", strides=strides), strides=strides)
    assert read_rows(path) == make_layers(UNSORTED)


@pytest.mark.parametrize(
    "anchors, strides",
    [
        (make_layers(UNSORTED), None),
        (make_layers([4, 8, 16, 32]), [4, 8, 16, 32]),
        (ModelAnchors(torch.tensor(make_layers([4, 8, 16, 32]))), None),
        (ModelAnchors(torch.tensor(make_layers([32, 4, 8, 16])), torch.tensor([32.0, 4, 8, 16])), None),
    ],
)
def test_write_anchors_orders_layers_alike_for_a_file_and_a_built_model(tmp_path, anchors, strides):
    path, model = write_model(tmp_path, inputs=[3, 4, 5, 2]), make_detector(torch.ones(4, 1, 2), UNSORTED, buffer=True)
    write_anchors(path, anchors, strides=strides)
    write_anchors(model, anchors, strides=strides)
    assert read_rows(path) == as_model(model).anchors.tolist() == make_layers(UNSORTED)


@pytest.mark.parametrize("order", [[4, 8, 16, 32], [32, 16, 8, 4], UNSORTED])
@pytest.mark.parametrize(
    "listed, strides", [([4, 8, 16, 32], None), ([4, 8, 16, 32], "own"), ("own", "own"), ("own", None)]
)
@pytest.mark.parametrize("has_strides", [True, False])
def test_write_anchors_puts_each_layer_of_a_flat_list_on_its_stride(order, listed, strides, has_strides):
    def make_anchors(strides):  # not ascending by area within a layer
        return torch.tensor([[[2.0 * stride, 3 * stride], [stride, 2 * stride]] for stride in strides])

    head = torch.nn.Module()
    head.anchor_grid = make_anchors(order) + 1
    head.strides = order if has_strides else None
    write_anchors(head, make_anchors(order if listed == "own" else listed).view(-1, 2), strides=strides and order)
    assert torch.equal(head.anchor_grid, make_anchors(order))


def test_write_anchors_rejects_a_flat_list_in_an_unknown_order(tmp_path):
    path = write_model(tmp_path, anchors=[[1, 2], [3, 4], [5, 6]])
    anchors = torch.tensor(make_layers([32, 16, 8])).view(-1, 2)
    with pytest.raises(ValueError, match="pass the strides"):
        write_anchors(path, anchors)
    write_anchors(path, anchors, strides=[32, 16, 8])
    assert read_rows(path) == make_layers([8, 16, 32])


def test_as_built_assigns_default_strides_by_size_to_unsorted_layers():
    assert as_model(make_layers(UNSORTED)).as_built().strides.tolist() == [16, 32, 64, 8]


def test_write_anchors_rejects_anchors_for_other_strides(tmp_path):
    for target in write_model(tmp_path), make_detector():
        with pytest.raises(ValueError, match=r"has strides \[8, 16, 32\]"):
            write_anchors(target, as_model(make_detector(strides=(4, 8, 16))))


def test_as_model_keeps_each_layer_on_its_stride_unless_strides_differ(caplog):
    model = make_detector(make_layers([8, 16]), [8, 16])
    permuted = as_model(model, strides=[16, 8])
    assert (permuted.anchors.tolist(), permuted.strides.tolist(), caplog.text) == (make_layers([16, 8]), [16, 8], "")
    overridden = as_model(model, strides=[4, 8])
    assert (overridden.anchors.tolist(), overridden.strides.tolist()) == (make_layers([8, 16]), [4, 8])
    assert "overrides" in caplog.text
    with pytest.raises(ValueError, match="2 layers"):
        as_model(model, strides=[8])
