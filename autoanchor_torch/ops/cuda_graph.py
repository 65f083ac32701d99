"""Replay of a function as one CUDA graph, which saves the launch of each of its kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
_MAX_GRAPHS = 4
_graph_lock = threading.Lock()


def run_graphed(key: Hashable, function: Callable[..., _Result], *inputs: Tensor) -> _Result:
    """Call `function(*inputs)` on CUDA tensors, as one CUDA graph from the second call with the same `key`.

    `function` must not synchronize, and must return a tuple. `key` must determine its operations and all shapes.
    """
    if type(inputs[0]) is not Tensor or torch.__version__ < "2.1":  # a subclass, or no thread-local capture
        return function(*inputs)
    stream = torch.cuda.current_stream()
    with _graph_lock:
        return _get_graph(key, stream.device, stream.cuda_stream).run(function, inputs)


class _Graph:
    def __init__(self) -> None:
        self._call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Any:
        if self._call_count == 1:  # the first call has loaded the kernels and filled caches, which a capture cannot do
            self._call_count += 1
            with suppress(torch.cuda.OutOfMemoryError):  # a graph needs memory of its own, unlike an eager call
                self._graph = self._capture(function, inputs)
        if self._graph is None:
            outputs = function(*inputs)
            self._call_count += 1
            return outputs
        for buffer, tensor in zip(self._inputs, inputs):
            buffer.copy_(tensor)
        self._graph.replay()
        return tuple(output.clone() if isinstance(output, Tensor) else output for output in self._outputs)

    # The first capture of a process allocates state of the default generator, which the caller's captures update.
    @torch.inference_mode(False)
    def _capture(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        self._inputs = [tensor.clone() for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph() would also synchronize and empty the caller's allocator cache.
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._outputs = function(*self._inputs)
            finally:
                graph.capture_end()
        return graph


@lru_cache(_MAX_GRAPHS)
def _get_graph(*key: Hashable) -> _Graph:
    return _Graph()
