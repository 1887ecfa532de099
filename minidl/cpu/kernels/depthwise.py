"""Depthwise convolution. Channels don't mix, so there is no matrix product: each lane is a convolution of its own.

One vector of channels of a band of rows is first copied out with its padding. The sums then need no check for borders.
In MobileNet the layer before widens each pixel sixfold. At inference that `Expansion` is computed straight into the
band, so the widest maps never go to memory.
"""

from minidl.cpu.kernels.activation import piecewise
from minidl.cpu.kernels.common import ceil_div, multiply, offset_of, part_of, prefetch_part
from minidl.cpu.kernels.finish import write_output
from minidl.cpu.kernels.simd import (
    LANES,
    ROWS,
    Pointer,
    inline,
    integers,
    is_given,
    kernel,
    load,
    load_first,
    splat,
    store,
    store_first,
    subroutine,
    vectors,
)
from minidl.cpu.records import MAX_BLOCK, Expansion, Finish, Floats, Images, Split, Weights
from minidl.ops.window import Window


@inline
def expand_pixels(
    pixels: Pointer, depth: int, count: int, expansion: Expansion, channel: int, lanes: int, target: Pointer
) -> None:
    """One vector of the expansion's filters for `count` pixels of `depth` channels. There are at least ROWS pixels."""
    panel = expansion.panels + channel * depth
    multiply(target, False, pixels, depth, count - count % ROWS, panel, depth, panel, 0)
    if count % ROWS:  # the last ROWS again, so that nothing is read or written past them
        last = count - ROWS
        multiply(target + last * LANES, False, pixels + last * depth, depth, ROWS, panel, depth, panel, 0)
    scale = load_first(expansion.scale + channel, lanes)
    shift = load_first(expansion.shift + channel, lanes)
    for pixel in range(count):
        store(target + pixel * LANES, piecewise(load(target + pixel * LANES) * scale + shift, expansion.curve))


@subroutine
def fill_band(
    x: Images,
    expansion: Expansion,
    window: Window,
    image: int,
    first_row: int,
    rows: int,
    channel: int,
    lanes: int,
    band: Pointer,
    band_width: int,
) -> None:
    """The pixels under `rows` rows of positions, to `band` (their rows, band_width, LANES), with zeros round them."""
    for band_row in range((rows - 1) * window.stride_h + window.kernel_h):
        row = first_row * window.stride_h - window.top + band_row
        target = band + band_row * band_width * LANES
        start = 0
        stop = 0
        if 0 <= row < x.height:
            start = min(max(window.left, 0), band_width)
            stop = max(min(window.left + x.width, band_width), start)
            pixels = x.data + offset_of(x, image, row, start - window.left)
            if is_given(expansion.panels):
                expand_pixels(pixels, x.channels, stop - start, expansion, channel, lanes, target + start * LANES)
            else:
                for col in range(stop - start):
                    store(target + (start + col) * LANES, load_first(pixels + col * x.col_step + channel, lanes))
        for col in range(start):
            store(target + col * LANES, splat(0))
        for col in range(stop, band_width):
            store(target + col * LANES, splat(0))


@subroutine
def prefetch_input(x: Images, window: Window, image: int, first_row: int, rows: int, part: int, parts: int) -> None:
    """Asks for a part of the rows of x that the band from `first_row` on reads, and the band before it does not."""
    first_new_row = (first_row - 1) * window.stride_h - window.top + window.kernel_h
    prefetch_part(x.data + offset_of(x, image, first_new_row, 0), rows * window.stride_h * x.row_step, part, parts)


@subroutine
def prefetch_rows(images: Images, image: int, first_row: int, rows: int, part: int, parts: int) -> None:
    prefetch_part(images.data + offset_of(images, image, first_row, 0), rows * images.row_step, part, parts)


@inline
def slide(
    sums: Pointer,
    pixels: Pointer,
    band_width: int,
    weights: Pointer,
    kernel_h: int,
    kernel_w: int,
    stride: int,
    cols: int,
) -> None:
    """Writes a row of `cols` sums, rounded up to ROWS. `pixels` is the first of the band's rows under it."""
    totals = vectors(ROWS)
    for first in range(0, cols, ROWS):
        for index in range(ROWS):
            totals[index] = splat(0)
        for p in range(kernel_h):
            line = pixels + (p * band_width + first * stride) * LANES
            for q in range(kernel_w):
                weight = load(weights + (p * kernel_w + q) * LANES)
                for index in range(ROWS):
                    totals[index] += weight * load(line + (index * stride + q) * LANES)
        for index in range(ROWS):
            store(sums + (first + index) * LANES, totals[index])


@subroutine
def convolve_row(sums: Pointer, pixels: Pointer, band_width: int, weights: Pointer, window: Window, cols: int) -> None:
    """`slide`. Where the sizes are constants, LLVM loads each pixel once for all the windows that share it."""
    if window.kernel_w == 3 and window.stride_w == 1:
        slide(sums, pixels, band_width, weights, window.kernel_h, 3, 1, cols)
    elif window.kernel_w == 3 and window.stride_w == 2:
        slide(sums, pixels, band_width, weights, window.kernel_h, 3, 2, cols)
    elif window.stride_w == 1:
        slide(sums, pixels, band_width, weights, window.kernel_h, window.kernel_w, 1, cols)
    else:
        slide(sums, pixels, band_width, weights, window.kernel_h, window.kernel_w, window.stride_w, cols)


@kernel
def convolve(
    task: int,
    scratch: Floats,
    x: Images,
    weights: Weights,
    out: Images,
    window: Window,
    finish: Finish,
    split: Split,
    band_width: int,
    expansion: Expansion,
) -> None:
    """A band is `split.block` rows of one image. Scratch: the sums (split.chunk, LANES), the weights, then the band."""
    sums = scratch
    own_weights = sums + split.chunk * LANES
    band = own_weights + window.kernel_h * window.kernel_w * LANES
    offsets = integers(MAX_BLOCK)
    for col in range(split.chunk):
        offsets[col] = col * out.col_step

    bands = ceil_div(out.height, split.block)
    start, stop = part_of(out.batch * bands, task // split.channel_parts, split.pixel_parts, 1)
    low, high = part_of(out.channels, task % split.channel_parts, split.channel_parts, LANES)
    for number in range(start, stop):
        image = number // bands
        first_row = number % bands * split.block
        rows = min(split.block, out.height - first_row)
        for channel in range(low, high, LANES):
            fill_band(x, expansion, window, image, first_row, rows, channel, out.channels - channel, band, band_width)
            for p in range(window.kernel_h):
                for q in range(window.kernel_w):
                    source = weights.data + p * weights.row_step + q * weights.col_step + channel
                    store(own_weights + (p * window.kernel_w + q) * LANES, load_first(source, out.channels - channel))

            for row in range(rows):
                if split.streaming:
                    part = (channel - low) // LANES * rows + row
                    parts = ceil_div(high - low, LANES) * rows
                    prefetch_input(x, window, image, first_row + rows, split.block, part, parts)
                    if not finish.past_cache:
                        prefetch_rows(out, image, first_row + rows, split.block, part, parts)
                for col in range(0, out.width, split.chunk):
                    cols = min(split.chunk, out.width - col)
                    pixels = band + (row * window.stride_h * band_width + col * window.stride_w) * LANES
                    convolve_row(sums, pixels, band_width, own_weights, window, cols)
                    origin = offset_of(out, image, first_row + row, col)
                    write_output(sums, origin, offsets, cols, out, channel, finish, task)


@kernel
def add_weight_grad(
    task: int,
    scratch: Floats,
    x: Images,
    grad: Images,
    totals: Floats,
    window: Window,
    split: Split,
    band_width: int,
    none: Expansion,
) -> None:
    """Adds to `totals` (pixel_parts, kernel_h, kernel_w, channels). Scratch: the band's gradients, then the band."""
    grad_width = ceil_div(grad.width, ROWS) * ROWS
    grads = scratch
    band = grads + split.block * grad_width * LANES
    sums = vectors(ROWS)
    pixel_step = window.stride_w * LANES

    pixel_part = task // split.channel_parts
    total = totals + pixel_part * window.kernel_h * window.kernel_w * x.channels
    bands = ceil_div(grad.height, split.block)
    start, stop = part_of(grad.batch * bands, pixel_part, split.pixel_parts, 1)
    low, high = part_of(x.channels, task % split.channel_parts, split.channel_parts, LANES)
    for number in range(start, stop):
        image = number // bands
        first_row = number % bands * split.block
        rows = min(split.block, grad.height - first_row)
        for channel in range(low, high, LANES):
            lanes = x.channels - channel
            fill_band(x, none, window, image, first_row, rows, channel, lanes, band, band_width)
            for row in range(rows):
                for col in range(grad_width):
                    source = grad.data + offset_of(grad, image, first_row + row, col) + channel
                    store(
                        grads + (row * grad_width + col) * LANES,
                        load_first(source, lanes) if col < grad.width else splat(0),
                    )

            for p in range(window.kernel_h):
                if split.streaming:
                    part = (channel - low) // LANES * window.kernel_h + p
                    parts = ceil_div(high - low, LANES) * window.kernel_h
                    prefetch_input(x, window, image, first_row + rows, split.block, part, parts)
                    prefetch_rows(grad, image, first_row + rows, split.block, part, parts)
                for q in range(window.kernel_w):
                    for index in range(ROWS):
                        sums[index] = splat(0)
                    for row in range(rows):
                        pixels = band + ((row * window.stride_h + p) * band_width + q) * LANES
                        row_grads = grads + row * grad_width * LANES
                        for col in range(0, grad_width, ROWS):
                            for index in range(ROWS):
                                pixel = load(pixels + (col + index) * pixel_step)
                                sums[index] += pixel * load(row_grads + (col + index) * LANES)
                    place = total + (p * window.kernel_w + q) * x.channels + channel
                    value = load_first(place, lanes)
                    for index in range(ROWS):
                        value += sums[index]
                    store_first(place, value, lanes)
