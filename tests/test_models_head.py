"""Reading and writing the anchors of a built model."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from autoanchor_torch.models.head import Head
from autoanchor_torch.models.io import as_model
from autoanchor_torch.ops.layers import COCO_ANCHORS, make_placeholders
from benchmarks.common import make_detector
from tests.helpers import ROOT, run_python

COCO = torch.tensor(COCO_ANCHORS, dtype=torch.float32)
NEW = COCO * 1.5 + 0.25
STRIDES = [8, 16, 32]
SCALE = torch.tensor(STRIDES).view(3, 1, 1)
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


@pytest.mark.parametrize(
    "attributes, scale",
    [
        ({"anchors": COCO}, 1),
        ({"anchors": COCO, "stride": None}, 1),
        ({"anchors": COCO, "anchor_grid": COCO * 2}, 1),
        ({"anchors": make_placeholders(3, 3)}, SCALE),
        ({"anchors": COCO / 20, "yaml": {"anchors": (COCO / 20).flatten(1).tolist()}}, 1),
        ({"anchors": COCO / 20, "anchor_unit": "pixels"}, 1),
        ({"anchors": COCO / SCALE}, SCALE),
        ({"anchors": COCO * 3 / SCALE}, SCALE),
        ({"anchors": make_placeholders(3, 3) / SCALE}, SCALE),
        ({"anchors": COCO, "anchor_grid": []}, 1),
        ({"anchors": COCO / 4, "anchor_grid": []}, SCALE),
        ({"anchors": COCO, "anchor_grid": COCO * SCALE}, SCALE),
        ({"anchors": COCO / 5, "anchor_unit": "grid"}, SCALE),
    ],
)
@pytest.mark.parametrize("factor", [1 / 16, 1, 16])
def test_head_finds_the_unit_of_anchors_before_and_after_a_write(tmp_path, attributes, scale, factor):
    module = make_module(**{"stride": STRIDES, **attributes})
    assert torch.equal(Head(module).get_anchors(), attributes["anchors"] * scale)
    Head(module).set_anchors(NEW * factor)
    assert torch.equal(module.anchors, NEW * factor / scale)
    torch.save({"model": module}, tmp_path / "model.pt")
    for model in module, tmp_path / "model.pt":
        assert torch.equal(as_model(model).anchors, NEW * factor)


@pytest.mark.parametrize(
    "get_attributes",
    [
        lambda pixels: {"anchors": pixels / SCALE, "stride": STRIDES},
        lambda pixels: {"anchors": pixels / SCALE},
        lambda pixels: {"anchors": pixels},
        lambda pixels: {"anchors": pixels.view(9, 2)},
        lambda pixels: {"anchors": pixels / SCALE, "anchor_grid": pixels.view(SHAPES[2])},
        lambda pixels: {"anchors": (pixels / SCALE).flip(0), "stride": STRIDES[::-1]},
        lambda pixels: {"anchors": pixels / SCALE * 2, "stride": [4, 8, 16]},
        lambda pixels: {"anchor_grid": pixels.half()},
    ],
)
def test_set_anchors_writes_each_module_with_equal_anchors_and_no_other(get_attributes):
    def make_model(pixels):
        return make_module(
            teacher=make_module(**get_attributes(COCO * 2)),
            auxiliary=make_module(**get_attributes(pixels)),
            main=make_module(anchors=pixels / SCALE, stride=STRIDES),
        )

    model = make_model(COCO)
    assert Head(model).is_consistent()
    Head(model).set_anchors(NEW)
    torch.testing.assert_close(dict(model.named_buffers()), dict(make_model(NEW).named_buffers()))


@pytest.mark.parametrize("buffer", [False, True])
def test_set_anchors_writes_copies_of_the_same_shape_whatever_their_values(buffer):
    model = make_detector(buffer=buffer)
    assert Head(model, copies=[copy.deepcopy(model).half()]).is_consistent()
    ema = make_detector(COCO * 2, buffer=buffer)
    other = make_detector(COCO[:2], STRIDES[:2])
    head = Head(model, copies=[ema, other, nn.Identity()])
    assert not head.is_consistent()
    head.set_anchors(NEW)
    assert head.is_consistent()
    torch.testing.assert_close(ema.state_dict(), make_detector(NEW, buffer=buffer).state_dict())
    assert ema.yaml["anchors"] == NEW.flatten(1).tolist()
    assert torch.equal(Head(other).get_anchors(), COCO[:2])


def test_set_anchors_restores_the_model_if_a_copy_cannot_be_written():
    class ComputedHead(nn.Module):
        anchor_grid = property(lambda self: COCO.clone())

    model = make_detector()
    with pytest.raises(ValueError, match="computed on each access"):
        Head(model, copies=[ComputedHead()]).set_anchors(NEW)
    torch.testing.assert_close(model.state_dict(), make_detector().state_dict())
    assert model.yaml == make_detector().yaml


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_set_anchors_writes_a_scripted_model():
    model = torch.jit.script(make_module(head=make_module(anchors=COCO / SCALE, stride=STRIDES)))
    Head(model).set_anchors(NEW)
    assert torch.equal(model.head.anchors, NEW / SCALE)


def test_set_anchors_keeps_the_descending_order_of_a_list_without_strides():
    module = make_module(anchor_grid=COCO.flip(0).view(9, 2))
    stored = Head(module).as_stored(NEW.view(1, 9, 2))
    Head(module).set_anchors(NEW.view(1, 9, 2))
    assert module.anchor_grid.tolist() == stored[0].tolist() == NEW.view(9, 2).flip(0).tolist()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and uses the loopback interface by name")
def test_set_anchors_on_rank_0_reaches_every_rank_or_raises(tmp_path):
    run_python("-m", "tests.models_ddp_cases", tmp_path, cwd=ROOT)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    written = {"buffer", "buffer, wrapped", "parameter", "attribute, every rank"}
    assert len(first) == 8
    for case, (anchors, error) in first.items():
        assert anchors == second[case][0] == [[3, 4] if case in written else [1, 2]], case
        assert ("register_buffer" in error) == (case not in written and case != "attribute, unchanged"), case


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
        ({"anchors": COCO / SCALE}, "not the strides"),
        ({"anchors": COCO / 5, "stride": STRIDES}, "set `anchor_unit`"),
        ({"anchors": COCO, "stride": STRIDES, "anchor_unit": "cm"}, "anchor_unit must be"),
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
