"""The layers that mark a network's outputs. Each kind makes the head that reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from detection.boxes import Size
from detection.heads import Channel, Head
from detection.heads.anchor_grid import Anchors, Scale
from detection.heads.yolov1 import GridHead
from detection.heads.yolov1_logistic import LogisticGridHead
from detection.heads.yolov3 import AnchorHead
from detection.models.layers.base import MAX_SIDE, Layer, Shape, require, volume
from minidl import Tensor, ops

MAX_CLASSES = 100_000
MAX_ANCHOR = 100_000
CELLS_PER_FEATURE = 2  # the most cells of YOLOv1's grid, along one axis, for each pixel of its last feature map


class OutputMap(NamedTuple):
    """An output layer in its network."""

    layer: "Output"
    stride: int  # the pixels of the input for each of its own
    shape: Shape


@dataclass(frozen=True)
class Output(Layer):
    """Marks the layer before it as one of the network's outputs. A subclass writes `filters` and `make_head`."""

    classes: int

    @property
    def filters(self) -> int:
        """The number of channels that the layer before it must give."""
        raise ValueError(f"{type(self).__name__} does not say how many filters it needs")

    def make_head(self, maps: Sequence[OutputMap]) -> Head:
        """The head for all of a network's outputs, of which this layer is the first."""
        raise ValueError(f"{type(self).__name__} makes no head")

    def shape(self, *inputs: Shape) -> Shape:
        _, _, channels = inputs[0]
        self.check_channels(channels)
        return inputs[0]

    def check_channels(self, found: int) -> None:
        require(1 <= self.classes <= MAX_CLASSES, f"it has {self.classes:,} classes; the limit is {MAX_CLASSES:,}")
        require(found == self.filters, f"{self.classes} classes need {self.filters} filters before it, not {found}")

    def check_in_network(self, own: OutputMap, maps: Sequence[OutputMap], size: Size) -> None:
        """Raises ValueError if it does not suit the network's other outputs, or its input size."""
        first = maps[0].layer
        require(type(self) is type(first), f"the first output is a {type(first).__name__}, and all must be of one kind")
        require(self.classes == first.classes, f"its classes differ from those of the first output, {first.classes}")

    @property
    def runs_as_built_in(self) -> bool:
        """A user's output layer usually differs only in the head that it makes."""
        return type(self).build is Layer.build and type(self).run in (Layer.run, Detection.run)

    @property
    def min_feature_side(self) -> int:
        """The least height and width of the last feature map before any linear layer."""
        return 1

    def incoming_channels(self, channels: list[Channel]) -> list[Channel]:
        """What the channels of the layer before it predict, given those that the head reads."""
        return channels

    def with_anchors(self, anchors: Anchors, stride: int) -> Self:
        """This layer with other anchors, which are given in pixels."""
        return self

    def with_anchors_of(self, trained: "Output") -> Self:
        """This layer, reading boxes in the way that the trained one does, if it can."""
        return self

    @property
    def details(self) -> str:
        return f"{self.classes} classes"


@dataclass(frozen=True)
class Yolo(Output):
    """One output map of YOLOv3, or of YOLOv2 with `softmax`. AnchorHead and Scale explain the fields."""

    anchors: Anchors
    in_cells: bool = False  # YOLOv2 measures anchors in cells, and YOLOv3 in pixels
    softmax: bool = False
    scale_x_y: float = 1.0
    ignore_above: float = 0.7
    new_coords: bool = False

    head_type: ClassVar[type[AnchorHead]] = AnchorHead

    @property
    def filters(self) -> int:
        return len(self.anchors) * (5 + self.classes)

    def shape(self, *inputs: Shape) -> Shape:
        sides = [side for anchor in self.anchors for side in anchor]
        require(
            all(0 < side <= MAX_ANCHOR for side in sides), f"its anchors must be above 0 and at most {MAX_ANCHOR:,}"
        )
        require(0 < self.scale_x_y <= MAX_SIDE, f"its scale_x_y must be above 0 and at most {MAX_SIDE}")
        return super().shape(*inputs)

    def check_in_network(self, own: OutputMap, maps: Sequence[OutputMap], size: Size) -> None:
        super().check_in_network(own, maps, size)
        first = maps[0].layer
        assert isinstance(first, Yolo)
        require(self.softmax == first.softmax, "its softmax differs from that of the first output")
        require(self.new_coords == first.new_coords, "its new_coords differs from that of the first output")
        rows, columns, _ = own.shape
        covered = (columns * own.stride, rows * own.stride)
        require(covered == size, f"its {columns}x{rows} cells do not divide the input evenly")

    def unit(self, stride: int) -> int:
        """The pixels in one unit of its anchors."""
        return stride if self.in_cells else 1

    def make_head(self, maps: Sequence[OutputMap]) -> Head:
        scales = []
        for layer, stride, _ in maps:
            assert isinstance(layer, Yolo)
            unit = layer.unit(stride)
            anchors = tuple((width * unit, height * unit) for width, height in layer.anchors)
            scales.append(Scale(stride, anchors, layer.scale_x_y, layer.ignore_above))
        return self.head_type(self.classes, tuple(scales), self.softmax, self.new_coords)

    def with_anchors(self, anchors: Anchors, stride: int) -> Self:
        unit = self.unit(stride)
        return replace(self, anchors=tuple((width / unit, height / unit) for width, height in anchors))

    def with_anchors_of(self, trained: Output) -> Self:
        if not isinstance(trained, Yolo) or len(trained.anchors) != len(self.anchors):
            return self
        return replace(
            self,
            anchors=trained.anchors,
            in_cells=trained.in_cells,
            scale_x_y=trained.scale_x_y,
            new_coords=trained.new_coords,
        )

    @property
    def details(self) -> str:
        return f"{super().details}, {len(self.anchors)} anchors"


@dataclass(frozen=True)
class Detection(Output):
    """YOLOv1's grid. GridHead explains the fields.

    With `darknet`, sizes are fractions of the image, and the values arrive in three blocks: every cell's class scores,
    then every confidence, then every box. This layer puts them cell by cell, so the head knows nothing of that.
    """

    boxes: int = 2
    side: int | None = None
    sqrt: bool = False
    softmax: bool = False
    darknet: bool = False

    head_type: ClassVar[type[GridHead]] = GridHead

    @property
    def cells(self) -> int:
        """The number of cells that have channels of their own."""
        return self.side**2 if self.side else 1

    @property
    def filters(self) -> int:
        return self.cells * (self.classes + 5 * self.boxes)

    def shape(self, *inputs: Shape) -> Shape:
        require(self.boxes > 0, "it needs at least one box in each cell")
        if self.side is None:
            require(not self.darknet, "Darknet's layout needs the grid's side")
            return super().shape(*inputs)
        require(self.side > 0, "the grid's side must be at least 1")
        self.check_channels(volume(inputs[0]))
        return (1, 1, self.filters) if self.darknet else inputs[0]

    def run(self, *inputs: Tensor) -> Tensor:
        if not self.darknet:
            return inputs[0]
        images = len(inputs[0])
        flat = inputs[0].permute(0, 3, 1, 2).reshape(images, -1)  # Darknet flattens with the channels first
        classes_end = self.cells * self.classes
        confidences_end = classes_end + self.cells * self.boxes
        classes = flat[:, :classes_end].reshape(images, self.cells, self.classes)
        confidences = flat[:, classes_end:confidences_end].reshape(images, self.cells, self.boxes, 1)
        coordinates = flat[:, confidences_end:].reshape(images, self.cells, self.boxes, 4)
        boxes = ops.concat([confidences, coordinates]).reshape(images, self.cells, -1)
        return ops.concat([classes, boxes]).reshape(images, 1, 1, -1)

    def darknet_order(self) -> list[int]:
        """For each value in the head's order, its place in Darknet's three blocks."""
        places = Tensor(list(range(self.filters))).reshape(1, 1, 1, -1)
        return replace(self, darknet=True).run(places).data.ravel().tolist()

    def incoming_channels(self, channels: list[Channel]) -> list[Channel]:
        if not self.darknet:
            return channels
        return [channel for _, channel in sorted(zip(self.darknet_order(), channels, strict=True))]

    def check_in_network(self, own: OutputMap, maps: Sequence[OutputMap], size: Size) -> None:
        require(len(maps) == 1, "it must be the only output")

    def make_head(self, maps: Sequence[OutputMap]) -> Head:
        stride = maps[0].stride
        return self.head_type(
            self.classes, self.boxes, self.side, stride, self.sqrt, self.softmax, sizes_in_images=self.darknet
        )

    @property
    def fixed_size(self) -> bool:
        return self.side is not None

    @property
    def min_feature_side(self) -> int:
        return math.ceil((self.side or 1) / CELLS_PER_FEATURE)

    @property
    def details(self) -> str:
        grid = f", {self.side}x{self.side} cells" if self.side else ""
        return f"{super().details}, {self.boxes} boxes{grid}"


@dataclass(frozen=True)
class LogisticDetection(Detection):
    """The grid of the light YOLOv1 models, on a map with one pixel for each cell. LogisticGridHead reads it."""

    head_type: ClassVar[type[GridHead]] = LogisticGridHead

    def shape(self, *inputs: Shape) -> Shape:
        has_unsupported_option = self.side is not None or self.sqrt or self.softmax or self.darknet
        require(not has_unsupported_option, "it takes only classes and boxes, and not side, sqrt, softmax or darknet")
        return super().shape(*inputs)
