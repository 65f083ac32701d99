"""Where the package's log records go, with and without a trainer."""

import io
import itertools
import logging
import sys
from types import ModuleType, SimpleNamespace

import pytest

from autoanchor_torch import check_anchors
from autoanchor_torch._logging import logger, track_progress
from benchmarks.common import make_detector
from tests.helpers import generate_matched_sizes, make_dataset


class LevelPrefixFormatter(logging.Formatter):
    """Like that of the ultralytics package: it adds the level to `record.msg`, and only above INFO."""

    def format(self, record):
        if record.levelno > logging.INFO:
            record.msg = f"{record.levelname} ! {record.msg}"
        return super().format(record)


def build_handler(formatter=None):
    handler = logging.StreamHandler(io.StringIO())
    handler.setFormatter(formatter)
    return handler


@pytest.fixture
def emit_records(monkeypatch):
    """A function that logs a warning and INFO lines, through the given trainer and root handlers."""

    def emit_records(trainer, root_handlers=()):
        handlers = {
            "yolov5": [build_handler()],
            "ultralytics": [build_handler(LevelPrefixFormatter())],
            "level_format": [build_handler(logging.Formatter("%(levelname)s %(message)s"))],
            "propagating": [],
        }.get(trainer)
        with monkeypatch.context() as context:
            context.setattr(logging.root, "handlers", list(root_handlers))
            if trainer is not None:
                general = ModuleType("utils.general")
                context.setitem(sys.modules, "utils.autoanchor", ModuleType("utils.autoanchor"))
                context.setitem(sys.modules, "utils.general", general)
            if handlers is not None:
                general.LOGGER = logging.getLogger(f"stub_{trainer}")
                general.LOGGER.handlers, general.LOGGER.propagate = handlers, not handlers
                general.LOGGER.setLevel(logging.INFO)
            check_anchors(make_dataset([*generate_matched_sizes(100), (2.9, 9)]), make_detector())
        return "".join(handler.stream.getvalue() for handler in [*(handlers or ()), *root_handlers])

    level = logger.level
    yield emit_records
    logging.disable(logging.NOTSET)
    logger.setLevel(level)


def assert_each_record_once(text):
    assert text.count("Best Possible Recall (BPR)") == 1
    (warning,) = (line for line in text.splitlines() if "Extremely small objects found" in line)
    assert warning.count("WARNING") == warning.count("AutoAnchor: ") == 1


@pytest.mark.parametrize("trainer", ["yolov5", "ultralytics", "level_format"])
def test_check_anchors_logs_only_to_the_trainer_logger(emit_records, trainer, capsys):
    assert_each_record_once(emit_records(trainer, [build_handler()]))
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("root_format", ["%(message)s", logging.BASIC_FORMAT])
def test_check_anchors_logs_the_level_once_through_a_propagating_trainer_logger(emit_records, root_format):
    assert_each_record_once(emit_records("propagating", [build_handler(logging.Formatter(root_format))]))


@pytest.mark.parametrize("trainer, stream", [("printing", "out"), (None, "err")])
def test_check_anchors_prints_without_a_trainer_logger(emit_records, trainer, stream, capsys):
    emit_records(trainer)
    output = capsys.readouterr()
    assert_each_record_once(getattr(output, stream))
    assert output.out + output.err == getattr(output, stream)


def test_check_anchors_logs_to_a_configured_root_logger_without_a_trainer(emit_records, capsys):
    assert_each_record_once(emit_records(None, [build_handler(logging.Formatter(logging.BASIC_FORMAT))]))
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("trainer", [None, "printing", "yolov5"])
class TestLoggerConfiguration:
    def test_logging_disable_silences_check_anchors(self, emit_records, trainer, capsys):
        logging.disable(logging.CRITICAL)
        assert emit_records(trainer) + "".join(capsys.readouterr()) == ""

    def test_set_level_keeps_only_warnings(self, emit_records, trainer, capsys):
        logging.getLogger("autoanchor_torch").setLevel(logging.WARNING)
        lines = (emit_records(trainer) + "".join(capsys.readouterr())).splitlines()
        assert lines
        assert all("WARNING" in line for line in lines)

    def test_add_handler_replaces_the_default_output(self, emit_records, trainer, capsys, monkeypatch):
        handler = build_handler(logging.Formatter(logging.BASIC_FORMAT))
        monkeypatch.setattr(logger, "handlers", [*logger.handlers, handler])
        assert emit_records(trainer) + "".join(capsys.readouterr()) == ""
        assert_each_record_once(handler.stream.getvalue())


def test_check_anchors_does_not_raise_if_the_stream_fails(emit_records, monkeypatch, capsys):
    closed = io.StringIO()
    closed.close()
    with monkeypatch.context() as context:
        context.setattr(sys, "stdout", closed)
        emit_records("printing")
    assert "Logging error" in capsys.readouterr().err


def test_logger_escapes_control_characters(log):
    logger.info("class %s", "\x1b[2J")
    assert log.messages == ["AutoAnchor: class \\x1b[2J"]


@pytest.mark.parametrize(
    "is_terminal, level, expected",
    [(True, logging.INFO, True), (False, logging.INFO, False), (True, logging.WARNING, False)],
)
def test_track_progress_draws_a_bar_only_on_a_terminal(monkeypatch, log, is_terminal, level, expected):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    log.set_level(level, "autoanchor_torch")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("autoanchor_torch._logging.time", SimpleNamespace(monotonic=itertools.count().__next__))
    assert list(track_progress(range(9), "Counting", " items")) == list(range(9))
    assert ("Counting" in stream.getvalue()) == expected
