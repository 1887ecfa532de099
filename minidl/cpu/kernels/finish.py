"""A convolution's epilogue: from its sums, while they are in the L1 cache, to its output."""

from minidl.cpu.kernels.activation import activate
from minidl.cpu.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    inline,
    is_given,
    load,
    load_first,
    maximum,
    splat,
    store_first,
    store_result,
)
from minidl.cpu.records import Finish, Images


@inline
def add_compensated(total: Pointer, error: Pointer, value: Vector, lanes: int) -> None:
    """Adds `value` to `total`, and what rounding loses to `error`. Similar values would all round the same way."""
    before = load_first(total, lanes)
    after = before + value
    store_first(total, after, lanes)
    store_first(error, load_first(error, lanes) + (value - (after - before)), lanes)


@inline
def write_output(
    sums: Pointer, origin: int, offsets: Pointer, count: int, out: Images, first_filter: int, finish: Finish, task: int
) -> None:
    """Finishes `count` output pixels for one vector of filters. Each goes to `origin` plus its offset, in `out`.

    `sums` has a vector for each of them or, under a pool, four in a row: those of its window.
    """
    lanes = out.channels - first_filter
    target = out.data + origin + first_filter

    if is_given(finish.moments):
        total = splat(0)
        squares = splat(0)
        for pixel in range(count):
            y = load(sums + pixel * LANES)
            total += y
            squares += y * y
            store_result(target + offsets[pixel], y, lanes, finish.past_cache)
        totals = finish.moments + 4 * task * out.channels + first_filter
        add_compensated(totals, totals + 2 * out.channels, total, lanes)
        add_compensated(totals + out.channels, totals + 3 * out.channels, squares, lanes)
        return

    scale = load_first(finish.scale + first_filter, lanes) if is_given(finish.scale) else splat(1)
    shift = load_first(finish.shift + first_filter, lanes) if is_given(finish.shift) else splat(0)
    if finish.pool_side == 1 and not is_given(finish.residual):  # the commonest case, with no test in its loop
        for pixel in range(count):
            z = load(sums + pixel * LANES) * scale + shift
            store_result(target + offsets[pixel], activate(z, finish.curve), lanes, finish.past_cache)
        return

    for pixel in range(count):
        if finish.pool_side == 1:
            z = load(sums + pixel * LANES) * scale + shift
        else:
            window = sums + 4 * pixel * LANES
            z = load(window) * scale + shift
            for other in range(1, 4):
                z = maximum(z, load(window + other * LANES) * scale + shift)
        value = activate(z, finish.curve)
        if is_given(finish.residual):
            value += load_first(finish.residual + origin + first_filter + offsets[pixel], lanes)
        store_result(target + offsets[pixel], value, lanes, finish.past_cache)
