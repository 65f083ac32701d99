import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autoanchor_torch import score_anchors
from autoanchor_torch.ops import scoring
from autoanchor_torch.ops.metrics import MatchRule
from tests.helpers import ROOT, SCORE_NAMES, generate_sizes, run_python
from tests.kernel_cases import check_kernel

CPU = torch.device("cpu")


@pytest.fixture
def triton():
    return pytest.importorskip("triton", "3.3")


@pytest.fixture(autouse=True)
def _reset_kernel_cache(monkeypatch):
    monkeypatch.setattr(scoring, "_kernels", {})
    monkeypatch.setattr(scoring, "_scored_pairs", {})


@pytest.mark.slow
def test_kernel_matches_torch_in_the_interpreter(triton):
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter is broken beside numpy 2.4 or newer")
    assert "agrees" in run_python("-m", "tests.kernel_cases", cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"})


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_kernel_compiles_without_atomics(triton, capability):
    from triton.backends.compiler import GPUTarget

    from autoanchor_torch.ops import triton_kernel as kernel

    types = ["*fp32"] * 4 + ["i32"] * 3 + ["fp32"] + ["constexpr"] * 2
    constants = {"TILE": kernel.TILE, "SETS": kernel.SETS_PER_PROGRAM}
    source = triton.compiler.ASTSource(kernel.sum_tile, dict(zip(kernel.sum_tile.arg_names, types)), constants)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": kernel.WARPS})
    assert built.asm["cubin"]
    assert "atom." not in built.asm["ptx"]


def compute_with_torch(sides, weights, sets, cutoff):
    return scoring.compute_block_sums(sides, weights, sets, MatchRule.from_metric(thr=1 / cutoff))


def use_kernel(monkeypatch, block_sums):
    monkeypatch.setitem(
        sys.modules, "autoanchor_torch.ops.triton_kernel", block_sums and SimpleNamespace(compute_ratio_sums=block_sums)
    )


def test_get_kernel_loads_after_the_minimum_pair_count(monkeypatch):
    use_kernel(monkeypatch, compute_with_torch)
    chosen = [scoring.get_kernel(scoring.MIN_PAIRS_FOR_KERNEL // 2, CPU) for _ in range(2)]
    assert chosen == [None, compute_with_torch]


@pytest.mark.parametrize(
    "kernel, reason",
    [
        (None, "ModuleNotFound"),
        (lambda *_: 1 / 0, "ZeroDivision"),
        (lambda *a: compute_with_torch(*a) + 1, "disagrees"),
    ],
)
def test_get_kernel_rejects_a_missing_broken_or_wrong_kernel(monkeypatch, log, kernel, reason):
    use_kernel(monkeypatch, kernel)
    assert scoring.get_kernel(scoring.MIN_PAIRS_FOR_KERNEL, CPU) is None
    assert reason in log.text


@pytest.mark.cuda
def test_kernel_matches_torch_on_cuda(triton, monkeypatch):
    check_kernel("cuda")
    monkeypatch.setattr(scoring, "MIN_PAIRS_FOR_KERNEL", 0)
    wh, population = generate_sizes(1_100_000), generate_sizes(27, 1).view(3, 9, 2)
    scores, expected = score_anchors(wh.cuda(), population), score_anchors(wh, population)
    assert all(scoring._kernels.values())
    assert scoring._kernels
    for name in SCORE_NAMES:
        torch.testing.assert_close(getattr(scores, name).cpu(), getattr(expected, name))
