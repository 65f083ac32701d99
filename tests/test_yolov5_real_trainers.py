"""Real trainers, offline: those from `python -m benchmarks.hosts`, and each checkout under $AUTOANCHOR_CLONES."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import autoanchor_torch as at
from benchmarks import hosts
from benchmarks.training import thin_objects
from tests.helpers import ROOT, get_launcher_arguments, run_python, score_with_oracle, write_file, write_image

pytestmark = pytest.mark.trainer
NEW, OLD, YOLOV7 = map(hosts.get_directory, hosts.RELEASES)
CLONES = sorted(Path(os.environ["AUTOANCHOR_CLONES"]).iterdir()) if "AUTOANCHOR_CLONES" in os.environ else []
MODEL = """\
nc: 2
depth_multiple: 1.0
width_multiple: 1.0
anchors: [[10,13, 16,30, 33,23], [30,61, 62,45, 59,119], [116,90, 156,198, 373,326]]
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [8, 3, 2]]
head: [[[2, 3, 4], 1, Detect, [nc, anchors]]]
"""
HYPERPARAMETERS = """\
{lr0: 0.01, lrf: 0.1, momentum: 0.9, weight_decay: 0, warmup_epochs: 1, warmup_momentum: 0.8, warmup_bias_lr: 0.1,
 box: 0.05, cls: 0.5, obj: 1, landmark: 0.005, cls_pw: 1.0, obj_pw: 1.0, fl_gamma: 0, iou_t: 0.2, anchor_t: 4.0,
 loss_ota: 0, hsv_h: 0, hsv_s: 0, hsv_v: 0, degrees: 0, translate: 0, scale: 0, shear: 0, perspective: 0,
 flipud: 0, fliplr: 0, mosaic: 0, mixup: 0, copy_paste: 0, paste_in: 0}
"""
PATCH_SCRIPT = """\
import runpy, autoanchor_torch, yolov5.train
autoanchor_torch.patch()
runpy.run_module("yolov5.train", run_name="__main__", alter_sys=True)
"""


class Trainer:
    """A private copy of a trainer, with a dataset that COCO's anchors fit badly."""

    def __init__(self, source, directory):
        if not source.exists():
            pytest.skip("the trainers are not installed: run `python -m benchmarks.hosts`")
        self.directory, self.top = directory, Path(shutil.copytree(source, directory / "trainer"))
        self.root = next(self.top.glob("**/utils/autoanchor.py")).parents[1]
        self.prefix = "" if self.root == self.top else f"{self.root.name}."
        self.data = thin_objects.write_dataset(directory / "data", 16, 4)
        self.model = write_file(directory / "model.yaml", MODEL)
        self.hyp = write_file(directory / "hyp.yaml", HYPERPARAMETERS)
        self.is_face = (self.root / "utils/face_datasets.py").exists()
        if self.is_face:  # its loss writes in place, which torch 2 rejects, and it saves nothing before epoch 21
            loss, script = self.root / "utils/loss.py", self.root / "train.py"
            write_file(script, script.read_text("utf-8").replace(" and epoch > 20", ""))
            write_file(loss, loss.read_text("utf-8").replace("= ps[:,5:15]", "= ps[:,5:15].clone()"))

    def get_flags(self, device="cpu", workers=0):
        for path in self.directory.glob("data/labels/*/*.txt") if self.is_face else ():
            write_file(path, path.read_text().replace("\n", " -1" * 10 + "\n"))
        has_two_sizes = "'--img-size', nargs" in (self.root / "train.py").read_text("utf-8")
        return [
            "--cfg", self.model, "--hyp", self.hyp, "--data", self.data, "--weights", "", "--epochs", 1,
            "--batch-size", 4, "--workers", workers, "--device", device, "--project", self.directory / "runs",
            *(["--img-size", 128, 128] if has_two_sizes else ["--img", 128]),
        ]  # fmt: skip

    def run(self, *args, launcher=(), importable=True, status=0):
        path = [ROOT, *([self.top] if importable or self.prefix else []), os.environ.get("PYTHONPATH", "")]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), "YOLOV5_CONFIG_DIR": str(self.directory)}
        return run_python(*launcher, "-m", "tests.trainer_launcher", *args, cwd=self.directory, env=env, status=status)

    def assert_trained_on_refit(self, output, has_plot=True, scales=None):
        assert output.count("AutoAnchor: Done. The model has the new anchors") == 1
        logged = yaml.safe_load(re.search(r"anchors:(\n  - .*)+", output)[0])["anchors"]
        wh = at.load_boxes(self.data, 128).wh
        expected = at.fit_by_layer(wh, (8, 16, 32), img_size=128, hyp=self.hyp, scales=scales).anchors
        assert score_with_oracle(wh, logged).fitness == pytest.approx(score_with_oracle(wh, expected).fitness, abs=0.01)
        checkpoint = next(self.directory.glob("runs/**/last.pt"))
        saved, run_directory = at.read_anchors(checkpoint), checkpoint.parents[1]
        torch.testing.assert_close(saved.anchors.flatten(1), torch.tensor(logged).float(), rtol=0.005, atol=0)
        assert not saved.stale_yaml
        assert not saved.loss_disagrees
        exported = at.read_anchors(run_directory / "anchors.yaml")
        torch.testing.assert_close(exported.anchors, saved.anchors, rtol=0.005, atol=0)
        assert (run_directory / "anchors.png").exists() == has_plot

    def use_placeholders(self):
        write_file(self.model, re.sub("anchors: .*", "anchors: 3", MODEL))

    def get_script_arguments(self):
        return ["-m", f"{self.prefix}train"] if self.prefix else [self.root / "train.py"]

    def assert_stopped_on_placeholders(self, output):
        assert "RuntimeError: the model is about to train on placeholder anchors" in output


def format_polygons(rows):
    """Return the label file that has each YOLO box of `rows` as a polygon."""
    corners = (-1, -1), (1, -1), (1, 1), (-1, 1)
    return "\n".join(
        f"{c:.0f} " + " ".join(f"{x + i * w / 2:.5f} {y + j * h / 2:.5f}" for i, j in corners) for c, x, y, w, h in rows
    )


def parametrize_sources(sources):
    return pytest.mark.parametrize("source", sources, ids=lambda source: source.name)


@parametrize_sources([NEW, *CLONES])
def test_run_trains_on_refitted_anchors(source, tmp_path, device):
    trainer = Trainer(source, tmp_path)
    trainer.use_placeholders()
    target = trainer.get_script_arguments()
    flags = trainer.get_flags("0" if device == "cuda" else device, workers=1)
    device_flags = ["--device", device] if device == "cuda" else []
    output = trainer.run("autoanchor_torch", "run", *device_flags, *target, *flags, importable=False)
    trainer.assert_trained_on_refit(output)
    assert f"points, on {device}" in output


def test_offline_prepares_a_spawned_worker(tmp_path):
    script = """
import multiprocessing, os, sys
if __name__ == "__main__":
    os.chdir(sys.argv[1])
    worker = multiprocessing.get_context("spawn").Process()
    worker.start()
    worker.join()
else:
    from roboflow import Roboflow
    print("the worker's stub is", Roboflow)
"""
    write_file(tmp_path / "job.py", script)
    write_file(tmp_path / "trainer/benchmarks.py", "raise ImportError")
    env = {**os.environ, "PYTHONPATH": str(ROOT), "YOLOV5_CONFIG_DIR": str(tmp_path)}
    output = run_python("-m", "benchmarks.offline", "job", tmp_path / "trainer", cwd=tmp_path, env=env)
    assert "the worker's stub is None" in output


@parametrize_sources([OLD])
def test_patch_trains_on_anchors_refitted_for_multi_scale(source, tmp_path):
    trainer = Trainer(source, tmp_path)
    write_file(tmp_path / "job.py", PATCH_SCRIPT)
    trainer.assert_trained_on_refit(trainer.run("job", *trainer.get_flags(), "--multi-scale"), scales=(0.5, 1.5))


@parametrize_sources([YOLOV7, *CLONES])
def test_check_anchors_imported_in_utils_autoanchor_refits(source, tmp_path):
    trainer = Trainer(source, tmp_path)
    line = "from autoanchor_torch import check_anchor_order, check_anchors, kmean_anchors\n"
    write_file(trainer.root / "utils/autoanchor.py", line)
    trainer.assert_trained_on_refit(trainer.run(f"{trainer.prefix}train", *trainer.get_flags()))


@parametrize_sources([NEW, *(clone for clone in CLONES if (clone / "segment").exists())])
def test_run_with_force_refits_a_segmentation_model_under_torchrun(source, tmp_path):
    trainer = Trainer(source, tmp_path)
    write_file(trainer.model, MODEL.replace("Detect, [nc, anchors]", "Segment, [nc, anchors, 4, 8]"))
    for path in tmp_path.glob("data/labels/*/*.txt"):
        write_file(path, format_polygons(np.loadtxt(path, ndmin=2)))
    # The trainers reject DDP without CUDA, so the rank variables are removed.
    job = "import os, runpy\nfor name in 'RANK', 'LOCAL_RANK': del os.environ[name]\n"
    write_file(tmp_path / "job.py", job + "runpy.run_module('autoanchor_torch', run_name='__main__', alter_sys=True)")
    torchrun = get_launcher_arguments(1)
    script = trainer.root / "segment/train.py"
    output = trainer.run(
        "job",
        "run",
        "--force",
        script,
        *trainer.get_flags(),
        "--mask-ratio",
        4,
        "--noplots",
        launcher=torchrun,
        importable=False,
    )
    trainer.assert_trained_on_refit(output, has_plot=False)


@parametrize_sources([YOLOV7, *CLONES])
def test_run_with_noautoanchor_stops_on_placeholders(source, tmp_path):
    trainer = Trainer(source, tmp_path)
    trainer.use_placeholders()
    arguments = *trainer.get_script_arguments(), *trainer.get_flags(), "--noautoanchor"
    trainer.assert_stopped_on_placeholders(trainer.run("autoanchor_torch", "run", *arguments, status=1))
    assert not list(tmp_path.glob("runs/**/last.pt"))


@parametrize_sources([NEW])
def test_patch_with_resume_stops_on_placeholders(source, tmp_path):
    trainer = Trainer(source, tmp_path)
    trainer.use_placeholders()
    # An unpatched run leaves an unstripped checkpoint with placeholders.
    trainer.run("yolov5.train", *trainer.get_flags(), "--noautoanchor", "--noplots", "--epochs", 3, "--save-period", 1)
    write_file(tmp_path / "job.py", PATCH_SCRIPT)
    checkpoint = next(tmp_path.glob("runs/**/epoch1.pt"))
    trainer.assert_stopped_on_placeholders(trainer.run("job", "--resume", checkpoint, status=1))


@parametrize_sources([NEW, OLD, YOLOV7, *CLONES])
def test_check_anchors_agrees_with_the_trainer_models_and_loader(source, tmp_path):
    trainer = Trainer(source, tmp_path)
    for name, size, orientation in ("rotated.jpg", (300, 200), 6), ("deep/wide.PNG", (500, 90), None):
        write_image(tmp_path / "data/images/train" / name, size, orientation)
        write_file((tmp_path / "data/labels/train" / name).with_suffix(".txt"), "1 0.5 0.5 0.25 0.125\n")
    write_image(tmp_path / "data/images/train/background.jpg")
    assert "probe passed" in trainer.run("tests.trainer_probe", trainer.prefix, trainer.model, trainer.data)


@pytest.mark.parametrize("source, max_aspect", [(NEW, 100), (OLD, 20), (YOLOV7, 20)], ids=["new", "old", "yolov7"])
def test_training_bpr_matches_the_targets_of_the_real_loader(source, max_aspect, tmp_path):
    trainer, rng = Trainer(source, tmp_path), np.random.default_rng(0)
    for index in range(40):
        write_image(tmp_path / f"set/images/{index}.jpg", [(192, 144), (120, 192)][index % 2])
        sides = np.exp(rng.normal(-2.2, 0.25, (40, 2)))
        sides[:3] = 0.6, 0.03  # between the two aspect limits in wide images
        centres = sides / 2 + rng.random((40, 2)) * (1 - sides)
        rows = (f"0 {x:.5f} {y:.5f} {w:.5f} {h:.5f}\n" for x, y, w, h in np.hstack([centres, sides]))
        write_file(tmp_path / f"set/labels/{index}.txt", "".join(rows))
    for index in range(40):
        write_image(tmp_path / f"polygons/images/{index}.jpg", (192, 192))
        sides = np.exp(rng.normal(-1.2, 0.25, (8, 2))).clip(max=0.9)
        centres = sides / 2 + rng.random((8, 2)) * (1 - sides)
        write_file(tmp_path / f"polygons/labels/{index}.txt", format_polygons(np.c_[np.zeros(8), centres, sides]))
    if source != YOLOV7:
        write_file(trainer.hyp, HYPERPARAMETERS.replace(", paste_in: 0", "").replace("loss_ota: 0,", ""))
    output = trainer.run(
        "tests.loader_probe",
        trainer.prefix,
        trainer.hyp,
        tmp_path / "set/images",
        tmp_path / "polygons/images",
        192,
        300,
    )
    assert f"probe passed, with an aspect limit of {max_aspect}" in output
