"""`patch`, `unpatch` and the launcher of `autoanchor run`. Importing this module does not import torch."""

from __future__ import annotations

import atexit
import functools
import os
import runpy
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._logging import logger
from .introspection import (
    contains_trainer,
    is_multiprocessing_child,
    is_trainer,
    list_imported_trainers,
    may_be_trainer,
    use_trainer_log,
)

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.utils.hooks import RemovableHandle

    from ..ops.device import Device
    from ..ops.validation import ArrayLike, Scales

_PATCHED_NAMES = "check_anchors", "kmean_anchors"


class Patch:
    """The result of `patch`. As a context manager, it restores the state before that call on exit."""

    def __init__(self, previous_options: dict[str, Any] | None) -> None:
        self._previous_options = previous_options

    def undo(self) -> None:
        """Restore the trainer's own functions."""
        unpatch()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous_options is None:
            unpatch()
        else:
            _patcher.options = self._previous_options


def patch(
    *,
    force: bool | None = None,
    min_bpr: float | None = None,
    seed: int | None = None,
    device: Device | None = None,
    plain: bool | None = None,
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
) -> Patch:
    """Replace the trainer's `check_anchors` and `kmean_anchors` in every module, imported already or later.

    Calling it again changes only the options that are not None. While the patch is active, the first optimizer step
    on a model with placeholder anchors raises RuntimeError.

    Args:
        force: As in `check_anchors`.
        min_bpr: As in `check_anchors`.
        seed: As in `check_anchors`.
        device: As in `check_anchors`. It is the only option that also applies to `kmean_anchors`.
        plain: As in `check_anchors`.
        weights: As in `check_anchors`: "small", "balanced", or (N,) numbers.
        scales: As in `check_anchors`.

    Returns:
        A context manager with an `undo` method.

    Raises:
        RuntimeError: If no trainer is imported or on `sys.path`.
    """
    return patch_trainer(
        [], force=force, min_bpr=min_bpr, seed=seed, device=device, plain=plain, weights=weights, scales=scales
    )


def patch_trainer(extra_directories: Sequence[str], **options: Any) -> Patch:
    """Like `patch`, for a program that will add one of `extra_directories` to `sys.path` itself."""
    loaded = [name for name in list_imported_trainers() if hasattr(sys.modules[name], "check_anchors")]
    if not loaded and not contains_trainer(sys.path) and not contains_trainer(extra_directories, packaged=False):
        raise RuntimeError(
            "found no trainer to patch: no utils/autoanchor.py is imported or on sys.path. Install yolov5, or add "
            "the trainer's directory to PYTHONPATH"
        )
    active = _patcher in sys.meta_path
    handle = Patch(_patcher.options if active else None)
    given = {name: value for name, value in options.items() if value is not None}
    _patcher.options = {**_patcher.options, **given} if active else given
    if not active:
        _patcher.was_called = False
        sys.meta_path.insert(0, _patcher)
        if not is_multiprocessing_child():
            atexit.register(_warn_if_unused)
    for name in loaded:
        _patcher.patch_module(sys.modules[name])
    return handle


def unpatch() -> None:
    """Restore the trainer's own functions. Does nothing unless `patch` is active."""
    if _patcher in sys.meta_path:
        sys.meta_path.remove(_patcher)
        atexit.unregister(_warn_if_unused)
    _guard.remove()
    _rebind_functions(_patcher.originals)
    _patcher.originals, _patcher.options = {}, {}


def _warn_if_unused() -> None:
    import multiprocessing

    # Other ranks and loader workers never run the check.
    if _patcher.was_called or os.environ.get("RANK", "0") not in ("-1", "0") or multiprocessing.parent_process():
        return
    if _patcher.originals:
        logger.warning(
            "nothing was refitted: this process never called check_anchors, as with --noautoanchor or --resume"
        )
    else:
        logger.warning("nothing was patched: this process never imported a trainer's utils.autoanchor")


class _PlaceholderGuard:
    """Raises before an optimizer's first step if it would train a head that has placeholder anchors.

    No earlier event works in every trainer: building and profiling a model run its forward on placeholders, and the
    other DDP ranks have them until rank 0's refit is broadcast. At the step all ranks agree, so all or none raise.
    """

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._heads: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def install(self) -> None:
        from torch.nn.modules.module import register_module_buffer_registration_hook
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self._handles = self._handles or [
            register_module_buffer_registration_hook(self._record_head),
            register_optimizer_step_pre_hook(self._check_optimizer),
        ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _record_head(self, module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if name in ("anchors", "anchor_grid"):
            self._heads.add(module)

    def _check_optimizer(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if optimizer in self._checked:
            return
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if any(not trained.isdisjoint(head.parameters()) and _has_placeholders(head) for head in self._heads):
            raise RuntimeError(
                "the model is about to train on placeholder anchors, as from `anchors: 3` in a model or hyperparameter "
                "file, because check_anchors did not replace them. Start a run without --noautoanchor and --resume, or "
                "write anchors with `autoanchor fit DATA --model MODEL.yaml --write`, train with --cfg MODEL.yaml and "
                "remove `anchors:` from the hyperparameters"
            )
        self._checked.add(optimizer)


def _has_placeholders(module: nn.Module) -> bool:
    from ..models.head import Head
    from ..ops.layers import are_placeholders

    with suppress(ValueError):  # anchor-free heads also have a buffer named `anchors`
        return are_placeholders(Head(module).get_anchors())
    return False


class _Patcher:
    """An import hook, which patches a trainer's module as soon as it is executed."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}
        self.originals: dict[Callable[..., Any], Callable[..., Any]] = {}  # keyed by their replacements
        self.was_called = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not may_be_trainer(name):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, path, target) for finder in finders)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_and_patch(module: ModuleType) -> None:
                run(module)
                if is_trainer(module):
                    self.patch_module(module)

            spec.loader.exec_module = exec_and_patch  # type: ignore[method-assign]
        return spec

    def patch_module(self, trainer: ModuleType) -> None:
        _guard.install()
        replacements = {}
        for name in _PATCHED_NAMES:
            original = getattr(trainer, name, None)
            if original and original not in self.originals:
                replacements[original] = self._build_replacement(name, original)
                self.originals[replacements[original]] = original
        _rebind_functions(replacements)

    def _build_replacement(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        # Deferred, because a script may set environment variables before it imports torch.
        from ..datasets.boxes import is_readable
        from . import autoanchor

        # One wrapper per original, so that `unpatch` does not replace a user's own import of this package's function.
        @functools.wraps(getattr(autoanchor, name))
        @use_trainer_log()
        def call_replacement(*args: Any, **kwargs: Any) -> Any:
            self.was_called = True
            dataset = args[0] if args else kwargs.get("dataset", kwargs.get("path"))
            if dataset is not None and not is_readable(dataset):
                logger.warning(
                    f"this trainer keeps its own {name}: the dataset has no `shapes` and `labels`, and no items with "
                    "boxes in a supported layout"
                )
                return original(*args, **kwargs)
            options = {key: value for key, value in self.options.items() if name == "check_anchors" or key == "device"}
            return getattr(autoanchor, name)(*args, **{**options, **kwargs})

        return call_replacement


def _rebind_functions(replacements: dict[Callable[..., Any], Callable[..., Any]]) -> None:
    """Replace each key with its value in every module, because train.py binds the functions with a from-import."""
    by_id = {id(old): new for old, new in replacements.items()}
    for module_name, module in list(sys.modules.items()) if replacements else ():
        if issubclass(type(module), ModuleType) and module_name.partition(".")[0] != "autoanchor_torch":
            namespace = object.__getattribute__(module, "__dict__")  # does not load a lazy module
            if not by_id.keys().isdisjoint(map(id, list(namespace.values()))):
                namespace.update({name: by_id[id(value)] for name, value in namespace.items() if id(value) in by_id})


_patcher, _guard = _Patcher(), _PlaceholderGuard()


def prepare_script(command: list[str], module: bool, rank: str | None, **options: Any) -> Callable[[], object]:
    """Patch, set up the process for `SCRIPT ARGS...` or `MODULE ARGS...`, and return a function that runs it.

    `rank` is the local rank that torch.distributed.launch passed, which is forwarded to the script.
    """
    if module:
        sys.path[0], sys.argv = os.getcwd(), list(command)
        patch_trainer([], **options)  # first, because `find_spec` of a module imports its package
        spec = find_spec(command[0])
        if not spec:
            raise ValueError(f"there is no module {command[0]!r} to run")
        sys.argv[1:1] = _get_rank_arguments(rank, spec.origin)
        return partial(_run_script, runpy.run_module, command[0], run_name="__main__", alter_sys=True)

    script = Path(command[0]).resolve()
    if not script.is_file():
        raise FileNotFoundError(f"there is no script {command[0]} to run")
    sys.path[0], sys.argv = str(script.parent), list(command)
    sys.argv[1:1] = _get_rank_arguments(rank, str(script))
    patch_trainer([str(script.parent.parent)], **options)  # segment/train.py adds its parent directory to sys.path
    return partial(_run_script, runpy.run_path, os.path.abspath(command[0]), run_name="__main__")


def _get_rank_arguments(rank: str | None, source: str | None) -> list[str]:
    """Return the option as the script spells it: torch 2 passes `--local-rank`, but trainers parse `--local_rank`."""
    if rank is None:
        return []
    code = Path(source).read_bytes() if source and os.path.isfile(source) else b""
    return [f"--local_rank={rank}" if b"--local_rank" in code else f"--local-rank={rank}"]


def _run_script(runner: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    try:
        runner(*args, **kwargs)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            unpatch()  # otherwise the warning that nothing was refitted would follow the trainer's own error
        raise
