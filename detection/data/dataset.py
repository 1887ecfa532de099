"""Dataset: what every format is read into."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import overload

import numpy as np

from detection.boxes import Size
from detection.data.holdout import HELD_OUT_FRACTION, choose_held_out, file_digests
from detection.data.ids import ImageId, image_ids
from detection.data.images import read_image
from detection.data.names import join_names, listed, match_names, numbered_names
from detection.errors import InputError

CategoryId = int | str | None  # None for a class that the split's COCO file does not list


@dataclass
class Sample:
    """One image and its ground truth. Boxes are x1, y1, x2, y2 in pixels of the upright image."""

    path: Path
    size: Size  # width, height
    boxes: np.ndarray  # (objects, 4)
    labels: np.ndarray  # (objects,) indices into the data set's names
    difficult: np.ndarray  # (objects,) VOC's mark: trained on, but neither a hit nor a miss in VOC's figures
    areas: np.ndarray  # (objects,) COCO sorts objects into sizes by their outline's area, where it has one
    crowds: np.ndarray  # (regions, 4) of many unlabelled objects: not trained on, and detections in them don't count
    crowd_labels: np.ndarray  # (regions,)
    id: ImageId  # its image_id in COCO results

    def load(self) -> np.ndarray:
        """Returns the pixels: (height, width, 3) uint8 RGB."""
        image, _ = read_image(self.path)
        return np.array(image)


@dataclass
class Dataset:
    """The samples of one split, and the names of their classes."""

    samples: list[Sample] = field(repr=False)
    names: list[str]
    category_ids: Sequence[CategoryId]  # each class's category_id in COCO results
    # Further ids that the split's COCO file lists: a second one for a class, or -1 for a category that is no class.
    other_categories: dict[int | str, int] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | slice) -> "Sample | Dataset":
        if isinstance(index, slice):
            return replace(self, samples=self.samples[index])
        return self.samples[index]

    @property
    def paths(self) -> list[Path]:
        return [sample.path for sample in self]

    @property
    def label_of_category(self) -> dict[int | str, int]:
        """Returns the label for each category_id that COCO results may have, or -1 if it stands for no class."""
        labels = {key: label for label, key in enumerate(self.category_ids) if key is not None}
        return labels | self.other_categories

    def class_counts(self) -> np.ndarray:
        """Returns the number of boxes of each class. Shape (classes,)."""
        labels = np.concatenate([np.zeros(0, int), *(sample.labels for sample in self)])
        return np.bincount(labels, minlength=len(self.names))

    def has_boxes(self) -> list[bool]:
        """Returns whether each image has a box, and so is not a background image."""
        return [len(sample.boxes) > 0 for sample in self]

    def subset(self, indices: Iterable[int]) -> "Dataset":
        """Returns the samples at those positions, in that order."""
        return replace(self, samples=[self.samples[index] for index in indices])

    def hold_out(self, fraction: float = HELD_OUT_FRACTION) -> tuple["Dataset", "Dataset"]:
        """Returns the images to train on, and about `fraction` of them all to validate on, chosen by their content."""
        held = np.array(choose_held_out(file_digests(self.paths), self.has_boxes(), fraction), bool)
        return self.subset(np.flatnonzero(~held).tolist()), self.subset(np.flatnonzero(held).tolist())

    def with_names(self, names: Sequence[str]) -> "Dataset":
        """Returns the same data with its classes numbered as in `names`, which must have each class that has a box."""
        if list(names) == self.names:
            return self
        new_labels = match_names(self.names, names)
        require_known_classes(self, new_labels >= 0, names)
        samples = []
        for sample in self:
            crowd_labels = new_labels[sample.crowd_labels]
            known = crowd_labels >= 0
            relabelled = replace(
                sample, labels=new_labels[sample.labels], crowds=sample.crowds[known], crowd_labels=crowd_labels[known]
            )
            samples.append(relabelled)
        category_of = dict(zip(new_labels.tolist(), self.category_ids, strict=True))
        return Dataset(samples, list(names), [category_of.get(label) for label in range(len(names))])


def join_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Returns all the samples as one data set, whose classes are joined by name. Ids are given afresh."""
    if len(datasets) == 1:
        return datasets[0]
    names = join_names([data.names for data in datasets])
    samples = [sample for data in datasets for sample in data.with_names(names)]
    ids = image_ids([sample.path for sample in samples])
    samples = [replace(sample, id=key) for sample, key in zip(samples, ids, strict=True)]
    return Dataset(samples, names, range(len(names)))


def require_known_classes(data: Dataset, known: np.ndarray, names: Sequence[str]) -> None:
    """Raises if the data has boxes of a class that is not `known`, shape (classes,), to a model with those names."""
    unknown = [data.names[label] for label in np.flatnonzero((data.class_counts() > 0) & ~known)]
    if unknown:
        raise InputError(
            f"the data has classes that the model lacks: {listed(unknown)}. The model's {len(names)} are "
            f"{listed(names)}. If only the names differ, give the data's with --names"
        )


def label_map(names: list[str], data: Dataset) -> np.ndarray:
    """Returns the data's label for each of a model's classes, or -1 where the data lacks it. Shape (len(names),)."""
    if names == data.names or data.names == numbered_names(len(names)):
        return np.arange(len(names))
    labels = match_names(names, data.names)
    require_known_classes(data, np.isin(np.arange(len(data.names)), labels), names)
    return labels
