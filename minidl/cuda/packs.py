"""Launch shapes for the kernels that move a pack at a time: eight bfloat16 channels if they can, or else one value."""

from typing import Any, NamedTuple

import numpy as np

from minidl import gpu
from minidl.cuda.arrays import BF16_VECTOR
from minidl.cuda.launcher import THREADS, Kernel
from minidl.devices import Array, on_gpu
from minidl.ops.window import ceil_div

BLOCKS_PER_SM = 2
MIN_PIXELS_PER_THREAD = 4  # with fewer, a block would spend its time on the sums that end it


class Packing(NamedTuple):
    """Images as a matrix (pixels, packs_per_pixel)."""

    c_type: Any  # of a pack
    packs_per_pixel: int
    pixels: int


def packable(*arrays: Array | None) -> bool:
    """Whether those that are given are all bfloat16 or all float32. Doubles stay with the reference code."""
    given = [array for array in arrays if array is not None]
    if not all(on_gpu(array) and array.size for array in given):
        return False
    return {array.dtype.name for array in given} in ({"bfloat16"}, {"float32"})


def packing(images: Array) -> Packing:
    channels = images.shape[-1]
    pixels = images.size // channels
    if images.dtype != np.float32 and channels % BF16_VECTOR == 0:
        return Packing("Bf16x8", channels // BF16_VECTOR, pixels)
    return Packing(images.dtype, channels, pixels)


def variant(function: Kernel, c_type: Any) -> Kernel:
    return function.of(PACK=c_type, MAX_THREADS=THREADS, BLOCKS_PER_SM=BLOCKS_PER_SM)


def launch_per_pack(function: Kernel, *args: Any, over: Array) -> None:
    """Launches a thread for each pack of `over`. The kernel also gets `packs_per_pixel` and `count`."""
    c_type, packs_per_pixel, pixels = packing(over)
    count = pixels * packs_per_pixel
    variant(function, c_type).launch_over(count, *args, packs_per_pixel=packs_per_pixel, count=count)


def launch_columns(function: Kernel, *args: Any, over: Array, layers: int = 1, **named: Any) -> None:
    """Launches in the layout of columns.cuh, `layers` times along z. It also gets `packs_per_pixel` and `pixels`."""
    c_type, packs_per_pixel, pixels = packing(over)
    blocks_across = ceil_div(packs_per_pixel, THREADS)
    threads_across = ceil_div(packs_per_pixel, blocks_across)
    threads_down = THREADS // threads_across
    to_fill_the_gpu = max(BLOCKS_PER_SM * gpu.multiprocessors() // blocks_across, 1)
    blocks_down = min(to_fill_the_gpu, ceil_div(pixels, MIN_PIXELS_PER_THREAD * threads_down))
    grid = (blocks_down, blocks_across, layers)
    block = (threads_across, threads_down)
    variant(function, c_type).launch(grid, block, *args, packs_per_pixel=packs_per_pixel, pixels=pixels, **named)
