"""A linear layer on a few images. Its time goes on reading the weights, so they are read once, in order, unpacked.

x is (count, inputs), the weights are (inputs, outputs), and y and its gradient are (count, outputs).
"""

from minidl.cpu.kernels.common import part_of
from minidl.cpu.kernels.simd import (
    LANES,
    ROWS,
    Pointer,
    inline,
    kernel,
    load_first,
    prefetch,
    splat,
    store_first,
    sum_lanes,
    vectors,
)
from minidl.cpu.records import Floats


@inline
def copy_inputs(x: Pointer, count: int, inputs: int, rows: int, target: Pointer) -> None:
    """The first `rows` inputs of each image, to `target` (count, ROWS), with zeros after them."""
    for image in range(count):
        for row in range(ROWS):
            target[image * ROWS + row] = x[image * inputs + row] if row < rows else 0


@kernel
def multiply(
    task: int,
    scratch: Floats,
    x: Floats,
    weights: Floats,
    sums: Floats,
    count: int,
    inputs: int,
    outputs: int,
    tasks: int,
) -> None:
    """Split-K: each task adds the products of its own inputs to its own part of `sums` (tasks, count, outputs)."""
    start, stop = part_of(inputs, task, tasks, ROWS)
    values = vectors(ROWS)
    for first in range(start, stop, ROWS):
        rows = min(ROWS, stop - first)
        copy_inputs(x + first, count, inputs, rows, scratch)
        for output in range(0, outputs, LANES):
            lanes = outputs - output
            source = weights + first * outputs + output
            for row in range(ROWS):
                values[row] = load_first(source + row * outputs, lanes) if row < rows else splat(0)
                prefetch(source + (row + ROWS) * outputs)
            for image in range(count):
                place = sums + (task * count + image) * outputs + output
                total = load_first(place, lanes)
                for row in range(ROWS):
                    total += values[row] * scratch[image * ROWS + row]
                store_first(place, total, lanes)


@kernel
def input_grad(
    task: int,
    scratch: Floats,
    grad: Floats,
    weights: Floats,
    x_grad: Floats,
    count: int,
    inputs: int,
    outputs: int,
    tasks: int,
) -> None:
    """x_grad = grad @ weights.T"""
    start, stop = part_of(inputs, task, tasks, 1)
    sums = vectors(ROWS)
    for index in range(start, stop):
        for first in range(0, count, ROWS):
            for row in range(ROWS):
                sums[row] = splat(0)
            for output in range(0, outputs, LANES):
                lanes = outputs - output
                weight = load_first(weights + index * outputs + output, lanes)
                prefetch(weights + (index + 1) * outputs + output)
                for row in range(ROWS):
                    sums[row] += weight * load_first(grad + min(first + row, count - 1) * outputs + output, lanes)
            for row in range(ROWS):
                x_grad[min(first + row, count - 1) * inputs + index] = sum_lanes(sums[row])


@kernel
def add_weight_grad(
    task: int,
    scratch: Floats,
    x: Floats,
    grad: Floats,
    total: Floats,
    count: int,
    inputs: int,
    outputs: int,
    tasks: int,
) -> None:
    """total += x.T @ grad"""
    start, stop = part_of(inputs, task, tasks, ROWS)
    sums = vectors(ROWS)
    for first in range(start, stop, ROWS):
        rows = min(ROWS, stop - first)
        copy_inputs(x + first, count, inputs, rows, scratch)
        for output in range(0, outputs, LANES):
            lanes = outputs - output
            for row in range(ROWS):
                sums[row] = splat(0)
            for image in range(count):
                value = load_first(grad + image * outputs + output, lanes)
                for row in range(ROWS):
                    sums[row] += value * scratch[image * ROWS + row]
            for row in range(ROWS):
                if row < rows:
                    place = total + (first + row) * outputs + output
                    store_first(place, load_first(place, lanes) + sums[row], lanes)
                    prefetch(place + ROWS * outputs)
