"""Reading and writing a trainer's model file."""

import pytest

from autoanchor_torch import read_anchors, write_anchors
from tests.helpers import write_file

NEW = [[[2.5, 3], [4, 5]], [[60, 70.25], [80, 90]]]
BACKBONE = "backbone: [[-1, 1, Conv, [8, 3, 8]], [-1, 1, Conv, [8, 3, 2]]]\n"
HEAD = BACKBONE + "head: [[[0, 1], 1, Detect, [nc, anchors]]]\n"


@pytest.mark.parametrize(
    "before, after",
    [
        (
            "\n  - [10,13, 16,30]  # P3\n  - [1, 2,3 ,4]\n\n# next",
            "\n  - [2.5,3, 4,5]  # P3\n  - [60, 70.25,80 ,90]\n\n# next",
        ),
        ("\xa0\n \xa0[[1,2, 3,4],\n \xa0 [5,6, 7,8]]", "\xa0\n \xa0[[2.5,3, 4,5],\n \xa0 [60,70.25, 80,90]]"),
        (" 3  # evolve", " [[2.5,3, 4,5], [60,70.25, 80,90]]  # evolve"),
        ("\n- [1,2]  # a\n- [3,4]  # b", "\n- [2.5,3, 4,5]  # a\n- [60,70.25, 80,90]  # b"),
        ("\n- - 1\n  - 2\n- - 3\n  - 4 # c", "\n- - 2.5\n  - 3\n  - 4\n  - 5\n- - 60\n  - 70.25\n  - 80\n  - 90 # c"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("prefix", [b"", "\ufeff# 🚀 锚\n".encode(), "# 锚框\n".encode("gbk")])
def test_write_anchors_changes_only_the_numbers(tmp_path, before, after, newline, prefix):
    def make_content(anchors):
        return (prefix + f"nc: 2\nanchors:{anchors}\n{HEAD}".encode()).replace(b"\n", newline.encode())

    path = write_file(tmp_path / "model.yaml", make_content(before))
    write_anchors(path, NEW)
    assert path.read_bytes() == make_content(after)
    assert read_anchors(path).anchors.tolist() == NEW


@pytest.mark.parametrize(
    "content, message",
    [
        ("anchors: [&a [1, 2, 3, 4], *a]", "aliases"),
        ("anchors: [[1, 2, 3, 4]]", "shape"),
        ("anchors: [[1, 2, 3], [1, 2, 3]]", "equally long"),
        ("anchors: 3", "head"),
        ("anchors: [[1, 2], [1, 2], [1, 2]]\n" + HEAD, "3 rows of anchors for a head of 2"),
        ("anchors: [[1, # width\n 2], [1, 2]]", "comment"),
        ("anchors: 1e9\n" + HEAD, "at most"),
        ("train: images", "no 'anchors:'"),
    ],
)
def test_write_anchors_leaves_a_rejected_file_unchanged(tmp_path, content, message):
    path = write_file(tmp_path / "model.yaml", content)
    with pytest.raises(ValueError, match=message):
        write_anchors(path, NEW)
    assert path.read_text() == content


def test_read_anchors_returns_placeholders_for_an_anchor_count(tmp_path):
    model = read_anchors(write_file(tmp_path / "model.yaml", "anchors: 3\n" + HEAD))
    assert model.placeholders
    assert model.anchors.tolist() == [[[0, 1], [2, 3], [4, 5]]] * 2


@pytest.mark.parametrize(
    "content, message",
    [
        ("head: {nc: 2, anchors: [[1, 2]]}", "'anchors:' under 'head:'"),
        ("model: {heads: [{anchors: [[1, 2]]}]}", "'anchors:' under 'model:'"),
        ("anchors: 3\n" + HEAD.replace("nc, anchors", "nc"), "anchor-free"),
    ],
)
def test_read_anchors_explains_why_a_file_has_no_readable_anchors(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_anchors(write_file(tmp_path / "model.yaml", content))


def test_read_anchors_finds_a_detection_row_that_is_not_last(tmp_path):
    text = "anchors: 3\n" + HEAD.replace("anchors]]", "anchors]], [0, 1, SegmentationHead, [2]]")
    assert read_anchors(write_file(tmp_path / "model.yaml", text)).strides.tolist() == [8, 16]


def test_read_anchors_needs_the_layer_count_of_a_custom_head(tmp_path):
    path = write_file(tmp_path / "model.yaml", "anchors: 4\n" + HEAD.replace("Detect", "FusingDetect"))
    with pytest.raises(ValueError, match="--layers"):
        read_anchors(path)
    assert read_anchors(path, 1).anchors.shape == read_anchors(path, strides=[8]).anchors.shape == (1, 4, 2)
    write_anchors(path, NEW[:1])
    assert read_anchors(path).anchors.tolist() == NEW[:1]


@pytest.mark.parametrize("strides", ["[8]", "[8, x]", "[8, 0]", "[[8, 16]]", "32"])
def test_read_anchors_rejects_invalid_saved_strides(tmp_path, strides):
    path = write_file(tmp_path / "anchors.yaml", f"anchors: [[10, 13], [30, 61]]\nstrides: {strides}")
    with pytest.raises(ValueError, match="'strides:'"):
        read_anchors(path)
