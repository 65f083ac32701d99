"""torch datasets in torchvision's detection layout."""

import itertools
import math
import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from autoanchor_torch import _logging, load_boxes
from autoanchor_torch.datasets.boxes import as_boxes
from tests.dataset_fixtures import SIZES, assert_sizes, format_voc
from tests.helpers import write_file, write_image

IMAGE = Image.new("RGB", (320, 240))
CORNERS = [[10.0, 20, 42, 68], [0, 0, 160, 30]]  # SIZES, in IMAGE
TARGET = {"boxes": torch.tensor(CORNERS), "labels": torch.tensor([3, 1])}


class ListDataset(Dataset):
    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class StreamDataset(IterableDataset):
    def __iter__(self):
        yield IMAGE, TARGET


class TrainerDataset(Dataset):
    """Image i has `SIZES` with the classes i and i + 1."""

    def __init__(self, count):
        self.labels = [np.array([[i, 0.5, 0.5, 0.1, 0.2], [i + 1, 0.9, 0.5, 0.5, 0.125]], "f") for i in range(count)]
        self.shapes = np.tile(IMAGE.size, (count, 1))
        self.label_files = [f"{index}.txt" for index in range(count)]
        self.segments = [[np.ones((3, 2))] * 2] * count

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        raise AssertionError("a trainer's items are augmented")


@pytest.fixture
def stack():
    if not hasattr(data, "StackDataset"):
        pytest.skip("this torch has no StackDataset")
    return data.StackDataset


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision", "0.16")


@pytest.mark.parametrize(
    "image",
    [IMAGE, torch.empty(3, 240, 320), torch.empty(240, 320), torch.empty(8, 240, 320), np.empty((240, 320, 4))],
    ids=["Pillow", "CHW", "HW", "multispectral", "HWC"],
)
def test_load_boxes_reads_the_size_of_every_image_type(image):
    boxes = load_boxes(ListDataset((image, TARGET)))
    assert_sizes(boxes, SIZES)
    assert (boxes.cls.tolist(), boxes.centres[0].tolist(), boxes.get_image_path(0)) == ([3, 1], [52, 88], None)


@pytest.mark.parametrize("corners", [CORNERS, np.array(CORNERS, np.int32), torch.tensor(CORNERS, requires_grad=True)])
def test_load_boxes_accepts_any_array_type_no_labels_and_extra_fields(corners):
    boxes = load_boxes(ListDataset((IMAGE, {"boxes": corners}, "image id")))
    assert_sizes(boxes, SIZES)
    assert boxes.cls.tolist() == [0, 0]


@pytest.mark.parametrize("target", [{"boxes": torch.empty(0, 4), "labels": []}, {"boxes": []}, {"image_id": 7}, {}])
def test_load_boxes_treats_a_target_without_boxes_as_a_background(target):
    boxes = load_boxes(ListDataset((IMAGE, target), (IMAGE, TARGET)))
    assert (len(boxes), boxes.source(1)) == (2, ("image 1", 2))
    for empty in ListDataset((IMAGE, target)), ListDataset():
        assert len(as_boxes(empty, allow_empty=True)) == 0
        with pytest.raises(ValueError, match="no boxes"):
            load_boxes(empty)


def test_as_boxes_reads_subsets_concatenations_and_iterable_datasets():
    dataset = ListDataset((IMAGE, {"boxes": [[0, 0, 5, 5]]}), (IMAGE, TARGET))
    assert_sizes(as_boxes(ConcatDataset([Subset(dataset, [1]), dataset])), [*SIZES, [10, 10], *SIZES])
    assert_sizes(as_boxes(StreamDataset(), 320), np.divide(SIZES, 2))


@pytest.mark.parametrize("create", [np.empty, torch.empty])
@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("height, width, band_count", [(300, 400, 8), (600, 200, 13), (64, 64, 200), (145, 145, 200)])
@pytest.mark.parametrize("corners", [[1, 2, 5, 6], [10, 20, 60, 50]])
def test_load_boxes_finds_the_band_axis(create, is_channels_last, height, width, band_count, corners):
    image = create((height, width, band_count) if is_channels_last else (band_count, height, width))
    assert load_boxes(ListDataset((image, {"boxes": [corners]}))).shapes.tolist() == [[width, height]]


def test_load_boxes_raises_if_neither_shape_nor_boxes_identify_the_band_axis():
    image = np.empty((400, 200, 150))
    assert load_boxes(ListDataset((image, {"boxes": [[0, 300, 9, 390]]}))).shapes.tolist() == [[200, 400]]
    with pytest.raises(ValueError, match=r"\(400, 200, 150\) may be \(C, H, W\) or \(H, W, C\)"):
        load_boxes(ListDataset((image, {"boxes": [[0, 0, 9, 9]]})))


@pytest.mark.parametrize(
    "item",
    [
        {"image": IMAGE, **TARGET},
        {"masks": torch.empty(2, 9, 9), "img": torch.empty(3, 240, 320), **TARGET},
        {"x": IMAGE, "y": TARGET},
        (TARGET, IMAGE),
        (IMAGE, {"image": np.empty((9, 9)), "original": {"boxes": []}, **TARGET}, {"boxes": []}),
        (IMAGE, {"masks": torch.empty(2, 9, 9), "instances": TARGET}),
        (IMAGE, TARGET["boxes"], TARGET["labels"]),
        (IMAGE, (TARGET["boxes"], TARGET["labels"])),
        (IMAGE, namedtuple("Target", TARGET)(**TARGET)),
        ((IMAGE, TARGET), 0.5),
        [(IMAGE, TARGET), (IMAGE, None)],
    ],
)
def test_load_boxes_finds_the_boxes_in_any_nesting(item):
    boxes = load_boxes(ListDataset(item))
    assert_sizes(boxes, SIZES)
    assert boxes.cls.tolist() == [3, 1]


@pytest.mark.parametrize("padding", [0, -1])
def test_load_boxes_reads_a_padded_tensor_dataset(padding):
    corners = torch.full((2, 5, 4), float(padding))
    corners[1, :2] = TARGET["boxes"]
    boxes = load_boxes(TensorDataset(torch.empty(2, 3, 240, 320), corners, torch.arange(10).view(2, 5)))
    assert_sizes(boxes, SIZES)
    assert (boxes.cls.tolist(), boxes.problems) == ([5, 6], [])


def test_as_boxes_reads_datasets_without_a_length_or_a_base_class():
    assert_sizes(as_boxes(ChainDataset([StreamDataset(), StreamDataset()])), SIZES * 2)
    plain_class = type("Plain", (), {"__len__": lambda self: 1, "__getitem__": lambda self, index: (IMAGE, TARGET)})
    assert_sizes(as_boxes(plain_class()), SIZES)


def test_load_boxes_reads_stacked_datasets(stack):
    complete = ListDataset((IMAGE, TARGET))
    assert_sizes(load_boxes(stack([IMAGE], [TARGET])), SIZES)
    assert_sizes(load_boxes(stack(images=[IMAGE], targets=[TARGET])), SIZES)
    assert_sizes(load_boxes(stack(complete, complete)), SIZES * 2)
    assert_sizes(load_boxes(stack(image=[IMAGE] * 2, labels=TrainerDataset(2))), SIZES * 2)
    assert_sizes(load_boxes(stack(TrainerDataset(2), TrainerDataset(2))), SIZES * 4)


@pytest.mark.parametrize("convert", [load_boxes, as_boxes])
def test_compositions_of_trainer_datasets_select_their_labels_without_loading_items(convert):
    first, second = TrainerDataset(3), TrainerDataset(5)
    concatenation = ConcatDataset([first, Subset(second, torch.tensor([4, 3]))])
    boxes = convert(Subset(concatenation, [2, -1, 3]))
    assert torch.equal(boxes.wh, load_boxes(first).wh)
    assert (boxes.cls.tolist(), boxes.source(2)) == ([2, 3, 3, 4, 4, 5], ("3.txt", 1))
    assert boxes.has_polygons
    assert boxes.source_dataset is first is concatenation.datasets[0]
    for part in data.random_split(second, [2, 3], torch.Generator().manual_seed(0)):
        assert convert(part).cls[::2].tolist() == part.indices


def test_load_boxes_reads_a_trainer_dataset_concatenated_with_a_torch_dataset():
    trainer_dataset = TrainerDataset(1)
    trainer_dataset.labels[0][:, 1] = 0.5
    boxes = load_boxes(trainer_dataset + ListDataset((IMAGE, TARGET)))
    assert_sizes(boxes, SIZES * 2)
    assert (boxes.cls.tolist(), boxes.source_dataset) == ([0, 1, 3, 1], None)


def test_load_boxes_skips_the_crowd_regions_of_a_target():
    boxes = load_boxes(ListDataset((IMAGE, {**TARGET, "iscrowd": torch.tensor([1, 0])})))
    assert_sizes(boxes, SIZES[1:])
    assert boxes.source(0) == ("image 0", 2)
    with pytest.raises(ValueError, match="2 of 2 annotations have iscrowd=1"):
        load_boxes(ListDataset((IMAGE, {**TARGET, "iscrowd": [1, 1]})))


def test_load_boxes_finds_bounding_boxes_by_type(torchvision):
    from torchvision import tv_tensors

    corners = tv_tensors.BoundingBoxes(CORNERS, format="XYXY", canvas_size=(240, 320))
    for target in corners, {"bbox": corners, "blur": torch.ones(2)}, (corners, 7), {"boxes": corners, "head": corners}:
        assert_sizes(load_boxes(ListDataset((IMAGE, target))), SIZES)
    with pytest.raises(ValueError, match=r"boxes under \['body', 'head'\]"):
        load_boxes(ListDataset((IMAGE, {"body": corners, "head": corners})))


def test_load_boxes_clips_boxes_and_skips_invalid_ones():
    corners = [[-40, 0, 160, 30], [9, 9, 5, 5], [0, 0, math.nan, 5], CORNERS[0]]
    boxes = load_boxes(ListDataset((IMAGE, {"boxes": corners})))
    assert_sizes(boxes, SIZES[::-1])
    assert [problem[:2] for problem in boxes.problems] == [("image 0", 2), ("image 0", 3)]


@pytest.mark.parametrize("corners, message", [([0.1, 0.1, 0.5, 0.5], "normalized"), ([100, 100, 20, 20], "xyxy")])
def test_load_boxes_raises_for_normalized_or_xywh_boxes(corners, message):
    with pytest.raises(ValueError, match=message):
        load_boxes(ListDataset((IMAGE, {"boxes": [corners]})))


@pytest.mark.parametrize(
    "item",
    [
        TARGET,
        IMAGE,
        ("a.jpg", {"keypoints": torch.ones(2, 17, 3), **TARGET}),
        (IMAGE, 3),
        (IMAGE, [{"bbox": [1, 1, 9, 9]}]),
        (IMAGE, {"bboxes": CORNERS}),
        (IMAGE, {"boxes": CORNERS[0]}),
        (IMAGE, {"boxes": None}),
        (IMAGE, {"boxes": CORNERS, "labels": ["cat", "dog"]}),
        (IMAGE, {"boxes": CORNERS, "labels": [1]}),
        (IMAGE, {"boxes": CORNERS, "labels": [0.5, 1]}),
        ("a.jpg", TARGET),
    ],
)
def test_load_boxes_names_the_index_and_layout_for_an_unsupported_item(item):
    with pytest.raises(ValueError, match=r'dataset\[1\]: .*\(image, \{"boxes"'):
        load_boxes(ListDataset((IMAGE, TARGET), item))


def test_load_boxes_names_the_remedy_for_a_data_loader():
    with pytest.raises(TypeError, match="`dataset` attribute"):
        load_boxes(DataLoader(StreamDataset()))


def test_load_boxes_shows_progress_on_a_slow_dataset(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(_logging, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    assert len(load_boxes(ListDataset(*[(IMAGE, TARGET)] * 5))) == 10
    assert "/5" in capsys.readouterr().err


@pytest.mark.parametrize("box_format", ["XYXY", "XYWH", "CXCYWH", "XYWHR", "CXCYWHR", "XYXYXYXY"])
def test_load_boxes_converts_every_bounding_box_format(torchvision, box_format):
    from torchvision import tv_tensors

    if not hasattr(tv_tensors.BoundingBoxFormat, box_format):
        pytest.skip("this torchvision has no rotated boxes")
    values = {
        "XYXY": [100, 100, 132, 148],
        "XYWH": [100, 100, 32, 48],
        "CXCYWH": [116, 124, 32, 48],
        "XYWHR": [100, 148, 48, 32, 90],
        "CXCYWHR": [116, 124, 48, 32, 90],
        "XYXYXYXY": [116, 100, 132, 124, 116, 148, 100, 124],
    }[box_format]
    corners = tv_tensors.BoundingBoxes(torch.tensor([values]).float(), format=box_format, canvas_size=(240, 320))
    boxes = load_boxes(ListDataset((torch.empty(3, 9, 9), {"boxes": corners})))  # canvas_size has precedence
    assert_sizes(boxes, SIZES[:1])
    np.testing.assert_allclose(boxes.centres, [[232, 248]], rtol=1e-5)


def test_load_boxes_reads_wrapped_voc_detection_like_its_files(torchvision, tmp_path):
    from torchvision.transforms import v2

    root = tmp_path / "VOCdevkit/VOC2012"
    for stem, name, corners in zip("ab", ("bicycle", "aeroplane"), np.array(CORNERS, int)):
        write_file(root / f"Annotations/{stem}.xml", format_voc(name, corners, IMAGE.size))
        write_image(root / f"JPEGImages/{stem}.jpg", IMAGE.size)
    write_file(root / "ImageSets/Main/train.txt", "a\nb\n")
    for transforms in None, v2.Compose([v2.ToImage(), v2.Resize((480, 640))]):
        dataset = torchvision.datasets.VOCDetection(str(tmp_path), transforms=transforms)
        boxes = load_boxes(torchvision.datasets.wrap_dataset_for_transforms_v2(dataset))
        assert_sizes(boxes, load_boxes(root).wh)
        assert boxes.cls.tolist() == [2, 1]
    with pytest.raises(ValueError, match="wrap_dataset_for_transforms_v2"):
        load_boxes(dataset)
