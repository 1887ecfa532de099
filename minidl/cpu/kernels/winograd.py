"""Convolution with 3x3 weights and stride 1 by Winograd's method, which transforms.py explains.

At each of the 36 points, the sum over the channels is a matrix product: (tiles, channels) @ (channels, filters).
"""

from minidl.cpu.kernels.common import ceil_div, multiply, next_position, offset_of, part_of, position_of, prefetch_part
from minidl.cpu.kernels.finish import write_output
from minidl.cpu.kernels.simd import LANES, ROWS, Pointer, inline, integers, is_given, kernel, store, subroutine
from minidl.cpu.kernels.transforms import (
    load_line,
    output_transform,
    prefetch_input_tile,
    prefetch_tile,
    store_line,
    transform_kernel,
    transform_tiles,
)
from minidl.cpu.records import CACHE_LINE, POINTS, TILE_SIDE, Finish, Floats, Images, Split
from minidl.ops.window import Window


@subroutine
def transform_chunk(panel: Pointer, channels: int, length: int, target: Pointer, point_step: int) -> None:
    """`length` channels of a panel (9, channels, LANES), to `target` (36, length, LANES)."""
    for channel in range(length):
        transform_kernel(panel + channel * LANES, channels * LANES, target + channel * LANES, point_step)


@kernel
def transform_weights(task: int, scratch: Floats, panels: Floats, out: Floats, channels: int, chunk: int) -> None:
    """One panel for each task, to (chunks, 36, chunk + 1, LANES). The spare row spreads the points over the cache."""
    point_step = (chunk + 1) * LANES
    target = out + task * ceil_div(channels, chunk) * POINTS * point_step
    for first in range(0, channels, chunk):
        source = panels + (task * 9 * channels + first) * LANES
        transform_chunk(source, channels, min(chunk, channels - first), target, point_step)
        target = target + POINTS * point_step


@inline
def finish_tile(
    products: Pointer,
    point_step: int,
    halfway: Pointer,
    out: Images,
    image: int,
    tile_row: int,
    tile_col: int,
    first_filter: int,
    finish: Finish,
    task: int,
) -> None:
    """From one tile's 36 products to its output. `halfway` is scratch for 24 + 16 vectors."""
    for col in range(6):
        line = load_line(products + col * point_step, 6 * point_step)
        store_line(halfway + col * LANES, 6 * LANES, output_transform(line))

    side = TILE_SIDE // finish.pool_side
    rows = min(side, out.height - tile_row * side)  # the last tiles may stick out
    cols = min(side, out.width - tile_col * side)
    sums = halfway + 24 * LANES
    for row in range(TILE_SIDE):
        y = output_transform(load_line(halfway + 6 * row * LANES, LANES))
        if finish.pool_side == 1:
            store_line(sums + row * cols * LANES, LANES, y)  # what sticks out is overwritten by the next row
        else:
            left_window = sums + (4 * (row // 2) * cols + 2 * (row % 2)) * LANES
            store(left_window, y[0])
            store(left_window + LANES, y[1])
            store(left_window + 4 * LANES, y[2])
            store(left_window + 5 * LANES, y[3])

    offsets = integers(16)
    corner = offset_of(out, image, tile_row * side, tile_col * side)
    for row in range(TILE_SIDE):
        for col in range(TILE_SIDE):
            offsets[row * cols + col] = row * out.row_step + col * out.col_step
    write_output(sums, corner, offsets, rows * cols, out, first_filter, finish, task)


@inline
def prefetch_output_tile(out: Images, window: Window, tile: int, first_filter: int, finish: Finish) -> None:
    side = TILE_SIDE // finish.pool_side
    if not finish.past_cache:
        prefetch_tile(out.data + first_filter, out, window, tile, side, LANES)
    if is_given(finish.residual):
        prefetch_tile(finish.residual + first_filter, out, window, tile, side, LANES)


@kernel
def convolve(
    task: int,
    scratch: Floats,
    x: Images,
    panels: Floats,
    out: Images,
    window: Window,
    finish: Finish,
    split: Split,
    transformed: bool,
) -> None:
    """Panels that are not yet `transformed` are transformed here, a chunk at a time.

    That suits large weights, which would be four times as large transformed, and take that much longer to read.
    Scratch: 40 vectors, the products (36, block + 1, LANES), a chunk of weights (36, chunk + 1, LANES), then the tiles
    (chunks, 36, block * chunk + CACHE_LINE). The odd lengths spread the 36 points over the cache's sets.
    """
    product_step = (split.block + 1) * LANES
    weight_step = (split.chunk + 1) * LANES
    tile_step = split.block * split.chunk + CACHE_LINE
    halfway = scratch
    products = halfway + 40 * LANES
    own_weights = products + POINTS * product_step
    tiles = own_weights + POINTS * weight_step

    chunks = ceil_div(x.channels, split.chunk)
    tile_rows = ceil_div(window.rows, TILE_SIDE)
    tile_cols = ceil_div(window.cols, TILE_SIDE)
    start, stop = part_of(x.batch * tile_rows * tile_cols, task // split.channel_parts, split.pixel_parts, ROWS)
    first_panel, last_panel = part_of(ceil_div(out.channels, LANES), task % split.channel_parts, split.channel_parts, 1)

    for first in range(start, stop, split.block):
        count = min(split.block, stop - first)
        transform_tiles(x, window, first, count, 0, x.channels, halfway, tiles, split.chunk, tile_step)

        for panel in range(first_panel, last_panel):
            for chunk in range(chunks):
                length = min(split.chunk, x.channels - chunk * split.chunk)
                source = panels + (panel * 9 * x.channels + chunk * split.chunk) * LANES
                if transformed:
                    weights = panels + (panel * chunks + chunk) * POINTS * weight_step
                else:
                    weights = own_weights
                    transform_chunk(source, x.channels, length, weights, weight_step)
                next_source = source + length * LANES
                if chunk + 1 == chunks:
                    next_source = panels + (panel + 1) * 9 * x.channels * LANES

                for point in range(POINTS):
                    if split.streaming and chunk + 1 == chunks:
                        for tile in range(first + point, first + count, POINTS):
                            prefetch_output_tile(out, window, tile, panel * LANES, finish)
                            if panel + 1 == last_panel:
                                prefetch_input_tile(x, window, tile + count, 0, x.channels)

                    sums = products + point * product_step
                    a = tiles + (chunk * POINTS + point) * tile_step
                    b = weights + point * weight_step
                    if transformed:
                        multiply(sums, chunk > 0, a, split.chunk, count, b, length, b + weight_step, LANES)
                    else:  # these weights are in cache, so it is the tiles that are fetched ahead
                        prefetch_part(next_source + point // 4 * x.channels * LANES, length * LANES, point % 4, 4)
                        multiply(sums, chunk > 0, a, split.chunk, count, b, length, a + tile_step, split.block)

            image, row, col = position_of(first, tile_rows, tile_cols)
            for tile in range(count):
                own = products + tile * LANES
                finish_tile(own, product_step, halfway, out, image, row, col, panel * LANES, finish, task)
                image, row, col = next_position(image, row, col, tile_rows, tile_cols)
