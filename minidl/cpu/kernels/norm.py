"""Batch norm with the activation, pool and residual after it: one pass forward, and two backward."""

from minidl.cpu.kernels.activation import activate, derivative
from minidl.cpu.kernels.common import offset_of, part_of
from minidl.cpu.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    inline,
    is_given,
    kernel,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
    store_result,
    where,
)
from minidl.cpu.records import Floats, Images, Norm


@inline
def window_offset(y: Images, index: int) -> int:
    """From the first pixel of a 2x2 window to the one with that index, in reading order."""
    return index // 2 * y.row_step + index % 2 * y.col_step


@inline
def pooled(
    y: Images, source: Pointer, lanes: int, scale: Vector, shift: Vector, pool_side: int
) -> tuple[Vector, Vector]:
    """The window's largest z = y * scale + shift, and the y that gave it. With no pool, the window is one pixel."""
    best_y = load_first(source, lanes)
    best_z = best_y * scale + shift
    if pool_side == 2:
        for index in range(1, 4):
            value = load_first(source + window_offset(y, index), lanes)
            z = value * scale + shift
            best_y = where(z > best_z, value, best_y)
            best_z = maximum(best_z, z)
    return best_z, best_y


@inline
def add_to_sums(sums: Pointer, channel: int, first: Vector, second: Vector) -> None:
    """`sums` is scratch of (channels / LANES, 2, LANES)."""
    place = sums + 2 * channel
    store(place, load(place) + first)
    store(place + LANES, load(place + LANES) + second)


@inline
def clear_sums(sums: Pointer, channels: int) -> None:
    for channel in range(0, channels, LANES):
        store(sums + 2 * channel, splat(0))
        store(sums + 2 * channel + LANES, splat(0))


@inline
def copy_sums(sums: Pointer, channels: int, target: Pointer) -> None:
    """From scratch to `target` (2, channels)."""
    for channel in range(0, channels, LANES):
        store_first(target + channel, load(sums + 2 * channel), channels - channel)
        store_first(target + channels + channel, load(sums + 2 * channel + LANES), channels - channel)


@kernel
def moments(task: int, scratch: Floats, y: Images, centre: Floats, sums: Floats, tasks: int) -> None:
    """Writes the task's sums of y - centre and of its square to `sums` (tasks, 2, channels)."""
    clear_sums(scratch, y.channels)
    start, stop = part_of(y.batch * y.height, task, tasks, 1)
    for line in range(start, stop):
        for col in range(y.width):
            source = y.data + offset_of(y, line // y.height, line % y.height, col)
            for channel in range(0, y.channels, LANES):
                lanes = y.channels - channel
                deviation = load_first(source + channel, lanes) - load_first(centre + channel, lanes)
                add_to_sums(scratch, channel, deviation, deviation * deviation)
    copy_sums(scratch, y.channels, sums + 2 * task * y.channels)


@kernel
def forward(task: int, scratch: Floats, y: Images, norm: Norm, residual: Floats, out: Images, tasks: int) -> None:
    """`residual`, if given, is laid out like `out`."""
    start, stop = part_of(out.batch * out.height, tasks - 1 - task, tasks, 1)
    for line in range(stop - 1, start - 1, -1):  # from the end: what the last kernel wrote last may still be in cache
        image = line // out.height
        row = line % out.height
        for col in range(out.width):
            source = y.data + offset_of(y, image, row * norm.pool_side, col * norm.pool_side)
            offset = offset_of(out, image, row, col)
            for channel in range(0, y.channels, LANES):
                lanes = y.channels - channel
                scale = load_first(norm.scale + channel, lanes)
                shift = load_first(norm.shift + channel, lanes)
                z, _ = pooled(y, source + channel, lanes, scale, shift, norm.pool_side)
                value = activate(z, norm.curve)
                if is_given(residual):
                    value += load_first(residual + offset + channel, lanes)
                store_result(out.data + offset + channel, value, lanes, norm.past_cache)


@kernel
def grad_sums(task: int, scratch: Floats, y: Images, norm: Norm, grad: Images, sums: Floats, tasks: int) -> None:
    """Writes the task's sums of z_grad and of z_grad * (y - mean) to `sums` (tasks, 2, channels)."""
    clear_sums(scratch, y.channels)
    start, stop = part_of(grad.batch * grad.height, tasks - 1 - task, tasks, 1)
    for line in range(stop - 1, start - 1, -1):  # as in `forward`; and `backward` then starts where this ends
        image = line // grad.height
        row = line % grad.height
        for col in range(grad.width):
            source = y.data + offset_of(y, image, row * norm.pool_side, col * norm.pool_side)
            grads = grad.data + offset_of(grad, image, row, col)
            for channel in range(0, y.channels, LANES):
                lanes = y.channels - channel
                scale = load_first(norm.scale + channel, lanes)
                shift = load_first(norm.shift + channel, lanes)
                z, value = pooled(y, source + channel, lanes, scale, shift, norm.pool_side)
                z_grad = load_first(grads + channel, lanes) * derivative(z, norm.curve)
                add_to_sums(scratch, channel, z_grad, z_grad * (value - load_first(norm.mean + channel, lanes)))
    copy_sums(scratch, y.channels, sums + 2 * task * y.channels)


@inline
def write_input_grad(
    task: int,
    y: Images,
    norm: Norm,
    grad: Images,
    slopes: Floats,
    levels: Floats,
    y_grad: Floats,
    tasks: int,
    is_frozen: bool,
) -> None:
    """y_grad = z_grad * scale + (y - mean) * slope + level, laid out like y.

    The slope and the level are the paths through the batch's variance and mean. A frozen norm has neither, so that not
    even an infinite y reaches its gradient.
    """
    start, stop = part_of(grad.batch * grad.height, task, tasks, 1)
    for line in range(start, stop):
        image = line // grad.height
        row = line % grad.height
        for col in range(grad.width):
            corner = offset_of(y, image, row * norm.pool_side, col * norm.pool_side)
            grads = grad.data + offset_of(grad, image, row, col)
            for channel in range(0, y.channels, LANES):
                lanes = y.channels - channel
                mean = load_first(norm.mean + channel, lanes)
                scale = load_first(norm.scale + channel, lanes)
                shift = load_first(norm.shift + channel, lanes)
                slope = load_first(slopes + channel, lanes)
                level = load_first(levels + channel, lanes)
                z, best_y = pooled(y, y.data + corner + channel, lanes, scale, shift, norm.pool_side)
                unclaimed = load_first(grads + channel, lanes) * derivative(z, norm.curve) * scale
                if norm.pool_side == 1:
                    result = unclaimed if is_frozen else unclaimed + (best_y - mean) * slope + level
                    store_result(y_grad + corner + channel, result, lanes, norm.past_cache)
                    continue
                for index in range(4):  # the first of equal pixels takes it all
                    offset = corner + window_offset(y, index) + channel
                    value = load_first(y.data + offset, lanes)
                    claimed = where(value == best_y, unclaimed, 0)
                    unclaimed = where(value == best_y, 0, unclaimed)
                    result = claimed if is_frozen else claimed + (value - mean) * slope + level
                    store_result(y_grad + offset, result, lanes, norm.past_cache)


# Two kernels, because a test of `is_frozen` in the inner loop would make it a quarter slower.


@kernel
def backward(
    task: int,
    scratch: Floats,
    y: Images,
    norm: Norm,
    grad: Images,
    slopes: Floats,
    levels: Floats,
    y_grad: Floats,
    tasks: int,
) -> None:
    write_input_grad(task, y, norm, grad, slopes, levels, y_grad, tasks, False)


@kernel
def frozen_backward(
    task: int,
    scratch: Floats,
    y: Images,
    norm: Norm,
    grad: Images,
    slopes: Floats,
    levels: Floats,
    y_grad: Floats,
    tasks: int,
) -> None:
    write_input_grad(task, y, norm, grad, slopes, levels, y_grad, tasks, True)
