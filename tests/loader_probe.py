"""Runs inside a real trainer's environment, and compares the targets of its loader with the simulated ones.

python -m tests.trainer_launcher tests.loader_probe PACKAGE_PREFIX HYP_YAML IMAGES POLYGON_IMAGES IMG_SIZE SAMPLES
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
from autoanchor_torch.fitting.hyperparameters import resolve_hyp
from autoanchor_torch.ops.layers import COCO_ANCHORS

prefix, hyp_path, box_images, polygon_images = sys.argv[1:5]
stock = yaml.safe_load(Path(hyp_path).read_bytes())
size, samples = map(int, sys.argv[5:])
module = "utils.dataloaders" if importlib.util.find_spec(prefix + "utils.dataloaders") else "utils.datasets"
loader = importlib.import_module(prefix + module).LoadImagesAndLabels
CASES = [
    (box_images, {"scale": 0.5}, False),
    (box_images, {"scale": 0.9}, False),
    (box_images, {"scale": 0.5, "mosaic": 0.3, "translate": 0.2, "degrees": 20, "shear": 5}, False),
    (box_images, {"scale": 0.9}, True),
    (polygon_images, {"scale": 0.5}, False),
    (polygon_images, {"scale": 0.9}, True),
]

for images, changes, rect in CASES:
    dataset = loader(images, size, 4, augment=True, hyp={**stock, "mosaic": 1, **changes}, rect=rect, cache_images=True)
    random.seed(0)
    np.random.seed(0)
    items = (dataset[index % len(dataset)][:2] for index in range(samples * (10 if rect else 1)))
    targets = torch.cat([labels[:, 4:6] * torch.tensor(image.shape[:0:-1]) for image, labels in items])
    # Under --multi-scale, train.py resizes each batch to a multiple of 32 px from 0.5 to 1.5 times the image size.
    factors = torch.from_numpy(np.random.choice(np.arange(size // 2, size * 3 // 2 + 1, 32) / size, (len(targets), 1)))
    for name, anchors, scales in [
        ("COCO's", torch.tensor(COCO_ANCHORS), None),
        ("tight", at.fit_anchors(at.load_boxes(dataset, size)).anchors, None),
        ("multi-scale", torch.tensor(COCO_ANCHORS), (0.5, 1.5)),
    ]:
        ratios = (targets * factors if scales else targets)[:, None] / anchors.view(-1, 2)
        real = float((torch.maximum(ratios, 1 / ratios).amax(2) >= 4).all(1).float().mean())
        simulated = 1 - at.check_fit(dataset, anchors, scales=scales).training_bpr
        print(f"{changes}, rect={rect}, {name}: {real:.4f} of {len(targets)} unmatched, simulated {simulated:.4f}")
        assert abs(simulated - real) <= 0.003 + real / 5
print(f"probe passed, with an aspect limit of {resolve_hyp(dataset=dataset).max_aspect:g}")
