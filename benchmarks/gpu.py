"""Run the CUDA tests, then time the package on the GPU:  python -m benchmarks.gpu [DIRECTORY_OF_NPZ]

It needs only the package's dependencies and pytest. yolov5's own code is a baseline where it is installed (see
benchmarks.hosts). A directory with coco_train2017.npz and reference.json adds COCO and the gap to the best known fit.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import torch

import autoanchor_torch as at
from autoanchor_torch.ops import scoring
from benchmarks import common, hosts, speed

MAX_DATASET_BOXES = 1_000_000  # larger inputs are timed only as tensors
FIRST_CALLS = "check_anchors", "check_anchors_passing", "fit_anchors", "kmean_anchors"
GAP_SEEDS = 20
load_dataset = cache(common.load_dataset)


def synchronize(device):
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)


def is_tensor_only(source):
    return isinstance(source, int) and source > MAX_DATASET_BOXES


@cache
def load_sizes(source):
    if not is_tensor_only(source):
        return common.get_pixel_sizes(load_dataset(source))
    wh = load_sizes(100_000).repeat(source // 100_000, 1)
    return wh * torch.empty_like(wh).uniform_(0.9, 1.1)


def prepare_call(function, source, device):
    """Return the call to time, with its inputs where a user would have them."""
    if function in ("fit_anchors", "score_anchors"):
        wh = load_sizes(source).to(device)
        if function == "fit_anchors":
            return lambda seed: at.fit_anchors(wh, seed=seed)
        return lambda _: at.score_anchors(wh, wh[:9])
    dataset = load_dataset(source)
    if function == "kmean_anchors":
        return lambda seed: at.kmean_anchors(dataset, seed=seed, device=device)
    if function == "check_anchors_passing":
        at.check_anchors(dataset, fitted := common.make_detector(), force=True)
        return partial(lambda model, _: at.check_anchors(dataset, model), fitted.to(device))
    models = [common.make_detector().to(device) for _ in range(31)]
    return lambda seed: at.check_anchors(dataset, models[seed], force=True, seed=seed, device=device)


def measure_warm_call(call, device):
    """Return the median seconds after the first call, and the peak GPU memory."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
    row = {"seconds": common.time_calls(call, seconds=0.2, wait=partial(synchronize, device))[1]}
    if device.startswith("cuda"):
        row["extra_device_mb"] = (torch.cuda.max_memory_allocated(device) - allocated) / 2**20
    return row


def measure_first_call(function, source, device):
    """Return the seconds of a process's first call, with no kernel cached on disk."""
    wait = partial(synchronize, "cpu" if function == "kmean_anchors" else device)  # it starts CUDA itself
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TRITON_CACHE_DIR=empty, CUDA_CACHE_PATH=empty, PYTORCH_KERNEL_CACHE_PATH=empty)
        torch.use_deterministic_algorithms(True)  # as in a trainer
        return common.time_calls(prepare_call(function, source, device), max_calls=1, wait=wait)[0]


def add_warm_rows(table, sources, gpu):
    for name, source in sources.items():
        dataset_functions = [] if is_tensor_only(source) else ["check_anchors", "kmean_anchors"]
        for function in ["fit_anchors", "score_anchors", *dataset_functions]:
            for device, deterministic in dict.fromkeys([("cpu", False), (gpu, False), (gpu, True)]):
                call = prepare_call(function, source, device)
                torch.use_deterministic_algorithms(deterministic)
                scoring._scored_pairs.clear()  # a process that fits once never builds the kernel
                case = {"dataset": name, "function": function, "device": device, "deterministic": deterministic}
                table.add(**case, **measure_warm_call(call, device))
    return table


def add_population_rows(table, device, box_count, set_count):
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        wh = load_sizes(box_count).to(device)
        call = partial(lambda sets, _: at.score_anchors(wh, sets), wh[: set_count * 9].view(set_count, 9, 2))
        for backend, scoring.MIN_PAIRS_FOR_KERNEL in ("torch", float("inf")), ("triton", 0):
            first, seconds, _ = common.time_calls(call, seconds=0.2, wait=partial(synchronize, device))
            failed = backend == "triton" and not any(scoring._kernels.values())
            table.add(
                dataset=f"generated_{box_count}",
                function=f"score_{set_count}_sets_{'torch_as_triton_failed' if failed else backend}",
                device=device,
                first_call_seconds=first,
                seconds=seconds,
                pairs_per_second=box_count * set_count * 9 / seconds,
            )
    return table


def add_gap_rows(table, directory, device):
    for name, reference in json.loads((directory / "reference.json").read_text()).items():
        wh, best = load_sizes(directory / f"{name}.npz").to(device), reference["best_known"]
        fits = (at.fit_anchors(wh, seed=seed) for seed in range(GAP_SEEDS))
        gap = best["fitness"] + best["bpr"] - min(float(fit.fitness + fit.bpr) for fit in fits)
        table.add(dataset=name, function="fit_anchors", device=device, gap=gap)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--device", default="cuda", help="cpu checks the benchmark itself, on small inputs")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--out", type=Path, help="the CSV to write (default: in benchmarks/results, by GPU model)")
    args = parser.parse_args()
    device, is_dry_run, start = args.device, args.device == "cpu", time.perf_counter()
    if not is_dry_run and not torch.cuda.is_available():
        sys.exit("no CUDA device: nothing was measured")
    gpu_name = "local" if is_dry_run else torch.cuda.get_device_name(device)
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None
    output = args.out or common.RESULTS / f"gpu_{re.sub('[^A-Za-z0-9]+', '_', gpu_name)}.csv"
    table = common.Table(output, gpu=gpu_name, cuda=torch.version.cuda, triton=triton)
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:xdist", "-m", "cuda"]
    status = 0 if is_dry_run or args.skip_tests else subprocess.run(tests, cwd=hosts.ROOT).returncode

    sources = common.list_sources(None, [1000] if is_dry_run else [1000, 30_000, 10_000_000])
    coco = args.data and args.data / "coco_train2017.npz"
    large_name, large = ("coco_train2017", coco) if coco and coco.exists() else ("generated_850000", 850_000)
    large_name, large = next(iter(sources.items())) if is_dry_run else (large_name, large)
    # Each process adds its rows to the file as it measures them, and returns the table.
    table = common.run_in_new_process(add_warm_rows, table, {**sources, large_name: large}, device)
    if args.data and (args.data / "reference.json").exists():
        add_gap_rows(table, args.data, device)
    for function in FIRST_CALLS:
        for search_device in dict.fromkeys(["cpu", device]):
            seconds = common.run_in_new_process(measure_first_call, function, large, search_device)
            case = {"dataset": large_name, "function": function, "device": search_device, "deterministic": True}
            table.add(**case, first_call_seconds=seconds)
    table = common.run_in_new_process(add_population_rows, table, device, *((1000, 8) if is_dry_run else (10**6, 1024)))
    if hosts.get_directory(hosts.RELEASES[0]).exists():
        for name in list(sources)[:2]:  # yolov5 takes minutes on the larger ones
            row = common.run_in_new_process(speed.measure_function, sources[name], "yolov5", "kmean_anchors")
            table.add(dataset=name, function="yolov5_kmean_anchors", device="cpu", seconds=row["seconds"])
    print(f"wrote {output} in {time.perf_counter() - start:.0f} s")
    sys.exit(status)


if __name__ == "__main__":
    main()
