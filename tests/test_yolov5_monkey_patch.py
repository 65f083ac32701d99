"""`patch`, `unpatch` and `autoanchor run`, on a stub trainer."""

import importlib
import multiprocessing
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

import autoanchor_torch as at
from benchmarks.common import make_detector
from tests.helpers import (
    ROOT,
    generate_matched_sizes,
    get_launcher_arguments,
    make_dataset,
    run_python,
    score_with_oracle,
    write_file,
)
from tests.yolov5_fixtures import COCO, PLACEHOLDERS, THIN, build_trainable_detector, get_pixel_anchors, train_one_step

STOCK = "".join(
    f"def {name}(*a, **k): return 'stock'\n" for name in ("check_anchors", "kmean_anchors", "check_anchor_order")
)
TRAIN = "from utils.autoanchor import check_anchors, check_anchor_order, kmean_anchors as alias\n"
RUN = "-m", "autoanchor_torch", "run"


def skip_without_optimizer_hooks():
    if torch.__version__ < "2.1" and "torch._dynamo" in sys.modules:
        pytest.skip("torch.compile has disabled optimizer hooks, as it does in torch 2.0")


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    write_file(tmp_path / "utils/__init__.py")
    write_file(tmp_path / "utils/autoanchor.py", STOCK)
    write_file(tmp_path / "train.py", TRAIN)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    at.unpatch()
    for name in "train", "utils", "utils.autoanchor":
        sys.modules.pop(name, None)


@pytest.fixture
def train(trainer):
    return importlib.import_module("train")


def is_replacement(function):
    return function.__module__.startswith("autoanchor_torch")


@pytest.mark.parametrize("import_first", [False, True])
def test_patch_rebinds_every_import_and_undo_restores_it(trainer, import_first):
    if import_first:
        importlib.import_module("train")
    at.patch()
    handle = at.patch()
    train = importlib.import_module("train")
    assert is_replacement(train.check_anchors)
    assert train.alias(make_dataset([[10, 10]]), n=2).shape == (2, 2)
    assert train.check_anchor_order() == "stock"
    handle.undo()
    assert train.check_anchors() == train.alias() == sys.modules["utils.autoanchor"].check_anchors() == "stock"
    assert is_replacement(at.check_anchors)


def test_patch_as_nested_context_restores_the_outer_options(train):
    dataset, forced, unforced = make_dataset(generate_matched_sizes(50)), make_detector(), make_detector()
    with at.patch():
        with at.patch(force=True):
            train.check_anchors(dataset, model=forced, thr=4.0, imgsz=640)
        train.check_anchors(dataset, model=unforced)
    assert not torch.equal(get_pixel_anchors(forced), COCO)
    assert torch.equal(get_pixel_anchors(unforced), COCO)
    assert train.check_anchors() == "stock"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"weights": "small"}, {"scales": (0.3, 1)}, {"plain": True}])
def test_patch_passes_options_to_check_anchors(train, options):
    dataset, patched, direct, default = (
        make_dataset([*THIN, *generate_matched_sizes(200)]),
        make_detector(),
        make_detector(),
        make_detector(),
    )
    at.patch(**options)
    train.check_anchors(dataset, patched)
    at.check_anchors(dataset, direct, **options)
    at.check_anchors(dataset, default)
    assert torch.equal(get_pixel_anchors(patched), get_pixel_anchors(direct))
    assert not torch.equal(get_pixel_anchors(patched), get_pixel_anchors(default))


def test_patch_passes_device_to_both_functions(train):
    dataset = make_dataset(generate_matched_sizes(50))
    at.patch(device="cuda:99")
    for call in lambda: train.check_anchors(dataset, make_detector()), lambda: train.alias(dataset):
        with pytest.raises(ValueError, match="cuda:99"):
            call()


def test_patch_raises_without_a_trainer(monkeypatch, tmp_path):
    patch = at.patch
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(RuntimeError, match="no trainer"):
        patch()


@pytest.mark.parametrize(
    "dataset",
    [
        SimpleNamespace(db=[], shapes=[720, 1280]),
        Subset([(torch.zeros(3, 8, 8), [torch.ones(2, 6), torch.zeros(2, 8, 8)], "a.jpg")], [0]),
        Subset([(torch.zeros(3, 8, 8), torch.ones(2, 6), "a.jpg", None)], [0]),
    ],
    ids=["no items", "multi-task items", "collated labels"],
)
def test_patch_keeps_the_original_for_an_unreadable_dataset(train, capsys, dataset):
    at.patch()
    assert train.alias(dataset) == "stock"
    assert "keeps its own kmean_anchors" in capsys.readouterr().out


class TrainerDataset(SimpleNamespace, Dataset):
    """Its items cannot be loaded: the patch must read `labels` and `shapes`."""

    def __len__(self):
        return len(self.labels)


def make_thin_items():
    corners = torch.from_numpy(THIN).float().repeat(1, 2) * torch.tensor([0, 0, 1, 1])
    return Subset([(torch.zeros(1, 640, 640), {"boxes": corners})], [0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "convert",
    [
        lambda dataset: Subset(dataset, range(0, len(dataset), 2)),
        lambda dataset: ConcatDataset([dataset, Subset(dataset, [1])]),
        lambda dataset: make_thin_items(),
        lambda dataset: at.load_boxes(dataset),
        lambda dataset: THIN,
    ],
    ids=["Subset", "ConcatDataset", "items", "Boxes", "sizes"],
)
def test_patch_refits_every_dataset_that_check_anchors_reads(train, convert):
    dataset = convert(TrainerDataset(**vars(make_dataset(THIN))))
    patched, direct = make_detector(), make_detector()
    at.patch()
    train.check_anchors(dataset, patched, thr=4.0, imgsz=640)
    at.check_anchors(dataset, direct)
    assert torch.equal(get_pixel_anchors(patched), get_pixel_anchors(direct))
    assert score_with_oracle(THIN, get_pixel_anchors(patched)).bpr == 1
    assert train.alias(dataset, n=3).shape == (3, 2)


def test_patch_does_not_import_torch(trainer):
    script = "import sys, autoanchor_torch\nautoanchor_torch.patch(weights='small')\nassert 'torch' not in sys.modules"
    assert "nothing was patched" in run_python(write_file(trainer / "job.py", script))


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted({"forkserver", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_patch_does_not_warn_in_multiprocessing_children(trainer, method):
    write_file(trainer / "patched.py", "import autoanchor_torch\nautoanchor_torch.patch()\n" + TRAIN)
    script = f"""
import multiprocessing, patched
if __name__ == "__main__":
    context = multiprocessing.get_context({method!r})
    context.set_forkserver_preload(["patched"])  # Python 3.14 also preloads the main module by default
    worker = context.Process(target=print, args=["worker finished"])
    worker.start()
    worker.join()
    patched.check_anchors(object())
"""
    output = run_python(write_file(trainer / "job.py", script), cwd=trainer)
    assert "worker finished" in output
    assert "nothing was" not in output


@pytest.mark.parametrize("buffer", [False, True])
def test_patch_raises_before_a_step_on_placeholder_anchors(train, buffer):
    skip_without_optimizer_hooks()
    at.patch()
    model = build_trainable_detector(PLACEHOLDERS, buffer)
    initial = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(RuntimeError, match=r"placeholder anchors.*--noautoanchor.*autoanchor fit"):
        train_one_step(model)
    torch.testing.assert_close(list(model.parameters()), initial, rtol=0, atol=0)
    train.check_anchors(make_dataset(THIN), model)
    train_one_step(model)


def test_patch_checks_each_new_optimizer_for_placeholder_anchors(train):
    skip_without_optimizer_hooks()
    at.patch()
    train_one_step(build_trainable_detector())
    with pytest.raises(RuntimeError, match="placeholder"):
        train_one_step(build_trainable_detector(PLACEHOLDERS))


def test_patch_ignores_placeholders_in_untrained_and_anchor_free_models(train):
    at.patch()
    untrained, anchor_free = build_trainable_detector(PLACEHOLDERS), torch.nn.Linear(1, 1)
    anchor_free.register_buffer("anchors", torch.zeros(2, 8400))
    untrained(torch.ones(1)).backward()
    train_one_step(build_trainable_detector())
    train_one_step(anchor_free)


def test_unpatch_allows_a_step_on_placeholder_anchors(train):
    at.patch()
    at.patch()
    model = build_trainable_detector(PLACEHOLDERS)
    at.unpatch()
    train_one_step(model)


@pytest.mark.slow
def test_run_under_ddp_refits_or_raises_on_every_rank(trainer):
    torchrun = get_launcher_arguments(2)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(trainer)])}
    output = run_python(*torchrun, *RUN, "-m", "tests.ddp_ranks", trainer, cwd=ROOT, env=environment)
    assert "nothing was" not in output
    for check_time in "before_wrapping", "after_wrapping":
        first, second = (torch.load(trainer / f"{check_time}{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert score_with_oracle(THIN, first["model.0.anchor_grid"]).bpr == 1
    for rank in 0, 1:
        assert "placeholder anchors" in torch.load(trainer / f"never{rank}.pt")


@pytest.mark.slow
@pytest.mark.parametrize("as_module", [False, True])
def test_run_passes_arguments_and_exit_status_without_importing_torch(trainer, as_module):
    script = "import sys; has_torch = 'torch' in sys.modules\n" + TRAIN
    script += "print(__name__, has_torch, check_anchors.__module__, sys.argv[1:]); sys.exit(7)"
    write_file(trainer / "job.py", script)
    arguments = ["--force", "--weights", "", "-m", "x y", "--", "--help"]
    target, cwd = (["-m", "job"], trainer) if as_module else ([trainer / "job.py"], trainer.parent)
    output = run_python(*RUN, "--min-bpr", ".9", *target, *arguments, cwd=cwd, status=7)
    assert output.strip() == f"__main__ False autoanchor_torch.yolov5.autoanchor {arguments}"


@pytest.mark.parametrize(
    "arguments, message",
    [(["a/b/c/job.py"], "no trainer"), (["absent.py"], "no script"), (["-m", "absent"], "no module"), ([], "script")],
)
def test_run_reports_a_usage_error_in_one_line(tmp_path, arguments, message):
    write_file(tmp_path / "a/b/sibling/utils/autoanchor.py")
    write_file(tmp_path / "utils/autoanchor.py")
    write_file(tmp_path / "a/b/c/job.py", "print('ran')")
    output = run_python(*RUN, *arguments, cwd=tmp_path, status=2)
    assert message in output
    assert len(output.splitlines()) == 1


@pytest.mark.slow
def test_run_passes_device_to_check_anchors(trainer):
    script = "import torch\nhead = torch.nn.Module()\nhead.anchors = torch.full((1, 1, 2), 1000.0)\n"
    write_file(trainer / "job.py", TRAIN + script + "check_anchors([[9, 9]], head)")
    assert "cuda:99" in run_python(*RUN, "--device", "cuda:99", trainer / "job.py", status=1)


@pytest.mark.slow
def test_run_warns_if_check_anchors_is_never_called(trainer):
    assert "nothing was refitted" in run_python(*RUN, "--force", trainer / "train.py")


@pytest.mark.slow
def test_run_patches_check_anchors_in_utils_general(tmp_path):
    write_file(tmp_path / "utils/general.py", STOCK)
    write_file(tmp_path / "train.py", "from utils.general import check_anchors\nprint(check_anchors.__module__)")
    assert "autoanchor_torch.yolov5.autoanchor" in run_python(*RUN, tmp_path / "train.py")


@pytest.mark.slow
def test_run_forwards_the_local_rank_of_torch_distributed_launch(trainer):
    script = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--local_rank')\n"
    write_file(trainer / "job.py", script + TRAIN + "print(parser.parse_args(), check_anchors.__module__)")
    launch = get_launcher_arguments(1, "torch.distributed.launch")
    assert "Namespace(local_rank='0') autoanchor_torch.yolov5.autoanchor" in run_python(
        *launch, *RUN, trainer / "job.py"
    )
