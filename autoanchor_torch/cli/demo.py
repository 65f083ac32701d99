"""The `demo` command and its generated dataset."""

from __future__ import annotations

import time
from argparse import Namespace
from types import SimpleNamespace

import numpy as np

from ..datasets.boxes import load_boxes
from ..diagnostics.plot import plot_anchors
from ..fitting.model import fit_model
from ..models.anchors import ModelAnchors
from .outputs import check_plot

# The fraction of the boxes, and the median width and height as fractions of the image.
_DEMO_CLASSES = {
    "sign": (0.35, 0.011, 0.018),
    "person": (0.25, 0.025, 0.12),
    "car": (0.28, 0.09, 0.09),
    "cable": (0.07, 0.35, 0.014),
    "truck": (0.05, 0.35, 0.45),
}


def run_demo(args: Namespace) -> int:
    check_plot(args.plot)
    boxes = load_boxes(generate_street_scenes(50_000))
    start = time.perf_counter()
    result = fit_model(boxes)
    print(f"Fitted 9 anchors to {len(boxes):,} generated boxes in {time.perf_counter() - start:.2f} s\n{result}")
    if args.plot:
        plot_anchors(boxes, ModelAnchors(result.anchors, result.strides), result.old_anchors, path=args.plot)
    return 0


def generate_street_scenes(box_count: int, seed: int = 0) -> SimpleNamespace:
    """Generate a trainer's dataset with about seven boxes per image, many of them small or thin."""
    rng = np.random.default_rng(seed)
    classes = np.array(list(_DEMO_CLASSES.values()))
    labels = np.full((box_count, 5), 0.5, np.float32)
    labels[:, 0] = cls = rng.choice(len(classes), box_count, p=classes[:, 0])
    distance, shape = rng.normal(0, 0.5, (box_count, 1)), rng.normal(0, 0.2, (box_count, 2))
    labels[:, 3:] = np.minimum(classes[cls, 1:] * np.exp(distance + shape), 1)
    image_count = box_count // 7 + 1
    per_image = [part.copy() for part in np.split(labels, np.sort(rng.integers(box_count, size=image_count - 1)))]
    return SimpleNamespace(labels=per_image, shapes=rng.choice([(1280, 720), (1280, 960)], image_count))
