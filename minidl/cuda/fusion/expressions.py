"""An Expression is an array that is not in memory. For any index, it writes the C that computes that one element.

An operator asks its operands for the same index. A slice, a transposition or a reshape asks for another index, and so
costs nothing. Expressions never change: writing into an array gives it a new one.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from minidl.cuda.fusion.writer import Index, Integer, Shape, Writer, c_type_of
from minidl.cuda.launcher import MAX_ELEMENTS
from minidl.devices import Array

BOOL = np.dtype(bool)
FLOAT32 = np.dtype(np.float32)
INT64 = np.dtype(np.int64)

# By the names of NumPy's ufuncs. generated.cuh has the functions that C lacks.
ON_ANYTHING = {
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
}
ON_NUMBERS = ON_ANYTHING | {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "negative": "-{0}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
}
ON_FLOATS = ON_NUMBERS | {
    "multiply": "product({0}, {1})",
    "divide": "{0} / {1}",
    "power": "pow({0}, {1})",
    "absolute": "fabs({0})",
    "sqrt": "sqrt({0})",
    "exp": "exp({0})",
    "expm1": "expm1({0})",
    "log": "log({0})",
    "log1p": "log1p({0})",
    "tanh": "tanh({0})",
    "arctan": "atan({0})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "floor": "floor({0})",
}
ON_INTEGERS = ON_NUMBERS | {
    "multiply": "{0} * {1}",
    "floor_divide": "floor_quotient({0}, {1})",
    "remainder": "floor_remainder({0}, {1})",
}
ON_BOOLS = ON_ANYTHING | {"bitwise_and": "{0} && {1}", "bitwise_or": "{0} || {1}", "invert": "!{0}"}
TEMPLATES = {"f": ON_FLOATS, "i": ON_INTEGERS, "b": ON_BOOLS}  # by a dtype's kind

broadcast_shapes = functools.lru_cache(np.broadcast_shapes)  # every operator asks, and few of the shapes differ


class Expression:
    """`detail` is whatever else its C depends on, besides its class, shape, dtype and operands."""

    is_in_memory = False  # True for a Load, and for a Stored array once its kernel is planned

    def __init__(self, shape: Shape, dtype: np.dtype, operands: Sequence["Expression"], detail: Hashable) -> None:
        if not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise TypeError(f"a generated kernel can't have an array of shape {shape}")
        self.shape = shape
        self.dtype = dtype
        self.c_type = c_type_of(dtype)
        self.operands = operands
        self.detail = detail

    def at(self, writer: Writer, index: Index) -> str:
        """The C name of one element. The index must lie inside the shape."""
        if (self, index) not in writer.known:
            writer.known[self, index] = self.write(writer, index)
        name: str = writer.known[self, index]
        return name

    def write(self, writer: Writer, index: Index) -> str:
        """What `at` gives, after writing the lines that compute that element."""
        raise NotImplementedError

    def in_memory(self, writer: Writer, offset: Integer) -> str:
        """The C for one element of its array. Among the kernel's arguments, the Expression stands for that array."""
        return f"{writer.parameter(self, f'{self.c_type}*', self)}[{writer.integer(offset)}]"


class Load(Expression):
    """An array that is in memory, with any strides. Only the layout of an argument is kept: each call has its own."""

    is_in_memory = True

    def __init__(self, array: Array, is_argument: bool) -> None:
        self.array = None if is_argument else array
        self.steps = None
        if not array.flags.c_contiguous:
            self.steps = tuple(stride // array.itemsize for stride in array.strides)
            if sum(abs(step) * length for step, length in zip(self.steps, array.shape, strict=True)) > MAX_ELEMENTS:
                raise TypeError("a generated kernel's indices can't reach across this view")
        super().__init__(array.shape, array.dtype, (), self.steps)

    def write(self, writer: Writer, index: Index) -> str:
        if self.steps is None:
            return writer.variable(self.c_type, self.in_memory(writer, writer.flatten(index, self.shape)))
        offset: Integer = 0
        for position, step in zip(index, self.steps, strict=True):
            offset = writer.add(offset, writer.multiply(position, step))
        return writer.variable(self.c_type, self.in_memory(writer, offset))


class Constant(Expression):
    def __init__(self, value: np.generic) -> None:
        super().__init__((), value.dtype, (), value.tobytes())
        self.value = value

    def write(self, writer: Writer, index: Index) -> str:
        return writer.number(self.value)


class Range(Expression):
    """0, 1, 2 and so on."""

    def __init__(self, length: int) -> None:
        super().__init__((length,), INT64, (), None)

    def write(self, writer: Writer, index: Index) -> str:
        return writer.variable(self.c_type, writer.integer(index[0]))


class Operator(Expression):
    """A C formula, such as "{0} + {1}", on operands that broadcast."""

    def __init__(self, template: str, dtype: np.dtype, *operands: Expression) -> None:
        shape = broadcast_shapes(*[operand.shape for operand in operands])
        super().__init__(shape, dtype, [broadcast(operand, shape) for operand in operands], template)
        self.template = template

    def write(self, writer: Writer, index: Index) -> str:
        values = [operand.at(writer, index) for operand in self.operands]
        return writer.variable(self.c_type, self.template.format(*values))


class View(Expression):
    """The elements of x in another arrangement. `source` gives x's index for each of its own, and may read `keys`."""

    def __init__(
        self,
        x: Expression,
        shape: Shape,
        source: Callable[[Writer, Index], Index],
        detail: Hashable,
        keys: Sequence[Expression] = (),
    ) -> None:
        super().__init__(shape, x.dtype, [x, *keys], detail)
        self.x = x
        self.source = source

    def write(self, writer: Writer, index: Index) -> str:
        return self.x.at(writer, self.source(writer, index))


def constant(value: Any, dtype: np.dtype) -> Expression:
    """A number, with shape ()."""
    if c_type_of(dtype) == "bf16":  # a kernel takes no such argument
        return cast(Constant(np.float32(value)), dtype)
    return Constant(dtype.type(value))


def cast(x: Expression, dtype: np.dtype) -> Expression:
    return x if x.dtype == dtype else Operator("{0}", dtype, x)  # C converts a value as it assigns it


def widened(x: Expression) -> Expression:
    """x in a type that C can compute in."""
    return cast(x, FLOAT32) if x.c_type == "bf16" else x


def apply_ufunc(name: str, dtype: np.dtype, *operands: Expression) -> Expression:
    """NumPy's ufunc of that name, on operands of one dtype."""
    wide = [widened(operand) for operand in operands]
    template = TEMPLATES.get(wide[0].dtype.kind, {}).get(name)
    if template is None:
        raise TypeError(f"a generated kernel has no {name} of {operands[0].dtype}")
    return Operator(template, dtype, *wide)


def broadcast(x: Expression, shape: Shape) -> Expression:
    """x repeated to fill `shape`, by NumPy's rules."""
    if x.shape == shape:
        return x
    if broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"shape {x.shape} does not broadcast to {shape}")

    def source(writer: Writer, index: Index) -> Index:
        last_axes = index[len(shape) - len(x.shape) :]
        return tuple(0 if length == 1 else position for position, length in zip(last_axes, x.shape, strict=True))

    return View(x, shape, source, "broadcast")


def transpose(x: Expression, axes: Sequence[int]) -> Expression:
    """x with its axes in this order."""

    def source(writer: Writer, index: Index) -> Index:
        return tuple(index[axes.index(axis)] for axis in range(len(axes)))

    return View(x, tuple(x.shape[axis] for axis in axes), source, ("transpose", *axes))


def reshape(x: Expression, shape: Shape) -> Expression:
    """The same elements in reading order. Last axes that stay as they are keep their indices, and cost no division."""
    old = x.shape
    new = shape
    while old and new and old[-1] == new[-1]:
        old = old[:-1]
        new = new[:-1]

    def source(writer: Writer, index: Index) -> Index:
        flat = writer.flatten(index[: len(new)], new)
        return writer.unflatten(flat, old) + index[len(new) :]

    return View(x, shape, source, "reshape")
