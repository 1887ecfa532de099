"""The weight gradient as a matrix product: (depth, pixels) @ (pixels, filters), a block of pixels at a time."""

from minidl.cpu.kernels.common import ceil_div, multiply_transposed, part_of, prefetch_run
from minidl.cpu.kernels.im2col import gather_block, list_offsets, prefetch_patches
from minidl.cpu.kernels.simd import LANES, ROWS, integers, kernel, load, load_first, store, store_first
from minidl.cpu.records import MAX_BLOCK, Floats, Images, Split
from minidl.ops.window import Window


@kernel
def add_weight_grad(
    task: int, scratch: Floats, x: Images, grad: Images, totals: Floats, window: Window, split: Split, patch_step: int
) -> None:
    """Adds to `totals` (pixel_parts, depth, filters).

    Scratch: the sums (ROWS, LANES), a panel of the gradient (block, LANES), then the patches (block, patch_step).
    """
    sums = scratch
    panel = sums + ROWS * LANES
    patches = panel + split.block * LANES
    offsets = integers(MAX_BLOCK)
    depth = window.kernel_h * window.kernel_w * x.channels
    filters = grad.channels

    pixel_part = task // split.channel_parts
    total = totals + pixel_part * depth * filters
    start, stop = part_of(grad.batch * grad.height * grad.width, pixel_part, split.pixel_parts, 1)
    first_k, last_k = part_of(depth, task % split.channel_parts, split.channel_parts, ROWS)

    for low in range(first_k, last_k, split.chunk):
        high = min(low + split.chunk, last_k)
        for first in range(start, stop, split.block):
            count = min(split.block, stop - first)
            list_offsets(grad, first, count, offsets)
            gather_block(x, window, 1, first, count, low, high, patches, patch_step)

            calls = ceil_div(filters, LANES) * ceil_div(high - low, ROWS)
            call = 0
            for first_filter in range(0, filters, LANES):
                lanes = filters - first_filter
                for pixel in range(count):
                    store(panel + pixel * LANES, load_first(grad.data + offsets[pixel] + first_filter, lanes))
                # The next panel of the gradient, which after the last is the next block's first.
                next_panel = grad.data + (first_filter + LANES if lanes > LANES else count * grad.col_step)
                pixels_each = ceil_div(count, ceil_div(high - low, ROWS))

                for k in range(low, high, ROWS):
                    rows = min(ROWS, high - k)
                    target = total + k * filters + first_filter
                    for index in range(rows):
                        prefetch_run(target + index * filters, LANES)
                    fetched = (k - low) // ROWS * pixels_each
                    for pixel in range(fetched, min(fetched + pixels_each, count)):
                        prefetch_run(next_panel + offsets[pixel], LANES)
                    if split.streaming:
                        ahead_start, ahead_stop = part_of(count, call, calls, 1)
                        prefetch_patches(x, window, first + count + ahead_start, first + count + ahead_stop, low, high)
                        call += 1

                    multiply_transposed(sums, False, patches + (k - low), patch_step, rows, panel, count, panel, 0)
                    for index in range(rows):
                        place = target + index * filters
                        store_first(place, load_first(place, lanes) + load(sums + index * LANES), lanes)
