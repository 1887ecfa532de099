"""Runs a detector over a data set, and scores it."""

from pathlib import Path
from typing import Any

import numpy as np

from detection.boxes import Detections
from detection.console import progress, say
from detection.data.dataset import Dataset, label_map
from detection.data.names import listed
from detection.errors import InputError
from detection.inference.detector import SCORE, Detector
from detection.inference.selection import describe_cap
from detection.metrics.analysis import Evaluation
from detection.metrics.report import report_folder, save_report
from detection.metrics.tables import DetectionTable
from minidl.distributed import World

LOWEST_SCORE = 0.001  # average precision needs the whole curve


def detect_all(
    detector: Detector, data: Dataset, world: World | None = None, *, warn_of_cap_above: float = SCORE
) -> DetectionTable:
    """Returns the detections in all the images, of the classes that the data has and with its labels.

    With a `world`, each of its processes looks at some of the images, and all get the whole table.
    A network that is still learning always meets the cap on candidates, far down: see `warn_of_cap_above`.
    """
    world = world or World()
    labels = label_map(detector.names, data)
    paths = data[world.rank :: world.size].paths
    stream = detector.stream(paths, LOWEST_SCORE, classes=np.flatnonzero(labels >= 0).tolist(), warn_of_cap=False)
    parts = world.gather(list(progress(stream, "evaluating", len(paths), delay=1)))
    found: list[Detections] = [parts[index % world.size][index // world.size] for index in range(len(data))]
    cutoffs = [detections.cutoff for detections in found if detections.cutoff is not None]
    if cutoffs and max(cutoffs) > warn_of_cap_above:
        say(describe_cap(f"{len(cutoffs)} of {len(data)} image(s)", max(cutoffs)))
    return DetectionTable.of(found, labels)


def score(found: DetectionTable, data: Dataset) -> dict[str, Any]:
    """Returns the figures of a table of detections."""
    return Evaluation(found, data).figures()


def evaluation_of(detector: Detector, data: Dataset) -> Evaluation:
    """Returns the detector's Evaluation, and says what it leaves out."""
    if not data.class_counts().any():
        raise InputError("the data has no boxes to evaluate on")
    labels = label_map(detector.names, data)
    others = [name for name, label in zip(detector.names, labels, strict=True) if label < 0]
    if others:
        say(f"{len(others)} of the model's classes are not in the data, and so are not scored: {listed(others, 5)}")
    return Evaluation(detect_all(detector, data, warn_of_cap_above=0), data)


def evaluate(detector: Detector, data: Dataset, out: str | Path | None = None) -> dict[str, Any]:
    """Returns the figures that `minidl eval` prints. Given `out`, it saves plots and lists of mistakes there."""
    if not (isinstance(detector, Detector) and isinstance(data, Dataset)):
        raise TypeError("evaluate takes a Detector and a Dataset, as from Detector(network) and read_dataset(path)")
    folder = None if out is None else report_folder(out)  # first, so that a refusal wastes no time
    evaluation = evaluation_of(detector, data)
    if folder is not None:
        save_report(evaluation, folder)
    return evaluation.figures()
