"""Datasets that the tests of the report, the sweep and the command line share."""

import numpy as np

from tests.helpers import make_dataset, write_yolo


def write_dataset(root, wh, cls=0):
    """Write one 640x480 image with boxes `wh` in pixels, and return the data.yaml."""
    rows = zip(np.broadcast_to(cls, len(wh)), np.asarray(wh, float))
    text = "".join(f"{label} {index / len(wh)} .5 {w / 640} {h / 480}\n" for index, (label, (w, h)) in enumerate(rows))
    return write_yolo(root, text, extra='names: [cat, "电线\\e[2J"]')


def build_scattered_dataset(wh, per_image=5, seed=0, spread=1.0, native_size=1280):
    """Return a trainer's dataset with boxes `wh` in pixels at 640, at random positions."""
    dataset, rng = make_dataset(wh, per_image=per_image), np.random.default_rng(seed)
    dataset.shapes[:] = native_size
    for rows in dataset.labels:
        rows[:, 1:3] = 0.5 + spread * rng.uniform(-0.45, 0.45, (len(rows), 2))
    return dataset
