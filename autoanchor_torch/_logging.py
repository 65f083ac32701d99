"""The package's logger, its default handler, and progress bars."""

from __future__ import annotations

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

PREFIX = "AutoAnchor: "
LogWriter = Callable[[logging.LogRecord], None]

_Item = TypeVar("_Item")


class _DefaultHandler(logging.Handler):
    """Writes to the target of `redirect_log` or, if the application has not configured logging, to stderr."""

    writer: LogWriter | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) > 1:  # a handler that the user added replaces this one
            return
        try:
            if self.writer:
                self.writer(record)
            elif not logging.root.handlers:
                print(format_record(record), file=sys.stderr)
        except Exception:  # such as a class name that the console cannot encode
            self.handleError(record)


def _add_prefix(record: logging.LogRecord) -> bool:
    record.msg, record.args = PREFIX + escape_control_characters(record.getMessage()), ()
    return True


_handler = _DefaultHandler()
logger = logging.getLogger("autoanchor_torch")
logger.addFilter(_add_prefix)
logger.addHandler(_handler)
logger.setLevel(logger.level or logging.INFO)


@contextmanager
def redirect_log(writer: LogWriter) -> Iterator[None]:
    """Pass records to `writer` instead of stderr or the root logger."""
    previous = _handler.writer, logger.propagate
    _handler.writer, logger.propagate = writer, False
    try:
        yield
    finally:
        _handler.writer, logger.propagate = previous


@contextmanager
def raise_log_level(level: int) -> Iterator[None]:
    """Discard the records below `level`."""
    previous = logger.level
    logger.setLevel(max(previous, level))
    try:
        yield
    finally:
        logger.setLevel(previous)


def format_record(record: logging.LogRecord) -> str:
    """Return the message with its level above INFO, for a target that does not print levels."""
    level = f"{record.levelname}: " if record.levelno > logging.INFO else ""
    return record.getMessage().replace(PREFIX, PREFIX + level, 1)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a name from a user's file cannot control the terminal."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f-\x9f\udc80-\udcff]", lambda match: ascii(match[0])[1:-1], text)


def _is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and stream.isatty()  # a stream may be None, or a trainer's own object


def track_progress(items: Iterable[_Item], description: str, unit: str, total: float | None = None) -> Iterator[_Item]:
    """Iterate over `items`, with a progress bar after the first second if stderr is a terminal.

    `total` defaults to `len(items)`.
    """
    remaining = iter(items)
    deadline = time.monotonic() + 1
    for count, item in enumerate(remaining, 1):
        yield item
        if time.monotonic() > deadline and logger.isEnabledFor(logging.INFO) and _is_terminal(sys.stderr):
            from tqdm import tqdm  # importing it takes as long as a fit

            if total is None and isinstance(items, Sized):
                total = len(items)
            yield from tqdm(remaining, desc=PREFIX + description, unit=unit, initial=count, total=total, leave=False)
