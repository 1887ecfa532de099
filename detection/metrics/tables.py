"""The ground truth and the detections of a whole data set, as tables with a row for each box.

With flat arrays, every image is matched at once, and no Python loop runs over the boxes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detection.boxes import Detections, area, intersection, paired_iou
from detection.data.dataset import Dataset

PAIRS_AT_ONCE = 1 << 20  # bounds the memory on crowded images


def image_of_each_row(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns, for the rows of each image's array joined end to end, the index of their image."""
    return np.repeat(np.arange(len(arrays)), [len(array) for array in arrays])


def rank_among_equals(keys: np.ndarray) -> np.ndarray:
    """Returns how many equal keys come before each of the (count,) sorted keys."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def group_keys(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns a number for each row that is the same for rows of one image and class."""
    return images.astype(np.int64) << 32 | labels


class GroundTruthTable(NamedTuple):
    """The ground truth: the objects, and then the crowd regions."""

    images: np.ndarray  # (rows,) indices into the data set
    labels: np.ndarray  # (rows,)
    boxes: np.ndarray  # (rows, 4)
    areas: np.ndarray  # (rows,) for COCO's sizes
    difficult: np.ndarray  # (rows,) bool
    crowd: np.ndarray  # (rows,) bool

    @classmethod
    def of(cls, data: Dataset) -> "GroundTruthTable":
        objects = [sample.boxes for sample in data]
        crowds = [sample.crowds for sample in data]
        object_count = sum(map(len, objects))
        crowd_count = sum(map(len, crowds))
        return cls(
            images=np.concatenate([image_of_each_row(objects), image_of_each_row(crowds)]),
            labels=np.concatenate([sample.labels for sample in data] + [sample.crowd_labels for sample in data]),
            boxes=np.concatenate(objects + crowds),
            areas=np.concatenate([sample.areas for sample in data] + [np.zeros(crowd_count)]),
            difficult=np.concatenate([sample.difficult for sample in data] + [np.zeros(crowd_count, bool)]),
            crowd=np.repeat([False, True], [object_count, crowd_count]),
        )

    @property
    def ignored(self) -> np.ndarray:
        """Returns the (rows,) mask of what VOC's protocol neither asks a detector to find nor blames it for finding."""
        return self.difficult | self.crowd

    def rows(self, chosen: np.ndarray) -> "GroundTruthTable":
        return GroundTruthTable(*(column[chosen] for column in self))


class DetectionTable(NamedTuple):
    """Detections by class, then best first, then by image: the order of the precision-recall curves."""

    images: np.ndarray  # (rows,) indices into the data set
    labels: np.ndarray  # (rows,)
    boxes: np.ndarray  # (rows, 4)
    scores: np.ndarray  # (rows,)

    @classmethod
    def of(cls, found: Sequence[Detections], label_map: np.ndarray | None = None) -> "DetectionTable":
        """Returns the table of each image's detections. `label_map` gives each class a new label, or -1 to drop it."""
        table = cls(
            images=image_of_each_row([detections.scores for detections in found]),
            labels=np.concatenate([detections.labels for detections in found]),
            boxes=np.concatenate([detections.boxes for detections in found]),
            scores=np.concatenate([detections.scores for detections in found]),
        )
        if label_map is not None:
            table = table._replace(labels=label_map[table.labels])
            table = table.rows(table.labels >= 0)
        return cls.ordered(*table)

    @classmethod
    def ordered(cls, images: np.ndarray, labels: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> "DetectionTable":
        """Returns the table of columns whose rows are in any order."""
        order = np.lexsort([images, -scores, labels])
        return cls(images[order], labels[order].astype(int), boxes[order].astype(float), scores[order])

    def rows(self, chosen: np.ndarray) -> "DetectionTable":
        return DetectionTable(*(column[chosen] for column in self))

    def class_spans(self, classes: int) -> list[slice]:
        """Returns the rows of each class."""
        edges = np.searchsorted(self.labels, np.arange(classes + 1))
        return [slice(edges[label], edges[label + 1]) for label in range(classes)]


class Pairs(NamedTuple):
    """Detections and ground-truth boxes that overlap, as rows of their tables."""

    detections: np.ndarray  # (pairs,)
    ground_truth: np.ndarray  # (pairs,)
    overlaps: np.ndarray  # (pairs,)

    def rows(self, chosen: np.ndarray) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))

    def best_of_each_detection(self) -> "Pairs":
        """Returns, for each detection that has a pair, the one of the largest overlap."""
        order = np.lexsort([-self.overlaps, self.detections])
        _, firsts = np.unique(self.detections[order], return_index=True)
        return self.rows(order[firsts])

    def first_of_each_ground_truth(self) -> "Pairs":
        """Returns, for each ground-truth box that has a pair, the one that comes first."""
        _, firsts = np.unique(self.ground_truth, return_index=True)
        return self.rows(firsts)


def overlapping(
    found: DetectionTable, ground_truth: GroundTruthTable, min_overlap: float, any_class: bool = False
) -> Pairs:
    """Returns the pairs of one image and class that overlap by `min_overlap` or more, in the detections' order.

    Overlap is IoU. With a crowd region, it is the fraction of the detection that lies inside.
    """
    detection_keys = found.images if any_class else group_keys(found.images, found.labels)
    truth_keys = ground_truth.images if any_class else group_keys(ground_truth.images, ground_truth.labels)
    # Sorted by key, the ground truth that a detection is compared with is one run of rows.
    by_key = np.argsort(truth_keys, kind="stable")
    starts = np.searchsorted(truth_keys[by_key], detection_keys, "left")
    counts = np.searchsorted(truth_keys[by_key], detection_keys, "right") - starts

    parts = []
    cuts = np.searchsorted(np.cumsum(counts), np.arange(PAIRS_AT_ONCE, counts.sum(), PAIRS_AT_ONCE))
    for rows in np.split(np.arange(len(counts)), cuts):
        detection_rows = np.repeat(rows, counts[rows])
        truth_rows = by_key[starts[detection_rows] + rank_among_equals(detection_rows)]
        detected = found.boxes[detection_rows]
        true = ground_truth.boxes[truth_rows]
        overlaps = paired_iou(detected, true)
        crowd = ground_truth.crowd[truth_rows]
        overlaps[crowd] = intersection(detected[crowd], true[crowd]) / np.maximum(area(detected[crowd]), 1e-300)
        parts.append(Pairs(detection_rows, truth_rows, overlaps).rows(overlaps >= min_overlap))
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def precision_at_each_hit(hit: np.ndarray) -> np.ndarray:
    """Returns the (hits,) interpolated precision after each hit, for a (detections,) mask that is best first.

    That is the best precision at that recall or more. Recall rises only at hits, so this is the whole curve.
    """
    detections_so_far = np.flatnonzero(hit) + 1
    hits_so_far = np.arange(1, len(detections_so_far) + 1)
    precision = hits_so_far / detections_so_far
    return np.maximum.accumulate(precision[::-1])[::-1]
