"""The layers that have no weights: they pool, join, rearrange or rescale maps."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from detection.models.layers.base import (
    MAX_SIDE,
    Epilogue,
    Layer,
    Shape,
    check_activation,
    require,
    slide,
    volume,
    window_details,
)
from minidl import Array, Tensor, nn, ops, to_device


@dataclass(frozen=True)
class MaxPool(Layer):
    size: int = 2
    stride: int = 2
    padding: int = 1  # before and after together; Darknet's default is size - 1

    @property
    def pads(self) -> tuple[int, int]:
        """The padding before and after."""
        before = self.padding // 2
        return before, self.padding - before

    def shape(self, *inputs: Shape) -> Shape:
        _, _, channels = inputs[0]
        require(max(self.pads) < self.size, f"padding {self.padding} leaves a window of size {self.size} with no pixel")
        rows, columns = slide(inputs[0], self.size, self.stride, self.pads)
        return rows, columns, channels

    def run(self, *inputs: Tensor) -> Tensor:
        return ops.max_pool2d(inputs[0], self.size, self.stride, (self.pads, self.pads))

    def flops(self, *inputs: Shape) -> int:
        return self.size * self.size * volume(self.shape(*inputs))

    @property
    def details(self) -> str:
        return window_details(self.size, self.stride)

    def as_epilogue(self, *inputs: Shape) -> Epilogue | None:
        height, width, _ = inputs[0]
        halves = self in (MaxPool(2, 2, padding=0), MaxPool(2, 2, padding=1))
        padding_is_unused = height % 2 == 0 and width % 2 == 0
        return Epilogue.POOL if halves and padding_is_unused else None


@dataclass(frozen=True)
class AvgPool(Layer):
    """The mean over the whole map."""

    def shape(self, *inputs: Shape) -> Shape:
        _, _, channels = inputs[0]
        return 1, 1, channels

    def run(self, *inputs: Tensor) -> Tensor:
        return inputs[0].mean((1, 2), keepdims=True)

    def flops(self, *inputs: Shape) -> int:
        return volume(inputs[0])


@dataclass(frozen=True)
class Route(Layer):
    """Joins earlier outputs along the channels. With `groups`, it takes only one group of each one's channels."""

    layers: tuple[int, ...]
    groups: int = 1
    group_id: int = 0

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.layers

    def with_inputs(self, inputs: tuple[int, ...]) -> Self:
        return replace(self, layers=inputs)

    def shape(self, *inputs: Shape) -> Shape:
        sides = {(height, width) for height, width, _ in inputs}
        require(len(sides) == 1, f"it joins maps of different sizes: {sorted(sides)}")
        counts = [channels for _, _, channels in inputs]
        divides = 0 <= self.group_id < self.groups and all(count % self.groups == 0 for count in counts)
        require(divides, f"there is no group {self.group_id} of {self.groups} in {counts} channels")
        ((height, width),) = sides
        return height, width, sum(counts) // self.groups

    def group(self, channels: int) -> slice:
        """The channels that it takes of a map with this many."""
        length = channels // self.groups
        return slice(length * self.group_id, length * (self.group_id + 1))

    def run(self, *inputs: Tensor, out: Array | None = None) -> Tensor:
        parts = list(inputs)
        if self.groups > 1:
            parts = [x[..., self.group(x.shape[3])] for x in parts]
        return parts[0] if len(parts) == 1 else ops.concat(parts, into=out)

    @property
    def concatenates(self) -> bool:
        return self.runs_as_built_in and len(self.layers) > 1 and self.groups == 1

    @property
    def is_identity(self) -> bool:
        return self.runs_as_built_in and len(self.layers) == 1 and self.groups == 1

    @property
    def details(self) -> str:
        return f"group {self.group_id} of {self.groups}" if self.groups > 1 else ""


@dataclass(frozen=True)
class Shortcut(Layer):
    """A residual connection: adds earlier outputs to the last one.

    As in Darknet, it adds only the channels that both have, and of a map n times as fine only every nth pixel.
    He, Zhang, Ren and Sun, "Deep Residual Learning for Image Recognition", CVPR 2016.
    """

    layers: tuple[int, ...]
    activation: str = "linear"

    @property
    def inputs(self) -> tuple[int, ...]:
        return -1, *self.layers

    def with_inputs(self, inputs: tuple[int, ...]) -> Self:
        _, *residuals = inputs
        return replace(self, layers=tuple(residuals))

    def shape(self, *inputs: Shape) -> Shape:
        check_activation(self.activation)
        height, width, _ = inputs[0]
        for other_height, other_width, _ in inputs[1:]:
            step = other_width // width
            fits = (other_height, other_width) == (height * step, width * step)
            require(fits, f"it adds a {other_width}x{other_height} map, which is no multiple of its {width}x{height}")
        return inputs[0]

    def run(self, *inputs: Tensor) -> Tensor:
        total, *residuals = inputs
        _, _, width, channels = total.shape
        for residual in residuals:
            _, _, residual_width, residual_channels = residual.shape
            step = residual_width // width
            if step > 1:
                residual = residual[:, ::step, ::step]
            if residual_channels == channels:
                total = total + residual
            elif residual_channels > channels:
                total = total + residual[..., :channels]
            else:
                total = ops.concat([total[..., :residual_channels] + residual, total[..., residual_channels:]])
        return ops.activate(total, self.activation)

    def flops(self, *inputs: Shape) -> int:
        return len(self.layers) * volume(inputs[0])

    def as_epilogue(self, *inputs: Shape) -> Epilogue | None:
        is_plain_sum = self.runs_as_built_in and self.activation == "linear"
        return Epilogue.RESIDUAL if is_plain_sum and len(inputs) == 2 and inputs[0] == inputs[1] else None


@dataclass(frozen=True)
class ScaleChannels(Layer):
    """Multiplies an earlier output by the last one, which has one factor for each channel.

    Hu, Shen and Sun, "Squeeze-and-Excitation Networks", CVPR 2018.
    """

    layer: int
    activation: str = "linear"

    @property
    def inputs(self) -> tuple[int, ...]:
        return -1, self.layer

    def with_inputs(self, inputs: tuple[int, ...]) -> Self:
        _, scaled = inputs
        return replace(self, layer=scaled)

    def factors_for(self, shape: Shape) -> Shape:
        """The shape of the factors that multiply such a map."""
        _, _, channels = shape
        return 1, 1, channels

    def shape(self, *inputs: Shape) -> Shape:
        check_activation(self.activation)
        factors, scaled = inputs
        wanted = self.factors_for(scaled)
        require(factors == wanted, f"a map of shape {scaled} needs factors of shape {wanted}, not {factors}")
        return scaled

    def run(self, *inputs: Tensor) -> Tensor:
        factors, scaled = inputs
        return ops.activate(factors * scaled, self.activation)

    def flops(self, *inputs: Shape) -> int:
        return volume(self.shape(*inputs))


@dataclass(frozen=True)
class Sam(ScaleChannels):
    """YOLOv4's spatial attention module: the same, with one factor for each value.

    Bochkovskiy, Wang and Liao, "YOLOv4: Optimal Speed and Accuracy of Object Detection", 2020.
    """

    def factors_for(self, shape: Shape) -> Shape:
        return shape


@dataclass(frozen=True)
class Upsample(Layer):
    """Repeats each pixel `stride` times along both axes."""

    stride: int = 2

    def shape(self, *inputs: Shape) -> Shape:
        require(1 <= self.stride <= MAX_SIDE, f"its stride must be at least 1 and at most {MAX_SIDE}")
        height, width, channels = inputs[0]
        return height * self.stride, width * self.stride, channels

    def run(self, *inputs: Tensor, out: Array | None = None) -> Tensor:
        return ops.upsample(inputs[0], self.stride, out=out)

    @property
    def takes_out(self) -> bool:
        return self.runs_as_built_in

    @property
    def details(self) -> str:
        return f"x{self.stride}"


@dataclass(frozen=True)
class Reorg(Layer):
    """YOLOv2's passthrough, which trades resolution for channels.

    It is not plain space-to-depth: Darknet reads its channels-first buffer as if the map were `stride` times as large.
    """

    stride: int = 2

    def shape(self, *inputs: Shape) -> Shape:
        height, width, channels = inputs[0]
        stride = self.stride
        divides = stride > 0 and height % stride == 0 and width % stride == 0 and channels % stride**2 == 0
        require(divides, f"stride {stride} does not divide {inputs[0]}")
        return height // stride, width // stride, channels * stride**2

    def run(self, *inputs: Tensor) -> Tensor:
        images, height, width, _ = inputs[0].shape
        stride = self.stride
        channels_first = inputs[0].permute(0, 3, 1, 2)
        blocks = channels_first.reshape(images, -1, height, stride, width, stride)
        shuffled = blocks.permute(0, 3, 5, 1, 2, 4)
        return shuffled.reshape(images, -1, height // stride, width // stride).permute(0, 2, 3, 1)

    @property
    def details(self) -> str:
        return f"/{self.stride}"


@dataclass(frozen=True)
class Dropout(Layer):
    probability: float = 0.5

    def shape(self, *inputs: Shape) -> Shape:
        require(0 <= self.probability < 1, f"the probability {self.probability} is not from 0 up to 1")
        return inputs[0]

    def build(self, *inputs: Shape) -> nn.Module:
        return nn.Dropout(self.probability)

    def folded(self, module: nn.Module) -> tuple[Self, nn.Module]:
        _, twin = super().folded(module)
        return replace(self, probability=0), twin

    @property
    def is_identity(self) -> bool:
        return self.runs_as_built_in and self.probability == 0

    @property
    def details(self) -> str:
        return f"{self.probability:g}"


@dataclass(frozen=True)
class Standardize(Layer):
    """(x - mean) / deviation for each channel, for a backbone that was trained on such input."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def shape(self, *inputs: Shape) -> Shape:
        _, _, channels = inputs[0]
        fits = len(self.mean) == len(self.deviation) == channels and min(self.deviation) > 0
        require(fits, f"it needs a mean and a positive deviation for each of {channels} channels")
        return inputs[0]

    def build(self, *inputs: Shape) -> nn.Module:
        return StandardizeRows(self)

    def flops(self, *inputs: Shape) -> int:
        return 2 * volume(inputs[0])


class StandardizeRows(nn.Module):
    """A norm with fixed statistics. It takes a whole row of pixels as its channels, since 3 fill no vector."""

    def __init__(self, layer: Standardize) -> None:
        self.layer = layer
        self.rows: dict[tuple[int, str], Array] = {}  # by width and device: a CUDA graph can't copy from the host

    def forward(self, x: Tensor) -> Tensor:
        count, height, width, _ = x.shape
        if (width, x.device) not in self.rows:
            statistics = np.tile([self.layer.mean, np.square(self.layer.deviation)], width)
            self.rows[width, x.device] = to_device(statistics.astype(np.float32), x.device)
        mean, var = self.rows[width, x.device]
        return ops.batch_norm(x.reshape(count, height, 1, -1), mean, var, eps=0).reshape(x.shape)
