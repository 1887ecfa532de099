"""Max and sum pooling, upsampling, and copying channels into a wider image."""

import math

from minidl.cpu.kernels.common import offset_of, part_of
from minidl.cpu.kernels.simd import LANES, Vector, inline, kernel, load_first, maximum, splat, store_first, where
from minidl.cpu.records import Floats, Images
from minidl.ops.window import Window


@inline
def window_at(window: Window, row: int, col: int) -> tuple[int, int, int, int]:
    """(top, bottom, left, right) of the pixels under that position, without the padding."""
    top = row * window.stride_h - window.top
    left = col * window.stride_w - window.left
    bottom = min(top + window.kernel_h, window.height)
    right = min(left + window.kernel_w, window.width)
    return max(top, 0), bottom, max(left, 0), right


@inline
def reduce_window(x: Images, window: Window, image: int, row: int, col: int, channel: int, take_max: bool) -> Vector:
    """The maximum, or else the sum, of one vector of channels under that position."""
    top, bottom, left, right = window_at(window, row, col)
    result = splat(-math.inf if take_max else 0.0)
    for pixel_row in range(top, bottom):
        for pixel_col in range(left, right):
            value = load_first(x.data + offset_of(x, image, pixel_row, pixel_col) + channel, x.channels - channel)
            result = maximum(result, value) if take_max else result + value
    return result


@kernel
def pool(task: int, scratch: Floats, x: Images, window: Window, take_max: bool, out: Images, tasks: int) -> None:
    start, stop = part_of(out.batch * out.height, task, tasks, 1)
    for line in range(start, stop):
        image = line // out.height
        row = line % out.height
        for col in range(out.width):
            target = out.data + offset_of(out, image, row, col)
            for channel in range(0, x.channels, LANES):
                result = reduce_window(x, window, image, row, col, channel, take_max)
                store_first(target + channel, result, x.channels - channel)


@kernel
def max_pool_grad(image: int, scratch: Floats, x: Images, window: Window, grad: Images, x_grad: Floats) -> None:
    """Writes `x_grad`, laid out like x. Windows may overlap, so a task is a whole image."""
    for index in range(image * x.image_step, (image + 1) * x.image_step):
        x_grad[index] = 0
    for row in range(grad.height):
        for col in range(grad.width):
            top, bottom, left, right = window_at(window, row, col)
            for channel in range(0, x.channels, LANES):
                lanes = x.channels - channel
                largest = reduce_window(x, window, image, row, col, channel, True)
                unclaimed = load_first(grad.data + offset_of(grad, image, row, col) + channel, lanes)
                for pixel_row in range(top, bottom):
                    for pixel_col in range(left, right):
                        offset = offset_of(x, image, pixel_row, pixel_col) + channel
                        wins = load_first(x.data + offset, lanes) == largest
                        total = load_first(x_grad + offset, lanes) + where(wins, unclaimed, 0)
                        store_first(x_grad + offset, total, lanes)
                        unclaimed = where(wins, 0, unclaimed)


@kernel
def repeat(task: int, scratch: Floats, x: Images, times_down: int, times_across: int, out: Images, tasks: int) -> None:
    """Copies each pixel that many times. Once each way, it is a copy between any two views."""
    start, stop = part_of(out.batch * out.height, task, tasks, 1)
    for line in range(start, stop):
        image = line // out.height
        row = line % out.height
        for col in range(x.width):
            source = x.data + offset_of(x, image, row // times_down, col)
            for out_col in range(col * times_across, (col + 1) * times_across):
                target = out.data + offset_of(out, image, row, out_col)
                for channel in range(0, x.channels, LANES):
                    lanes = x.channels - channel
                    store_first(target + channel, load_first(source + channel, lanes), lanes)
