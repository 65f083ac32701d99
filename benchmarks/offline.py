"""Run an unmodified trainer with no network, on a current torch and numpy.

python -m benchmarks.offline MODULE [ARGS...]   prepares the process, then runs MODULE as __main__
"""

import importlib.machinery
import importlib.util
import multiprocessing.spawn
import os
import runpy
import shutil
import sys
import types
from pathlib import Path

CHILD_RUN_NAME = "__offline_child__"


class HubUnavailableError(Exception):
    pass


def raise_hub_unavailable(*args, **kwargs):
    raise HubUnavailableError


def block_network(event, args):
    if event == "socket.getaddrinfo":
        address = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        address = args[1][0]
    else:
        return
    if address not in (None, "localhost", "127.0.0.1", "::1"):
        raise OSError("offline")


class ChildPreparation:
    """Runs this file when it is unpickled, which a spawned process does before it imports the trainer."""

    def __reduce__(self):
        # By path, since in yolov5's directory `benchmarks` is a script of its own.
        return runpy.run_path, (__file__, None, CHILD_RUN_NAME)


def prepare_spawned_processes() -> None:
    """Extend `prepare` to data loader workers that are not forked, as on Windows and macOS."""
    get_data = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**get_data(name), "offline": ChildPreparation()}


def prepare(work_directory: Path) -> None:
    """Block the network and stub the imports of old trainers. Their settings and font go into `work_directory`."""
    sys.addaudithook(block_network)
    prepare_spawned_processes()
    work_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(
        YOLOV5_CONFIG_DIR=str(work_directory),
        YOLO_CONFIG_DIR=str(work_directory),
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLOv5_AUTOINSTALL="false",
        MPLBACKEND="Agg",
        TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1",
        # The audit hook does not apply to the git and pip that trainers start.
        GIT_ALLOW_PROTOCOL="file",
        PIP_NO_INDEX="1",
    )

    import matplotlib
    import numpy as np
    import packaging.version
    import torch

    for font in "Arial.ttf", "Arial.Unicode.ttf":  # the second is required for class names beyond ASCII
        if not (work_directory / font).exists():
            shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), work_directory / font)
    stubs = {
        "pkg_resources": {"parse_version": packaging.version.parse},
        "roboflow": {"Roboflow": None},
        "roboflow.core": {},
        "roboflow.core.version": {"Version": None},
        "huggingface_hub": {"hf_hub_download": raise_hub_unavailable, "list_repo_files": raise_hub_unavailable},
        "huggingface_hub.utils": {},
        "huggingface_hub.utils._errors": {"RepositoryNotFoundError": HubUnavailableError},
        "huggingface_hub.utils._validators": {"HFValidationError": HubUnavailableError},
    }
    if importlib.util.find_spec("ultralytics") is None:
        checks = {"check_requirements": lambda *args, **kwargs: True}
        stubs.update({"ultralytics": {}, "ultralytics.utils": {}, "ultralytics.utils.checks": checks})
    for name, attributes in stubs.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(attributes, __spec__=importlib.machinery.ModuleSpec(name, None))
    for name in "wandb", "comet_ml", "clearml", "neptune", "albumentations":
        sys.modules[name] = None  # the import fails, so the trainer disables them

    colours = matplotlib.rcParams["axes.prop_cycle"].by_key()["color"]  # v4.0 parses these as hex
    matplotlib.rcParams["axes.prop_cycle"] = matplotlib.cycler(color=list(map(matplotlib.colors.to_hex, colours)))
    np.int = int
    np.trapz = getattr(np, "trapezoid", None) or np.trapz
    clamp_ = torch.Tensor.clamp_  # old losses clamp integer indices with float bounds
    torch.Tensor.clamp_ = lambda t, *a, **k: clamp_(t, *(a if t.is_floating_point() else map(int, a)), **k)


def main() -> None:
    prepare(Path(os.environ.get("YOLOV5_CONFIG_DIR", ".")).resolve())
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
elif __name__ == CHILD_RUN_NAME:
    prepare(Path(os.environ["YOLOV5_CONFIG_DIR"]))
