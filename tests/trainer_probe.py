"""Runs inside a real trainer's environment, and compares its models, functions and loader with this package's.

python -m tests.trainer_launcher tests.trainer_probe PACKAGE_PREFIX MODEL_YAML DATA_YAML
"""

import copy
import importlib
import itertools
import sys
from pathlib import Path

import numpy as np
import torch
import yaml

import autoanchor_torch as at
from tests.helpers import get_objective_value, make_dataset, score_with_oracle
from tests.yolov5_fixtures import THIN

prefix, config, data = sys.argv[1], yaml.safe_load(Path(sys.argv[2]).read_text()), Path(sys.argv[3])
yolo, stock = (importlib.import_module(prefix + name) for name in ("models.yolo", "utils.autoanchor"))

# Models are built with the same anchors under our check_anchor_order.
coco, similar = config["anchors"], [[20 + 3 * layer + step for step in range(6)] for layer in range(3)]
overlapping = [[9, 9, 90, 90, 99, 99], [30] * 6, [20, 20, 22, 22, 24, 24]]
for anchors, inputs in itertools.product(
    [coco, coco[::-1], similar, similar[::-1], overlapping, 3], ([2, 3, 4], [4, 3, 2])
):
    variant = {**config, "anchors": anchors, "head": [[inputs, *config["head"][0][1:]]]}
    built = []
    for yolo.check_anchor_order in stock.check_anchor_order, at.check_anchor_order:
        built.append(dict(yolo.Model(copy.deepcopy(variant)).model[-1].named_buffers()))
    torch.testing.assert_close(*built, rtol=0, atol=0, msg=f"{anchors} on {inputs}")

# After an eval forward and a refit, inference decodes with the anchors that the loss uses.
for inputs in [2, 3, 4], [4, 3, 2], [3, 2, 4]:
    model = yolo.Model(copy.deepcopy({**config, "head": [[inputs, *config["head"][0][1:]]]})).eval()
    head, image = model.model[-1], torch.zeros(1, 3, 64, 64)
    for parameter in head.m.parameters():
        parameter.data.zero_()  # a raw output of 0 decodes to the anchor itself
    model(image)
    at.check_anchors(make_dataset(THIN), model)
    decoded, expected = model(image)[0][0, :, 2:4].detach(), head.anchors * head.stride.view(-1, 1, 1)
    torch.testing.assert_close(decoded.unique_consecutive(dim=0), expected.view(-1, 2))
    assert score_with_oracle(THIN, decoded).bpr == 1
    assert score_with_oracle(THIN, expected[head.stride.argmin()]).bpr == 1

# Old trainers rescale anchors of similar size while building the model, and check_anchors restores them.
model = yolo.Model(copy.deepcopy({**config, "anchors": similar}))
at.check_anchors(make_dataset([[25, 25]] * 20), model)
assert (model.model[-1].anchors * model.model[-1].stride.view(-1, 1, 1)).flatten(1).tolist() == similar

# The loader's boxes equal those of load_boxes, and kmean_anchors scores higher on them than the trainer's own.
has_dataloaders = (Path(stock.__file__).parent / "dataloaders.py").exists()
loaders = importlib.import_module(prefix + ("utils.dataloaders" if has_dataloaders else "utils.datasets"))
if hasattr(loaders, "LoadImagesAndLabels"):
    dataset, boxes = loaders.LoadImagesAndLabels(str(data.parent / "images/train")), at.load_boxes(data)
    sizes = [labels[:, 3:5] * (640 * shape / shape.max()) for labels, shape in zip(dataset.labels, dataset.shapes)]
    assert np.array_equal(boxes.wh.numpy(), np.concatenate(sizes).astype(np.float32))
    np.random.seed(0)
    fits = stock.kmean_anchors(dataset, n=6, verbose=False), at.kmean_anchors(dataset, n=6)
    assert get_objective_value(score_with_oracle(boxes.wh, fits[1])) > get_objective_value(
        score_with_oracle(boxes.wh, fits[0])
    )
print("probe passed")
