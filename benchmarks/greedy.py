"""A slow, plain search for a few dozen boxes, which shares no code with the package's."""

import numpy as np


def generate_boxes(count, seed):
    return np.exp(np.random.default_rng(seed).uniform(np.log(2), np.log(640), (count, 2)))


def compute_best_value(wh, n):
    """Fitness + BPR of `n` anchors, chosen greedily and then swapped until no swap gains.

    The candidates are the boxes, and the nearest point to each box that matches each other one.
    """
    candidates = np.clip(wh[:, None], wh / 3.99, wh * 3.99).reshape(-1, 1, 2)
    scores = np.minimum(wh / candidates, candidates / wh).min(2)
    box_values = (scores > 0.25) * (1 + scores) / len(wh)
    chosen, value = np.zeros((n, len(wh))), -1
    while chosen.max(0).sum() > value + 1e-9:
        value = chosen.max(0).sum()
        for index in range(n):
            chosen[index] = 0
            chosen[index] = box_values[np.maximum(box_values, chosen.max(0)).sum(1).argmax()]
    return value
