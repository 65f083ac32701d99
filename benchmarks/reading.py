"""Time the readers beside their baselines: json.loads, yolov5 7.0.14's scan, and importing torch.

    python -m benchmarks.reading [--scale 0.1] [--files DIRECTORY]

It writes about 1.5 GB of generated files, and needs 5 GB of memory. Each reader runs once, in its own process.
"""

import argparse
import io
import json
import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import common, hosts
from benchmarks.interfaces import prepare_yolov5_scan_call, time_command


def write_coco(root, count, polygons=True, indented=False):
    """Write records with the fields and lengths of COCO's. An `indented` file also has a NaN in every 500th."""
    rng, dumps = np.random.default_rng(count), partial(json.dumps, indent=1 if indented else None)
    shapes = [dumps([rng.uniform(0, 480, 2 * n).round(2).tolist()]) for n in rng.integers(4, 46, 1000)]
    format_url = "http://images.example.org/train/{:012}.jpg".format
    images = [
        {"license": 1, "file_name": f"{n:012}.jpg", "coco_url": format_url(n), "height": 480, "width": 640, "id": n}
        for n in range(count // 7 + 1)
    ]
    with open(root / "coco.json", "w") as file:
        file.write(f'{{"images": {dumps(images)}, "annotations": [')
        for n, bbox in enumerate(rng.uniform(2, 240, (count, 4)).round(2).tolist()):
            area = math.nan if indented and n % 500 == 0 else bbox[2] * bbox[3]
            record = {"area": area, "iscrowd": 0, "image_id": n * 31 % len(images), "bbox": bbox, "category_id": n % 80}
            polygon = f'"segmentation": {shapes[n % 1000]}, ' * polygons
            file.write(f"{', ' * bool(n)}{{{polygon}{dumps({**record, 'id': n})[1:]}")
        file.write(f'], "categories": {dumps([{"id": n, "name": f"class {n}"} for n in range(80)])}}}')


def encode_image(kind, **options):
    content = io.BytesIO()
    Image.new("RGB", (640, 480)).save(content, kind, **options)
    return content.getvalue()


def write_yolo(root, count, mixed=False):
    """Write about 7 boxes per JPEG. A `mixed` dataset has polygons, 50 images per directory, PNGs and EXIF."""
    rng, exif = np.random.default_rng(count), Image.Exif()
    exif.update({274: 6, 37500: bytes(5000)})
    encoded_images = [("jpg", encode_image("JPEG"))] + mixed * [
        ("png", encode_image("PNG")),
        ("jpg", encode_image("JPEG", exif=exif)),
    ]
    for n in range(count):
        directory, (suffix, content) = f"train/{n // 50 if mixed else ''}", encoded_images[n % len(encoded_images)]
        for kind in ("images", "labels") * (n % 50 == 0):
            (root / kind / directory).mkdir(parents=True, exist_ok=True)
        rows = [rng.uniform(0.02, 0.5, 2 * rng.integers(4, 30) if mixed else 4) for _ in range(1 + n % 13)]
        text = "".join(f"{n % 80}{' %.6f' * len(row) % tuple(row.tolist())}\n" for row in rows)
        (root / "images" / directory / f"{n:012}.{suffix}").write_bytes(content)
        (root / "labels" / directory / f"{n:012}.txt").write_text(text)


INPUTS = {
    "coco with polygons": (write_coco, 860_000),
    "coco indented, with NaN": (partial(write_coco, indented=True), 150_000),
    "coco without polygons": (partial(write_coco, polygons=False), 500_000),
    "yolo boxes": (write_yolo, 100_000),
    "yolo polygons in directories": (partial(write_yolo, mixed=True), 10_000),
}


def measure_reader(tool, path):
    from autoanchor_torch import load_boxes

    if tool == "yolov5's scan":
        call = partial(prepare_yolov5_scan_call(path.parent), None)
    else:
        call = partial(load_boxes, path) if tool == "load_boxes" else lambda: json.loads(path.read_bytes())
    for file in path.parent.rglob("*.*"):  # so that neither tool waits for the disk
        if file.is_file():
            file.read_bytes()
    start = time.perf_counter()
    _result, peak = common.measure_peak_memory(call)  # kept, so that freeing it is not timed
    return {"seconds": time.perf_counter() - start, "peak_mb": peak}


def compare_readers(table, name, count, root):
    is_coco = name.startswith("coco")
    path, baseline = (root / "coco.json", "json.loads") if is_coco else (root / "images", "yolov5's scan")
    for cache in root.glob("labels/**/*.cache"):
        cache.unlink()
    baseline_result, result = (
        common.run_in_new_process(measure_reader, tool, path) for tool in (baseline, "load_boxes")
    )
    result["speedup"] = baseline_result["seconds"] / result["seconds"]
    if is_coco:
        result["file_mb"] = path.stat().st_size / 2**20
        result["peak_over_file"] = result["peak_mb"] / result["file_mb"]
    table.add(input=name, count=count, tool=baseline, **baseline_result)
    table.add(input=name, count=count, tool="load_boxes", **result)
    if name == "yolo boxes":
        commands = ["-c", "import torch"], ["-m", "autoanchor_torch", "fit", "images", "--device", "cpu"]
        runs = [[time_command(root, arguments) for arguments in commands] for _ in range(3)]
        import_seconds, fit_seconds = map(statistics.median, zip(*runs))
        table.add(input=name, count=count, tool="import torch", seconds=import_seconds)
        table.add(
            input=name,
            count=count,
            tool="autoanchor fit",
            seconds=fit_seconds,
            over_import=fit_seconds / import_seconds,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every input")
    parser.add_argument("--files", type=Path, help="keep the inputs here, for the next run")
    parser.add_argument("--out", type=Path, default=common.RESULTS / "reading_local.csv")
    args = parser.parse_args()
    hosts.require_yolov5()
    table = common.Table(args.out, yolov5="7.0.14")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, (write, full_count) in INPUTS.items():
            count = round(full_count * args.scale)
            root = (args.files or Path(temporary_directory)).resolve() / f"{name} {count}"
            if not root.exists():
                root.mkdir(parents=True)
                write(root, count)
            compare_readers(table, name, count, root)


if __name__ == "__main__":
    main()
