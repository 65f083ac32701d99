import logging
import os
from pathlib import Path

import pytest
import torch

from autoanchor_torch.cli.main import main

MAX_WORKERS = 8  # each takes up to 2 GB with its subprocesses


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Run in parallel if pytest-xdist is installed, unless `-n`, `-k`, `--lf` or a path is given.

    In `addopts`, `-n auto` would be an error without pytest-xdist, and would start every worker for a single test.
    """
    options = config.option
    if not config.pluginmanager.hasplugin("xdist") or hasattr(config, "workerinput"):
        return
    if options.numprocesses is None and not (options.file_or_dir or options.keyword or config.getoption("lf", False)):
        options.numprocesses = "auto"
        options.maxprocesses = options.maxprocesses or MAX_WORKERS
    if options.numprocesses:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin on the other workers' cores
        if options.dist == "no":
            options.dist = "worksteal"  # consecutive tests stay on one worker, and share their module's fixtures


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("trainer"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def shared():
    """The directory of real datasets, which is not in the repository."""
    directory = Path(os.environ.get("AUTOANCHOR_DATA", Path(__file__).parents[2] / "shared"))
    if not (directory / "boxes").is_dir():
        pytest.skip("no real data: AUTOANCHOR_DATA is not set")
    return directory


@pytest.fixture
def run(capsys):
    def run_cli(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run_cli


@pytest.fixture(autouse=True)
def assert_no_advice_error(caplog):
    """Fail a test in which `check_anchors` suppressed an error in its advice. To allow one, clear the log."""
    yield
    assert not [record for record in caplog.get_records("call") if "no advice on" in record.getMessage()]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "autoanchor_torch")
    return caplog
