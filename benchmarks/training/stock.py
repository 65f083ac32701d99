"""Train yolov5n with its default anchors, yolov5's refit and ours, and compare their mAP.

    python -m benchmarks.training DATA_YAML [--weights yolov5n.pt] [--img 192] [--epochs 30] [--seeds 0 1 2]

An arm is `default`, `yolov5`, `ours`, `plain` (our fit without strides), or a model file whose anchors are used.
Runs that the CSV already contains are skipped, so the command resumes where it stopped.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

from benchmarks import hosts
from benchmarks.training import run_table, stock_run

DEFAULT_ARMS = ("default", "yolov5", "ours")


def train_in_subprocess(args, arm, seed):
    """Return the measured columns of one run."""
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        log_path = work_directory / "train.log"
        print(f"training {arm}, seed {seed}; its log is {log_path}", flush=True)
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=stock_run.run_training, args=(args, arm, seed, work_directory))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"training failed:\n{log_path.read_text('utf-8')[-3000:]}")
        return json.loads((work_directory / "row.json").read_text())


def parse_existing_file(text):
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text).absolute()


def parse_arm(text):
    return text if text in (*DEFAULT_ARMS, "plain") else parse_existing_file(text)


def get_dataset_name(data_path):
    return f"{data_path.resolve().parent.name}/{data_path.stem}".removesuffix("/data")


def add_run_arguments(parser, *, img_size, epochs, parse_arm=parse_arm):
    """Add the options that both training benchmarks have."""
    parser.add_argument("--img", type=int, default=img_size)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", type=parse_arm, default=DEFAULT_ARMS)
    parser.add_argument("--out", type=Path, default=hosts.ROOT / "benchmarks/results/training_local.csv")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--name", help="the dataset column (default: pcb for pcb/data.yaml, pcb/v2 for pcb/v2.yaml)")
    parser.add_argument(
        "--weights", type=parse_existing_file, help="fine-tune a checkpoint, or yolov5n's state dict as .npz"
    )
    parser.add_argument("--hyp", type=parse_existing_file, help="overrides for hyp.scratch-low.yaml")
    add_run_arguments(parser, img_size=192, epochs=30)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--bfloat16", action="store_true", help="mixed precision, for a CPU that supports it")
    args = parser.parse_args(argv)
    args.data = args.data.absolute()
    setting = run_table.make_setting(
        img_size=args.img,
        epochs=args.epochs,
        weights=args.weights and args.weights.name,
        hyp=args.hyp and args.hyp.name,
    )
    setting["dataset"] = args.name or get_dataset_name(args.data)
    run_table.prepare_file(args.out)

    for seed in args.seeds:
        for arm in args.arms:
            key = {**setting, "arm": Path(arm).stem, "seed": str(seed)}
            if run_table.find_rows(args.out, key):
                print(f"skipping {arm}, seed {seed}: {args.out} contains that run for {key['dataset']}")
                continue
            row = {**key, **train_in_subprocess(args, arm, seed)}
            print(row, flush=True)
            run_table.append_row(args.out, row)
    rows = [row for row in run_table.find_rows(args.out, setting) if int(row["seed"]) in args.seeds]
    print(run_table.format_summary(rows))
