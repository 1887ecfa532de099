"""Batches for training, made ahead on threads. Each depends only on the seed, the epoch and its place in it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from detection.batches.augment import DRAWS, Augmentation, Planner
from detection.batches.painters import DecodedImage, painter_for
from detection.batches.prefetch import prefetch
from detection.boxes import Size
from detection.data.dataset import Dataset
from detection.heads import GroundTruth, Head, Targets
from minidl import Array
from minidl.distributed import World


class InputFormat(Protocol):
    """The images that a network takes. An Architecture is one."""

    @property
    def size(self) -> Size: ...

    @property
    def resize(self) -> str: ...

    @property
    def flip(self) -> bool: ...


class Trainee(Protocol):
    """All that a Loader needs to know of the network that it feeds. A Network is one."""

    @property
    def architecture(self) -> InputFormat: ...

    @property
    def head(self) -> Head: ...

    @property
    def device(self) -> str: ...


class Batch(NamedTuple):
    images: Array  # (count, height, width, 3) uint8, on the network's device
    targets: Targets  # what the head's loss compares its output with
    ground_truth: list[GroundTruth]  # for each image, in pixels of the network's input
    weight: float = 1  # the fraction of the step's images that these are, when other processes have the rest


class Loader:
    """Every image is in exactly one batch of an epoch, in one process. Batches differ in length by at most one.

    Between epochs, `augmentation` may be set, and so may `sizes`, of which each batch takes one at random. A network
    whose architecture has flip=False never gets a mirror image.
    """

    def __init__(
        self,
        data: Dataset,
        network: Trainee,
        batch: int,
        *,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        world: World | None = None,
    ) -> None:
        self.data = data
        self.head = network.head
        self.batch = batch
        self.augmentation = augmentation
        self.seed = seed
        self.world = world or World()
        self.sizes = [network.architecture.size]
        self.may_flip = network.architecture.flip
        self.planner = Planner(data, network.architecture.resize)
        self.painter = painter_for(network.device)
        self.decoded_side = max(network.architecture.size) * 3 // 2  # larger images are shrunk, with room to zoom in
        self.cache: dict[int, DecodedImage] = {}
        self.cache_bytes_left = self.painter.cache_bytes

    def __len__(self) -> int:
        """The batches in an epoch."""
        return math.ceil(len(self.data) / (self.batch * self.world.size))

    def decoded(self, indices: list[int]) -> list[DecodedImage]:
        """These samples' images. Each is cached while there is room; the rest are decoded again, to the same pixels."""

        def read(index: int) -> DecodedImage:
            return self.painter.read(self.data[index].path, self.decoded_side, shrink=True)

        missing = [index for index in set(indices) if index not in self.cache]
        fresh = dict(zip(missing, self.painter.each(read, missing), strict=True))
        for index, image in fresh.items():
            # Another thread may have cached the same image meanwhile, and has then counted its bytes.
            if self.cache_bytes_left > 0 and self.cache.setdefault(index, image) is image:
                self.cache_bytes_left -= image.nbytes
        return [fresh[index] if index in fresh else self.cache[index] for index in indices]

    def make_batch(self, indices: np.ndarray, size: Size, draws: np.ndarray) -> Batch:
        """This process's part of the step on these samples. `draws` is (samples of the data set, DRAWS)."""
        own = indices[self.world.rank :: self.world.size]
        weight = len(own) / len(indices)
        if len(own) == 0:  # it must still take the step, so it borrows an image, which has no weight
            own = indices[:1]
        augmentation = self.augmentation
        if augmentation and not self.may_flip:
            augmentation = dataclasses.replace(augmentation, flip=0)
        plan = self.planner.plan(own, size, augmentation, draws[own])
        images = self.painter.paint(plan, self.decoded(plan.samples.tolist()))
        ground_truth = self.planner.ground_truth(plan)
        return Batch(images, self.head.targets(ground_truth, size), ground_truth, weight)

    def epoch(self, epoch: int) -> Iterator[Batch]:
        """The batches of the epoch with this number."""
        rng = np.random.default_rng([self.seed, epoch])
        steps = np.array_split(rng.permutation(len(self.data)), len(self))
        draws = rng.random((len(self.data), DRAWS))
        sizes = [self.sizes[choice] for choice in rng.integers(len(self.sizes), size=len(self))]
        return prefetch(lambda step: self.make_batch(steps[step], sizes[step], draws), range(len(self)))

    def epochs(self, count: int) -> Iterator[Batch]:
        """The batches of the first `count` epochs."""
        for epoch in range(count):
            yield from self.epoch(epoch)
