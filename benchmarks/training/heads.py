"""yolov5n with its stock head, or with a layer of stride 4 (P2) added in one of two ways."""

import yaml

from benchmarks.training import stock_run

HEADS = ("stock", "p2", "p2-appended")
INITIAL_P2_ANCHORS = [5, 6, 8, 15, 16, 11]  # half the size of those of stride 8
BACKBONE_P2_ROW, HEAD_P3_ROW = 2, 17


def build_model_config(head):
    """Return the model's YAML as a dict.

    "p2" has the rows of yolov5-p2.yaml. Pretrained weights are loaded by row number, so it loses those of rows 18 to
    23. "p2-appended" adds its rows just before Detect, and loses none.
    """
    path = stock_run.get_model_config_path()
    config = yaml.safe_load(path.read_bytes())
    if head == "stock":
        return config
    config["anchors"].insert(0, INITIAL_P2_ANCHORS)
    if head == "p2":
        config["head"] = yaml.safe_load((path.parent / "hub/yolov5-p2.yaml").read_bytes())["head"]
        return config
    detect = config["head"].pop()
    config["head"] += [
        [HEAD_P3_ROW, 1, "Conv", [128, 1, 1]],
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, BACKBONE_P2_ROW], 1, "Concat", [1]],
        [-1, 1, "C3", [128, False]],
    ]
    detect[0].insert(0, len(config["backbone"]) + len(config["head"]) - 1)
    config["head"].append(detect)
    return config
