"""Inspection of `sys.modules` and the call stack, to find a trainer's modules, logger and variables.

A trainer is identified by its `utils.autoanchor` module, which PyPI's builds have inside a package. The oldest trainers
define `check_anchors` in `utils.general` instead.
"""

from __future__ import annotations

import inspect
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from .._logging import format_record, redirect_log

if TYPE_CHECKING:
    from torch import nn


def may_be_trainer(module_name: str) -> bool:
    return f".{module_name}".endswith((".utils.autoanchor", ".utils.general"))


def is_trainer(module: ModuleType) -> bool:
    """Return whether `module`, whose name passes `may_be_trainer`, is the one that defines `check_anchors`."""
    return module.__name__.endswith("autoanchor") or "check_anchors" in vars(module)


def list_imported_trainers() -> list[str]:
    """Return the names of the trainers' modules that this process has imported."""
    names = [name for name in list(sys.modules) if "autoanchor" in name or "general" in name]
    return [name for name in names if may_be_trainer(name) and sys.modules[name] and is_trainer(sys.modules[name])]


def contains_trainer(directories: Iterable[str | Path], packaged: bool = True) -> bool:
    """Return whether one of `directories` is a trainer or, if `packaged`, contains one as a package."""
    patterns = ["utils"] + ["*/utils"] * packaged
    return any(
        _defines_check_anchors(utils)
        for directory in directories
        for pattern in patterns
        for utils in Path(directory).glob(pattern)
    )


def _defines_check_anchors(utils: Path) -> bool:
    general = utils / "general.py"
    return os.path.isfile(utils / "autoanchor.py") or (
        os.path.isfile(general) and b"def check_anchors(" in general.read_bytes()
    )


def find_ema_model(model: Any) -> nn.Module | None:
    """Return the EMA copy of `model`, which train.py creates before it calls `check_anchors`."""
    ema_model = getattr(_find_variable(model, "ema"), "ema", None)
    return ema_model if hasattr(ema_model, "_modules") else None


def find_run_directory(model: Any) -> Path | None:
    """Return the output directory of the train.py that is training `model`."""
    directory = getattr(_find_variable(model, "opt"), "save_dir", None)
    return Path(directory) if isinstance(directory, (str, os.PathLike)) and os.path.isdir(directory) else None


def are_plots_enabled(model: Any) -> bool:
    """Return whether the train.py that is training `model` saves plots: not with --noplots or --evolve."""
    return bool(_find_variable(model, "plots", True))


def _find_variable(model: Any, name: str, default: Any = None) -> Any:
    """Return the local variable `name` of the nearest caller whose variable `model` is `model`."""
    scopes = (frame.f_locals for frame in _iter_caller_frames())
    return next((scope[name] for scope in scopes if name in scope and scope.get("model") is model), default)


def is_being_built(head: nn.Module) -> bool:
    """Return whether the constructor of a model that contains `head` is running."""
    owners = (frame.f_locals.get("self") for frame in _iter_caller_frames() if frame.f_code.co_name == "__init__")
    return any(
        owner is not None and "_modules" in getattr(owner, "__dict__", ()) and head in owner.modules()
        for owner in owners
    )


def is_multiprocessing_child() -> bool:
    """Return whether multiprocessing is running the caller: in a worker, or in the fork server, which has no parent."""
    return any(frame.f_globals.get("__package__") == "multiprocessing" for frame in _iter_caller_frames())


def _iter_caller_frames() -> Iterator[FrameType]:
    """Yield the frames outside this module, whose own `f_locals` would form a cycle that keeps the labels alive."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


@contextmanager
def use_trainer_log() -> Iterator[None]:
    """Send log records to the imported trainer's logger, since trainers configure no other."""
    names = list_imported_trainers()
    with redirect_log(partial(_write_to_trainer, names[0])) if names else nullcontext():
        yield


def _write_to_trainer(module_name: str, record: logging.LogRecord) -> None:
    general = sys.modules.get(module_name.rpartition(".")[0] + ".general")
    trainer_logger = getattr(general, "LOGGER", None) or getattr(sys.modules[module_name], "LOGGER", None)
    if trainer_logger is None:  # trainers before v6.1 print
        print(format_record(record))
        return
    probe = logging.makeLogRecord({"levelno": record.levelno, "levelname": record.levelname})
    handlers = trainer_logger.handlers + (logging.root.handlers if trainer_logger.propagate else [])
    prints_level = any(record.levelname in handler.format(probe) for handler in handlers)
    trainer_logger.log(record.levelno, record.getMessage() if prints_level else format_record(record))
