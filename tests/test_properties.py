import pytest
import torch

from autoanchor_torch import evolve_anchors, fit_anchors, score_anchors
from tests.helpers import get_objective_value, score_with_oracle

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, pytest.importorskip("hypothesis.strategies")
seeded = hypothesis.settings(derandomize=True, deadline=None, max_examples=30, database=None)


def draw_sizes(min_side, max_side, max_count):
    side = st.floats(min_side, max_side, width=32)
    return st.lists(st.tuples(side, side), min_size=1, max_size=max_count).filter(lambda wh: max(map(max, wh)) > 1)


@pytest.mark.slow
@seeded
@given(draw_sizes(2**-10, 2**24, 40), st.integers(1, 12), st.floats(1.1, 20))
def test_fit_anchors_returns_n_sorted_anchors_with_their_exact_scores(wh, n, thr):
    fit = fit_anchors(wh, n, thr=thr, effort=1)
    assert fit.anchors.shape == (n, 2)
    assert fit.anchors.isfinite().all()
    assert fit.anchors.min() >= 2
    assert (fit.anchors.prod(1).diff() >= 0).all()
    assert get_objective_value(fit) == get_objective_value(score_anchors(wh, fit.anchors, thr))


@pytest.mark.slow
@seeded
@given(draw_sizes(2, 640, 9))
def test_fit_anchors_fits_up_to_n_sizes_almost_exactly(wh):
    scores = score_with_oracle(wh, fit_anchors(wh * 3, 9).anchors)
    assert scores.bpr == 1
    assert scores.fitness == pytest.approx(1, abs=0.01)


@pytest.mark.slow
@seeded
@given(draw_sizes(0.5, 640, 30), draw_sizes(0.5, 640, 5), st.integers(0, 5))
def test_evolve_anchors_never_returns_a_worse_set(wh, anchors, gen):
    before = score_anchors(wh, torch.tensor(anchors))
    assert get_objective_value(evolve_anchors(wh, anchors, gen=gen, effort=1)) >= get_objective_value(before)
