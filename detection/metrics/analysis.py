"""Evaluation: the figures of some detections, the score threshold that suits them best, and their mistakes there."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from detection.data.dataset import Dataset
from detection.errors import InputError
from detection.metrics import coco, voc
from detection.metrics.tables import DetectionTable, GroundTruthTable, overlapping

THRESHOLD_WITHOUT_HITS = 0.25  # F1 is then 0 at every score
CONFIDENT_SCORE = 0.5
NEAR_IOU = 0.3  # a false alarm this near a label of its class is a loose box or a duplicate, and not a label error


class Counts(NamedTuple):
    """Outcomes at a threshold. The three arrays have one shape: an entry for each class, image or threshold."""

    hits: np.ndarray  # true positives
    misses: np.ndarray  # false negatives
    false_alarms: np.ndarray  # false positives

    @property
    def precision(self) -> np.ndarray:
        """Returns the fraction of the detections that are right, or 0 where there are none."""
        return self.hits / np.maximum(self.hits + self.false_alarms, 1)

    @property
    def recall(self) -> np.ndarray:
        """Returns the fraction of the ground truth that is found, or 0 where there is none."""
        return self.hits / np.maximum(self.hits + self.misses, 1)

    @property
    def f1(self) -> np.ndarray:
        """Returns the harmonic mean of precision and recall."""
        return 2 * self.hits / np.maximum(2 * self.hits + self.misses + self.false_alarms, 1)

    def at(self, index: int) -> "Counts":
        return Counts(self.hits[index], self.misses[index], self.false_alarms[index])

    def total(self) -> "Counts":
        return Counts(self.hits.sum(), self.misses.sum(), self.false_alarms.sum())

    def rates(self) -> dict[str, float]:
        """Returns the precision, recall and F1 of a single entry."""
        return {"precision": float(self.precision), "recall": float(self.recall), "f1": float(self.f1)}


class Outcomes(NamedTuple):
    """Masks over the two tables, at a threshold."""

    hit: np.ndarray  # (detections,)
    false_alarm: np.ndarray  # (detections,)
    missed: np.ndarray  # (ground_truth,)


class LabelError(NamedTuple):
    """A confident detection that no label of its class explains."""

    image: int
    label: int
    score: float
    box: np.ndarray  # (4,)
    labelled_as: int | None  # the class of the label in its place, if there is one


class Evaluation:
    """Detections matched to a data set's ground truth. Hits, misses and false alarms follow VOC's protocol."""

    def __init__(self, found: DetectionTable, data: Dataset) -> None:
        if not data.class_counts().any():
            raise InputError("the data has no boxes to evaluate on")
        self.found = found
        self.data = data
        self.classes = len(data.names)
        self.ground_truth = GroundTruthTable.of(data)
        self.matches = voc.match(found, self.ground_truth)
        self.curves = voc.curves(found, self.ground_truth, self.classes, self.matches)

    @functools.cached_property
    def coco(self) -> coco.Summary:
        return coco.summarize(self.found, self.ground_truth, self.classes)

    def figures(self) -> dict[str, Any]:
        """Returns the value of `minidl eval --json`. Classes with no ground truth stay out of it and of the means."""
        counts = self.class_counts()
        classes = {
            self.data.names[label]: {
                "truths": curve.truth_count,
                "voc07": curve.voc07,
                "voc12": curve.voc12,
                "coco": self.coco.class_aps[label],
                **counts.at(label).rates(),
            }
            for label, curve in self.curves.items()
        }
        return {
            "images": len(self.data),
            "voc07": coco.mean(np.array([curve.voc07 for curve in self.curves.values()])),
            "voc12": coco.mean(np.array([curve.voc12 for curve in self.curves.values()])),
            "coco": list(self.coco.figures.values()),
            "threshold": self.threshold,
            **counts.total().rates(),
            "classes": classes,
        }

    def counts_above(self, thresholds: np.ndarray, label: int | None = None) -> Counts:
        """Returns the counts for the detections that score above each of (count,) thresholds, in one class or all."""
        detections = self.found.labels == label if label is not None else np.True_
        ground_truth = self.ground_truth.labels == label if label is not None else np.True_

        def count_above(scores: np.ndarray) -> np.ndarray:
            return len(scores) - np.searchsorted(np.sort(scores), thresholds, "right")

        hits = count_above(self.found.scores[self.matches.hit & detections])
        false_alarms = count_above(self.found.scores[self.matches.false_alarm & detections])
        return Counts(hits, np.count_nonzero(~self.ground_truth.ignored & ground_truth) - hits, false_alarms)

    @functools.cached_property
    def threshold(self) -> float:
        """Returns the score threshold with the best F1 over all the classes together: the highest, if several tie."""
        scores = self.found.scores
        hit_scores = np.unique(scores[self.matches.hit])[::-1]  # F1 rises only where a hit comes in
        if not len(hit_scores):
            return THRESHOLD_WITHOUT_HITS
        f1 = self.counts_above(np.nextafter(hit_scores, -np.inf)).f1
        lowest_kept = hit_scores[f1.argmax()]
        highest_dropped = scores[scores < lowest_kept].max(initial=0 if lowest_kept > 0 else -np.inf)
        return short_number_between(highest_dropped, lowest_kept)

    @functools.cached_property
    def outcomes(self) -> Outcomes:
        """Returns the hits, false alarms and misses at the threshold."""
        kept = self.found.scores > self.threshold
        hit = self.matches.hit & kept
        missed = ~self.ground_truth.ignored
        missed[self.matches.truth[hit]] = False
        return Outcomes(hit, self.matches.false_alarm & kept, missed)

    def count_by(self, detection_groups: np.ndarray, truth_groups: np.ndarray, groups: int) -> Counts:
        """Returns the (groups,) counts at the threshold, given the group of each row of the two tables."""
        return Counts(
            hits=np.bincount(detection_groups[self.outcomes.hit], minlength=groups),
            misses=np.bincount(truth_groups[self.outcomes.missed], minlength=groups),
            false_alarms=np.bincount(detection_groups[self.outcomes.false_alarm], minlength=groups),
        )

    def class_counts(self) -> Counts:
        """Returns the (classes,) counts at the threshold."""
        return self.count_by(self.found.labels, self.ground_truth.labels, self.classes)

    def image_counts(self) -> Counts:
        """Returns the (images,) counts at the threshold."""
        return self.count_by(self.found.images, self.ground_truth.images, len(self.data))

    def worst_first(self) -> np.ndarray:
        """Returns the (images,) positions in the data set, by their misses plus false alarms."""
        counts = self.image_counts()
        return np.lexsort([counts.hits, -(counts.misses + counts.false_alarms)])

    def confusion(self) -> np.ndarray:
        """Returns the counts at the threshold as [true class, detected class]. The last of each is the background.

        Hits are on the diagonal. A false alarm on a missed object of another class is one confusion.
        """
        false_alarms = self.found.rows(self.outcomes.false_alarm)
        false_alarms = false_alarms.rows(np.argsort(-false_alarms.scores, kind="stable"))
        misses = self.ground_truth.rows(self.outcomes.missed)
        pairs = overlapping(false_alarms, misses, voc.MIN_IOU, any_class=True)
        pairs = pairs.rows(false_alarms.labels[pairs.detections] != misses.labels[pairs.ground_truth])
        confused = pairs.best_of_each_detection().first_of_each_ground_truth()

        background = self.classes
        matrix = np.diag(np.append(self.class_counts().hits, 0))
        detected_as = np.full(len(misses.labels), background)
        detected_as[confused.ground_truth] = false_alarms.labels[confused.detections]
        np.add.at(matrix, (misses.labels, detected_as), 1)
        np.add.at(matrix[background], np.delete(false_alarms.labels, confused.detections), 1)
        return matrix

    def label_errors(self) -> list[LabelError]:
        """Returns the confident false alarms that are near no label of their class, best first."""
        suspects = self.found.rows(self.matches.false_alarm & (self.found.scores >= CONFIDENT_SCORE))
        explained = overlapping(suspects, self.ground_truth, NEAR_IOU).detections
        suspects = suspects.rows(np.setdiff1d(np.arange(len(suspects.scores)), explained))
        objects = self.ground_truth.rows(~self.ground_truth.crowd)
        others = overlapping(suspects, objects, voc.MIN_IOU, any_class=True).best_of_each_detection()
        labelled_as = dict(zip(others.detections.tolist(), objects.labels[others.ground_truth].tolist(), strict=True))
        return [
            LabelError(
                image=int(suspects.images[row]),
                label=int(suspects.labels[row]),
                score=float(suspects.scores[row]),
                box=suspects.boxes[row],
                labelled_as=labelled_as.get(row),
            )
            for row in np.argsort(-suspects.scores, kind="stable").tolist()
        ]


def short_number_between(low: np.floating, high: np.floating) -> float:
    """Returns a number just below `high` and above `low`, with three decimals if that is enough, to be typed in."""
    for decimals in range(3, 17):
        number = (math.ceil(float(high) * 10**decimals) - 1) / 10**decimals
        if low < number < high:  # compared in the scores' own precision, as the detector will
            return number
    return float(low)
