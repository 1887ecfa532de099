"""Non-maximum suppression (NMS): of boxes of one class that overlap, only the best is kept.

`greedy_nms` is the definition. The fast paths below it keep the same boxes in less time.
"""

import numpy as np

from detection.boxes import as_boxes, paired_iou, to_centres
from detection.errors import InputError
from detection.inference import nms_cuda
from minidl import Array, array_module, cpu, device_of, on_gpu, replaceable, to_device

BLOCK_SIZE = 64  # boxes that `blocked_nms` compares with each other in one call


@replaceable
def greedy_nms(boxes: Array, labels: Array, threshold: float, beta: float | None) -> Array:
    """Returns each box's winner, (count,): the box that suppresses it, or itself if it is kept.

    The (count, 4) boxes come best first.
    """
    winners = array_module(boxes).arange(len(boxes))
    for best in range(len(boxes)):
        if winners[best] == best:  # a box that was suppressed suppresses no other
            worse = slice(best + 1, None)
            rivals = is_kept(winners)[worse] & (labels[worse] == labels[best])
            overlapping = overlaps(boxes[best], boxes[worse], threshold, beta)
            winners[worse][rivals & overlapping] = best
    return winners


def is_kept(winners: Array) -> Array:
    """Returns the (count,) mask of the boxes that are their own winners."""
    return winners == array_module(winners).arange(len(winners))


def voted_boxes(boxes: np.ndarray, scores: np.ndarray, winners: np.ndarray) -> np.ndarray:
    """Returns (kept, 4): for each kept box, the mean of itself and those that it suppressed, weighted by score².

    Their errors partly cancel. This is box voting (Gidaris and Komodakis, 2015). Scores must be above 0.
    """
    kept = np.flatnonzero(is_kept(winners))
    weights = np.square(scores, dtype=np.float64)
    sums = np.array([np.bincount(winners, weights * coordinate) for coordinate in boxes.T])
    return (sums[:, kept] / np.bincount(winners, weights)[kept]).T.astype(boxes.dtype)


def overlaps(a: Array, b: Array, threshold: float, beta: float | None) -> Array:
    """Returns whether (..., 4) boxes that broadcast overlap by more than the threshold: by IoU, or with `beta` DIoU.

    DIoU-NMS (Zheng et al., 2020) spares boxes whose centres lie apart, which are more likely to be two objects.
    """
    iou = paired_iou(a, b)
    above = iou > threshold
    if beta is not None:  # the penalty is never negative, so only these pairs need it
        a, b = array_module(a).broadcast_arrays(a, b)
        above[above] = iou[above] - distance_penalty(a[above], b[above], beta) > iou.dtype.type(threshold)
    return above


def distance_penalty(a: Array, b: Array, beta: float) -> Array:
    """Returns (distance between the centres² / diagonal of the enclosing box²) ** beta, for (count, 4) boxes."""
    xp = array_module(a)
    a = a.astype(np.float64)
    b = b.astype(np.float64)
    offset = to_centres(a)[:, :2] - to_centres(b)[:, :2]
    enclosing_size = xp.maximum(a[:, 2:], b[:, 2:]) - xp.minimum(a[:, :2], b[:, :2])
    return ((offset**2).sum(1) / (enclosing_size**2).sum(1)) ** beta


@greedy_nms.replace_when(lambda boxes, *_: not on_gpu(boxes))
def blocked_nms(boxes: np.ndarray, labels: np.ndarray, threshold: float, beta: float | None) -> np.ndarray:
    """Returns what `greedy_nms` does, with a few NumPy calls for each block of boxes and not for each box.

    The boxes queue up class by class. The block at the front does NMS within itself, from one matrix of overlaps.
    Its last class may go on behind it, so the boxes that it keeps of that class then suppress those.
    """
    winners = np.arange(len(boxes))
    queue = np.argsort(labels, kind="stable")
    coordinates = np.ascontiguousarray(boxes.T)  # (4, count): IoU reads one coordinate at a time
    while len(queue):
        block = queue[:BLOCK_SIZE]
        queue = queue[BLOCK_SIZE:]
        block_boxes = coordinates.take(block, 1).T
        block_labels = labels[block]
        suppresses = overlaps(block_boxes[:, None], block_boxes[None], threshold, beta)
        suppresses &= (block_labels[:, None] == block_labels) & (block[:, None] < block)
        kept = np.ones(len(block), bool)
        for best in np.flatnonzero(suppresses.any(1)).tolist():
            if kept[best]:
                losers = suppresses[best] & kept
                winners[block[losers]] = block[best]
                kept[losers] = False

        last_class = block_labels[-1]
        behind = queue[: np.searchsorted(labels[queue], last_class, "right")]
        if len(behind):
            ahead = kept & (block_labels == last_class)
            suppresses = overlaps(block_boxes[ahead, None], coordinates.take(behind, 1).T[None], threshold, beta)
            suppressed = suppresses.any(0)
            winners[behind[suppressed]] = block[ahead][suppresses[:, suppressed].argmax(0)]
            queue = np.concatenate([behind[~suppressed], queue[len(behind) :]])
    return winners


def is_worth_compiling(boxes: Array, *_: object) -> bool:
    """Returns whether the CPU's kernel takes the boxes. A single block is quick in NumPy, with no wait for Numba."""
    return len(boxes) > BLOCK_SIZE and boxes.dtype == np.float32 and not on_gpu(boxes) and cpu.available()


@greedy_nms.replace_when(is_worth_compiling)
def compiled_nms(boxes: np.ndarray, labels: np.ndarray, threshold: float, beta: float | None) -> np.ndarray:
    """Returns what `greedy_nms` does, from the kernel in nms_kernel.py."""
    boxes = np.ascontiguousarray(boxes)
    labels = np.ascontiguousarray(labels, np.int64)
    by_class = np.argsort(labels, kind="stable").astype(np.int64, copy=False)
    winners = np.empty(len(boxes), np.int64)
    beta = nms_cuda.PLAIN_IOU if beta is None else beta
    kernel = cpu.Kernel("detection.inference.nms_kernel", "greedy_nms")
    kernel.launch(1, boxes.size, boxes, labels, by_class, winners, len(boxes), threshold, beta)
    return winners


greedy_nms.replace_when(lambda boxes, *_: on_gpu(boxes))(nms_cuda.greedy_nms)


def nms(boxes: Array, scores: Array, labels: Array = None, iou: float = 0.45, *, beta: float | None = None) -> Array:
    """Returns the indices of the boxes to keep, best first, for (count, 4) boxes and (count,) scores and labels.

    Equal scores keep their order. With no labels, all boxes are of one class. With `beta`, it is DIoU-NMS.
    """
    boxes = as_boxes(boxes)
    xp = array_module(boxes)
    scores = to_device(scores, device_of(boxes)).astype(np.float64)
    labels = xp.zeros(len(boxes), int) if labels is None else to_device(labels, device_of(boxes))
    if not scores.shape == labels.shape == (len(boxes),):
        raise InputError(f"{len(boxes)} boxes need as many scores and labels, not {scores.shape} and {labels.shape}")
    if not 0 <= iou <= 1:
        raise InputError(f"iou must be from 0 to 1, not {iou}")
    if beta is not None and not beta >= 0:
        raise InputError(f"beta must be 0 or more, not {beta}")
    best_first = xp.argsort(-scores, kind="stable")
    if not len(boxes):
        return best_first
    _, classes = xp.unique(labels, return_inverse=True)  # any labels, as 0, 1, 2 and so on
    winners = greedy_nms(boxes[best_first], classes[best_first], float(iou), beta)
    return best_first[is_kept(winners)]
