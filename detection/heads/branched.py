"""The head of a model that has grown branches for added classes. models/branches.py makes such models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detection.boxes import Size
from detection.heads import Channel, GroundTruth, Head, Targets
from minidl import Array, Tensor, array_module


class Part(NamedTuple):
    """The head of the trunk, or of one branch."""

    head: Head
    outputs: range  # which of the network's output maps it reads
    labels: tuple[int, ...]  # the classes that it learns: objects of any other are background to it

    def own(self, truth: GroundTruth) -> GroundTruth:
        is_own = np.isin(truth.labels, self.labels)
        return GroundTruth(truth.boxes[is_own], truth.labels[is_own])

    def maps(self, outputs: list[Tensor]) -> list[Tensor]:
        return [outputs[index] for index in self.outputs]


@dataclass(frozen=True)
class BranchedHead(Head):
    """Several heads of one kind, side by side. Each has channels for every class, so their boxes just add up."""

    parts: tuple[Part, ...]

    def targets(self, ground_truth: Sequence[GroundTruth], size: Size) -> Targets:
        """Each part's targets, with its number before their names."""
        targets: Targets = {}
        for number, part in enumerate(self.parts):
            own = part.head.targets([part.own(truth) for truth in ground_truth], size)
            targets |= {f"part{number}_{name}": array for name, array in own.items()}
        return targets

    def loss_parts(self, outputs: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        """The sums, name by name, over the heads that learn. A frozen one would only add a constant."""
        learning = [any(output.requires_grad for output in part.maps(outputs)) for part in self.parts]
        sums: dict[str, Tensor] = {}
        for number, part in enumerate(self.parts):
            if any(learning) and not learning[number]:
                continue
            prefix = f"part{number}_"
            own = {name.removeprefix(prefix): array for name, array in targets.items() if name.startswith(prefix)}
            for name, loss in part.head.loss_parts(part.maps(outputs), own).items():
                sums[name] = sums[name] + loss if name in sums else loss
        return sums

    def decode(self, outputs: list[Tensor], size: Size) -> tuple[Array, Array]:
        return joined([part.head.decode(part.maps(outputs), size) for part in self.parts])

    def decode_above(self, outputs: list[Tensor], size: Size, score: float) -> tuple[Array, Array]:
        return joined([part.head.decode_above(part.maps(outputs), size, score) for part in self.parts])

    def grids(self, size: Size) -> list[Size]:
        return [grid for part in self.parts for grid in part.head.grids(size)]

    @property
    def boxes_per_cell(self) -> list[int]:
        return [count for part in self.parts for count in part.head.boxes_per_cell]

    @property
    def anchors(self) -> np.ndarray:
        return np.concatenate([part.head.anchors for part in self.parts])

    @property
    def anchor_change_is_exact(self) -> bool:
        return False  # one set of fitted anchors can't be dealt out to several heads

    @property
    def absent_class_bias(self) -> float:
        return self.parts[0].head.absent_class_bias

    def warnings(self, ground_truth: Iterable[GroundTruth], size: Size) -> list[str]:
        images = list(ground_truth)
        return [warning for part in self.parts for warning in part.head.warnings(map(part.own, images), size)]

    def channels(self, names: Sequence[str]) -> list[list[Channel]] | None:
        return [channels for part in self.parts for channels in part.head.channels(names) or []] or None

    def head_of(self, output: int) -> tuple[Head, int]:
        """The head that reads an output map, and the number of the map among that head's own."""
        part = next(part for part in self.parts if output in part.outputs)
        return part.head, part.outputs.index(output)

    def initial_bias(self, size: Size, output: int) -> dict[str, float]:
        head, own_output = self.head_of(output)
        return head.initial_bias(size, own_output)


def joined(decoded: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The boxes and scores of several heads as one list: (images, boxes, 4) and (images, boxes, classes)."""
    boxes, scores = zip(*decoded, strict=True)
    xp = array_module(boxes[0])
    return xp.concatenate(boxes, 1), xp.concatenate(scores, 1)
