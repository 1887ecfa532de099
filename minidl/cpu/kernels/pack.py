"""Copies weights into panels (filters / LANES, kernel_h, kernel_w, channels, LANES), padded with zero filters."""

from minidl.cpu.kernels.common import ceil_div, part_of, prefetch_run
from minidl.cpu.kernels.simd import LANES, Pointer, inline, interleave, kernel, load, load_first, splat, store
from minidl.cpu.records import CACHE_LINE, Floats, Weights

SHUFFLES = LANES.bit_length() - 1


@inline
def kernel_offset(weights: Weights, offset: int) -> Pointer:
    """Where the weights (channels, filters) for that offset of the kernel start, counted in reading order."""
    return weights.data + offset // weights.kernel_w * weights.row_step + offset % weights.kernel_w * weights.col_step


@kernel
def pack(task: int, scratch: Floats, weights: Weights, panels: Floats, tasks: int) -> None:
    """For weights whose filters lie side by side."""
    offsets = weights.kernel_h * weights.kernel_w
    depth = offsets * weights.channels
    start, stop = part_of(weights.channels, task, tasks, CACHE_LINE)
    for offset in range(offsets):
        source = kernel_offset(weights, offset)
        target = panels + offset * weights.channels * LANES
        for first in range(start, stop, CACHE_LINE):  # a few rows at a time, so reads and writes both come in runs
            for first_filter in range(0, weights.filters, LANES):
                for channel in range(first, min(first + CACHE_LINE, stop)):
                    value = load_first(
                        source + channel * weights.channel_step + first_filter, weights.filters - first_filter
                    )
                    store(target + first_filter * depth + channel * LANES, value)


@inline
def transpose(square: Pointer, spare: Pointer, target: Pointer) -> None:
    """Writes `square` (LANES, LANES) transposed to `target`: log2(LANES) perfect shuffles of its rows do that."""
    for shuffle in range(SHUFFLES):
        result = target if shuffle == SHUFFLES - 1 else spare
        for row in range(LANES // 2):
            first, second = interleave(load(square + row * LANES), load(square + (row + LANES // 2) * LANES))
            store(result + 2 * row * LANES, first)
            store(result + (2 * row + 1) * LANES, second)
        square, spare = spare, square


@kernel
def pack_transposed(task: int, scratch: Floats, weights: Weights, panels: Floats, tasks: int) -> None:
    """For weights whose channels lie side by side, as an input gradient's do. Scratch: 3 squares (LANES, LANES)."""
    square = scratch
    spare = square + LANES * LANES
    remainder = spare + LANES * LANES
    offsets = weights.kernel_h * weights.kernel_w
    start, stop = part_of(ceil_div(weights.filters, LANES), task, tasks, 1)
    for panel in range(start, stop):
        filters = min(weights.filters - panel * LANES, LANES)
        for offset in range(offsets):
            source = kernel_offset(weights, offset) + panel * LANES * weights.filter_step
            target = panels + (panel * offsets + offset) * weights.channels * LANES
            for first in range(0, weights.channels, LANES):
                channels = weights.channels - first
                for lane in range(LANES):
                    row = source + lane * weights.filter_step + first
                    store(square + lane * LANES, load_first(row, channels) if lane < filters else splat(0))
                    prefetch_run(row + 2 * LANES, LANES)
                if channels >= LANES:
                    transpose(square, spare, target + first * LANES)
                else:
                    transpose(square, spare, remainder)
                    for channel in range(channels):
                        store(target + (first + channel) * LANES, load(remainder + channel * LANES))
