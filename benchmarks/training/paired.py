"""Fine-tune yolov5n with several anchor sets at once, on identical batches, and compare their mAP.

    python -m benchmarks.training.paired DATA_YAML... --weights yolov5n.npz --seeds 0 1 2 --device 0 --out runs.csv
    python -m benchmarks.training.paired --self-check --weights yolov5n.npz --device 0
    python -m benchmarks.training.run_table runs.csv

A job trains all arms for one dataset and seed. An arm is `default`, `yolov5`, `ours`, `plain`, or the path of a model
file with 3 anchors per layer, in which {dataset} is replaced by the dataset's name. The suffix +p2 or +p2-appended
adds a layer of stride 4. Runs that the CSV contains are skipped.

The model, augmentation and validation are yolov5's; the loss, SGD and EMA are equivalent to its own. Unlike train.py,
this drops the incomplete batch of each epoch, and a float16 overflow discards one batch instead of one update.
"""

import argparse
import copy
import gc
import math
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Union

import torch

from benchmarks.training import heads, paired_check, paired_data, paired_step, paired_validation, run_table, stock
from benchmarks.training.stock_run import BATCH_SIZE

FIRST_REPORT_STEP, REPORT_INTERVAL = 100, 1000


class ArmSpec(NamedTuple):
    anchors: Union[str, Path]
    head: str


def parse_arms(texts, dataset_name):
    """Return {arm name: ArmSpec} for `texts` of the form ANCHORS or ANCHORS+HEAD."""
    arms = {}
    for text in texts:
        head = next((head for head in heads.HEADS if text.endswith(f"+{head}")), "stock")
        anchors = text.removesuffix(f"+{head}")
        name = Path(anchors).stem + text.removeprefix(anchors)
        if name in arms:
            raise argparse.ArgumentTypeError(f"arm names (file stems) must be unique, got {name} twice")
        arms[name] = ArmSpec(stock.parse_arm(anchors.replace("{dataset}", dataset_name)), head)
    return arms


def parse_device(text):
    return torch.device(f"cuda:{text}" if text.isdigit() else "cuda:0" if text == "cuda" else text)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=stock.parse_existing_file, nargs="*")
    add("--weights", type=stock.parse_existing_file, required=True, help="yolov5n's state dict as .npz")
    stock.add_run_arguments(parser, img_size=640, epochs=100, parse_arm=str)
    add("--tile-size", type=int, help="train and validate on tiles of this size at the object scale of --img")
    add("--single-cls", action="store_true", help="merge all classes into one")
    add("--nominal-batch-size", type=int, default=64, help="images per optimizer update (default: 64)")
    add("--device", type=parse_device, default="cpu", help="cpu, or the index of a CUDA device")
    add("--workers", type=int, default=max(1, min(os.cpu_count() - 2, 14)), help="data loading processes")
    add("--time-limit", type=float, default=math.inf, help="seconds after which no job starts")
    add("--self-check", action="store_true", help="check and time the training step on --device, then exit")
    args = parser.parse_args(argv)

    if args.workers < 1:
        parser.error(f"--workers must be at least 1, got {args.workers}")
    args.input_size = args.tile_size or args.img
    args.datasets = {stock.get_dataset_name(path): path for path in args.data}
    if not args.data and not args.self_check:
        parser.error("at least one DATA_YAML is required")
    if args.img % 32 or args.input_size % 32 or args.input_size > args.img:
        parser.error(f"--tile-size {args.input_size} and --img {args.img} must be multiples of 32, in ascending order")
    if len(args.datasets) < len(args.data):
        parser.error("dataset names must be unique")
    try:
        args.arms = {name: parse_arms(args.arms, name) for name in args.datasets}
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    return args


@contextmanager
def use_yolov5():
    with tempfile.TemporaryDirectory() as directory:
        paired_data.import_yolov5(Path(directory))
        yield


def select_device(device):
    if device.type == "cuda":
        torch.cuda.set_device(device)


def find_pending_jobs(args, setting):
    """Return {(dataset name, seed): arm names} for the missing runs, by seed, so a time limit leaves complete seeds."""
    completed = {(row["dataset"], row["seed"], row["arm"]) for row in run_table.find_rows(args.out, setting)}
    jobs = {
        (name, seed): [arm for arm in args.arms[name] if (name, str(seed), arm) not in completed]
        for seed in args.seeds
        for name in args.datasets
    }
    return {job: arm_names for job, arm_names in jobs.items() if arm_names}


def build_trainer(args, dataset, seed, arms):
    """Return a trainer for `arms`, a list of (head, anchors in grid units)."""
    initial_models = {
        head: paired_data.build_model(len(dataset.class_names), args.weights, seed, head) for head in dict(arms)
    }
    models = []
    for head, anchors in arms:
        model = copy.deepcopy(initial_models[head])
        model.model[-1].anchors[:] = torch.tensor(anchors)
        models.append(model.half().float())  # as train.py does before its first step
    return paired_step.PairedTrainer(
        models,
        dataset.hyp,
        input_size=args.input_size,
        target_capacity=paired_data.estimate_target_capacity(dataset),
        device=args.device,
    )


def train_arms(trainer, batches, schedule):
    start = time.perf_counter()
    loader_wait = 0.0
    for step, settings in enumerate(schedule, 1):
        request_time = time.perf_counter()
        batch = next(batches)
        loader_wait += time.perf_counter() - request_time
        trainer.run_step(*batch, settings)
        if step in (FIRST_REPORT_STEP, len(schedule)) or step % REPORT_INTERVAL == 0:
            losses = " ".join(f"{loss:.3f}" for loss in trainer.get_losses())
            elapsed = time.perf_counter() - start
            rate = f"{step * BATCH_SIZE / elapsed:.0f} images/s x {len(trainer.arms)} arms"
            print(f"  step {step}/{len(schedule)}: {rate}, loader wait {loader_wait / elapsed:.0%}, loss {losses}")


def run_job(args, pool, dataset_name, seed, arms):
    """Train `arms`, which maps each name to its anchors and their columns. Return (row, future of mAP) for each."""
    dataset = pool.datasets[dataset_name]
    start = time.perf_counter()
    specs = args.arms[dataset_name]
    trainer = build_trainer(args, dataset, seed, [(specs[name].head, anchors) for name, (anchors, _) in arms.items()])
    steps_per_epoch = len(dataset.train) // BATCH_SIZE
    schedule = list(paired_step.generate_schedule(dataset.hyp, args.epochs, steps_per_epoch, args.nominal_batch_size))
    training_start = time.perf_counter()
    train_arms(trainer, pool.generate_batches(dataset_name, seed, args.epochs), schedule)

    inference_start = time.perf_counter()
    image_batches = [images.to(args.device) for images, *_ in dataset.validation_batches]
    job_columns = {
        "dataset": dataset_name,
        "seed": seed,
        "device": torch.cuda.get_device_name(args.device) if trainer.is_cuda else "cpu",
        "truncated_targets": trainer.truncated_target_count,
    }
    results = []
    for (name, (_, anchor_columns)), arm in zip(arms.items(), trainer.arms):
        candidates = paired_validation.predict_candidates(arm.export_ema_model(), image_batches)
        results.append(
            ({**job_columns, "arm": name, **anchor_columns}, pool.submit_validation(dataset_name, candidates))
        )
    print(
        f"  setup {training_start - start:.1f} s, training {inference_start - training_start:.1f} s, "
        f"inference {time.perf_counter() - inference_start:.1f} s, "
        f"overflows {[arm.count_overflows() for arm in trainer.arms]}"
    )
    return results


def run_jobs(args, jobs, setting, start):
    datasets = {
        name: paired_data.load_dataset(args.datasets[name], args.img, args.tile_size, args.single_cls)
        for name in dict.fromkeys(name for name, _ in jobs)
    }
    with paired_data.WorkerPool(datasets, args.input_size, args.workers) as pool:
        # All anchors are computed first and in parallel, so the GPU never waits for a fit and a bad arm fails early.
        futures = {
            (name, seed): {arm: pool.submit_anchors(name, args.arms[name][arm], seed, args.weights) for arm in arms}
            for (name, seed), arms in jobs.items()
        }
        select_device(args.device)
        job_arms = {job: {arm: future.result() for arm, future in arms.items()} for job, arms in futures.items()}
        for index, ((name, seed), arms) in enumerate(job_arms.items()):
            elapsed = time.perf_counter() - start
            if elapsed > args.time_limit:
                print(f"--time-limit {args.time_limit:g} s exceeded: {len(jobs) - index} jobs not started")
                break
            print(f"job {index + 1}/{len(jobs)} at {elapsed:.0f} s: {name}, seed {seed}")
            for row, future in run_job(args, pool, name, seed, arms):
                run_table.append_row(args.out, {**setting, **row, **future.result()})
            gc.collect()  # destroying a CUDA graph during the next capture would invalidate that capture


def main(argv=None):
    args = parse_arguments(argv)
    start = time.perf_counter()
    if args.self_check:
        with use_yolov5():
            select_device(args.device)
            paired_check.run_self_check(args.device, args.input_size, args.weights)
        return
    setting = run_table.make_setting(
        img_size=args.img,
        epochs=args.epochs,
        weights=args.weights.name,
        trainer="paired",
        tile_size=args.tile_size,
        single_cls=args.single_cls or None,
        nominal_batch_size=args.nominal_batch_size,
    )
    run_table.prepare_file(args.out)
    if jobs := find_pending_jobs(args, setting):
        with use_yolov5():
            run_jobs(args, jobs, setting, start)
    rows = run_table.find_rows(args.out, setting)
    print(run_table.format_summary([r for r in rows if r["dataset"] in args.datasets and int(r["seed"]) in args.seeds]))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
