"""The head of the light YOLOv1 models: the paper's grid, with a loss that suits many small cells and few images.

As in the paper, a cell learns one object, one of its B boxes is responsible for it, and there are no anchors.
docs/accuracy.md has the measured gain of each difference from GridHead.
"""

from dataclasses import dataclass

import numpy as np

from detection.boxes import Size, to_centres
from detection.heads import Targets
from detection.heads.yolov1 import LAMBDA_NOOBJ, NO_OBJECT, GridHead, GridPredictions, GridTargets
from detection.heads.yolov3 import MAX_LOG_SIZE
from minidl import Array, Tensor, array_module, cuda, ops

BOX_WEIGHT = 2.0
INITIAL_CONFIDENCE_LOGIT = -5.0  # nearly every cell is empty
BLOCK_OFFSETS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])  # column and row of each cell in a 2x2 block


@dataclass(frozen=True)
class LogisticGridHead(GridHead):
    """The channels are GridHead's, but class scores and confidences are logits, and w and h are logarithms."""

    def sizes(self, wh: Array) -> Array:
        """Widths and heights in cells, from their logarithms."""
        return array_module(wh).exp(wh.clip(None, MAX_LOG_SIZE))

    def compute_scores(self, predicted: GridPredictions) -> Array:
        """The probability of an object times that of each class, as (images, cells, B, C)."""
        confidence = predicted.confidence.sigmoid().data
        classes = ops.softmax(predicted.classes).data
        return confidence[..., None] * classes[:, :, None]

    def assign(self, corners: np.ndarray, labels: np.ndarray, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """The index of each assigned cell's object, as (cells,), and those cells as (cells, 2): column and row.

        An object gets the cell of its centre, as in GridHead. Of the 2x2 cells nearest to that centre, it also gets
        those whose own centres lie inside its box: they see almost the same pixels, so they are poor background.
        """
        centre_objects, centre_cells = super().assign(corners, labels, size)
        grid = np.array(self.grid(size))
        boxes = to_centres(corners) / np.tile(self.cell_in_pixels(size), 2)

        block_origins = np.floor(boxes[:, None, :2] - 0.5).astype(int)
        block_cells = block_origins + BLOCK_OFFSETS  # (objects, 4, 2)
        distances = abs(block_cells + 0.5 - boxes[:, None, :2])
        is_in_box = distances < boxes[:, None, 2:] / 2
        is_in_grid = (block_cells >= 0) & (block_cells < grid)
        neighbour_objects, block_indices = np.nonzero((is_in_box & is_in_grid).all(-1))
        neighbour_cells = block_cells[neighbour_objects, block_indices]
        squared_distances = (distances[neighbour_objects, block_indices] ** 2).sum(-1)

        # A cell takes its first candidate: the object whose centre it holds, or else the nearest. The other sort keys
        # break ties, whatever the order of the labels.
        nearest_first = np.lexsort([labels[neighbour_objects], *boxes[neighbour_objects].T, squared_distances])
        objects = np.concatenate([centre_objects, neighbour_objects[nearest_first]])
        cells = np.concatenate([centre_cells, neighbour_cells[nearest_first]])
        _, first_in_cell = np.unique(cells[:, 1] * grid[0] + cells[:, 0], return_index=True)
        return objects[first_in_cell], cells[first_in_cell]

    @cuda.fuse
    def loss_parts(self, outputs: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        """The paper's five terms, with L1 errors relative to the object's size, and cross-entropy for the scores."""
        predicted = self.split(outputs[0])
        truth = GridTargets(**targets)
        match = self.match(predicted, truth)
        xp = array_module(truth.xy)
        responsible = match.responsible
        has_object = truth.labels != NO_OBJECT
        one_hot = truth.labels == xp.arange(self.classes)
        true_sizes = xp.where(has_object[..., None], truth.wh, 1)  # an empty cell's 0 has no logarithm

        # Adding one cell bounds the gradient of a tiny object, which would otherwise dominate the batch.
        centre_error = (predicted.xy - truth.xy).abs() / (true_sizes + 1)
        size_error = (predicted.wh - xp.log(true_sizes)).abs() / 2  # each edge moves by half of it
        object_error = ops.binary_cross_entropy_with_logits(predicted.confidence, match.iou, "none")
        background_error = ops.binary_cross_entropy_with_logits(predicted.confidence, 0, "none")
        class_error = -ops.log_softmax(predicted.classes)

        images = len(outputs[0])
        return {
            "centre": sum_where(responsible[..., None], centre_error) * (BOX_WEIGHT / images),
            "size": sum_where(responsible[..., None], size_error) * (BOX_WEIGHT / images),
            "objectness": sum_where(responsible, object_error) / images,
            "background": sum_where(~responsible, background_error) * (LAMBDA_NOOBJ / images),
            "class": sum_where(one_hot, class_error) / images,
        }

    @property
    def has_class_logits(self) -> bool:
        return True

    def initial_bias(self, size: Size, output: int) -> dict[str, float]:
        """Boxes start in the middle of their cell, e cells wide and high, and with a low confidence."""
        return {"x": 0.5, "y": 0.5, "w": 1.0, "h": 1.0, "objectness": INITIAL_CONFIDENCE_LOGIT}


def sum_where(mask: Array, values: Tensor) -> Tensor:
    """The sum of `values` at the indices where `mask`, which broadcasts to their shape, is True."""
    return ops.where(mask, values, 0).sum()
