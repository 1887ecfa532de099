"""The head of YOLOv3 and YOLOv2: each cell of each output map makes one prediction for each of its anchors.

A prediction is the logits of x, y, w, h, objectness and the classes.
Redmon and Farhadi, "YOLO9000: Better, Faster, Stronger", CVPR 2017, and "YOLOv3: An Incremental Improvement", 2018.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from detection.boxes import Size, to_centres
from detection.errors import InputError
from detection.heads import BiasShifts, Channel, GroundTruth, Head, Targets, as_float
from detection.heads.anchor_grid import AnchorGrid, Scale, anchor_table
from detection.heads.assignment import RULES, Objects
from detection.heads.gather import OBJECTNESS, box_logits, gather, spans
from detection.heads.overlaps import complete_iou, highest_iou, plain_iou
from minidl import Array, Tensor, array_module, cuda, ops, to_device

ASSIGNMENTS = tuple(RULES)
BOX_LOSSES = ("ciou", "ciou+l1", "squared")
BOX_QUANTITIES = ("x", "y", "w", "h", "objectness")
CIOU_WEIGHTS = {"best-anchor": 3.0, "each-scale": 3.0, "nearby": 5.0}  # by assignment, for "ciou" alone
CIOU_WEIGHT = 3.0  # in "ciou+l1"
L1_WEIGHT = 4.0
MAX_LOG_SIZE = 8.0  # keeps exp finite
OBJECTS_EXPECTED = 4  # on each map of an image, for the first guess at objectness
NEVER_BACKGROUND = -1.0  # as a threshold, which every IoU is above


class AnchorTargets(NamedTuple):
    """Each map has the same number of positives, made up with padding, and they are listed map by map."""

    rows: Array  # (maps, positives on each): which of the map's predictions, counted through the batch
    weights: Array  # (positives,): of each one's loss, and 0 for padding
    boxes: Array  # (positives, 4): the centre and size of each one's object, in pixels
    labels: Array  # (positives,)
    positive_table: Array  # (positives, 6): their rows of the anchor table
    table: Array  # (predictions, 6): the anchor table
    ignore_above: Array  # (images, predictions): the IoU with an object above which it is not background
    ground_truth: Array  # (images, objects, 4): corners, padded with empty boxes


class Match(NamedTuple):
    """What the loss takes from the predictions as constants, through which no gradient flows."""

    background: Array  # (images, predictions): True where objectness should be 0
    iou: Array  # (positives,): of each with its object, which is what its objectness should be


@dataclass(frozen=True)
class AnchorHead(Head):
    classes: int
    scales: tuple[Scale, ...]
    softmax: bool = False  # YOLOv2's classes exclude each other
    new_coords: bool = False  # Scaled-YOLOv4's sizes: see `boxes`
    assignment: str = ASSIGNMENTS[0]
    box_loss: str = BOX_LOSSES[0]
    # Anchor tables on their devices, for decoding: a CUDA graph can't copy one from the host.
    _tables: dict[tuple[Size, str], Array] = field(default_factory=dict, init=False, repr=False, compare=False)

    option_names = ("assignment", "box_loss")
    decoding_methods = ("decode", "decode_with", "boxes_and_scores", "corners", "boxes")

    def __post_init__(self) -> None:
        if self.assignment not in ASSIGNMENTS:
            raise InputError(f"the assignment must be {' or '.join(ASSIGNMENTS)}, not {self.assignment!r}")
        if self.box_loss not in BOX_LOSSES:
            raise InputError(f"the box loss must be {' or '.join(BOX_LOSSES)}, not {self.box_loss!r}")

    @property
    def length(self) -> int:
        """The number of values in one prediction."""
        return 5 + self.classes

    def boxes(self, logits: Tensor, table: Array) -> tuple[Tensor, Tensor]:
        """Centres and sizes in pixels, each (..., 2), from x, y, w and h as (..., 4) and their rows of the table."""
        grid = AnchorGrid.of(table)
        centres = logits[..., :2].sigmoid() * grid.reach + grid.origin
        if self.new_coords:  # at most 4 anchors (Wang, Bochkovskiy and Liao, "Scaled-YOLOv4", CVPR 2021)
            root = 2 * logits[..., 2:].sigmoid()
            return centres, root * root * grid.anchor
        return centres, logits[..., 2:].clip(max=MAX_LOG_SIZE).exp() * grid.anchor

    def corners(self, logits: Array, table: Array) -> Array:
        """The same boxes as corners, (..., 4), with no gradient."""
        centres, sizes = self.boxes(Tensor(logits), table)
        half = sizes.data / 2
        return array_module(logits).concatenate([centres.data - half, centres.data + half], -1)

    # Training

    def targets(self, ground_truth: Sequence[GroundTruth], size: Size) -> Targets:
        """The fields of AnchorTargets."""
        objects = objects_of(ground_truth)
        assignment = RULES[self.assignment](objects, self.scales, size)
        table = anchor_table(self.scales, size)
        counts = [scale.num_predictions(size) for scale in self.scales]

        thresholds = np.repeat([scale.ignore_above for scale in self.scales], counts).astype(np.float32)
        ignore_above = np.tile(thresholds, len(ground_truth))
        ignore_above[assignment.positives] = NEVER_BACKGROUND
        ignore_above[assignment.ignored] = NEVER_BACKGROUND

        images, places = np.divmod(assignment.positives, len(table))
        on_map = [np.flatnonzero((span.start <= places) & (places < span.stop)) for span in spans(counts)]
        shape = (len(self.scales), padded_length(max(map(len, on_map)), least=64))
        rows = np.zeros(shape, np.int64)
        weights = np.zeros(shape, np.float32)
        boxes = np.ones((*shape, 4), np.float32)
        labels = np.zeros(shape, np.int64)
        positive_table = np.ones((*shape, 6), np.float32)
        for number, span in enumerate(spans(counts)):
            own = on_map[number]
            filled = np.s_[number, : len(own)]
            rows[filled] = images[own] * counts[number] + places[own] - span.start
            weights[filled] = 1 if assignment.weights is None else assignment.weights[own]
            boxes[filled] = objects.boxes[assignment.objects[own]]
            labels[filled] = objects.labels[assignment.objects[own]]
            positive_table[filled] = table[places[own]]

        return AnchorTargets(
            rows=rows,
            weights=weights.ravel(),
            boxes=boxes.reshape(-1, 4),
            labels=labels.ravel(),
            positive_table=positive_table.reshape(-1, 6),
            table=table,
            ignore_above=ignore_above.reshape(len(ground_truth), -1),
            ground_truth=padded_boxes(ground_truth),
        )._asdict()

    def match(self, outputs: list[Tensor], centres: Tensor, sizes: Tensor, truth: AnchorTargets) -> Match:
        """Which predictions are background, and how well the positives' boxes, `centres` and `sizes`, fit."""
        every_box = self.corners(box_logits(outputs, self.length), truth.table)
        background = highest_iou(every_box, truth.ground_truth) <= truth.ignore_above
        return Match(background, plain_iou(centres.data, sizes.data, truth.boxes))

    @cuda.fuse
    def loss_parts(self, outputs: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        """Positives learn their box, their class and their IoU. Background learns that it holds no object."""
        truth = AnchorTargets(**targets)
        objectness, positives = gather(outputs, truth.rows, self.length)
        logits = positives[:, :4]
        centres, sizes = self.boxes(logits, truth.positive_table)
        match = self.match(outputs, centres, sizes, truth)

        if self.box_loss == "ciou":
            box = CIOU_WEIGHTS[self.assignment] * (1 - complete_iou(centres, sizes, truth.boxes))
        elif self.box_loss == "ciou+l1":
            box = CIOU_WEIGHT * (1 - complete_iou(centres, sizes, truth.boxes))
            box = box + L1_WEIGHT * relative_error(centres, sizes, truth.boxes)
        else:
            box = self.squared_box_loss(centres, sizes, truth, self.input_size(outputs))
        found = self.objectness_loss(positives[:, OBJECTNESS], match.iou)
        background = ops.where(match.background, self.objectness_loss(objectness, 0), 0)
        classes = self.class_loss(positives[:, 5:], truth.labels)

        images = len(objectness)
        weights = truth.weights / images
        return {
            "box": (box * weights).sum(),
            "objectness": (found * weights).sum(),
            "background": background.sum() / images,
            "class": (classes * weights).sum(),
        }

    def objectness_loss(self, logits: Tensor, target: Array | float) -> Tensor:
        """The loss of each logit, in their shape."""
        return ops.binary_cross_entropy_with_logits(logits, target, "none")

    def class_loss(self, logits: Tensor, labels: Array) -> Tensor:
        """The loss of each positive, as (positives,), from its logits as (positives, classes)."""
        if self.softmax:
            return ops.cross_entropy(logits, labels, "none")
        one_hot = labels[:, None] == array_module(labels).arange(self.classes)
        return ops.binary_cross_entropy_with_logits(logits, one_hot.astype(logits.dtype), "none").sum(1)

    def squared_box_loss(self, centres: Tensor, sizes: Tensor, truth: AnchorTargets, size: Size) -> Tensor:
        """The paper's loss of each positive, as (positives,): on the centre within its cell, and on log sizes."""
        width, height = size
        true_sizes = truth.boxes[:, 2:]
        centre_error = (centres - truth.boxes[:, :2]) / AnchorGrid.of(truth.positive_table).reach
        size_error = (sizes / true_sizes).log()
        weight = 2 - true_sizes[:, 0] * true_sizes[:, 1] / (width * height)  # small boxes count up to twice as much
        return (centre_error * centre_error + size_error * size_error).sum(1) * weight

    def input_size(self, outputs: list[Tensor]) -> Size:
        _, rows, columns, _ = outputs[0].shape
        return columns * self.scales[0].stride, rows * self.scales[0].stride

    # Prediction

    def table_on(self, device: str, size: Size) -> Array:
        """The anchor table, as (predictions, 6)."""
        if (size, device) not in self._tables:
            self._tables[size, device] = to_device(anchor_table(self.scales, size), device)
        return self._tables[size, device]

    def boxes_and_scores(self, predictions: Tensor, table: Array) -> tuple[Array, Array]:
        """Corners as (..., 4) and scores as (..., classes), from predictions as (..., 5 + classes)."""
        logits = predictions[..., 5:]
        classes = ops.softmax(logits) if self.softmax else logits.sigmoid()
        scores = predictions[..., OBJECTNESS, None].sigmoid() * classes
        return self.corners(predictions.data[..., :4], table), scores.data

    def decode(self, outputs: list[Tensor], size: Size) -> tuple[Array, Array]:
        """A box's score for a class is its objectness times the probability of that class."""
        return self.decode_with(outputs, self.table_on(outputs[0].device, size))

    @cuda.fuse
    def decode_with(self, outputs: list[Tensor], table: Array) -> tuple[Array, Array]:
        maps = [output.reshape(len(output), -1, self.length) for output in outputs]
        return self.boxes_and_scores(as_float(ops.concat(maps, 1)), table)

    def decode_above(self, outputs: list[Tensor], size: Size, score: float) -> tuple[Array, Array]:
        """No score is above its box's objectness, so only boxes whose objectness passes in some image are decoded."""
        if self.decoder is not AnchorHead or not 0 < score < 1:
            return self.decode(outputs, size)
        least_logit = math.log(score / (1 - score)) - 1e-3  # with room for rounding
        table = self.table_on("cpu", size)
        maps = [output.data.reshape(len(output), -1, self.length) for output in outputs]
        kept = []
        kept_rows = []
        for predictions, span in zip(maps, spans([x.shape[1] for x in maps]), strict=True):
            (places,) = (predictions[..., OBJECTNESS] > least_logit).any(0).nonzero()
            kept.append(predictions[:, places])
            kept_rows.append(table[span][places])
        return self.boxes_and_scores(Tensor(np.concatenate(kept, 1)), np.concatenate(kept_rows))

    # What the rest of the package asks of a head

    def grids(self, size: Size) -> list[Size]:
        return [scale.grid(size) for scale in self.scales]

    @property
    def boxes_per_cell(self) -> list[int]:
        return [len(scale.anchors) for scale in self.scales]

    @property
    def anchors(self) -> np.ndarray:
        return np.concatenate([scale.anchors for scale in self.scales])

    @property
    def anchor_change_is_exact(self) -> bool:
        return not self.new_coords

    def channels(self, names: Sequence[str]) -> list[list[Channel]]:
        def of_box(box: int) -> list[Channel]:
            classes = [Channel(box, "class", name) for name in names]
            return [Channel(box, quantity) for quantity in BOX_QUANTITIES] + classes

        return [[channel for box in range(count) for channel in of_box(box)] for count in self.boxes_per_cell]

    def initial_bias(self, size: Size, output: int) -> dict[str, float]:
        """Nearly everything is background, and each class is as likely as the others."""
        objectness = math.log(OBJECTS_EXPECTED / self.scales[output].num_predictions(size))
        return {"objectness": objectness, "class": -math.log(max(self.classes - 1, 1))}

    def bias_shifts(self, output: int, source: Head, source_output: int) -> BiasShifts | None:
        """old anchor * exp(w) = new anchor * exp(w + log(old / new)). Under `new_coords` that holds near w = 0."""
        if not isinstance(source, AnchorHead) or source.new_coords != self.new_coords:
            return None
        old_anchors = source.scales[source_output].anchors
        shifts = {}
        for box, (old, new) in enumerate(zip(old_anchors, self.scales[output].anchors, strict=False)):
            for quantity, old_side, new_side in zip("wh", old, new, strict=True):
                if old_side != new_side:
                    shifts[Channel(box, quantity)] = math.log(old_side / new_side)
        return shifts


def relative_error(centres: Tensor, sizes: Tensor, truth: Array) -> Tensor:
    """Each box's L1 error as a fraction of its object's sides, (boxes,). `truth` is (boxes, 4): centre and size.

    IoU is the same wherever a box lies inside its object, or round it. This gives each coordinate a steady gradient.
    """
    true_sizes = truth[:, 2:]
    centre_error = (centres - truth[:, :2]) / true_sizes
    size_error = (sizes / true_sizes).log() / 2  # each edge moves by half of it
    return (centre_error.abs() + size_error.abs()).sum(1)


def objects_of(ground_truth: Sequence[GroundTruth]) -> Objects:
    """The objects of all the images, sorted, so that the order of the labels in a file doesn't matter."""
    boxes = to_centres(np.concatenate([boxes for boxes, _ in ground_truth]))
    labels = np.concatenate([labels for _, labels in ground_truth])
    images = np.repeat(np.arange(len(ground_truth)), [len(labels) for _, labels in ground_truth])
    order = np.lexsort([labels, *boxes.T])
    return Objects(boxes[order], labels[order], images[order])


def padded_boxes(ground_truth: Sequence[GroundTruth]) -> np.ndarray:
    """Each image's corners, followed by empty boxes, as (images, objects, 4)."""
    most = max(len(boxes) for boxes, _ in ground_truth)
    padded = np.zeros((len(ground_truth), padded_length(most, least=8), 4), np.float32)
    for image, (boxes, _) in enumerate(ground_truth):
        padded[image, : len(boxes)] = boxes
    return padded


def padded_length(count: int, least: int) -> int:
    """The first of least, 4 * least, 16 * least, ... that holds `count`. Few lengths mean few CUDA graphs."""
    length = least
    while length < count:
        length *= 4
    return length
