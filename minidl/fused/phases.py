"""A convolution's input gradient as convolutions of stride 1, which is how the CPU's and the GPU's kernels compute it.

With stride 2, a pixel in an even column meets only every other column of the kernel, and its odd neighbour meets the
rest. Pixels at the same place modulo the stride are a *phase*. The gradient of one phase is a convolution of the
output's gradient with the kernel offsets that the phase meets, in reverse order.
"""

from collections.abc import Iterator
from typing import NamedTuple

from minidl.ops.window import Window


class Phase(NamedTuple):
    pixels: tuple[slice, slice]  # the input's rows and columns that are in this phase
    offsets: tuple[slice, slice]  # the kernel's rows and columns that they meet, last first
    window: Window  # slides over the output's gradient


class AxisPhase(NamedTuple):
    """A phase along one axis."""

    pixels: slice
    offsets: slice
    kernel_size: int
    padding: int
    positions: int


def axis_phases(length: int, kernel_size: int, stride: int, padding: int) -> Iterator[AxisPhase]:
    """The phases of an axis of `length` pixels, without those that meet no kernel offset."""
    for first_pixel in range(min(stride, length)):
        offsets = range((first_pixel + padding) % stride, kernel_size, stride)
        if offsets:
            yield AxisPhase(
                pixels=slice(first_pixel, None, stride),
                offsets=slice(offsets[-1], None, -stride),
                kernel_size=len(offsets),
                padding=(offsets[-1] - first_pixel - padding) // stride,
                positions=len(range(first_pixel, length, stride)),
            )


def phases(window: Window) -> Iterator[Phase]:
    """The phases of a convolution's input: up to stride_h * stride_w of them."""
    for down in axis_phases(window.height, window.kernel_h, window.stride_h, window.top):
        for across in axis_phases(window.width, window.kernel_w, window.stride_w, window.left):
            over_gradient = Window(
                height=window.rows,
                width=window.cols,
                kernel_h=down.kernel_size,
                kernel_w=across.kernel_size,
                stride_h=1,
                stride_w=1,
                top=down.padding,
                left=across.padding,
                rows=down.positions,
                cols=across.positions,
            )
            yield Phase((down.pixels, across.pixels), (down.offsets, across.offsets), over_gradient)


def skips_pixels(window: Window) -> bool:
    """Whether the stride is longer than the kernel. Some pixels are then in no phase, and their gradient is zero."""
    return window.kernel_h < window.stride_h or window.kernel_w < window.stride_w
