"""The layers that have weights, and their modules. Fields are named after Darknet's keys: `size` is the kernel size."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detection.models.layers.base import Layer, Shape, check_activation, require, slide, volume, window_details
from minidl import Tensor, fused, nn, ops


class FilterBank:
    """What Conv and Connected have in common: a ConvBlock runs both."""

    filters: int
    norm: bool

    @property
    def values_per_filter(self) -> int:
        """Besides its weights: a bias, or batch norm's scale, shift, mean and variance."""
        return 4 if self.norm else 1

    def folded(self: Any, module: Any) -> tuple[Any, nn.Module]:
        return replace(self, norm=False), module.fold()

    def with_filters(self: Any, filters: int) -> Any:
        return replace(self, filters=filters)

    def start_from(self, module: Any, bias: np.ndarray) -> None:
        if not self.norm:
            module.bias.data[...] = bias
            module.weight.data *= 0.1


@dataclass(frozen=True)
class Conv(FilterBank, Layer):
    """A convolution, then batch norm or a bias, then an activation."""

    filters: int
    size: int = 1
    stride: int = 1
    groups: int = 1
    norm: bool = True
    activation: str = "leaky"
    padding: int | None = None  # None is size // 2

    @property
    def pad(self) -> int:
        """The padding on each side."""
        return self.size // 2 if self.padding is None else self.padding

    def shape(self, *inputs: Shape) -> Shape:
        _, _, channels = inputs[0]
        check_activation(self.activation)
        divides = self.groups > 0 and channels % self.groups == 0 and self.filters % self.groups == 0
        require(divides, f"{self.groups} groups do not divide {channels} channels in and {self.filters} out")
        rows, columns = slide(inputs[0], self.size, self.stride, (self.pad, self.pad))
        return rows, columns, self.filters

    def build(self, *inputs: Shape) -> nn.Module:
        _, _, channels = inputs[0]
        return fused.ConvBlock(
            channels,
            self.filters,
            self.size,
            self.stride,
            self.pad,
            groups=self.groups,
            norm=self.norm,
            activation=self.activation,
        )

    def fan_in(self, shape: Shape) -> int:
        _, _, channels = shape
        return self.size * self.size * channels // self.groups

    def num_values(self, *inputs: Shape) -> int:
        return self.filters * (self.fan_in(inputs[0]) + self.values_per_filter)

    def flops(self, *inputs: Shape) -> int:
        return 2 * self.fan_in(inputs[0]) * volume(self.shape(*inputs))

    @property
    def details(self) -> str:
        groups = f" in {self.groups} groups" if self.groups > 1 else ""
        return f"{window_details(self.size, self.stride)}{groups}, {self.activation}"

    @property
    def takes_epilogue(self) -> bool:
        return self.runs_as_built_in

    @property
    def takes_out(self) -> bool:
        return self.runs_as_built_in


@dataclass(frozen=True)
class Connected(FilterBank, Layer):
    """A linear layer on the whole of its input."""

    filters: int
    norm: bool = False
    activation: str = "leaky"

    def shape(self, *inputs: Shape) -> Shape:
        check_activation(self.activation)
        return 1, 1, self.filters

    def build(self, *inputs: Shape) -> nn.Module:
        return Dense(volume(inputs[0]), self.filters, 1, norm=self.norm, activation=self.activation)

    def num_values(self, *inputs: Shape) -> int:
        return self.filters * (volume(inputs[0]) + self.values_per_filter)

    def flops(self, *inputs: Shape) -> int:
        return 2 * volume(inputs[0]) * self.filters

    @property
    def details(self) -> str:
        return self.activation

    @property
    def fixed_size(self) -> bool:
        return True

    @property
    def is_linear(self) -> bool:
        return True


class Dense(fused.ConvBlock):
    """A linear layer is a 1x1 convolution of a map with one pixel."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x.reshape(len(x), 1, 1, -1))


@dataclass(frozen=True)
class Local(Layer):
    """A locally connected layer: a convolution with its own weights at each position."""

    filters: int
    size: int
    stride: int
    padding: int
    activation: str

    def shape(self, *inputs: Shape) -> Shape:
        check_activation(self.activation)
        rows, columns = slide(inputs[0], self.size, self.stride, (self.padding, self.padding))
        return rows, columns, self.filters

    def build(self, *inputs: Shape) -> nn.Module:
        return LocalBlock(self, inputs[0])

    def fan_in(self, shape: Shape) -> int:
        _, _, channels = shape
        return self.size * self.size * channels

    def num_values(self, *inputs: Shape) -> int:
        return volume(self.shape(*inputs)) * (self.fan_in(inputs[0]) + 1)

    def flops(self, *inputs: Shape) -> int:
        return 2 * self.fan_in(inputs[0]) * volume(self.shape(*inputs))

    @property
    def details(self) -> str:
        return f"{window_details(self.size, self.stride)}, {self.activation}"

    @property
    def fixed_size(self) -> bool:
        return True


class LocalBlock(nn.Module):
    """Its weight is (positions, kernel size, kernel size, channels, filters), and its bias has the output's shape."""

    def __init__(self, layer: Local, input_shape: Shape) -> None:
        _, _, channels = input_shape
        rows, columns, filters = layer.shape(input_shape)
        self.layer = layer
        self.weight = nn.initial((rows * columns, layer.size, layer.size, channels, filters), layer.fan_in(input_shape))
        self.bias = nn.Parameter(np.zeros((rows, columns, filters), np.float32))

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        positions = len(self.weight)
        patches = ops.unfold(x.astype(self.weight.dtype), layer.size, layer.stride, layer.padding)
        patches = patches.reshape(len(x), positions, -1).permute(1, 0, 2)
        y = patches @ self.weight.reshape(positions, -1, layer.filters)  # one product for each position
        y = y.permute(1, 0, 2).reshape(len(x), *self.bias.shape) + self.bias
        return ops.activate(y.astype(x.dtype), layer.activation)
