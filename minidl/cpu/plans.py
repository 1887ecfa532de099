"""How a convolution of a given shape is run: by which kernel, in what blocks, and as how many tasks.

The blocks are sized for an L1 cache of 32 KiB and an L2 of 512 KiB or more, not for one CPU. A plan depends only on
the shapes and the number of threads, so a run can be repeated bit for bit.
"""

import functools
import math
from typing import NamedTuple

from minidl.cpu.records import CACHE_LINE, MAX_BLOCK, POINTS, TILE_SIDE, Split
from minidl.cpu.targets import target
from minidl.ops.window import Window, ceil_div

L1_FLOATS = 6 << 10  # what a kernel plans to keep there
L2_FLOATS = 96 << 10
L3_FLOATS = 2 << 20
WORK_FOR_A_THREAD = 1 << 17  # multiplications. For fewer, it is not worth calling on one
TASKS_PER_THREAD = 8  # with several, a thread that is held up can be helped out
MIN_CHANNELS = 16  # for Winograd's method, or for fetching patches ahead. With fewer, either costs more than it saves


class Shape(NamedTuple):
    """A convolution's sizes."""

    batch: int
    channels: int
    filters: int
    window: Window

    @property
    def pixels(self) -> int:
        """Of the output."""
        return self.batch * self.window.rows * self.window.cols

    @property
    def tiles(self) -> int:
        return self.batch * ceil_div(self.window.rows, TILE_SIDE) * ceil_div(self.window.cols, TILE_SIDE)

    @property
    def depth(self) -> int:
        """The length of each output's sum."""
        return self.window.kernel_area * self.channels

    @property
    def weights(self) -> int:
        return self.depth * self.filters

    @property
    def is_large(self) -> bool:
        """Whether the input and the output are too large for the L2 caches."""
        inputs = self.batch * self.window.height * self.window.width * self.channels
        return inputs + self.pixels * self.filters > 4 * L2_FLOATS


class Plan(NamedTuple):
    module: str  # of kernels
    lanes: int
    split: Split
    scratch_floats: int
    step: int = 0  # the length of a row of the kernel's scratch
    transformed: bool = False  # whether Winograd's weights are transformed beforehand


def round_up(length: int, multiple: int) -> int:
    return ceil_div(length, multiple) * multiple


def even_block(length: int, most: int, multiple: int = 1) -> int:
    """The size of equal blocks, of up to about `most`, that cover `length`. It is a `multiple`."""
    most = max(most // multiple, 1) * multiple
    blocks = ceil_div(length, most)
    return round_up(ceil_div(length, blocks), multiple)


def patch_step_for(length: int, lanes: int) -> int:
    """The floats from one patch to the next in scratch, with room for what copying one writes past its end.

    It is an odd number of cache lines, because rows a power of two apart would evict each other.
    """
    lines = ceil_div(length + max(lanes, CACHE_LINE), CACHE_LINE)
    return (lines | 1) * CACHE_LINE


def lanes_for(filters: int) -> int:
    """Wide vectors, unless too many of their lanes would be empty."""
    wide = target().wide
    narrow = target().narrow
    return narrow if 1.2 * round_up(filters, narrow) < round_up(filters, wide) else wide


def suits_winograd(shape: Shape) -> bool:
    window = shape.window
    if (window.kernel_h, window.kernel_w, window.stride_h, window.stride_w) != (3, 3, 1, 1):
        return False
    winograd_work = POINTS * round_up(shape.tiles, target().rows)
    direct_work = 9 * round_up(shape.pixels, target().rows)
    return shape.channels >= MIN_CHANNELS and winograd_work < 0.7 * direct_work  # its transforms take time too


def forward_grid(blocks: int, columns: int, work: int, threads: int) -> tuple[int, int]:
    """(parts of the pixels, parts of the `columns` of filters), which multiply to a task count that suits the threads.

    Each part of the columns gathers the same input again, and each part of the pixels reads all the weights again. So
    the columns are cut only where there are too few `blocks` of pixels to go round.
    """
    threads = min(threads, ceil_div(work, WORK_FOR_A_THREAD))
    if threads == 1:
        return 1, 1
    if blocks >= threads or columns == 1:
        most_each = min(TASKS_PER_THREAD, ceil_div(work, 8 * WORK_FOR_A_THREAD * threads))
        return min(round_up(blocks, threads), most_each * threads), 1
    column_parts = min(ceil_div(threads, blocks), columns)
    return threads // column_parts, column_parts


def weight_grad_grid(shape: Shape, columns: int, threads: int) -> tuple[int, int]:
    """(parts of the pixels, parts of the `columns` of the input). Each part of the pixels adds to a copy of its own."""
    threads = min(threads, ceil_div(shape.pixels * shape.weights, WORK_FOR_A_THREAD))
    column_parts = 1 if shape.weights <= L2_FLOATS else min(threads, columns)
    return threads // column_parts, column_parts


def direct_plan(shape: Shape, pool_side: int, threads: int) -> Plan:
    lanes = lanes_for(shape.filters)
    patch_step = patch_step_for(shape.depth, lanes)
    # Small weights stay in cache, and a small block beside them. Larger ones are read anew for each block.
    most = max(L1_FLOATS // (patch_step + lanes), 32) if shape.weights <= L2_FLOATS else 192
    most = min(most, MAX_BLOCK, ceil_div(L3_FLOATS, patch_step))
    panels = ceil_div(shape.filters, lanes)
    pixel_parts, panel_parts = forward_grid(ceil_div(shape.pixels, most), panels, shape.pixels * shape.weights, threads)

    pixels = round_up(ceil_div(shape.pixels, pixel_parts), target().rows * pool_side**2)
    block = even_block(pixels, most, math.lcm(target().rows, pool_side**2))
    chunk = even_block(shape.depth, L1_FLOATS // lanes)
    split = Split(pixel_parts, panel_parts, block, chunk, shape.is_large)
    return Plan("direct", lanes, split, block * (lanes + patch_step), patch_step)


def winograd_plan(shape: Shape, threads: int) -> Plan:
    lanes = lanes_for(shape.filters)
    # Transformed weights are four times as large. Unless they fit the L3 cache, they are quicker to make than to read.
    transformed = shape.channels * shape.filters < 1 << 16
    most = 16 if 4 * shape.weights <= L2_FLOATS else 64  # as for a direct convolution
    panels = ceil_div(shape.filters, lanes)
    tile_parts, panel_parts = forward_grid(ceil_div(shape.tiles, most), panels, shape.pixels * shape.weights, threads)

    block = even_block(ceil_div(shape.tiles, tile_parts), most, target().rows)
    chunk = even_block(shape.channels, 128 if transformed else 64, lanes)
    tiles = ceil_div(shape.channels, chunk) * POINTS * (block * chunk + CACHE_LINE)
    scratch_floats = (40 + POINTS * (block + 1) + POINTS * (chunk + 1)) * lanes + tiles
    split = Split(tile_parts, panel_parts, block, chunk, shape.is_large)
    return Plan("winograd", lanes, split, scratch_floats, transformed=transformed)


def direct_grad_plan(shape: Shape, threads: int) -> Plan:
    rows = target().rows
    lanes = lanes_for(shape.filters)
    pixel_parts, depth_parts = weight_grad_grid(shape, ceil_div(shape.depth, 8 * rows), threads)
    block = even_block(ceil_div(shape.pixels, pixel_parts), 128)
    chunk = even_block(ceil_div(shape.depth, depth_parts), L2_FLOATS // 128, rows)
    patch_step = patch_step_for(chunk, lanes)
    split = Split(pixel_parts, depth_parts, block, chunk, shape.is_large and shape.channels >= MIN_CHANNELS)
    return Plan("direct_grad", lanes, split, (rows + block) * lanes + block * patch_step, patch_step)


def winograd_grad_plan(shape: Shape, threads: int) -> Plan:
    lanes = lanes_for(shape.filters)
    width = math.lcm(target().rows, lanes)
    tile_parts, channel_parts = weight_grad_grid(shape, ceil_div(shape.channels, width), threads)
    block = even_block(ceil_div(shape.tiles, tile_parts), 64 if shape.weights <= L2_FLOATS else 128)
    chunk = even_block(ceil_div(shape.channels, channel_parts), 256, width)
    tiles = chunk // width * POINTS * (block * width + CACHE_LINE)
    scratch_floats = (POINTS + POINTS * (width + 1) + POINTS * (block + 1)) * lanes + tiles
    split = Split(tile_parts, channel_parts, block, chunk, shape.is_large)
    return Plan("winograd_grad", lanes, split, scratch_floats, width)


@functools.lru_cache(4096)
def forward_plan(shape: Shape, pool_side: int, threads: int) -> Plan:
    return winograd_plan(shape, threads) if suits_winograd(shape) else direct_plan(shape, pool_side, threads)


@functools.lru_cache(4096)
def weight_grad_plan(shape: Shape, threads: int) -> Plan:
    return winograd_grad_plan(shape, threads) if suits_winograd(shape) else direct_grad_plan(shape, threads)


@functools.lru_cache(4096)
def depthwise_plan(shape: Shape, threads: int, least_rows: int = 2) -> Plan:
    """For the forward pass and the weight gradient alike. A block is as many rows as fit the L1 cache."""
    window = shape.window
    lanes = target().narrow
    padded_cols = round_up(window.cols, target().rows)
    band_width = (padded_cols - 1) * window.stride_w + window.kernel_w
    rows_in_l1 = (L1_FLOATS // (band_width * lanes) - window.kernel_h) // window.stride_h + 1
    block = even_block(window.rows, max(rows_in_l1, least_rows))
    chunk = even_block(window.cols, 48, target().rows)

    bands = shape.batch * ceil_div(window.rows, block)
    work = 8 * shape.pixels * shape.depth  # each multiplication takes as long as several of the microkernel's
    band_parts, channel_parts = forward_grid(bands, ceil_div(shape.channels, lanes), work, threads)
    band_rows = (block - 1) * window.stride_h + window.kernel_h
    scratch_floats = (chunk + window.kernel_area + block * padded_cols + band_rows * band_width) * lanes
    split = Split(band_parts, channel_parts, block, chunk, shape.is_large)
    return Plan("depthwise", lanes, split, scratch_floats, band_width)


def goes_past_cache(shape: tuple[int, ...]) -> bool:
    """Whether an output is too large to be in the L3 cache when it is next read, and its pixels are whole lines."""
    return math.prod(shape) >= L3_FLOATS and shape[-1] % CACHE_LINE == 0
