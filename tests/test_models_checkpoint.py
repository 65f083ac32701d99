"""Reading checkpoints and state dicts."""

import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch

from autoanchor_torch import read_anchors
from autoanchor_torch.models import archive
from autoanchor_torch.ops.layers import COCO_ANCHORS
from benchmarks.common import make_detector
from tests.helpers import write_file

NEW = [[[2.5, 3], [4, 5]], [[60, 70.25], [80, 90]]]


@pytest.mark.parametrize("buffer", [False, True])
def test_read_anchors_returns_the_ema_head_in_pixels(tmp_path, buffer):
    ema = make_detector(NEW, (32, 8), buffer).half()
    torch.save({"model": make_detector(), "ema": ema}, tmp_path / "best.pt")
    model = read_anchors(tmp_path / "best.pt")
    assert (model.anchors.tolist(), model.strides.tolist(), model.stale_yaml) == (NEW, [32, 8], False)
    ema.yaml["anchors"] = [list(sum(layer, ())) for layer in COCO_ANCHORS]
    torch.save({"model": ema, "ema": None}, tmp_path / "best.pt")
    assert read_anchors(tmp_path / "best.pt").stale_yaml


@pytest.mark.parametrize("factor, expected", [(1.009, False), (1.011, True)])
def test_read_anchors_reports_stale_yaml_above_one_percent(tmp_path, factor, expected):
    model = make_detector(NEW, (32, 8))
    model.yaml["anchors"] = (torch.tensor(NEW) * factor).flatten(1).tolist()
    torch.save({"model": model}, tmp_path / "best.pt")
    assert read_anchors(tmp_path / "best.pt").stale_yaml is expected


@pytest.mark.parametrize("pickler, protocol", [("pickle", 2), ("pickle", 4), ("dill", 2)])
def test_read_anchors_returns_img_size_and_finite_hyperparameters(tmp_path, pickler, protocol):
    model = make_detector()
    model.hyp = {"box": 0.0375, "scale": np.float32(0.5), "anchors": np.uint8(3)}
    invalid = {"a": float("nan"), "b": np.float64("inf"), "c": "1", "d": None, "e": np.str_("1"), "f": 10**400, 1: 1}
    options = {"imgsz": np.int64(416), "hyp": {"box": np.float64(0.05), "mosaic": 1, **invalid}}
    save_options = {"pickle_module": pytest.importorskip(pickler), "pickle_protocol": protocol}
    torch.save({"model": model, "ema": None, "opt": options}, tmp_path / "a.pt", **save_options)
    read = read_anchors(tmp_path / "a.pt")
    assert (
        json.dumps([read.img_size, read.hyp]) == '[[416, 416], {"box": 0.05, "scale": 0.5, "anchors": 3, "mosaic": 1}]'
    )


@pytest.mark.parametrize(
    "options, size",
    [
        (None, None),
        ({"imgsz": "640", "hyp": "hyp.yaml"}, None),
        ({"imgsz": -1}, None),
        ({"imgsz": 416}, (448, 448)),
        ({"imgsz": 32}, (128, 128)),
    ],
)
def test_read_anchors_rounds_img_size_up_as_the_trainer_does(tmp_path, options, size):
    model = make_detector(NEW, (32, 64))
    model.hyp = {"anchor_t": 3.0}
    torch.save({"model": model, "opt": options}, tmp_path / "a.pt")
    read = read_anchors(tmp_path / "a.pt")
    assert (read.img_size, read.hyp) == (size, {"anchor_t": 3.0})


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_read_anchors_runs_no_pickled_code(tmp_path):
    source, marker = str(write_file(tmp_path / "source")), str(tmp_path / "marker")
    torch.save({"model": make_detector(), "extra": Call(shutil.copy, (source, marker))}, tmp_path / "a.pt")
    assert read_anchors(tmp_path / "a.pt").anchors.shape == (3, 3, 2)
    torch.save({"model": Call(os.mkdir, (marker,))}, tmp_path / "b.pt")
    with pytest.raises(ValueError, match="no anchor-based detector"):
        read_anchors(tmp_path / "b.pt")
    assert not os.path.exists(marker)


@pytest.mark.parametrize(
    "content",
    [
        {"model": torch.nn.Linear(1, 1)},
        torch.nn.Sequential(torch.nn.Linear(1, 1)).state_dict(),
        {"model.22.anchors": torch.empty(0)},
        {"anchors": torch.ones(2, 3, 2), "stride": torch.tensor([8, 16])},
        torch.ones(3),
        {"ema": torch.ones(3)},
    ],
)
def test_read_anchors_rejects_a_checkpoint_without_anchors(tmp_path, content):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(ValueError, match="no anchor-based detector"):
        read_anchors(tmp_path / "other.pt")


@pytest.mark.parametrize("key", [None, "model", "state_dict", "ema"])
def test_read_anchors_infers_strides_from_anchors_and_anchor_grid(tmp_path, key):
    state = make_detector(NEW, (8, 32), buffer=True).half().state_dict()
    torch.save({"ema": {"decay.rate": 1}, "model": None, key: state} if key else state, tmp_path / "a.pth")
    model = read_anchors(tmp_path / "a.pth")
    assert (model.anchors.tolist(), model.strides.tolist()) == (NEW, [8, 32])


def test_read_anchors_ignores_safe_globals(tmp_path):
    source, marker = str(write_file(tmp_path / "source")), str(tmp_path / "marker")
    torch.save({"model": make_detector(NEW, (8, 16)), "extra": Call(shutil.copy, (source, marker))}, tmp_path / "a.pt")
    if not hasattr(torch.serialization, "safe_globals"):
        pytest.skip("this torch has no safe globals")
    with torch.serialization.safe_globals([torch.nn.Module, torch.nn.Sequential, shutil.copy]):
        assert read_anchors(tmp_path / "a.pt").anchors.tolist() == NEW
    assert not os.path.exists(marker)


def test_read_anchors_reads_a_checkpoint_pickled_by_dill(tmp_path):
    class Local(torch.nn.Module):  # dill writes out its code
        def forward(self):
            return 1

    model = Local()
    model.inner, model.activation, model.kinds = make_detector(NEW, (8, 16)), lambda x: x, (set, type(None))
    torch.save({"model": model}, tmp_path / "a.pt", pickle_module=pytest.importorskip("dill"))
    assert read_anchors(tmp_path / "a.pt").anchors.tolist() == NEW


@pytest.mark.parametrize(
    "change",
    [
        lambda name, buffer: None if "grid" in name else buffer,
        lambda name, buffer: buffer + ("grid" in name),
        lambda name, buffer: buffer.flip(0),  # as old trainers do after dividing by the strides
    ],
)
def test_read_anchors_asks_for_the_strides_that_a_state_dict_does_not_determine(tmp_path, change):
    state = make_detector(buffer=True).state_dict()
    torch.save({name: change(name, buffer) for name, buffer in state.items()}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match=r"a\.pth .*--strides"):
        read_anchors(tmp_path / "a.pth")


def test_read_anchors_converts_a_state_dict_to_pixels_with_strides(tmp_path):
    torch.save(make_detector(NEW, (32, 8)).state_dict(), tmp_path / "a.pth")
    model = read_anchors(tmp_path / "a.pth", strides=[32, 8])
    assert (model.anchors.tolist(), model.strides.tolist()) == (NEW, [32, 8])
    with pytest.raises(ValueError, match="2 layers"):
        read_anchors(tmp_path / "a.pth", strides=[8, 16, 32])


@pytest.mark.parametrize("names", [["anchor_grid"], ["anchors", "anchor_grid"]])
@pytest.mark.parametrize("is_state_dict", [False, True])
def test_read_anchors_reads_a_head_that_stores_pixels(tmp_path, names, is_state_dict):
    model = torch.nn.Module()
    model.strides = [8, 16]
    for name in names:
        model.register_buffer(name, torch.tensor(NEW))
    torch.save(model.state_dict() if is_state_dict else model, tmp_path / "a.pt")
    result = read_anchors(tmp_path / "a.pt")
    assert result.anchors.tolist() == NEW
    assert result.strides is None if is_state_dict else result.strides.tolist() == [8, 16]


def write_archive(path, pickled):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a/data.pkl", pickled)
    return path


@pytest.mark.parametrize("pickled", [b"\x80\x02}q", pickle.BYTEARRAY8 + (1 << 40).to_bytes(8, "little")])
def test_read_anchors_rejects_a_truncated_pickle(tmp_path, pickled):
    with pytest.raises(ValueError, match=r"damaged.*(?<!MemoryError)\)"):
        read_anchors(write_archive(tmp_path / "a.pt", pickled))


@pytest.mark.parametrize(
    "limit_name, make_pickle",
    [
        ("MAX_PICKLE_OPCODES", lambda count: b"}" * (count - 1) + b"."),
        ("MAX_PICKLE_NAMES", lambda count: b"".join(b"ca\nb%d\n" % index for index in range(count)) * 9 + b"."),
        ("MAX_PICKLE_ARGUMENTS", lambda count: b"ca\nb\n(" + b"N" * count + b"tR."),
        ("MAX_MEMBER_BYTES", lambda count: b"N" * (count - 1) + b"."),
    ],
)
def test_read_anchors_rejects_a_pickle_above_a_limit(tmp_path, monkeypatch, limit_name, make_pickle):
    monkeypatch.setattr(archive, limit_name, 50)
    with pytest.raises(ValueError, match="no anchor-based detector"):
        read_anchors(write_archive(tmp_path / "a.pt", make_pickle(50)))
    with pytest.raises(ValueError, match="limit of 50"):
        read_anchors(write_archive(tmp_path / "a.pt", make_pickle(51)))
