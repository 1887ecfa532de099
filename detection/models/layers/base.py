"""Layer: the description of one layer, with no weights. Its fields are what a checkpoint stores of it."""

import copy
import enum
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from detection.errors import InputError
from minidl import Array, Tensor, nn, ops

MAX_SIDE = 4096  # of the input, and of a stride or padding
MAX_KERNEL_SIZE = 128

Shape = tuple[int, int, int]  # height, width, channels

# Every subclass of Layer that has been defined, by name. A checkpoint can name these, and nothing else.
KINDS: dict[str, type["Layer"]] = {}


class Epilogue(enum.Enum):
    """Work that a convolution can do on its output while that is at hand, in place of the next layer."""

    POOL = enum.auto()
    RESIDUAL = enum.auto()


@dataclass(frozen=True)
class Layer:
    """A subclass is a frozen dataclass too. One with weights writes `build`, and one without writes `run`."""

    def __init_subclass__(cls) -> None:
        earlier = KINDS.get(cls.__name__)
        if earlier and is_built_in(earlier):
            raise TypeError(f"a built-in layer is called {cls.__name__}, and checkpoints go by name: choose another")
        KINDS[cls.__name__] = cls

    @property
    def inputs(self) -> tuple[int, ...]:
        """The numbers of the layers that it reads. A negative one counts back from this layer."""
        return (-1,)

    def with_inputs(self, inputs: tuple[int, ...]) -> Self:
        """This layer, reading those layers in place of its own `inputs`."""
        if inputs != self.inputs:
            raise InputError(f"{type(self).__name__} can't move to a branch: it needs a `with_inputs` method")
        return self

    def shape(self, *inputs: Shape) -> Shape:
        """The shape of its output for one image. Raises ValueError if the inputs don't suit it."""
        return inputs[0]

    def build(self, *inputs: Shape) -> nn.Module:
        """A module that runs it, with new weights."""
        return Weightless(self)

    def run(self, *inputs: Tensor) -> Tensor:
        """Its output, as (images, height, width, channels)."""
        return inputs[0]

    def num_values(self, *inputs: Shape) -> int:
        """The number of parameters and running statistics, known before any memory is taken for them."""
        return 0

    def flops(self, *inputs: Shape) -> int:
        """The floating-point operations for one image. A multiply-add is two; norms and activations aren't counted."""
        return 0

    @property
    def details(self) -> str:
        """Its main settings, for a row of the summary."""
        return ""

    @property
    def runs_as_built_in(self) -> bool:
        """Whether it is known to compute what a built-in kind does, so that it can be fused and exported as that."""
        return is_built_in(type(self))

    @property
    def fixed_size(self) -> bool:
        """Whether it works on one input size only."""
        return False

    @property
    def is_linear(self) -> bool:
        """Whether each of its outputs reads the whole of its input."""
        return False

    @property
    def is_identity(self) -> bool:
        """Whether its output is its one input, so that it need not run."""
        return False

    @property
    def takes_epilogue(self) -> bool:
        """Whether its module takes a residual after its input, and `pool=True`."""
        return False

    @property
    def takes_out(self) -> bool:
        """Whether its module takes `out`: memory that it may write its output to."""
        return False

    @property
    def concatenates(self) -> bool:
        """Whether its output is just its inputs, joined along the channels."""
        return False

    def as_epilogue(self, *inputs: Shape) -> Epilogue | None:
        """The epilogue that does just what this layer does to such inputs, if there is one."""
        return None

    def folded(self, module: nn.Module) -> tuple[Self, nn.Module]:
        """This layer and a copy of its module, for inference alone: any batch norm is folded into the weights."""
        return self, copy.deepcopy(module)

    def with_filters(self, filters: int) -> Self:
        """This layer with another number of output channels."""
        raise ValueError("the class count can change only if a convolution comes just before the output")

    def start_from(self, module: nn.Module, bias: np.ndarray) -> None:
        """Makes a new module's output start near `bias`, as (channels,), if it can."""


class Weightless(nn.Module):
    """Runs a layer that has no weights."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def forward(self, *inputs: Tensor, **options: Array) -> Tensor:
        return self.layer.run(*inputs, **options)


def is_built_in(kind: type[Layer]) -> bool:
    return kind.__module__.startswith(f"{__package__}.")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_activation(name: str) -> None:
    ops.Activation(name)


def slide(shape: Shape, kernel_size: int, stride: int, padding: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of a window's positions. `padding` is what comes before and after, on both axes."""
    require(1 <= kernel_size <= MAX_KERNEL_SIZE, f"its kernel size must be from 1 to {MAX_KERNEL_SIZE}")
    require(1 <= stride <= MAX_SIDE, f"its stride must be at least 1 and at most {MAX_SIDE}")
    require(0 <= min(padding) <= max(padding) <= MAX_SIDE, f"its padding must be from 0 to {MAX_SIDE}")
    height, width, _ = shape
    rows = (height + sum(padding) - kernel_size) // stride + 1
    columns = (width + sum(padding) - kernel_size) // stride + 1
    require(min(rows, columns) > 0, f"a {kernel_size}x{kernel_size} window does not fit a {width}x{height} input")
    return rows, columns


def window_details(kernel_size: int, stride: int) -> str:
    """Such as "3x3" or "3x3/2"."""
    window = f"{kernel_size}x{kernel_size}"
    return window if stride == 1 else f"{window}/{stride}"


def volume(shape: Shape) -> int:
    return math.prod(shape)
