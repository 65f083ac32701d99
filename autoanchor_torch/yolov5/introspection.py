"""Inspection of `sys.modules` and the call stack, to find a trainer's modules, logger and variables.

A trainer is identified by its `utils.autoanchor` module, which PyPI's builds have inside a package. The oldest trainers
define `check_anchors` in `utils.general` instead.
"""

from __future__ import annotations

import inspect
import logging
import os
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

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
    patterns = ["utils", "*/utils"] if packaged else ["utils"]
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


class TrainerRun(NamedTuple):
    """What the train.py that called `check_anchors` will do. The defaults apply outside a trainer."""

    ema_model: nn.Module | None = None  # created before the call
    directory: Path | None = None
    saves_plots: bool = True  # not with --noplots
    is_multi_scale: bool = False
    is_evolving: bool = False


def find_trainer_run(model: Any) -> TrainerRun:
    """Read the variables `ema`, `opt` and `plots` of the nearest callers whose variable `model` contains `model`."""
    scopes = (frame.f_locals for frame in _iter_caller_frames())
    variables = ChainMap(*(scope for scope in scopes if _contains(scope.get("model"), model)))
    ema_model = getattr(variables.get("ema"), "ema", None)
    options = variables.get("opt")
    directory = getattr(options, "save_dir", None)
    return TrainerRun(
        ema_model=ema_model if hasattr(ema_model, "_modules") else None,
        directory=Path(directory) if isinstance(directory, (str, os.PathLike)) and os.path.isdir(directory) else None,
        saves_plots=bool(variables.get("plots", True)),
        is_multi_scale=bool(getattr(options, "multi_scale", False)),
        is_evolving=bool(getattr(options, "evolve", False)),
    )


def _contains(owner: Any, module: Any) -> bool:
    """Return whether `module` is `owner` or one of its submodules."""
    return owner is module or ("_modules" in getattr(owner, "__dict__", ()) and module in owner.modules())


def is_being_built(head: nn.Module) -> bool:
    """Return whether the constructor of a model that contains `head` is running."""
    owners = (frame.f_locals.get("self") for frame in _iter_caller_frames() if frame.f_code.co_name == "__init__")
    return any(_contains(owner, head) for owner in owners)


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
    handlers = list(trainer_logger.handlers)
    if trainer_logger.propagate:
        handlers += logging.root.handlers
    prints_level = any(record.levelname in handler.format(probe) for handler in handlers)
    trainer_logger.log(record.levelno, record.getMessage() if prints_level else format_record(record))
