"""YOLOv1's head: a grid of S x S cells, each with C class scores and B boxes.

Redmon, Divvala, Girshick and Farhadi, "You Only Look Once: Unified, Real-Time Object Detection", CVPR 2016.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detection.boxes import Size, to_centres, to_corners
from detection.heads import BiasShifts, Channel, GroundTruth, Head, Targets, as_float
from detection.heads.overlaps import plain_iou
from minidl import Array, Function, Tensor, array_module, cuda, ops

LAMBDA_COORD = 5.0
LAMBDA_NOOBJ = 0.5
NO_OBJECT = -1  # the label of an empty cell
BOX_QUANTITIES = ("objectness", "x", "y", "w", "h")  # the paper calls the first "confidence"


class GridPredictions(NamedTuple):
    classes: Tensor  # (images, cells, C)
    confidence: Tensor  # (images, cells, B)
    xy: Tensor  # (images, cells, B, 2): the centre within its cell, from 0 to 1
    wh: Tensor  # (images, cells, B, 2)


class GridTargets(NamedTuple):
    labels: Array  # (images, cells, 1): the class of the cell's object, or NO_OBJECT
    xy: Array  # (images, cells, 1, 2)
    wh: Array  # (images, cells, 1, 2)
    cell_size: Array  # (2,): a cell's width and height, in the unit of `wh`


class Match(NamedTuple):
    """What the loss takes from the predictions as constants, through which no gradient flows."""

    responsible: Array  # (images, cells, B): True for the one box that answers for its cell's object
    iou: Array  # (images, cells, B): of each box with its cell's object


@dataclass(frozen=True)
class GridHead(Head):
    """A cell's channels are its C class scores, then B times (confidence, x, y, w, h)."""

    classes: int
    boxes: int = 2
    side: int | None = None  # S, for a flat output; with None, the output is a map with one pixel for each cell
    stride: int = 32  # of that map
    sqrt: bool = False  # the network predicts the square roots of w and h
    softmax: bool = False  # over the class scores
    sizes_in_images: bool = False  # w and h are fractions of the image, and not multiples of a cell

    decoding_methods = ("decode", "split", "sizes", "compute_scores", "grid", "unit_in_pixels")

    def grid(self, size: Size) -> Size:
        """The number of columns and of rows."""
        if self.side:
            return self.side, self.side
        width, height = size
        return width // self.stride, height // self.stride

    def grids(self, size: Size) -> list[Size]:
        return [self.grid(size)]

    @property
    def boxes_per_cell(self) -> list[int]:
        return [self.boxes]

    def cell_in_pixels(self, size: Size) -> np.ndarray:
        """A cell's width and height, as (2,)."""
        return np.divide(size, self.grid(size))

    def unit_in_pixels(self, size: Size) -> np.ndarray:
        """The width and height of a box whose w and h are 1, as (2,)."""
        return np.array(size, float) if self.sizes_in_images else self.cell_in_pixels(size)

    def split(self, output: Tensor) -> GridPredictions:
        """The output's channels, by name."""
        images = len(output)
        cells = as_float(output).reshape(images, -1, self.classes + 5 * self.boxes)
        classes = cells[..., : self.classes]
        if self.softmax:
            classes = ops.softmax(classes)
        boxes = cells[..., self.classes :].reshape(images, -1, self.boxes, 5)
        return GridPredictions(classes, confidence=boxes[..., 0], xy=boxes[..., 1:3], wh=boxes[..., 3:5])

    def sizes(self, wh: Array) -> Array:
        """Widths and heights that are never negative, from what the network predicts for them."""
        return wh * wh if self.sqrt else abs(wh)

    def root_sizes(self, wh: Tensor) -> Tensor:
        """The square roots of the predicted sizes. A negative size keeps its sign, so that its gradient raises it."""
        if self.sqrt:
            return wh
        sign = array_module(wh.data).sign(wh.data)
        return sign * (wh.abs() + 1e-6).sqrt()  # at 0 the root's slope would be infinite

    def compute_scores(self, predicted: GridPredictions) -> Array:
        """A box's score for a class is its confidence times its cell's score for that class: (images, cells, B, C)."""
        confidence = predicted.confidence.data.clip(0, 1)
        return confidence[..., None] * predicted.classes.data[:, :, None].clip(0, 1)

    def assign(self, corners: np.ndarray, labels: np.ndarray, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the objects that get a cell, and those cells as (objects, 2): column and row.

        An object belongs to the cell that holds its centre. Of two in one cell, the larger wins.
        """
        grid = np.array(self.grid(size))
        boxes = to_centres(corners)
        cells = (boxes[:, :2] / size * grid).astype(int).clip(0, grid - 1)
        cell_numbers = cells[:, 1] * grid[0] + cells[:, 0]
        areas = boxes[:, 2] * boxes[:, 3]
        largest_first = np.lexsort([labels, *boxes.T, -areas])  # the other keys settle ties, whatever the file's order
        _, first_in_cell = np.unique(cell_numbers[largest_first], return_index=True)
        winners = largest_first[first_in_cell]
        return winners, cells[winners]

    def targets(self, ground_truth: Sequence[GroundTruth], size: Size) -> Targets:
        """The fields of GridTargets."""
        columns, rows = self.grid(size)
        cell = self.cell_in_pixels(size)
        unit = self.unit_in_pixels(size)
        shape = (len(ground_truth), rows * columns, 1)
        targets = GridTargets(
            labels=np.full(shape, NO_OBJECT, np.int32),
            xy=np.zeros((*shape, 2), np.float32),
            wh=np.zeros((*shape, 2), np.float32),
            cell_size=(cell / unit).astype(np.float32),
        )
        for image, (corners, labels) in enumerate(ground_truth):
            winners, cells = self.assign(corners, labels, size)
            boxes = to_centres(corners[winners])
            cell_numbers = cells[:, 1] * columns + cells[:, 0]
            targets.labels[image, cell_numbers, 0] = labels[winners]
            targets.xy[image, cell_numbers, 0] = boxes[:, :2] / cell - cells
            targets.wh[image, cell_numbers, 0] = boxes[:, 2:] / unit
        return targets._asdict()

    def match(self, predicted: GridPredictions, truth: GridTargets) -> Match:
        """The responsible boxes: in each cell with an object, the one of highest IoU, or else the nearest."""
        xp = array_module(truth.xy)
        centres = predicted.xy.data * truth.cell_size
        sizes = self.sizes(predicted.wh.data)
        true_boxes = xp.concatenate([truth.xy * truth.cell_size, truth.wh], -1)
        iou = plain_iou(centres, sizes, true_boxes)
        distance = ((xp.concatenate([centres, sizes], -1) - true_boxes) ** 2).sum(-1)
        best = xp.where(iou > 0, iou, -distance).argmax(-1)
        is_best = best[..., None] == xp.arange(self.boxes)
        return Match(responsible=is_best & (truth.labels != NO_OBJECT), iou=iou)

    @cuda.fuse
    def loss_parts(self, outputs: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        """The five terms of the paper's equation 3, in its order. All are sums of squared errors."""
        predicted = self.split(outputs[0])
        truth = GridTargets(**targets)
        match = self.match(predicted, truth)
        xp = array_module(truth.xy)
        responsible = match.responsible
        has_object = truth.labels != NO_OBJECT
        one_hot = (truth.labels == xp.arange(self.classes)).astype(np.float32)

        centre = squared_error(predicted.xy, truth.xy, where=responsible[..., None])
        size = squared_error(self.root_sizes(predicted.wh), xp.sqrt(truth.wh), where=responsible[..., None])
        objectness = squared_error(predicted.confidence, match.iou, where=responsible)
        background = squared_error(predicted.confidence, 0, where=~responsible)
        classes = squared_error(predicted.classes, one_hot, where=has_object)

        images = len(outputs[0])
        return {
            "centre": centre * (LAMBDA_COORD / images),
            "size": size * (LAMBDA_COORD / images),
            "objectness": objectness / images,
            "background": background * (LAMBDA_NOOBJ / images),
            "class": classes / images,
        }

    @cuda.fuse
    def decode(self, outputs: list[Tensor], size: Size) -> tuple[Array, Array]:
        """Corners in pixels of the input, as (images, cells * B, 4), and their scores, as (images, cells * B, C)."""
        predicted = self.split(outputs[0])
        xy = predicted.xy.data
        wh = self.sizes(predicted.wh.data)
        xp = array_module(xy)
        columns, rows = self.grid(size)
        # Python's floats, because a CUDA graph can't copy an array from the host.
        cell_width, cell_height = self.cell_in_pixels(size).tolist()
        unit_width, unit_height = self.unit_in_pixels(size).tolist()
        cell_numbers = xp.arange(rows * columns)[:, None]

        boxes = xp.empty((*xy.shape[:-1], 4), xy.dtype)
        boxes[..., 0] = (xy[..., 0] + cell_numbers % columns) * cell_width
        boxes[..., 1] = (xy[..., 1] + cell_numbers // columns) * cell_height
        boxes[..., 2] = wh[..., 0] * unit_width
        boxes[..., 3] = wh[..., 1] * unit_height
        scores = self.compute_scores(predicted)
        return to_corners(boxes).reshape(len(xy), -1, 4), scores.reshape(len(xy), -1, self.classes)

    @property
    def has_class_logits(self) -> bool:
        """Whether the class channels go through a softmax."""
        return self.softmax

    @property
    def absent_class_bias(self) -> float:
        return super().absent_class_bias if self.has_class_logits else 0.0

    def warnings(self, ground_truth: Iterable[GroundTruth], size: Size) -> list[str]:
        objects = 0
        learnt = 0
        for corners, labels in ground_truth:
            winners, _ = self.assign(corners, labels, size)
            objects += len(labels)
            learnt += len(set(winners))
        if learnt == objects:
            return []
        return [f"YOLOv1 learns one object in a cell: {objects - learnt} of {objects} boxes lose to a larger one"]

    def channels(self, names: Sequence[str]) -> list[list[Channel]]:
        channels = []
        for cell in range(self.side**2 if self.side else 1):
            channels += [Channel(0, "class", name, cell) for name in names]
            channels += [Channel(box, quantity, cell=cell) for box in range(self.boxes) for quantity in BOX_QUANTITIES]
        return [channels]

    def initial_bias(self, size: Size, output: int) -> dict[str, float]:
        """Boxes start in the middle of their cell, and away from size 0, where the square root is steepest."""
        return {"x": 0.5, "y": 0.5, "w": 0.5, "h": 0.5}

    def bias_shifts(self, output: int, source: Head, source_output: int) -> BiasShifts | None:
        if not isinstance(source, GridHead) or type(source).sizes is not type(self).sizes:
            return None
        same_meaning = (source.side, source.sqrt, source.sizes_in_images) == (
            self.side,
            self.sqrt,
            self.sizes_in_images,
        )
        return {} if same_meaning else None


def squared_error(prediction: Tensor, target: Array | float, where: Array) -> Tensor:
    """The sum of (prediction - target)^2 over the places at which `where` is True."""
    return SquaredError.apply(prediction, target, where)


class SquaredError(Function):
    def forward(self, prediction: Array, target: Array | float, where: Array) -> Array:
        self.error = array_module(prediction).where(where, prediction - target, 0)
        return (self.error * self.error).sum()

    def backward(self, grad: Array) -> Array:
        return 2 * grad * self.error
