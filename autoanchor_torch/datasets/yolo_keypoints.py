"""Distinguishing YOLO rows of a box and keypoints from polygons, which can have the same length."""

from __future__ import annotations

import numpy as np

_FACE_COLUMN_COUNT = 15
_MAX_SAMPLED_ROWS = 1000
_MAX_SAMPLED_VERTICES = 32


@np.errstate(invalid="ignore", over="ignore")
def detect_keypoints(table: np.ndarray, is_majority_length: bool) -> bool | None:
    """Return True if rows of one length are a box and keypoints, False if they are not, and None if it is ambiguous.

    `is_majority_length` is True if most rows of over 6 columns have this length, as poses do and polygons rarely do.
    """
    column_count = table.shape[1]
    if column_count >= 8 and column_count % 3 == 2:
        visibility = table[:, 7::3]  # a polygon has no value of 2, and always an odd column count
        if np.isin(visibility, (0, 1, 2)).all() and (column_count % 2 == 0 or (visibility == 2).any()):
            return True
    if not is_majority_length or column_count < 11:
        return False
    table = table[:: 1 + len(table) // _MAX_SAMPLED_ROWS]
    center, size = table[:, None, 1:3], table[:, None, 3:5]
    result: bool | None = False
    for dimension_count in (count for count in (2, 3) if (column_count - 5) % count == 0):
        points = table[:, 5:].reshape(len(table), -1, dimension_count)[..., :2]
        in_box = ((abs(points - center) <= 0.6 * size) | (points <= 0)).all((1, 2))
        # Many polygons satisfy `in_box` too, but then their second vertex, read here as `size`, is also in the box.
        not_polygon = (abs(size - center) > size / 2).any((1, 2)) | (points == -1).any((1, 2))
        if column_count == _FACE_COLUMN_COUNT:
            not_polygon |= _is_in_face_order(points)
        if np.mean(in_box & not_polygon) > 0.5:
            return True
        # A polygon rarely intersects itself, or has its first vertex, read here as `center`, near its middle.
        low, high = points.min(1), points.max(1)
        is_central = (abs(center[:, 0] - (low + high) / 2) < (high - low) / 3).all(1)
        if np.mean(in_box & (not_polygon | is_central | _is_self_intersecting(table))) > 0.5:
            result = None
    return result


def _is_self_intersecting(table: np.ndarray) -> np.ndarray:
    """Return, for each row read as a polygon, whether two of its first edges intersect."""
    vertex_count = min(table.shape[1] // 2, _MAX_SAMPLED_VERTICES)
    x, y = table[:, 1 : 1 + 2 * vertex_count : 2], table[:, 2 : 1 + 2 * vertex_count : 2]
    if vertex_count < _MAX_SAMPLED_VERTICES:
        x, y = np.column_stack([x, x[:, 0]]), np.column_stack([y, y[:, 0]])
    dx, dy = x[:, None] - x[:, :-1, None], y[:, None] - y[:, :-1, None]  # (rows, edges, vertices)
    cross_product = np.diff(x)[..., None] * dy - np.diff(y)[..., None] * dx
    straddles = cross_product[..., :-1] * cross_product[..., 1:] < 0
    return (straddles & straddles.transpose(0, 2, 1)).any((1, 2))


def _is_in_face_order(points: np.ndarray) -> np.ndarray:
    """Return whether `points` (N, 5, 2) are in yolov5-face's order: eyes, nose and mouth corners, left to right."""
    x, y = points.T
    left_eye, right_eye, _, left_lip, right_lip = x
    return (left_eye < right_eye) & (left_lip < right_lip) & (y[:2].max(0) < y[3:].min(0))
