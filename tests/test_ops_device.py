"""What can be checked of the CUDA path on any machine."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import autoanchor_torch as at
from autoanchor_torch.ops import device as devices
from autoanchor_torch.ops import fit as fit_module
from autoanchor_torch.ops import histogram, scoring
from autoanchor_torch.ops.device import limit_threads
from benchmarks.common import generate_street_scenes, make_detector
from tests.helpers import ROOT, generate_sizes, run_python

CUDA = torch.device("cuda")
SYNCHRONIZING = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "masked_select",
    "equal",
    "bincount",
    "_unique2",
}
# These raise on CUDA in deterministic mode in some torch that we support; the products need a cuBLAS setting.
FORBIDDEN = {"bincount", "histc", "median", "put_", "multinomial", "kthvalue", "mm", "bmm", "mv", "matmul", "dot"}
INTEGER_ONLY = {"cumsum", "index_add_", "scatter_add_", "index_put_"}  # on floats, their order varies


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.nondeterministic = Counter(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, result = function.__name__.split(".")[0], function(*args, **(kwargs or {}))
        self.counts[name] += not function.is_view
        if name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
            self.counts["nonzero"] += 1
        dtype = getattr(result, "dtype", torch.int64)
        if name in FORBIDDEN or (name in INTEGER_ONLY and dtype.is_floating_point):
            self.nondeterministic.add(name)
        return result


@pytest.mark.slow
@pytest.mark.parametrize("box_count", [30, 1000, 850_000, 10_000_000])
def test_fit_anchors_on_cuda_uses_at_most_1200_operations_and_2_synchronizations(monkeypatch, box_count):
    monkeypatch.setattr(fit_module, "uses_static_schedule", lambda _: True)
    wh = at.load_boxes(generate_street_scenes(min(box_count, 10_000))).wh.repeat(max(1, box_count // 10_000), 1)
    at.fit_anchors(wh[:100])  # fills the caches
    for module in scoring, histogram:
        monkeypatch.setattr(module, "get_block_size", lambda _, *a, **k: devices.get_block_size(CUDA, *a, **k))
    with OperationCounter() as counter:
        at.fit_anchors(wh)
    assert not counter.nondeterministic
    assert sum(counter.counts.values()) <= 1200
    assert sum(counter.counts[name] for name in SYNCHRONIZING) <= 2


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_fit_anchors_on_cuda_synchronizes_at_most_twice():
    wh = generate_sizes(100_000).cuda()
    at.fit_anchors(wh)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as records:
            at.fit_anchors(wh)
        assert len(records) <= 2
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_limit_threads_does_nothing_if_the_count_cannot_be_restored(monkeypatch):
    monkeypatch.setattr(devices, "_can_restore_threads", lambda: False)
    calls = []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    at.fit_anchors(generate_sizes(100))
    assert not calls


CALLS = {
    "weights": lambda wh: at.fit_anchors(wh, weights=wh[:, 0], scales=(0.5, 2)).anchors,
    "iou": lambda wh: at.fit_anchors(wh, metric="iou").anchors,
    "evolve": lambda wh: at.evolve_anchors(wh, wh[:18].view(2, 9, 2)).anchors,
    "kmeans": at.batched_kmeans,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_tensor_functions_create_tensors_on_the_device_of_the_input(name):
    wh = generate_sizes(500)
    with OperationCounter() as counter:
        expected = CALLS[name](wh)
    assert not counter.nondeterministic
    with torch.device("meta"):  # one that is made without naming the device now is on the wrong device
        assert torch.equal(CALLS[name](wh), expected)


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")])
def test_run_on_device_retries_on_the_cpu_after_running_out_of_memory(log, error):
    attempts = []

    def fail_once(device):
        attempts.append(device.type)
        if len(attempts) == 1:
            raise error
        return "done"

    assert devices.run_on_device("cpu", fail_once) == "done"
    assert attempts == ["cpu", "cpu"]
    assert "out of memory" in log.text


def test_fit_anchors_runs_on_the_cpu_for_mps():
    assert at.fit_anchors(generate_sizes(50), device="mps").anchors.device.type == "cpu"


@pytest.mark.cuda
def test_fit_anchors_falls_back_to_the_cpu_on_a_full_gpu(log):
    wh = generate_sizes(500_000)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        fit = at.fit_anchors(wh, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(fit.anchors, at.fit_anchors(wh).anchors)
    assert "out of memory" in log.text


@pytest.mark.cuda
def test_fit_anchors_runs_on_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("one CUDA device")
    model = make_detector().to("cuda:1")
    at.check_anchors(generate_street_scenes(2000), model, force=True, device="cuda:1")
    assert at.fit_anchors(generate_sizes(500).to("cuda:1")).anchors.device == torch.device("cuda:1")
    assert torch.cuda.current_device() == 0


@pytest.mark.slow
@pytest.mark.skipif(
    not torch.backends.cuda.is_built() or not hasattr(torch._C, "_ensureCUDADeviceGuardSet"),
    reason="fake CUDA tensors need a recent CUDA build of torch",
)
def test_public_functions_run_on_fake_cuda_tensors():
    assert "passed" in run_python(
        "-m", "tests.fake_cuda_cases", cwd=ROOT, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )


@pytest.mark.parametrize("distinct", [1, 50, 256**2])
def test_add_by_sorting_equals_index_add(distinct, device):
    generator = torch.Generator().manual_seed(distinct)
    squares = 256**2 - 1 - torch.randint(distinct, (5000,), generator=generator)
    terms = torch.randint(-(2**48), 2**48, (3, 5000), generator=generator)
    sums = torch.ones(3, 256**2, dtype=torch.int64, device=device)
    histogram.add_by_sorting(sums, squares.to(device), terms.to(device))
    assert torch.equal(sums.cpu(), torch.ones(3, 256**2, dtype=torch.int64).index_add_(1, squares, terms))


def test_check_anchors_runs_large_operations_on_one_thread():
    shared = set()

    class Threads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            large = any(isinstance(value, torch.Tensor) and value.numel() > 2000 for value in args)
            if large and not function.is_view and torch.get_num_threads() > 1:
                shared.add(function.__name__)
            return function(*args, **(kwargs or {}))

    dataset, model, thread_count = generate_street_scenes(20_000), make_detector(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with Threads():
            for force in True, False:
                at.check_anchors(dataset, model, force=force)
    finally:
        torch.set_num_threads(thread_count)
    assert not shared


def test_limit_threads_restores_the_count_after_overlapping_calls():
    def run_in_thread(call):
        pool = ThreadPoolExecutor(1)
        return pool, pool.submit(call).result()

    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first, second = limit_threads(), limit_threads()
        threads = [run_in_thread(call.__enter__)[0] for call in (first, second)]
        assert [pool.submit(torch.get_num_threads).result() for pool in threads] == [1, 1]
        for pool, call in zip(threads, (first, second)):
            pool.submit(call.__exit__, None, None, None).result()
            assert pool.submit(torch.get_num_threads).result() == 3
        assert run_in_thread(torch.get_num_threads)[1] == 3
    finally:
        torch.set_num_threads(thread_count)
