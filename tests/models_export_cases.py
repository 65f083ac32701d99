"""Runs inside a real trainer's environment: builds a tiny model for each case, and runs the trainer's export script.

python -m tests.trainer_launcher tests.models_export_cases PACKAGE_PREFIX EXPORT_MODULE CASES_JSON
"""

import importlib
import json
import runpy
import sys
from typing import NamedTuple
from unittest import mock

import torch

WIDTH, HEIGHT = 128, 64
HAS_DYNAMO = torch.__version__ >= "2.5"


class Case(NamedTuple):
    flags: str = ""
    strides: tuple = (8, 16, 32)
    per_layer: int = 3
    head: str = "Detect"
    half: bool = False
    dynamo: bool = False
    folded: bool = True

    @property
    def anchors(self):
        """Distinct values that are exact in half precision."""
        cells = 1.25 + torch.arange(len(self.strides) * self.per_layer * 2).view(-1, self.per_layer, 2) / 16
        return cells * torch.tensor(self.strides).view(-1, 1, 1)


def build_model(yolo, case):
    inputs = [stride.bit_length() - 2 for stride in case.strides] * (2 if case.head == "IAuxDetect" else 1)
    config = {
        "nc": 2,
        "depth_multiple": 1,
        "width_multiple": 1,
        "anchors": case.anchors.flatten(1).tolist(),
        "backbone": [[-1, 1, "Conv", [8, 3, 2]] for _ in range(max(inputs) + 1)],
        "head": [[inputs, 1, case.head, ["nc", "anchors", *([4, 8] if case.head == "Segment" else [])]]],
    }
    return (yolo.SegmentationModel if case.head == "Segment" else yolo.Model)(config)


def run_export(script, weights, case):
    def wrap_exporter(function, **overrides):
        def call(model, image, *args, **kwargs):
            if case.half:  # the script would do the same, but only on a GPU
                model, image = model.half(), image.half()
            return function(model, image, *args, **{**kwargs, **overrides})

        return call

    onnx_options = {"do_constant_folding": case.folded, **({"dynamo": case.dynamo} if HAS_DYNAMO else {})}
    sys.argv[1:] = ["--weights", weights, "--img", str(HEIGHT), str(WIDTH), *case.flags.split()]
    to_onnx, trace = wrap_exporter(torch.onnx.export, **onnx_options), wrap_exporter(torch.jit.trace)
    with mock.patch("torch.onnx.export", to_onnx), mock.patch("torch.jit.trace", trace):
        runpy.run_module(script, run_name="__main__")


if __name__ == "__main__":
    prefix, script, cases = sys.argv[1:]
    yolo = importlib.import_module(f"{prefix}models.yolo")
    sys.modules["models"] = sys.modules[f"{prefix}models"]  # PyPI's yolov7 script also uses the plain name
    for name, fields in json.loads(cases).items():
        case = Case(*fields)
        model = build_model(yolo, case).requires_grad_(False)  # as at the end of training
        model.nc = model.yaml["nc"]
        torch.save({"model": model}, f"{name}.pt")
        torch.save(model.state_dict(), f"{name}.pth")
        run_export(script, f"{name}.pt", case)
