"""Passes over flat arrays: activations on their own, and pixels to floats."""

import numpy as np

from minidl.cpu.kernels.activation import activate, derivative
from minidl.cpu.kernels.common import part_of
from minidl.cpu.kernels.simd import LANES, kernel, load_first, store_first
from minidl.cpu.records import Bytes, Curve, Floats


@kernel
def activation(task: int, scratch: Floats, x: Floats, curve: Curve, out: Floats, size: int, tasks: int) -> None:
    start, stop = part_of(size, task, tasks, LANES)
    for index in range(start, stop, LANES):
        lanes = stop - index
        store_first(out + index, activate(load_first(x + index, lanes), curve), lanes)


@kernel
def activation_grad(
    task: int, scratch: Floats, x: Floats, grad: Floats, curve: Curve, out: Floats, size: int, tasks: int
) -> None:
    start, stop = part_of(size, task, tasks, LANES)
    for index in range(start, stop, LANES):
        lanes = stop - index
        store_first(
            out + index, load_first(grad + index, lanes) * derivative(load_first(x + index, lanes), curve), lanes
        )


@kernel
def scale_pixels(task: int, scratch: Floats, pixels: Bytes, out: Floats, size: int, tasks: int) -> None:
    start, stop = part_of(size, task, tasks, LANES)
    for index in range(start, stop):  # so plain a loop that LLVM makes vectors of it unasked
        out[index] = np.float32(pixels[index]) * np.float32(1 / 255)
