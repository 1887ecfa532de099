"""Box geometry, and the Detections of one image.

A box lies along the last axis of an array, as corners (x1, y1, x2, y2) unless it is said to be in centre form
(x, y, width, height).
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, overload

import numpy as np

from detection.errors import InputError
from minidl import Array, array_module, on_gpu

Size = tuple[int, int]  # width, height


def parse_size(size: int | str | Size) -> Size:
    """Returns (width, height) for 416, "416", "640x352" or (640, 352)."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    match = re.fullmatch(r"(?P<width>[1-9]\d*)(?:x(?P<height>[1-9]\d*))?", text.lower())
    if not match:
        raise InputError(f"a size is a number such as 416, or width and height such as 640x352, not {size!r}")
    return int(match["width"]), int(match["height"] or match["width"])


def to_corners(centres: Array) -> Array:
    """Returns (..., 4) corners for (..., 4) boxes in centre form."""
    centre = centres[..., :2]
    half_size = centres[..., 2:] / 2
    return array_module(centres).concatenate([centre - half_size, centre + half_size], -1)


def to_centres(corners: Array) -> Array:
    """Returns (..., 4) boxes in centre form for (..., 4) corners."""
    top_left = corners[..., :2]
    bottom_right = corners[..., 2:]
    return array_module(corners).concatenate([(top_left + bottom_right) / 2, bottom_right - top_left], -1)


def area(boxes: Array) -> Array:
    """Returns the (...) areas of (..., 4) boxes."""
    width = boxes[..., 2] - boxes[..., 0]
    height = boxes[..., 3] - boxes[..., 1]
    return width * height


def intersection(a: Array, b: Array) -> Array:
    """Returns the (...) areas that lie in both boxes, for (..., 4) boxes that broadcast against each other."""
    xp = array_module(a)
    width = xp.minimum(a[..., 2], b[..., 2]) - xp.maximum(a[..., 0], b[..., 0])
    height = xp.minimum(a[..., 3], b[..., 3]) - xp.maximum(a[..., 1], b[..., 1])
    return xp.maximum(width, 0) * xp.maximum(height, 0)


def paired_iou(a: Array, b: Array) -> Array:
    """Returns the (...) intersection over union of (..., 4) boxes that broadcast. An empty union gives 0."""
    overlap = intersection(a, b)
    union = area(a) + area(b) - overlap
    return overlap / array_module(a).where(union > 0, union, 1)


def as_boxes(boxes: Array) -> Array:
    """Returns a user's boxes as a (count, 4) array: float32 if they were, and otherwise float64."""
    array = boxes if on_gpu(boxes) else np.asarray(boxes)
    if array.size and (array.ndim > 2 or array.shape[-1:] != (4,)):
        raise InputError(f"boxes must have shape (count, 4), not {array.shape}")
    dtype = np.float32 if array.dtype == np.float32 else np.float64
    return array.reshape(-1, 4).astype(dtype, copy=False)


def iou(boxes_a: Array, boxes_b: Array) -> Array:
    """Returns the (A, B) IoU of each of (A, 4) boxes with each of (B, 4) boxes."""
    return paired_iou(as_boxes(boxes_a)[:, None], as_boxes(boxes_b)[None])


def shape_iou(sizes_a: np.ndarray, sizes_b: np.ndarray) -> np.ndarray:
    """Returns the (A, B) IoU of (A, 2) and (B, 2) widths and heights, as if all the boxes had one centre."""
    # It is worked out as (B, A): A is usually the long list, and NumPy is fastest along the last axis.
    width_a, height_a = sizes_a.T[:, None, :]
    width_b, height_b = sizes_b.T[:, :, None]
    overlap = np.minimum(width_a, width_b) * np.minimum(height_a, height_b)
    union = width_a * height_a + width_b * height_b - overlap
    return (overlap / union).T


class Detection(NamedTuple):
    """One object that was found."""

    box: np.ndarray  # (4,) x1, y1, x2, y2
    score: float
    label: int
    name: str


@dataclass
class Detections:
    """The objects found in one image, best first.

    Iterating, or an int index, gives a Detection. A slice, a mask, a list of indices or a class name gives Detections.
    """

    boxes: np.ndarray  # (count, 4) x1, y1, x2, y2 in pixels of the upright image, and inside it
    scores: np.ndarray  # (count,)
    labels: np.ndarray  # (count,) indices into `names`
    names: Sequence[str] = field(default=(), repr=False)  # of all the model's classes
    cutoff: float | None = field(default=None, repr=False)  # if there were too many candidates: the lowest score kept

    def __len__(self) -> int:
        return len(self.boxes)

    def __iter__(self) -> Iterator[Detection]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray | list[int] | str) -> "Detections": ...
    def __getitem__(self, index: int | slice | np.ndarray | list[int] | str) -> "Detection | Detections":
        if isinstance(index, int | np.integer):
            label = int(self.labels[index])
            name = self.names[label] if self.names else str(label)
            return Detection(self.boxes[index], float(self.scores[index]), label, name)
        if isinstance(index, str):
            if index not in self.names:
                raise KeyError(f"the model has no class called {index!r}")
            return self[self.labels == self.names.index(index)]
        return replace(self, boxes=self.boxes[index], scores=self.scores[index], labels=self.labels[index])
