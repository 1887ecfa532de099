"""Winograd's transforms for F(4x4, 3x3) (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).

Convolving is multiplying polynomials, and a product of degree 5 is fixed by its values at 6 points. So in one dimension

    4 outputs = output_transform(input_transform(6 pixels) * weight_transform(3 weights))

with 6 multiplications in place of 12. In two, each transform is applied down the columns and then along the rows, and
a 4x4 tile of output takes 36 in place of 144. The points are 0, +-A, +-B and infinity: they round less than 1 and 2.
"""

from minidl.cpu.kernels.common import (
    ceil_div,
    is_inside,
    load_padded,
    next_position,
    offset_of,
    position_of,
    prefetch_run,
)
from minidl.cpu.kernels.simd import LANES, Pointer, Vector, inline, load, store, subroutine, vectors
from minidl.cpu.records import POINTS, TILE_SIDE, Images
from minidl.ops.window import Window

A = 2 / 3
B = 3 / 2
AA = A * A
BB = B * B  # and AA * BB is 1
NORM_A = 1 / (2 * AA * (AA - BB))  # the denominators of Lagrange's interpolation at A and at B
NORM_B = 1 / (2 * BB * (BB - AA))

Line = tuple[Vector, ...]


@inline
def input_transform(d: Line) -> Line:
    """6 pixels to 6 points."""
    even_a = d[4] - d[2] * BB
    odd_a = d[3] - d[1] * BB
    even_b = d[4] - d[2] * AA
    odd_b = d[3] - d[1] * AA
    at_zero = d[0] + d[4] - d[2] * (AA + BB)
    at_infinity = d[1] + d[5] - d[3] * (AA + BB)
    return at_zero, even_a + odd_a * A, even_a - odd_a * A, even_b + odd_b * B, even_b - odd_b * B, at_infinity


@inline
def weight_transform(g0: Vector, g1: Vector, g2: Vector) -> Line:
    """3 weights to 6 points: their polynomial's value at each."""
    even_a = g0 + g2 * AA
    even_b = g0 + g2 * BB
    return g0, even_a + g1 * A, even_a - g1 * A, even_b + g1 * B, even_b - g1 * B, g2


@inline
def output_transform(m: Line) -> Line:
    """6 points to 4 outputs."""
    even_a = m[1] + m[2]
    odd_a = m[1] - m[2]
    even_b = m[3] + m[4]
    odd_b = m[3] - m[4]
    y0 = m[0] + even_a * NORM_A + even_b * NORM_B
    y1 = odd_a * (NORM_A * A) + odd_b * (NORM_B * B)
    y2 = even_a * (NORM_A * AA) + even_b * (NORM_B * BB)
    y3 = m[5] + odd_a * (NORM_A * AA * A) + odd_b * (NORM_B * BB * B)
    return y0, y1, y2, y3


@inline
def output_grad_transform(y0: Vector, y1: Vector, y2: Vector, y3: Vector) -> Line:
    """The gradients of 4 outputs to 6 points: the transpose of output_transform, but for its denominators."""
    even_a = y0 + y2 * AA
    odd_a = y1 + y3 * AA
    even_b = y0 + y2 * BB
    odd_b = y1 + y3 * BB
    return y0, even_a + odd_a * A, even_a - odd_a * A, even_b + odd_b * B, even_b - odd_b * B, y3


@inline
def weight_grad_transform(m: Line) -> Line:
    """6 points to the gradients of 3 weights: the transpose of weight_transform, with those denominators."""
    even_a = (m[1] + m[2]) * NORM_A
    even_b = (m[3] + m[4]) * NORM_B
    g0 = m[0] + even_a + even_b
    g1 = (m[1] - m[2]) * (A * NORM_A) + (m[3] - m[4]) * (B * NORM_B)
    g2 = m[5] + even_a * AA + even_b * BB
    return g0, g1, g2


@inline
def load_line(source: Pointer, step: int) -> Line:
    """6 vectors, `step` floats apart."""
    return (
        load(source),
        load(source + step),
        load(source + 2 * step),
        load(source + 3 * step),
        load(source + 4 * step),
        load(source + 5 * step),
    )


@inline
def store_line(target: Pointer, step: int, line: Line) -> None:
    for index in range(len(line)):
        store(target + index * step, line[index])


@inline
def transform_kernel(source: Pointer, offset_step: int, target: Pointer, point_step: int) -> None:
    """One channel's 3x3 weights, `offset_step` apart, to its 36 points, `point_step` apart."""
    columns = vectors(18)  # (6, 3)
    for col in range(3):
        first = source + col * offset_step
        line = weight_transform(load(first), load(first + 3 * offset_step), load(first + 6 * offset_step))
        for row in range(6):
            columns[3 * row + col] = line[row]
    for row in range(6):
        line = weight_transform(columns[3 * row], columns[3 * row + 1], columns[3 * row + 2])
        store_line(target + 6 * row * point_step, point_step, line)


@inline
def transform_tile(
    x: Images, image: int, top: int, left: int, channel: int, halfway: Pointer, target: Pointer, point_step: int
) -> None:
    """One vector of channels of the 6x6 pixels from (top, left), to 36 points. `halfway` is scratch for 36 vectors."""
    if is_inside(x, top, left) & is_inside(x, top + 5, left + 5) & (channel + LANES <= x.channels):
        corner = x.data + offset_of(x, image, top, left) + channel
        for col in range(6):
            line = load_line(corner + col * x.col_step, x.row_step)
            store_line(halfway + col * LANES, 6 * LANES, input_transform(line))
    else:
        for col in range(6):
            line = (
                load_padded(x, image, top, left + col, channel),
                load_padded(x, image, top + 1, left + col, channel),
                load_padded(x, image, top + 2, left + col, channel),
                load_padded(x, image, top + 3, left + col, channel),
                load_padded(x, image, top + 4, left + col, channel),
                load_padded(x, image, top + 5, left + col, channel),
            )
            store_line(halfway + col * LANES, 6 * LANES, input_transform(line))
    for row in range(6):
        line = load_line(halfway + 6 * row * LANES, LANES)
        store_line(target + 6 * row * point_step, point_step, input_transform(line))


@subroutine
def transform_tiles(
    x: Images,
    window: Window,
    first_tile: int,
    count: int,
    low: int,
    high: int,
    halfway: Pointer,
    tiles: Pointer,
    width: int,
    point_step: int,
) -> None:
    """Channels `low` to `high` of `count` tiles, to `tiles` (chunks of `width` channels, 36 points, tile, width)."""
    tile_rows = ceil_div(window.rows, TILE_SIDE)
    tile_cols = ceil_div(window.cols, TILE_SIDE)
    image, row, col = position_of(first_tile, tile_rows, tile_cols)
    for tile in range(count):
        top = TILE_SIDE * row - window.top
        left = TILE_SIDE * col - window.left
        chunk = tiles + tile * width
        for first in range(low, high, width):
            for channel in range(first, min(first + width, high), LANES):
                transform_tile(x, image, top, left, channel, halfway, chunk + (channel - first), point_step)
            chunk = chunk + POINTS * point_step
        image, row, col = next_position(image, row, col, tile_rows, tile_cols)


@subroutine
def prefetch_tile(data: Pointer, layout: Images, window: Window, tile: int, side: int, channels: int) -> None:
    """Asks for `channels` floats of each of a tile's `side` x `side` pixels, in an array of that layout."""
    image, tile_row, tile_col = position_of(tile, ceil_div(window.rows, TILE_SIDE), ceil_div(window.cols, TILE_SIDE))
    corner = data + offset_of(layout, image, tile_row * side, tile_col * side)
    for row in range(side):
        for col in range(side):
            prefetch_run(corner + row * layout.row_step + col * layout.col_step, channels)


@inline
def prefetch_input_tile(x: Images, window: Window, tile: int, low: int, high: int) -> None:
    """Asks for channels `low` to `high` of the 4x4 pixels that the tiles above and before this one don't read."""
    first = offset_of(x, 0, 2 - window.top, 2 - window.left) + low
    prefetch_tile(x.data + first, x, window, tile, TILE_SIDE, high - low)
