"""The command line's output through a pipe with a Windows code page."""

import io
import sys

import pytest

from autoanchor_torch._formatting import format_command
from autoanchor_torch.cli.main import main
from tests.helpers import write_yolo

THIN_ROWS = "0 .5 .5 .005 .5\n" * 30


def run_with_code_page(monkeypatch, code_page, *arguments):
    """Return the bytes that the command writes to stdout and stderr."""
    streams = [io.TextIOWrapper(io.BytesIO(), code_page, write_through=True) for _ in range(2)]
    monkeypatch.setattr(sys, "stdout", streams[0])
    monkeypatch.setattr(sys, "stderr", streams[1])
    main(list(map(str, arguments)))
    return [stream.buffer.getvalue() for stream in streams]


@pytest.mark.parametrize(
    "code_page, name, expected_encoding",
    [
        ("cp1252", "我的 数据", "utf-8"),
        ("cp1252", "José/数据", "utf-8"),
        ("cp1252", "José", "cp1252"),
        ("cp936", "我的 数据", "cp936"),
        ("cp936", "데이터", "utf-8"),
    ],
)
def test_main_prints_paths_without_escapes(tmp_path, monkeypatch, code_page, name, expected_encoding):
    data = write_yolo(tmp_path / name, THIN_ROWS)
    output, _ = run_with_code_page(monkeypatch, code_page, "check", data)
    assert format_command(["autoanchor", "fit", str(data)]) in output.decode(expected_encoding)
    _, error = run_with_code_page(monkeypatch, code_page, "check", data.with_name("absent.yaml"))
    assert str(data.with_name("absent.yaml")) in error.decode(expected_encoding)


def test_main_prints_the_working_directory_without_escapes(tmp_path, monkeypatch):
    data = write_yolo(tmp_path / "数据", THIN_ROWS)
    data.write_text("train: absent")
    monkeypatch.chdir(data.parent)
    _, error = run_with_code_page(monkeypatch, "cp1252", "check", "data.yaml")
    assert str(data.with_name("absent")) in error.decode()


def test_main_escapes_a_class_name_beyond_the_code_page(tmp_path, monkeypatch):
    data = write_yolo(tmp_path, THIN_ROWS + "1 .5 .5 .1 .1", extra="names: [猫, café]")
    output, _ = run_with_code_page(monkeypatch, "cp1252", "check", data)
    assert "\\u732b" in output.decode("cp1252")
    assert "café" in output.decode("cp1252")
