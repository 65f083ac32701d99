"""What the benchmarks share: label sets, a model to check, timing, and rows that name their machine."""

import contextlib
import csv
import multiprocessing
import os
import platform
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from autoanchor_torch.cli.demo import generate_street_scenes
from autoanchor_torch.ops.layers import COCO_ANCHORS

RESULTS = Path(__file__).parent / "results"


def list_sources(data, generated=(1_000, 30_000, 200_000)):
    """Return the label sets in `data` by name: generated ones for None, a directory of .npz, or one dataset."""
    if data is None:
        return {f"generated_{count}": count for count in generated}
    files = sorted(data.glob("*.npz"), key=lambda file: len(np.load(file)["wh"])) or [data]
    return {file.stem if file.suffix == ".npz" else file.resolve().parent.name: file for file in files}


def load_dataset(source):
    """A source as a trainer stores it. An .npz has `shapes` and `counts` by image, `wh` (0 to 1) and `cls` by box."""
    if isinstance(source, int):
        return generate_street_scenes(source, seed=source)
    if Path(source).suffix == ".npz":
        file = np.load(source)
        shapes, counts, wh, cls = (file[name] for name in ("shapes", "counts", "wh", "cls"))
    else:
        from autoanchor_torch import load_boxes

        boxes = load_boxes(source, 1)
        counts, wh, cls = boxes.file.bincount().numpy(), boxes.wh.numpy(), boxes.cls.numpy()
        shapes = np.ones((len(counts), 2))
    rows = np.column_stack([cls, np.full((len(wh), 2), 0.5), wh]).astype(np.float32)
    return SimpleNamespace(shapes=shapes, labels=[part.copy() for part in np.split(rows, counts.cumsum()[:-1])])


def get_pixel_sizes(dataset, img_size=640):
    """Every label's (width, height), zero sides included, as yolov5 scores them."""
    scales = img_size * dataset.shapes / dataset.shapes.max(1, keepdims=True)
    wh = np.concatenate(dataset.labels)[:, 3:5] * scales.repeat(list(map(len, dataset.labels)), 0)
    return torch.from_numpy(wh).float()


def make_detector(anchors=COCO_ANCHORS, strides=(8, 16, 32), buffer=False):
    """The minimum that `check_anchors` takes for a model. With `buffer`, its anchor_grid is of the old kind."""
    head, model = torch.nn.Module(), torch.nn.Module()
    pixels = torch.as_tensor(anchors, dtype=torch.float32)
    head.stride = torch.tensor(strides, dtype=torch.float32)
    head.register_buffer("anchors", pixels / head.stride.view(-1, 1, 1))
    if buffer:
        head.register_buffer("anchor_grid", pixels.clone().view(len(strides), 1, -1, 1, 1, 2))
    model.model = torch.nn.Sequential(head)
    model.yaml = {"anchors": pixels.flatten(1).tolist()}
    return model


def time_calls(call, seconds=1.5, max_calls=31, single_run_seconds=10, wait=lambda: None):
    """Time `call(run)` for run 0, 1... Returns the first call's seconds, the later ones' median, and all results.

    A call that takes over `single_run_seconds` seconds is run once.
    """
    times, results = [], []
    while len(times) < max_calls and (sum(times[1:]) < seconds and times[0] < single_run_seconds if times else True):
        wait()
        start = time.perf_counter()
        results.append(call(len(times)))
        wait()
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:] or times), results


def measure_peak_memory(call):
    """The result of `call()`, and the peak memory in MB that it added to the process, which only Linux tells."""
    status = Path("/proc/self/status")
    if not status.exists():
        return call(), float("nan")

    def megabytes(field):
        return int(status.read_text().split(f"{field}:")[1].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    return call(), round(megabytes("VmHWM") - before, 1)


def run_in_new_process(function, *args):
    """`function(*args)` in a fresh interpreter, whose log lines and progress bars are dropped."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_discard_output) as pool:
        return pool.submit(function, *args).result()


def _discard_output():
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def describe_machine():
    cpu = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    versions = {"python": platform.python_version(), "torch": torch.__version__, "numpy": np.__version__}
    return {"cpu": cpu, "cores": os.cpu_count(), **versions}


class Table:
    """Rows, printed as they come and saved with the machine's description."""

    def __init__(self, path, **about):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.about, self.rows = path, {**about, **describe_machine()}, []

    def add(self, **row):
        row = {name: float(f"{value:.5g}") if isinstance(value, float) else value for name, value in row.items()}
        print("  ".join(f"{name}={value}" for name, value in row.items()), flush=True)
        self.rows.append(row)
        columns = dict.fromkeys(name for row in (*self.rows, self.about) for name in row)
        with open(self.path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows({**row, **self.about} for row in self.rows)
