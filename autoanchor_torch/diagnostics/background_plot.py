"""Saving the anchor plot from a child process, since drawing it takes many times as long as a refit.

A thread would hold the GIL, and locks that forked data loader workers inherit. `multiprocessing` would either fork a
process that has threads and a CUDA context, or import the trainer's main module again.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from multiprocessing.util import Finalize
from pathlib import Path
from typing import IO

from .._io import FilePath
from .._logging import logger
from ..datasets.boxes import Boxes
from ..models.anchors import ModelAnchors
from .anchor_figure import AnchorPlot, draw_anchor_plot, save_plot_from_stdin
from .plot import prepare_anchor_plot

_TIMEOUT_SECONDS = 60
_CHILD_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[1:]; from {save_plot_from_stdin.__module__} import save_plot_from_stdin; "
    "save_plot_from_stdin()"
)

_finalizers: list[Callable[[], object]] = []


def save_plot_in_background(
    boxes: Boxes, anchors: ModelAnchors, old_anchors: ModelAnchors | None, thr: float, path: FilePath
) -> None:
    """Start saving the figure of `plot_anchors` to `path` as a PNG, or do nothing if matplotlib is not installed.

    The file is complete when `wait_for_plot` returns, or when this process has exited. A failure is only a warning.
    """
    wait_for_plot()  # an earlier plot must not replace this one
    try:
        if find_spec("matplotlib") is None:
            return
        plot = prepare_anchor_plot(boxes, anchors, old_anchors, thr)
        if getattr(sys, "frozen", False):  # `sys.executable` would start the application again
            draw_anchor_plot(plot).savefig(path, format="png")
        else:
            _start_child(plot, os.path.abspath(path))
    except Exception as error:
        _warn_not_saved(path, repr(error))


def wait_for_plot() -> None:
    """Block until the plot that this process started is saved, has failed, or has timed out."""
    while _finalizers:
        _finalizers.pop()()


def _start_child(plot: AnchorPlot, path: str) -> None:
    import_paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
    # Files, because a write to a full pipe would block until the other process reads.
    error_file = tempfile.TemporaryFile()  # noqa: SIM115  # `_wait_for_child` closes it
    with tempfile.TemporaryFile() as input_file:
        pickle.dump((plot, path), input_file, protocol=5)
        input_file.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-c", _CHILD_PROGRAM, *import_paths],
            stdin=input_file,
            stdout=subprocess.DEVNULL,
            stderr=error_file,
            # Ctrl-C does not reach the child: the first argument is for POSIX, and the second for Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    # `Finalize` runs once, never in a fork of this process, and also if this is a worker that skips `atexit`.
    finalizer = Finalize(None, _wait_for_child, (process, error_file, path), exitpriority=0)
    _finalizers.append(finalizer)
    atexit.register(finalizer)  # before earlier handlers, which may upload or remove the run's directory


def _wait_for_child(process: subprocess.Popen, error_file: IO[bytes], path: str) -> None:
    with error_file:
        try:
            status = process.wait(_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            _warn_not_saved(path, f"a timeout of {_TIMEOUT_SECONDS} s")
            return
        if status:
            error_file.seek(0)
            lines = error_file.read().decode(errors="replace").splitlines()
            _warn_not_saved(path, lines[-1] if lines else f"exit status {status}")


def _warn_not_saved(path: FilePath, cause: str) -> None:
    logger.warning(f"{path} was not saved, after {cause}")
