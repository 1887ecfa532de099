"""What many kernels use: cutting work into parts, finding pixels, and the microkernel."""

from minidl.cpu.kernels.simd import (
    LANES,
    ROWS,
    Pointer,
    Vector,
    in_register,
    inline,
    load,
    load_first,
    pointers,
    prefetch,
    splat,
    store,
    subroutine,
    vectors,
)
from minidl.cpu.records import CACHE_LINE, Images


@inline
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@inline
def part_of(length: int, part: int, parts: int, multiple: int) -> tuple[int, int]:
    """(start, stop) of one of near-equal parts of range(length). Cuts fall on a `multiple`."""
    units = ceil_div(length, multiple)
    start = units * part // parts * multiple
    stop = units * (part + 1) // parts * multiple
    return start, min(stop, length)


@inline
def position_of(index: int, rows: int, cols: int) -> tuple[int, int, int]:
    """(image, row, col) of a position, counted in reading order through the batch."""
    line = index // cols
    image = line // rows
    return image, line - image * rows, index - line * cols


@inline
def next_position(image: int, row: int, col: int, rows: int, cols: int) -> tuple[int, int, int]:
    """(image, row, col) of the one after, without a division."""
    if col + 1 < cols:
        return image, row, col + 1
    if row + 1 < rows:
        return image, row + 1, 0
    return image + 1, 0, 0


@inline
def offset_of(x: Images, image: int, row: int, col: int) -> int:
    """How many floats after `x.data` that pixel starts."""
    return image * x.image_step + row * x.row_step + col * x.col_step


@inline
def is_inside(x: Images, row: int, col: int) -> bool:
    return (row >= 0) & (row < x.height) & (col >= 0) & (col < x.width)


@inline
def load_padded(x: Images, image: int, row: int, col: int, channel: int) -> Vector:
    """A pixel's channels from `channel` on, or zeros if it lies in the padding."""
    if is_inside(x, row, col):
        return load_first(x.data + offset_of(x, image, row, col) + channel, x.channels - channel)
    return splat(0)


@inline
def prefetch_run(start: Pointer, length: int) -> None:
    """Asks for `length` floats."""
    for index in range(0, length, CACHE_LINE):
        prefetch(start + index)


@inline
def prefetch_part(start: Pointer, length: int, part: int, parts: int) -> None:
    """Asks for one of the parts of `length` floats. Asked for all at once, they would hold up the arithmetic."""
    part_length = ceil_div(length, parts * CACHE_LINE) * CACHE_LINE
    prefetch_run(start + part * part_length, part_length)


@inline
def microkernel(
    rows: int,
    out: Pointer,
    accumulate: bool,
    a: Pointer,
    row_step: int,
    depth_step: int,
    panel: Pointer,
    depth: int,
    ahead: Pointer,
    ahead_step: int,
) -> None:
    """out (rows, LANES) = a (rows, depth) @ panel (depth, LANES), added to `out` if it is to `accumulate`.

    Nearly all of a network's arithmetic happens in this loop. `rows` is a constant of at most ROWS, so the sums stay
    in registers, and each vector of the panel is loaded once for that many multiplications. Meanwhile it fetches, from
    `ahead` on, what a later call will read.
    """
    sums = vectors(ROWS)
    starts = pointers(ROWS)
    for row in range(rows):
        starts[row] = in_register(a + row * row_step)
        sums[row] = load(out + row * LANES) if accumulate else splat(0)
    for k in range(depth):
        weights = load(panel + k * LANES)
        prefetch(ahead + k * ahead_step)
        for row in range(rows):
            sums[row] += weights * starts[row][k * depth_step]
    for row in range(rows):
        store(out + row * LANES, sums[row])


@inline
def multiply_rows(
    out: Pointer,
    accumulate: bool,
    a: Pointer,
    row_step: int,
    depth_step: int,
    rows: int,
    panel: Pointer,
    depth: int,
    upcoming: Pointer,
    upcoming_width: int,
) -> None:
    """The microkernel on any number of rows, while `upcoming` (depth, upcoming_width) is fetched.

    `rows` is rounded up to a multiple of ROWS / 2. The extra rows hold leftovers, which nothing reads.
    """
    calls = ceil_div(rows, ROWS)
    ahead_step = ceil_div(upcoming_width, calls)  # each call fetches its own part
    for call in range(calls):
        sums = out + call * ROWS * LANES
        own = a + call * ROWS * row_step
        ahead = upcoming + call * depth * ahead_step
        if rows - call * ROWS > ROWS // 2:
            microkernel(ROWS, sums, accumulate, own, row_step, depth_step, panel, depth, ahead, ahead_step)
        else:
            microkernel(ROWS // 2, sums, accumulate, own, row_step, depth_step, panel, depth, ahead, ahead_step)


@subroutine
def multiply(
    out: Pointer,
    accumulate: bool,
    a: Pointer,
    a_step: int,
    rows: int,
    panel: Pointer,
    depth: int,
    upcoming: Pointer,
    upcoming_width: int,
) -> None:
    """out (rows, LANES) = a (rows, depth) @ panel (depth, LANES), where the rows of `a` are `a_step` apart."""
    multiply_rows(out, accumulate, a, a_step, 1, rows, panel, depth, upcoming, upcoming_width)


@subroutine
def multiply_transposed(
    out: Pointer,
    accumulate: bool,
    a: Pointer,
    a_step: int,
    rows: int,
    panel: Pointer,
    depth: int,
    upcoming: Pointer,
    upcoming_width: int,
) -> None:
    """out (rows, LANES) = a (depth, rows).T @ panel (depth, LANES), as a weight gradient needs."""
    multiply_rows(out, accumulate, a, 1, a_step, rows, panel, depth, upcoming, upcoming_width)
