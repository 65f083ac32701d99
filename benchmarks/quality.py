"""Compare the fit with reference anchors, with yolov5's fit at other settings, and with IoU k-means.

    python -m benchmarks.quality [DATA] [--seeds 50] [--effort 8]
    python -m benchmarks.quality [DATA] --stages | --settings | --iou
    python -m benchmarks.quality --few

DATA is a directory of .npz files, one of them, or a data.yaml. The reference is the best of a few very wide searches.
--stages disables each stage of the search in turn, and --few fits a few dozen boxes beside a greedy search.
"""

import argparse
import contextlib
import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from autoanchor_torch import fit_anchors, iou_metric, score_anchors
from autoanchor_torch.ops import search
from benchmarks import common, greedy, hosts

# Number of anchors, image size and threshold.
SETTINGS = [(n, 640, 4.0) for n in (1, 2, 3, 6, 12, 20, 30)] + [
    (9, 320, 4.0),
    (9, 1280, 4.0),
    (9, 640, 2.0),
    (9, 640, 8.0),
]
DARKNET_SIZE = 416
MAX_BOXES = 5000  # yolov5 would take hours on larger sets


def compute_values(wh, seeds, **settings):
    """Fitness + BPR of a fit with each seed."""
    return np.array([float(fit.fitness + fit.bpr) for fit in (fit_anchors(wh, seed=s, **settings) for s in seeds)])


def compute_reference(wh):
    return compute_values(wh, range(-3, 0), effort=32).max()


def load_sizes(data):
    return {
        name: common.get_pixel_sizes(common.load_dataset(source)) for name, source in common.list_sources(data).items()
    }


def disable_stage(stage):
    """Return a context in which the search skips `stage`."""
    if stage == "swap":
        return mock.patch.object(search, "FEW_SIZES", 0)
    if stage == "crossover":
        return mock.patch.object(search, "cross_parents", lambda parents, *_: parents[:, :0])
    length = {"kmeans": "kmeans_steps", "explore": "explore_generations", "refine": "refine_generations"}.get(stage)
    if length is None:
        return contextlib.nullcontext()
    return mock.patch.object(search, "CPU_SCHEDULE", replace(search.CPU_SCHEDULE, **{length: 0}))


def compare_with_reference(args, table):
    for name, wh in load_sizes(args.data).items():
        gaps = compute_reference(wh) - compute_values(wh, range(args.seeds), effort=args.effort)
        table.add(dataset=name, seeds=args.seeds, effort=args.effort or 1, mean_gap=gaps.mean(), worst_gap=gaps.max())


def compare_stages(args, table):
    for name, wh in load_sizes(args.data).items():
        complete, losses = compute_values(wh, range(args.seeds)), {}
        for stage in "kmeans", "explore", "crossover", "refine":
            with disable_stage(stage):
                part = compute_values(wh, range(args.seeds))
            losses[f"mean_loss_without_{stage}"] = complete.mean() - part.mean()
            losses[f"worst_loss_without_{stage}"] = complete.min() - part.min()
        table.add(dataset=name, seeds=args.seeds, **losses)


def compare_with_greedy(args, table):
    for boxes, n in (26, 3), (26, 6), (26, 9), (26, 12), (45, 9):
        sets = [greedy.generate_boxes(boxes, seed) for seed in range(args.seeds)]
        best, row = np.array([greedy.compute_best_value(wh, n) for wh in sets]), {}
        for stage in None, "swap":
            with disable_stage(stage):
                gaps = best - [compute_values(wh, [0], n=n)[0] for wh in sets]
            row["worst_gap" + (f"_without_{stage}" if stage else "")] = gaps.max()
        table.add(boxes=boxes, n=n, sets=args.seeds, **row)


def compare_with_yolov5(args, table):
    with tempfile.TemporaryDirectory() as work:
        hosts.use_yolov5(Path(work))
        from yolov5.utils import autoanchor
    logging.getLogger("yolov5").setLevel(logging.ERROR)
    autoanchor.tqdm = lambda items, **_: type("Quiet", (list,), {})(items)
    for name, source in common.list_sources(args.data, generated=(300, 3000)).items():
        dataset = common.load_dataset(source)
        for n, size, thr in SETTINGS if sum(map(len, dataset.labels)) <= MAX_BOXES else ():
            wh = common.get_pixel_sizes(dataset, size)
            np.random.seed(0)
            stock = np.stack([autoanchor.kmean_anchors(dataset, n, size, thr, verbose=False) for _ in range(2)])
            ours = np.stack([fit_anchors(wh, n, thr=thr, seed=seed).anchors for seed in range(3)])
            stock, ours = (
                scores.fitness + scores.bpr for scores in (score_anchors(wh, sets, thr) for sets in (stock, ours))
            )
            table.add(
                dataset=name,
                n=n,
                img_size=size,
                thr=thr,
                yolov5_mean=float(stock.mean()),
                ours_worst=float(ours.min()),
                lead=float(ours.min() - stock.mean()),
            )


def run_median_kmeans(wh, n, seed):
    """The common darknet recipe: start from random boxes, assign by IoU, and move each center to its median."""
    centers = wh[torch.randperm(len(wh), generator=torch.Generator().manual_seed(seed))[:n]]
    for _ in range(300):
        nearest = iou_metric(wh, centers).argmax(1)
        clusters = (wh[nearest == index] for index in range(n))
        moved = torch.stack([boxes.median(0).values if len(boxes) else old for boxes, old in zip(clusters, centers)])
        if moved.equal(centers):
            break
        centers = moved
    return centers


def compare_with_median_kmeans(args, table):
    for name, source in common.list_sources(args.data, generated=(3000,)).items():
        wh = common.get_pixel_sizes(common.load_dataset(source), DARKNET_SIZE)
        for n in 5, 9:
            plain = torch.stack([run_median_kmeans(wh, n, seed) for seed in range(args.seeds)])
            ours = torch.stack([fit_anchors(wh, n, metric="iou", seed=seed).anchors for seed in range(args.seeds)])
            plain, ours = (score_anchors(wh, sets, metric="iou").mean_best for sets in (plain, ours))
            table.add(
                dataset=name,
                n=n,
                img_size=DARKNET_SIZE,
                seeds=args.seeds,
                kmeans_mean=float(plain.mean()),
                kmeans_best=float(plain.max()),
                ours_mean=float(ours.mean()),
                ours_worst=float(ours.min()),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--stages", dest="compare", action="store_const", const=compare_stages)
    modes.add_argument("--few", dest="compare", action="store_const", const=compare_with_greedy)
    modes.add_argument("--settings", dest="compare", action="store_const", const=compare_with_yolov5)
    modes.add_argument("--iou", dest="compare", action="store_const", const=compare_with_median_kmeans)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--effort", type=int)
    parser.add_argument("--out", type=Path, default=common.RESULTS / "quality_local.csv")
    args = parser.parse_args()
    (args.compare or compare_with_reference)(args, common.Table(args.out))


if __name__ == "__main__":
    main()
