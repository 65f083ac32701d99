"""The fitting functions that accept a model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._constants import MIN_BPR
from ..datasets.boxes import InputSize, as_boxes
from ..models.anchors import ModelAnchors
from ..models.io import MODEL_TYPES, Model, as_model
from ..ops.device import CPU, Device, limit_threads, resolve_device, select_search_device
from ..ops.fit import AnchorFit, fit_sizes
from ..ops.layers import COCO_ANCHORS, COCO_STRIDES, get_default_strides
from ..ops.metrics import MatchRule, Metric
from ..ops.scoring import compute_scores
from ..ops.search import SearchConfig
from ..ops.validation import MAX_ANCHORS, ArrayLike, Scales, Sizes, as_anchors, as_strides, check_count
from .evaluation import Evaluation, FitProblem
from .hyperparameters import HypSource, as_hyp
from .refit import refit_anchors

ModelFit = AnchorFit

_DEFAULT_PER_LAYER = 3
_MAX_DEFAULT_LAYERS = 5


@limit_threads()
def fit_model(
    boxes: Sizes,
    model: Model | None = None,
    n: int | None = None,
    *,
    layers: int | None = None,
    strides: ArrayLike | None = None,
    plain: bool = False,
    thr: float | None = None,
    hyp: HypSource | None = None,
    img_size: InputSize | None = None,
    min_bpr: float = MIN_BPR,
    seed: int = 0,
    device: Device | None = None,
    metric: Metric = "ratio",
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
    effort: int | None = None,
) -> AnchorFit:
    """Refit a model's anchors as a forced `check_anchors` does, without changing the model.

    Args:
        boxes: `Boxes`, a dataset, or (N, 2) pixels at `img_size`.
        model: A built model, a model file or checkpoint, or anchors (layers, per layer, 2) in pixels. Without one, the
            result is compared with COCO's anchors.
        n: The total number of anchors, by default the model's or 3 per layer. Without a number of layers, 3 to 15
            anchors make layers of 3, a larger multiple of 3 makes 3 layers, and any other count one layer.
        layers: The number of layers, if the model does not specify it.
        strides: (layers,) pixels, by default the model's, or else 8, 16, 32 and so on.
        plain: Use the objective of `fit_anchors`, and assign the anchors to layers by area.
        thr: By default the `anchor_t` of `hyp`.
        hyp: The trainer's hyperparameters, as a path or a mapping. By default a checkpoint's own, or else yolov5's.
        img_size: The network's input in pixels, by default that of `Boxes` or of the model, or else 640.
        min_bpr: The BPR that the anchors should exceed.
        seed: As in `fit_anchors`.
        device: As in `fit_anchors`.
        metric: As in `fit_anchors`. A metric other than "ratio" ignores the strides.
        weights: "small", "balanced", or (N,) as in `fit_anchors`.
        scales: As in `fit_anchors`.
        effort: As in `fit_anchors`.

    Returns:
        Anchors (layers, per layer, 2) on the CPU, rounded for a file, with unweighted ratio scores before and after.
        They are the model's own if those are at least as good.

    Raises:
        ValueError: If an argument has a wrong shape or value, or `model` is a darknet cfg.
    """
    layers = layers if strides is None or layers is not None else len(as_strides(strides))
    built = None if model is None else as_model(model, layers, strides=strides).as_built()
    if built and built.darknet:
        raise ValueError("model is a darknet cfg, which has masks and is fitted by IoU: call fit_darknet")
    labels = as_boxes(boxes, built.img_size if built and img_size is None else img_size)
    hyperparameters = as_hyp(hyp, built.hyp if built else None)
    n, layer_strides = _get_layout(built, n, layers, strides)
    rule = MatchRule.from_metric(metric, hyperparameters.anchor_t if thr is None else thr)
    problem = FitProblem(labels, layer_strides, rule, hyperparameters, min_bpr, plain, weights, scales)
    old = built or ModelAnchors(torch.tensor(COCO_ANCHORS, dtype=torch.float32)).as_built()
    previous = Evaluation(problem, old.anchors, old.strides)
    return refit_anchors(
        problem,
        (len(layer_strides), n // len(layer_strides)),
        previous if built and built.anchors.numel() == 2 * n else None,
        device=select_search_device(device, _get_device(boxes), len(labels)),
        seed=seed,
        effort=effort,
    ).to_fit(previous)


@limit_threads()
def fit_by_layer(
    wh: Sizes,
    strides: ArrayLike,
    anchors: Model | None = None,
    per_layer: int | None = None,
    *,
    thr: float = 4.0,
    hyp: HypSource | None = None,
    img_size: InputSize | None = None,
    seed: int = 0,
    device: Device | None = None,
    gen: int = 1000,
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
    recall_weight: float | None = None,
    effort: int | None = None,
) -> AnchorFit:
    """Fit anchors for the layers of a detector, with the objective of the default refit.

    Args:
        wh: `Boxes`, or (N, 2) pixels at `img_size`.
        strides: (layers,) pixels.
        anchors: A model, which only sets the default of `per_layer`.
        per_layer: The number of anchors on each layer, by default 3.
        thr: As in `fit_anchors`.
        hyp: The trainer's hyperparameters, as a path or a mapping. By default yolov5's.
        img_size: The network's input in pixels, by default that of `Boxes`, or else 640.
        seed: As in `fit_anchors`.
        device: As in `fit_anchors`.
        gen: As in `fit_anchors`.
        weights: "small", "balanced", or (N,) as in `fit_anchors`.
        scales: As in `fit_anchors`.
        recall_weight: The weight of recall relative to fitness, by default 4.
        effort: As in `fit_anchors`.

    Returns:
        Anchors (layers, per layer, 2) in the order of `strides`, and their scores under `weights` and `scales`.

    Raises:
        ValueError: If an argument has a wrong shape or value.
    """
    layer_strides, labels = as_strides(strides), as_boxes(wh, img_size)
    model = None if anchors is None else as_model(anchors, len(layer_strides), strides=strides).as_built()
    if per_layer is None:
        per_layer = model.anchors.shape[1] if model else _DEFAULT_PER_LAYER
    check_count(per_layer, "per_layer")
    rule = MatchRule.from_metric("ratio", thr)
    problem = FitProblem(labels, layer_strides, rule, as_hyp(hyp), weights=weights, scales=scales)
    evaluation, generations = refit_anchors(
        problem,
        (len(layer_strides), per_layer),
        device=select_search_device(device, _get_device(wh), len(labels)),
        seed=seed,
        gen=gen,
        effort=effort,
        recall_weight=recall_weight,
    )
    scores = compute_scores(labels.wh, evaluation.anchors.flatten(0, 1), rule, problem.box_weights, problem.factors)
    result_device = resolve_device(_get_device(wh) if device is None else device)
    tensors: dict[str, Any] = {**vars(scores), "anchors": evaluation.anchors, "strides": layer_strides}
    return AnchorFit(
        **{name: tensor.to(result_device) for name, tensor in tensors.items()},
        generations=generations,
        starved=evaluation.starved,
        shortfalls=evaluation.list_shortfalls(),
    )


def evolve_anchors(
    wh: Sizes,
    anchors: Model,
    *,
    thr: float = 4.0,
    seed: int = 0,
    device: Device | None = None,
    gen: int = 1000,
    metric: Metric = "ratio",
    weights: ArrayLike | None = None,
    scales: Scales | None = None,
    recall_weight: float = 1.0,
    effort: int | None = None,
) -> AnchorFit:
    """Improve given anchors by genetic evolution.

    Args:
        wh: (N, 2) pixels.
        anchors: One set (n, 2) in pixels, a population (..., n, 2), or a model, whose layers together are one set.
        thr: As in `fit_anchors`.
        seed: As in `fit_anchors`.
        device: As in `fit_anchors`.
        gen: As in `fit_anchors`.
        metric: As in `fit_anchors`.
        weights: As in `fit_anchors`.
        scales: As in `fit_anchors`.
        recall_weight: As in `fit_anchors`.
        effort: As in `fit_anchors`.

    Returns:
        Anchors (n, 2), ascending by area, and their scores. Their exact objective value is never below that of the best
        given set, which is returned if nothing improves on it.

    Raises:
        ValueError: If an argument has a wrong shape or value.
    """
    sets = as_anchors(as_model(anchors).anchors.flatten(0, 1) if isinstance(anchors, MODEL_TYPES) else anchors).float()
    if not (sets.isfinite() & (sets >= 0)).all():
        raise ValueError("anchors must be finite and non-negative")
    config = SearchConfig(MatchRule.from_metric(metric, thr), sets.shape[-2], seed, gen, recall_weight, effort)
    return fit_sizes(wh, config, weights, scales, device, sets.reshape(-1, config.n, 2))


def _get_device(sizes: Sizes) -> torch.device:
    return sizes.device if isinstance(sizes, Tensor) else CPU


def _get_layout(
    model: ModelAnchors | None, n: int | None, layers: int | None, strides: ArrayLike | None
) -> tuple[int, Tensor]:
    """Return the total number of anchors, and each layer's stride."""
    for name, count in ("n", n), ("layers", layers):
        if count is not None:
            check_count(count, name, 1, MAX_ANCHORS)
    if model and model.strides is not None:
        n, layer_strides = n or model.anchors[..., 0].numel(), model.strides
    elif strides is not None:
        layer_strides = as_strides(strides)
    elif layers or n is None:
        layer_strides = get_default_strides(layers or len(COCO_STRIDES))
    else:
        layer_count, remainder = divmod(n, _DEFAULT_PER_LAYER)
        layer_count = layer_count if layer_count <= _MAX_DEFAULT_LAYERS else len(COCO_STRIDES)
        layer_strides = get_default_strides(1 if remainder else layer_count)
    if layers not in (None, len(layer_strides)):
        raise ValueError(f"layers is {layers}, but {'the model' if model else 'strides'} has {len(layer_strides)}")
    n = n or _DEFAULT_PER_LAYER * len(layer_strides)
    if n % len(layer_strides):
        raise ValueError(f"n is {n}, which is not a multiple of the {len(layer_strides)} layers")
    return n, layer_strides
