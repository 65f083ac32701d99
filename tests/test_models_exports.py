"""Exports made by the trainers' own scripts, and small graphs for other layouts."""

import json
import os
import sys
import zipfile

import numpy as np
import pytest
import torch

from autoanchor_torch import read_anchors, write_anchors
from autoanchor_torch.models.io import is_writable
from benchmarks import hosts
from benchmarks.common import make_detector
from tests.helpers import ROOT, create_symlink, run_python, write_file
from tests.models_export_cases import HAS_DYNAMO, HEIGHT, WIDTH, Case

onnx = pytest.importorskip("onnx")
numpy_helper = pytest.importorskip("onnx.numpy_helper")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.trace")

BOTH = "--include onnx torchscript"
TWO, FOUR, FIVE = (16, 32), (8, 16, 32, 64), (4, 8, 16, 32, 64)
NEW, OLD, YOLOV7 = hosts.RELEASES
SCRIPTS = {NEW: "yolov5.export", OLD: "yolov5.models.export", YOLOV7: "yolov7.export"}
CASES = {
    NEW: {
        "static": Case(BOTH),
        "dynamic": Case(f"{BOTH} --dynamic", FOUR, 4),
        "unfolded": Case(f"{BOTH} --dynamic", TWO, folded=False),
        "half": Case(BOTH, FIVE, 2, half=True),
        "segment": Case(BOTH, TWO, 1, "Segment"),
        "coarse_first": Case(BOTH, (32, 16, 8)),
        **({"dynamo": Case(f"{BOTH} --opset 18", TWO, dynamo=True)} if HAS_DYNAMO else {}),
    },
    OLD: {"raw": Case(), "static": Case("--grid", TWO, 1), "dynamic": Case("--grid --dynamic")},
    YOLOV7: {
        "raw": Case(),
        "static": Case("--grid", head="IDetect"),
        "dynamic": Case("--grid --dynamic", FOUR, 2, "IAuxDetect"),
        "nms": Case("--grid --end2end --max-wh 128"),  # its tracing picks at random among the first 200 boxes
    },
}
EVERY_CASE = [(release, name) for release, cases in CASES.items() for name in cases]


@pytest.fixture(scope="session")  # a parallel worker may return to this module
def exported(tmp_path_factory):
    """Return a function that creates a trainer's exports on its first call, and returns their directory."""
    directories = {}

    def get_directory(release):
        if not hosts.get_directory(release).exists():
            pytest.skip("the trainers are not installed: run `python -m benchmarks.hosts`")
        if release not in directories:
            work, script = tmp_path_factory.mktemp("exports"), SCRIPTS[release]
            path = os.pathsep.join([str(ROOT), str(hosts.get_directory(release))])
            env = {**os.environ, "PYTHONPATH": path, "YOLOV5_CONFIG_DIR": str(work)}
            arguments = script[: script.index(".") + 1], script, json.dumps(CASES[release])
            run_python("-m", "tests.trainer_launcher", "tests.models_export_cases", *arguments, cwd=work, env=env)
            directories[release] = work
        return directories[release]

    return get_directory


def assert_anchors_match(path, case, size):
    model = read_anchors(path)
    assert model.anchors.tolist() == case.anchors.tolist()
    assert (model.strides.tolist(), model.img_size, model.loss_disagrees) == (list(case.strides), size, False)


@pytest.mark.trainer
@pytest.mark.parametrize("release, name", [(release, name) for release, name in EVERY_CASE if name != "raw"])
@pytest.mark.parametrize("simplifier", [None, "onnxsim", "onnxslim"])
def test_read_anchors_reads_a_trainers_onnx_export(exported, tmp_path, release, name, simplifier):
    path, case = exported(release) / f"{name}.onnx", CASES[release][name]
    if simplifier:
        tool, model, path = pytest.importorskip(simplifier), onnx.load(path), tmp_path / "simplified.onnx"
        onnx.save(tool.simplify(model)[0] if simplifier == "onnxsim" else tool.slim(model), path)
    assert_anchors_match(path, case, None if "--dynamic" in case.flags else (WIDTH, HEIGHT))


@pytest.mark.trainer
@pytest.mark.parametrize("release, name", EVERY_CASE)
def test_read_anchors_reads_a_trainers_torchscript_export(exported, release, name):
    path = exported(release) / (f"{name}.torchscript" if release == NEW else f"{name}.torchscript.pt")
    assert_anchors_match(path, CASES[release][name], (WIDTH, HEIGHT) if release == NEW else None)


@pytest.mark.trainer
@pytest.mark.parametrize("release", [OLD, YOLOV7])
def test_read_anchors_rejects_an_onnx_export_without_grid(exported, release):
    with pytest.raises(ValueError, match=r"raw.onnx contains no anchors.*--grid.*best.pt"):
        read_anchors(exported(release) / "raw.onnx")
    assert_anchors_match(exported(release) / "raw.pth", CASES[release]["raw"], None)


def make_graph(
    layers=(8, 16), grid_units=False, hidden=None, output_per_layer=False, landmark_fill=None, in_place=False
):
    """Return a head with anchors (stride, 3 * stride). The layer of stride `hidden` has an unsupported operator.

    With `landmark_fill`, sigmoids and raw landmarks are concatenated and added to that value, as in yolov5-face.
    With `in_place`, they are assigned to slices of one tensor, as are the centers and sizes.
    """
    nodes, initializers = [], []

    def add_node(operator, *inputs, **attributes):
        nodes.append(onnx.helper.make_node(operator, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def add_constant(value):
        initializers.append(numpy_helper.from_array(np.array(value, np.float32), f"constant{len(initializers)}"))
        return initializers[-1].name

    def add_layer(stride):
        unit, sigmoid = 1 if grid_units else stride, add_node("Sigmoid", "images")
        if landmark_fill is not None:
            fill = numpy_helper.from_array(np.float32([landmark_fill]))
            filled = add_node("ConstantOfShape", add_node("Shape", "images"), value=fill)
            sigmoid = add_node("Slice", add_node("Add", filled, add_node("Concat", sigmoid, "images", axis=4)))
        if in_place:
            sigmoid = add_node("ScatterND", add_node("ScatterND", "zeros", "index", sigmoid), "index", "images")
        doubled = add_node("Mul", add_constant(2), sigmoid)
        centers = add_node("Mul", add_node("Add", doubled, add_constant(-0.5)), add_constant(unit))
        sizes = add_node("Mul", add_node("Mul", doubled, doubled), add_constant([[[[[unit, 3 * unit]]]]]))
        if in_place:
            return add_node("ScatterND", add_node("ScatterND", sigmoid, "index", centers), "index", sizes)
        return add_node("Concat", centers, add_node("Floor", sizes) if stride == hidden else sizes, axis=4)

    def describe_values(names):
        return [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]

    boxes = list(map({stride: add_layer(stride) for stride in sorted(layers)}.get, layers))
    outputs = describe_values(boxes if output_per_layer else [add_node("Concat", *boxes, axis=1)])
    graph = onnx.helper.make_graph(nodes, "head", describe_values(["images"]), outputs, initializers)
    return onnx.helper.make_model(graph)


def read_graph(directory, model):
    return read_anchors(write_file(directory / "a.onnx", model.SerializeToString()))


@pytest.mark.parametrize("strides", [[16, 8], [8]])
@pytest.mark.parametrize("layout", [{}, {"output_per_layer": True}, {"landmark_fill": 0}, {"in_place": True}])
def test_read_anchors_returns_onnx_layers_in_output_order(tmp_path, strides, layout):
    model = read_graph(tmp_path, make_graph(strides, **layout))
    assert (model.anchors.tolist(), model.strides.tolist()) == ([[[side, 3 * side]] for side in strides], strides)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"hidden": 16}, "only in part"),
        ({"hidden": 16, "output_per_layer": True}, "only in part"),
        ({"grid_units": True}, "no anchors"),
        ({"landmark_fill": 1}, "no anchors"),
    ],
)
def test_read_anchors_rejects_partial_or_unscaled_onnx_decoding(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        read_graph(tmp_path, make_graph(**change))


def test_read_anchors_rejects_an_onnx_constant_above_the_limit(tmp_path):
    model = make_graph()
    model.graph.initializer[0].dims.append(10**9)
    with pytest.raises(ValueError, match=r"a\.onnx .* limit"):
        read_graph(tmp_path, model)


def test_read_anchors_reads_only_required_external_data_from_the_same_directory(tmp_path):
    model, directory = make_graph(), tmp_path / "model"
    directory.mkdir()
    model.graph.initializer.append(numpy_helper.from_array(np.ones(9), "weights"))
    onnx.save(model, f"{directory}/a.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    (directory / "weights").unlink()
    assert read_anchors(directory / "a.onnx").anchors.tolist() == [[[8, 24]], [[16, 48]]]

    write_file(directory / "constant0", "version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS"):
        read_anchors(directory / "a.onnx")

    outside = (directory / "constant0").rename(tmp_path / "outside")
    create_symlink(outside, directory / "link")
    for location in "constant0", "../outside", str(outside), "link":
        model.graph.initializer[0].external_data[0].value = location
        with pytest.raises(ValueError, match="must be a file in the same directory"):
            read_graph(directory, model)


@pytest.mark.parametrize("content", [b"", b"not a model", make_graph().SerializeToString()[:200]])
def test_read_anchors_rejects_a_damaged_onnx_file(tmp_path, content):
    with pytest.raises(ValueError, match=r"a\.onnx is damaged"):
        read_anchors(write_file(tmp_path / "a.onnx", content))


def test_read_anchors_names_the_extra_if_onnx_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "autoanchor_torch.models.onnx", raising=False)
    with pytest.raises(ImportError, match=r"autoanchor_torch\[onnx\]"):
        read_graph(tmp_path, make_graph())


class Traced(torch.nn.Module):
    def __init__(self, *constants):
        super().__init__()
        self.inner, self.constants = make_detector(), constants

    def forward(self, image):
        return tuple(image * constant for constant in self.constants)


def save_trace(path, *constants):
    torch.jit.trace(Traced(*map(torch.tensor, constants)), torch.ones(1)).save(path)
    return path


def test_read_anchors_does_not_read_torchscript_code(tmp_path):
    path, bare = save_trace(tmp_path / "a.torchscript", [104.0, 117, 123], [8.0, 16, 32]), tmp_path / "bare.torchscript"
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(bare, "w") as target:
        for name in source.namelist():
            target.writestr(name, b"not code" if "/code/" in name else source.read(name))
    assert read_anchors(bare).anchors.flatten(1).tolist() == make_detector().yaml["anchors"]


@pytest.mark.parametrize("constants", [[[104.0, 117, 123]], [[8.0, 16, 32], [4.0, 8, 16]]])
def test_read_anchors_needs_strides_for_torchscript_without_unique_ones(tmp_path, constants):
    path = save_trace(tmp_path / "a.torchscript", *constants)
    with pytest.raises(ValueError, match="--strides"):
        read_anchors(path)
    assert read_anchors(path, strides=[8, 16, 32]).anchors.flatten(1).tolist() == make_detector().yaml["anchors"]


@pytest.mark.parametrize("name", ["a.engine", "a.TFLITE", "a.rknn", "a.hef", "a.blob", "a.mlmodel", "a.mlpackage/Data"])
def test_read_anchors_suggests_the_checkpoint_for_a_runtime_format(tmp_path, name):
    write_file(tmp_path / name)
    with pytest.raises(ValueError, match=r"autoanchor show.*best\.pt"):
        read_anchors(tmp_path / name.partition("/")[0])


def test_read_anchors_suggests_the_cfg_for_darknet_weights(tmp_path):
    with pytest.raises(ValueError, match=r"tiny\.cfg"):
        read_anchors(write_file(tmp_path / "tiny.weights"))


def test_write_anchors_copies_an_export_to_a_model_file(tmp_path):
    path = write_file(tmp_path / "model.yaml", "anchors: [[1, 2], [3, 4]]")
    write_anchors(path, read_graph(tmp_path, make_graph()))
    assert path.read_text() == "anchors: [[8, 24], [16, 48]]"


def test_write_anchors_rejects_checkpoints_and_exports(tmp_path):
    assert all(map(is_writable, ["a.yaml", "a.YML", "a.cfg"]))
    for name in "a.pt", "a.onnx", "a.engine", "a":
        assert not is_writable(name)
        with pytest.raises(ValueError, match="not a model file"):
            write_anchors(write_file(tmp_path / name, "anchors: [[1, 2]]"), [[[3, 4]]])
