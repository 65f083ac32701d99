"""Time AutoAnchor inside the train.py of yolov5 7.0.14, with its default flags: yolov5's own, and ours.

    python -m benchmarks.hook DATA_YAML... [--device 0] [--search-device cuda] [--repeats N]

Each run is a new, offline process, and the two tools alternate. The time is from the return of the last data loader to
the trainer's `model.half()`, so it includes the imports, the log and the files of a first call. The trainer then exits.
It writes its label caches into the dataset, as in any training run. `plots_saved` counts the runs that
left an anchors.png.
"""

import argparse
import compileall
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import yaml

import autoanchor_torch
from benchmarks import hosts

TOOLS = "yolov5", "ours"


class HookFinished(Exception):
    """Stops the trainer. Its argument is the time from `time.perf_counter`."""


def measure_hook(data_path, tool, work_directory, device, search_device):
    """Run the trainer up to the end of the hook, and return the hook's seconds and the number of boxes."""
    multiprocessing.set_start_method(None, force=True)  # the platform's default, as in a trainer started from a shell
    package = hosts.use_yolov5(work_directory)
    sys.argv[1:] = []  # `train.run` parses them
    if tool == "ours":
        autoanchor_torch.patch(device=search_device)
    from yolov5 import train

    create_dataloader, datasets, start_times = train.create_dataloader, [], []

    def create_timed_dataloader(*args, **options):
        loader, dataset = create_dataloader(*args, **options)
        datasets.append(dataset)
        start_times.append(time.perf_counter())
        return loader, dataset

    def stop_trainer(model):
        raise HookFinished(time.perf_counter())

    train.create_dataloader = create_timed_dataloader
    torch.nn.Module.half = stop_trainer
    try:
        train.run(
            data=str(write_absolute_config(data_path, work_directory)),
            cfg=str(package / "models/yolov5n.yaml"),
            hyp=str(package / "data/hyps/hyp.scratch-low.yaml"),
            weights="",
            device=device,
            workers=0,  # workers would prefetch batches on the same cores, during the hook
            project=str(work_directory),
        )
    except HookFinished as finished:
        return finished.args[0] - start_times[-1], sum(map(len, datasets[0].labels))
    raise RuntimeError("the trainer did not call model.half()")


def write_absolute_config(data_path, directory):
    """Copy a data.yaml to `directory` with an absolute `path`, which yolov5 would resolve against its package."""
    config = yaml.safe_load(data_path.read_text("utf-8"))
    config["path"] = str((data_path.parent / (config.get("path") or "")).resolve())
    config.pop("download", None)
    (directory / "data.yaml").write_text(yaml.safe_dump(config), "utf-8")
    return directory / "data.yaml"


def main():
    from benchmarks import common  # not in the trainer's process, where it would import our modules before the hook

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA_YAML")
    parser.add_argument("--device", default="cpu", help="the trainer's --device")
    parser.add_argument("--search-device", help="the `device` of `patch`")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each tool on each dataset")
    parser.add_argument("--out", type=Path, default=common.RESULTS / "hook_local.csv")
    args = parser.parse_args()
    # As pip does on installation. Otherwise, with PYTHONDONTWRITEBYTECODE, every run would time the compiler.
    for directory in hosts.require_yolov5(), Path(autoanchor_torch.__file__).parent:
        compileall.compile_dir(directory, quiet=2)
    table = common.Table(args.out, yolov5="7.0.14", device=args.device, search_device=args.search_device or "default")

    for data_path in args.data:
        runs = {tool: [] for tool in TOOLS}
        for tool in TOOLS * args.repeats:
            with tempfile.TemporaryDirectory() as directory:
                arguments = data_path, tool, Path(directory), args.device, args.search_device
                seconds, box_count = common.run_in_new_process(measure_hook, *arguments)
                runs[tool].append((seconds, Path(directory, "exp/anchors.png").exists()))
        stock_seconds = statistics.median(seconds for seconds, _ in runs["yolov5"])
        for tool in TOOLS:
            times, plot_flags = zip(*runs[tool])
            median = statistics.median(times)
            row = {"seconds": median, "min_seconds": min(times), "max_seconds": max(times), "runs": len(times)}
            if tool == "ours":
                row.update(speedup=stock_seconds / median, plots_saved=sum(plot_flags))
            table.add(dataset=data_path.resolve().parent.name, boxes=box_count, tool=tool, **row)


if __name__ == "__main__":
    main()
