"""A head gives a network's output maps their meaning: what they should be, their loss, and the boxes that they hold."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from detection.boxes import Size
from detection.errors import InputError
from minidl import Array, Tensor, cuda

Targets = dict[str, Array]


class GroundTruth(NamedTuple):
    """The objects in one image."""

    boxes: np.ndarray  # (objects, 4): corners, in pixels of the network's input
    labels: np.ndarray  # (objects,)


class Channel(NamedTuple):
    """What one channel of an output map predicts."""

    box: int  # which of its cell's boxes
    quantity: str  # "x", "y", "w", "h", "objectness" or "class"
    name: str = ""  # of the class
    cell: int = 0  # for a flat output, in which each cell has channels of its own


BiasShifts = dict[Channel, float]


class Head:
    """A subclass needs `targets`, `loss_parts` and `decode`. The rest have defaults."""

    option_names: ClassVar[tuple[str, ...]] = ()  # the dataclass fields that a run may set
    decoding_methods: ClassVar[tuple[str, ...]] = ("decode",)  # a subclass that overrides one decodes in its own way

    def __init_subclass__(cls) -> None:
        if "loss" in vars(cls):
            raise TypeError(f"{cls.__name__} must override loss_parts, and not loss: training adds the parts up itself")

    def targets(self, ground_truth: Sequence[GroundTruth], size: Size) -> Targets:
        """The NumPy arrays that the loss needs for a batch, by name.

        Their shapes should seldom change: on a GPU, each new set of shapes is another CUDA graph to capture.
        """
        raise NotImplementedError

    def loss_parts(self, outputs: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        """The parts of the loss, by name. Each is a scalar: weighted, and the mean over the images."""
        raise NotImplementedError

    def loss(self, outputs: list[Tensor], targets: Targets) -> Tensor:
        """The sum of the parts."""
        return total(self.loss_parts(outputs, targets))

    def decode(self, outputs: list[Tensor], size: Size) -> tuple[Array, Array]:
        """Corners in pixels of the input, as (images, boxes, 4), and their scores, as (images, boxes, classes)."""
        raise NotImplementedError

    def decode_above(self, outputs: list[Tensor], size: Size, score: float) -> tuple[Array, Array]:
        """What `decode` gives, on a CPU, except that boxes with no score above `score` may be left out."""
        return self.decode(outputs, size)

    @property
    def decoder(self) -> type["Head"]:
        """The class whose decoding this head has. A subclass that changes only the loss exports as its base does."""
        return next(kind for kind in type(self).__mro__ if not vars(kind).keys().isdisjoint(self.decoding_methods))

    def grids(self, size: Size) -> list[Size]:
        """The columns and rows of each output map."""
        raise InputError(f"{type(self).__name__} does not say what its grid of cells is")

    @property
    def boxes_per_cell(self) -> list[int]:
        """The number of boxes that a cell predicts, for each output map."""
        return [1]

    @property
    def anchors(self) -> np.ndarray:
        """Widths and heights in pixels, as (anchors, 2). It is empty for a head that has none."""
        return np.zeros((0, 2))

    @property
    def anchor_change_is_exact(self) -> bool:
        """Whether `bias_shifts` keeps trained boxes exactly as they were under other anchors."""
        return True

    @property
    def absent_class_bias(self) -> float:
        """The constant output with which a class's channel gives it a score of 0, or as good as."""
        return -30.0

    def head_of(self, output: int) -> tuple["Head", int]:
        """The head that reads an output map, and the map's number among that head's own. See BranchedHead."""
        return self, output

    def warnings(self, ground_truth: Iterable[GroundTruth], size: Size) -> list[str]:
        """What a user should know before training this head on these images."""
        return []

    def channels(self, names: Sequence[str]) -> list[list[Channel]] | None:
        """What each channel of each output map predicts, or None if the head doesn't say."""
        return None

    def initial_bias(self, size: Size, output: int) -> dict[str, float]:
        """The first bias of that output map's channels, by their quantity. Any other starts at 0."""
        return {}

    def bias_shifts(self, output: int, source: "Head", source_output: int) -> BiasShifts | None:
        """What to add to the biases of channels trained under `source`, so that they predict the same under this head.

        None says that the two heads read their channels in different ways, and nothing can be carried over.
        """
        return {} if type(source) is type(self) else None


@cuda.fuse
def total(parts: dict[str, Tensor]) -> Tensor:
    """The sum of a loss's parts."""
    return functools.reduce(operator.add, parts.values())


def as_float(output: Tensor) -> Tensor:
    """The output as float32, unless it is float64: losses and boxes need more precision than bfloat16 has."""
    return output if output.dtype == np.float64 else output.astype(np.float32)
