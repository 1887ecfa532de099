"""The arrays that a kernel must store: results, and what a thread can't work out alone, a long sum or np.add.at."""

import functools
import math
from typing import Any

import numpy as np

from minidl.cuda import bulk
from minidl.cuda.fusion.expressions import TEMPLATES, Expression, apply_ufunc, broadcast, constant, reshape
from minidl.cuda.fusion.selection import Overwrite, Selection
from minidl.cuda.fusion.writer import Index, Shape, Writer
from minidl.cuda.launcher import WARP_SIZE
from minidl.devices import Array
from minidl.gpu import require_gpu
from minidl.ops.window import ceil_div

# How a reduction is done, by the number of values in it.
MOST_UNROLLED = 4  # as a formula, which needs no storing
MOST_FOR_A_THREAD = 128
MOST_FOR_A_WARP = 4096  # a longer one is cut into pieces, whose results are reduced in turn
PIECE = 256


class Stored(Expression):
    """An array that one kernel writes, with `threads` threads, and later ones read."""

    threads: int

    def allocate(self) -> Array:
        return require_gpu().empty(self.shape, self.dtype)

    def write_store(self, writer: Writer, thread: str) -> None:
        """Writes one thread's work."""
        raise NotImplementedError

    def write(self, writer: Writer, index: Index) -> str:
        return writer.variable(self.c_type, self.element(writer, index))

    def element(self, writer: Writer, index: Index) -> str:
        return self.in_memory(writer, writer.flatten(index, self.shape))


class Result(Stored):
    """x itself, with a thread for each element."""

    def __init__(self, x: Expression) -> None:
        super().__init__(x.shape, x.dtype, [x], None)
        self.x = x
        self.threads = math.prod(x.shape)

    def write_store(self, writer: Writer, thread: str) -> None:
        index = writer.unflatten(thread, self.shape)
        value = self.x.at(writer, index)
        writer.line(f"{self.element(writer, index)} = {value};")


class Reduction(Stored):
    """The last axis of x, combined by a ufunc such as "add". The order is fixed, so every run gives the same result."""

    def __init__(self, x: Expression, ufunc: str) -> None:
        super().__init__(x.shape[:-1], x.dtype, [x], ufunc)
        self.x = x
        self.length = x.shape[-1]
        self.template = TEMPLATES[x.dtype.kind][ufunc]
        self.start = identity(ufunc, x.dtype)
        self.lanes = 1 if self.length <= MOST_FOR_A_THREAD else WARP_SIZE  # for each result
        self.threads = math.prod(self.shape) * self.lanes

    def write_store(self, writer: Writer, thread: str) -> None:
        index = writer.unflatten(writer.divide(thread, self.lanes), self.shape)
        lane = 0 if self.lanes == 1 else "lane_id()"
        writer.line(f"{self.c_type} total = {self.start.at(writer, ())};")
        with writer.block(f"for (int i = {lane}; i < {writer.integer(self.length)}; i += {self.lanes})"):
            value = self.x.at(writer, (*index, "i"))
            writer.line(f"total = {self.template.format('total', value)};")
        if self.lanes > 1:
            with writer.block("for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2)"):
                other = writer.variable(self.c_type, "__shfl_xor_sync(ALL_LANES, total, distance)")
                writer.line(f"total = {self.template.format('total', other)};")
        writer.line(f"if ({lane} == 0) {self.element(writer, index)} = total;")


def identity(ufunc: str, dtype: np.dtype) -> Expression:
    """The value that changes no sum, no maximum or no minimum."""
    limits: tuple[Any, Any]
    if dtype.kind == "f":
        limits = (-np.inf, np.inf)
    else:
        limits = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    lowest, highest = limits
    return constant({"add": 0, "maximum": lowest, "minimum": highest}[ufunc], dtype)


def reduce_last_axis(x: Expression, ufunc: str) -> Expression:
    """The sums, maxima or minima (...) of x (..., length)."""
    *kept, length = x.shape
    if length <= MOST_UNROLLED:
        items = [Selection(x.shape, (..., position)).of(x) for position in range(length)]
        return functools.reduce(functools.partial(apply_ufunc, ufunc, x.dtype), items)
    if length <= MOST_FOR_A_WARP:
        return Reduction(x, ufunc)
    pieces = ceil_div(length, PIECE)
    filler = broadcast(identity(ufunc, x.dtype), (*kept, pieces * PIECE))
    padded = Overwrite(filler, Selection(filler.shape, (..., slice(length))), x)
    return reduce_last_axis(Reduction(reshape(padded, (*kept, pieces, PIECE)), ufunc), ufunc)


class Scatter(Stored):
    """Zeros, with `values` added at the places that a selection picks. A place may be picked more than once."""

    def __init__(self, shape: Shape, selection: Selection, values: Expression) -> None:
        if values.dtype.kind != "f":
            raise TypeError(f"a generated kernel can't add {values.dtype} atomically")
        self.selection = selection
        self.values = broadcast(values, selection.shape)
        super().__init__(shape, values.dtype, [self.values, *selection.keys], selection.detail)
        self.threads = math.prod(selection.shape)

    def allocate(self) -> Array:
        return bulk.zeros(self.shape, self.dtype)

    def write_store(self, writer: Writer, thread: str) -> None:
        index = writer.unflatten(thread, self.selection.shape)
        value = self.values.at(writer, index)
        place = self.element(writer, self.selection.source(writer, index))
        # Padding adds zeros, and often all to one place, where they would have to queue.
        writer.line(f"if ({value} != 0) atomicAdd(&{place}, {value});")
