"""Each head's `decode` as ONNX nodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from detection.boxes import Size
from detection.formats.onnx_graph import Graph
from detection.heads import Head
from detection.heads.anchor_grid import AnchorGrid, anchor_table
from detection.heads.branched import BranchedHead
from detection.heads.yolov1 import GridHead
from detection.heads.yolov1_logistic import LogisticGridHead
from detection.heads.yolov3 import MAX_LOG_SIZE, AnchorHead


class Decoded(NamedTuple):
    centres: str  # (batch, boxes, 2), in pixels
    sizes: str  # (batch, boxes, 2)
    scores: str  # (batch, boxes, classes)


def decode_anchors(graph: Graph, head: AnchorHead, outputs: list[str], size: Size) -> Decoded:
    grid = AnchorGrid.of(anchor_table(head.scales, size)[None])
    maps = [
        graph.reshape(graph.channels_last(output), scale.num_predictions(size), head.length)
        for output, scale in zip(outputs, head.scales, strict=True)
    ]
    predictions = graph("Concat", *maps, axis=1)
    xy = graph.slice(predictions, 0, 2, axis=2)
    wh = graph.slice(predictions, 2, 4, axis=2)
    objectness = graph("Sigmoid", graph.slice(predictions, 4, 5, axis=2))
    logits = graph.slice(predictions, 5, head.length, axis=2)

    centres = graph("Add", graph("Mul", graph("Sigmoid", xy), grid.reach), grid.origin)
    if head.new_coords:
        root = graph("Sigmoid", wh)
        sizes = graph("Mul", graph("Mul", root, root), 4 * grid.anchor)
    else:
        sizes = graph("Mul", graph("Exp", graph("Min", wh, MAX_LOG_SIZE)), grid.anchor)
    classes = graph("Softmax", logits, axis=2) if head.softmax else graph("Sigmoid", logits)
    return Decoded(centres, sizes, scores=graph("Mul", classes, objectness))


def decode_grid(graph: Graph, head: GridHead, outputs: list[str], size: Size) -> Decoded:
    columns, rows = head.grid(size)
    num_cells = rows * columns
    num_boxes = num_cells * head.boxes
    length = head.classes + 5 * head.boxes
    cells = graph.reshape(graph.channels_last(outputs[0]), num_cells, length)
    classes = graph.slice(cells, 0, head.classes, axis=2)
    boxes = graph.reshape(graph.slice(cells, head.classes, length, axis=2), num_boxes, 5)
    confidence = graph.slice(boxes, 0, 1, axis=2)
    xy = graph.slice(boxes, 1, 3, axis=2)
    wh = graph.slice(boxes, 3, 5, axis=2)

    cell_of_box = np.array([[(column, row) for row, column, _ in np.ndindex(rows, columns, head.boxes)]], float)
    centres = graph("Mul", graph("Add", xy, cell_of_box), head.cell_in_pixels(size).reshape(1, 1, 2))
    if isinstance(head, LogisticGridHead):
        confidence = graph("Sigmoid", confidence)
        sizes = graph("Exp", graph("Min", wh, MAX_LOG_SIZE))
    else:
        confidence = graph("Clip", confidence, 0.0, 1.0)
        sizes = graph("Mul", wh, wh) if head.sqrt else graph("Abs", wh)
    sizes = graph("Mul", sizes, head.unit_in_pixels(size).reshape(1, 1, 2))
    classes = graph("Softmax", classes, axis=2) if head.has_class_logits else graph("Clip", classes, 0.0, 1.0)
    classes_of_box = graph.reshape(graph("Concat", *[classes] * head.boxes, axis=2), num_boxes, head.classes)
    return Decoded(centres, sizes, scores=graph("Mul", classes_of_box, confidence))


def decode_branches(graph: Graph, head: BranchedHead, outputs: list[str], size: Size) -> Decoded:
    parts = [add_decoder(graph, part.head, [outputs[index] for index in part.outputs], size) for part in head.parts]
    return Decoded(
        centres=graph("Concat", *(part.centres for part in parts), axis=1),
        sizes=graph("Concat", *(part.sizes for part in parts), axis=1),
        scores=graph("Concat", *(part.scores for part in parts), axis=1),
    )


DECODERS: dict[type[Head], Callable[[Graph, Any, list[str], Size], Decoded]] = {
    AnchorHead: decode_anchors,
    GridHead: decode_grid,
    LogisticGridHead: decode_grid,
    BranchedHead: decode_branches,
}


def add_decoder(graph: Graph, head: Head, outputs: list[str], size: Size) -> Decoded:
    """The head's boxes and scores. Raises NotImplementedError for a head that decodes in a way of its own."""
    if head.decoder not in DECODERS:
        raise NotImplementedError(f"the decoding of a {type(head).__name__}")
    return DECODERS[head.decoder](graph, head, outputs, size)
