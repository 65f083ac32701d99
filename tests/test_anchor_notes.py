"""The comments of the `anchors:` block that `fit` prints and `check_anchors` logs."""

import json
import re

import numpy as np
import pytest
import yaml

import autoanchor_torch as at
from benchmarks.common import make_detector
from tests.helpers import generate_matched_sizes, generate_sizes, make_dataset, score_pair, write_file
from tests.report_fixtures import write_dataset


def find_noted_anchors(text, note):
    groups = re.findall(rf"; ([\d.x, ]+) {note}", text)
    return [[float(side) for side in name.split("x")] for group in groups for name in group.split(", ")]


def test_fit_prints_valid_yaml_with_the_strides_and_the_fractions_of_check(tmp_path, run):
    data = write_dataset(tmp_path, generate_matched_sizes(300))
    block = run("fit", data).out
    model = write_file(tmp_path / "pasted.yaml", block)
    result = json.loads(run("check", data, "--model", model, "--format", "json").out)
    assert result["anchors"] == json.loads(run("fit", data, "--format", "json").out)["anchors"]
    notes = np.array(re.findall(r"# stride (\d+): best match for ([\d.]+)%", block), float)
    np.testing.assert_allclose(notes, [[row["stride"], 100 * row["served"]] for row in result["layers"]], atol=0.51)


def test_fit_marks_the_same_unused_anchors_for_every_seed(tmp_path, run):
    wh = generate_sizes(300, low=3, high=5)
    data = write_dataset(tmp_path, wh)
    first, *others = (find_noted_anchors(run("fit", data, "--seed", seed).out, "unused") for seed in range(3))
    assert [320, 320] in first
    assert others == [first, first]
    assert all(score_pair(box, anchor) <= 0.25 for box in wh.tolist() for anchor in first)


def test_fit_marks_an_unused_anchor_that_is_best_for_a_few_targets(tmp_path, run):
    data = write_dataset(tmp_path, np.vstack([generate_sizes(300, low=4, high=30), [[190, 190]]]))
    assert [320, 320] in find_noted_anchors(run("fit", data).out, "unused")


def test_fit_marks_the_anchors_at_the_minimum_of_their_stride(tmp_path, run):
    block = run("fit", write_dataset(tmp_path, generate_sizes(3000, low=12, high=30))).out
    noted = find_noted_anchors(block.splitlines()[2], "at this stride's minimum")
    assert noted
    assert {min(anchor) for anchor in noted} == {32}
    assert "minimum" not in block.splitlines()[1]


@pytest.mark.parametrize("mosaic", [0, 1])
def test_fit_marks_thin_anchors_for_square_labels_as_for_cropped_boxes(tmp_path, run, mosaic):
    data = write_dataset(tmp_path, generate_sizes(300, low=90, high=120))
    hyp = write_file(tmp_path / "hyp.yaml", f"mosaic: {mosaic}\ntranslate: 0\nscale: {mosaic / 2}")
    noted = find_noted_anchors(run("fit", data, "--hyp", hyp).out, "for cropped boxes")
    assert any(max(anchor) > 2 * min(anchor) for anchor in noted) == bool(mosaic)


def test_check_anchors_logs_notes_on_the_anchors_only_after_a_refit(log):
    dataset = make_dataset(generate_sizes(5000, low=2.1, high=6))
    model = make_detector()
    for is_refitted in True, False:
        log.clear()
        at.check_anchors(dataset, model)
        block = log.messages[-1].partition("\n")[2]
        logged = np.reshape(yaml.safe_load(block)["anchors"], (3, 3, 2))
        np.testing.assert_allclose(logged, at.read_anchors(model).anchors, rtol=1e-3)
        assert "# stride 8: best match for 100% of the labels" in block
        assert ("unused" in block) == is_refitted
