"""The fitting functions that accept a model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._constants import MIN_BPR
from ..datasets.boxes import InputSize, as_boxes
from ..models.anchors import ModelAnchors
from ..models.io import MODEL_TYPES, Model, as_model
from ..ops.device import CPU, Device, limit_threads, resolve_device
from ..ops.fit import AnchorFit, fit_sizes
from ..ops.layers import COCO_ANCHORS, COCO_STRIDES, get_default_strides
from ..ops.metrics import MatchRule, Metric, small_object_weights
from ..ops.search import SearchConfig
from ..ops.validation import MAX_ANCHORS, ArrayLike, Scales, Sizes, as_anchors, as_strides, check_count
from .evaluation import Evaluation
from .hyperparameters import HypSource, resolve_hyp
from .problem import FitProblem, build_problem, log_assumed_strides, select_weights
from .refit import Refit, refit_anchors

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
    max_aspect: float | None = None,
    rect: bool | None = None,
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
        thr: By default the `anchor_t` of the hyperparameters.
        hyp: The trainer's hyperparameters, as a path or a mapping. A key that it lacks comes from a trainer's dataset,
            or else from the model, or else from yolov5's defaults.
        max_aspect: The aspect ratio from which the trainer's filter drops a box, by default as `hyp` implies.
        rect: Whether the trainer runs with --rect, which has no mosaic. By default as in a trainer's dataset.
        img_size: The network's input in pixels, by default that of the dataset or of the model, or else 640. `Boxes`
            are rescaled to it.
        min_bpr: The BPR that the anchors should exceed.
        seed: As in `fit_anchors`.
        device: As in `fit_anchors`.
        metric: As in `fit_anchors`. With a metric other than "ratio", strides that are not assumed only keep an
            anchor's long side at two strides or more.
        weights: "small", "balanced", or (N,) as in `fit_anchors`.
        scales: As in `fit_anchors`.
        effort: As in `fit_anchors`.

    Returns:
        Anchors (layers, per layer, 2) on the CPU, rounded for a file, with unweighted ratio scores before and after.
        They are the model's own if those are at least as good.

    Raises:
        ValueError: If an argument has a wrong shape or value, or `model` is a darknet cfg.
    """
    if layers is None and strides is not None:
        layers = len(as_strides(strides))
    anchors = None if model is None else as_model(model, layers, strides=strides, name="model")
    if anchors and anchors.darknet:
        raise ValueError("model is a darknet cfg, which has masks and is fitted by IoU: call fit_darknet")
    layer_strides, per_layer = get_layout(anchors, n, layers, strides)
    problem = build_problem(
        boxes,
        anchors,
        img_size=img_size,
        strides=strides,
        default_strides=layer_strides,
        hyp=hyp,
        thr=thr,
        max_aspect=max_aspect,
        rect=rect,
        metric=metric,
        min_bpr=min_bpr,
        plain=plain,
        weights=weights,
        scales=scales,
        device=device,
    )
    if isinstance(model, MODEL_TYPES):
        log_assumed_strides(problem)
    return compare_refit(*refit_model(problem, anchors, per_layer, seed=seed, effort=effort))


def refit_model(
    problem: FitProblem, model: ModelAnchors | None, per_layer: int, **settings: Any
) -> tuple[Refit, Evaluation]:
    """Return a forced refit, and the evaluation of the model's anchors, or of COCO's if there is no model."""
    old = (model or get_coco_model()).as_built()
    assert old.strides is not None
    if old.strides.equal(problem.strides):
        previous = Evaluation(problem, old.anchors)
    else:
        previous = Evaluation(replace(problem, strides=old.strides), old.anchors)
    can_keep = model is not None and old.anchors.shape[1] == per_layer
    return refit_anchors(problem, per_layer, previous if can_keep else None, **settings), previous


def compare_refit(refit: Refit, previous: Evaluation) -> AnchorFit:
    """Return the public result of `refit`, in comparison with the `previous` anchors."""
    result = refit.evaluation
    return AnchorFit(
        **vars(result.scores),
        anchors=result.anchors,
        generations=refit.generations,
        strides=result.problem.strides,
        old_anchors=previous.anchors,
        before=previous.scores,
        resolved_before=previous.resolved,
        resolved_after=result.resolved,
        training_bpr_before=previous.training_bpr,
        training_bpr_after=result.training_bpr,
        kept=refit.is_kept,
        starved=result.low_recall_classes,
        shortfalls=result.list_unmet_criteria(),
    )


def get_coco_model() -> ModelAnchors:
    return ModelAnchors(torch.tensor(COCO_ANCHORS, dtype=torch.float32, device=CPU), as_strides(COCO_STRIDES))


@limit_threads()
def fit_by_layer(
    wh: Sizes,
    strides: ArrayLike,
    per_layer: int | None = None,
    *,
    thr: float | None = None,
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
        wh: `Boxes`, a dataset, or (N, 2) pixels at `img_size`.
        strides: (layers,) pixels.
        per_layer: The number of anchors on each layer, by default 3.
        thr: As in `fit_model`.
        hyp: As in `fit_model`.
        img_size: As in `fit_model`.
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
    layer_strides = as_strides(strides)
    if per_layer is None:
        per_layer = _DEFAULT_PER_LAYER
    check_count(per_layer, "per_layer", 1, MAX_ANCHORS // len(layer_strides))
    problem = build_problem(
        wh,
        name="wh",
        img_size=img_size,
        strides=layer_strides,
        hyp=hyp,
        thr=thr,
        weights=weights,
        scales=scales,
        device=device,
    )
    refit = refit_anchors(problem, per_layer, seed=seed, gen=gen, effort=effort, recall_weight=recall_weight)
    result = refit.evaluation
    if device is None:
        device = wh.device if isinstance(wh, Tensor) else CPU
    tensors: dict[str, Any] = {**vars(result.weighted_scores), "anchors": result.anchors, "strides": layer_strides}
    return AnchorFit(
        **{name: tensor.to(resolve_device(device)) for name, tensor in tensors.items()},
        generations=refit.generations,
        starved=result.low_recall_classes,
        shortfalls=result.list_unmet_criteria(),
    )


def evolve_anchors(
    wh: Sizes,
    anchors: Model,
    *,
    thr: float | None = None,
    seed: int = 0,
    device: Device | None = None,
    gen: int = 1000,
    metric: Metric = "ratio",
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
    recall_weight: float = 1.0,
    effort: int | None = None,
) -> AnchorFit:
    """Improve given anchors by genetic evolution.

    Args:
        wh: (N, 2) pixels.
        anchors: One set (n, 2) in pixels, a population (..., n, 2), or a model, whose layers together are one set.
        thr: As in `fit_model`.
        seed: As in `fit_anchors`.
        device: As in `fit_anchors`.
        gen: As in `fit_anchors`.
        metric: As in `fit_anchors`.
        weights: As in `fit_model`.
        scales: As in `fit_anchors`.
        recall_weight: As in `fit_anchors`.
        effort: As in `fit_anchors`.

    Returns:
        Anchors (n, 2), ascending by area, and their scores. Their exact objective value is never below that of the best
        given set, which is returned if nothing improves on it.

    Raises:
        ValueError: If an argument has a wrong shape or value.
    """
    model = as_model(anchors, name="anchors") if isinstance(anchors, (*MODEL_TYPES, AnchorFit)) else None
    if model is not None:
        anchors = model.anchors.flatten(0, 1)
    if thr is None:
        thr = resolve_hyp(None, getattr(wh, "source_dataset", None), model.hyp if model else None).anchor_t
    sets = as_anchors(anchors).float()  # type: ignore[arg-type]
    if isinstance(weights, str):
        weights = small_object_weights(wh) if weights == "small" else select_weights(weights, as_boxes(wh, name="wh"))
    if not (sets.isfinite() & (sets >= 0)).all():
        raise ValueError("anchors must be finite and non-negative")
    config = SearchConfig(MatchRule.from_metric(metric, thr), sets.shape[-2], seed, gen, recall_weight, effort)
    return fit_sizes(wh, config, weights, scales, device, sets.reshape(-1, config.n, 2))


def get_layout(
    model: ModelAnchors | None, n: int | None, layers: int | None, strides: ArrayLike | None
) -> tuple[Tensor, int]:
    """Return each layer's stride, and the number of anchors on a layer. The arguments are those of `fit_model`."""
    if n is not None:
        check_count(n, "n", 1, MAX_ANCHORS)
    if layers is not None:
        check_count(layers, "layers", 1, MAX_ANCHORS if n else MAX_ANCHORS // _DEFAULT_PER_LAYER)
    if model is not None:
        layer_strides = model.as_built().strides
        assert layer_strides is not None
    elif strides is not None:
        layer_strides = as_strides(strides)
    else:
        layer_strides = get_default_strides(layers or _get_default_layer_count(n))
    if layers not in (None, len(layer_strides)):
        raise ValueError(f"layers is {layers}, but {'the model' if model else 'strides'} has {len(layer_strides)}")
    if n is None:
        return layer_strides, model.anchors.shape[1] if model else _DEFAULT_PER_LAYER
    if n % len(layer_strides):
        raise ValueError(f"n is {n}, which is not a multiple of the {len(layer_strides)} layers")
    return layer_strides, n // len(layer_strides)


def _get_default_layer_count(n: int | None) -> int:
    if n is None:
        return len(COCO_STRIDES)
    if n % _DEFAULT_PER_LAYER:
        return 1
    if n > _DEFAULT_PER_LAYER * _MAX_DEFAULT_LAYERS:
        return len(COCO_STRIDES)
    return n // _DEFAULT_PER_LAYER
