import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
import torchvision

from benchmarks import hosts
from benchmarks.training import (
    paired,
    paired_check,
    paired_data,
    paired_step,
    paired_validation,
    run_table,
    stock,
    stock_run,
    thin_objects,
    tiles,
)
from tests.helpers import run_python, write_file


@pytest.fixture
def run_main(monkeypatch):
    """Return a function that calls stock.main with a stub trainer and returns the trained seeds."""

    def call_main(data, out, *seeds, options=()):
        trained_seeds = []
        monkeypatch.setattr(
            stock, "train_in_subprocess", lambda args, arm, seed: trained_seeds.append(seed) or {"bpr": 1}
        )
        stock.main([data, "--out", str(out), "--arms", "ours", "--seeds", *map(str, [*seeds, *options])])
        return trained_seeds

    return call_main


def test_main_skips_existing_runs_by_dataset_and_seed(run_main, tmp_path):
    out = tmp_path / "new/runs.csv"
    assert run_main("data/a.yaml", out, 0) == [0]
    assert run_main("data/a.yaml", out, 0, 1) == [1]
    assert run_main("data/b.yaml", out, 0) == [0]
    assert run_main("c/data.yaml", out, 0) == [0]
    assert [row["dataset"] for row in run_table.read_table(out)[1]] == ["data/a", "data/a", "data/b", "c"]


@pytest.mark.parametrize("prefix, newline", [("", "\n"), ("\ufeff", "\r\n"), ("", "")])
def test_main_preserves_rows_of_csv_with_other_columns(run_main, tmp_path, prefix, newline):
    out = tmp_path / "runs.csv"
    out.write_bytes(f"{prefix}dataset,arm,seed,img_size,epochs,map50,note\na,ours,0,192,30,0.5,mine{newline}".encode())
    assert run_main("a/data.yaml", out, 0, 1) == [1]
    values = [(row["seed"], row["map50"], row["note"], row["bpr"]) for row in run_table.read_table(out)[1]]
    assert values == [("0", "0.5", "mine", ""), ("1", "", "", "1")]


def test_main_rejects_output_file_without_required_columns(run_main, tmp_path):
    out = tmp_path / "data.yaml"
    out.write_text("train: images\n")
    with pytest.raises(SystemExit, match="not a table of runs"):
        run_main("a.yaml", out, 0)
    assert out.read_text() == "train: images\n"


def test_read_data_yaml_returns_absolute_paths_and_omits_download(tmp_path):
    thin_objects.write_dataset(tmp_path / "datasets/s", 1, 1)
    write_file(tmp_path / "yolov5/utils/autoanchor.py", "")
    data = tmp_path / "yolov5/data/s.yaml"
    write_file(data, "path: ../datasets/s\ntrain: images/train\nval: images/val\nnames: {0: 亮}\ndownload: print(1)\n")
    images = tmp_path / "datasets/s/images"
    expected = {"train": [str(images / "train")], "val": [str(images / "val")], "names": {0: "亮"}}
    assert stock_run.read_data_yaml(data) == expected


def test_main_distinguishes_runs_by_weights_and_hyp(run_main, tmp_path):
    out, weights, hyp = tmp_path / "runs.csv", write_file(tmp_path / "n.pt"), write_file(tmp_path / "high.yaml")
    for options in (), ("--weights", weights), ("--weights", weights, "--hyp", hyp):
        assert [run_main("a/data.yaml", out, 0, options=options) for _ in range(2)] == [[0], []]


def test_main_does_not_skip_run_of_paired_trainer(run_main, tmp_path):
    out = write_file(tmp_path / "runs.csv", "dataset,arm,seed,img_size,epochs,trainer\na,ours,0,192,30,paired\n")
    assert run_main("a/data.yaml", out, 0) == [0]


def make_rows(dataset, runs, **columns):
    columns.update(dataset=dataset, map50="1")
    return [{"arm": arm, "seed": str(seed), "map50_95": str(score), **columns} for arm, seed, score in runs]


@pytest.mark.slow
def test_format_summary_pairs_runs_by_seed():
    runs = [("ours", 0, 0.5), ("ours", 1, 0.7), ("ours", 2, 0.9), ("yolov5", 1, 0.5), ("yolov5", 0, 0.4)]
    line = run_table.format_summary(make_rows("a", runs)).splitlines()[-1]
    # Differences of 0.1 and 0.2 have a standard error of 0.05, and t is 12.706 at one degree of freedom.
    assert " ".join(line.split()) == "yolov5 2 1.000 0.450 +0.150 ± 0.635 +33.3% ± 141.2%"


@pytest.mark.slow
def test_format_summary_averages_relative_differences_within_one_setting():
    rows = make_rows("a", [("ours", 0, 0.6), ("yolov5", 0, 0.5)])
    rows += make_rows("b", [("ours", 0, 0.11), ("yolov5", 0, 0.1)])
    rows += make_rows("b", [("ours", 0, 0.9), ("yolov5", 0, 0.1)], img_size="320")
    assert "mean relative difference of ours from yolov5 over 2 datasets: +15.0%" in run_table.format_summary(rows)


def skip_without_yolov5():
    if not hosts.get_directory(hosts.RELEASES[0]).exists():
        pytest.skip("yolov5 is not installed: run `python -m benchmarks.hosts`")


@pytest.fixture(scope="module")
def yolov5_process(tmp_path_factory):
    """One subprocess for all comparisons, because importing yolov5 offline patches torch and numpy."""
    skip_without_yolov5()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(paired_data.import_yolov5, tmp_path_factory.mktemp("yolov5")).result()
        yield executor


def compare_loss(directory):
    for class_count, target_count in (1, 60), (4, 300), (4, 1), (4, 0):
        paired_check.check_loss(torch.device("cpu"), class_count, target_count)
    for head in "p2", "p2-appended":
        paired_check.check_loss(torch.device("cpu"), head=head)


@pytest.mark.trainer
def test_detection_loss_matches_yolov5_in_value_and_gradient(yolov5_process, tmp_path):
    yolov5_process.submit(compare_loss, tmp_path).result()


def compare_optimizer(directory):
    from yolov5.utils.loss import ComputeLoss
    from yolov5.utils.torch_utils import ModelEMA, smart_optimizer

    hyp = {**stock_run.read_stock_hyp(), "weight_decay": 0.05}  # large enough to exceed the tolerance
    model = paired_data.build_model(2, None, seed=0)
    model.hyp = hyp
    options = {"input_size": 64, "target_capacity": 12, "device": torch.device("cpu")}
    trainer = paired_step.PairedTrainer([copy.deepcopy(model)], hyp, batch_size=4, **options)
    arm = trainer.arms[0]
    optimizer, ema = smart_optimizer(model, "SGD", hyp["lr0"], hyp["momentum"], hyp["weight_decay"]), ModelEMA(model)

    # The first step uses a real gradient. Later ones are random, since backward passes amplify rounding errors.
    images, targets = torch.randint(256, (4, 3, 64, 64), dtype=torch.uint8), paired_check.generate_targets(9, 4, 2)
    schedule = list(paired_step.generate_schedule(hyp, epochs=2, steps_per_epoch=60, nominal_batch_size=64))
    convolution_parameters, norm_parameters, _ = paired_step.group_tensors(model)
    parameters = convolution_parameters + norm_parameters
    trainer.run_step(images, targets, schedule[0]._replace(is_update=False))
    ComputeLoss(model)(model(images / 255), targets)[0].backward()
    expected_gradient = paired_step.flatten_tensors([parameter.grad for parameter in parameters])
    assert (arm.gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()
    arm.gradient.copy_(expected_gradient)

    for step, settings in enumerate(schedule[:36]):
        gradients = [torch.randn_like(parameter) * (0.1 if step % 5 == 0 else 0.001) for parameter in parameters]
        trainer.load_inputs(images, targets, settings)
        arm.apply_gradient(paired_step.flatten_tensors(gradients))
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad += gradient
        if settings.is_update:
            for index, group in enumerate(optimizer.param_groups):
                group.update(lr=settings.weight_lr if index else settings.bias_lr, momentum=settings.momentum)
            torch.nn.utils.clip_grad_norm_(parameters, 10.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            ema.update(model)
    torch.testing.assert_close(arm.weights, paired_step.flatten_tensors(parameters), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(arm.export_ema_model().state_dict(), ema.ema.state_dict(), rtol=1e-4, atol=1e-5)

    arm.apply_gradient(torch.full_like(arm.weights, torch.inf))
    assert arm.count_overflows() == 1
    assert arm.weights.isfinite().all()


@pytest.mark.trainer
def test_arm_matches_torch_sgd_and_yolov5_ema(yolov5_process, tmp_path):
    yolov5_process.submit(compare_optimizer, tmp_path).result()


@pytest.mark.trainer
def test_paired_self_check_passes_on_cpu(tmp_path):
    np.savez(weights := tmp_path / "empty.npz")
    output = run_python("-m", "benchmarks.training.paired", "--self-check", "--img", 32, "--weights", weights)
    assert "validation pass; replay error 0.0e+00" in output


def compare_heads(directory):
    stock_model = paired_data.build_model(80, None, seed=0)
    weights = {name: tensor + 1 for name, tensor in stock_model.state_dict().items()}
    np.savez(directory / "weights.npz", **weights)
    for head, expected_row_count in ("p2", 18), ("p2-appended", 24):
        model = paired_data.build_model(80, directory / "weights.npz", 0, head)
        assert model.stride.tolist() == [4, 8, 16, 32]
        state = model.state_dict()
        missing = [name for name in weights if name not in state or not torch.equal(state[name], weights[name])]
        assert min(int(name.split(".")[1]) for name in missing) == expected_row_count


@pytest.mark.trainer
def test_p2_heads_have_four_layers_and_load_pretrained_rows(yolov5_process, tmp_path):
    yolov5_process.submit(compare_heads, tmp_path).result()


def compare_validation(directory):
    from yolov5 import val

    dataset = paired_data.load_dataset(thin_objects.write_dataset(directory, 16, 3), 128, None, single_cls=False)
    model = paired_data.build_model(2, None, seed=0).eval()
    model.names = dataset.class_names
    head = model.model[-1]
    head.anchors[:] = torch.tensor([[60, 6], [6, 60], [30, 6]]) / head.stride.view(-1, 1, 1)
    for convolution in head.m:  # varied scores on both sides of the threshold, and thousands of candidates
        convolution.register_forward_hook(lambda module, inputs, output: output + torch.randn_like(output) * 0.5)
    batches = dataset.validation_batches
    torch.manual_seed(0)
    candidates = paired_validation.predict_candidates(model, [images for images, *_ in batches])
    actual = paired_validation.compute_map(candidates, batches, dataset.class_names)
    torch.manual_seed(0)
    expected = val.run({"nc": 2}, model=model, dataloader=batches, plots=False, save_dir=directory)[0][2:4]
    assert expected[1] > 0
    assert list(actual.values()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.trainer
def test_compute_map_matches_yolov5_validation(yolov5_process, tmp_path):
    yolov5_process.submit(compare_validation, tmp_path).result()


@pytest.mark.parametrize("extent", [30, 70, 2000])
def test_run_prefix_nms_keeps_same_first_detections_as_nms(extent):
    corners = torch.rand(5000, 2, generator=torch.Generator().manual_seed(0)) * extent
    arguments = torch.cat([corners, corners + 20], 1), torch.linspace(1, 0, 5000), 0.6
    assert torch.equal(paired_validation.run_prefix_nms(*arguments)[:300], torchvision.ops.nms(*arguments)[:300])


def test_cut_tile_clips_labels_and_drops_mostly_hidden_ones():
    image = np.arange(50 * 100 * 3).reshape(50, 100, 3)
    pixel_rows = np.array([[0, 50, 30, 10, 4], [1, 40, 30, 20, 8], [2, 36, 30, 10, 10]])
    tile, labels = tiles.cut_tile(image, pixel_rows / [1, 100, 50, 100, 50], np.array([40, 20]), 40)
    assert np.array_equal(tile[:30], image[20:, 40:80])
    assert not tile[30:].any()
    np.testing.assert_allclose(labels * [1, 40, 40, 40, 40], [[0, 10, 10, 10, 4], [1, 5, 10, 10, 8]], atol=1e-5)


def compare_tiles(directory):
    dataset = paired_data.load_dataset(thin_objects.write_dataset(directory, 16, 2), 128, 64, single_cls=True)
    assert dataset.train[0][0].shape == (3, 64, 64)
    assert sum(len(images) for images, *_ in dataset.validation_batches) == tiles.VALIDATION_TILE_COUNT
    # The objectness weight of all the targets of a tile is that of the targets of a complete image.
    tile_weight = dataset.hyp["obj"] * np.mean(list(map(len, dataset.train.labels))) / 64**2
    assert tile_weight == pytest.approx(np.mean(list(map(len, dataset.complete.labels))) / 640**2)


@pytest.mark.trainer
def test_load_dataset_cuts_tiles_and_preserves_objectness_weight(yolov5_process, tmp_path):
    yolov5_process.submit(compare_tiles, tmp_path).result()


def test_generate_schedule_warms_up_then_decays_and_accumulates():
    hyp = {"lr0": 0.01, "lrf": 0.1, "momentum": 0.9, "warmup_epochs": 3, "warmup_momentum": 0.8, "warmup_bias_lr": 0.1}
    schedule = list(paired_step.generate_schedule(hyp, epochs=10, steps_per_epoch=20, nominal_batch_size=64))
    assert schedule[0][:3] == (0, 0.1, 0.8)
    assert schedule[50][:3] == pytest.approx((0.0041, 0.0541, 0.85))
    assert schedule[-1][:3] == pytest.approx((0.0019, 0.0019, 0.9))
    assert all(settings.is_update for settings in schedule[:17])
    assert sum(settings.is_update for settings in schedule[100:]) == 25


@pytest.mark.trainer
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="the benchmark forks its workers")
def test_paired_main_appends_one_row_per_arm_and_resumes(tmp_path):
    skip_without_yolov5()
    data, out, weights = (
        thin_objects.write_dataset(tmp_path / "bars", 16, 2),
        tmp_path / "runs.csv",
        tmp_path / "empty.npz",
    )
    np.savez(weights)
    write_file(tmp_path / "bars/square.yaml", f"anchors: {[[8, 8, 16, 16, 32, 32]] * 3}\n")
    command = ["-m", "benchmarks.training.paired", data, "--weights", weights, "--out", out, "--seeds", 0]
    command += ["--img", 64, "--epochs", 3, "--workers", 1]
    command += ["--arms", "default", "yolov5", "ours", tmp_path / "{dataset}/square.yaml", "ours+p2"]
    assert "ours minus this" in run_python(*command, cwd=hosts.ROOT)
    rows = run_table.read_table(out)[1]
    assert [row["arm"] for row in rows] == ["default", "yolov5", "ours", "square", "ours+p2"]
    assert len({row["anchors"] for row in rows}) == 5
    assert len(rows[4]["anchors"].split()) == 12
    assert rows[3]["anchors"].startswith("8.0x8.0 16.0x16.0")
    assert {(row["dataset"], row["trainer"], row["truncated_targets"]) for row in rows} == {("bars", "paired", "0")}
    assert all(0 <= float(row["map50_95"]) <= float(row["map50"]) for row in rows)
    paired.main(list(map(str, command[2:])))
    assert run_table.read_table(out)[1] == rows
