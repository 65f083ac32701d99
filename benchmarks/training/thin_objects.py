"""Generate a YOLO dataset of thin bars that COCO's anchors do not match.

python -m benchmarks.training.thin_objects DIR
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

IMAGE_SIZE = 128


def write_dataset(root: Path, train: int = 320, val: int = 160, seed: int = 0) -> Path:
    """Write images and labels under `root`, and return the data.yaml. Class 0 is a bright bar, class 1 a dark one."""
    rng = np.random.default_rng(seed)
    for split, count in ("train", train), ("val", val):
        for subdirectory in "images", "labels":
            (root / subdirectory / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels, rows = rng.normal(128, 20, (IMAGE_SIZE, IMAGE_SIZE)), []
            for _ in range(rng.integers(2, 5)):
                w, h = rng.permutation([rng.integers(20, 100), rng.integers(4, 9)])
                x, y, dark = rng.integers(IMAGE_SIZE - w), rng.integers(IMAGE_SIZE - h), rng.integers(2)
                pixels[y : y + h, x : x + w] += -80 if dark else 80
                rows.append(
                    f"{dark} {(x + w / 2) / IMAGE_SIZE} {(y + h / 2) / IMAGE_SIZE} {w / IMAGE_SIZE} {h / IMAGE_SIZE}\n"
                )
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"images/{split}/{index}.jpg")
            (root / f"labels/{split}/{index}.txt").write_text("".join(rows))
    data = root / "data.yaml"
    data.write_text(
        f"train: {root.resolve()}/images/train\nval: {root.resolve()}/images/val\nnc: 2\nnames: [bright, dark]\n"
    )
    return data


if __name__ == "__main__":
    print(write_dataset(Path(sys.argv[1])))
