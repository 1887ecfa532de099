"""The weight gradient of a 3x3 convolution by Winograd's method: every step of winograd.py, transposed.

At each of the 36 points it is a matrix product: (channels, tiles) @ (tiles, filters).
"""

from minidl.cpu.kernels.common import (
    ceil_div,
    load_padded,
    multiply_transposed,
    next_position,
    part_of,
    position_of,
    prefetch_run,
)
from minidl.cpu.kernels.simd import LANES, Pointer, inline, kernel, load, load_first, store_first, subroutine
from minidl.cpu.kernels.transforms import (
    load_line,
    output_grad_transform,
    prefetch_input_tile,
    prefetch_tile,
    store_line,
    transform_tiles,
    weight_grad_transform,
)
from minidl.cpu.records import CACHE_LINE, POINTS, TILE_SIDE, Floats, Images, Split
from minidl.ops.window import Window


@subroutine
def transform_grads(
    grad: Images, first_tile: int, count: int, first_filter: int, halfway: Pointer, panels: Pointer, point_step: int
) -> None:
    """One vector of filters of `count` tiles of the output's gradient, to `panels` (36, tile, LANES)."""
    tile_rows = ceil_div(grad.height, TILE_SIDE)
    tile_cols = ceil_div(grad.width, TILE_SIDE)
    image, tile_row, tile_col = position_of(first_tile, tile_rows, tile_cols)
    for tile in range(count):
        top = TILE_SIDE * tile_row
        left = TILE_SIDE * tile_col
        for col in range(TILE_SIDE):
            line = output_grad_transform(
                load_padded(grad, image, top, left + col, first_filter),
                load_padded(grad, image, top + 1, left + col, first_filter),
                load_padded(grad, image, top + 2, left + col, first_filter),
                load_padded(grad, image, top + 3, left + col, first_filter),
            )
            store_line(halfway + col * LANES, TILE_SIDE * LANES, line)
        for row in range(6):
            y = halfway + TILE_SIDE * row * LANES
            line = output_grad_transform(load(y), load(y + LANES), load(y + 2 * LANES), load(y + 3 * LANES))
            store_line(panels + 6 * row * point_step + tile * LANES, point_step, line)
        image, tile_row, tile_col = next_position(image, tile_row, tile_col, tile_rows, tile_cols)


@inline
def add_kernel_grad(
    sums: Pointer, point_step: int, halfway: Pointer, total: Pointer, offset_step: int, lanes: int
) -> None:
    """From one channel's 36 sums to its 3x3 gradients, which are added to `total`, `offset_step` apart."""
    for col in range(6):
        line = load_line(sums + col * point_step, 6 * point_step)
        store_line(halfway + col * LANES, 6 * LANES, weight_grad_transform(line))
    for row in range(3):
        grads = weight_grad_transform(load_line(halfway + 6 * row * LANES, LANES))
        for col in range(3):
            place = total + (3 * row + col) * offset_step
            store_first(place, load_first(place, lanes) + grads[col], lanes)


@inline
def prefetch_for_tile(
    x: Images, grad: Images, window: Window, tile: int, count: int, first_filter: int, low: int, high: int
) -> None:
    """Asks for the tile's next vector of filters or, after the last, for what its match in the next block needs."""
    if first_filter + LANES < grad.channels:
        prefetch_tile(grad.data + first_filter + LANES, grad, window, tile, TILE_SIDE, LANES)
    else:
        prefetch_tile(grad.data, grad, window, tile + count, TILE_SIDE, LANES)
        prefetch_input_tile(x, window, tile + count, low, high)


@kernel
def add_weight_grad(
    task: int, scratch: Floats, x: Images, grad: Images, totals: Floats, window: Window, split: Split, width: int
) -> None:
    """Adds to `totals` (pixel_parts, 3, 3, channels, filters). A chunk of channels is made of groups of `width`.

    Scratch: 36 vectors, the sums (36, width + 1, LANES), the gradient's panels (36, block + 1, LANES), then the tiles
    (chunk / width, 36, block * width + CACHE_LINE).
    """
    sum_step = (width + 1) * LANES
    panel_step = (split.block + 1) * LANES
    tile_step = split.block * width + CACHE_LINE
    halfway = scratch
    sums = halfway + POINTS * LANES
    panels = sums + POINTS * sum_step
    tiles = panels + POINTS * panel_step

    filters = grad.channels
    offset_step = x.channels * filters
    pixel_part = task // split.channel_parts
    total = totals + pixel_part * 9 * offset_step
    tile_count = grad.batch * ceil_div(grad.height, TILE_SIDE) * ceil_div(grad.width, TILE_SIDE)
    start, stop = part_of(tile_count, pixel_part, split.pixel_parts, 1)
    first_channel, last_channel = part_of(x.channels, task % split.channel_parts, split.channel_parts, width)

    for low in range(first_channel, last_channel, split.chunk):
        high = min(low + split.chunk, last_channel)
        for first in range(start, stop, split.block):
            count = min(split.block, stop - first)
            transform_tiles(x, window, first, count, low, high, halfway, tiles, width, tile_step)

            for first_filter in range(0, filters, LANES):
                transform_grads(grad, first, count, first_filter, halfway, panels, panel_step)
                lanes = filters - first_filter
                groups = ceil_div(high - low, width)
                for group in range(groups):
                    channels = min(width, high - low - group * width)
                    target = total + (low + group * width) * filters + first_filter

                    for point in range(POINTS):
                        if split.streaming:
                            for tile in range(first + group * POINTS + point, first + count, groups * POINTS):
                                prefetch_for_tile(x, grad, window, tile, count, first_filter, low, high)
                        for channel in range(point % 4, channels, 4):  # over the 36 points, all that is added to below
                            prefetch_run(target + point // 4 * offset_step + channel * filters, LANES)

                        a = tiles + (group * POINTS + point) * tile_step
                        b = panels + point * panel_step
                        own_sums = sums + point * sum_step
                        multiply_transposed(own_sums, False, a, width, channels, b, count, a + tile_step, width)

                    for channel in range(channels):
                        place = target + channel * filters
                        add_kernel_grad(sums + channel * LANES, sum_step, halfway, place, offset_step, lanes)
