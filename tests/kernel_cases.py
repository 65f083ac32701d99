"""The kernel against the torch definition and the oracle. As a script, it runs in Triton's interpreter."""

import pytest
import torch

from autoanchor_torch.ops import scoring
from autoanchor_torch.ops.metrics import MatchRule
from tests.helpers import generate_sizes, score_with_oracle


def check_kernel(device):
    from autoanchor_torch.ops import triton_kernel

    for boxes, sets, n, thr in (1, 1, 1, 4), (1023, 2, 9, 4), (1025, 34, 2, 2), (2100, 1, 17, 3), (300, 3, 5, 4):
        for rounded in False, True:  # integer sizes put pairs exactly on the threshold
            wh, anchors = generate_sizes(boxes, n, 0.3, 90), generate_sizes(sets * n, high=60).view(sets, n, 2)
            wh, anchors = (wh.round(), anchors.round()) if rounded else (wh, anchors)
            weights = torch.stack([torch.ones(boxes), (wh.amax(1) >= 2).float()])
            inputs = [tensor.contiguous().to(device) for tensor in (wh.T, weights, anchors.movedim(-1, 0))]
            sums, expected = (
                triton_kernel.compute_ratio_sums(*inputs, 1 / thr),
                scoring.compute_block_sums(*inputs, MatchRule.from_metric(thr=thr)),
            )
            torch.testing.assert_close(sums, expected, rtol=1e-5, atol=0)
            assert torch.equal(sums[1:3], expected[1:3])
            if thr != 3:  # a third rounds one way in float32 and another in Python
                scores = score_with_oracle(wh, anchors[-1], thr)
                assert float(sums[0, -1]) == pytest.approx(scores.fitness * float(weights[1].sum()), rel=1e-5)
                assert float(sums[2, -1]) == pytest.approx(scores.aat * boxes)
    assert scoring._load_kernel(torch.device(device)) is triton_kernel.compute_ratio_sums


if __name__ == "__main__":
    check_kernel("cpu")
    print("agrees")
