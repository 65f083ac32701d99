"""`check_anchors`, `kmean_anchors` and `check_anchor_order`, with yolov5's signatures."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._constants import MIN_BPR, MULTI_SCALE_FACTORS
from .._formatting import as_numbers, format_pairs, format_yaml_block
from .._logging import logger
from ..datasets.boxes import DEFAULT_INPUT_SIZE, InputSize, check_input_size, load_boxes
from ..diagnostics.advice import list_quick_findings, warn_of_few_sizes, warn_of_small_labels
from ..diagnostics.anchor_notes import format_annotated_block
from ..diagnostics.background_plot import save_plot_in_background
from ..diagnostics.metrics import FitMetrics
from ..diagnostics.verdict import describe_dropping
from ..fitting.evaluation import Evaluation
from ..fitting.problem import FitProblem, build_problem, log_assumed_strides
from ..fitting.refit import refit_anchors
from ..models.anchors import ModelAnchors
from ..models.head import Head
from ..ops.device import Device, limit_threads, resolve_device
from ..ops.fit import fit_sizes
from ..ops.layers import are_misplaced, is_order_reversed
from ..ops.metrics import MatchRule, Metric
from ..ops.scoring import AnchorScores
from ..ops.search import SearchConfig
from ..ops.validation import ArrayLike, Scales, as_strides, check_above, check_seed
from .introspection import TrainerRun, find_trainer_run, is_being_built, use_trainer_log

_LOGGED_DIGITS = 4
_ANNOTATED_LABELS = 2000


@use_trainer_log()
@limit_threads()
def check_anchors(
    dataset: Any,
    model: Any,
    thr: float | None = None,
    imgsz: InputSize | None = None,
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
    It is kept if it fixes that failure or, with `force`, fits better. Inside a trainer, the anchors are also saved to
    the run's directory as anchors.yaml, and a refit is drawn as anchors.png.

    Args:
        dataset: A trainer's dataset, a torch `Dataset`, `Boxes`, a path, or (N, 2) pixels at `imgsz`. The
            augmentation is that of a trainer's dataset, or else of the model's `hyp`, or else yolov5's default.
        model: A model or head with `anchors` or `anchor_grid`.
        thr: The trainer's `anchor_t`, by default that of the dataset or of the model, or else 4.
        imgsz: The network's input in pixels: the long side, or (width, height). By default the dataset's, or else 640.
        force: Refit even if the anchors pass.
        min_bpr: The best possible recall that the anchors must exceed.
        seed: As in `fit_anchors`.
        device: Where a refit searches, by default the CPU. The check always runs there.
        plain: Use the objective of `fit_anchors`, and assign the anchors to layers by area.
        weights: "small", "balanced", or (N,) as in `fit_anchors` for the boxes of `load_boxes(dataset)`.
        scales: As in `fit_anchors`. By default (0.5, 1.5) inside a trainer that runs with --multi-scale.

    Raises:
        ValueError: If an argument is invalid, `model` has no anchors, or it has placeholders and there are no labels.
    """
    check_seed(seed)
    if imgsz is not None:
        check_input_size(imgsz, "imgsz")
    run = find_trainer_run(model)
    if scales is None and run.is_multi_scale:
        scales = MULTI_SCALE_FACTORS

    # Checkpoints contain the EMA model. If that was restored, its anchors would lag by thousands of steps.
    head = Head(model, copies=[] if run.ema_model is None else [run.ema_model])
    restored = head.get_restored_anchors()
    original = ModelAnchors(head.get_anchors() if restored is None else restored, head.strides, hyp=head.hyp)
    problem = build_problem(
        dataset,
        original,
        name="dataset",
        allow_empty=True,
        img_size=imgsz,
        thr=thr,
        min_bpr=min_bpr,
        plain=plain,
        weights=weights,
        scales=scales,
        device=device,
        model_device=head.device,
    )
    if not len(problem.boxes):
        if original.placeholders:
            raise ValueError("model has placeholder anchors, and dataset has no labels to fit anchors to")
        logger.warning("dataset has no labels, so the anchors are not checked")
        _repair_head(head, restored)
        _log_anchors("In effect", original.anchors, head.strides)
        return
    if run.is_evolving:  # the trainer itself adds `anchors:` to the hyperparameters, so there is no key to delete
        problem = replace(problem, hyp=replace(problem.hyp, discards_anchors=False))

    current = FitMetrics(Evaluation(problem, original.anchors))
    _log_check(current, force)
    log_assumed_strides(problem)
    needs_refit = bool(current.fault or force)
    refitted = _refit_head(head, current.evaluation, force, seed) if needs_refit else None
    if refitted is None:
        _repair_head(head, restored)
    else:
        head.set_anchors(refitted.anchors)

    with _warn_on_error("no advice on the labels"):
        _log_advice(current if refitted is None else FitMetrics(refitted), needs_refit)
    with _warn_on_error("anchors.yaml or anchors.png was not saved"):
        _save_to_run_directory(run, current.evaluation, refitted)
    if refitted is None:
        _log_annotated_anchors("In effect", current.evaluation, is_refitted=False)
    else:
        _log_refit(run, current.evaluation, refitted)


@use_trainer_log()
@limit_threads()
def kmean_anchors(
    dataset: Any = None,
    n: int = 9,
    img_size: InputSize | None = None,
    thr: float | None = None,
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
        img_size: As `imgsz` in `check_anchors`.
        thr: As in `check_anchors`.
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
    if img_size is not None:
        check_input_size(img_size, "img_size")
    config = SearchConfig(MatchRule.from_metric(metric), n, seed, gen)
    if thr is not None:
        check_above(thr, "thr", 1)
    device = None if device is None else resolve_device(device)
    layer_strides = None if strides is None else as_strides(strides)
    if layer_strides is not None and n % len(layer_strides):
        raise ValueError(f"n is {n}, which is not a multiple of the {len(layer_strides)} strides")
    source = path if dataset is None else dataset
    if isinstance(source, (str, os.PathLike)):
        source = load_boxes(source, DEFAULT_INPUT_SIZE if img_size is None else img_size, data_format=data_format)
    problem = build_problem(
        source,
        name="dataset",
        img_size=img_size,
        strides=layer_strides,
        thr=thr,
        metric=metric,
        weights=weights,
        scales=scales,
        device=device,
    )

    warn_of_small_labels(problem.boxes.wh)
    _log_search(problem, n)
    scores: AnchorScores
    if layer_strides is None:
        config = replace(config, rule=problem.rule)
        scores = fit = fit_sizes(problem.boxes.wh, config, problem.weights, scales, problem.device)
        layers = fit.anchors.cpu().view(-1, n if n % 3 else 3, 2)
        generations = fit.generations
    else:
        result, generations, _ = refit_anchors(problem, n // len(layer_strides), seed=seed, gen=gen)
        scores = result.scores
        layers = result.anchors
        for message in result.list_unmet_criteria():
            logger.warning(message)
    if verbose:
        logger.info(f"Evolved anchors with Genetic Algorithm for {generations} generations")
    _log_scores(problem, scores, layers.flatten(0, 1))
    _log_anchors("To use them, paste into the model *.yaml", layers, layer_strides)
    return layers.flatten(0, 1).numpy()


def _refit_head(head: Head, current: Evaluation, force: bool, seed: int) -> Evaluation | None:
    """Return the evaluation of the anchors that `head` should have, or None if the refit is no better."""
    layer_count, per_layer, _ = current.anchors.shape
    _log_search(current.problem, layer_count * per_layer)
    refit = refit_anchors(current.problem, per_layer, current, force=force, quantize=head.as_stored, seed=seed)
    if refit.is_kept:
        logger.info("Done. The new anchors are no better, proceeding with original anchors")
        return None
    return refit.evaluation


def _repair_head(head: Head, restored: Tensor | None) -> None:
    """Fix inconsistencies in a head whose anchors are kept. `restored` is from `Head.get_restored_anchors`."""
    if restored is not None:
        head.set_anchors(restored)
        logger.warning("the trainer scaled the anchors wrongly when it built the model: the model file's are restored")
    elif not head.is_consistent():
        head.set_anchors(head.get_anchors())
        logger.warning("a copy of the anchors disagreed with those that the loss uses, and is now set to them")
    elif head.strides is not None and are_misplaced(head.get_anchors(), head.strides):
        logger.warning(
            "a finer stride has larger anchors than a coarser one: reorder the model file's rows, or force a refit"
        )


def _save_to_run_directory(run: TrainerRun, current: Evaluation, refitted: Evaluation | None) -> None:
    # The generations of --evolve share a directory, and the best one is known only at the end.
    if run.directory is None or run.is_evolving:
        return
    problem = current.problem
    anchors = (refitted or current).anchors
    text = f"{format_yaml_block(anchors, problem.strides)}\nstrides: {as_numbers(problem.strides)}\n"
    (run.directory / "anchors.yaml").write_text(text, "utf-8")
    logger.info(f"Saved the anchors to {run.directory / 'anchors.yaml'}")

    plot_path = run.directory / "anchors.png"
    if run.saves_plots and (refitted or plot_path.exists()):  # with --exist-ok, an earlier run's plot is outdated
        old_model = ModelAnchors(current.anchors, problem.strides) if refitted else None
        new_model = ModelAnchors(anchors, problem.strides)
        save_plot_in_background(problem.boxes, new_model, old_model, problem.rule.thr, plot_path)


@contextmanager
def _warn_on_error(message: str) -> Iterator[None]:
    """Log an exception instead of raising it, for output that must never abort training."""
    try:
        yield
    except Exception as error:
        logger.warning(f"{message}, after {error!r}")


def _log_check(metrics: FitMetrics, force: bool) -> None:
    current = metrics.evaluation
    warn_of_small_labels(metrics.boxes.wh)
    verdict = "Current anchors pass the check"
    if current.failure or force:
        verdict = f"{current.failure or 'A refit is forced'}, attempting to improve..."
    else:
        with suppress(Exception):  # `_log_advice` evaluates this again, and the error is logged there
            if not describe_dropping(metrics):
                verdict = "Current anchors are a good fit to dataset"
    logger.info(
        f"{current.match_counts.mean():.2f} anchors/target, {current.bpr:.3f} Best Possible Recall (BPR). {verdict}"
    )


def _log_advice(metrics: FitMetrics, is_refitted: bool) -> None:
    if is_refitted:
        for message in metrics.evaluation.list_unmet_criteria():
            logger.warning(message)
    if warning := describe_dropping(metrics):
        logger.warning(warning)
    for finding in list_quick_findings(metrics, is_refitted):
        logger.log(finding.level, finding.message)


def _log_refit(run: TrainerRun, previous: Evaluation, result: Evaluation) -> None:
    with _warn_on_error("no scores for the new anchors"):
        logger.info(f"BPR after augmentation: {previous.training_bpr:.4f} before, {result.training_bpr:.4f} after")
        _log_scores(result.problem, result.scores, result.anchors.flatten(0, 1))
    if run.is_evolving:
        reuse = "They are for this generation: training with hyp_evolve.yaml fits those of the best one"
    else:
        reuse = "To reuse them, paste into the model *.yaml"
    _log_annotated_anchors(f"Done. The model has the new anchors. {reuse}", result, is_refitted=True)


def _log_annotated_anchors(title: str, evaluation: Evaluation, is_refitted: bool) -> None:
    block = None
    with _warn_on_error("no advice on the anchors"):
        block = format_annotated_block(evaluation, _LOGGED_DIGITS, _ANNOTATED_LABELS, explain_anchors=is_refitted)
    logger.info(f"{title}:\n{block or format_yaml_block(evaluation.anchors, None, _LOGGED_DIGITS)}")


def _log_anchors(title: str, anchors: Tensor, strides: Tensor | None) -> None:
    logger.info(f"{title}:\n{format_yaml_block(anchors, strides, _LOGGED_DIGITS)}")


def _log_search(problem: FitProblem, n: int) -> None:
    warn_of_few_sizes(problem.boxes.wh, n)
    logger.info(f"Running kmeans for {n} anchors on {len(problem.boxes)} points, on {problem.device}...")


def _log_scores(problem: FitProblem, scores: AnchorScores, anchors: Tensor) -> None:
    logger.info(
        f"thr={problem.rule.cutoff:.2f}: {scores.bpr:.4f} best possible recall, {scores.aat:.2f} anchors past thr, "
        f"fitness={scores.fitness:.4f}"
    )
    logger.info(
        f"n={len(anchors)}, img_size={max(problem.boxes.input_size):g}, "
        f"metric_all={scores.mean_score:.3f}/{scores.mean_best:.3f}-mean/best, "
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
            head.set_anchors(head.get_anchors().flip(0), on_every_rank=True)
        return
    grid = getattr(m, "anchor_grid", None)
    buffers = [m.anchors, grid] if isinstance(grid, Tensor) else [m.anchors]
    areas = buffers[-1].float().cpu().prod(-1).flatten(1)
    before_v6_2 = len(buffers) == 2 or (hasattr(m, "onnx_dynamic") and not hasattr(m, "export"))
    if before_v6_2:
        growth = areas[-1, -1] - areas[0, 0]
    else:
        growth = areas[-1].mean() - areas[0].mean()
    if float(growth) * float(m.stride[-1] - m.stride[0]) < 0:
        logger.info("Reversing anchor order")
        with torch.no_grad():
            for buffer in buffers:
                buffer.copy_(buffer.flip(0))
