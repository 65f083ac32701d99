"""Directory traversal, path resolution, and the worker processes that read files."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from .._logging import logger

MAX_DIRECTORY_DEPTH = 100
MAX_PATHS_PER_DIRECTORY = 100
_MAX_WORKERS = 8

FileTree = dict[str, list[str]]
"""Directory paths, each ending in a separator, and the sorted names of their files."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def walk_directory(root: str) -> FileTree:
    """Return every file under `root` that is not hidden. As in yolov5, a directory is listed once per link to it."""
    tree: FileTree = {}
    visit_counts: Counter[str] = Counter()
    pending: list[tuple[str, str, tuple[str, ...]]] = [(root, os.path.realpath(root), ())]
    while pending:
        directory, real_path, ancestors = pending.pop()
        if real_path in ancestors:
            raise ValueError(f"{directory} is a symbolic link loop: it resolves to {real_path}")
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise ValueError(f"{root} is nested deeper than the limit of {MAX_DIRECTORY_DEPTH} directories")
        visit_counts[real_path] += 1
        if visit_counts[real_path] > MAX_PATHS_PER_DIRECTORY:
            raise ValueError(f"more than the limit of {MAX_PATHS_PER_DIRECTORY} paths resolve to {real_path}")
        names = tree[os.path.join(directory, "")] = []
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name[0] == ".":
                    continue
                if entry.is_file() or not os.path.isdir(entry):
                    names.append(entry.name)
                else:
                    target = os.path.realpath(entry) if entry.is_symlink() else os.path.join(real_path, entry.name)
                    pending.append((entry.path, target, (*ancestors, real_path)))
        names.sort()
    return dict(sorted(tree.items()))


def list_files(tree: FileTree, suffix: str = "") -> list[str]:
    """Return the paths in `tree` that end in `suffix`, ignoring case."""
    return [directory + name for directory, names in tree.items() for name in names if name.lower().endswith(suffix)]


def normalize_path(path: str) -> str:
    """Expand `~` and convert backslashes, in a path from a user's file."""
    return os.path.expanduser(path.replace("\\", "/"))


def resolve_path(candidates: Iterable[str], subject: str, exists: Callable[[str], bool] = os.path.exists) -> str:
    """Return the first of `candidates` that exists, and warn if another is a different file. `subject` names it."""
    paths = list(dict.fromkeys(map(os.path.abspath, candidates)))
    existing = list(filter(exists, paths))
    if not existing:
        raise FileNotFoundError(f"{subject} was not found. Tried:" + "".join(f"\n  {path[:400]}" for path in paths))
    other = next((path for path in existing if not os.path.samefile(path, existing[0])), None)
    if other:
        logger.warning(f"{subject} is read from {existing[0]}, but {other} exists too. Use an absolute path to choose")
    return existing[0]


def format_windows_hint(*paths: str) -> str:
    return " (a Windows path)" if os.name != "nt" and any(path[1:2] == ":" for path in paths) else ""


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
