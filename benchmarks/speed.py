"""Time and score kmean_anchors and check_anchors on the CPU, beside those of yolov5 7.0.14.

    python -m benchmarks.speed [DIRECTORY_OF_NPZ | DATA_YAML] [--passing-check]

With no data it uses generated sets. Each tool runs in a process of its own, with a new seed for each call.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import autoanchor_torch
from benchmarks import common, hosts


def measure_function(source, tool, function):
    dataset, module, options = (
        common.load_dataset(source),
        autoanchor_torch,
        lambda seed: {"seed": seed, "device": "cpu"},
    )
    if tool == "yolov5":
        with tempfile.TemporaryDirectory() as work_directory:
            hosts.use_yolov5(Path(work_directory))
            from yolov5.utils import autoanchor as module
        options = lambda seed: np.random.seed(seed) or {}  # noqa: E731
    model = common.make_detector()
    calls = {
        "kmean_anchors": lambda seed: module.kmean_anchors(dataset, verbose=False, **options(seed)),
        "check_anchors": lambda _: module.check_anchors(dataset, model),
        "read_labels": lambda _: len(np.concatenate(dataset.labels)),
    }
    (first, median, results), peak = common.measure_peak_memory(lambda: common.time_calls(calls[function]))
    row = {"seconds": median, "first_call_seconds": first, "calls": len(results), "peak_mb": peak}
    if function == "kmean_anchors":
        scores = autoanchor_torch.score_anchors(common.get_pixel_sizes(dataset), np.stack(results))
        row.update(fitness=float(scores.fitness.mean()), bpr=float(scores.bpr.mean()))
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--passing-check", action="store_true", help="time check_anchors instead of kmean_anchors")
    parser.add_argument("--out", type=Path, default=common.RESULTS / "speed_local.csv")
    args = parser.parse_args()
    hosts.require_yolov5()
    table = common.Table(args.out, yolov5="7.0.14")

    sets = common.list_sources(args.data)
    for name, source in sets.items():
        wh = common.get_pixel_sizes(common.load_dataset(source))
        if (
            args.passing_check
            and autoanchor_torch.score_anchors(wh, np.reshape(common.COCO_ANCHORS, (9, 2))).bpr <= 0.99
        ):
            continue
        function = "check_anchors" if args.passing_check else "kmean_anchors"
        stock, ours = (
            common.run_in_new_process(measure_function, source, tool, function) for tool in ("yolov5", "ours")
        )
        ours["speedup"] = stock["seconds"] / ours["seconds"]
        ours["first_call_speedup"] = stock["first_call_seconds"] / ours["first_call_seconds"]
        for tool, row in ("yolov5", stock), ("ours", ours):
            table.add(dataset=name, boxes=len(wh), function=function, tool=tool, **row)
        if not args.passing_check:
            reading = measure_function(source, "numpy", "read_labels")
            table.add(dataset=name, boxes=len(wh), function="read_labels", tool="numpy", **reading)


if __name__ == "__main__":
    main()
