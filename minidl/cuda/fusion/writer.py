"""Writes the C of one kernel, a variable at a time, and collects the arguments for its launch."""

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl.cuda import compiler
from minidl.cuda.launcher import C_TYPES

Integer = int | str  # a number that is known now, or the name of an int in the kernel
Index = tuple[Integer, ...]
Shape = tuple[int, ...]

# Larger numbers are arguments, so one compiled kernel serves every size of image, and any weight of a loss.
LARGEST_LITERAL = 8
MAX_PARAMETERS = 500  # CUDA allows them 4 KB
MAX_LINES = 20_000  # any more would take long to compile


@functools.cache
def c_type_of(dtype: np.dtype) -> str:
    if dtype.name not in C_TYPES or not dtype.isnative:
        raise TypeError(f"a generated kernel has no {dtype}")
    return C_TYPES[dtype.name]


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.parameters: dict[Hashable, str] = {}  # the name for each argument
        self.declarations: list[str] = []
        self.arguments: list[Any] = []
        self.known: dict[Hashable, Any] = {}  # what has been worked out in the blocks that are open
        self.depth = 1

    def source(self, name: str) -> str:
        """The whole kernel."""
        if len(self.arguments) > MAX_PARAMETERS:
            raise TypeError(f"one kernel would need {len(self.arguments)} arguments")
        header = compiler.read_source(compiler.SOURCES / "generated.cuh")
        opening = f'extern "C" __global__ void {name}({", ".join(self.declarations)}) {{'
        return "\n".join([header, opening, *self.lines, "}\n"])

    def line(self, text: str) -> None:
        if len(self.lines) == MAX_LINES:
            raise TypeError(f"one kernel would have over {MAX_LINES} lines")
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """Braces after an `if` or a `for`. The variables made inside are forgotten at their end."""
        self.line(f"{opening} {{")
        outside = self.known
        self.known = dict(outside)
        self.depth += 1
        yield
        self.depth -= 1
        self.known = outside
        self.line("}")

    def variable(self, c_type: str, value: str) -> str:
        """The name of a variable with this value. One that exists is used again."""
        key = (c_type, value)
        if key not in self.known:
            self.known[key] = f"v{len(self.lines)}"
            self.line(f"const {c_type} {self.known[key]} = {value};")
        name: str = self.known[key]
        return name

    def parameter(self, key: Hashable, c_type: str, argument: Any) -> str:
        if key not in self.parameters:
            self.parameters[key] = f"p{len(self.arguments)}"
            self.declarations.append(f"{c_type} {self.parameters[key]}")
            self.arguments.append(argument)
        return self.parameters[key]

    def number(self, value: np.generic) -> str:
        """The C for a number of that dtype."""
        c_type = c_type_of(value.dtype)
        if value.item() in range(-LARGEST_LITERAL, LARGEST_LITERAL + 1):
            return f"{c_type}({float(value.item())})"
        return self.parameter((c_type, value.tobytes()), c_type, value)

    # Arithmetic on indices. Whatever is known now is done now, so that equal indices come out as equal text.

    def integer(self, value: Integer) -> str:
        if isinstance(value, str) or abs(value) <= LARGEST_LITERAL:
            return str(value)
        return self.number(np.int32(value))

    def compute(self, template: str, *operands: Integer) -> str:
        return self.variable("int", template.format(*map(self.integer, operands)))

    def add(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        if a == 0 or b == 0:
            return a or b
        return self.compute("{} + {}", a, b)

    def multiply(self, a: Integer, factor: int) -> Integer:
        if isinstance(a, int):
            return a * factor
        return a if factor == 1 else self.compute("{} * {}", a, factor)

    def divide(self, a: Integer, divisor: int) -> Integer:
        if isinstance(a, int):
            return a // divisor
        return a if divisor == 1 else self.compute("{} / {}", a, divisor)

    def remainder(self, a: Integer, divisor: int) -> Integer:
        if isinstance(a, int):
            return a % divisor
        return 0 if divisor == 1 else self.compute("{} % {}", a, divisor)

    def clamp(self, a: Integer, length: int) -> Integer:
        """The nearest index on an axis of this length."""
        if isinstance(a, int):
            return min(max(a, 0), length - 1)
        return 0 if length == 1 else self.compute("min(max({}, 0), {})", a, length - 1)

    def flatten(self, index: Index, shape: Shape) -> Integer:
        """The element's place in reading order."""
        flat: Integer | None = self.known.get(place_key(index, shape))
        if flat is None:
            flat = 0
            for position, length in zip(index, shape, strict=True):
                flat = self.add(self.multiply(flat, length), position)
        return flat

    def unflatten(self, flat: Integer, shape: Shape) -> Index:
        """The reverse of `flatten`."""
        index: list[Integer] = [0] * len(shape)
        long_axes = [axis for axis, length in enumerate(shape) if length > 1]
        rest = flat
        for axis in reversed(long_axes):
            if axis == long_axes[0]:
                index[axis] = rest
            else:
                index[axis] = self.remainder(rest, shape[axis])
                rest = self.divide(rest, shape[axis])
        if len(long_axes) > 1:  # if the index is only flattened again, the compiler drops the divisions
            self.known[place_key(tuple(index), shape)] = flat
        return tuple(index)


def place_key(index: Index, shape: Shape) -> Hashable:
    """Equal for indices that flatten alike. Axes of length 1 make no difference."""
    return "place", *((position, length) for position, length in zip(index, shape, strict=True) if length > 1)
