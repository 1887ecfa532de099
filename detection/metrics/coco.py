"""COCO's protocol: a detection takes the best ground truth that is still free, at ten IoUs and for four sizes."""

from typing import NamedTuple

import numpy as np

from detection.boxes import area
from detection.metrics.tables import (
    DetectionTable,
    GroundTruthTable,
    group_keys,
    overlapping,
    precision_at_each_hit,
    rank_among_equals,
)

IOUS = np.linspace(0.5, 0.95, 10)
IOU_50 = 0  # positions in IOUS
IOU_75 = 5
RECALLS = np.linspace(0, 1, 101)
ALL, SMALL, MEDIUM, LARGE = SIZES = range(4)
MIN_AREAS = np.array([0, 0, 32**2, 96**2])  # of each size
MAX_AREAS = np.array([1e10, 32**2, 96**2, 1e10])
LIMITS = (1, 10, 100)  # on the detections of each image and class
FALSE_ALARM, HIT, IGNORED = range(3)


class Summary(NamedTuple):
    figures: dict[str, float]  # the twelve of pycocotools, in its order
    class_aps: list[float]  # each class's part of the first


def outside_sizes(areas: np.ndarray) -> np.ndarray:
    """Returns the (count, sizes) mask of the sizes that each of (count,) areas is not of."""
    return (areas[:, None] < MIN_AREAS) | (areas[:, None] > MAX_AREAS)


def ranks(found: DetectionTable) -> np.ndarray:
    """Returns each detection's (detections,) place among those of its image and class, from 0 for the best."""
    keys = group_keys(found.images, found.labels)
    order = np.argsort(keys, kind="stable")
    rank = np.empty(len(keys), int)
    rank[order] = rank_among_equals(keys[order])
    return rank


def match(found: DetectionTable, rank: np.ndarray, ground_truth: GroundTruthTable, ignored: np.ndarray) -> np.ndarray:
    """Returns FALSE_ALARM, HIT or IGNORED as (detections, sizes, IoUs). `ignored` is (ground_truth, sizes).

    Matching is greedy within an image and class, but these groups don't affect each other. So it goes in rounds:
    the best detections of all the groups choose at once, then their second best, and so on.
    """
    unmatched = np.where(outside_sizes(area(found.boxes)), IGNORED, FALSE_ALARM).astype(np.int8)
    outcomes = np.repeat(unmatched[..., None], len(IOUS), 2)
    taken = np.zeros((*ignored.shape, len(IOUS)), bool)
    pairs = overlapping(found, ground_truth, IOUS[0])
    if not len(pairs.detections):
        return outcomes
    order = np.lexsort([pairs.overlaps, pairs.detections, rank[pairs.detections]])  # a detection's best pair is last
    round_starts = np.flatnonzero(np.diff(rank[pairs.detections[order]])) + 1

    for rows in np.split(order, round_starts):
        offers = pairs.rows(rows)
        count = len(rows)
        available = (offers.overlaps[:, None, None] >= IOUS) & ~taken[offers.ground_truth]  # (pairs, sizes, IoUs)
        # A pair's priority is its position from 1, plus `count` if its ground truth is not ignored. So ground truth
        # that counts comes first, and then the larger overlap wins. Priority 0 is no match.
        position = np.arange(1, count + 1, dtype=np.int32)[:, None]
        priority = np.where(ignored[offers.ground_truth], position, position + count)
        first_pairs = np.flatnonzero(np.diff(offers.detections, prepend=-1))  # of each detection
        best = np.maximum.reduceat(np.where(available, priority[..., None], 0), first_pairs)

        chooser, size, iou = np.nonzero(best)
        chosen = offers.ground_truth[(best[chooser, size, iou] - 1) % count]
        outcomes[offers.detections[first_pairs[chooser]], size, iou] = np.where(ignored[chosen, size], IGNORED, HIT)
        taken[chosen, size, iou] = ~ground_truth.crowd[chosen]  # a crowd can be taken again and again
    return outcomes


def mean(values: np.ndarray) -> float:
    """Returns the mean over the classes that have ground truth, the others being NaN, or -1 if none has."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else -1.0


def summarize(found: DetectionTable, ground_truth: GroundTruthTable, classes: int) -> Summary:
    """Returns the twelve figures, and each class's AP."""
    rank = ranks(found)
    within_limit = rank < max(LIMITS)
    found = found.rows(within_limit)
    rank = rank[within_limit]
    ignored = outside_sizes(ground_truth.areas) | ground_truth.crowd[:, None]
    outcomes = match(found, rank, ground_truth, ignored)
    truth_counts = np.stack(
        [np.bincount(ground_truth.labels[~ignored[:, size]], minlength=classes) for size in SIZES], 1
    )

    ap = np.full((classes, len(SIZES), len(IOUS)), np.nan)
    recall = np.full((classes, len(SIZES), len(IOUS), len(LIMITS)), np.nan)
    for label, rows in enumerate(found.class_spans(classes)):
        class_outcomes = np.ascontiguousarray(outcomes[rows].transpose(1, 2, 0))  # (sizes, IoUs, detections)
        for size in np.flatnonzero(truth_counts[label]):
            total = truth_counts[label, size]
            hit_at_recall = np.searchsorted(np.arange(1, total + 1) / total, RECALLS)  # the first that reaches it
            for iou, ranked in enumerate(class_outcomes[size]):
                precisions = precision_at_each_hit(ranked[ranked != IGNORED] == HIT)
                reached = hit_at_recall[hit_at_recall < len(precisions)]
                ap[label, size, iou] = precisions[reached].sum() / len(RECALLS)
                hit_ranks = rank[rows][ranked == HIT]
                recall[label, size, iou] = (hit_ranks[:, None] < LIMITS).sum(0) / total

    sizes = {"small": SMALL, "medium": MEDIUM, "large": LARGE}
    parts = {"mAP50-95": ap[:, ALL], "AP50": ap[:, ALL, IOU_50], "AP75": ap[:, ALL, IOU_75]}
    parts |= {f"AP {name}": ap[:, size] for name, size in sizes.items()}
    parts |= {f"AR{limit}": recall[:, ALL, :, index] for index, limit in enumerate(LIMITS)}
    parts |= {f"AR {name}": recall[:, size, :, -1] for name, size in sizes.items()}
    return Summary({name: mean(part) for name, part in parts.items()}, [mean(row) for row in ap[:, ALL]])
