"""Slow, obvious definitions to test against, and small inputs."""

import math
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

ROOT = Path(__file__).parents[1]
SCORE_NAMES = "fitness", "bpr", "aat", "mean_score", "mean_best", "past_thr"


def score_pair(box, anchor):
    return min(min(a, b) / max(a, b) if max(a, b) else 0.0 for a, b in zip(box, anchor))


def score_with_oracle(wh, anchors, thr=4.0):
    """yolov5's metrics, one pair at a time in Python floats."""
    boxes, anchors = np.asarray(wh).tolist(), np.asarray(anchors).reshape(-1, 2).tolist()
    rows = [[score_pair(box, anchor) for anchor in anchors] for box in boxes]
    past = [score for row in rows for score in row if score > 1 / thr]
    counted = [max(row) if max(row) > 1 / thr else 0 for box, row in zip(boxes, rows) if max(box) >= 2]
    return SimpleNamespace(
        fitness=fmean(counted or [0]),
        bpr=fmean(max(row) > 1 / thr for row in rows),
        aat=len(past) / len(rows),
        mean_score=fmean(map(fmean, rows)),
        mean_best=fmean(map(max, rows)),
        past_thr=fmean(past or [0]),
    )


def compute_resolved_fraction(wh, layers, strides, thr=4.0):
    """Of the boxes with both sides over 2 px, those matched on the finest layer or on one no coarser than they are."""
    pairs = [(anchor, stride) for layer, stride in zip(np.asarray(layers).tolist(), strides) for anchor in layer]
    return fmean(
        any(score_pair(box, anchor) > 1 / thr for anchor, stride in pairs if stride <= max(min(box), min(strides)))
        for box in np.asarray(wh).tolist()
        if min(box) > 2
    )


def get_objective_value(scores):
    return float(scores.fitness + scores.bpr)


def generate_sizes(count, seed=0, low=3, high=400):
    return torch.from_numpy(
        np.exp(np.random.default_rng(seed).uniform(math.log(low), math.log(high), (count, 2)))
    ).float()


def generate_matched_sizes(count, seed=0):
    """Boxes that COCO's anchors all match."""
    rng = np.random.default_rng(seed)
    return np.exp(rng.uniform(2.5, 5.5, (count, 1)) + rng.uniform(-0.3, 0.3, (count, 2)))


def make_dataset(wh, cls=0, per_image=5):
    """A loaded dataset whose boxes are `wh` pixels at 640."""
    rows = np.full((len(wh), 5), 0.5, np.float32)
    rows[:, 0], rows[:, 3:] = cls, np.asarray(wh, float).reshape(-1, 2) / 640
    labels = [rows[start : start + per_image] for start in range(0, len(rows), per_image)] + [np.zeros((0, 5))]
    return SimpleNamespace(labels=labels, shapes=np.full((len(labels), 2), 1280))


def write_file(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def create_symlink(target, link):
    """Like `os.symlink`, but skips the test if that is unavailable, as on Windows without Developer Mode."""
    try:
        link.symlink_to(target, target_is_directory=target.is_dir())
    except OSError as error:
        if getattr(error, "winerror", None) is None:
            raise
    if not link.is_symlink():
        pytest.skip("symbolic links cannot be created")


def write_image(path, size=(640, 480), orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[274] = orientation or 1
    Image.new("L", size, 128).save(path, **({"exif": exif.tobytes()} if orientation else {}))
    return path


def write_yolo(root, *labels, extra=""):
    """A dataset of 640x480 images with these label files. Returns its data.yaml."""
    for index, content in enumerate(labels):
        write_image(root / f"images/train/{index}.jpg")
        write_file(root / f"labels/train/{index}.txt", content)
    return write_file(root / "data.yaml", f"train: images/train\n{extra}")


def run_python(*args, status=0, **options):
    """Run a new interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8",
        errors="replace", timeout=900, **options,
    )  # fmt: skip
    assert done.returncode == status, done.stdout[-4000:]
    return done.stdout


def get_launcher_arguments(process_count, module="torch.distributed.run"):
    """Return the interpreter's arguments that start `process_count` ranks, on a free port of the loopback interface."""
    if not torch.distributed.is_available():
        pytest.skip("torch is built without torch.distributed")
    try:
        port = torch.distributed.TCPStore("127.0.0.1", 0, world_size=1, is_master=True).port
    except RuntimeError as error:
        if "libuv" not in str(error):
            raise
        pytest.skip("torch is built without libuv, which torchrun requires")
    return "-m", module, f"--nproc_per_node={process_count}", "--master_addr=127.0.0.1", f"--master_port={port}"
