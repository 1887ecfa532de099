"""Architecture: a model as a list of layers, with its input size and class names, but no weights."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from detection.boxes import Size
from detection.data.names import match_names
from detection.errors import InputError
from detection.heads import Channel, Head
from detection.heads.branched import BranchedHead, Part
from detection.heads.classifier import NOT_A_DETECTOR, ClassifierHead
from detection.models import stored
from detection.models.layers import MAX_SIDE, Layer, Output, OutputMap, Shape, Upsample, require
from detection.models.layers.base import volume

IMAGE = -1  # the number by which the first layer reads the network's input
RESIZES = ("letterbox", "stretch")
MAX_LAYERS = 5000
MAX_VALUES = 1_000_000_000  # stored in one model; and held at once while it runs on one image
MAX_OUTPUT_CHANNELS = 1_000_000  # of all the output maps together
MAX_FLOPS = 10_000_000_000_000  # for one image: YOLOv3 at 4096x4096 takes two thirds of it


class LayerError(InputError):
    def __init__(self, index: int, cause: str) -> None:
        self.index = index
        self.cause = cause
        super().__init__(f"layer {index}: {cause}")


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    size: Size
    names: tuple[str, ...]
    resize: str = "letterbox"  # or "stretch": how an image is brought to `size`
    flip: bool = True  # whether training may mirror images
    nms_beta: float | None = None  # NMS goes by IoU - (distance^2 / diagonal^2)^beta; with None, by plain IoU
    head_options: dict[str, Any] = field(default_factory=dict, hash=False)
    branches: tuple[tuple[int, tuple[str, ...]], ...] = ()  # each one's first layer and classes: see branches.py
    box_voting: bool = False  # whether NMS averages each box that it keeps with those that it suppresses

    def __post_init__(self) -> None:
        for name in ("layers", "size", "names"):  # a list would do as well, but can't be compared or hashed
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise InputError(f"the model has {len(self.layers):,} layers, but must have from 1 to {MAX_LAYERS:,}")
        if not all(0 < side <= MAX_SIDE for side in self.size):
            raise InputError(f"the input size is {size_text(self.size)}, but its sides must be from 1 to {MAX_SIDE}")
        if self.resize not in RESIZES:
            raise InputError(f"resize must be 'stretch' or 'letterbox', not {self.resize!r}")

    # How the layers are joined

    def inputs_of(self, index: int) -> list[int]:
        """The numbers of the layers that this one reads."""
        return [source if source >= 0 else index + source for source in self.layers[index].inputs]

    @functools.cached_property
    def consumers(self) -> dict[int, list[int]]:
        """For each layer and for IMAGE, the numbers of the layers that read it, in order."""
        consumers: dict[int, list[int]] = {IMAGE: []}
        for index in range(len(self.layers)):
            for source in self.inputs_of(index):
                if source not in consumers or (source == IMAGE and index > 0):
                    raise LayerError(index, "it reads a layer that is not before it")
                consumers[source].append(index)
            consumers[index] = []
        return consumers

    @functools.cached_property
    def shapes(self) -> dict[int, Shape]:
        """The shape of each layer's output and of IMAGE. Raises LayerError if the layers don't fit, or pass a limit."""
        width, height = self.size
        consumers = self.consumers
        shapes = {IMAGE: (height, width, 3)}
        stored_values = 0
        held_values = volume(shapes[IMAGE])
        flops = 0
        for index, layer in enumerate(self.layers):
            sources = self.inputs_of(index)
            inputs = [shapes[source] for source in sources]
            try:
                shapes[index] = layer.shape(*inputs)
                require(min(shapes[index]) > 0, f"its output {shapes[index]} is empty")
                stored_values += layer.num_values(*inputs)
                held_values += volume(shapes[index])
                flops += layer.flops(*inputs)
                check_limit(stored_values, MAX_VALUES, "stored values")
                check_limit(held_values, MAX_VALUES, "values held at once for one image")
                check_limit(flops, MAX_FLOPS, "FLOPs for one image")
            except ValueError as error:
                raise LayerError(index, str(error)) from error
            held_values -= sum(volume(shapes[source]) for source in set(sources) if consumers[source][-1] == index)
        return shapes

    def input_shapes(self, index: int) -> list[Shape]:
        return [self.shapes[source] for source in self.inputs_of(index)]

    def num_values(self) -> list[int]:
        """The number of parameters and running statistics in each layer."""
        return [layer.num_values(*self.input_shapes(index)) for index, layer in enumerate(self.layers)]

    def stride(self, index: int) -> int:
        """The pixels of the input for each pixel of that layer's output, along one axis."""
        input_width, _ = self.size
        _, width, _ = self.shapes[index]
        return round(input_width / width)

    @property
    def size_step(self) -> int:
        """The number of which the input's sides must be multiples: the stride of the coarsest map that must line up."""
        outputs = [own.stride for own in self.output_maps if not own.layer.fixed_size]
        upsampled = [
            self.stride(source)
            for index, layer in enumerate(self.layers)
            for source in self.inputs_of(index)
            if isinstance(layer, Upsample)
        ]
        return max(outputs + upsampled, default=1)

    @property
    def takes_any_size(self) -> bool:
        return not any(layer.fixed_size for layer in self.layers)

    @property
    def has_linear_layers(self) -> bool:
        return any(layer.is_linear for layer in self.layers)

    def check(self) -> None:
        """Raises InputError unless the layers make a whole model that is within the limits."""
        channels = sum(own.layer.filters for own in self.output_maps)
        if channels > MAX_OUTPUT_CHANNELS:
            raise InputError(f"the model's outputs have {channels:,} channels; the limit is {MAX_OUTPUT_CHANNELS:,}")
        if len(self.branches) > len(self.outputs):
            raise InputError("the model has more branches than outputs")
        for group in self.output_groups:
            if self.branches and not group:
                raise InputError("the model's trunk and each of its branches must have an output")
            for index, own in group.items():
                try:
                    own.layer.check_in_network(own, list(group.values()), self.size)
                except ValueError as error:
                    raise LayerError(index, str(error)) from error

    # The outputs and their head

    @functools.cached_property
    def outputs(self) -> dict[int, Output]:
        """The output layers, by number. A backbone has none."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Output)}

    @property
    def output_maps(self) -> list[OutputMap]:
        shapes = self.shapes
        return [OutputMap(layer, self.stride(index), shapes[index]) for index, layer in self.outputs.items()]

    @property
    def output_groups(self) -> list[dict[int, OutputMap]]:
        """The output maps by their layers' numbers: those of the trunk, and then those of each branch, if any."""
        maps = dict(zip(self.outputs, self.output_maps, strict=True))
        edges = [0, *(first_layer for first_layer, _ in self.branches), len(self.layers)]
        return [
            {index: own for index, own in maps.items() if start <= index < stop}
            for start, stop in itertools.pairwise(edges)
        ]

    @property
    def is_detector(self) -> bool:
        return bool(self.outputs)

    def require_detector(self) -> None:
        if not self.is_detector:
            raise InputError(NOT_A_DETECTOR)

    @functools.cached_property
    def head(self) -> Head:
        self.check()
        if not self.is_detector:
            return ClassifierHead()
        heads = [self.make_head(list(group.values())) for group in self.output_groups]
        return self.branched_head(heads) if self.branches else heads[0]

    def branched_head(self, heads: list[Head]) -> BranchedHead:
        """One head from those of the trunk and the branches. The trunk learns every class that no branch has."""
        owners = np.zeros(len(self.names), int)
        for number, (_, names) in enumerate(self.branches, start=1):
            owners[match_names(self.names, names) >= 0] = number
        parts = []
        start = 0
        for number, (head, group) in enumerate(zip(heads, self.output_groups, strict=True)):
            labels = tuple(np.flatnonzero(owners == number).tolist())
            parts.append(Part(head, range(start, start + len(group)), labels))
            start += len(group)
        return BranchedHead(tuple(parts))

    def make_head(self, maps: list[OutputMap]) -> Head:
        """The head that reads these output maps, with its options."""
        first = maps[0].layer
        if first.classes != len(self.names):
            raise InputError(f"there are {len(self.names)} names, but the model has {first.classes} classes")
        head: Any = first.make_head(maps)
        options = {name: value for name, value in self.head_options.items() if name in head.option_names}
        return replace(head, **options) if options else head

    def output_channels(self, names: Sequence[str]) -> dict[int, list[Channel]]:
        """What each channel predicts, by the number of the layer before each output. Empty if the head doesn't say."""
        described = self.head.channels(names)
        if described is None:
            return {}
        found = {}
        for (index, layer), channels in zip(self.outputs.items(), described, strict=True):
            _, _, filters = self.shapes[index - 1]
            if filters == len(channels):  # and not a whole map that the output layer flattens
                found[index - 1] = layer.incoming_channels(channels)
        return found

    # Changed copies

    def with_layers(self, changed: dict[int, Layer]) -> "Architecture":
        """A copy with other layers at these numbers."""
        return replace(self, layers=tuple(changed.get(index, layer) for index, layer in enumerate(self.layers)))

    def at_size(self, size: Size) -> "Architecture":
        """The same layers on another input size, which must suit them."""
        resized = replace(self, size=size)
        refusal = f"this model can't take the input size {size_text(size)}"
        # These strides come from the present size, so a fault that it has too is not blamed on the new one.
        step = self.size_step
        if any(side % step for side in size):
            raise InputError(f"{refusal}: sides must be multiples of {step}")
        try:
            resized.check()
        except InputError as error:
            raise InputError(f"{refusal} ({error})") from error
        return resized

    def check_feature_map(self) -> None:
        """Raises InputError if the map that the linear layers read is too coarse for the grid that they predict."""
        first_linear = next((index for index, layer in enumerate(self.layers) if layer.is_linear), None)
        if first_linear is None:
            return
        rows, columns, _ = self.input_shapes(first_linear)[0]
        least = max((layer.min_feature_side for layer in self.outputs.values()), default=1)
        if min(rows, columns) < least:
            raise InputError(
                f"the input size {size_text(self.size)} is too small for the grid, which needs a last feature map of "
                f"{least}x{least} or more, and gets {columns}x{rows}: choose a larger size or a smaller grid"
            )

    def with_names(self, names: Sequence[str]) -> "Architecture":
        """The model for other classes. The layer before each output changes its number of filters to suit."""
        changed: dict[int, Layer] = {}
        for index, output in self.outputs.items():
            if output.classes != len(names):
                resized = replace(output, classes=len(names))
                changed[index] = resized
                try:
                    changed[index - 1] = self.layers[index - 1].with_filters(resized.filters)
                except ValueError as error:
                    raise LayerError(index, str(error)) from error
        return replace(self.with_layers(changed), names=tuple(names))

    def with_resize(self, resize: str | None) -> "Architecture":
        """The model with that way of resizing images, or as it is for None."""
        return self if resize is None else replace(self, resize=resize)

    def with_head_options(self, **options: Any) -> "Architecture":
        """The model with these settings for its head. Any that this kind of head doesn't have are left out."""
        head, _ = self.head.head_of(0)
        own = {name: value for name, value in options.items() if name in head.option_names}
        return replace(self, head_options=self.head_options | own)

    def with_output_type(self, kind: type[Output]) -> "Architecture":
        """The model with each output layer made again, from the same fields, as a subclass of its own kind."""
        changed: dict[int, Layer] = {}
        for index, layer in self.outputs.items():
            changed[index] = kind(**{own.name: getattr(layer, own.name) for own in fields(layer)})
        return self.with_layers(changed)

    def with_anchors(self, anchors: np.ndarray) -> "Architecture":
        """The model with these anchors: (anchors, 2) in pixels, smallest first. The finest map gets the smallest."""
        if len(anchors) != len(self.head.anchors):
            raise InputError(f"the model takes {len(self.head.anchors)} anchors, not {len(anchors)}")
        counts = dict(zip(self.outputs, self.head.boxes_per_cell, strict=True))
        remaining = tuple((width, height) for width, height in np.asarray(anchors).tolist())
        changed: dict[int, Layer] = {}
        for index in sorted(self.outputs, key=self.stride):
            changed[index] = self.outputs[index].with_anchors(remaining[: counts[index]], self.stride(index))
            remaining = remaining[counts[index] :]
        return self.with_layers(changed)

    def with_anchors_of(self, trained: "Architecture") -> "Architecture":
        """The model with the anchors to which a trained model's boxes are corrections, wherever their outputs match."""
        shared = self.outputs.keys() & trained.outputs.keys()
        return self.with_layers(
            {index: self.outputs[index].with_anchors_of(trained.outputs[index]) for index in shared}
        )

    # In a checkpoint

    def to_json(self) -> dict[str, Any]:
        content = {own.name: getattr(self, own.name) for own in fields(self)}
        return content | {"layers": [stored.layer_to_json(layer) for layer in self.layers]}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Architecture":
        """Raises ValueError, TypeError or KeyError if the content is not a model's."""
        layers = tuple(stored.layer_from_json(layer) for layer in content["layers"])
        return stored.record_from_json(cls, {**content, "layers": layers})


def size_text(size: Size) -> str:
    width, height = size
    return f"{width}x{height}"


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it brings the model to {count:,} {what}; the limit is {limit:,}")
