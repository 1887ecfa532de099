"""Anchors that suit a data set: k-means on the sizes of its boxes, with 1 - IoU as the distance (YOLOv2's method)."""

from typing import NamedTuple

import numpy as np

from detection.batches.placement import fit
from detection.boxes import Size, shape_iou
from detection.data.dataset import Dataset
from detection.errors import InputError

MAX_ANCHORS = 100
MAX_BOXES = 20_000  # a larger sample doesn't move the means
MAX_ITERATIONS = 100
RESTARTS = 4  # k-means finds a local optimum, so the best of several is kept


class Coverage(NamedTuple):
    """How well anchors fit boxes. Each box is compared with its best anchor, as if they had one centre."""

    recall: float  # the fraction of boxes with an IoU above 0.5
    mean_iou: float


def box_sizes(data: Dataset, size: Size, resize: str = "letterbox") -> np.ndarray:
    """The width and height of every box, in pixels of the network's input: (boxes, 2)."""
    if not data.class_counts().any():
        raise InputError("the data has no boxes to fit anchors to")
    corners = np.concatenate([fit(sample.size, size, resize).to_canvas(sample.boxes) for sample in data])
    return corners[:, 2:] - corners[:, :2]


def coverage(sizes: np.ndarray, anchors: np.ndarray) -> Coverage:
    """How well `anchors` (anchors, 2) fit `sizes` (boxes, 2)."""
    best_iou = shape_iou(sizes, anchors).max(axis=1)
    return Coverage(recall=float((best_iou > 0.5).mean()), mean_iou=float(best_iou.mean()))


def initial_anchors(sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of the sizes, (count, 2), chosen as in k-means++: each is likely to be far from those before it."""
    anchors = sizes[rng.integers(len(sizes), size=1)]
    while len(anchors) < count:
        distance = 1 - shape_iou(sizes, anchors).max(axis=1)
        weight = distance**2 + 1e-12  # never all zero, even if every box has the same size
        chosen = rng.choice(len(sizes), p=weight / weight.sum())
        anchors = np.vstack([anchors, sizes[chosen]])
    return anchors


def k_means(sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The centres of `count` clusters of sizes: (count, 2)."""
    anchors = initial_anchors(sizes, count, rng)
    previous = None
    for _ in range(MAX_ITERATIONS):
        nearest = shape_iou(sizes, anchors).argmax(axis=1)
        if previous is not None and np.array_equal(nearest, previous):
            break
        for anchor in np.unique(nearest):  # an anchor with no box stays where it is
            members = sizes[nearest == anchor]
            anchors[anchor] = np.exp(np.log(members).mean(axis=0))  # the geometric mean, since IoU compares ratios
        previous = nearest
    return anchors


def fit_anchors(sizes: np.ndarray, count: int) -> np.ndarray:
    """Anchors for `sizes` (boxes, 2), smallest first: (count, 2). The same sizes always give the same anchors."""
    if not 1 <= count <= MAX_ANCHORS:
        raise InputError(f"the number of anchors must be from 1 to {MAX_ANCHORS}, not {count}")
    rng = np.random.default_rng(0)
    sample = rng.permutation(sizes)[:MAX_BOXES]
    attempts = [k_means(sample, count, rng) for _ in range(RESTARTS)]
    best = max(attempts, key=lambda anchors: coverage(sample, anchors).mean_iou)
    by_area = np.argsort(best.prod(axis=1), kind="stable")
    return np.maximum(best[by_area].round(1), 0.1)
