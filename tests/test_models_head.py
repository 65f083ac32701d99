"""Reading and writing the anchors of a built model."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from autoanchor_torch.models.head import Head
from autoanchor_torch.models.io import as_model
from autoanchor_torch.ops.layers import COCO_ANCHORS
from benchmarks.common import make_detector

COCO = torch.tensor(COCO_ANCHORS, dtype=torch.float32)
NEW = COCO * 1.5 + 0.25
STRIDES = [8, 16, 32]
SHAPES = [(9, 2), (3, 3, 2), (3, 1, 3, 1, 1, 2)]


def make_module(**attributes):
    module = nn.Module()
    module.convolution = nn.Conv2d(1, 1, 1, stride=2)
    for name, value in attributes.items():
        if isinstance(value, torch.Tensor):
            module.register_buffer(name, value.clone())
        else:
            setattr(module, name, value)
    return module


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["stride", "strides"])
@pytest.mark.parametrize("location", ["model", "head", "head, with strides on the model"])
def test_head_reads_and_writes_anchor_grid_in_pixels(shape, name, location):
    strides = {name: STRIDES}
    owner = make_module(anchor_grid=COCO.view(shape), **({} if "strides" in location else strides))
    model = owner if location == "model" else make_module(head=owner, **(strides if "strides" in location else {}))
    head, buffer = Head(model), owner.anchor_grid
    assert (head.get_anchors().tolist(), head.strides.tolist()) == (COCO.tolist(), STRIDES)
    head.set_anchors(NEW)
    assert owner.anchor_grid is buffer
    assert torch.equal(buffer, NEW.view(shape))
    assert torch.equal(head.get_inference_anchors(), NEW)


@pytest.mark.parametrize("shape, layer_count", list(zip(SHAPES, [1, 3, 3])))
def test_head_without_strides_has_strides_none(shape, layer_count):
    model = make_module(head=make_module(anchor_grid=COCO.view(shape)), stride=32)
    assert Head(model).strides is as_model(model).strides is None
    assert torch.equal(as_model(model).anchors, COCO.view(layer_count, -1, 2))
    assert torch.equal(Head(model, STRIDES).get_anchors(), COCO)


@pytest.mark.parametrize("strides", [STRIDES, None])
@pytest.mark.parametrize("shape", SHAPES[:2])
def test_head_keeps_pixels_if_anchors_equals_anchor_grid(strides, shape):
    module = make_module(anchors=COCO.view(shape), anchor_grid=COCO.view(SHAPES[2]), stride=strides)
    head = Head(module)
    assert head.is_consistent()
    assert torch.equal(head.get_anchors(), COCO)
    head.set_anchors(NEW)
    assert module.anchors.flatten().tolist() == module.anchor_grid.flatten().tolist() == NEW.flatten().tolist()


@pytest.mark.parametrize("buffer", [False, True])
def test_head_keeps_grid_units_of_a_yolov5_head(buffer):
    model = make_detector(buffer=buffer)
    Head(SimpleNamespace(module=model)).set_anchors(NEW)
    torch.testing.assert_close(model.state_dict(), make_detector(NEW, buffer=buffer).state_dict())
    assert model.yaml["anchors"] == NEW.flatten(1).tolist()


@pytest.mark.parametrize("factor, expected", [(1.009, True), (1.011, False)])
def test_is_consistent_has_a_tolerance_of_one_percent(factor, expected):
    model = make_detector(buffer=True)
    model.model[-1].anchors *= factor
    assert Head(model).is_consistent() is expected


@pytest.mark.parametrize("dtype, expected", [(torch.int64, 11), (torch.float16, 10.703125), (torch.float32, 10.7)])
def test_as_stored_rounds_to_the_dtype_of_the_head(dtype, expected):
    module, anchors = make_module(anchor_grid=COCO.to(dtype)), torch.full((3, 3, 2), 10.7)
    stored = Head(module).as_stored(anchors)
    Head(module).set_anchors(anchors)
    assert torch.equal(Head(module).get_anchors(), stored)
    assert float(stored[0, 0, 0]) == pytest.approx(expected)


def test_set_anchors_writes_a_parameter_and_every_copy_of_anchor_grid():
    model = make_module(anchor_grid=COCO.view(9, 2), head=make_module())
    model.head.anchor_grid = nn.Parameter(COCO.clone())
    Head(model).set_anchors(NEW)
    assert torch.equal(model.head.anchor_grid, NEW)
    assert torch.equal(model.anchor_grid, NEW.view(9, 2))


def test_set_anchors_restores_the_model_when_interrupted():
    class InterruptedModel(SimpleNamespace):
        def __setattr__(self, name, value):
            if value["anchors"] != original.yaml["anchors"]:
                raise KeyboardInterrupt

    original = make_detector(buffer=True)
    model = InterruptedModel(model=copy.deepcopy(original.model), yaml=original.yaml)
    with pytest.raises(KeyboardInterrupt):
        Head(model).set_anchors(NEW)
    torch.testing.assert_close(model.model.state_dict(), original.model.state_dict())


def test_get_restored_anchors_detects_layers_reversed_in_grid_units():
    model = make_detector()
    assert Head(model).get_restored_anchors() is None
    model.model[-1].anchors = model.model[-1].anchors.flip(0)
    assert torch.equal(Head(model).get_restored_anchors(), COCO)


@pytest.mark.parametrize(
    "attributes, message",
    [
        ({}, "no anchor head"),
        ({"anchors": COCO.view(9, 2), "stride": STRIDES}, "no anchor head"),
        ({"anchor_grid": COCO.view(1, 9, 1, 1, 2)}, "no anchor head"),
        ({"anchors": COCO}, "grid units"),
        ({"anchors": COCO, "stride": [8, 16]}, "each of its 3 layers"),
        ({"anchors": COCO, "stride": [8, 16, 0]}, "positive stride"),
        ({"anchors": COCO, "stride": STRIDES, "anchor_grid": COCO[:2]}, "12 in anchor_grid"),
        ({"anchor_grid": COCO.view(9, 2), "strides": [8, 16]}, "split evenly"),
        ({"p3": make_module(anchor_grid=COCO[0]), "p4": make_module(anchor_grid=COCO[1])}, "2 modules"),
    ],
)
def test_head_rejects_missing_or_ambiguous_anchors(attributes, message):
    with pytest.raises(ValueError, match=message):
        Head(make_module(**attributes))
