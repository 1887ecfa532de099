"""What x[key] means, by NumPy's rules: which element of x each element of the selection is, and the reverse."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.cuda.fusion.expressions import Expression, View, broadcast, broadcast_shapes, cast
from minidl.cuda.fusion.writer import Index, Integer, Shape, Writer

# A part of a key is None for a new axis, an int, a slice as the range that it picks, or an array of indices.
Part = None | int | range | Expression


def parts_of(key: Sequence[Any], shape: Shape) -> list[Part]:
    """The key with a part for every axis, and no Ellipsis."""
    key = list(key) if Ellipsis in key else [*key, Ellipsis]
    named_axes = sum(part is not None and part is not Ellipsis for part in key)
    if named_axes > len(shape):
        raise IndexError(f"too many indices for shape {shape}")
    gap = key.index(Ellipsis)
    key[gap : gap + 1] = [slice(None)] * (len(shape) - named_axes)

    parts: list[Part] = []
    lengths = iter(shape)
    for part in key:
        if part is None:
            parts.append(None)
            continue
        axis = range(next(lengths))
        if isinstance(part, bool) or (isinstance(part, Expression) and part.dtype.kind != "i"):
            raise TypeError("a mask selects a number of elements that is not known while a kernel is written")
        if isinstance(part, Expression):
            parts.append(part)
        else:
            parts.append(axis[part if isinstance(part, slice) else operator.index(part)])
    return parts


class Selection:
    """The elements that a key picks from an array of `source_shape`. They form an array of `shape`."""

    def __init__(self, source_shape: Shape, key: Sequence[Any]) -> None:
        self.source_shape = source_shape
        parts = parts_of(key, source_shape)
        keys = [part for part in parts if isinstance(part, Expression)]
        self.key_shape = broadcast_shapes(*(array.shape for array in keys))
        self.parts = [broadcast(part, self.key_shape) if isinstance(part, Expression) else part for part in parts]
        self.keys = [part for part in self.parts if isinstance(part, Expression)]
        self.detail = tuple("array" if isinstance(part, Expression) else part for part in parts)

        # Beside an array, an int counts as one too. Together they give the selection the axes of `key_shape`.
        places = [place for place, part in enumerate(key) if isinstance(part, int | np.integer | Expression)]
        if keys and places[-1] - places[0] >= len(places):
            raise TypeError("a generated kernel needs the arrays and ints of a key to stand side by side")
        lengths = [1 if part is None else len(part) for part in parts if isinstance(part, range | None)]
        before_keys = parts[: parts.index(keys[0])] if keys else []
        self.key_axis = sum(isinstance(part, range | None) for part in before_keys)
        self.shape = (*lengths[: self.key_axis], *self.key_shape, *lengths[self.key_axis :])

    def of(self, x: Expression) -> Expression:
        """x[key]."""
        return View(x, self.shape, self.source, self.detail, self.keys)

    def source(self, writer: Writer, index: Index) -> Index:
        """The source's index for an index of the selection."""
        key_end = self.key_axis + len(self.key_shape)
        key_index = index[self.key_axis : key_end]
        positions = iter(index[: self.key_axis] + index[key_end:])
        source: list[Integer] = []
        for part in self.parts:
            if part is None:
                next(positions)
            elif isinstance(part, int):
                source.append(part)
            elif isinstance(part, range):
                source.append(writer.add(writer.multiply(next(positions), part.step), part.start))
            else:  # as in CuPy, an index that is out of range wraps round
                length = self.source_shape[len(source)]
                source.append(writer.compute("floor_remainder({}, {})", part.at(writer, key_index), length))
        return tuple(source)

    def nearest(self, writer: Writer, source: Index) -> Index:
        """The reverse of `source`, for a key with no arrays. An element that is not selected gets a neighbour's."""
        index: list[Integer] = []
        axes = iter(zip(source, self.source_shape, strict=True))
        for part in self.parts:
            if part is None:
                index.append(0)
                continue
            position, length = next(axes)
            if part == range(length):
                index.append(position)
            elif isinstance(part, range):
                steps = writer.divide(writer.add(position, -part.start), part.step)
                index.append(writer.clamp(steps, len(part)))
        return tuple(index)


class Overwrite(Expression):
    """What `old` is after old[key] = new.

    A kernel computes both and picks one. With a branch instead, neither side could use the other's variables.
    """

    def __init__(self, old: Expression, selection: Selection, new: Expression) -> None:
        if selection.keys:
            raise TypeError("a generated kernel can add at an array of indices, but can't assign there")
        self.old = old
        self.selection = selection
        self.new = broadcast(cast(new, old.dtype), selection.shape)
        super().__init__(old.shape, old.dtype, [old, self.new], selection.detail)

    def write(self, writer: Writer, index: Index) -> str:
        nearest = self.selection.nearest(writer, index)
        # The element is selected if going there and back again ends where it began.
        tests = []
        for position, back in zip(index, self.selection.source(writer, nearest), strict=True):
            if position == back:
                continue
            if isinstance(position, int) and isinstance(back, int):
                return self.old.at(writer, index)
            tests.append(f"{writer.integer(position)} == {writer.integer(back)}")
        new = self.new.at(writer, nearest)
        if not tests:
            return new
        return writer.variable(self.c_type, f"{' && '.join(tests)} ? {new} : {self.old.at(writer, index)}")
