"""Runs inside a real trainer's environment, and compares the targets of its loader with the simulated ones.

python -m benchmarks.offline tests.loader_probe PACKAGE_PREFIX HYP_YAML IMAGES IMG_SIZE SAMPLES
"""

import importlib
import importlib.util
import random
import sys
from pathlib import Path

import numpy as np
import torch
import yaml

import autoanchor_torch as at
from autoanchor_torch.fitting.hyperparameters import get_dataset_hyp
from autoanchor_torch.ops.layers import COCO_ANCHORS

prefix, stock, images = sys.argv[1], yaml.safe_load(Path(sys.argv[2]).read_bytes()), sys.argv[3]
size, samples = map(int, sys.argv[4:])
module = "utils.dataloaders" if importlib.util.find_spec(prefix + "utils.dataloaders") else "utils.datasets"
loader = importlib.import_module(prefix + module).LoadImagesAndLabels
CASES = [
    ({"scale": 0.5}, False),
    ({"scale": 0.9}, False),
    ({"scale": 0.5, "mosaic": 0.3, "translate": 0.2, "degrees": 20, "shear": 5}, False),
    ({"scale": 0.9}, True),
]

for changes, rect in CASES:
    dataset = loader(images, size, 4, augment=True, hyp={**stock, "mosaic": 1, **changes}, rect=rect, cache_images=True)
    random.seed(0)
    np.random.seed(0)
    items = (dataset[index % len(dataset)][:2] for index in range(samples * (3 if rect else 1)))
    targets = torch.cat([labels[:, 4:6] * torch.tensor(image.shape[:0:-1]) for image, labels in items])
    boxes, hyp = at.load_boxes(dataset, size), get_dataset_hyp(dataset)
    for name, anchors in ("COCO's", torch.tensor(COCO_ANCHORS)), ("tight", at.fit_anchors(boxes).anchors):
        ratios = targets[:, None] / anchors.view(-1, 2)
        real = float((torch.maximum(ratios, 1 / ratios).amax(2) >= 4).all(1).float().mean())
        simulated = 1 - at.check_fit(boxes, anchors, hyp=hyp).training_bpr
        print(f"{changes}, rect={rect}, {name}: {real:.4f} of {len(targets)} unmatched, simulated {simulated:.4f}")
        assert abs(simulated - real) <= 0.003 + real / 5
print(f"probe passed, with an aspect limit of {hyp.max_aspect:g}")
