"""Directory traversal and worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from autoanchor_torch.datasets.filesystem import MAX_DIRECTORY_DEPTH, MAX_PATHS_PER_DIRECTORY, walk_directory
from tests.dataset_fixtures import ROWS
from tests.helpers import ROOT, create_symlink, run_python, write_file, write_yolo


def test_walk_directory_raises_for_a_link_loop(tmp_path):
    create_symlink(tmp_path, tmp_path / "again")
    with pytest.raises(ValueError, match="link loop"):
        walk_directory(str(tmp_path))


def test_walk_directory_limits_the_paths_to_one_directory(tmp_path):
    target = write_file(tmp_path / "target/a.jpg").parent
    for index in range(MAX_PATHS_PER_DIRECTORY - 1):
        create_symlink(target, tmp_path / str(index))
    assert len(walk_directory(str(tmp_path))) == 1 + MAX_PATHS_PER_DIRECTORY
    create_symlink(target, tmp_path / "last")
    with pytest.raises(ValueError, match="limit"):
        walk_directory(str(tmp_path))


def test_walk_directory_limits_the_depth(tmp_path):
    tmp_path.joinpath(*"a" * (MAX_DIRECTORY_DEPTH + 1)).mkdir(parents=True)
    assert len(walk_directory(str(tmp_path / "a"))) == 1 + MAX_DIRECTORY_DEPTH
    with pytest.raises(ValueError, match="limit"):
        walk_directory(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods())
def test_prefetch_labels_works_under_every_start_method(tmp_path, start_method):
    """In the main process, in a child and in a daemonic child. No worker may import the user's script."""
    script = f"""
import multiprocessing, os, sys
sys.path.insert(0, {str(ROOT)!r})
from autoanchor_torch.datasets import dispatch, yolo
yolo._IMAGES_PER_BATCH = yolo._MIN_BATCHES_PER_WORKER = 1
os.write(1, b"imported\\n")
def read_dataset():
    with dispatch.prefetch_labels(sys.argv[1], "train", None) as wait_for_labels:
        os.write(1, b"%d boxes\\n" % len(wait_for_labels().cls))
if __name__ == "__main__":
    multiprocessing.set_start_method({start_method!r})
    read_dataset()
    print("main done", flush=True)
    for daemon in False, True:
        process = multiprocessing.Process(target=read_dataset, daemon=daemon)
        process.start()
        process.join()
"""
    output = run_python(write_file(tmp_path / "train.py", script), write_yolo(tmp_path, *[ROWS] * 4))
    assert output.count("8 boxes") == 3
    assert output.partition("main done")[0].count("imported") == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="no workers are forked")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_workers_exit_when_their_parent_is_killed(signal_name):
    script = """
import os, time
from autoanchor_torch.datasets.processes import map_in_processes, run_in_background
def block_worker(_):
    os.write(1, b"working\\n")
    time.sleep(120)
def run_workers():
    with map_in_processes(block_worker, range(2), 1) as results:
        list(results)
with run_in_background(run_workers) as wait_for_result:
    wait_for_result()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        assert [process.stdout.readline(), process.stdout.readline()] == [b"working\n"] * 2
        process.send_signal(getattr(signal, signal_name))
        # The pipe closes only when every process that inherited it has exited.
        assert process.communicate(timeout=60)[0] == b""
