"""A Dataset from a user's own lists, for labels in a format that no reader knows."""

import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from detection.data.collection import Collection
from detection.data.dataset import Dataset
from detection.data.findings import Findings
from detection.data.readers.config import MAX_CLASSES
from detection.data.readers.records import ClassList, Label, Record
from detection.data.readers.source import Source
from detection.errors import InputError
from detection.files import class_name

CALLER = "make_dataset"  # stands where messages name a file


def make_dataset(
    paths: Sequence[str | Path], boxes: Sequence[Any], labels: Sequence[Any], names: Sequence[str] | None = None
) -> Dataset:
    """Returns a Dataset of image files and their ground truth, checked as labels from files are.

    For each path, `boxes` has an array of shape (objects, 4): x1, y1, x2, y2 in pixels of the upright image. `labels`
    has one of shape (objects,): class names, or indices into `names`. Without `names`, the classes are sorted.
    """
    if not len(paths) == len(boxes) == len(labels):
        counts = f"{len(paths)} paths, {len(boxes)} lists of boxes and {len(labels)} of labels"
        raise InputError(f"each image needs its own boxes and labels, but there are {counts}", CALLER)
    classes = None if names is None else ClassList([class_name(str(name)) for name in names], CALLER)
    records = [make_record(*image, classes) for image in zip(paths, boxes, labels, strict=True)]
    collection = Collection(CALLER, Source({"train": records}, Findings(), classes))
    data = collection.read("train")
    collection.report()
    return data


def make_record(path: str | Path, boxes: Any, labels: Any, classes: ClassList | None) -> Record:
    """Returns one image's boxes and labels as a reader would give them."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"each image must be the path of a file, not a {type(path).__name__}: save it first", CALLER)
    image = os.path.abspath(path)
    try:
        corners = np.asarray(boxes, float)
        keys = list(labels)
    except (TypeError, ValueError) as error:
        raise InputError(f"its boxes or labels are not lists of the right shape ({error})", image) from error
    if corners.shape != (len(keys), 4) and (corners.size or keys):
        raise InputError(f"its {len(keys)} label(s) need boxes of shape ({len(keys)}, 4), not {corners.shape}", image)
    if not np.isfinite(corners).all():
        raise InputError("its boxes have NaN or infinity", image)
    record = Record(image, image=image, classes=classes)
    for key, (x1, y1, x2, y2) in zip(keys, corners.reshape(-1, 4).tolist(), strict=True):
        record.labels.append(Label(class_key(key, classes, image), (x1, y1, x2, y2)))
    return record


def class_key(label: Any, classes: ClassList | None, image: str) -> int | str:
    """Returns a label as a class name or a class index."""
    if isinstance(label, str):
        if classes and class_name(label) not in classes.names:
            raise InputError(f"its class {str(label)!r} is not in `names`", image)
        return class_name(label)
    if not (isinstance(label, Real) and float(label).is_integer() and 0 <= float(label) < MAX_CLASSES):
        raise InputError(f"its label {label} is not a name, or a whole number from 0 to {MAX_CLASSES - 1}", image)
    return int(float(label))
