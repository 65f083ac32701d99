"""The worker processes that read files."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

_MAX_WORKERS = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextmanager
def map_in_processes(
    function: Callable[[_Item], _Result], items: Sequence[_Item], min_items_per_worker: int
) -> Iterator[Iterator[_Result]]:
    """Yield `map(function, items)`, computed in up to one process per CPU."""
    worker_count = min(len(items) // min_items_per_worker, _count_usable_cpus(), _MAX_WORKERS)
    if worker_count < 2:
        yield map(function, items)
        return
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _exit_with_parent)
    try:
        yield pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def run_in_background(function: Callable[[], _Result]) -> Iterator[Callable[[], _Result]]:
    """Start `function` on another CPU, if there is one. Yield a function to call once, for its result or exception."""
    if _count_usable_cpus() < 2:
        yield function
        return
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def send_result() -> None:
        _exit_with_parent()
        try:
            result: Any = function()
        except Exception as error:
            result = error
        sender.send(result)

    def receive_result() -> _Result:
        try:
            result = receiver.recv()
        except EOFError:
            raise OSError("the process that was reading the dataset was killed, possibly for lack of memory") from None
        if isinstance(result, Exception):
            raise result
        return result

    process = multiprocessing.get_context("fork").Process(target=send_result)
    process.start()
    sender.close()
    try:
        yield receive_result
    finally:
        process.kill()
        process.join()
        receiver.close()


def _count_usable_cpus() -> int:
    # Workers are forked whatever the default start method is: spawn and forkserver would import the user's script.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if can_fork else 1


def _exit_with_parent() -> None:
    """Ignore Ctrl-C, which the parent handles, and exit when the parent does, even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
