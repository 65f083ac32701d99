"""Pascal VOC files and image sets."""

import pytest

from autoanchor_torch import load_boxes
from tests.dataset_fixtures import SIZES, assert_sizes, format_voc
from tests.helpers import write_file, write_image


def test_load_boxes_reads_voc_and_reports_invalid_files(tmp_path):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
    write_file(tmp_path / "Annotations/a.xml", format_voc("zebra", (1.5, 4, 65.5, 100), extra=part))
    write_file(
        tmp_path / "Annotations/b.XML", format_voc("ant", (0, 0, 160, 30), (0, 0), "<path>数据</path>").encode("gbk")
    )
    write_image(tmp_path / "JPEGImages/b.jpg", (320, 240))
    no_image = write_file(tmp_path / "Annotations/c.xml", format_voc("ant", (0, 0, 9, 9), (0, 0)))
    malformed = write_file(tmp_path / "Annotations/d.xml", "<annotation>")
    boxes = load_boxes(tmp_path)
    assert_sizes(boxes, SIZES)
    assert (boxes.cls.tolist(), boxes.names) == ([1, 0], {0: "ant", 1: "zebra"})
    assert [problem.file for problem in boxes.problems] == [str(no_image), str(malformed)]


def test_load_boxes_selects_annotations_by_image_set(tmp_path, caplog):
    for year, name, side in (2007, "a", 10), (2007, "b c", 20), (2007, "d", 30), (2012, "a", 40):
        write_file(tmp_path / f"VOC{year}/Annotations/{name}.xml", format_voc("cat", (0, 0, side, side)))
    for year, split, content in (2007, "train", "a\r\nb c\r\nmissing\r\n"), (2007, "val", "d.jpg"), (2012, "val", "a"):
        write_file(tmp_path / f"VOC{year}/ImageSets/Main/{split}.txt", content)

    def load_widths(directory, split="train"):
        return load_boxes(tmp_path / directory, split=split).wh[:, 0].round().tolist()

    assert (load_widths(""), load_widths("", "val"), load_widths("VOC2007", "val")) == ([10, 20], [30, 40], [30])
    assert (load_widths("VOC2007/Annotations"), load_widths("VOC2012")) == ([10, 20, 30], [40])
    assert "train.txt:3: 'missing' has no annotation file" in caplog.text
    with pytest.raises(ValueError, match=r"no test\.txt, only train, val"):
        load_widths("", "test")


@pytest.mark.parametrize(
    "declared, encoding, name",
    [
        ("GBK", "gbk", "猫咪"),
        ("Shift_JIS", "sjis", "表札"),
        ("windows-1252", "cp1252", "café"),
        ("utf-16", "utf-8", "猫"),
    ],
)
def test_load_boxes_decodes_xml_in_its_declared_encoding(tmp_path, declared, encoding, name):
    text = f"<?xml version='1.0' encoding='{declared}'?>" + format_voc(name, (1, 1, 9, 9))
    assert load_boxes(write_file(tmp_path / "a.xml", text.encode(encoding))).names == {0: name}


def test_load_boxes_warns_of_a_name_in_an_undeclared_encoding(tmp_path, caplog):
    assert len(load_boxes(write_file(tmp_path / "a.xml", format_voc("数据", (1, 1, 9, 9)).encode("gbk")))) == 1
    assert "is not in UTF-8" in caplog.text


def test_load_boxes_rejects_xml_entities(tmp_path):
    with pytest.raises(ValueError, match="entities"):
        load_boxes(write_file(tmp_path / "a.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotation/>'))


def test_load_boxes_reads_equivalent_spellings_of_a_name_as_one_class(tmp_path):
    for index, name in enumerate(["caf\xe9", "cafe\u0301", " caf\xe9\n"]):
        write_file(tmp_path / f"{index}.xml", format_voc(name, (1, 1, 9, 9)))
    assert load_boxes(tmp_path).names == {0: "caf\xe9"}
