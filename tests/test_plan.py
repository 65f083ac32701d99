"""The commands with which `check` ends: following them is final, and changes none of the user's files."""

import json
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml

import autoanchor_torch as at
from autoanchor_torch.cli.main import main
from benchmarks.common import make_detector
from tests.helpers import generate_matched_sizes, write_file
from tests.report_fixtures import write_dataset
from tests.test_yolov5_real_trainers import MODEL, NEW, Trainer

THIN = [[300, 11]] * 9
DATASETS = "bccd", "deeppcb", "gc10", "neudet", "nuclei", "sirst", "textlines", "visdrone"


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    """A function that returns the JSON of `check` in `tmp_path`, with each command as a list of arguments."""

    def run_check(*arguments):
        capsys.readouterr()
        status = main(["check", *map(str, arguments), "--format", "json"])
        result = json.loads(capsys.readouterr().out)
        assert status == (0 if result["good"] else 1)
        commands = [shlex.split(command, posix=False)[1:] for command in result["commands"]]
        return result | {"commands": [[word.strip("\"'") for word in command] for command in commands]}

    monkeypatch.chdir(tmp_path)
    return run_check


def get_option(command, flag):
    return command[command.index(flag) + 1]


def assert_plan_is_final(check, data, model, *options):
    """Follow the plan up to the training, and return its last command."""
    text = Path(model).read_bytes()
    *fits, train = check(data, "--model", model, *options)["commands"]
    assert all(main(command) == 0 for command in fits)
    assert Path(model).read_bytes() == text
    result = check(data, "--model", get_option(train, "--cfg"), *options, "--img", get_option(train, "--img"))
    assert result["good"]
    assert result["commands"] == [train]
    return train


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASETS)
def test_plan_is_final_on_a_real_dataset(check, shared, tmp_path, name):
    with tarfile.open(shared / f"images/{name}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    data = next(tmp_path.glob("**/data.yaml"))
    for size in 640, 256:
        assert_plan_is_final(check, data, write_file(tmp_path / "model.yaml", MODEL), "--img", size)


def test_plan_passes_the_options_to_both_commands(check, tmp_path):
    data = write_dataset(tmp_path / "my data", THIN)
    write_file(tmp_path / "yolov5n.yaml", MODEL)
    write_file(tmp_path / "hyp.yaml", "anchor_t: 3")
    options = "--hyp hyp.yaml --rect --single-cls --multi-scale 320 960 --min-bpr 0.9876543"
    assert assert_plan_is_final(check, data, "yolov5n.yaml", *options.split()) == [
        *["run", "--min-bpr", "0.9876543", "train.py", "--data", str(data), "--cfg", "yolov5n-fitted.yaml"],
        *["--weights", "yolov5n.pt", "--img", "640", "--hyp", "hyp.yaml", "--rect", "--single-cls", "--multi-scale"],
    ]
    expected = at.fit_model(
        at.load_boxes(data), "yolov5n.yaml", hyp="hyp.yaml", rect=True, scales=(0.5, 1.5), min_bpr=0.9876543
    )
    assert at.read_anchors("yolov5n-fitted.yaml").anchors.equal(expected.anchors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, resized_options", [([], []), (["--multi-scale", 160, 480], ["--multi-scale", 240, 720])]
)
def test_plan_fits_and_trains_at_the_recommended_size(check, tmp_path, options, resized_options):
    data = write_dataset(tmp_path, [[300, 11]] * 9)  # in a 640 px image
    write_file(tmp_path / "m.yaml", MODEL)
    fit, train = check(data, "--model", "m.yaml", "--img", 320, *options)["commands"]
    assert get_option(fit, "--img-size") == get_option(train, "--img") == "480"
    assert ("--multi-scale 240 720" in " ".join(fit)) == bool(options)
    assert main(fit) == 0
    result = check(data, "--model", "m-fitted.yaml", "--img", 480, *resized_options)
    assert (result["good"], result["commands"]) == (True, [train])


def test_plan_never_names_an_existing_file_as_the_output(check, tmp_path):
    data = write_dataset(tmp_path, THIN)
    for name in "m.yaml", "m-fitted.yaml":
        write_file(tmp_path / name, MODEL)
    for name in "m.yaml", "m-fitted.yaml":
        fit, _ = check(data, "--model", name)["commands"]
        assert fit[-2:] == ["--output", "m-fitted2.yaml"]
        assert "--write" not in fit


@pytest.mark.parametrize("box, count", [([500, 4], 11), ([1.5, 4], 11), ([0.4, 4], 3)])
def test_plan_is_empty_if_no_anchors_can_pass(check, tmp_path, box, count):
    result = check(write_dataset(tmp_path, [[30, 30]] * (100 - count) + [box] * count))
    assert (result["good"], result["commands"]) == (False, [])


def test_plan_without_commands_names_the_next_step(tmp_path, run):
    data = write_dataset(tmp_path, [[30, 30]] * 9, cls=2)
    assert "resolve the first error" in run("check", data, status=1).out.splitlines()[-1]


@pytest.mark.parametrize("data", ["data.yaml", "images/train"])
def test_plan_states_that_failing_anchors_pass_at_the_recommended_size(tmp_path, run, data):
    write_dataset(tmp_path, [[8, 8]] * 9)  # in a 640 px image
    output = run("check", tmp_path / data, "--img", 192, status=1).out
    assert output.startswith("Anchors are a poor fit")
    assert "Next, train at 640 px, where these anchors pass." in output


def test_plan_states_that_the_trainer_refits_passing_anchors_that_it_discards(tmp_path, run):
    data = write_dataset(tmp_path, generate_matched_sizes(50))
    assert "refits the anchors" not in run("check", data).out
    assert "refits the anchors" in run("check", data, "--hyp", write_file(tmp_path / "hyp.yaml", "anchors: 3")).out


@pytest.mark.parametrize(
    "name, script",
    [("yolov5n-seg.yaml", "segment/train.py"), ("my-seg.pt", "segment/train.py"), ("my-segments.yaml", "train.py")],
)
def test_plan_selects_the_script_by_the_model_name(check, tmp_path, name, script):
    data = write_dataset(tmp_path, THIN)
    if name.endswith(".pt"):
        torch.save({"model": make_detector()}, name)
    else:
        write_file(tmp_path / name, MODEL)
    assert check(data, "--model", name)["commands"][-1][1] == script


def test_plan_keeps_anchors_that_pass(check, tmp_path):
    data = write_dataset(tmp_path, generate_matched_sizes(50))
    model = write_file(tmp_path / "m.yaml", MODEL)
    assert check(data, "--model", model)["commands"] == [
        ["run", "train.py", "--data", str(data), "--cfg", str(model), "--img", "640"]
    ]


def test_plan_leaves_the_refit_to_the_trainer_without_a_model_file_whose_anchors_it_keeps(check, tmp_path):
    write_dataset(tmp_path, THIN)
    torch.save({"model": make_detector(), "opt": {"imgsz": 512}}, "best.pt")
    write_file(tmp_path / "m.yaml", MODEL)
    write_file(tmp_path / "hyp.yaml", "anchors: 3")
    for options, expected in {
        "": "--img 640",
        "--model best.pt": "--weights best.pt --img 512",
        "--model m.yaml --hyp hyp.yaml": "--cfg m.yaml --img 640 --hyp hyp.yaml",
    }.items():
        assert check("data.yaml", *options.split())["commands"] == [f"run train.py --data data.yaml {expected}".split()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "data, options",
    [
        ("data.yaml", "--thr 3"),
        ("data.yaml", "--img-size 512x384"),
        ("data.yaml", "--stretch"),
        ("data.yaml", "--multi-scale 576 704"),
        ("images/train", ""),
    ],
)
def test_plan_has_no_train_command_for_settings_that_train_py_cannot_express(check, tmp_path, data, options):
    write_dataset(tmp_path, THIN)
    write_file(tmp_path / "m.yaml", MODEL)
    (fit,) = check(data, "--model", "m.yaml", *options.split())["commands"]
    assert fit == f"fit {data} --model m.yaml {options} --output m-fitted.yaml".split()
    assert main(fit) == 0
    result = check(data, "--model", "m-fitted.yaml", *options.split())
    assert (result["good"], result["commands"]) == (True, [])


def test_plan_names_the_root_that_yolov5_needs_for_relative_paths(check, tmp_path):
    data = write_dataset(tmp_path / "my #data", THIN)
    entry = check(data)["prerequisite"].split("`")[1]
    assert yaml.safe_load(entry) == {"path": str(data.parent)}
    write_file(data, f"{entry}\ntrain: images/train")
    assert check(data)["prerequisite"] is None

    write_file(data, f"path: '{data.parent.name}'\ntrain: images/train")
    assert entry in check(data)["prerequisite"]
    write_file(tmp_path / "train.py")
    assert check(data)["prerequisite"] is None


def test_check_prints_the_commands_of_its_json_last(tmp_path, run):
    arguments = "check", write_dataset(tmp_path, THIN), "--model", write_file(tmp_path / "m.yaml", MODEL)
    commands = json.loads(run(*arguments, "--format", "json", status=1).out)["commands"]
    for options in [], ["--limit", 3]:
        assert [line.strip() for line in run(*arguments, *options, status=1).out.splitlines()[-2:]] == commands


@pytest.mark.trainer
def test_real_trainer_runs_the_plan_with_a_model_file_a_checkpoint_or_no_model(check, tmp_path):
    trainer = Trainer(NEW, tmp_path)
    options = "--img", 128, "--hyp", trainer.hyp, "--rect", "--single-cls"

    def run_training(command, name, *extra):
        index = command.index("train.py")
        flags = "--epochs", 1, "--batch-size", 4, "--workers", 0, "--device", "cpu", "--project", tmp_path / name
        script = trainer.get_script_arguments()
        output = trainer.run("autoanchor_torch", *command[:index], *script, *command[index + 1 :], *flags, *extra)
        return output, next(tmp_path.glob(f"{name}/**/last.pt"))

    train = assert_plan_is_final(check, trainer.data, trainer.model, *options)
    output, checkpoint = run_training(train, "first", "--weights", "")
    assert "Current anchors are a good fit" in output
    fitted = at.read_anchors(get_option(train, "--cfg"))
    torch.testing.assert_close(at.read_anchors(checkpoint).anchors, fitted.anchors, rtol=1e-3, atol=0)

    saved = shutil.copy(checkpoint, tmp_path / "saved.pt")
    (train,) = check(trainer.data, "--model", saved, *options)["commands"]
    _, checkpoint = run_training(train, "second")
    assert check(trainer.data, "--model", checkpoint, *options)["good"]

    # Without --model, the user's own options specify the model.
    before = check(trainer.data, *options)
    assert not before["good"]
    (train,) = before["commands"]
    _, checkpoint = run_training(train, "third", "--cfg", trainer.model, "--weights", "")
    assert check(trainer.data, "--model", checkpoint, *options)["good"]
