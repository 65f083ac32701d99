"""yolov5's validation in two parts: inference on the training device, then NMS and mAP in a worker process.

The second part synchronizes many times for each image, so on a GPU it would take as long as a short run.
"""

import tempfile
from pathlib import Path
from unittest import mock

import torch
import torchvision
from torch.nn.utils.rnn import pad_sequence

BATCH_SIZE = 32
MIN_CONFIDENCE, MAX_DETECTIONS = 0.001, 300  # yolov5's defaults


def load_batches(dataset):
    """Return the batches (images, targets, paths, shapes) of yolov5's validation `dataset`."""
    indices = torch.arange(len(dataset)).split(BATCH_SIZE)
    return [dataset.collate_fn([dataset[index] for index in batch.tolist()]) for batch in indices]


@torch.inference_mode()
def predict_candidates(model, image_batches):
    """For each batch of uint8 images, return the predictions above MIN_CONFIDENCE and their count for each image."""
    predictions = [model(images / 255)[0] for images in image_batches]
    masks = [batch[..., 4] > MIN_CONFIDENCE for batch in predictions]
    return [(batch[mask].cpu().numpy(), mask.sum(1).tolist()) for batch, mask in zip(predictions, masks)]


class RecordedModel(torch.nn.Module):
    """Returns the next batch of `candidates`, from `predict_candidates`, at each call."""

    def __init__(self, candidates, class_names):
        super().__init__()
        self.candidates = iter(candidates)
        self.names = class_names
        self.device_marker = torch.nn.Parameter(torch.empty(0))  # val.run reads the device of the first parameter

    def forward(self, images, augment):
        rows, counts = next(self.candidates)
        return pad_sequence(torch.from_numpy(rows).split(counts), batch_first=True)


def run_prefix_nms(boxes, scores, iou_threshold, nms=torchvision.ops.nms):
    """NMS of boxes in descending order of score, which stops once the first MAX_DETECTIONS results are known."""
    count = 4 * MAX_DETECTIONS
    while len(kept := nms(boxes[:count], scores[:count], iou_threshold)) < MAX_DETECTIONS and count < len(boxes):
        count *= 2
    return kept


def compute_map(candidates, batches, class_names):
    """Return the mAP columns from yolov5's val.run, for the `candidates` of the images of `batches`."""
    from yolov5 import val

    # val.run reads only the height and width of the images, and scales the targets in place.
    batches = [(images[:, :0], targets.clone(), *rest) for images, targets, *rest in batches]
    data = {"nc": len(class_names), "names": class_names}
    model = RecordedModel(candidates, class_names)
    with tempfile.TemporaryDirectory() as directory, mock.patch("torchvision.ops.nms", run_prefix_nms):
        metrics = val.run(data, model=model, dataloader=batches, plots=False, save_dir=Path(directory))[0]
    return {"map50": round(float(metrics[2]), 5), "map50_95": round(float(metrics[3]), 5)}
