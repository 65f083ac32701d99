"""`check_anchors`, `kmean_anchors` and `check_anchor_order`, with yolov5's signatures."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._constants import MIN_BPR
from .._formatting import as_numbers, format_pairs, format_yaml_block
from .._logging import logger
from ..datasets.boxes import InputSize, as_boxes, check_input_size, load_boxes
from ..diagnostics.plot import plot_anchors
from ..diagnostics.report import FitReport
from ..fitting.evaluation import Evaluation, FitProblem, select_weights
from ..fitting.hyperparameters import get_dataset_hyp
from ..fitting.refit import refit_anchors, warn_of_few_sizes, warn_of_small_labels
from ..models.head import Head
from ..ops.device import Device, limit_threads, resolve_device, select_search_device
from ..ops.fit import fit_sizes
from ..ops.layers import are_misplaced, are_placeholders, is_order_reversed
from ..ops.metrics import MatchRule, Metric
from ..ops.scoring import AnchorScores
from ..ops.search import SearchConfig
from ..ops.validation import ArrayLike, Scales, as_strides, check_fraction
from .introspection import are_plots_enabled, find_ema_model, find_run_directory, is_being_built, use_trainer_log

_LOGGED_DIGITS = 4


@use_trainer_log()
@limit_threads()
def check_anchors(
    dataset: Any,
    model: Any,
    thr: float = 4.0,
    imgsz: InputSize = 640,
    *,
    force: bool = False,
    min_bpr: float = MIN_BPR,
    seed: int = 0,
    device: Device | None = None,
    plain: bool = False,
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
) -> None:
    """Check that a model's anchors fit the labels, and refit them in place if they do not.

    A refit runs for placeholder anchors, if BPR is `min_bpr` or less, if a class is mostly unmatched, and with `force`.
    It is kept if it fixes that failure or, with `force`, fits better. Inside a trainer, the new anchors are also saved
    to the run's directory as anchors.yaml and anchors.png.

    Args:
        dataset: A trainer's dataset, a torch `Dataset`, `Boxes`, a path, or (N, 2) pixels at `imgsz`. Unless it has
            a trainer's `hyp`, the augmentation is assumed to be yolov5's default.
        model: A model or head with `anchors` or `anchor_grid`.
        thr: The trainer's `anchor_t`.
        imgsz: The network's input in pixels: the long side, or (width, height).
        force: Refit even if the anchors pass.
        min_bpr: The best possible recall that the anchors must exceed.
        seed: As in `fit_anchors`.
        device: Where a refit searches, by default the CPU. The check always runs there.
        plain: Use the objective of `fit_anchors`, and assign the anchors to layers by area.
        weights: "small", "balanced", or (N,) as in `fit_anchors` for the boxes of `load_boxes(dataset)`.
        scales: As in `fit_anchors`.

    Raises:
        ValueError: If an argument is invalid, `model` has no anchors, or it has placeholders and there are no labels.
    """
    rule = MatchRule.from_metric("ratio", thr)
    SearchConfig(rule, 1, seed)  # an invalid argument raises even if no refit follows
    check_input_size(imgsz, "imgsz")
    check_fraction(min_bpr, "min_bpr")
    device = None if device is None else resolve_device(device)

    head = Head(model)
    boxes = as_boxes(dataset, imgsz, allow_empty=True)
    restored = head.get_restored_anchors()
    anchors = head.get_anchors() if restored is None else restored
    if not len(boxes):
        if are_placeholders(anchors):
            raise ValueError("model has placeholder anchors, and dataset has no labels to fit anchors to")
        logger.warning("dataset has no labels, so the anchors are not checked")
        _repair_head(head, restored)
        _update_ema(head, model)
        _log_anchors("In effect", anchors, head.strides)
        return

    problem = FitProblem(boxes, head.strides, rule, get_dataset_hyp(dataset), min_bpr, plain, weights, scales)
    current = Evaluation(problem, anchors)
    report = FitReport(current, sampled=True)
    _log_check(report, force)

    needs_refit = bool(current.failure or force)
    result = _refit_head(head, current, force, seed, device) if needs_refit else current

    if result is current:
        _repair_head(head, restored)
    else:
        head.set_anchors(result.anchors)
    _update_ema(head, model)

    _log_advice(report if result is current else FitReport(result, sampled=True), needs_refit)
    with _warn_on_error("anchors.yaml or anchors.png was not saved"):
        _save_to_run_directory(model, current, result)
    _log_result(current, result, imgsz)


@use_trainer_log()
@limit_threads()
def kmean_anchors(
    dataset: Any = None,
    n: int = 9,
    img_size: InputSize = 640,
    thr: float = 4.0,
    gen: int = 1000,
    verbose: bool = True,
    *,
    path: Any = None,
    seed: int = 0,
    device: Device | None = None,
    data_format: str | None = None,
    metric: Metric = "ratio",
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
    strides: ArrayLike | None = None,
) -> np.ndarray:
    """Fit anchors to a dataset, and log them as a block for a model file.

    Args:
        dataset: Anything that `check_anchors` takes.
        n: The total number of anchors.
        img_size: The network's input in pixels: the long side, or (width, height).
        thr: The trainer's `anchor_t`.
        gen: The maximum number of generations. 0 runs only k-means.
        verbose: Also log the number of generations.
        path: The name of `dataset` up to yolov5 v5.0.
        seed: As in `fit_anchors`.
        device: As in `fit_anchors`.
        data_format: As in `load_boxes`.
        metric: As in `fit_anchors`.
        weights: As in `check_anchors`.
        scales: As in `fit_anchors`.
        strides: (layers,) pixels. With them the fit is that of `check_anchors`, and without, that of `fit_anchors`.

    Returns:
        (n, 2) float32 pixels: ascending by area or, with `strides`, layer by layer in their order.

    Raises:
        TypeError: Unless exactly one of `dataset` and `path` is given.
        ValueError: If an argument is invalid, or there are no labels.
    """
    if (dataset is None) == (path is None):
        raise TypeError("pass either dataset or path: a loaded dataset, or the path of a data.yaml")
    # Invalid arguments raise before a long scan.
    check_input_size(img_size, "img_size")
    config = SearchConfig(MatchRule.from_metric(metric, thr), n, seed, gen)
    device = None if device is None else resolve_device(device)
    layer_strides = None if strides is None else as_strides(strides)
    if layer_strides is not None and n % len(layer_strides):
        raise ValueError(f"n is {n}, which is not a multiple of the {len(layer_strides)} strides")
    source = path if dataset is None else dataset
    if isinstance(source, (str, os.PathLike)):
        source = load_boxes(source, img_size, data_format=data_format)
    boxes = as_boxes(source, img_size)

    warn_of_small_labels(boxes.wh)
    device = select_search_device(device, boxes.wh.device, len(boxes))
    _log_search(n, boxes.wh, device)
    scores: AnchorScores
    if layer_strides is None:
        scores = fit = fit_sizes(boxes.wh, config, select_weights(weights, boxes), scales, device)
        layers, generations = fit.anchors.cpu().view(-1, n if n % 3 else 3, 2), fit.generations
    else:
        problem = FitProblem(boxes, layer_strides, config.rule, get_dataset_hyp(source), weights=weights, scales=scales)
        shape = len(layer_strides), n // len(layer_strides)
        result, generations = refit_anchors(problem, shape, device=device, seed=seed, gen=gen)
        scores, layers = result.scores, result.anchors
        for message in result.list_shortfalls():
            logger.warning(message)
    if verbose:
        logger.info(f"Evolved anchors with Genetic Algorithm for {generations} generations")
    _log_scores(scores, layers.flatten(0, 1), thr, img_size)
    _log_anchors("To use them, paste into the model *.yaml", layers, layer_strides)
    return layers.flatten(0, 1).numpy()


def _refit_head(head: Head, current: Evaluation, force: bool, seed: int, device: Device | None) -> Evaluation:
    """Return the evaluation of the anchors that `head` should have, which is `current` if the refit is no better."""
    problem, (layer_count, per_layer, _) = current.problem, current.anchors.shape
    if head.strides is None:
        logger.info("The model has no `stride` or `strides`, so the anchors are fitted without them")
    device = select_search_device(device, problem.boxes.wh.device, len(problem.boxes), head.device)
    _log_search(layer_count * per_layer, problem.boxes.wh, device)
    result, _ = refit_anchors(
        problem, (layer_count, per_layer), current, force=force, device=device, quantize=head.as_stored, seed=seed
    )
    if result is current:
        logger.info("Done. The new anchors are no better, proceeding with original anchors")
    return result


def _repair_head(head: Head, restored: Tensor | None) -> None:
    """Fix inconsistencies in a head whose anchors are kept. `restored` is from `Head.get_restored_anchors`."""
    if restored is not None:
        head.set_anchors(restored)
        logger.warning("the trainer scaled the anchors wrongly when it built the model: the model file's are restored")
    elif not head.is_consistent():
        head.set_anchors(head.get_anchors())
        logger.warning("anchor_grid disagreed with the anchors that the loss uses, and is now set to them")
    elif head.strides is not None and are_misplaced(head.get_anchors(), head.strides):
        logger.warning(
            "a finer stride has larger anchors than a coarser one: reorder the model file's rows, or force a refit"
        )


def _update_ema(head: Head, model: Any) -> None:
    """Copy the anchors to the EMA model, which checkpoints contain: if restored, it would lag by thousands of steps."""
    ema_model = find_ema_model(model)
    if ema_model is not None:
        ema_head, anchors = Head(ema_model), head.get_anchors()
        if ema_head.get_anchors().shape == anchors.shape and not ema_head.get_anchors().equal(anchors):
            ema_head.set_anchors(anchors)


def _save_to_run_directory(model: Any, current: Evaluation, result: Evaluation) -> None:
    directory, problem = find_run_directory(model), result.problem
    # With --exist-ok, the files of an earlier run are replaced even without a refit.
    if directory is None or (result is current and not (directory / "anchors.yaml").exists()):
        return
    strides = "" if problem.strides is None else f"strides: {as_numbers(problem.strides)}\n"
    (directory / "anchors.yaml").write_text(f"{format_yaml_block(result.anchors, problem.strides)}\n{strides}", "utf-8")
    logger.info(f"Saved the anchors to {directory / 'anchors.yaml'}")
    if are_plots_enabled(model):
        old_anchors = None if result is current or current.has_placeholders else current.anchors
        with suppress(ImportError):  # matplotlib is optional
            plot_anchors(problem.boxes, result.anchors, old_anchors, problem.rule.thr, path=directory / "anchors.png")


@contextmanager
def _warn_on_error(message: str) -> Iterator[None]:
    """Log an exception instead of raising it, for output that must never abort training."""
    try:
        yield
    except Exception as error:
        logger.warning(f"{message}, after {error!r}")


def _log_check(report: FitReport, force: bool) -> None:
    current, verdict = report.evaluation, "Current anchors pass the check"
    warn_of_small_labels(current.problem.boxes.wh)
    if current.failure or force:
        verdict = f"{current.failure or 'A refit is forced'}, attempting to improve..."
    else:
        with suppress(Exception):  # `_log_advice` evaluates this again, and logs the error
            verdict = verdict if report.describe_dropping() else "Current anchors are a good fit to dataset"
    logger.info(
        f"{current.match_counts.mean():.2f} anchors/target, {current.bpr:.3f} Best Possible Recall (BPR). {verdict}"
    )


def _log_advice(report: FitReport, is_refitted: bool) -> None:
    with _warn_on_error("no advice on the labels"):
        for message in report.evaluation.list_shortfalls() if is_refitted else ():
            logger.warning(message)
        if warning := report.describe_dropping():
            logger.warning(warning)
        for message in report.list_advice(is_refitted, "To try it, pass force=True or use `autoanchor run --force`"):
            logger.info(message)


def _log_result(current: Evaluation, result: Evaluation, img_size: InputSize) -> None:
    problem = result.problem
    if result is current:
        _log_anchors("In effect", result.anchors, problem.strides)
        return
    with _warn_on_error("no scores for the new anchors"):
        logger.info(f"BPR after augmentation: {current.training_bpr:.4f} before, {result.training_bpr:.4f} after")
        _log_scores(result.scores, result.anchors.flatten(0, 1), problem.rule.thr, img_size)
    title = "Done. The model has the new anchors. To reuse them, paste into the model *.yaml"
    _log_anchors(title, result.anchors, problem.strides)


def _log_anchors(title: str, anchors: Tensor, strides: Tensor | None) -> None:
    logger.info(f"{title}:\n{format_yaml_block(anchors, strides, _LOGGED_DIGITS)}")


def _log_search(n: int, wh: Tensor, device: torch.device) -> None:
    warn_of_few_sizes(wh, n)
    logger.info(f"Running kmeans for {n} anchors on {len(wh)} points, on {device}...")


def _log_scores(scores: AnchorScores, anchors: Tensor, thr: float, img_size: InputSize) -> None:
    logger.info(
        f"thr={1 / thr:.2f}: {scores.bpr:.4f} best possible recall, {scores.aat:.2f} anchors past thr, "
        f"fitness={scores.fitness:.4f}"
    )
    logger.info(
        f"n={len(anchors)}, img_size={img_size}, metric_all={scores.mean_score:.3f}/{scores.mean_best:.3f}-mean/best, "
        f"past_thr={scores.past_thr:.3f}-mean: {format_pairs(anchors, _LOGGED_DIGITS)}"
    )


@use_trainer_log()
def check_anchor_order(m: Any) -> None:
    """Reverse the layers of a head's anchors in place if their areas decrease as the strides increase.

    While a model is being built, trainers differ in what they compare and in the unit of `m.anchors`, and each
    trainer's own rule applies. A built head is reversed in pixels, so no anchor is rescaled.

    Args:
        m: A detection head with `anchors` (layers, per layer, 2) and `stride` (layers,).

    Raises:
        ValueError: If `m` is a built module without anchors.
    """
    if isinstance(m, nn.Module) and not is_being_built(m):
        head = Head(m)
        if head.strides is not None and is_order_reversed(head.get_anchors(), head.strides):
            logger.info("Reversing anchor order")
            head.set_anchors(head.get_anchors().flip(0))
        return
    grid = getattr(m, "anchor_grid", None)
    buffers = [m.anchors, grid] if isinstance(grid, Tensor) else [m.anchors]
    areas = buffers[-1].float().cpu().prod(-1).flatten(1)
    before_v6_2 = len(buffers) == 2 or (hasattr(m, "onnx_dynamic") and not hasattr(m, "export"))
    growth = areas[-1, -1] - areas[0, 0] if before_v6_2 else areas[-1].mean() - areas[0].mean()
    if float(growth) * float(m.stride[-1] - m.stride[0]) < 0:
        logger.info("Reversing anchor order")
        with torch.no_grad():
            for buffer in buffers:
                buffer.copy_(buffer.flip(0))
