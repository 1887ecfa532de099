"""Convolution as im2col and a matrix product, on a block of pixels small enough to stay in cache.

The product is (pixels, depth) @ (depth, filters), where depth = kernel_h * kernel_w * channels. The weights are read as
panels (depth, LANES), each holding one vector of filters in the order that the microkernel wants them.
"""

from minidl.cpu.kernels.common import ceil_div, multiply, offset_of, part_of, position_of, prefetch_part
from minidl.cpu.kernels.finish import write_output
from minidl.cpu.kernels.im2col import gather_block, is_pointwise, list_offsets
from minidl.cpu.kernels.simd import LANES, ROWS, inline, integers, is_given, kernel
from minidl.cpu.records import MAX_BLOCK, Finish, Floats, Images, Split
from minidl.ops.window import Window


@inline
def prefetch_block(
    x: Images, out: Images, window: Window, finish: Finish, first: int, count: int, part: int, parts: int
) -> None:
    """Asks for a part of what `count` output pixels need: their own lines, and input that no earlier row has read."""
    image, row, col = position_of(first, out.height, out.width)
    offset = offset_of(out, image, row, col)
    if not finish.past_cache:
        prefetch_part(out.data + offset, count * out.col_step, part, parts)
    if is_given(finish.residual):
        prefetch_part(finish.residual + offset, count * out.col_step, part, parts)

    side = finish.pool_side
    bottom = ((row + 1) * side - 1) * window.stride_h - window.top + window.kernel_h
    left = col * side * window.stride_w - window.left
    length = count * side * window.stride_w * x.channels
    for input_row in range(bottom - side * min(window.stride_h, window.kernel_h), bottom):
        prefetch_part(x.data + offset_of(x, image, input_row, left), length, part, parts)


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
    patch_step: int,
) -> None:
    """Scratch: the sums (block, LANES), then the patches (block, patch_step)."""
    sums = scratch
    patches = scratch + split.block * LANES
    offsets = integers(MAX_BLOCK)
    depth = window.kernel_h * window.kernel_w * x.channels
    side = finish.pool_side  # each output pixel comes from side x side patches
    outputs_in_block = split.block // (side * side)

    outputs = out.batch * out.height * out.width
    start, stop = part_of(outputs, task // split.channel_parts, split.pixel_parts, ROWS)
    first_panel, last_panel = part_of(ceil_div(out.channels, LANES), task % split.channel_parts, split.channel_parts, 1)

    for first in range(start, stop, outputs_in_block):
        count = min(outputs_in_block, stop - first)
        rows = count * side * side
        list_offsets(out, first, count, offsets)
        if is_pointwise(window) & (side == 1) & (first + ceil_div(rows, ROWS) * ROWS <= outputs):
            a = x.data + first * depth
            row_step = depth
        else:
            gather_block(x, window, side, first, count, 0, depth, patches, patch_step)
            a = patches
            row_step = patch_step

        for panel in range(first_panel, last_panel):
            if split.streaming:
                prefetch_block(
                    x, out, window, finish, first + count, count, panel - first_panel, last_panel - first_panel
                )
            for k in range(0, depth, split.chunk):  # a chunk of the panel stays in L1 for all the rows
                length = min(split.chunk, depth - k)
                weights = panels + (panel * depth + k) * LANES
                multiply(sums, k > 0, a + k, row_step, rows, weights, length, weights + length * LANES, LANES)
            write_output(sums, 0, offsets, count, out, panel * LANES, finish, task)
