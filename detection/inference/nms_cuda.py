"""Launches the kernels of nms.cu and candidates.cu. They work on tables with a row for each candidate."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from minidl import Array, array_module, cuda

MAX_CANDIDATES = 4096  # of an image's (box, class) pairs, which go on to NMS. Their keys fill a block's shared memory.
BLOCK_THREADS = 256

# The columns of a table, as `Candidate` in nms.cu has them.
BOX = slice(0, 4)
SCORE = 4
LABEL = 5
COLUMNS = 6
PLAIN_IOU = -1.0  # as beta


def nms_kernel(name: str, dtype: np.dtype) -> cuda.Kernel:
    return cuda.Kernel(Path(__file__).with_name("nms.cu"), name).of(T=dtype)


def candidates_kernel(name: str) -> cuda.Kernel:
    return cuda.Kernel(Path(__file__).with_name("candidates.cu"), name).of(MAX_CANDIDATES=MAX_CANDIDATES)


def variants() -> Iterator[cuda.Kernel]:
    """Yields a kernel of each source that can be compiled."""
    yield nms_kernel("nms", np.dtype(np.float32))
    yield nms_kernel("nms", np.dtype(np.float64))
    yield candidates_kernel("collect")


def as_table(boxes: Array, labels: Array) -> Array:
    """Returns the (count, 6) table of (count, 4) boxes. They come best first, so their scores are not needed."""
    table = array_module(boxes).zeros((len(boxes), COLUMNS), boxes.dtype)
    table[:, BOX] = boxes
    table[:, LABEL] = labels
    return table


def winners_in(table: Array) -> Array:
    """Returns the (count,) winners that a kernel has noted in the labels of a (count, 6) table."""
    xp = array_module(table)
    labels = table[:, LABEL].astype(int)
    return xp.where(labels < 0, -1 - labels, xp.arange(len(table)))


def plain_nms(boxes: Array, labels: Array, threshold: float, beta: float | None) -> Array:
    """Returns the (count,) winners of nms.py's `greedy_nms`, with one launch for each box."""
    table = as_table(boxes, labels)
    kernel = nms_kernel("suppress_by", table.dtype)
    for best in range(len(table)):
        kernel.launch_over(len(table), table, len(table), best, threshold, PLAIN_IOU if beta is None else beta)
    return winners_in(table)


def greedy_nms(boxes: Array, labels: Array, threshold: float, beta: float | None) -> Array:
    """Returns the (count,) winners of nms.py's `greedy_nms`, with one launch."""
    xp = array_module(boxes)
    table = as_table(boxes, labels)
    suppress(table[None], xp.full(1, len(table), np.int32), xp.full(1, threshold, table.dtype), beta)
    return winners_in(table)


def suppress(tables: Array, counts: Array, iou: Array, beta: float | None) -> None:
    """Does NMS in place on (images, rows, 6) tables, with (images,) counts of rows and a (1,) threshold."""
    images, rows, _ = tables.shape
    kernel = nms_kernel("nms", tables.dtype)
    kernel.launch(images, BLOCK_THREADS, tables, counts, rows, iou, PLAIN_IOU if beta is None else beta)


def candidate_tables(boxes: Array, scores: Array, min_scores: Array) -> tuple[Array, Array]:
    """Returns (images, rows, 6) tables of the best candidates, and the (images,) number of candidates before the cap.

    `boxes` is (images, boxes, 4), `scores` is (images, boxes, classes) and `min_scores` is (classes,).
    Its shapes are fixed and it reads nothing back, so it can be part of a CUDA graph.
    """
    xp = array_module(boxes)
    images, box_count, classes = scores.shape
    pairs = box_count * classes
    rows = min(pairs, MAX_CANDIDATES)
    boxes = xp.ascontiguousarray(boxes, np.float32)
    scores = xp.ascontiguousarray(scores, np.float32)
    keys = xp.empty((images, pairs), np.uint64)
    counts = xp.zeros(images, np.int32)
    tables = xp.empty((images, rows, COLUMNS), np.float32)
    candidates_kernel("collect").launch_over(scores.size, scores, min_scores, keys, counts, images, pairs, classes)
    fill_tables = candidates_kernel("fill_tables")
    fill_tables.launch(images, BLOCK_THREADS, keys, counts, boxes, tables, rows, box_count, classes)
    return tables, counts
