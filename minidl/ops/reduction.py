"""Sums, means and extremes over axes. With `keepdims`, a reduced axis stays, with length 1."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.devices import Array, array_module, is_floating, sum_accurately
from minidl.ops.shape import axis_argument
from minidl.tensor import Axes, Function, Tensor


class Sum(Function):
    def forward(self, x: Array, axis: Axes, keepdims: bool) -> Array:
        if is_floating(x):
            total = sum_accurately(x, axis).astype(x.dtype, copy=False)
        else:
            total = x.sum(axis, dtype=np.int64, keepdims=True)
        self.input_shape = x.shape
        self.kept_shape = total.shape
        return total if keepdims else total.squeeze(axis)

    def backward(self, grad: Array) -> Array:
        """Every value of a sum counts once, so each gets the sum's own gradient."""
        return array_module(grad).broadcast_to(grad.reshape(self.kept_shape), self.input_shape)


class Extreme(Function):
    """The largest or the smallest value."""

    def forward(self, x: Array, axis: Axes, keepdims: bool, largest: bool) -> Array:
        extreme = x.max(axis, keepdims=True) if largest else x.min(axis, keepdims=True)
        self.winners = x == extreme
        self.axis = axis
        return extreme if keepdims else extreme.squeeze(axis)

    def backward(self, grad: Array) -> Array:
        """The gradient goes to the value that won. Values that tie split it evenly."""
        ties = self.winners.sum(self.axis, keepdims=True)
        return array_module(grad).where(self.winners, grad.reshape(ties.shape) / ties, 0)


def reduction_arguments(axis: Axes, keepdims: bool, aliases: dict[str, Any]) -> tuple[Axes, bool]:
    """`axis` and `keepdims`, which may have been given as PyTorch's `dim` and `keepdim`."""
    keepdims = aliases.pop("keepdim", keepdims)
    axis = axis_argument(axis, aliases)
    return tuple(axis) if isinstance(axis, Sequence) else axis, keepdims


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False, **aliases: Any) -> Tensor:
    """The sum over `axis`, or over everything. That of integers or booleans is int64."""
    return Sum.apply(x, *reduction_arguments(axis, keepdims, aliases))


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False, **aliases: Any) -> Tensor:
    """The mean over `axis`, or over everything. That of integers or booleans is float64."""
    if is_floating(x.data) and x.dtype.itemsize == 2:  # the sum may be too large for 16 bits, though the mean is not
        return mean(x.astype(np.float32), axis, keepdims, **aliases).astype(x.dtype)
    total = sum(x, axis, keepdims, **aliases)
    count = math.prod(x.shape) // max(math.prod(total.shape), 1)
    return total / count


def amax(x: Tensor, axis: Axes = None, keepdims: bool = False, **aliases: Any) -> Tensor:
    """The largest values, without their indices."""
    refuse_dim("max", aliases)
    return Extreme.apply(x, *reduction_arguments(axis, keepdims, aliases), True)


def amin(x: Tensor, axis: Axes = None, keepdims: bool = False, **aliases: Any) -> Tensor:
    """The smallest values, without their indices."""
    refuse_dim("min", aliases)
    return Extreme.apply(x, *reduction_arguments(axis, keepdims, aliases), False)


def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False, **aliases: Any) -> Tensor:
    """The index of the first largest value along `axis`, or in the flattened tensor. It has no gradient."""
    chosen_axis, keepdims = reduction_arguments(axis, keepdims, aliases)
    return Tensor(x.data.argmax(chosen_axis, keepdims=keepdims))


def refuse_dim(name: str, aliases: dict[str, Any]) -> None:
    """PyTorch's max(dim=...) gives (values, indices), so code that was written for it would index our values."""
    if "dim" in aliases:
        raise TypeError(f"{name} gives the values alone: write {name}(axis=...), and use argmax for the indices")
