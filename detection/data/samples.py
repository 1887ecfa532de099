"""Checks a record's boxes against its image, and makes a Sample of it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from detection.boxes import Size
from detection.data.dataset import Sample
from detection.data.findings import Findings
from detection.data.readers.records import Corners, Label, Record
from detection.errors import InputError

MAX_BOXES = 10_000  # in one image
ROUNDING = 0.01  # pixels by which a box may cross an edge without being counted as clipped
CONVENTION = 2  # pixels by which tools differ on where an edge is
SLIVER = 0.02  # of the image's longer side: a box that overshoots by less is clipped, however little of it is left


def box_problem(label: Label, record: Record, cause: str) -> InputError:
    box = ", ".join(f"{value:g}" for value in label.corners)
    return InputError(f"the box ({box}) of '{Path(record.name).name}' {cause}", record.file, label.line)


def clipped(corners: Corners, label: Label, record: Record, size: Size, findings: Findings) -> Corners:
    """Returns the part of a box that is inside the image. It refuses one that seems to be for another image."""
    x1, y1, x2, y2 = corners
    width, height = size
    overshoot = max(-x1, -y1, x2 - width, y2 - height)
    if overshoot > CONVENTION and record.stated_size not in (None, size):
        stated_width, stated_height = record.stated_size or size
        if max(x2 - stated_width, y2 - stated_height) <= CONVENTION < max(x2 - width, y2 - height):
            cause = f"is for an image of {stated_width}x{stated_height}, but this is {width}x{height}"
            raise box_problem(label, record, f"{cause}: was it resized or turned since?")
    # More than half of a box's width or height is outside when its centre is.
    centre_x = (x1 + x2) / 2
    centre_y = (y1 + y2) / 2
    centre_overshoot = max(-centre_x, -centre_y, centre_x - width, centre_y - height)
    if centre_overshoot > CONVENTION and overshoot > CONVENTION + SLIVER * max(size):
        cause = f"lies mostly outside its {width}x{height} image: was that resized or turned since?"
        raise box_problem(label, record, cause)
    if overshoot > ROUNDING:
        findings.note("box(es) clipped to the image", record.file)
    return max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)


def checked_box(label: Label, record: Record, size: Size, findings: Findings) -> Corners | None:
    """Returns the label's corners in pixels, inside the image, or None for a box of no size."""
    x1, y1, x2, y2 = label.corners
    width, height = size
    if x2 < x1 or y2 < y1:
        raise box_problem(label, record, "has a negative width or height")
    if x2 > x1 and y2 > y1:
        if record.in_fractions:
            x1 *= width
            y1 *= height
            x2 *= width
            y2 *= height
        elif x2 <= 1 and y2 <= 1 and x2 > 0 and x2 - x1 < 1:
            raise box_problem(label, record, "looks like fractions, but this format is in pixels")
        if x1 < 0 or y1 < 0 or x2 > width or y2 > height:
            x1, y1, x2, y2 = clipped((x1, y1, x2, y2), label, record, size, findings)
    if x2 <= x1 or y2 <= y1:
        findings.note("box(es) of no size dropped", record.file)
        return None
    return x1, y1, x2, y2


def make_sample(
    record: Record, size: Size, label_of: Mapping[int | str, int], findings: Findings, problems: list[InputError]
) -> Sample:
    """Returns the record as a sample whose id is still to be given. Boxes that can't be used go to `problems`."""
    labels = record.labels
    if len(labels) > MAX_BOXES:
        message = f"'{Path(record.name).name}' has {len(labels):,} boxes; the limit is {MAX_BOXES:,}"
        problems.append(InputError(message, record.file))
        labels = []
    if record.stated_size not in (None, size):
        findings.note("image(s) of another size than their labels state, whose boxes are taken as written", record.name)
    if not record.labels and not problems:
        findings.note("background image(s), with no box", record.name)

    boxes = []
    classes = []
    difficult = []
    areas = []
    crowds = []
    crowd_classes = []
    for label in labels:
        try:
            box = checked_box(label, record, size, findings)
        except InputError as problem:
            problems.append(problem)
            continue
        if box is None or label.key not in label_of:  # an unknown class is reported by the caller
            continue
        if label.crowd:
            crowds.append(box)
            crowd_classes.append(label_of[label.key])
            continue
        x1, y1, x2, y2 = box
        boxes.append(box)
        classes.append(label_of[label.key])
        difficult.append(label.difficult)
        areas.append((x2 - x1) * (y2 - y1) if label.area is None else label.area)
    return Sample(
        path=Path(record.name),
        size=size,
        boxes=np.array(boxes, float).reshape(-1, 4),
        labels=np.array(classes, int),
        difficult=np.array(difficult, bool),
        areas=np.array(areas, float),
        crowds=np.array(crowds, float).reshape(-1, 4),
        crowd_labels=np.array(crowd_classes, int),
        id="",
    )
