"""The paired trainer's use of yolov5 (model, datasets, validation), and the worker processes that load its batches."""

import logging
import mmap
import multiprocessing
import random
import threading
import warnings
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from benchmarks import hosts
from benchmarks.training import heads, paired_validation, stock_run, tiles
from benchmarks.training.stock_run import BATCH_SIZE


class Dataset(NamedTuple):
    complete: Any  # yolov5's LoadImagesAndLabels of the training split, to which the anchors are fitted
    train: Any  # the same, or its tiles
    validation_batches: list
    class_names: dict
    hyp: dict  # with the loss gains scaled to the class count and image size


def disable_progress_bars():
    """Also avoids tqdm's monitor thread and semaphore, since this process may fork or be killed."""
    initialize = tqdm.__init__
    tqdm.__init__ = lambda self, *args, **kwargs: initialize(self, *args, **{**kwargs, "disable": True})
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())


def import_yolov5(work_directory):
    """Import yolov5 offline and without its logging. Every other function of this module requires it."""
    disable_progress_bars()
    hosts.use_yolov5(work_directory)
    warnings.simplefilter("ignore")
    from yolov5.utils.general import LOGGER

    LOGGER.setLevel(logging.ERROR)
    stock_run.disable_nms_timeout()
    torch.set_num_threads(1)  # the cores are for the workers, and an OpenMP thread pool is not fork-safe


def seed_generators(*keys):
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)


def build_model(class_count, weights_path, seed, head="stock"):
    """Return yolov5n with `head`, and each tensor of the .npz at `weights_path` (or None) whose shape matches."""
    from yolov5.models.yolo import Model

    torch.default_generator.manual_seed(seed)
    model = Model(heads.build_model_config(head), nc=class_count)
    if weights_path:
        state, weights = model.state_dict(), stock_run.read_state_dict(weights_path)
        matching = {
            name: value for name, value in weights.items() if name in state and value.shape == state[name].shape
        }
        model.load_state_dict(matching, strict=False)
    return model


def load_dataset(data_path, img_size, tile_size, single_cls):
    """Cache both splits in RAM at `img_size`, and cut them into tiles unless `tile_size` is None."""
    from yolov5.utils.dataloaders import LoadImagesAndLabels

    data = stock_run.read_data_yaml(data_path)
    names = ["item"] if single_cls else data["names"]
    if not isinstance(names, dict):
        names = dict(enumerate(names))
    hyp = stock_run.read_stock_hyp()
    hyp["cls"] *= len(names) / 80
    hyp["obj"] *= (img_size / 640) ** 2
    options = {"hyp": hyp, "cache_images": "ram", "workers": 0, "single_cls": single_cls}
    train = complete = LoadImagesAndLabels(data["train"], img_size, BATCH_SIZE, augment=True, **options)
    val = LoadImagesAndLabels(data["val"], img_size, paired_validation.BATCH_SIZE, rect=True, pad=0.5, **options)
    if tile_size:
        train = tiles.build_tile_dataset(complete, tiles.TRAIN_TILE_COUNT, tile_size)
        val = tiles.build_tile_dataset(val, tiles.VALIDATION_TILE_COUNT, tile_size)
        # Objectness is a mean over grid cells and the box loss one over targets, so density changes their balance.
        hyp["obj"] *= tiles.compute_label_density(complete) / tiles.compute_label_density(train)
    if len(train) < BATCH_SIZE:
        raise SystemExit(f"{data_path} must have at least {BATCH_SIZE} training images, got {len(train)}")
    return Dataset(complete, train, paired_validation.load_batches(val), names, hyp)


def estimate_target_capacity(dataset):
    """Return a bound on the targets per batch that is rarely exceeded: a mosaic averages under 3 images' labels."""
    counts = np.array([len(labels) for labels in dataset.train.labels])
    image_count = 3 * BATCH_SIZE
    return int(image_count * counts.mean() + 2 * image_count**0.5 * counts.std()) + 64


_worker_state = {}


def _initialize_worker(datasets, image_slots):
    _worker_state.update(datasets=datasets, image_slots=image_slots)


def _compute_anchors(dataset_name, arm, seed, weights_path):
    dataset = _worker_state["datasets"][dataset_name]
    model = build_model(len(dataset.class_names), weights_path, seed, arm.head)
    seed_generators(seed)
    images = dataset.complete
    columns = stock_run.set_anchors(arm.anchors, seed, images, model, dataset.hyp["anchor_t"], images.img_size)
    return model.model[-1].anchors.tolist(), columns


def _compute_map(dataset_name, candidates):
    dataset = _worker_state["datasets"][dataset_name]
    return paired_validation.compute_map(candidates, dataset.validation_batches, dataset.class_names)


def _load_batch(dataset_name, image_indices, seed, step, slot):
    dataset, targets = _worker_state["datasets"][dataset_name].train, []
    seed_generators(seed, step)
    for batch_index, image_index in enumerate(image_indices):
        image, image_targets, *_ = dataset[image_index]
        _worker_state["image_slots"][slot, batch_index] = image.numpy()
        image_targets[:, 0] = batch_index
        targets.append(image_targets.numpy())
    return np.concatenate(targets)


class WorkerPool(ProcessPoolExecutor):
    """Processes that serve every job. They fork at the first task, which should precede the initialization of CUDA.

    Images are returned through an anonymous shared mapping, which the size of /dev/shm does not limit.
    """

    def __init__(self, datasets, input_size, worker_count):
        shape = 2 * worker_count, BATCH_SIZE, 3, input_size, input_size
        self.datasets = datasets
        self.image_slots = np.frombuffer(mmap.mmap(-1, int(np.prod(shape))), np.uint8).reshape(shape)
        context = multiprocessing.get_context("fork")
        super().__init__(worker_count, context, _initialize_worker, (datasets, self.image_slots))

    def submit_anchors(self, dataset_name, arm, seed, weights_path):
        """Return a future of the arm's anchors in grid units and of the columns that describe them."""
        return self.submit(_compute_anchors, dataset_name, arm, seed, weights_path)

    def submit_validation(self, dataset_name, candidates):
        """Return a future of the mAP columns, for the result of `predict_candidates`."""
        return self.submit(_compute_map, dataset_name, candidates)

    def generate_batches(self, dataset_name, seed, epochs):
        """Yield (images, targets) for each step, without an epoch's incomplete batch. The next step reuses `images`.

        A batch depends on `seed` and its step only, not on the number of workers.
        """
        image_count, slot_count = len(self.datasets[dataset_name].train), len(self.image_slots)
        generator = np.random.default_rng(seed)
        order = [generator.permutation(image_count)[: image_count - image_count % BATCH_SIZE] for _ in range(epochs)]
        batches = np.reshape(order, (-1, BATCH_SIZE)).tolist()
        futures = (
            self.submit(_load_batch, dataset_name, image_indices, seed, step, step % slot_count)
            for step, image_indices in enumerate(batches)
        )
        pending = deque(islice(futures, slot_count))
        for step in range(len(batches)):
            targets = pending.popleft().result()
            yield torch.from_numpy(self.image_slots[step % slot_count]), torch.from_numpy(targets)
            pending.extend(islice(futures, 1))
