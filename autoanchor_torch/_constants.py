"""Constants that the argument parser needs before torch is imported."""

from __future__ import annotations

ANCHOR_FORMATS = ("yaml", "json", "darknet", "c", "rknn", "hailo", "depthai", "depthai3", "mmyolo")
DATA_FORMATS = ("yolo", "yolo-boxes", "yolo-polygons", "coco", "voc")

MIN_BPR = 0.98
"""The best possible recall that anchors must exceed by default, as in yolov5."""

MULTI_SCALE_FACTORS = 0.5, 1.5
"""The minimum and maximum factor by which the trainer's --multi-scale resizes a batch."""

# Starting CUDA and loading its kernels takes as long as the CPU needs for about ten million boxes, and the evaluation
# of a refit stays on the host.
MIN_BOXES_FOR_CUDA = 20_000_000
