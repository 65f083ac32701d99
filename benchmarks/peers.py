"""Compare fits by mean best IoU with darknet's calc_anchors and mmdetection's k-means.

    python -m benchmarks.peers [DIRECTORY_OF_NPZ | DATA_YAML] [--darknet EXECUTABLE] [--mmdet DIRECTORY]

Neither peer is part of this repository. Build AlexeyAB/darknet with a plain `make`, and install mmdetection with

    pip install --no-deps --target DIRECTORY mmdet==3.3.0 mmengine==0.10.7 mmcv-lite==2.0.1 addict markdown-it-py \\
        mdurl platformdirs pycocotools rich shapely termcolor terminaltables yapf

Every tool gets the same boxes, stretched to 416 px as darknet requires, and its anchors are rounded to integers.
"""

import argparse
import logging
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

import autoanchor_torch
from benchmarks import common

SIZE, ANCHORS = 416, 9


@contextmanager
def prepare_ours(_, wh):
    yield lambda seed: autoanchor_torch.fit_anchors(wh, ANCHORS, metric="iou", seed=seed, device="cpu").anchors


@contextmanager
def prepare_darknet(executable, wh):
    """Its time includes reading label files, of 100 rows each. The clock's second is its seed."""

    def fit(_):
        options = f"detector calc_anchors set.data -num_of_clusters {ANCHORS} -width {SIZE} -height {SIZE}".split()
        subprocess.run(
            [executable, *options], cwd=work_directory, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True
        )
        return np.array(re.findall(r"[\d.]+", Path(work_directory, "anchors.txt").read_text()), float).reshape(-1, 2)

    with tempfile.TemporaryDirectory() as work_directory:
        parts = (wh / SIZE).split(100)
        for index, part in enumerate(parts):
            Path(work_directory, f"{index}.txt").write_text("".join(f"0 0.5 0.5 {w} {h}\n" for w, h in part.tolist()))
        Path(work_directory, "list").write_text("".join(f"{index}.jpg\n" for index in range(len(parts))))
        Path(work_directory, "set.data").write_text("classes=1\ntrain=list\n")
        yield fit


@contextmanager
def prepare_mmdet(directory, wh):
    sys.path.insert(0, str(directory))
    sys.modules["mmcv._ext"] = MagicMock()  # compiled operators, which the k-means never calls
    script = runpy.run_path(str(directory / "mmdet/.mim/tools/analysis_tools/optimize_anchors.py"))

    class Optimizer(script["YOLOKMeansAnchorOptimizer"]):
        def get_whs_and_shapes(self):
            return wh.numpy(), np.full((len(wh), 2), SIZE)

    def fit(seed):
        torch.manual_seed(seed)
        return np.stack(optimizer.kmeans_anchors())

    log = logging.getLogger("mmdet")
    optimizer = Optimizer(ANCHORS, 1000, dataset=None, input_shape=[SIZE, SIZE], logger=log, device="cpu")
    yield fit


def measure(tool, path, sets, runs):
    rows = []
    for source in sets:
        wh = torch.from_numpy(np.concatenate(common.load_dataset(source).labels)[:, 3:5])
        wh = wh[((wh > 0) & (wh <= 1)).all(1)] * SIZE  # darknet would complain of the others through a shell
        times, scores = [], []
        with tool(path, wh) as fit:
            for seed in range(runs):
                time.sleep(1 if tool is prepare_darknet and seed else 0)
                start = time.perf_counter()
                anchors = torch.as_tensor(fit(seed)).float().round().clamp_min(1)
                times.append(time.perf_counter() - start)
                scores.append(float(autoanchor_torch.iou_metric(wh, anchors).amax(1).mean()))
        quality = {"mean_iou": statistics.fmean(scores), "worst_iou": min(scores), "best_iou": max(scores)}
        rows.append({"boxes": len(wh), "runs": runs, "seconds": statistics.median(times), **quality})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--darknet", type=Path, metavar="EXECUTABLE")
    parser.add_argument("--mmdet", type=Path, metavar="DIRECTORY")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the sets whose name matches")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=common.RESULTS / "peers_local.csv")
    args = parser.parse_args()
    sets = {name: source for name, source in common.list_sources(args.data).items() if re.search(args.only, name)}
    table = common.Table(args.out)
    for tool, path in (prepare_ours, Path()), (prepare_darknet, args.darknet), (prepare_mmdet, args.mmdet):
        if path:
            rows = common.run_in_new_process(measure, tool, path.resolve(), list(sets.values()), args.runs)
            for name, row in zip(sets, rows):
                table.add(dataset=name, tool=tool.__name__.removeprefix("prepare_"), **row)


if __name__ == "__main__":
    main()
