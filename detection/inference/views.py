"""Draws what the network says before NMS: its candidate boxes, and the class of each grid cell."""

import numpy as np
from PIL import Image, ImageDraw

from detection.boxes import Size
from detection.errors import InputError
from detection.inference.detector import Detector, RawPrediction
from detection.inference.drawing import colour_of, draw_boxes, font_size, tag
from detection.inference.fonts import drawn_name

LEGEND_SCORE = 0.1  # a class is in the legend if some cell gives it more


def draw_candidates(image: Image.Image, raw: RawPrediction, min_scores: np.ndarray) -> Image.Image:
    """Returns the image with every box that scores above its class's entry in the (classes,) `min_scores`."""
    box_indices, labels = np.nonzero(raw.scores > min_scores)
    return draw_boxes(image, raw.placement.to_image(raw.boxes[box_indices]), labels)


def cell_scores(scores: np.ndarray, grids: list[Size], boxes_per_cell: list[int]) -> np.ndarray:
    """Returns the (rows, columns, classes) best scores in each cell of the coarsest grid, from (boxes, classes)."""
    box_counts = [columns * rows * boxes for (columns, rows), boxes in zip(grids, boxes_per_cell, strict=True)]
    if not grids or sum(box_counts) != len(scores):
        raise InputError("this model's head does not lay its boxes out on grids, so it has no cells to draw")
    coarse_columns, coarse_rows = min(grids)
    best = np.zeros((coarse_rows, coarse_columns, scores.shape[1]), scores.dtype)
    for (columns, rows), own_scores in zip(grids, np.split(scores, np.cumsum(box_counts)[:-1]), strict=True):
        by_cell = own_scores.reshape(rows, columns, -1, scores.shape[1]).max(2)
        coarse_row = np.arange(rows)[:, None] * coarse_rows // rows
        coarse_column = np.arange(columns) * coarse_columns // columns
        np.maximum.at(best, (coarse_row, coarse_column), by_cell)
    return best


def draw_cells(image: Image.Image, raw: RawPrediction, detector: Detector) -> Image.Image:
    """Returns the image with each cell of the coarsest grid in its best class's colour: the surer, the stronger."""
    scores = cell_scores(raw.scores, detector.head.grids(detector.size), detector.head.boxes_per_cell)
    rows, columns, _ = scores.shape
    cell_width = detector.size[0] / columns
    cell_height = detector.size[1] / rows
    image = image.copy()
    pen = ImageDraw.Draw(image, "RGBA")
    for row, column in np.ndindex(rows, columns):
        cell = np.array([column, row, column + 1, row + 1]) * ([cell_width, cell_height] * 2)
        colour = colour_of(int(scores[row, column].argmax()))
        opacity = round(230 * scores[row, column].max() ** 0.5)
        pen.rectangle(raw.placement.to_image(cell).tolist(), fill=(*colour, opacity), outline=(0, 0, 0, 110))
    for line, label in enumerate(np.flatnonzero(scores.max((0, 1)) > LEGEND_SCORE).tolist()):
        strip = tag(drawn_name(detector.names[label], label), font_size(image), colour_of(label))
        image.paste(strip, (0, line * (strip.height + 1)))
    return image
