"""NMS as a CPU kernel, which Numba compiles. Only the compiler's process imports this file."""

from typing import Any, NamedTuple

import numpy as np

from minidl.cpu.kernels.simd import inline, kernel
from minidl.cpu.records import Floats, Words


class Box(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float


@kernel
def greedy_nms(
    task: int,
    scratch: Floats,
    boxes: Floats,
    labels: Words,
    by_class: Words,
    winners: Words,
    count: int,
    threshold: float,
    beta: float,
) -> None:
    """Writes the (count,) `winners`, for (count, 4) boxes that `by_class` lists class by class, best first.

    Each box is compared with those of its class that were kept. They lie in `scratch` as (4, count), so that the
    compiler can turn the loop over them into vector instructions. Their indices take the place of the entries of
    `by_class` that have been read. A negative beta means plain IoU.
    """
    limit = np.float32(threshold)
    kept_count = 0
    label = -1
    for position in range(count):
        index = by_class[position]
        if labels[index] != label:
            label = labels[index]
            kept_count = 0
        box = box_at(boxes + 4 * index, 1)

        none: Any = np.int32(kept_count)  # as wide as a float, so that a vector holds as many
        earliest = none  # of the kept boxes that overlap this one
        for other in range(kept_count):  # with no early exit, which would keep it from being vectorized
            overlapping = iou(box, box_at(scratch + other, count)) > limit
            earliest = min(earliest, np.int32(other) if overlapping else none)
        first = int(earliest)
        while first < kept_count and beta >= 0:
            better = box_at(scratch + first, count)
            overlap = iou(box, better)
            if overlap > limit and overlap - distance_penalty(box, better, beta) > limit:
                break
            first += 1

        if first == kept_count:
            for corner in range(4):
                scratch[corner * count + kept_count] = boxes[4 * index + corner]
            by_class[kept_count] = index
            kept_count += 1
        winners[index] = by_class[first]


@inline
def box_at(values: Floats, step: int) -> Box:
    """Returns the box whose coordinates lie `step` floats apart."""
    return Box(values[0], values[step], values[2 * step], values[3 * step])


@inline
def iou(a: Box, b: Box) -> float:
    """Returns the IoU in float32, rounded as NumPy's is. An empty union gives NaN, which is above no threshold."""
    zero: Any = np.float32(0)  # a plain 0 would make the arithmetic float64
    width = max(min(a.x2, b.x2) - max(a.x1, b.x1), zero)
    height = max(min(a.y2, b.y2) - max(a.y1, b.y1), zero)
    intersection = width * height
    area_a = (a.x2 - a.x1) * (a.y2 - a.y1)
    area_b = (b.x2 - b.x1) * (b.y2 - b.y1)
    return intersection / (area_a + area_b - intersection)


@inline
def distance_penalty(a: Box, b: Box, beta: float) -> float:
    """Returns (distance between the centres² / diagonal of the enclosing box²) ** beta, in float64."""
    dx = (np.float64(a.x1) + a.x2) / 2 - (np.float64(b.x1) + b.x2) / 2
    dy = (np.float64(a.y1) + a.y2) / 2 - (np.float64(b.y1) + b.y2) / 2
    width = np.float64(max(a.x2, b.x2)) - min(a.x1, b.x1)
    height = np.float64(max(a.y2, b.y2)) - min(a.y1, b.y1)
    return ((dx * dx + dy * dy) / (width * width + height * height)) ** beta
