"""The density of the labels, and the minimum anchor sides that follow from it."""

from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import autoanchor_torch as at
from autoanchor_torch.datasets.boxes import as_boxes
from autoanchor_torch.fitting.density import compute_densities
from autoanchor_torch.fitting.problem import build_problem
from tests.helpers import compute_resolved_fraction, generate_sizes, make_dataset, write_yolo

STRIDES = torch.tensor([8.0, 16.0, 32.0])
ROW = [0, 0.5, 0.5, 0.02, 0.02]


def make_images(label_counts):
    labels = [np.tile(np.float32(ROW), (count, 1)) for count in label_counts]
    return SimpleNamespace(labels=labels, shapes=np.full((len(labels), 2), 640))


def generate_tiny_and_thin_sizes(thin_count, seed):
    rng = np.random.default_rng(seed)
    thin = np.column_stack([rng.uniform(60, 120, thin_count), rng.uniform(11, 15, thin_count)])  # under stride 16
    return np.vstack([generate_sizes(600, low=3, high=12), thin])


def get_min_anchor_sides(data, **options):
    return build_problem(data, **options).layer_minimums.anchor_sides


@pytest.mark.parametrize("seed", range(5))
def test_compute_densities_matches_a_loop_over_labels_in_any_image_order(seed):
    counts = np.random.default_rng(seed).geometric(0.5 / 2**seed, 50) - 1
    expected = [
        fmean(min(1, (count - 1) * (8 * stride / 640) ** 2) for count in counts for _ in range(count))
        for stride in STRIDES.tolist()
    ]
    actual = compute_densities(as_boxes(make_images(counts)), STRIDES)
    assert actual.tolist() == pytest.approx(expected)
    assert torch.equal(compute_densities(as_boxes(make_images(np.sort(counts))), STRIDES), actual)


def test_compute_densities_ignores_backgrounds_invalid_rows_and_sampling(tmp_path):
    expected = compute_densities(as_boxes(make_images([1, 3, 6])), STRIDES)
    dataset = make_images([0, 3, 3, 6, 1])
    dataset.labels[1][1:, 3] = 0
    dataset.labels[4][0, 4] = np.nan
    line = " ".join(map(str, ROW)).replace("0.5", "0.{}", 1) + "\n"
    files = ["".join(line.format(index + 1) for index in range(count)) for count in (1, 0, 3, 6)]
    from_files = at.load_boxes(write_yolo(tmp_path, *files))
    for boxes in as_boxes(dataset), from_files, from_files.sample_labels(4):
        assert torch.equal(compute_densities(boxes, STRIDES), expected)


def test_min_anchor_sides_grow_continuously_with_the_labels_per_image():
    sides = torch.stack([get_min_anchor_sides(make_images([count] * 2)) for count in range(1, 40)])
    assert sides[0].tolist() == [0, 8, 16]
    assert sides[-1].tolist() == [0, 32, 64]
    assert (sides.diff(dim=0) >= 0).all()
    assert (sides.diff(dim=0) <= STRIDES / 4).all()


def test_min_anchor_sides_barely_change_with_one_dense_image():
    sides = get_min_anchor_sides(make_images([1] * 5000 + [100]))
    assert sides.tolist() == [0, 8, 17]


def test_min_anchor_sides_follow_the_order_of_strides():
    dataset = make_images([3])
    assert torch.equal(get_min_anchor_sides(dataset, strides=[32, 16, 8]), get_min_anchor_sides(dataset).flip(0))


def test_fit_model_assigns_sparse_tiny_labels_to_more_anchors_than_dense_ones():
    wh = generate_sizes(600, low=4, high=20)
    sparse, dense = (at.fit_model(make_dataset(wh, per_image=count)) for count in (1, 60))
    assert (sparse.anchors[1:].amin((1, 2)) < STRIDES[1:]).all()
    assert (dense.anchors[1:].amin((1, 2)) >= 2 * STRIDES[1:]).all()
    assert sparse.aat > dense.aat + 1
    assert min(sparse.resolved_after, dense.resolved_after) >= 0.99


@pytest.mark.parametrize("seed", range(3))
def test_fit_model_resolves_sparse_thin_labels(seed):
    wh = generate_tiny_and_thin_sizes(30, seed)
    fit = at.fit_model(make_dataset(wh, per_image=1), seed=seed)
    assert compute_resolved_fraction(wh, fit.anchors, STRIDES) >= 0.99


def test_fit_model_replaces_anchors_that_leave_sparse_labels_unresolved():
    wh = generate_tiny_and_thin_sizes(36, seed=0)
    dataset = make_dataset(wh, per_image=1)
    # These anchors have a high fitness, but the thin labels match only on the stride of 16.
    current = torch.tensor([3.9, 3.7, 4.5, 7.8, 9.2, 5.1, 10.4, 10.2, 68, 11.3, 108, 13.1, 40, 40, 202, 202, 320, 320])
    current = current.view(3, 3, 2)
    assert compute_resolved_fraction(wh, current, STRIDES) < 0.98
    fit = at.fit_model(dataset, current, strides=STRIDES)
    assert compute_resolved_fraction(wh, fit.anchors, STRIDES) >= 0.99


def test_fit_model_treats_plain_sizes_as_dense():
    boxes = at.load_boxes(make_dataset(generate_sizes(600, low=4, high=20), per_image=60))
    assert torch.equal(at.fit_model(boxes.wh).anchors, at.fit_model(boxes).anchors)
