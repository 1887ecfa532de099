"""Ops that move values without changing them. The gradient moves them back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minidl.devices import Array, array_module, device_of, is_same_view, sum_dtype, to_device
from minidl.dispatch import replaceable
from minidl.tensor import Axes, Function, Tensor


class Reshape(Function):
    def forward(self, x: Array, shape: tuple[Any, ...]) -> Array:
        self.input_shape = x.shape
        return x.reshape(*shape)

    def backward(self, grad: Array) -> Array:
        return grad.reshape(self.input_shape)


class Permute(Function):
    def forward(self, x: Array, axes: tuple[int, ...]) -> Array:
        self.inverse = [axes.index(axis) for axis in range(x.ndim)]
        return x.transpose(axes)

    def backward(self, grad: Array) -> Array:
        return grad.transpose(self.inverse)


class Cast(Function):
    def forward(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype)

    def backward(self, grad: Array) -> Array:
        return grad  # the engine casts each gradient to the dtype of its input


class Move(Function):
    def forward(self, x: Array, device: str) -> Array:
        self.origin = device_of(x)
        return to_device(x, device)

    def backward(self, grad: Array) -> Array:
        return to_device(grad, self.origin)


class Index(Function):
    def forward(self, x: Array, *key: Any) -> Array:
        self.input_shape = x.shape
        self.key = key
        if self.is_view() and Ellipsis not in key:
            return x[(*key, ...)]  # so that a single element is a view too, and not a NumPy scalar
        return x[key]

    def backward(self, grad: Array) -> Array:
        xp = array_module(grad)
        x_grad = xp.zeros(self.input_shape, sum_dtype(grad))
        if self.is_view():
            x_grad[self.key] = grad
        else:  # an array of indices can name an element twice
            xp.add.at(x_grad, self.key, grad.astype(x_grad.dtype, copy=False))
        return x_grad

    def is_view(self) -> bool:
        """Whether the key has no list or array in it."""
        return all(part is None or part is Ellipsis or isinstance(part, int | np.integer | slice) for part in self.key)


@replaceable
def copy_into(target: Array, source: Array) -> None:
    target[...] = source


class Concat(Function):
    def forward(self, axis: int, into: Array, *parts: Array) -> Array:
        """It copies part by part, because CuPy's concatenate of many arrays can't be captured in a graph."""
        before = parts[0].shape[:axis]
        after = parts[0].shape[axis + 1 :]
        if any(part.shape != (*before, *part.shape[axis : axis + 1], *after) or part.ndim <= axis for part in parts):
            raise ValueError(f"shapes {[part.shape for part in parts]} differ in more than axis {axis}")

        length = sum(part.shape[axis] for part in parts)
        dtype = np.result_type(*(part.dtype for part in parts))
        shape = (*before, length, *after)
        fits = into is not None and (into.shape, into.dtype) == (shape, dtype)
        joined = into if fits else array_module(parts[0]).empty(shape, dtype)
        self.places = []
        start = 0
        for part in parts:
            stop = start + part.shape[axis]
            place = (slice(None),) * axis + (slice(start, stop),)
            if not (fits and is_same_view(joined[place], part)):
                copy_into(joined[place], part)
            self.places.append(place)
            start = stop
        return joined

    def backward(self, grad: Array) -> tuple[Array, ...]:
        part_grads = [grad[place] for place in self.places]
        return None, None, *part_grads  # the axis and `into` have none


class Pad(Function):
    def forward(self, x: Array, widths: list[tuple[int, int]], value: float) -> Array:
        sides = list(zip(x.shape, widths, strict=True))
        shape = tuple(before + length + after for length, (before, after) in sides)
        self.inside = tuple(slice(before, before + length) for length, (before, _) in sides)
        padded = array_module(x).full(shape, value, x.dtype)
        padded[self.inside] = x
        return padded

    def backward(self, grad: Array) -> Array:
        return grad[self.inside]


def axis_argument(axis: Any, aliases: dict[str, Any]) -> Any:
    """`axis`, which may have been given as PyTorch's `dim`. Any other keyword is refused."""
    if "out" in aliases:  # np.sum(x) and its kind call x.sum(out=None)
        raise TypeError("NumPy's functions can't take a Tensor: call the tensor's own method, or pass x.numpy()")
    if unknown := aliases.keys() - {"dim"}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return aliases.get("dim", axis)


def reshape(x: Tensor, *shape: Any) -> Tensor:
    """The same values in another shape, given as numbers or as one tuple. One length may be -1."""
    return Reshape.apply(x, shape)


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """The axes from `start_dim` to `end_dim`, both included, merged into one."""
    shape = x.shape or (1,)
    first = normalize_axis_index(start_dim, len(shape))
    last = normalize_axis_index(end_dim, len(shape))
    if first > last:
        raise ValueError(f"flatten's start_dim {start_dim} comes after its end_dim {end_dim}")
    return reshape(x, *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def squeeze(x: Tensor, axis: Axes = None, **aliases: Any) -> Tensor:
    """Without the axes of length 1, or without those of them that `axis` names."""
    axis = axis_argument(axis, aliases)
    chosen = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return reshape(x, tuple(length for index, length in enumerate(x.shape) if length != 1 or index not in chosen))


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """With a new axis of length 1, which is axis `dim` of the result."""
    axis = normalize_axis_index(dim, x.ndim + 1)
    return reshape(x, *x.shape[:axis], 1, *x.shape[axis:])


def permute(x: Tensor, *axes: Any) -> Tensor:
    """The axes in a new order, given as numbers or as one tuple."""
    order = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
    if len(order) != x.ndim:
        raise ValueError(f"the order {tuple(order)} must name each axis of shape {x.shape} once")
    return Permute.apply(x, normalize_axis_tuple(order, x.ndim))


def transpose(x: Tensor, *axes: Any) -> Tensor:
    """With two axes swapped, as in PyTorch. As in NumPy, no axes reverses them all, and all of them is `permute`."""
    if not axes:
        return permute(x, *reversed(range(x.ndim)))
    if len(axes) != 2:
        return permute(x, *axes)
    first, second = (normalize_axis_index(axis, x.ndim) for axis in axes)
    order = list(range(x.ndim))
    order[first] = second
    order[second] = first
    return permute(x, order)


def astype(x: Tensor, dtype: Any) -> Tensor:
    """The values in another dtype. Integers have no gradient."""
    return x if x.dtype == dtype else Cast.apply(x, dtype)


def index(x: Tensor, key: Any) -> Tensor:
    """x[key], by NumPy's rules."""
    parts = key if isinstance(key, tuple) else (key,)
    return Index.apply(x, *parts)


def concat(tensors: Sequence[Tensor], axis: int = -1, *, into: Array | None = None, **aliases: Any) -> Tensor:
    """The tensors joined along `axis`, which is the channels by default.

    If the array `into` has the result's shape and dtype, it becomes the result. A tensor that was written straight to
    its place there is not copied.
    """
    if len(tensors) == 0:
        raise ValueError("there are no tensors to join")
    axis = normalize_axis_index(axis_argument(axis, aliases), tensors[0].ndim)
    return Concat.apply(axis, into, *tensors)


def stack(tensors: Sequence[Tensor], axis: int = 0, **aliases: Any) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    axis = axis_argument(axis, aliases)
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"stack needs tensors of one shape, not {[tensor.shape for tensor in tensors]}")
    return concat([unsqueeze(tensor, axis) for tensor in tensors], axis)


def pad(x: Tensor, padding: Sequence[Any], *, value: float = 0) -> Tensor:
    """The tensor with `value` round it.

    `padding` is a pair (before, after) for each axis, as in NumPy, or PyTorch's flat list, which starts at the last
    axis. Images have their channels last, so one pixel all round is (0, 0, 1, 1, 1, 1).
    """
    widths = np.asarray(padding)
    if widths.ndim == 1 and len(widths) % 2 == 0 and len(widths) <= 2 * x.ndim:
        last_axis_first = np.pad(widths, (0, 2 * x.ndim - len(widths))).reshape(x.ndim, 2)
        widths = last_axis_first[::-1]
    if widths.shape != (x.ndim, 2) or (widths < 0).any():
        raise ValueError(
            f"padding {padding} does not suit shape {x.shape}: give a pair (before, after) of 0 or more for each "
            "axis, such as ((0, 0), (1, 1), (1, 1), (0, 0)) for images"
        )
    return Pad.apply(x, widths.tolist(), value)
