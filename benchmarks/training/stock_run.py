"""One run of the training benchmark: PyPI's yolov5 7.0.14, offline, with the anchors of one arm."""

import csv
import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import yaml

from benchmarks import hosts

BATCH_SIZE = 16
# Short runs from scratch converge much faster with these, under AdamW, than with the stock schedule.
FROM_SCRATCH_HYP = {"lr0": 0.003, "hsv_h": 0.0, "hsv_s": 0.0, "hsv_v": 0.0, "scale": 0.2}
# Changes for which train.py has no option.
SOURCE_PATCHES = {
    "nbs = 64": f"nbs = {BATCH_SIZE}",  # no gradient accumulation
    "maps = np.zeros": "maps = map50s = np.zeros",  # with noval it reads map50s before setting it
    "if f is best:": "if False:",  # one validation is enough
    "pred = model(imgs)": "pred = forward(model, imgs)",
}


def get_model_config_path():
    return hosts.require_yolov5() / "yolov5/models/yolov5n.yaml"


def read_stock_hyp():
    return yaml.safe_load((hosts.require_yolov5() / "yolov5/data/hyps/hyp.scratch-low.yaml").read_bytes())


def read_state_dict(npz_path):
    import numpy as np
    import torch

    with np.load(npz_path) as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def disable_nms_timeout():
    """yolov5's NMS drops the rest of a batch after a timeout, which would make mAP depend on the machine's load."""
    sys.modules["yolov5.utils.general"].time = SimpleNamespace(time=lambda: 0.0)


def set_anchors(arm, seed, dataset, model, thr, imgsz):
    """Write the anchors of `arm` into `model`, and return the columns that describe them."""
    import numpy as np
    import torch
    from yolov5.utils.autoanchor import kmean_anchors

    import autoanchor_torch

    head = model.model[-1]
    stride = head.stride.view(-1, 1, 1).to(head.anchors)
    states = random.getstate(), np.random.get_state()
    anchor_count, boxes = head.anchors.numel() // 2, autoanchor_torch.load_boxes(dataset, imgsz)

    def write_anchors(anchors):
        head.anchors[:] = torch.as_tensor(anchors).to(head.anchors).view_as(head.anchors) / stride

    if arm == "yolov5":
        write_anchors(kmean_anchors(dataset, n=anchor_count, img_size=imgsz, thr=thr, verbose=False))
    elif arm in ("ours", "plain"):
        autoanchor_torch.check_anchors(dataset, model, thr, imgsz, force=True, seed=seed, plain=arm == "plain")
    elif isinstance(arm, Path):
        write_anchors(autoanchor_torch.read_anchors(arm).anchors)
    random.setstate(states[0])  # every arm of a seed uses the same augmentation
    np.random.set_state(states[1])

    anchors = (head.anchors * stride).view(-1, 2).cpu()
    report = autoanchor_torch.check_fit(boxes, model, thr)
    row = {name: round(getattr(report.overall, name), 5) for name in ("fitness", "bpr", "aat")}
    row["resolved"] = round(report.resolved, 5)
    return {**row, "anchors": " ".join(f"{w:.1f}x{h:.1f}" for w, h in anchors.tolist())}


def find_split_path(data_path, root, entry):
    """Search for `root`/`entry` from an enclosing yolov5 clone, next to `data_path`, and in the current directory."""
    root, entry = (os.path.expanduser(text.replace("\\", "/")) for text in (root, entry))
    clones = [directory for directory in data_path.parents if (directory / "utils/autoanchor.py").is_file()]
    for base in *clones[:1], data_path.parent, data_path.parent.parent, Path.cwd():
        for variant in entry, entry.removeprefix("../"):  # Roboflow writes ../train/images for train/images
            if os.path.exists(path := os.path.abspath(base / root / variant)):
                return path
    raise FileNotFoundError(f"{data_path}: {entry!r} was not found under path: {root!r}")


def read_data_yaml(path):
    """Return the splits as absolute paths, and the class names. `download` is omitted: yolov5 would execute it."""
    data = yaml.safe_load(path.read_bytes())
    if missing_keys := [key for key in ("train", "val", "names") if not data.get(key)]:
        raise ValueError(f"{path} has no value for {', '.join(missing_keys)}")
    result = {"names": data["names"]}
    for split in "train", "val":
        entries = data[split] if isinstance(data[split], list) else [data[split]]
        result[split] = [find_split_path(path, str(data.get("path") or ""), str(entry)) for entry in entries]
    return result


def prepare_initial_weights(weights, config, work_directory):
    """Return the trainer's options for `weights`: None, a checkpoint, or yolov5n's state dict as .npz."""
    import torch
    from yolov5.models.yolo import Model

    if weights is None:
        return {"cfg": config, "weights": "", "optimizer": "AdamW"}
    if weights.suffix == ".npz":
        model = Model(config)
        model.load_state_dict(read_state_dict(weights))
        torch.save({"model": model}, weights := work_directory / "start.pt")
    return {"weights": str(weights), "optimizer": "SGD"}


def run_bfloat16_forward(model, images):
    """Run a training forward pass with all but the head in bfloat16, as a GPU trains in half precision."""
    import torch

    *layers, head = model.model
    outputs = []
    with torch.autocast("cpu", torch.bfloat16):
        for layer in layers:
            last = outputs[-1] if outputs else images.contiguous(memory_format=torch.channels_last)
            outputs.append(layer(last if layer.f == -1 else [outputs[index] for index in layer.f]))
    return head([outputs[index].float() for index in head.f])


def register_channels_last_hook(module, inputs, output):
    import torch

    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))


def convert_to_channels_last(model):
    """Use the faster channels-last memory format for weights and gradients. The arithmetic is unchanged."""
    import torch

    model.to(memory_format=torch.channels_last)
    for module in model.modules():
        if isinstance(module, torch.nn.SiLU):
            module.inplace = False
            module.register_forward_hook(register_channels_last_hook)


def run_training(args, arm, seed, work_directory):
    """Run train.py in this process, which it modifies, and write the result to row.json in `work_directory`."""
    with open(work_directory / "train.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    package = hosts.use_yolov5(work_directory)
    import torch

    (work_directory / "data.yaml").write_text(yaml.safe_dump(read_data_yaml(args.data)))
    overrides = yaml.safe_load(args.hyp.read_bytes()) if args.hyp else {} if args.weights else FROM_SCRATCH_HYP
    (work_directory / "hyp.yaml").write_text(yaml.safe_dump({**read_stock_hyp(), **overrides}))

    script = package / "train.py"
    trainer, source = {"__name__": "train", "__file__": str(script)}, script.read_text("utf-8")
    for old, new in SOURCE_PATCHES.items():
        source = source.replace(old, new)
    exec(compile(source, script, "exec"), trainer)
    disable_nms_timeout()
    row = {"device": f"{args.device} bfloat16" if args.bfloat16 else args.device}

    def replace_anchors(dataset, model, thr, imgsz):
        row.update(set_anchors(arm, seed, dataset, model, thr, imgsz))
        convert_to_channels_last(model)
        if args.bfloat16:  # one CPU thread is deterministic without this mode, which fills every new tensor
            torch.use_deterministic_algorithms(False)

    trainer.update(
        check_anchors=replace_anchors, forward=run_bfloat16_forward if args.bfloat16 else torch.nn.Module.__call__
    )
    torch.set_num_threads(args.threads)
    sys.argv[1:] = []
    trainer["run"](
        **prepare_initial_weights(args.weights, str(get_model_config_path()), work_directory),
        data=str(work_directory / "data.yaml"),
        hyp=str(work_directory / "hyp.yaml"),
        imgsz=args.img,
        epochs=args.epochs,
        batch_size=BATCH_SIZE,
        seed=seed,
        device=args.device,
        workers=0,
        cache="ram",
        noval=True,
        nosave=True,
        noplots=True,
        project=str(work_directory),
        name="run",
    )
    with open(work_directory / "run/results.csv") as results:
        last = list(csv.DictReader(results, skipinitialspace=True))[-1]
    row.update(map50=float(last["metrics/mAP_0.5"]), map50_95=float(last["metrics/mAP_0.5:0.95"]))
    (work_directory / "row.json").write_text(json.dumps(row))
