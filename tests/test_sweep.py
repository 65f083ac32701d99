"""`sweep_anchors`: its candidates, their relative cost, and the row that it recommends."""

import numpy as np
import pandas as pd
import pytest

import autoanchor_torch as at
from autoanchor_torch.diagnostics.sweep import SweepRow, _select_count
from tests.helpers import compute_resolved_fraction, generate_sizes, make_dataset


def get_recommended(rows):
    (row,) = (row for row in rows if row.recommended)
    return row


def test_sweep_anchors_adds_the_recommended_size_and_a_p2_head_by_default():
    wh = np.repeat([[4.6, 6], [30, 30]], 50, 0)
    rows = at.sweep_anchors(make_dataset(wh), gen=0)
    assert [row.img_size for row in rows] == [640, 1120, 1120, 1120, 1120, 1280]
    assert [row.n for row in rows] == [9, 6, 9, 12, 12, 9]
    assert (rows[0].relative_pixels, rows[0].relative_predictions) == (1, 1)
    assert get_recommended(rows) == rows[2]
    row = rows[4]
    assert row.strides == [4, 8, 16, 32]
    assert row.relative_pixels == pytest.approx((1120 / 640) ** 2)
    assert row.relative_predictions == pytest.approx(3 * (280**2 + 140**2 + 70**2 + 35**2) / 25_200)


@pytest.mark.slow
@pytest.mark.parametrize("low, sizes, expected", [(9, [320, 640, 1280], 640), (1.2, [640, 1280, 2560], 1280)])
def test_sweep_anchors_marks_the_smallest_size_from_the_recommended_one(low, sizes, expected):
    wh = generate_sizes(300, low=low, high=60)
    frame = pd.DataFrame(at.sweep_anchors(make_dataset(wh), np.array([3, 9, 12]), np.array(sizes), gen=0))
    assert frame[frame.recommended][["img_size", "n"]].values.tolist() == [[expected, 9]]
    assert frame.dropped[0] == pytest.approx(float((wh.amin(1) * sizes[0] / 640 <= 2).float().mean()), abs=1e-6)


def test_sweep_anchors_recommends_a_count_that_resolves_and_divides_into_layers():
    wh = np.repeat([[3, 200], [200, 3], [3, 3], [100, 100], [20, 20]], 20, 0)
    rows = at.sweep_anchors(wh, [3, 10, 15])
    assert get_recommended(rows).n == 15
    assert rows[1].strides == [8]
    assert rows[0].resolved == pytest.approx(
        compute_resolved_fraction(wh, np.reshape(rows[0].anchors, (3, 1, 2)), (8, 16, 32))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name, function", [("ratio", at.ratio_metric), ("iou", at.iou_metric)])
def test_sweep_anchors_treats_a_metric_function_as_its_name(name, function):
    wh = generate_sizes(200)
    assert at.sweep_anchors(wh, [6, 9], metric=function) == at.sweep_anchors(wh, [6, 9], metric=name)


def test_sweep_anchors_retries_as_fit_model_does():
    wh = np.repeat([[12, 12], [40, 40], [450, 450]], [300, 300, 30], 0)
    (row,) = at.sweep_anchors(wh, [2])
    assert at.fit_anchors(wh, 2).bpr < 0.98 < row.bpr
    assert np.allclose(row.anchors, at.fit_model(wh, n=2).anchors)


def test_sweep_anchors_by_iou_ignores_the_filter():
    wh = np.repeat([[0.7, 2], [30, 30], [200, 90]], 9, 0)
    assert "train at --img-size 1280" in repr(at.sweep_anchors(make_dataset(wh), [9]))
    rows = at.sweep_anchors(make_dataset(wh), [1, 3, 5], [640, 2560], metric="iou")
    assert (get_recommended(rows).img_size, get_recommended(rows).n) == (640, 3)
    assert "BPR" not in repr(rows)


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({"bpr": 0.981, "resolved": 0.99}, 9),
        ({"bpr": 0.98}, 12),
        ({"resolved": 0.989}, 12),
        ({"mean_iou": 0.751}, 9),
        ({"mean_iou": 0.749}, 12),
    ],
)
def test_select_count_takes_the_fewest_anchors_that_meet_the_criteria(changes, expected):
    row = SweepRow(12, 640, 0, 1, 1, 3, 0.7, 0.8 if "mean_iou" in changes else None, False, [], [8, 16, 32], 1, 1)
    assert _select_count([row._replace(n=9, **changes), row], 3)[0].n == expected


def test_sweep_anchors_accepts_one_image_size_and_rejects_one_count():
    wh = [[10, 20], [30, 40], [90, 70]]
    assert [row.img_size for row in at.sweep_anchors(wh, [3], 320)] == [320]
    with pytest.raises(ValueError, match=r"^counts "):
        at.sweep_anchors(wh, 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"per_layer": 1}, {"per_layer": 8}, {"strides": (4, 8)}, {"scales": (0.5, 1.5)}, {"metric": "iou"}]
)
def test_sweep_anchors_has_four_to_six_default_rows_with_the_current_setting(options):
    rows = at.sweep_anchors(generate_sizes(99, low=9), gen=0, **options)
    assert 4 <= len(rows) <= 6
    assert (1, 1) in [(row.relative_pixels, row.relative_predictions) for row in rows]
    assert get_recommended(rows).img_size == 640


def test_sweep_anchors_fits_every_head_at_the_given_sizes():
    assert [row.n for row in at.sweep_anchors(generate_sizes(99), None, [320], gen=0)] == [3, 6, 9, 12, 15, 18, 12]
