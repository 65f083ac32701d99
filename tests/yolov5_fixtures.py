"""Labels and models that the drop-in's tests and their subprocesses share."""

import numpy as np
import torch

from autoanchor_torch.ops.layers import COCO_ANCHORS
from benchmarks.common import make_detector

COCO = torch.tensor(COCO_ANCHORS).float()
PLACEHOLDERS = torch.arange(6.0).view(1, 3, 2).repeat(3, 1, 1)
THIN = np.column_stack([np.linspace(3, 5, 60), np.linspace(150, 300, 60)])
"""Sizes of which COCO's anchors match few."""


def get_pixel_anchors(model):
    head = model.model[-1]
    return head.anchors.float().cpu() * head.stride.view(-1, 1, 1)


def build_trainable_detector(anchors=COCO, buffer=False):
    """Return a `detector` whose head has parameters and a forward."""
    model = make_detector(anchors, buffer=buffer)
    model.model[-1].linear = torch.nn.Linear(1, 1)
    model.forward = model.model[-1].linear.forward
    return model


def train_one_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(1)).backward()
    optimizer.step()
