"""Annotations and assertions that the dataset tests share."""

import json
import logging

import numpy as np

ROWS = "0 0.5 0.5 0.1 0.2\n1 0.25 0.25 0.5 0.125\n"
SIZES = [[64, 96], [320, 60]]  # of ROWS in a 640x480 image, at 640 px


def assert_sizes(boxes, expected):
    np.testing.assert_allclose(boxes.wh.numpy(), expected, rtol=1e-4)


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def format_voc(name, corners, size=(640, 480), extra=""):
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners))
    return (
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>"
        f"<object>{extra}<name>{name}</name><bndbox>{box}</bndbox></object></annotation>"
    )


def format_coco(*bboxes, file_name="a.jpg"):
    images = [{"id": 1, "width": 640, "height": 480, "file_name": file_name}]
    return json.dumps({"images": images, "annotations": [{"image_id": 1, "bbox": bbox} for bbox in bboxes]})
