"""Compare the recall of the default refit with that of a plain fit:  python -m benchmarks.refit [DATA]

Each value is the minimum over three image sizes and three sets of strides. DATA is as for benchmarks.speed.
"""

import argparse
import itertools
import logging
from pathlib import Path

import autoanchor_torch as at
from benchmarks import common

IMAGE_SIZES = 320, 640, 1280
STRIDES = (8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--out", type=Path, default=common.RESULTS / "refit_local.csv")
    args = parser.parse_args()
    logging.getLogger("autoanchor_torch").setLevel(logging.ERROR)
    table = common.Table(args.out)
    for name, source in common.list_sources(args.data).items():
        dataset, row = common.load_dataset(source), {}
        cases = list(itertools.product([at.load_boxes(dataset, size) for size in IMAGE_SIZES], STRIDES))
        for objective in "plain", "default":
            fits = [at.fit_model(boxes, strides=strides, plain=objective == "plain") for boxes, strides in cases]
            row[f"resolved_{objective}"] = min(fit.resolved_after for fit in fits)
            row[f"bpr_{objective}"] = min(float(fit.bpr) for fit in fits)
            row[f"training_bpr_{objective}"] = min(fit.training_bpr_after for fit in fits)
        table.add(dataset=name, **row)


if __name__ == "__main__":
    main()
