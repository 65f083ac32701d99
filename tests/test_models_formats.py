"""Each output format, read back as its consumer reads it."""

import json
import shutil
import subprocess
from datetime import timedelta

import numpy as np
import pytest
import torch
import yaml

from autoanchor_torch._constants import ANCHOR_FORMATS
from autoanchor_torch.models.anchors import DarknetHeads, ModelAnchors
from autoanchor_torch.models.formats import format_anchors, round_anchors
from tests.helpers import run_python, write_file

FINE, MIDDLE, COARSE = [[2.5, 3], [4, 5], [6, 7]], [[20, 30], [40, 50], [60, 70.25]], [[100, 200], [300, 150], [9, 500]]
LAYERS, STRIDES = [FINE, MIDDLE, COARSE], [8, 16, 32]
DESCENDING = ModelAnchors(torch.tensor(LAYERS[::-1]), torch.tensor([32.0, 16, 8]), img_size=(640, 352))
NEW = [[[2.5, 3], [4, 5]], [[60, 70.25], [80, 90]]]
TABLE = torch.tensor(FINE + MIDDLE)
UNEVEN = DarknetHeads(TABLE, ((3, 4, 5), (2, 3)), (32.0, 16.0), (416, 416)).as_model()
REGION = DarknetHeads(TABLE[3:5], ((0, 1),), (32.0,), (416, 416), region=True).as_model()


@pytest.mark.parametrize("format", ANCHOR_FORMATS)
def test_format_anchors_accepts_a_model_or_arrays_and_rounds_on_request(format):
    assert format_anchors(DESCENDING, format) == format_anchors(LAYERS[::-1], format, STRIDES[::-1], img_size=640)
    assert ("70.25" in format_anchors(DESCENDING, format)) == (format != "hailo")
    assert "." not in format_anchors(DESCENDING, format, integers=True)


def test_format_names_import_without_torch():
    code = "import sys, autoanchor_torch._constants; print('torch' in sys.modules)"
    assert run_python("-c", code).strip() == "False"


def test_format_anchors_orders_a_model_file_as_the_trainer_builds_it():
    model = ModelAnchors(torch.tensor(LAYERS[::-1]), torch.tensor([8.0, 16, 32]), unbuilt=True)
    assert yaml.safe_load(format_anchors(model))["anchors"][0] == [2.5, 3, 4, 5, 6, 7]


def test_format_anchors_labels_darknet_masks_by_stride():
    assert format_anchors(UNEVEN, "darknet").splitlines() == [
        "anchors = 2.5,3, 4,5, 6,7, 20,30, 40,50, 60,70.25",
        "num = 6",
        "# stride 32: mask = 3,4,5",
        "# stride 16: mask = 2,3",
    ]
    assert format_anchors(LAYERS, "darknet").endswith("# layer 2: mask = 6,7,8")


def test_format_anchors_converts_to_grid_units():
    expected = "anchors = 0.625,0.9375, 1.25,1.5625\nnum = 2"
    assert format_anchors(REGION, "darknet") == format_anchors(MIDDLE[:2], "darknet", cells=32) == expected
    assert json.loads(format_anchors(REGION, "json")) == {"anchors": [MIDDLE[:2]], "strides": [32]}
    assert json.loads(format_anchors(REGION, "json", cells=10))["anchors"] == [[[2, 3], [4, 5]]]


def test_format_anchors_does_not_pad_uneven_masks():
    assert json.loads(format_anchors(UNEVEN, "json"))["anchors"] == [MIDDLE, [[6, 7], [20, 30]]]


def test_format_anchors_writes_one_rknn_value_per_line_in_model_order(log):
    numbers = list(map(float, format_anchors(DESCENDING, "rknn").split("\n")))
    assert np.reshape(numbers, (3, 3, 2)).tolist() == LAYERS[::-1]
    assert not log.text
    format_anchors(LAYERS[:2], "rknn")
    assert "assume 3 layers" in log.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
@pytest.mark.parametrize("format, name", [("rknn", "anchor"), ("c", "anchors")])
def test_format_anchors_writes_integer_arrays_that_compile(tmp_path, format, name):
    source = (
        format_anchors(LAYERS, format, integers=True) + f"\nint main() {{ const int *p = {name}[1]; return p[5]; }}"
    )
    subprocess.run(["c++", write_file(tmp_path / "a.cc", source), "-o", tmp_path / "a"], check=True)
    assert subprocess.run([tmp_path / "a"]).returncode == 70


def test_format_anchors_sorts_hailo_decoders_by_stride():
    decoders = json.loads(format_anchors(DESCENDING, "hailo"))["bbox_decoders"]
    assert [decoder["stride"] for decoder in decoders] == STRIDES
    assert decoders[0] == {"name": "bbox_decoder8", "w": [2, 4, 6], "h": [3, 5, 7], "stride": 8, "encoded_layer": ""}


@pytest.mark.parametrize("side, expected, is_logged", [(2.9, 3, False), (2.8, 3, True), (0.3, 1, True), (9, 9, False)])
def test_format_anchors_rounds_for_hailo_and_warns_above_five_percent(log, side, expected, is_logged):
    (decoder,) = json.loads(format_anchors([[side, 100.4]], "hailo", [8]))["bbox_decoders"]
    assert repr((decoder["w"], decoder["h"])) == repr(([expected], [100]))
    assert ("Hailo stores anchors as integers" in log.text) == is_logged


def test_format_anchors_gives_mmyolos_head_module_the_shape_of_the_anchors():
    config = {}
    exec(format_anchors(NEW, "mmyolo", [4, 8]), config)
    assert config["model"]["bbox_head"]["head_module"] == {"num_base_priors": 2, "featmap_strides": [4, 8]}


def test_format_anchors_names_depthai_masks_by_grid_width():
    config = json.loads(format_anchors(DESCENDING, "depthai"))
    pairs = np.reshape(config["anchors"], (-1, 2))
    layers = {side: pairs[mask].tolist() for side, mask in config["anchor_masks"].items()}
    assert layers == {"side80": FINE, "side40": MIDDLE, "side20": COARSE}
    assert json.loads(format_anchors(UNEVEN, "depthai"))["anchor_masks"] == {"side26": [2, 3], "side13": [3, 4, 5]}
    for img_size in 320, (320, 416), np.array([320, 416]):
        assert "side10" in format_anchors(UNEVEN, "depthai", img_size=img_size)


def test_format_anchors_writes_an_mmyolo_config_sorted_by_stride():
    config = {}
    exec(format_anchors(DESCENDING, "mmyolo"), config)
    sizes = [list(map(tuple, layer)) for layer in LAYERS]
    assert config["model"]["bbox_head"]["prior_generator"] == {"base_sizes": sizes, "strides": STRIDES}


@pytest.mark.parametrize(
    "anchors, format, options, message",
    [
        (LAYERS, "ncnn", {}, "must be one of yaml, json"),
        *((LAYERS, format, {}, "--strides") for format in ("hailo", "depthai", "depthai3", "mmyolo")),
        *((UNEVEN, format, {}, "as many anchors") for format in ("yaml", "c", "rknn", "mmyolo")),
        (LAYERS, "c", {"strides": [8, 16]}, "2 numbers"),
        (LAYERS, "depthai", {"strides": STRIDES}, "--img-size"),
        (DESCENDING, "depthai", {"img_size": 600}, "divide the input's width"),
        (DESCENDING, "depthai", {"img_size": -640}, "img_size"),
        (DESCENDING, "depthai", {"strides": [16, 8, 8]}, "must differ"),
        (LAYERS, "rknn", {"cells": 32}, "takes pixels"),
        (LAYERS, "c", {"cells": 0}, "cells"),
        (REGION, "darknet", {"integers": True}, "need their fractions"),
    ],
)
def test_format_anchors_rejects_what_a_format_cannot_represent(anchors, format, options, message):
    with pytest.raises(ValueError, match=message):
        format_anchors(anchors, format, **options)


def test_round_anchors_reports_the_largest_change():
    rounded, cost = round_anchors([[2.4, 3.6], [100.2, 50]])
    assert rounded.tolist() == [[2, 4], [100, 50]]
    assert "16.67%" in cost
    assert f"{2 * 3.6 / (2 * 4 + 2.4 * 3.6 - 2 * 3.6):.3f}" in cost
    assert round_anchors([[0.2, 7]]).anchors.tolist() == [[1, 7]]
    assert "nothing" in round_anchors(REGION).cost


def test_format_anchors_writes_yaml_json_and_darknet():
    assert yaml.safe_load(format_anchors(NEW, strides=[8, 16])) == {"anchors": [[2.5, 3, 4, 5], [60, 70.25, 80, 90]]}
    assert json.loads(format_anchors(NEW, "json"))["anchors"] == NEW
    assert format_anchors(NEW, "darknet").splitlines()[:2] == ["anchors = 2.5,3, 4,5, 60,70.25, 80,90", "num = 4"]


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_format_anchors_writes_a_c_array_that_compiles(tmp_path):
    source = format_anchors(NEW, "c", [8, 16]) + "\nint main(void) { return anchors[1][1] * 2 + strides[1]; }"
    subprocess.run(["cc", write_file(tmp_path / "a.c", source), "-o", tmp_path / "a"], check=True)
    assert subprocess.run([tmp_path / "a"]).returncode == 156


def import_depthai(major_version):
    depthai = pytest.importorskip("depthai")
    if not depthai.__version__.startswith(f"{major_version}."):
        pytest.skip(f"depthai is not version {major_version}")
    return depthai


def test_format_anchors_writes_values_that_depthai_2_accepts():
    depthai, config = import_depthai(2), json.loads(format_anchors(DESCENDING, "depthai"))
    pipeline = depthai.Pipeline()
    network = pipeline.create(depthai.node.YoloDetectionNetwork)
    network.setAnchors(config["anchors"])
    network.setAnchorMasks(config["anchor_masks"])
    assert (network.getAnchors(), network.getAnchorMasks()) == (config["anchors"], config["anchor_masks"])


def test_format_anchors_nests_depthai3_anchors_in_model_order():
    assert json.loads(format_anchors(DESCENDING, "depthai3")) == {"anchors": LAYERS[::-1], "strides": STRIDES[::-1]}


@pytest.mark.parametrize("strides", [STRIDES, STRIDES[::-1], [8, 16, 32, 4]])
def test_format_anchors_writes_values_that_depthai_3_decodes(strides):
    depthai, size = import_depthai(3), 256
    anchors = np.reshape([[1.25, 1.5, 2, 3.25]], (1, 2, 2)) * np.reshape(strides, (-1, 1, 1))
    config = json.loads(format_anchors(anchors, "depthai3", strides))
    message, expected = depthai.NNData(), []
    for index, stride in enumerate(strides):
        # With box outputs of 0.5, a box has the size of its anchor, and is centered in its grid cell.
        output, cell = np.full((2, 6, size // stride, size // stride), 0.5, np.float32), size // stride // 2
        output[:, 4:] = 0
        output[:, 4:, cell, cell] = 1
        tensor = output.reshape(12, *output.shape[2:])
        message.addTensor(f"output{index + 1}_yolov5", tensor, depthai.TensorInfo.StorageOrder.CHW)
        expected += [[(cell + 0.5) * stride, *anchor] for anchor in anchors[index]]
    message.setTransformation(depthai.ImgTransformation(size, size))

    with depthai.Pipeline(createImplicitDevice=False) as pipeline:
        parser = pipeline.create(depthai.node.DetectionParser)
        parser.setRunOnHost(True)
        parser.setNNFamily(depthai.DetectionNetworkType.YOLO)
        parser.setSubtype("yolov5")
        parser.setInputImageSize(size, size)
        parser.setNumClasses(1)
        parser.setCoordinateSize(4)
        parser.setConfidenceThreshold(0.5)
        parser.setIouThreshold(0.99)
        parser.setAnchors(config["anchors"])
        parser.setStrides(config["strides"])
        inputs, outputs = parser.input.createInputQueue(), parser.out.createOutputQueue()
        pipeline.start()
        inputs.send(message)
        boxes = outputs.get(timedelta(seconds=30)).detections
    decoded = size * np.array([[(box.xmin + box.xmax) / 2, box.xmax - box.xmin, box.ymax - box.ymin] for box in boxes])
    np.testing.assert_allclose(sorted(decoded.round(2).tolist()), sorted(expected), atol=0.01)
