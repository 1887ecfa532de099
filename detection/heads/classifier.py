"""The head of a backbone that is being trained as a classifier."""

from collections.abc import Sequence

import numpy as np

from detection.boxes import Size
from detection.errors import InputError
from detection.heads import GroundTruth, Head, Targets, as_float
from minidl import Array, Tensor, cuda, ops

NOT_A_DETECTOR = "this model is a backbone, with no detection head: train a detector from it with --weights"


class ClassifierHead(Head):
    """Reads the one output, of shape (images, 1, 1, classes), as logits."""

    def targets(self, ground_truth: Sequence[GroundTruth], size: Size) -> Targets:
        """`labels`, as (images,): the class of each image's first object."""
        return {"labels": np.array([labels[0] for _, labels in ground_truth])}

    @cuda.fuse
    def loss_parts(self, outputs: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        (output,) = outputs
        logits = as_float(output).reshape(len(output), -1)
        return {"class": ops.cross_entropy(logits, targets["labels"])}

    def decode(self, outputs: list[Tensor], size: Size) -> tuple[Array, Array]:
        raise InputError(NOT_A_DETECTOR)
