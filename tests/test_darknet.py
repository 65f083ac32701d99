"""darknet's cfg as a model, its .data file as a dataset, and the check and fit by IoU."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from autoanchor_torch import check_darknet, fit_darknet, load_boxes, write_anchors
from autoanchor_torch.datasets.boxes import as_boxes
from autoanchor_torch.models.anchors import ModelAnchors
from autoanchor_torch.models.darknet_cfg import read_darknet_cfg, write_darknet_cfg
from tests.helpers import generate_sizes, run_python, write_file, write_image
from tests.report_fixtures import write_dataset

SIX = "10,14,  23,27,  37,58,  81,82,  135,169,  344,319"
NET = "[net]\nwidth=416\nheight=320\nchannels=3\nbatch=1\nsubdivisions=1\n"
HALVE = "[maxpool]\nsize=2\nstride=2\n"
FINE, COARSE = [[1.5, 2], [3, 4], [5, 6]], [[70, 80], [90, 100], [110, 120]]


def build_head(mask, anchors=SIX, name="yolo"):
    count = len(re.findall(r"[\d.]+", anchors)) // 2
    filters = (len(mask.split(",")) if mask else count) * (10 if name == "Gaussian_yolo" else 6)
    convolution = f"[convolutional]\nfilters={filters}\nsize=1\nactivation=linear\n"
    return f"{convolution}[{name}]\n{f'mask = {mask}' if mask else ''}\nanchors = {anchors}\nclasses=1\nnum={count}\n"


def build_cfg(coarse="3,4,5", fine="0,1,2", **options):
    """Return a cfg with sections of strides 32 and 16."""
    between = "[route]\nlayers = -3\n[upsample]\n[route]\nlayers = -1, 3\n"
    return NET + 5 * HALVE + build_head(coarse, **options) + between + build_head(fine, **options)


def build_region_cfg():
    return NET + 5 * HALVE + build_head("", "0.5,0.75, 3,4.25", "region") + "softmax=1\n"


@pytest.fixture
def cfg(tmp_path):
    return lambda text: write_file(tmp_path / "model.cfg", text)


def assign_boxes(wh, heads):
    """Yield each box's IoU, or 0 if it gets no positive, and its best anchor."""
    for width, height in wh.tolist():
        overlaps = [(min(w, width) * min(h, height), w * h) for w, h in heads.table.tolist()]
        ious = [overlap / (width * height + area - overlap) for overlap, area in overlaps]
        best = ious.index(max(ious))
        yield ious[best] * any(best in mask for mask in heads.masks), best


@pytest.mark.parametrize("name", ["yolo", "Gaussian_yolo"])
def test_read_darknet_cfg_returns_anchors_strides_and_size(cfg, name):
    model = read_darknet_cfg(cfg(build_cfg(fine="1,2,3", name=name)))
    assert model.anchors.flatten(1).tolist() == [[81, 82, 135, 169, 344, 319], [23, 27, 37, 58, 81, 82]]
    assert (model.strides.tolist(), model.img_size) == ([32, 16], (416, 320))
    assert (model.darknet.used, model.darknet.stretch, model.darknet.region) == ([1, 2, 3, 4, 5], True, False)
    assert not read_darknet_cfg(cfg(build_cfg().replace("[net]", "[net]\nletter_box=1"))).darknet.stretch


def test_read_darknet_cfg_accepts_uneven_and_missing_masks(cfg):
    model = read_darknet_cfg(cfg(build_cfg("4,5", "")))
    assert model.darknet.masks == ((4, 5), (0, 1, 2, 3, 4, 5))
    assert model.anchors[0].tolist() == [[135, 169]] + 5 * [[344, 319]]


@pytest.mark.parametrize(
    "layers, stride",
    [
        ("[conv]\nstride=2\nstride=8\n#stride=4\n", 8),
        ("[convolutional]\nstride_x=2\nstride_y=2\n", 8),
        ("[maxpool]\nsize=5\n[dropout]\n", 4),
        ("[maxpool]\nmaxpool_depth=1\nstride=2\n", 4),
        ("[upsample]\nstride=4\n", 1),
        ("[upsample]\nstride=-2\n", 8),
        ("[reorg]\nstride=2\n[reorg3d]\nstride=2\n", 16),
        ("[reorg3d]\nstride=2\nreverse=1\n", 2),
        ("[shortcut]\nfrom=0\n", 4),
        ("[route]\nlayers=0 ### P1\n", 2),
        ("[avgpool]\n[conv]\n[scale_channels]\nfrom=-3\n", 4),
    ],
)
def test_read_darknet_cfg_computes_strides(cfg, layers, stride):
    assert read_darknet_cfg(cfg(NET + 2 * HALVE + layers + build_head(""))).strides.tolist() == [stride]


def test_read_darknet_cfg_takes_each_anchor_from_its_section(cfg, log):
    path = cfg(build_cfg().replace("10,14", "99,99", 1))
    assert read_darknet_cfg(path).darknet.table[0].tolist() == [10, 14]
    assert "different anchors" in log.text


@pytest.mark.parametrize(
    "text, message",
    [
        ("[metadata]\nname = x\n", "not a darknet cfg"),
        ("", "not a darknet cfg"),
        (NET + HALVE, "no anchors"),
        (build_cfg().encode("utf-16"), "UTF-8"),
        (build_cfg().replace("14,", "14"), "line 28: `anchors` must be numbers with commas between, not '14  23'"),
        (build_cfg().replace("10,", "nan,"), "not 'nan'"),
        (build_cfg().replace("10,", "1e99,"), "not '1e99'"),
        (build_cfg().replace("10,", "-10,"), "none negative"),
        (build_cfg().replace("num=6", "num=9"), "needs 18 numbers"),
        (build_cfg("4,5,6"), "from 0 to 5"),
        (build_cfg(fine="1,2,3").replace("81", "80", 1), "other anchors than a section above"),
        (build_cfg().replace("-1, 3", "-1, 2"), "no single stride"),
        (build_cfg().replace("-1, 3", "-1, 30"), "name layers above"),
        (build_cfg().replace("stride=2", "stride_x=2", 1), "no single stride"),
        (build_cfg().replace("width=416", ""), "width and a height"),
        (build_region_cfg() + build_head(""), "must be the only one"),
        (NET + 100 * build_head(""), "limit of 512"),
        (build_cfg() + "#" * (2 << 20), "limit of 2 MB"),
    ],
    ids=lambda value: value[:20] if len(value) < 70 else "cfg",
)
def test_read_darknet_cfg_rejects_an_invalid_file(cfg, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_darknet_cfg(cfg(text))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("ending", [b"", b",", b"# 1,2", b" ; 1, 2"])
def test_write_darknet_cfg_changes_only_the_numbers(cfg, newline, ending):
    def encode_cfg(anchors):
        text = build_cfg().encode().replace(b"anchors = ", b"#anchors = 1,2 \xe9\n\tanchors\t=")
        return b"\xef\xbb\xbf" + text.replace(SIX.encode(), anchors + ending).replace(b"\n", newline)

    path = cfg(encode_cfg(SIX.encode()))
    write_darknet_cfg(path, [COARSE, FINE])
    assert path.read_bytes() == encode_cfg(b"1.5,2,  3,4,  5,6,  70,80,  90,100,  110,120")


@pytest.mark.parametrize(
    "anchors, strides",
    [
        ([FINE, COARSE], None),
        ([FINE, COARSE], [16, 32]),
        (FINE + COARSE, None),
        (ModelAnchors(torch.tensor([COARSE, FINE]), torch.tensor([32.0, 16])), None),
        (ModelAnchors(torch.tensor([COARSE, FINE]), torch.tensor([16.0, 32]), unbuilt=True), None),
    ],
)
def test_write_darknet_cfg_assigns_layers_by_stride(cfg, anchors, strides):
    path = cfg(build_cfg())
    write_darknet_cfg(path, anchors, strides)
    assert read_darknet_cfg(path).anchors.tolist() == [COARSE, FINE]


def test_write_darknet_cfg_orders_by_strides_before_sizes(cfg):
    path = cfg(build_cfg())
    write_darknet_cfg(path, [COARSE, FINE], [16, 32])
    assert read_darknet_cfg(path).anchors.tolist() == [FINE, COARSE]


@pytest.mark.parametrize(
    "text, anchors, strides, message",
    [
        (build_cfg(), [FINE, COARSE], [8, 16], "has strides"),
        (build_cfg(), [FINE, FINE, COARSE], None, "cannot take 3 layers of 3"),
        (build_cfg(fine="1,2,3"), [FINE, COARSE], None, "share an anchor"),
        (build_cfg(fine="0,1"), [FINE, COARSE], None, "differ in length"),
        (build_cfg(), [[[0, 1], [2, 3], [4, 5]]] * 2, None, "positive"),
    ],
    ids=range(5),
)
def test_write_darknet_cfg_rejects_incompatible_anchors(cfg, text, anchors, strides, message):
    path = cfg(text)
    with pytest.raises(ValueError, match=message):
        write_darknet_cfg(path, anchors, strides)
    assert path.read_text() == text


def test_write_darknet_cfg_uses_grid_units_for_region(cfg):
    path = cfg(build_region_cfg())
    assert read_darknet_cfg(path).anchors.tolist() == [[[16, 24], [96, 136]]]
    write_darknet_cfg(path, [[8, 48], [64, 100]])
    assert "anchors = 0.25,1.5, 2,3.125\n" in path.read_text()


@pytest.mark.skipif(not shutil.which("darknet"), reason="darknet is not on the PATH")
@pytest.mark.parametrize("text", [build_region_cfg(), build_cfg()], ids=["region", "yolo"])
def test_write_darknet_cfg_writes_sizes_that_darknet_decodes(cfg, tmp_path, text):
    path, names = cfg(text), write_file(tmp_path / "names", "thing\n")
    fit = fit_darknet(generate_sizes(300, low=40, high=200), path)
    write_darknet_cfg(path, fit.model)
    # With weights of zero, each box is its anchor.
    weights, image = write_file(tmp_path / "zero.weights", bytes(4000)), write_image(tmp_path / "a.jpg", (416, 320))
    data = write_file(tmp_path / "a.data", f"classes=1\nnames={names}\n")
    command = ["darknet", "detector", "test", data, path, weights, image, "-thresh", "0.1", "-ext_output", "-dont_show"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    sizes = {tuple(map(float, size)) for size in re.findall(r"width: +(\d+) +height: +(\d+)", printed)}
    distances = torch.cdist(torch.tensor(list(sizes)), fit.model.darknet.table)
    assert distances.amin(1).max() < 1
    assert len(sizes) > len(fit.model.darknet.table) / 2  # NMS may hide an anchor


def test_check_darknet_assigns_each_box_to_its_best_anchor(cfg):
    wh, model = generate_sizes(400), read_darknet_cfg(cfg(build_cfg(fine="1,2,3")))
    report = check_darknet(replace(as_boxes(wh), cls=torch.arange(400) % 2 * 7), model)
    ious, best = zip(*assign_boxes(wh, model.darknet))
    assert report.mean_iou == pytest.approx(fmean(ious), abs=1e-5)
    assert report.classes[7] == pytest.approx((200, fmean(ious[1::2])), abs=1e-5)
    assert report.unassigned.tolist() == [box for box, anchor in enumerate(best) if anchor == 0]
    for section, stride, mask in zip(report.sections, (32, 16), model.darknet.masks):
        assert section == (stride, mask, pytest.approx(fmean(anchor in mask for anchor in best)))
    assert not report.good
    assert "no section's mask" in report.fault


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        build_cfg(),
        build_cfg("0,1,2", "3,4,5"),
        build_cfg(fine="1,2,3"),
        build_cfg("4,5", "0,1,2,3"),
        build_region_cfg(),
    ],
    ids=["default", "coarse indices first", "overlapping", "uneven", "region"],
)
def test_fit_darknet_passes_the_check_and_is_idempotent(cfg, text):
    path, wh = cfg(text), generate_sizes(400, low=15, high=40)
    assert "would raise mean IoU" in check_darknet(wh[wh.prod(1) > 400], path).fault
    fit = fit_darknet(wh, path)
    write_darknet_cfg(path, fit.model)
    model = read_darknet_cfg(path)
    assert not fit.kept
    assert fit.after > fit.before + 0.05
    assert fit.after == pytest.approx(fmean(iou for iou, _ in assign_boxes(wh, model.darknet)), abs=1e-5)
    areas = model.anchors.prod(2)
    assert len(areas) == 1 or areas[1].max() <= areas[0].min()
    report, again = check_darknet(wh, path), fit_darknet(wh, path)
    assert report.good
    assert not len(report.unassigned)
    assert again.kept
    assert torch.equal(again.model.anchors, model.anchors)


def test_fit_darknet_assigns_no_box_to_an_unused_anchor(cfg):
    wh = generate_sizes(400, low=1, high=6)
    fit = fit_darknet(wh, cfg(build_cfg(fine="1,2,3")))
    assert all(iou > 0 for iou, _ in assign_boxes(wh, fit.model.darknet))


def test_fit_darknet_weights_the_search_but_not_the_scores(cfg):
    wh, path = generate_sizes(400), cfg(build_cfg())
    fit = fit_darknet(wh, path, weights=(wh.amax(1) < 30).float(), scales=(0.9, 1.1))
    assert not fit.kept
    assert fit.model.anchors[1].max() < 35
    assert fit.after == pytest.approx(fmean(iou for iou, _ in assign_boxes(wh, fit.model.darknet)), abs=1e-5)


def test_fit_darknet_rejects_other_models():
    with pytest.raises(ValueError, match="must be a darknet"):
        fit_darknet(generate_sizes(50), [FINE])


def write_darknet_dataset(directory, text, images="data/obj"):
    for name, row in ("train", "1 0.5 0.5 0.25 0.5"), ("test", "0 0.5 0.5 0.125 0.125"):
        write_image(directory / f"obj/{name}.jpg")
        write_file(directory / f"obj/{name}.txt", row)
        write_file(directory / f"{name}.txt", f"{images}/{name}.jpg\r\n")
    write_file(directory / "obj.names", "\ufeffcat\r\nhot dog \r\n\r\n")
    return write_file(directory / "obj.data", text)


@pytest.mark.parametrize(
    "directory, prefix, images",
    [
        ("darknet/data", "data/", "data/obj"),
        ("darknet/data/my set", "./data/my set/", "data/my set/obj"),
        ("darknet/data", "data\\", "data\\obj"),
        ("export", "data/", "data/obj"),
        ("moved", "/content/gone/", "obj"),
    ],
)
def test_load_boxes_reads_a_data_file(tmp_path, directory, prefix, images):
    text = (
        f"\ufefftrain  = {prefix}train.txt\r\n#valid=x\r\nvalid={prefix}test.txt # later\r\nnames = {prefix}obj.names"
    )
    path = write_darknet_dataset(tmp_path / directory, text, images)
    boxes = load_boxes(path, 416, stretch=True)
    assert (boxes.wh.tolist(), boxes.names) == ([[104, 208]], {0: "cat", 1: "hot dog"})
    for split in "val", "valid":
        assert load_boxes(path, 416, stretch=True, split=split).wh.tolist() == [[52, 52]]


def test_load_boxes_names_what_a_data_file_lacks(tmp_path, log):
    path = write_darknet_dataset(tmp_path / "data", "train = data/train.txt\nnames = gone.names\ntest = gone.txt\n")
    assert len(load_boxes(path)) == 1
    assert "without names" in log.text
    with pytest.raises(ValueError, match=r"no 'valid =' line.*it has train, names, test"):
        load_boxes(path, split="val")
    with pytest.raises(FileNotFoundError, match="test = gone"):
        load_boxes(path, split="test")
    os.remove(tmp_path / "data/obj/train.jpg")
    with pytest.raises(ValueError, match="lists no image that exists"):
        load_boxes(path)


def test_load_boxes_warns_of_an_ambiguous_image_list(tmp_path, log):
    path = write_darknet_dataset(tmp_path / "data", "train = train.txt\n")
    write_file(tmp_path / "train.txt", "data/obj/test.jpg")
    assert load_boxes(path).cls.tolist() == [1]
    assert "exists too" in log.text


def test_read_labels_reads_a_data_file_without_torch(tmp_path):
    path = write_darknet_dataset(tmp_path / "data", "train = data/train.txt\n")
    code = "import sys; from autoanchor_torch.datasets.dispatch import read_labels as read; read(sys.argv[1]); "
    assert run_python("-c", code + "print('torch' in sys.modules)", path).split()[-1] == "False"


@pytest.mark.slow
@pytest.mark.parametrize("text", [build_cfg(fine="1,2,3"), build_region_cfg()], ids=["yolo", "region"])
def test_commands_use_the_settings_of_a_cfg(cfg, text, tmp_path, run):
    sizes = generate_sizes(60, low=0.1, high=0.16)
    write_image(tmp_path / "images/a.jpg", (900, 100))
    write_file(tmp_path / "images/a.txt", "".join(f"0 .5 .5 {w} {h}\n" for w, h in sizes.tolist()))
    write_file(tmp_path / "train.txt", "images/a.jpg")
    words = write_file(tmp_path / "obj.data", "train = train.txt"), "--model", (path := cfg(text))
    assert "autoanchor fit" in run("check", *words, status=1).out
    printed = run("fit", *words, "--write").out
    assert printed == run("show", path).out
    assert printed.splitlines()[0].replace(" ", "") in path.read_text().replace(" ", "")
    result = json.loads(run("check", *words, "--format", "json").out)
    stretched = sizes * torch.tensor([416, 320])
    assert result["mean_iou"] == pytest.approx(
        fmean(iou for iou, _ in assign_boxes(stretched, read_darknet_cfg(path).darknet)), abs=1e-4
    )
    assert "bpr" not in result
    assert "BPR" not in run("sweep", *words, "-n", 2).out
    for option in "--thr 3", "--metric ratio", "-n 4":
        assert "is not for" in run("fit", *words, *option.split(), status=2).err


def test_show_copies_each_layer_to_the_row_of_its_stride(cfg, tmp_path, run):
    rows = "backbone: [[-1, 1, Conv, [8, 3, 16]], [-1, 1, Conv, [8, 3, 2]]]\nhead: [[[0, 1], 1, Detect, [nc, anchors]]]"
    model = write_file(tmp_path / "model.yaml", f"anchors: 3  # mine\n{rows}")
    run("show", cfg(build_cfg()), "--write", model)
    assert model.read_text() == f"anchors: [[10,14, 23,27, 37,58], [81,82, 135,169, 344,319]]  # mine\n{rows}"
    other = write_file(tmp_path / "other.yaml", "anchors: 3\n" + rows.replace("3, 16", "3, 8"))
    assert "strides [8, 16]" in run("show", model, "--write", other, status=2).err
    assert "placeholder" in run("show", other, "--format", "rknn", status=2).err


def test_fit_darknet_has_no_2_px_floor(cfg):
    wh = generate_sizes(200, low=30, high=300) * torch.tensor([0, 1]) + torch.tensor([1, 0])
    assert fit_darknet(wh, cfg(build_cfg())).after > 0.85


def test_fit_darknet_keeps_small_anchors_off_a_coarse_section_and_check_agrees(cfg):
    wh, path = generate_sizes(200, low=7, high=18), cfg(build_cfg())
    fit = fit_darknet(wh, path)
    assert fit.model.anchors[0].min() >= 2 * 32
    assert check_darknet(wh, path).refit_iou == pytest.approx(fit.after, abs=0.01)
    write_anchors(path, fit.model)
    assert check_darknet(wh, path).good


def test_fit_maximizes_iou_for_the_darknet_format(tmp_path, run):
    data = write_dataset(tmp_path, generate_sizes(200, low=6, high=30))
    printed = run("fit", data, "--format", "darknet").out
    assert printed == run("fit", data, "--format", "darknet", "--metric", "iou").out
    assert len(set(printed.splitlines()[0].removeprefix("anchors = ").split(", "))) == 9


def test_fit_rejects_writing_anchors_for_another_size_than_the_cfgs(cfg, tmp_path, run):
    data, path = write_dataset(tmp_path, generate_sizes(50, low=20, high=40)), cfg(build_cfg())
    printed = run("fit", data, "--model", path, "--img-size", 832, "--write", status=2)
    assert re.search("832x832.*416x320", printed.err)
    with pytest.raises(ValueError, match="832x832"):
        write_anchors(path, fit_darknet(load_boxes(data, 832), path).model)
    assert path.read_text() == build_cfg()


@pytest.mark.parametrize("side, expected", [(98, True), (97, False)])
def test_check_darknet_fails_from_a_gain_of_0_05(cfg, side, expected):
    assert check_darknet([[side, side]] * 9, cfg(NET + 5 * HALVE + build_head("0", "100,100"))).good == expected


@pytest.mark.parametrize("count, expected", [(19, True), (20, False)])
def test_check_darknet_fails_from_2_percent_unassigned(cfg, count, expected):
    path = cfg(NET + 5 * HALVE + build_head("1", "9,9, 100,100"))
    assert check_darknet([[100, 100]] * (1000 - count) + [[9, 9]] * count, path).good == expected
