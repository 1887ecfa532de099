"""Layers: each holds the tensors or the settings of one op."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from minidl import ops, random
from minidl.nn.module import Module, Parameter
from minidl.ops.window import Padding, Pair, pair
from minidl.tensor import Tensor

_skipping_init = ContextVar("skipping_init", default=False)


@contextmanager
def skip_init() -> Iterator[None]:
    """Inside it, new weights are zeros. That saves drawing random ones for a model that is about to be loaded."""
    token = _skipping_init.set(True)
    try:
        yield
    finally:
        _skipping_init.reset(token)


def initial(shape: tuple[int, ...], fan_in: int) -> Parameter:
    """New weights for outputs that each sum `fan_in` inputs: uniform within 1 / sqrt(fan_in), as in PyTorch."""
    if _skipping_init.get():
        return Parameter(np.zeros(shape, np.float32))
    return Parameter(random.uniform(shape, 1 / math.sqrt(fan_in)))


def conv_weight(in_channels: int, out_channels: int, kernel_size: Pair, groups: int) -> Parameter:
    """New weights (KH, KW, in_channels / groups, out_channels) for a convolution."""
    if in_channels % groups or out_channels % groups:
        raise ValueError(f"{groups} groups do not divide {in_channels} channels in and {out_channels} out")
    patch_shape = (*pair(kernel_size), in_channels // groups)
    return initial((*patch_shape, out_channels), fan_in=math.prod(patch_shape))


def describe_conv(weight: Tensor, stride: Pair, padding: Padding, groups: int) -> str:
    """A convolution's settings, for `repr`."""
    kernel_h, kernel_w, group_channels, filters = weight.shape
    text = f"{group_channels * groups}, {filters}, kernel_size={(kernel_h, kernel_w)}, {stride=}, {padding=}"
    return text if groups == 1 else f"{text}, {groups=}"


class Identity(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = initial((in_features, out_features), fan_in=in_features)
        self.bias = initial((out_features,), fan_in=in_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        in_features, out_features = self.weight.shape
        return f"{in_features=}, {out_features=}, bias={self.bias is not None}"


class Conv2d(Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Padding = 0,
        *,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.weight = conv_weight(in_channels, out_channels, kernel_size, groups)
        self.bias = initial((out_channels,), fan_in=math.prod(self.weight.shape[:-1])) if bias else None
        self.stride = stride
        self.padding = padding
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.groups)

    def extra_repr(self) -> str:
        return f"{describe_conv(self.weight, self.stride, self.padding, self.groups)}, bias={self.bias is not None}"


class BatchNorm2d(Module):
    """With `frozen` set, it uses its running statistics in training too, and leaves them as they are."""

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        self.weight = Parameter(np.ones(num_features, np.float32))
        self.bias = Parameter(np.zeros(num_features, np.float32))
        self.running_mean = Tensor(np.zeros(num_features, np.float32))
        self.running_var = Tensor(np.ones(num_features, np.float32))
        self.eps = eps
        self.momentum = momentum
        self.frozen = False

    @property
    def running(self) -> ops.Running:
        training = self.training and not self.frozen
        return ops.Running(self.running_mean.data, self.running_var.data, training, self.momentum, self.eps)

    def forward(self, x: Tensor) -> Tensor:
        running = self.running
        return ops.batch_norm(
            x, running.mean, running.var, self.weight, self.bias, running.training, running.momentum, running.eps
        )

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, momentum={self.momentum}"


class ActivationLayer(Module):
    """One of the activations that a fused block can apply."""

    activation: ops.Activation

    def forward(self, x: Tensor) -> Tensor:
        return ops.activate(x, self.activation)


class LeakyReLU(ActivationLayer):
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    @property
    def activation(self) -> ops.Activation:  # type: ignore[override]
        return ops.Activation("leaky", self.negative_slope)

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}"


class ReLU(ActivationLayer):
    activation = ops.Activation("relu")


class ReLU6(ActivationLayer):
    activation = ops.Activation("relu6")


class Sigmoid(ActivationLayer):
    activation = ops.Activation("logistic")


class SiLU(ActivationLayer):
    activation = ops.Activation("swish")


class Tanh(Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


class Pool2d(Module):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Padding = 0) -> None:
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class MaxPool2d(Pool2d):
    def forward(self, x: Tensor) -> Tensor:
        return ops.max_pool2d(x, self.kernel_size, self.stride, self.padding)

    @property
    def halves(self) -> bool:
        """Whether it is the 2x2 pool of stride 2, which a fused block can apply."""
        return pair(self.kernel_size) == pair(self.stride) == (2, 2) and pair(self.padding) == (0, 0)


class AvgPool2d(Pool2d):
    def forward(self, x: Tensor) -> Tensor:
        return ops.avg_pool2d(x, self.kernel_size, self.stride, self.padding)


class AdaptiveAvgPool2d(Module):
    """Global average pooling, by PyTorch's name for it: (N, H, W, C) to (N, 1, 1, C)."""

    def __init__(self, output_size: Pair = 1) -> None:
        if pair(output_size) != (1, 1):
            raise ValueError(f"the output size must be 1, not {output_size}: for a larger one, use AvgPool2d")

    def forward(self, x: Tensor) -> Tensor:
        return ops.global_avg_pool2d(x)

    def extra_repr(self) -> str:
        return "output_size=1"


class Upsample(Module):
    def __init__(self, scale_factor: int = 2) -> None:
        self.scale_factor = scale_factor

    def forward(self, x: Tensor) -> Tensor:
        return ops.upsample(x, self.scale_factor)

    def extra_repr(self) -> str:
        return f"scale_factor={self.scale_factor}"


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        self.p = p
        self.counter = Tensor(random.new_counter())

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p, self.training, self.counter)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Flatten(Module):
    """(N, ...) to (N, everything else)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), math.prod(x.shape[1:]))
