"""ConvBlock: the fused block of block.py as a layer, and its folded form for inference."""

import copy
from typing import Any, Self

import numpy as np

from minidl.devices import Array
from minidl.fused.block import NO_CACHE, WeightCache, conv_block
from minidl.nn.layers import BatchNorm2d, conv_weight, describe_conv
from minidl.nn.module import Module, Parameter
from minidl.ops.window import Padding, Pair
from minidl.tensor import Tensor


class ConvBlock(Module):
    """Convolution, then batch norm or a bias, then an activation, as one op. Padding is kernel_size // 2 by default."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: Pair = 1,
        padding: Padding | None = None,
        *,
        groups: int = 1,
        norm: bool = True,
        activation: str = "leaky",
    ) -> None:
        self.weight = conv_weight(in_channels, out_channels, kernel_size, groups)
        self.norm = BatchNorm2d(out_channels) if norm else None
        self.bias = None if norm else Parameter(np.zeros(out_channels, np.float32))
        self.stride = stride
        self.padding = kernel_size // 2 if padding is None else padding
        self.groups = groups
        self.activation = activation
        self.folded: FoldedWeights | None = None

    @property
    def shift(self) -> Tensor:
        """The norm's bias (F,), or else the block's own."""
        shift = self.norm.bias if self.norm else self.bias
        assert shift is not None
        return shift

    def forward(
        self, x: Tensor, shortcut: Tensor | None = None, pool: bool = False, out: Array | None = None
    ) -> Tensor:
        """The block's output, then with `pool` a 2x2 max pool of it, plus the residual `shortcut`.

        It may be written to `out`, as `conv_block` says.
        """
        shift = self.shift
        return conv_block(
            x,
            self.weight,
            shift,
            gamma=self.norm.weight if self.norm else None,
            running=self.norm.running if self.norm else None,
            stride=self.stride,
            padding=self.padding,
            groups=self.groups,
            activation=self.activation,
            pool=pool,
            shortcut=shortcut,
            out=out,
            cache=self.folded.cache_for(self.weight, shift) if self.folded else NO_CACHE,
        )

    def fold(self) -> Self:
        """A copy for inference, whose weight and bias also do the norm's work.

        A back end packs its weights once, and keeps them. So change them with `load_state_dict` or an operator such
        as `-=`, and not by writing into `.data`, which nothing can notice.
        """
        if self.norm is None:
            weight = self.weight.data.copy()
            bias = self.shift.data.copy()
        else:
            scale = self.norm.weight.data / (self.norm.running_var.data + self.norm.eps) ** 0.5
            weight = self.weight.data * scale
            bias = self.norm.bias.data - self.norm.running_mean.data * scale
        block = copy.copy(self)
        block.norm = None
        block.weight = Parameter(weight, requires_grad=False)
        block.bias = Parameter(bias, requires_grad=False)
        block.folded = FoldedWeights()
        return block

    def state_changed(self) -> None:
        if self.folded:
            self.folded.invalidate()

    def extra_repr(self) -> str:
        return f"{describe_conv(self.weight, self.stride, self.padding, self.groups)}, activation={self.activation!r}"


class FoldedWeights:
    """A folded block's WeightCache, with a note of the values that its entries were derived from."""

    def __init__(self) -> None:
        self.cache = WeightCache()
        self.weight: Array = None
        self.bias: Array = None

    def cache_for(self, weight: Tensor, bias: Tensor) -> WeightCache:
        """The cache, emptied first if either tensor has been given a new array."""
        if weight.data is not self.weight or bias.data is not self.bias:
            self.invalidate()
            self.weight = weight.data
            self.bias = bias.data
            # A graph replays without calling this, so a change in place must empty the cache as it happens.
            weight.storage.observers.add(self.invalidate)
            bias.storage.observers.add(self.invalidate)
        return self.cache

    def invalidate(self) -> None:
        self.cache.clear()
        self.weight = None
        self.bias = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, because it observes no tensor yet."""
        return FoldedWeights, ()
