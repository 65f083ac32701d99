"""Time every interface on small and large generated inputs, quiet and beside a busy process.

    python -m benchmarks.interfaces [--only REGEX]

It writes about 1 GB of files to a temporary directory, and needs 4 GB of memory.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

import autoanchor_torch as at
from autoanchor_torch._formatting import format_pairs, format_yaml_block
from benchmarks import common, hosts

IMAGES = {"small": 200, "large": 100_000}


def write_files(root, images):
    """Write one dataset in each format. The large COCO file has polygons, and the counts of COCO's training set."""
    dataset, image = common.load_dataset(7 * images), io.BytesIO()
    Image.new("RGB", (640, 480)).save(image, "JPEG")
    for directory in "images", "labels", "voc", "trainer/utils":
        (root / directory).mkdir(parents=True)
    for index, rows in enumerate(dataset.labels[:images]):
        (root / f"images/{index}.jpg").write_bytes(image.getvalue())
        (root / f"labels/{index}.txt").write_text(
            "".join(f"{c:.0f} {x} {y} {w:.6f} {h:.6f}\n" for c, x, y, w, h in rows)
        )
        if index < 20_000:
            box = (
                "<object><name>{:.0f}</name><bndbox><xmin>0</xmin><ymin>0</ymin><xmax>{:.1f}</xmax><ymax>{:.1f}</ymax>"
            )
            objects = "".join(box.format(c, w * 640, h * 480) + "</bndbox></object>" for c, _, _, w, h in rows)
            size = "<size><width>640</width><height>480</height></size>"
            (root / f"voc/{index}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    count = round(images * 1.18287)
    polygon = json.dumps([[round(100 + 7.31 * step, 2) for step in range(48)]])
    records = (
        f'{{"segmentation":{polygon},"image_id":{index % count},"category_id":1,"bbox":[0,0,{w:.2f},{h:.2f}]}}'
        for index, (w, h) in enumerate(generate_sizes(round(images * 8.6)).tolist())
    )
    image_records = json.dumps([{"id": index, "width": 640, "height": 480} for index in range(count)])
    (root / "coco.json").write_text(f'{{"images":{image_records},"annotations":[{",".join(records)}]}}')
    (root / "data.yaml").write_text("train: images\n")
    (root / "list.txt").write_text("".join(f"./images/{index}.jpg\n" for index in range(images)))
    (root / "model.yaml").write_text(format_yaml_block(torch.tensor(common.COCO_ANCHORS)))
    section = (
        f"[maxpool]\nstride=32\n[yolo]\nnum=9\nanchors={format_pairs(torch.tensor(common.COCO_ANCHORS).view(-1, 2))}\n"
    )
    (root / "model.cfg").write_text(f"[net]\nwidth=416\nheight=416\n{section}")
    torch.save({"model": common.make_detector()}, root / "best.pt")
    (root / "trainer/utils/autoanchor.py").write_text("def check_anchors(): pass")
    (root / "trainer/train.py").write_text("import torch, utils.autoanchor")


def generate_sizes(count):
    wh = torch.empty(count, 2).normal_(generator=torch.Generator().manual_seed(count))
    return wh.mul_(0.8).add_(3.5).exp_().clamp_max_(480)


def prepare_tensor_call(name, count):
    wh = generate_sizes(count)
    weights = at.small_object_weights(wh) if "weights" in name else None
    return {
        "ratio_metric": lambda _: at.ratio_metric(wh, wh[:9]).shape,
        "score_anchors": lambda _: at.score_anchors(wh, wh[:9]),
        "batched_kmeans": lambda seed: at.batched_kmeans(wh, seed=seed),
        "evolve_anchors": lambda seed: at.evolve_anchors(wh, wh[:9], seed=seed),
        "fit_anchors": lambda seed: at.fit_anchors(wh, seed=seed),
        "fit_by_layer": lambda seed: at.fit_by_layer(wh, (8, 16, 32), seed=seed),
        "fit_anchors n=100": lambda seed: at.fit_anchors(wh, 100, seed=seed),
        "fit_anchors iou": lambda seed: at.fit_anchors(wh, metric="iou", seed=seed),
        "fit_anchors function": lambda seed: at.fit_anchors(wh, metric=lambda *a: at.iou_metric(*a), seed=seed),
        "fit_anchors weights": lambda seed: at.fit_anchors(wh, weights=weights, seed=seed),
        "fit_anchors scales": lambda seed: at.fit_anchors(wh, scales=(0.5, 1.5), seed=seed),
        "check_fit": lambda _: str(at.check_fit(wh, common.COCO_ANCHORS)),
        "fit_model": lambda seed: at.fit_model(wh, seed=seed).anchors,
        "sweep_anchors": lambda seed: at.sweep_anchors(wh, seed=seed),
        "plot_anchors": lambda _: at.plot_anchors(io.BytesIO(), wh, wh[:9]),
    }[name]


def prepare_hook_call(images):
    dataset = common.load_dataset(7 * min(images, 100_000))
    repeats = max(1, images // 100_000)
    labels = [rows.copy() for _ in range(repeats) for rows in dataset.labels]
    dataset = SimpleNamespace(labels=labels, shapes=np.tile(dataset.shapes, (repeats, 1)))
    return lambda _: at.check_anchors(dataset, common.make_detector())


def prepare_reader_call(path):
    return lambda _: len(at.load_boxes(path))


def prepare_yolov5_scan_call(root):
    multiprocessing.set_start_method("fork", force=True)  # its workers need our shims, as they get them in train.py
    hosts.use_yolov5(root / "settings")
    from yolov5.utils.dataloaders import LoadImagesAndLabels

    def scan(_):
        (root / "labels.cache").unlink(missing_ok=True)
        return len(LoadImagesAndLabels(str(root / "images")))

    return scan


def prepare_patch_call(root):
    sys.path.insert(0, str(root / "trainer"))
    import utils.autoanchor  # noqa: F401

    return lambda _: at.patch().undo()


def measure_call(prepare, busy):
    call = prepare()
    (first, median, _), peak = common.measure_peak_memory(
        lambda: common.time_calls(call, seconds=0.3, single_run_seconds=1.5)
    )
    row = {"first_call_seconds": first, "seconds": median, "peak_mb": peak}
    if busy:
        with occupy_core():
            row["busy_seconds"] = common.time_calls(call, seconds=0.3, single_run_seconds=1.5)[1]
    return row


@contextlib.contextmanager
def occupy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_command(root, arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True)
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def list_cases(get_directory):
    """Name, input, and either a function that prepares the call or the arguments of a command."""
    names = ["ratio_metric", "score_anchors", "batched_kmeans", "evolve_anchors", "sweep_anchors", "plot_anchors"]
    names += ["fit_by_layer", "fit_model", "check_fit"]
    for name in names + [f"fit_anchors{kind}" for kind in ("", " n=100", " iou", " function", " weights", " scales")]:
        for count in [2000, 1_000_000] + [10**7, 10**8] * (name == "fit_anchors"):
            yield name, f"{count} boxes", lambda name=name, count=count: partial(prepare_tensor_call, name, count)
    for images in 200, 1_000_000:
        yield "check_anchors", f"{images} images", lambda images=images: partial(prepare_hook_call, images)
    yield "patch", "", lambda: partial(prepare_patch_call, get_directory("small"))
    for size in IMAGES:
        for name in "data.yaml", "list.txt", "coco.json", "voc":
            yield (
                f"load_boxes {name}",
                size,
                lambda size=size, name=name: partial(prepare_reader_call, get_directory(size) / name),
            )
        if hosts.get_directory(hosts.RELEASES[0]).exists():
            yield "yolov5's scan", size, lambda size=size: partial(prepare_yolov5_scan_call, get_directory(size))
        fits = "fit data.yaml --model model.yaml --write --plot a.png", "fit list.txt --model model.cfg --write"
        for arguments in "check data.yaml", "check list.txt --model model.cfg", *fits, "sweep data.yaml":
            yield f"autoanchor {arguments}", size, ["-m", "autoanchor_torch", *arguments.split()]
    for arguments in "--help", "demo", "show best.pt", "show model.yaml", "run trainer/train.py":
        yield f"autoanchor {arguments}", "small", ["-m", "autoanchor_torch", *arguments.split()]
    yield "import torch", "small", ["-c", "import torch"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name and input match")
    parser.add_argument("--out", type=Path, default=common.RESULTS / "interfaces_local.csv")
    args = parser.parse_args()
    table = common.Table(args.out)
    with tempfile.TemporaryDirectory() as directory:

        def get_directory(size):
            if not Path(directory, size).exists():
                write_files(Path(directory, size), IMAGES[size])
            return Path(directory, size)

        for name, size, case in list_cases(get_directory):
            if not re.search(args.only, f"{name} {size}"):
                continue
            if callable(case):
                row = common.run_in_new_process(measure_call, case(), name != "yolov5's scan")
            else:
                row = {"first_call_seconds": time_command(get_directory(size), case)}
                if size == "small":  # on the large input, the reader's own row tells
                    with occupy_core():
                        row["busy_seconds"] = time_command(get_directory(size), case)
            table.add(interface=name, input=size, **row)
    code = "import torch, time; t = time.perf_counter(); from autoanchor_torch import check_anchors, fit_anchors; "
    seconds = subprocess.check_output([sys.executable, "-c", code + "print(time.perf_counter() - t)"])
    table.add(interface="import after torch", input="", first_call_seconds=float(seconds))


if __name__ == "__main__":
    main()
