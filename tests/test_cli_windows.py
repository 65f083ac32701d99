"""The command line under Windows' conditions: code pages, files that are open elsewhere, and cmd.exe."""

import io
import json
import os
import subprocess
import sys

import pytest

from autoanchor_torch._formatting import format_command
from autoanchor_torch.cli.main import main
from autoanchor_torch.models.io import read_anchors
from tests.helpers import ROOT, run_python, write_file, write_yolo

THIN_ROWS = "0 .5 .5 .005 .5\n" * 30
MODEL = "anchors:\n  - [10,13, 16,30]\n"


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
    assert format_command(["--data", str(data)]) in output.decode(expected_encoding)
    _, error = run_with_code_page(monkeypatch, code_page, "check", data.with_name("absent.yaml"))
    assert str(data.with_name("absent.yaml")) in error.decode(expected_encoding)


def test_main_prints_the_working_directory_without_escapes(tmp_path, monkeypatch):
    data = write_yolo(tmp_path / "数据", THIN_ROWS)
    data.write_text("train: absent")
    monkeypatch.chdir(data.parent)
    _, error = run_with_code_page(monkeypatch, "cp1252", "check", "data.yaml")
    assert str(data.with_name("absent")) in error.decode()


def test_run_prints_paths_without_escapes(tmp_path):
    write_file(tmp_path / "utils/autoanchor.py")
    script = write_file(tmp_path / "train.py", "import sys; print(sys.argv[1], file=sys.stderr)")
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    assert "输出 runs" in run_python("-m", "autoanchor_torch", "run", script, "输出 runs", cwd=ROOT, env=environment)


def test_main_escapes_a_class_name_beyond_the_code_page(tmp_path, monkeypatch):
    data = write_yolo(tmp_path, THIN_ROWS + "1 .5 .5 .1 .1", extra="names: [猫, café]")
    output, _ = run_with_code_page(monkeypatch, "cp1252", "check", data)
    assert "\\u732b" in output.decode("cp1252")
    assert "café" in output.decode("cp1252")


def test_fit_writes_a_file_that_is_open_elsewhere(tmp_path, run):
    data, model = write_yolo(tmp_path / "data", THIN_ROWS), write_file(tmp_path / "model.yaml", MODEL)
    with model.open("rb"):  # on Windows, the file cannot be replaced now, but it can be written
        run("fit", data, "--model", model, "--write")
    assert read_anchors(model).anchors[0, :, 1].max() > 200
    assert sorted(os.listdir(tmp_path)) == ["data", "model.yaml"]


@pytest.mark.parametrize("share_mode", [0, 1], ids=["exclusive", "FILE_SHARE_READ"])
def test_fit_reports_a_file_that_is_locked_elsewhere(tmp_path, run, share_mode):
    winapi = pytest.importorskip("_winapi", reason="only Windows has share modes")
    data, model = write_yolo(tmp_path / "data", THIN_ROWS), write_file(tmp_path / "model.yaml", MODEL)
    handle = winapi.CreateFile(str(model), winapi.GENERIC_READ, share_mode, 0, winapi.OPEN_EXISTING, 0, 0)
    try:
        error = run("fit", data, "--model", model, "--write", status=2).err
    finally:
        winapi.CloseHandle(handle)
    assert f"{model}: Permission denied. If another program has the file open" in error
    assert model.read_text() == MODEL
    assert sorted(os.listdir(tmp_path)) == ["data", "model.yaml"]


def test_format_command_passes_each_argument_through_the_shell():
    arguments = [
        "C:\\我的 数据\\",
        "a&b",
        "(x)",
        "%PATH%",
        "100%",
        "a^b",
        "a;b,c=d",
        "it's",
        "a!",
        "$HOME",
        "全角\u3000空格",
        "",
    ]
    program = "import json, sys; print(json.dumps(sys.argv[1:]))"
    output = subprocess.check_output(format_command([sys.executable, "-c", program, *arguments]), shell=True)
    assert json.loads(output) == arguments
