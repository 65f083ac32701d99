"""Device selection, the out-of-memory fallback, and the CPU thread limit."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TypeVar, Union

import torch
from torch import Tensor

from .._constants import MIN_BOXES_FOR_CUDA
from .._logging import logger

Device = Union[torch.device, str, int]
CPU = torch.device("cpu")

_Result = TypeVar("_Result")
_thread_lock = threading.Lock()
_previous_thread_counts: dict[int, int] = {}  # by the Python threads that are inside `limit_threads`


def select_search_device(
    requested: Device | None, boxes_device: torch.device, box_count: int, model_device: torch.device = CPU
) -> torch.device:
    """Return the `requested` device, else that of the boxes, else CUDA if `box_count` amortizes its start."""
    if requested is not None:
        return resolve_device(requested)
    if boxes_device.type != "cuda" and box_count >= MIN_BOXES_FOR_CUDA and torch.cuda.is_available():
        return model_device if model_device.type == "cuda" else torch.device("cuda")
    return resolve_device(boxes_device)


def resolve_device(requested: Device) -> torch.device:
    """Return `requested` if it is CUDA, else the CPU: MPS and others lack integer operations that the search uses."""
    try:
        device = torch.device(f"cuda:{requested}" if str(requested).isdecimal() else requested)
    except RuntimeError as error:
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1', got {requested!r}") from error
    if device.type != "cuda":
        return CPU
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} is not available: torch finds {torch.cuda.device_count()} CUDA devices")
    return device


def upload_boxes(wh: Tensor, device: torch.device) -> Tensor:
    """Move boxes (N, 2) to `device` in one contiguous transfer."""
    if wh.device.type == device.type:
        return wh.to(device)
    return wh.T.to(device).T if wh.T.is_contiguous() else wh.contiguous().to(device)


def get_block_size(device: torch.device, total: int, cpu: int, cuda: int) -> int:
    """Return how much of `total` to process at once: what fits the CPU's cache, or amortizes CUDA's launches."""
    return min(max(cuda, total // 8 + 1), 8 * cuda) if device.type == "cuda" else cpu


def is_out_of_memory(error: BaseException) -> bool:
    # A GPU that another process has filled fails outside torch's allocator, with a plain RuntimeError.
    return isinstance(error, torch.cuda.OutOfMemoryError) or "CUDA error: out of memory" in str(error)


def run_on_device(requested: Device, function: Callable[[torch.device], _Result]) -> _Result:
    """Call `function(device)` without gradients, and again on the CPU if the device runs out of memory."""
    device = resolve_device(requested)
    with limit_threads(), torch.no_grad():
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                return function(device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            logger.warning(f"{device} is out of memory, continuing on the CPU")
        return function(CPU)


@contextmanager
def limit_threads() -> Iterator[None]:
    """Limit torch to one CPU thread. The operations are small, and on a busy machine each would wait for a second."""
    caller = threading.get_ident()
    if caller in _previous_thread_counts or not _can_restore_threads():
        yield
        return
    with _thread_lock:
        # A new Python thread inherits the count that was set last, so a 1 may come from another caller.
        count = torch.get_num_threads()
        _previous_thread_counts[caller] = max(_previous_thread_counts.values(), default=1) if count == 1 else count
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _thread_lock:
            torch.set_num_threads(_previous_thread_counts.pop(caller))


@cache
def _can_restore_threads() -> bool:
    """torch's native thread pool, which builds without OpenMP use, accepts a thread count only once."""
    return torch.backends.openmp.is_available()
