import logging
import os
from pathlib import Path

import pytest
import torch

from autoanchor_torch.cli.main import main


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
