"""Detector: from an image to its boxes."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import minidl
from detection.batches.painters import DecodedImage, painter_for
from detection.batches.placement import Placement, plain_plan
from detection.batches.prefetch import prefetch
from detection.boxes import Detections, Size, area
from detection.console import say
from detection.data.images import ImageLike
from detection.data.names import listed, match_names
from detection.errors import InputError, noting
from detection.files import class_name
from detection.formats.weights import Names, load_network
from detection.inference.chains import ChainedNetwork
from detection.inference.selection import describe_cap, read_table, select, select_on_gpu
from detection.models.network import Network
from minidl import Array, Tensor, to_device

SCORE = 0.25  # the default thresholds
IOU = 0.45
BATCH_SIZE = 8

Classes = str | int | Iterable[str | int]  # by name or by label


class Batch(NamedTuple):
    """Images that are ready for the network."""

    images: Array  # (count, height, width, 3) uint8
    placements: Placement  # where each image lies on the input


class RawPrediction(NamedTuple):
    """All that the network says of one image, before the threshold and NMS."""

    placement: Placement
    boxes: np.ndarray  # (boxes, 4) in pixels of the network's input
    scores: np.ndarray  # (boxes, classes)


class Detector:
    """Finds objects with a copy of the network as it is now, with batch norm folded into the convolutions."""

    def __init__(self, network: Network, resize: str | None = None) -> None:
        network.architecture.require_detector()
        self.network = network.folded()
        self.chained_network = ChainedNetwork(self.network)
        self.head = self.network.head
        self.names = network.names
        self.size = network.architecture.size
        self.nms_beta = network.architecture.nms_beta
        self.box_voting = network.architecture.box_voting
        self.resize = network.architecture.with_resize(resize).resize
        self.device = self.network.device
        self.painter = painter_for(self.device)
        self.has_warned_of_cap = False
        # Not bound methods: in a cycle, the detector of each validation would keep its memory until a collection.
        self.predict = minidl.Replay(functools.partial(decode, self.network), self.device)
        self.select_on_gpu = minidl.Replay(
            functools.partial(decode_and_select, self.network), self.device, to_host=True
        )

    def __call__(
        self, image: ImageLike, score: float = SCORE, iou: float = IOU, *, classes: Classes | None = None
    ) -> Detections:
        """Returns the detections in a path, a PIL image or a uint8 RGB array. `classes` keeps only those."""
        batch = self.prepare([self.read(image)])
        (found,) = self.detect(batch.images, batch.placements, score, iou, classes)
        self.warn_of_cap(found)
        return found

    def stream(
        self,
        images: Iterable[ImageLike],
        score: float = SCORE,
        iou: float = IOU,
        *,
        classes: Classes | None = None,
        batch: int | None = None,
        problems: list[InputError] | None = None,
        warn_of_cap: bool = True,
    ) -> Iterator[Any]:
        """Yields the Detections of each image.

        Files and lists run in batches, with the next ones being read meanwhile. Frames from an iterator, such as a
        camera, are live: each is answered before the next is asked for, unless `batch` is more than 1.
        Given `problems`, an image that can't be read is noted there and gives None.
        """
        if isinstance(images, str | Path):
            raise InputError("stream takes many images: give a list of files, or read_video(path) for a video", images)
        if isinstance(images, np.ndarray) and images.ndim == 3 and images.shape[2] in (1, 3, 4):
            raise InputError("stream takes many images, and this array is one: write detector(image)")
        if isinstance(images, int):
            raise InputError("stream takes a camera's frames, not its number: give a generator that reads them")
        if batch is not None and batch < 1:
            raise InputError(f"batch must be 1 or more, not {batch}")
        labels = None if classes is None else self.labels_of(classes)
        remaining = iter(images)
        try:
            first = next(remaining)
        except StopIteration:
            return
        if batch is None:
            is_stored = isinstance(first, str | Path) or isinstance(images, list | tuple | np.ndarray)
            batch = BATCH_SIZE if is_stored else 1
        images = itertools.chain([first], remaining)
        prepare = functools.partial(self.prepare_readable, problems=problems)
        if batch == 1:
            batches = (prepare([image]) for image in images)
        else:
            batches = prefetch(prepare, groups_of(batch, map(snapshot, images)))  # type: ignore[assignment]

        for was_read, ready in batches:
            results = iter(self.detect(ready.images, ready.placements, score, iou, labels) if ready else [])
            for has_result in was_read:
                found = next(results) if has_result else None
                if found is not None and warn_of_cap:
                    self.warn_of_cap(found)
                yield found

    def warn_of_cap(self, found: Detections) -> None:
        """Says so the first time that the cap on candidates costs detections."""
        if found.cutoff is not None and not self.has_warned_of_cap:
            say(describe_cap("an image", found.cutoff))
            self.has_warned_of_cap = True

    def before_nms(self, image: ImageLike) -> RawPrediction:
        """Returns every box that the network predicts for the image, with its scores."""
        batch = self.prepare([self.read(image)])
        boxes, scores = self.predict(images=batch.images)
        return RawPrediction(batch.placements.take(0), to_device(boxes[0], "cpu"), to_device(scores[0], "cpu"))

    def read(self, image: ImageLike) -> DecodedImage:
        """Returns the decoded image. A large JPEG is decoded at a smaller scale, but no less than twice the input's."""
        return self.painter.read(image, 2 * max(self.size))

    def prepare(self, images: Sequence[DecodedImage]) -> Batch:
        """Returns decoded images as a batch of the network's input size."""
        sizes = np.array([image.size for image in images])
        plan = plain_plan(np.arange(len(images)), sizes, self.size, self.resize)
        return Batch(self.painter.paint(plan, images), plan.placements)

    def prepare_readable(
        self, images: list[ImageLike], problems: list[InputError] | None
    ) -> tuple[list[bool], Batch | None]:
        """Returns whether each image could be read, and the batch of those that could."""

        def read(image: ImageLike) -> DecodedImage | None:
            with contextlib.nullcontext() if problems is None else noting(problems):
                return self.read(image)
            return None

        decoded = self.painter.each(read, images)
        readable = [image for image in decoded if image is not None]
        return [image is not None for image in decoded], self.prepare(readable) if readable else None

    def detect(
        self, images: Array, placements: Placement, score: float, iou: float, classes: Classes | None = None
    ) -> list[Detections]:
        """Returns the detections in each image of a prepared batch."""
        check_thresholds(score, iou)
        min_scores = self.min_scores(score, classes)
        if not minidl.fast_paths_enabled():
            selected = self.detect_plainly(images, min_scores, iou)
        elif self.device == "cpu":
            selected = self.detect_on_cpu(images, score, min_scores, iou)
        else:
            selected = self.detect_on_gpu(images, min_scores, iou)

        results = []
        for index, found in enumerate(selected):
            boxes = placements.take(index).to_image(found.boxes)
            has_area = area(boxes) > 0  # none is left of a box that lay on a letterbox's bars
            results.append(Detections(boxes, found.scores, found.labels, self.names, found.cutoff)[has_area])
        return results

    def detect_plainly(self, images: Array, min_scores: np.ndarray, iou: float) -> list[Detections]:
        """Returns each image's detections in pixels of the input."""
        boxes, scores = decode(self.network, to_device(images, self.device))
        pairs = zip(to_device(boxes, "cpu"), to_device(scores, "cpu"), strict=True)
        return [select(*pair, min_scores, iou, self.nms_beta, self.box_voting) for pair in pairs]

    def detect_on_cpu(self, images: Array, score: float, min_scores: np.ndarray, iou: float) -> list[Detections]:
        """Returns what `detect_plainly` does, but decodes only the boxes that can pass `score`."""
        selected = []
        with minidl.no_grad():
            outputs = self.chained_network(images)
            for index in range(len(images)):
                own_outputs = [Tensor(output.data[index : index + 1]) for output in outputs]
                boxes, scores = self.head.decode_above(own_outputs, self.size, score)
                selected.append(select(boxes[0], scores[0], min_scores, iou, self.nms_beta, self.box_voting))
        return selected

    def detect_on_gpu(self, images: Array, min_scores: np.ndarray, iou: float) -> list[Detections]:
        """Returns what `detect_plainly` does, with the network, decoding and NMS as one CUDA graph."""
        tables, counts = self.select_on_gpu(images=images, min_scores=min_scores, iou=np.array([iou], np.float32))
        pairs = zip(tables, counts.tolist(), strict=True)
        return [read_table(table, count, self.box_voting) for table, count in pairs]

    def min_scores(self, score: float, classes: Classes | None) -> np.ndarray:
        """Returns the (classes,) score that each class must exceed: infinity for those that are not wanted."""
        if classes is None:
            return np.full(len(self.names), score, np.float32)
        min_scores = np.full(len(self.names), np.inf, np.float32)
        min_scores[self.labels_of(classes)] = score
        return min_scores

    def labels_of(self, classes: Classes) -> list[int]:
        """Returns the labels of classes that are given by name or by number. A class's own name comes first."""
        labels = []
        for wanted in [classes] if isinstance(classes, str | int | np.integer) else classes:
            label = int(match_names([class_name(wanted)], self.names)[0]) if isinstance(wanted, str) else int(wanted)
            if label < 0 and str(wanted).isdecimal():
                label = int(wanted)
            if not 0 <= label < len(self.names):
                raise InputError(f"the model has no class {wanted!r}. Its classes are {listed(self.names, 100)}")
            labels.append(label)
        return labels


def check_thresholds(score: float, iou: float) -> None:
    if not (0 <= score <= 1 and 0 <= iou <= 1):
        raise InputError(f"score and iou must be from 0 to 1, not {score} and {iou}")


def decode(network: Network, images: Array) -> tuple[Array, Array]:
    """Returns (images, boxes, 4) boxes in pixels of the input, and (images, boxes, classes) scores."""
    with minidl.no_grad():
        return network.head.decode(network(images), network.architecture.size)


def decode_and_select(network: Network, images: Array, min_scores: Array, iou: Array) -> tuple[Array, Array]:
    """Returns what `select_on_gpu` does, from the images."""
    boxes, scores = decode(network, images)
    return select_on_gpu(boxes, scores, min_scores, iou, network.architecture.nms_beta)


def snapshot(image: ImageLike) -> ImageLike:
    """Returns an image that stays as it is now. A camera may write its next frame into the same buffer."""
    return image.copy() if isinstance(image, np.ndarray | Image.Image) else image


def groups_of(length: int, images: Iterable[ImageLike]) -> Iterator[list[ImageLike]]:
    """Yields lists of `length` images. The last may be shorter."""
    remaining = iter(images)
    while group := list(itertools.islice(remaining, length)):
        yield group


def load(
    weights: str | Path,
    model: str | Path | None = None,
    names: Names | None = None,
    device: str | None = None,
    *,
    size: int | str | Size | None = None,
    resize: str | None = None,
) -> Detector:
    """Returns a Detector. A checkpoint needs nothing else; Darknet weights need `model`, a .cfg or a built-in name."""
    network = load_network(weights, model, names, size)
    return Detector(network.to(minidl.select_device(device)), resize)
