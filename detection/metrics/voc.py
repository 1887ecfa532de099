"""Pascal VOC's protocol: a detection takes the ground truth that it overlaps most, and is false if that is taken."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from detection.metrics.tables import DetectionTable, GroundTruthTable, overlapping, precision_at_each_hit

MIN_IOU = 0.5
ELEVEN_RECALLS = [Fraction(tenths, 10) for tenths in range(11)]  # exact: in floats, 3 * 0.1 is more than 3 / 10


class Matches(NamedTuple):
    """What became of each detection. One that is on a difficult object or in a crowd is neither hit nor false alarm."""

    hit: np.ndarray  # (detections,) bool: a true positive
    false_alarm: np.ndarray  # (detections,) bool: a false positive
    truth: np.ndarray  # (detections,) the row of the ground truth that a hit found, and -1 for the others


def match(found: DetectionTable, ground_truth: GroundTruthTable, min_iou: float = MIN_IOU) -> Matches:
    """Returns the hits and false alarms. Better detections choose first, so those below a score change none above."""
    pairs = overlapping(found, ground_truth, min_iou)
    pairs.overlaps[ground_truth.crowd[pairs.ground_truth]] = 0  # a crowd is taken only when no object fits
    chosen = pairs.best_of_each_detection()
    is_ignored = ground_truth.ignored[chosen.ground_truth]
    hits = chosen.rows(~is_ignored).first_of_each_ground_truth()

    truth = np.full(len(found.scores), -1)
    truth[hits.detections] = hits.ground_truth
    false_alarm = truth < 0
    false_alarm[chosen.detections[is_ignored]] = False
    return Matches(truth >= 0, false_alarm, truth)


class Curve(NamedTuple):
    """One class's precision-recall curve."""

    precisions: np.ndarray  # (hits,) at recall 1 / truth_count, 2 / truth_count, and so on; 0 from there on
    truth_count: int

    @property
    def voc12(self) -> float:
        """Returns the average precision as the area under the curve."""
        return float(self.precisions.sum() / self.truth_count)

    @property
    def voc07(self) -> float:
        """Returns the average precision as the mean at recall 0, 0.1 and so on to 1."""
        total = 0.0
        for recall in ELEVEN_RECALLS:
            hits_needed = max(math.ceil(recall * self.truth_count), 1)
            if hits_needed <= len(self.precisions):
                total += float(self.precisions[hits_needed - 1])
        return total / len(ELEVEN_RECALLS)


def curves(found: DetectionTable, ground_truth: GroundTruthTable, classes: int, matches: Matches) -> dict[int, Curve]:
    """Returns the curve of each class that has ground truth, by label."""
    truth_counts = np.bincount(ground_truth.labels[~ground_truth.ignored], minlength=classes).tolist()
    counted = matches.hit | matches.false_alarm
    return {
        label: Curve(precision_at_each_hit(matches.hit[rows][counted[rows]]), truth_counts[label])
        for label, rows in enumerate(found.class_spans(classes))
        if truth_counts[label]
    }
