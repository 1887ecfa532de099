"""Copies the patches of a block of pixels into scratch, one to a row."""

from minidl.cpu.kernels.common import ceil_div, offset_of, position_of, prefetch_run
from minidl.cpu.kernels.simd import LANES, Pointer, copy_line, inline, load_first, splat, store, subroutine
from minidl.cpu.records import CACHE_LINE, Images
from minidl.ops.window import Window


@inline
def gather_patch(
    x: Images, window: Window, image: int, row: int, col: int, low: int, high: int, patch: Pointer
) -> None:
    """Copies values `low` to `high` of one position's patch. It may write up to LANES floats past them."""
    top = row * window.stride_h - window.top
    left = col * window.stride_w - window.left
    if (top < 0) | (left < 0) | (top + window.kernel_h > x.height) | (left + window.kernel_w > x.width):
        for index in range(0, high - low, LANES):
            store(patch + index, splat(0))

    # The pixels under one row of the kernel lie side by side, so they are copied as one run.
    run = window.kernel_w * x.channels
    run_start = max(-left, 0) * x.channels
    run_stop = min(x.width - left, window.kernel_w) * x.channels
    for kernel_row in range(max(-top, 0), min(x.height - top, window.kernel_h)):
        first = kernel_row * run
        source = x.data + (offset_of(x, image, top + kernel_row, left) - first)
        stop = min(first + run_stop, high)
        for index in range(max(first + run_start, low), stop, LANES):
            store(patch + (index - low), load_first(source + index, stop - index))


@subroutine
def copy_lines(target: Pointer, target_step: int, source: Pointer, source_step: int, count: int) -> None:
    for index in range(count):
        copy_line(target + index * target_step, source + index * source_step)


@inline
def gather_block(
    x: Images, window: Window, side: int, first: int, count: int, low: int, high: int, patches: Pointer, patch_step: int
) -> None:
    """Values `low` to `high` of the patches of `count` output pixels, from number `first` on.

    Under a pool, each output pixel has `side` x `side` patches, which go to neighbouring rows.
    """
    rows = window.rows // side
    cols = window.cols // side
    run = window.kernel_w * x.channels
    short_runs = (run <= 2 * CACHE_LINE) & (x.row_step >= CACHE_LINE) & (high - low == window.kernel_h * run)
    pixel_step = side * side * patch_step
    source_step = side * window.stride_w * x.channels
    # The columns whose patches have no padding on either side.
    inner_start = ceil_div(max(window.left, 0), side * window.stride_w)
    inner_stop = ((x.width + window.left - window.kernel_w) // window.stride_w + 1) // side

    done = 0
    while done < count:  # a piece of one row of the output at a time
        image, row, start = position_of(first + done, rows, cols)
        stop = min(start + count - done, cols)
        for member in range(side * side):
            patch_row = row * side + (member >> 1)
            top = patch_row * window.stride_h - window.top
            target = patches + (done - start) * pixel_step + member * patch_step
            col = start
            while col < stop:
                patch_col = col * side + (member & 1)
                inner = (top >= 0) & (top + window.kernel_h < x.height) & (inner_start <= col) & (col < inner_stop)
                if not (short_runs & inner):
                    gather_patch(x, window, image, patch_row, patch_col, low, high, target + col * pixel_step)
                    col += 1
                    continue
                # A first layer's runs are so short that finding them would take longer than multiplying them.
                # So whole lines are copied. The next run overwrites the excess, and the last row is not read past.
                length = min(stop, inner_stop) - col
                corner = x.data + offset_of(x, image, top, patch_col * window.stride_w - window.left)
                for kernel_row in range(window.kernel_h):
                    for index in range(0, run, CACHE_LINE):
                        source = corner + kernel_row * x.row_step + index
                        place = target + col * pixel_step + kernel_row * run + index
                        copy_lines(place, pixel_step, source, source_step, length)
                col += length
        done += stop - start


@inline
def list_offsets(images: Images, first: int, count: int, offsets: Pointer) -> None:
    """Writes where each of `count` pixels starts, from number `first` on."""
    done = 0
    while done < count:
        image, row, col = position_of(first + done, images.height, images.width)
        length = min(images.width - col, count - done)
        start = offset_of(images, image, row, col)
        for pixel in range(length):
            offsets[done + pixel] = start + pixel * images.col_step
        done += length


@inline
def is_pointwise(window: Window) -> bool:
    """If so, the input already is the matrix of patches."""
    single = (window.kernel_h == 1) & (window.kernel_w == 1) & (window.stride_h == 1) & (window.stride_w == 1)
    unpadded = (window.top == 0) & (window.left == 0) & (window.rows == window.height) & (window.cols == window.width)
    return single & unpadded


@subroutine
def prefetch_patches(x: Images, window: Window, first: int, stop: int, low: int, high: int) -> None:
    """Asks for values `low` to `high` of the patches of positions `first` to `stop`."""
    run = window.kernel_w * x.channels
    for position in range(first, stop):
        image, row, col = position_of(position, window.rows, window.cols)
        corner = x.data + offset_of(x, image, row * window.stride_h - window.top, col * window.stride_w - window.left)
        for kernel_row in range(low // run, ceil_div(high, run)):
            start = max(low - kernel_row * run, 0)
            prefetch_run(corner + kernel_row * x.row_step + start, min(high - kernel_row * run, run) - start)
