"""The anchor grid: the cell and the anchor to which each of YOLOv3's predictions is a correction.

The predictions of all the output maps form one list: by map, then by row, column and anchor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detection.boxes import Size
from minidl import Array

Anchors = tuple[tuple[float, float], ...]  # widths and heights


class Scale(NamedTuple):
    """One output map."""

    stride: int
    anchors: Anchors  # in pixels of the input
    scale_x_y: float = 1.0  # above 1, a centre can lie a little outside its cell
    ignore_above: float = 0.7  # a prediction whose IoU with an object is higher is not taught to be background

    def grid(self, size: Size) -> Size:
        """The number of columns and of rows."""
        width, height = size
        return width // self.stride, height // self.stride

    def num_predictions(self, size: Size) -> int:
        columns, rows = self.grid(size)
        return rows * columns * len(self.anchors)


class AnchorGrid(NamedTuple):
    """Each field is (predictions, 2), in pixels. A prediction's centre is origin + reach * sigmoid(x, y)."""

    origin: Array
    reach: Array
    anchor: Array

    @classmethod
    def of(cls, table: Array) -> "AnchorGrid":
        """Names the columns of an `anchor_table`, or of some of its rows."""
        return cls(origin=table[..., 0:2], reach=table[..., 2:4], anchor=table[..., 4:6])


def anchor_table(scales: Sequence[Scale], size: Size) -> np.ndarray:
    """The fields of the AnchorGrid side by side, as (predictions, 6)."""
    tables = []
    for scale in scales:
        columns, rows = scale.grid(size)
        overhang = (scale.scale_x_y - 1) / 2
        table = np.empty((rows, columns, len(scale.anchors), 6), np.float32)
        grid = AnchorGrid.of(table)
        grid.origin[..., 0] = (np.arange(columns)[None, :, None] - overhang) * scale.stride
        grid.origin[..., 1] = (np.arange(rows)[:, None, None] - overhang) * scale.stride
        grid.reach[...] = scale.scale_x_y * scale.stride
        grid.anchor[...] = scale.anchors
        tables.append(table.reshape(-1, 6))
    return np.asfortranarray(np.concatenate(tables))  # NumPy is much faster along one long column than across two
