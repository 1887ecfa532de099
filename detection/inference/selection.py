"""From a head's boxes and scores to detections: the score threshold, the cap on candidates, and NMS.

A candidate is a (box, class) pair, so one box can be found under several classes.
"""

from dataclasses import replace

import numpy as np

from detection.boxes import Detections
from detection.inference import nms_cuda
from detection.inference.nms import greedy_nms, is_kept, voted_boxes
from detection.inference.nms_cuda import BOX, LABEL, MAX_CANDIDATES, SCORE
from minidl import Array


def select(
    boxes: np.ndarray, scores: np.ndarray, min_scores: np.ndarray, iou: float, beta: float | None, voting: bool = False
) -> Detections:
    """Returns one image's detections, for its (boxes, 4) boxes, (boxes, classes) scores and (classes,) thresholds."""
    classes = scores.shape[1]
    pairs = np.flatnonzero(scores > min_scores.min())  # NumPy compares with one number faster than with a short row
    if min_scores.max() > min_scores.min():
        pairs = pairs[scores.take(pairs) > min_scores.take(pairs % classes)]
    pair_scores = scores.take(pairs)
    best = best_first(pair_scores, MAX_CANDIDATES)
    cutoff = float(pair_scores[best[-1]]) if len(pairs) > MAX_CANDIDATES else None
    box_indices, labels = np.divmod(pairs[best], classes)
    candidates = Detections(boxes.take(box_indices, 0), pair_scores[best], labels, cutoff=cutoff)
    return kept_of(candidates, greedy_nms(candidates.boxes, candidates.labels, iou, beta), voting)


def kept_of(candidates: Detections, winners: np.ndarray, voting: bool) -> Detections:
    """Returns the candidates that NMS keeps. With `voting`, those that each suppressed have a say in its box."""
    kept = candidates[np.flatnonzero(is_kept(winners))]
    if not voting or len(kept) == len(candidates):
        return kept
    return replace(kept, boxes=voted_boxes(candidates.boxes, candidates.scores, winners))


def best_first(scores: np.ndarray, limit: int) -> np.ndarray:
    """Returns the indices of the `limit` highest of (count,) positive scores, best first. Equals keep their order."""
    # A stable argsort is several times slower than a plain sort. So, as in candidates.cu, each key holds a score's
    # bits, which are ordered as positive floats are, above its index.
    score_bits = scores.astype(np.float32, copy=False).view(np.int32).astype(np.int64)
    keys = (-score_bits << 32) | np.arange(len(scores))
    if len(keys) > limit:
        keys = np.partition(keys, limit)[:limit]
    return np.sort(keys) & 0xFFFFFFFF


def select_on_gpu(
    boxes: Array, scores: Array, min_scores: Array, iou: Array, beta: float | None
) -> tuple[Array, Array]:
    """Returns a table and a count of candidates for each image of a batch, still on the GPU, for `read_table`."""
    tables, counts = nms_cuda.candidate_tables(boxes, scores, min_scores)
    nms_cuda.suppress(tables, counts, iou, beta)
    return tables, counts


def read_table(table: np.ndarray, count: int, voting: bool = False) -> Detections:
    """Returns what `select` does, from one image's (rows, 6) table and its count of candidates before the cap."""
    cutoff = float(table[-1, SCORE]) if count > MAX_CANDIDATES else None
    rows = table[:count]
    candidates = Detections(rows[:, BOX], rows[:, SCORE], rows[:, LABEL].astype(int), cutoff=cutoff)
    return kept_of(candidates, nms_cuda.winners_in(rows), voting)


def describe_cap(where: str, cutoff: float) -> str:
    """Returns the warning that the cap on candidates has cost some detections."""
    return (
        f"{where} had more than {MAX_CANDIDATES:,} candidate boxes, the most that NMS takes, so some that score "
        f"{cutoff:.3g} or less are missing. If there really are that many objects, cut the image into tiles"
    )
