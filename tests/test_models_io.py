"""Dispatch by file type, writing to built models and darknet cfgs, and replacing files."""

import errno
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from autoanchor_torch import fit_anchors, fit_darknet, fit_model, format_anchors, read_anchors, write_anchors
from autoanchor_torch.models.io import as_model
from benchmarks.common import make_detector
from tests.helpers import create_symlink, generate_sizes, run_python, write_file

OLD_TEXT, NEW_TEXT = "anchors: [[100, 200], [300, 400]]\n", "anchors: [[1, 2], [3, 4]]\n"
NEW = [[[1, 2]], [[3, 4]]]
CFG = "[net]\nwidth=416\nheight=320\n[maxpool]\nstride=32\n[yolo]\nanchors=10,20\nnum=1\n"


@pytest.mark.slow
def test_importing_io_imports_neither_yaml_nor_onnx():
    code = "import sys, autoanchor_torch.models.io; print({'yaml', 'onnx'} & set(sys.modules))"
    assert run_python("-c", code).strip() == "set()"


@pytest.mark.parametrize("suffix", [".pt", ".onnx", ".torchscript", ".yaml", ".cfg", ".engine", ".weights"])
def test_read_anchors_identifies_a_git_lfs_pointer(tmp_path, suffix):
    path = write_file(tmp_path / f"a{suffix}", "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 7\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        read_anchors(path)


def test_read_anchors_names_the_cfg_section_that_has_anchors(tmp_path):
    with pytest.raises(ValueError, match=r"line 2: `anchors` is in \[net\]"):
        read_anchors(write_file(tmp_path / "a.cfg", "[net]\nanchors=6,8\n[Focus]\nfrom=-1\n"))


@pytest.mark.parametrize("img_size", [(832, 832), (320, 416)])
def test_write_anchors_rejects_anchors_for_another_size_than_the_cfgs(tmp_path, img_size):
    path, model = write_file(tmp_path / "a.cfg", CFG), as_model([[30, 40]])
    for source in model, read_anchors(path):
        with pytest.raises(ValueError, match=f"{img_size[0]}x{img_size[1]} .* 416x320"):
            write_anchors(path, replace(source, img_size=img_size))
    assert path.read_text() == CFG
    write_anchors(path, replace(model, img_size=(416, 320)))
    assert read_anchors(path).anchors.tolist() == [[[30, 40]]]


@pytest.mark.parametrize("has_strides", [True, False])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_built_model_and_its_checkpoint_give_the_same_result(tmp_path, has_strides, factor):
    model = make_detector(buffer=True)
    model.hyp = {"anchor_t": np.float64(2), "scale": 0.9, "name": "a", "flag": True, "lr0": float("nan")}
    model.model[-1].anchors *= factor
    if not has_strides:
        model.stride = model.model[-1].stride = None
    torch.save({"model": model}, tmp_path / "model.pt")
    built, saved = as_model(model), as_model(tmp_path / "model.pt")
    assert built.hyp == {"anchor_t": 2, "scale": 0.9}
    assert repr(replace(built, hyp={})) == repr(replace(saved, hyp={}))
    assert built.hyp == saved.hyp


@pytest.mark.parametrize("value", [[1, 2, 3], [[1, 2], [3]], torch.nn.Linear(1, 1)])
def test_as_model_names_the_parameter_in_errors(value):
    with pytest.raises(ValueError, match=r"^old_anchors "):
        as_model(value, name="old_anchors")


def test_write_anchors_assigns_a_flat_list_to_the_layers_by_stride():
    model = make_detector(torch.ones(2, 1, 2), (32, 8))
    write_anchors(model, [[1, 2], [3, 4]])
    assert as_model(model).anchors.tolist() == NEW[::-1]


@pytest.mark.parametrize("anchors", [NEW, [[1, 2], [3, 4]], as_model(NEW, strides=[8, 16])])
@pytest.mark.parametrize("shape", [(2, 2), (2, 1, 2)])
def test_write_anchors_updates_an_anchor_grid_without_strides(anchors, shape):
    model = torch.nn.Module()
    model.anchor_grid = torch.ones(shape)
    write_anchors(model, anchors)
    assert model.anchor_grid.flatten().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("anchors", [NEW, torch.ones(1, 9, 2), torch.zeros(3, 3, 2)])
def test_write_anchors_leaves_a_model_unchanged_if_the_anchors_are_invalid(anchors):
    model = make_detector()
    with pytest.raises(ValueError, match="anchors"):
        write_anchors(model, anchors)
    torch.testing.assert_close(model.state_dict(), make_detector().state_dict())


def test_read_anchors_reads_a_built_model():
    model = read_anchors(make_detector(NEW, [8, 16]))
    assert (model.anchors.tolist(), model.strides.tolist()) == (NEW, [8, 16])


def test_read_anchors_reads_the_preferred_file_of_a_run_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match="directory with none of weights/best"):
        read_anchors(tmp_path)
    write_file(tmp_path / "anchors.yaml", NEW_TEXT)
    assert read_anchors(tmp_path).anchors.tolist() == NEW
    (tmp_path / "weights").mkdir()
    for side, name in (20, "last.pt"), (30, "best.pt"):
        torch.save({"model": make_detector([[[side, side]]], [8])}, tmp_path / "weights" / name)
        for directory in tmp_path, tmp_path / "weights":
            assert read_anchors(directory).anchors.tolist() == [[[side, side]]]


def test_write_anchors_accepts_the_result_of_every_fit_and_another_model(tmp_path):
    sizes = generate_sizes(200)
    model = make_detector(strides=(32, 16, 8))
    fit = fit_model(sizes)
    write_anchors(model, fit)
    assert torch.equal(read_anchors(model).anchors, fit.anchors.flip(0))
    assert format_anchors(fit) == format_anchors(fit.anchors, strides=[8, 16, 32])
    fit = fit_anchors(sizes)
    write_anchors(model, fit)
    assert torch.equal(read_anchors(model).anchors, fit.anchors.view(3, 3, 2).flip(0))
    path = write_file(tmp_path / "a.cfg", CFG)
    fit = fit_darknet(sizes, path)
    write_anchors(path, fit)
    model = make_detector([[[1, 1]]], [32])
    write_anchors(model, path)
    torch.testing.assert_close(read_anchors(model).anchors, fit.model.anchors)


@pytest.mark.parametrize("anchors", [[[1, 2], [3, 4]], [[3, 4], [1, 2]]])
def test_write_anchors_puts_a_flat_list_with_strides_on_the_sections_of_a_cfg(tmp_path, anchors):
    section = "[yolo]\nmask={}\nanchors=10,20,30,40\nnum=2\n"
    text = CFG.partition("[yolo]")[0] + section.format(1) + "[upsample]\n" + section.format(0)
    path = write_file(tmp_path / "a.cfg", text)
    write_anchors(path, anchors, strides=[32, 16])
    assert path.read_text() == text.replace("10,20,30,40", "1,2,3,4")


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    "suffix, content",
    [(".yaml", b"\xef\xbb\xbf# caf\xe9\r\nanchors:\r\n  - [10,20]  # P5"), (".cfg", CFG.encode() + b"# caf\xe9\r\n")],
)
def test_write_anchors_writes_a_copy_and_leaves_the_original(tmp_path, suffix, content, exists):
    path = write_file(tmp_path / f"a{suffix}", content)
    path.chmod(0o444)
    output = tmp_path / f"b{suffix}"
    if exists:
        write_file(output, "#" * 1000)
    write_anchors(path, [[[3, 4.5]]], output=output)
    assert path.read_bytes() == content
    assert output.read_bytes() == content.replace(b"10,20", b"3,4.5")
    assert output.stat().st_mode & 0o200
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(
    "name, message",
    [("b.cfg", "end in .yaml"), ("b.pt", "end in .yaml"), ("link.yaml", "same file"), ("c/b.yaml", "does not exist")],
)
def test_write_anchors_rejects_an_invalid_output(tmp_path, name, message):
    path = write_file(tmp_path / "a.yaml", OLD_TEXT)
    os.link(path, tmp_path / "link.yaml")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        write_anchors(path, NEW, output=tmp_path / name)
    assert (path.read_text(), len(os.listdir(tmp_path))) == (OLD_TEXT, 2)


def test_write_anchors_rejects_an_output_for_a_built_model(tmp_path):
    with pytest.raises(ValueError, match="output needs the path"):
        write_anchors(make_detector(NEW, [8, 16]), NEW, output=tmp_path / "a.yaml")


def test_round_to_integers_rounds_what_is_written_to_a_cfg(tmp_path):
    path = write_file(tmp_path / "a.cfg", CFG.replace("10,20", "0.3,19.6"))
    write_anchors(path, read_anchors(path).round_to_integers())
    assert path.read_text() == CFG.replace("10,20", "1,20")


@pytest.mark.parametrize("make_link", [create_symlink, os.link])
def test_write_anchors_keeps_links_and_mode(tmp_path, make_link):
    path, link = write_file(tmp_path / "model.yaml", OLD_TEXT), tmp_path / "link.yaml"
    path.chmod(0o640)
    mode = path.stat().st_mode
    make_link(path, link)
    write_anchors(link, NEW)
    assert path.read_text() == link.read_text() == NEW_TEXT
    assert (path.stat().st_mode, len(os.listdir(tmp_path))) == (mode, 2)


def test_write_anchors_renames_a_file_from_the_same_directory(tmp_path, monkeypatch):
    # On Windows, a file keeps the permissions of the directory in which it was created.
    path, sources, rename = write_file(tmp_path / "model.yaml", OLD_TEXT), [], os.replace
    monkeypatch.setattr(os, "replace", lambda source, target: sources.append(source) or rename(source, target))
    write_anchors(path, NEW)
    assert list(map(os.path.dirname, sources)) == [str(tmp_path.resolve())]


def make_failing_function(code):
    def raise_error(*args):
        raise OSError(code, os.strerror(code))

    return raise_error


@pytest.mark.parametrize("function, code", [("replace", errno.EBUSY), ("replace", errno.EROFS), ("chmod", errno.EPERM)])
def test_write_anchors_writes_in_place_if_the_file_cannot_be_replaced(tmp_path, monkeypatch, function, code):
    path = write_file(tmp_path / "model.yaml", OLD_TEXT)
    monkeypatch.setattr(os, function, make_failing_function(code))
    write_anchors(path, NEW)
    assert (path.read_text(), os.listdir(tmp_path)) == (NEW_TEXT, ["model.yaml"])


@pytest.mark.skipif(not hasattr(os, "geteuid") or not os.geteuid(), reason="root can write to any directory")
def test_write_anchors_writes_in_place_in_a_read_only_directory(tmp_path):
    path = write_file(tmp_path / "model.yaml", OLD_TEXT)
    tmp_path.chmod(0o555)
    write_anchors(path, NEW)
    assert path.read_text() == NEW_TEXT


def test_write_anchors_leaves_the_file_unchanged_if_the_disk_is_full(tmp_path, monkeypatch):
    path = write_file(tmp_path / "model.yaml", OLD_TEXT)
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.ENOSPC))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        write_anchors(path, NEW)
    assert (path.read_text(), os.listdir(tmp_path)) == (OLD_TEXT, ["model.yaml"])


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can change a file's owner")
def test_write_anchors_keeps_the_owner(tmp_path):
    path = write_file(tmp_path / "model.yaml", OLD_TEXT)
    os.chown(path, 1234, 5678)
    write_anchors(path, NEW)
    assert (path.stat().st_uid, path.stat().st_gid, path.read_text()) == (1234, 5678, NEW_TEXT)
