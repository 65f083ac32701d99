import json
from functools import partial
from unittest import mock

import numpy as np
import pytest
import yaml

import autoanchor_torch as at
from autoanchor_torch._formatting import format_command
from tests.helpers import (
    generate_matched_sizes,
    generate_sizes,
    get_objective_value,
    run_python,
    score_with_oracle,
    write_file,
)
from tests.report_fixtures import write_dataset

UNKNOWN_HEAD = "head: [[[4, 6, 8, 10], 1, Detect, [nc, anchors]]]\n"
HEAD = (
    "backbone: [[-1, 1, Conv, [8, 3, 8]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 3, 2]],\n"
    "  [-1, 1, Conv, [8, 3, 2]]]\nhead: [[[0, 1, 2, 3], 1, Detect, [nc, anchors]]]\n"
)


@pytest.mark.slow
def test_demo_prints_improved_anchors():
    printed = run_python("-m", "autoanchor_torch", "demo")
    before, after = (float(line.split()[-1]) for line in printed.splitlines()[1:3])
    assert after > before + 0.05
    assert len(yaml.safe_load(printed[printed.index("anchors:\n") :])["anchors"]) == 3


def test_help_does_not_load_torch():
    assert "torch._C" not in run_python("-X", "importtime", "-m", "autoanchor_torch", "fit", "--help")


def test_check_reports_scores_and_lists_each_flagged_label_once(tmp_path, run):
    wh = np.vstack([generate_matched_sizes(900), [[600, 8]] * 12, [[2, 9]]])
    data = write_dataset(tmp_path / "a", wh, [0] * 900 + [1] * 12 + [0])
    result = json.loads(run("check", data, "--format", "json", status=1).out)
    assert result["fitness"] == pytest.approx(score_with_oracle(wh, result["anchors"]).fitness, abs=1e-5)
    assert result["layers"][1]["bpr"] == pytest.approx(score_with_oracle(wh, result["anchors"][1]).bpr, abs=1e-5)
    assert [(entry["boxes"], entry["starved"]) for entry in result["classes"]] == [(901, False), (12, True)]
    assert [label["row"] for label in result["unmatched"]] == list(range(901, 914))
    assert [label["row"] for label in result["tiny"]] == [913]
    text = run("check", data, "--limit", 0, status=1).out
    assert "\n  0.txt:901: class 1, 600 x 8 px: matches no anchor" in text
    assert text.count("0.txt:913:") == 1
    assert "2 x 9 px: matches no anchor, dropped as too small" in text
    assert run("check", data, "--limit", 3, status=1).out.count("0.txt:") == 3
    assert "0.txt:" not in run("check", data, status=1).out
    assert "电线\\x1b[2J" in text
    assert "Good fit" in run("check", write_dataset(tmp_path / "b", wh[:900])).out


@pytest.mark.parametrize("low, high", [(2, 4), (5, 400)])
def test_fit_writes_the_anchors_that_it_scored(tmp_path, run, low, high):
    wh = generate_sizes(300, low=low, high=high)
    data, model = write_dataset(tmp_path, wh), write_file(tmp_path / "model.yaml", f"anchors: 2  # evolve\n{HEAD}")
    result = json.loads(run("fit", data, "--model", model, "--write", "--plain", "--format", "json").out)
    written = yaml.safe_load(model.read_text())["anchors"]
    assert np.reshape(written, (4, 2, 2)).tolist() == result["anchors"]
    assert result["fitness"] + result["bpr"] == pytest.approx(
        get_objective_value(score_with_oracle(wh, written)), abs=1e-5
    )
    assert result["fitness"] > (0.9 if high == 4 else 0.5)
    assert json.loads(run("show", model, "--format", "json").out)["anchors"] == result["anchors"]
    run("check", data, "--model", model)


@pytest.mark.parametrize("is_kept", [False, True])
def test_integers_applies_to_the_written_file(tmp_path, run, is_kept):
    data = write_dataset(tmp_path, generate_sizes(100, low=3, high=30))
    model = write_file(tmp_path / "model.yaml", "anchors: [[300, 300, 400, 400]]")
    if is_kept:
        run("fit", data, "--model", model, "--write")
        assert "." in model.read_text()
    printed = yaml.safe_load(run("fit", data, "--model", model, "--write", "--integers").out)
    assert yaml.safe_load(model.read_text()) == printed
    assert "." not in model.read_text()
    run("show", write_file(tmp_path / "source.yaml", "anchors: [[0.2, 7.6]]"), "--write", model, "--integers")
    assert model.read_text() == "anchors: [[1,8]]"


def test_fit_keeps_the_layer_order_and_is_idempotent(tmp_path, run):
    data = write_dataset(tmp_path, [[10, 10], [100, 100]])
    model = write_file(tmp_path / "model.yaml", "anchors: [[300, 300], [5, 5]]")
    (large, _), (small, _) = yaml.safe_load(run("fit", data, "--model", model, "--write").out)["anchors"]
    assert 50 < large < 200
    assert 5 < small < 20
    modified = model.stat().st_mtime_ns
    run("fit", data, "--model", model, "--write")
    assert model.stat().st_mtime_ns == modified


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, shape",
    [
        ("", (3, 3)),
        ("-n 12 --weights small", (4, 3)),
        ("-n 5 --metric iou", (1, 5)),
        ("-n 4 --layers 2 --weights balanced --multi-scale 320 960 --img-size 640x384 --stretch", (2, 2)),
    ],
)
def test_fit_options_determine_the_shape(tmp_path, run, options, shape):
    result = json.loads(
        run("fit", write_dataset(tmp_path, generate_sizes(99)), "--format", "json", *options.split()).out
    )
    assert np.shape(result["anchors"]) == (*shape, 2)
    assert ("mean_iou" in result) == ("iou" in options)


@pytest.mark.slow
def test_sweep_prints_one_json_row_per_size_and_count(tmp_path, run):
    wh = generate_sizes(200)
    rows = json.loads(
        run("sweep", write_dataset(tmp_path, wh), "-n", 3, 9, "--sizes", 320, 640, "--format", "json").out
    )
    assert [(row["img_size"], row["n"]) for row in rows] == [(320, 3), (320, 9), (640, 3), (640, 9)]
    assert rows[1]["fitness"] == pytest.approx(score_with_oracle(wh / 2, rows[1]["anchors"]).fitness, abs=1e-4)


@pytest.mark.parametrize(
    "words, message",
    [
        ("check absent.yaml", "does not exist"),
        ("check data.yaml --thr 0.25", "--thr"),
        ("check data.yaml --model data.yaml", "no 'anchors:'"),
        ("fit data.yaml --write", "--model"),
        ("fit data.yaml --output new.yaml", "--output needs --model"),
        ("fit data.yaml --model data.yaml --output data.yaml", "same file"),
        ("fit data.yaml -n 0", "n must"),
        ("fit data.yaml -n 7 --layers 3", "multiple"),
        ("fit data.yaml --plot a.doc", "--plot"),
        ("check data.yaml --crops a.svg", "--crops"),
        ("check data.yaml --limit -1", "--limit"),
        ("fit data.yaml --device cuda:99", "not available"),
        ("sweep data.yaml --sizes 0", "img_sizes"),
        ("show images/train/0.jpg", "checkpoint"),
    ],
)
def test_main_exits_with_2_and_one_message_for_invalid_input(tmp_path, run, monkeypatch, words, message):
    write_dataset(tmp_path, [[9, 9]])
    monkeypatch.chdir(tmp_path)
    printed = run(*words.split(), status=2)
    assert message in printed.err.splitlines()[-1]
    assert not printed.out


@pytest.mark.slow
@pytest.mark.parametrize(
    "option, settings",
    [
        ("--metric iou", lambda boxes: {"metric": "iou"}),
        ("--weights small", lambda boxes: {"weights": at.small_object_weights(boxes)}),
        ("--weights balanced", lambda boxes: {"weights": at.class_balanced_weights(boxes.cls)}),
        ("--multi-scale 320 960", lambda boxes: {"scales": (0.5, 1.5)}),
        ("--seed 5", lambda boxes: {"seed": 5}),
        ("--effort 3", lambda boxes: {"effort": 3}),
        ("--thr 3", lambda boxes: {"thr": 3}),
    ],
)
def test_fit_and_sweep_pass_each_option_to_the_search(tmp_path, run, option, settings):
    data = write_dataset(tmp_path, generate_sizes(300), np.arange(300) // 280)
    boxes = at.load_boxes(data)
    sweep = "sweep -n 9 --sizes 640"
    for command, fit in (
        ("fit", at.fit_model),
        (f"{sweep} --plain", partial(at.fit_model, plain=True)),
        (sweep, at.fit_model),
    ):
        name, *words = command.split()
        result = json.loads(run(name, data, *words, *option.split(), "--format", "json").out)
        printed = np.reshape((result if name == "fit" else result[0])["anchors"], (9, 2))
        assert np.allclose(printed, fit(boxes, **settings(boxes)).anchors.view(9, 2), rtol=1e-5)
        assert not np.allclose(printed, fit(boxes).anchors.view(9, 2), rtol=1e-5)


def test_fit_writes_anchors_that_pass_the_requested_min_bpr(tmp_path, run):
    data = write_dataset(tmp_path, np.repeat([[12, 12], [40, 40], [450, 450]], [300, 300, 30], 0))
    model = write_file(tmp_path / "model.yaml", "anchors: [[22,22], [400,400]]")
    for options in [], ["--plain"]:
        run("fit", data, "--model", model, "--write", *options)
        run("check", data, "--model", model)
    run("fit", data, "--model", model, "--write", "--plain", "--min-bpr", 0.9)
    run("check", data, "--model", model, status=1)


def test_main_exits_with_3_after_a_crash(tmp_path, run, monkeypatch):
    monkeypatch.setattr("autoanchor_torch.cli.inputs.build_problem", mock.Mock(side_effect=MemoryError))
    assert "MemoryError" in run("check", write_dataset(tmp_path, [[9, 9]]), status=3).err


@pytest.mark.parametrize(
    "command, status, line",
    [("fit", 0, "augmentation drops"), ("check", 1, "augmentation drops"), ("fit", 0, "one size")],
)
def test_commands_warn_of_dropped_labels_and_few_sizes(tmp_path, run, log, command, status, line):
    assert line in run(command, write_dataset(tmp_path, [[500, 4]] * 5), status=status).out + log.text


@pytest.mark.parametrize("options, expected", [(["--plain"], True), ([], False)])
def test_fit_warns_of_anchors_that_v6_reverses(tmp_path, run, log, options, expected):
    model = write_file(tmp_path / "model.yaml", f"anchors: 3\n{HEAD}")
    run("fit", write_dataset(tmp_path, generate_sizes(50, low=150)), "--model", model, "--write", *options)
    assert ("v6.0" in log.text) == expected
    assert ("YOLOU" in log.text) != expected


def test_fit_prints_grid_units_and_rejects_a_size_in_grid_units(tmp_path, run, capsys):
    words = "fit", write_dataset(tmp_path, [[40, 30]]), "-n", 1, "--metric", "iou", "--stretch", "--format", "darknet"
    assert "anchors = 0.8125,0.8125" in run(*words, "--img-size", 416, "--cells", 32).out
    with pytest.raises(SystemExit):
        run(*words, "--img-size", 13)
    assert "--img-size 416x416 --cells 32" in capsys.readouterr().err


@pytest.mark.slow
def test_commands_accept_the_trainers_option_names(tmp_path, run):
    data, model = (
        write_dataset(tmp_path, generate_matched_sizes(50)),
        write_file(tmp_path / "m.yaml", f"anchors: 3\n{HEAD}"),
    )
    for command, *options in ["fit", "--write"], ["check"], ["sweep", "-n", 4]:
        expected = run(command, data, "--model", model, "--img-size", 512, *options).out
        for flag in "--img", "--imgsz":
            assert run(command, "--data", data, "--cfg", model, flag, 512, *options).out == expected
        assert run(command, "--cfg", model, "--img", 512, data, *options).out == expected
    assert run("show", "--cfg", model).out == run("show", model).out


@pytest.mark.parametrize("command", ["check", "fit", "sweep", "show"])
def test_main_rejects_a_checkpoint_as_weights_and_a_missing_operand(run, capsys, command):
    with pytest.raises(SystemExit, match="2"):
        run(command, "data.yaml", "--weights", "yolov5s.pt")
    assert "--model" in capsys.readouterr().err.splitlines()[-1]
    with pytest.raises(SystemExit, match="2"):
        run(command)


def test_commands_require_and_honor_strides_that_cannot_be_inferred(tmp_path, run):
    data, text = write_dataset(tmp_path, generate_sizes(99, low=8)), f"anchors: 3\n{UNKNOWN_HEAD}"
    model, copy, strides = write_file(tmp_path / "m.yaml", text), write_file(tmp_path / "c.yaml", text), (8, 16, 32, 4)
    for command in "check", "fit", "sweep":
        assert "--strides" in run(command, data, "--model", model, status=2).err
    options = "--strides", *strides, "--format", "json"
    fitted = json.loads(run("fit", data, "--model", model, "--write", *options).out)
    assert np.prod(fitted["anchors"], 2).mean(1).argsort().tolist() == [3, 0, 1, 2]
    assert fitted["training_bpr"] > fitted["before"]["training_bpr"]
    assert np.allclose(at.read_anchors(model).anchors, fitted["anchors"])
    assert json.loads(run("check", data, "--model", model, *options).out)["strides"] == list(strides)
    assert json.loads(run("sweep", data, "--model", model, "-n", 8, *options).out)[0]["strides"] == list(strides)
    source = write_file(
        tmp_path / "s.yaml", f"anchors: [[5,5], [10,10], [20,20], [40,40]]\n{HEAD.replace('3, 8', '3, 4')}"
    )
    assert "--strides" in run("show", source, "--write", copy, status=2).err
    run("show", source, "--write", copy, *options)
    assert at.read_anchors(copy).anchors[:, 0, 0].tolist() == [10, 20, 40, 5]


def test_check_prints_the_verdict_first_and_at_most_25_lines_for_one_class(tmp_path, run):
    wh = np.vstack([generate_sizes(900, low=2.6, high=9), [[1.5, 3]] * 30, [[400, 3]] * 5])
    anchors = [[[4, 4]], [[200, 4]], [[6, 7]], [[300, 300]], [[500, 500]]]
    model, hyp = (
        write_file(tmp_path / "m.yaml", at.format_anchors(anchors)),
        write_file(tmp_path / "hyp.yaml", "scale: 0.9\nanchors: 3"),
    )
    lines = run("check", write_dataset(tmp_path, wh), "--model", model, "--hyp", hyp).out.splitlines()
    assert "BPR is" in lines[0]
    assert sum(line.startswith("- ") for line in lines) >= 3
    assert len(lines) <= 25


@pytest.mark.slow
def test_fit_output_writes_a_copy_even_if_the_anchors_are_kept(tmp_path, run):
    data = write_dataset(tmp_path, generate_sizes(99))
    text = f"anchors: 2  # evolve\n{HEAD}"
    model = write_file(tmp_path / "model.yaml", text)
    printed = yaml.safe_load(run("fit", data, "--model", model, "--output", tmp_path / "a.yaml").out)
    assert model.read_text() == text
    assert yaml.safe_load((tmp_path / "a.yaml").read_text()) == yaml.safe_load(text) | printed
    run("fit", data, "--model", tmp_path / "a.yaml", "--output", tmp_path / "b.yaml")
    assert (tmp_path / "b.yaml").read_text() == (tmp_path / "a.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "fit", "sweep"])
def test_quiet_keeps_the_result_and_the_warnings(tmp_path, run, log, command):
    data = write_dataset(tmp_path, generate_matched_sizes(50))
    write_file(tmp_path / "labels/train/0.txt", (tmp_path / "labels/train/0.txt").read_text() * 2 + "0 .5 .5 0 0\n")
    quiet = run(command, data, "--quiet").out
    assert {record.levelname for record in log.records} == {"WARNING"}
    assert run(command, data).out == quiet
    assert "INFO" in log.text


@pytest.mark.parametrize(
    "word, posix, windows",
    [
        ("a/data.yaml", "a/data.yaml", "a/data.yaml"),
        ("C:\\a\\b.yaml", "'C:\\a\\b.yaml'", "C:\\a\\b.yaml"),
        ("my data\\", "'my data\\'", '"my data\\\\"'),
        ("R&D", "'R&D'", '"R&D"'),
        ("%a%", "%a%", '""%"a"%""'),
    ],
)
def test_format_command_quotes_for_the_platform(word, posix, windows):
    for platform, expected in ("linux", posix), ("win32", windows):
        with mock.patch("sys.platform", platform):
            assert format_command(["fit", word]) == f"fit {expected}"
