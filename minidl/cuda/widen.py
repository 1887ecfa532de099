"""Layers with few channels leave most of each tensor-core tile empty. So a few neighbouring pixels count as one.

With channels last, that is only a reshape of the images. The weights grow into a banded matrix, and the result is an
ordinary convolution with the same stride. The image's three channels become 24 or 48, and need no im2col.

That window is three wide pixels across, of which the outer two give one true pixel each. With very few channels it
pays to copy just the pixels that a group reads into a *strip*. The window is then one strip across, for a third of
the work.

Each function from `convolve` on widens its arguments, calls the one of its name in conv.py, and narrows the result.
"""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from minidl.cuda import bulk, conv, gemm, im2col, mma, tensor_cores
from minidl.cuda.arrays import BF16_VECTOR, contiguous, empty
from minidl.cuda.launcher import kernel
from minidl.devices import Array, array_module
from minidl.fused.block import NO_CACHE, WeightCache
from minidl.fused.epilogue import Epilogue, SavedNorm
from minidl.fused.phases import skips_pixels
from minidl.ops.activation import Activation
from minidl.ops.norm import NormStats
from minidl.ops.window import Window, ceil_div

GROUPS = (2, 4, 8, 16)  # the pixels that may count as one
MAX_WIDE_CHANNELS = 64  # by then a tile is full
WORTH_WIDENING = 0.75  # the most that the cost may be, as a fraction of the plain convolution's
MAX_MMA_CHANNELS = 16  # Hopper's kernel would need pixels so wide that three quarters of its products are zeros


class Widening(NamedTuple):
    """The struct of widen.cu, which explains the fields."""

    group: int
    stride: int
    shift: int
    kernel_w: int
    row_length: int
    channels: int
    filters: int


class WideConvolution(NamedTuple):
    widening: Widening
    window: Window  # over the wide pixels, or the strips
    strips: Window | None = None  # over the true pixels: each of its positions is a strip

    @property
    def group(self) -> int:
        return self.widening.group

    @property
    def channels(self) -> int:
        return self.widening.row_length // self.window.kernel_w

    @property
    def filters(self) -> int:
        return self.group * self.widening.filters

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.window.kernel_h, self.window.kernel_w, self.channels, self.filters

    def images(self, x: Array | None) -> Array:
        """(batch, height, width / group, group * channels), as a view if x is contiguous. None stays None."""
        if x is None:
            return None
        batch, height, width, channels = x.shape
        return contiguous(x).reshape(batch, height, width // self.group, self.group * channels)

    def input(self, x: Array) -> Array:
        """What the window slides over: the wide images, or their strips (batch, height, cols / group, channels)."""
        return self.images(x) if self.strips is None else im2col.unfold(x, self.strips, pitch=self.channels)

    def narrowed(self, x: Array) -> Array:
        """The reverse of `images`."""
        batch, height, width, channels = x.shape
        return x.reshape(batch, height, width * self.group, channels // self.group)

    def weight(self, weight: Array, cache: WeightCache = NO_CACHE) -> Array:
        """The banded weights, of `weight_shape`."""

        def widen() -> Array:
            wide = empty(weight, *self.weight_shape)
            kernel("widen", "widen").launch_over(wide.size, contiguous(weight), wide, self.widening, wide.size)
            return wide

        return cache.get(("wide", self.widening), widen)

    def paired(self, columns: Array) -> Array:
        """(..., group * filters), reordered: each 8 filters of an even pixel, then the same 8 of the next pixel."""
        by_pixel = columns.reshape(-1, 2, self.widening.filters // BF16_VECTOR, BF16_VECTOR)
        return contiguous(by_pixel.transpose(0, 2, 1, 3)).reshape(columns.shape)


def widened(window: Window, channels: int, filters: int, group: int) -> WideConvolution:
    """The same convolution, on pixels that are `group` wide."""
    wide_left = ceil_div(window.left, group)
    shift = wide_left * group - window.left
    last_pixel = shift + window.stride_w * (group - 1) + window.kernel_w - 1  # that the group's last output reads
    wide_kernel_w = last_pixel // group + 1
    return WideConvolution(
        Widening(group, window.stride_w, shift, window.kernel_w, wide_kernel_w * group * channels, channels, filters),
        window._replace(width=window.width // group, kernel_w=wide_kernel_w, left=wide_left, cols=window.cols // group),
    )


def in_strips(window: Window, channels: int, filters: int, group: int) -> WideConvolution:
    """The same convolution, on strips of the pixels in a row that `group` neighbouring outputs read."""
    pixels = window.stride_w * (group - 1) + window.kernel_w
    cols = window.cols // group
    across = window._replace(kernel_h=1, stride_h=1, top=0, rows=window.height)
    return WideConvolution(
        Widening(group, window.stride_w, 0, window.kernel_w, conv.whole_vectors(pixels * channels), channels, filters),
        window._replace(width=cols, kernel_w=1, stride_w=1, left=0, cols=cols),
        strips=across._replace(kernel_w=pixels, stride_w=window.stride_w * group, cols=cols),
    )


def candidates(window: Window, channels: int, filters: int, with_strips: bool) -> Iterator[WideConvolution]:
    for group in GROUPS:
        if window.cols % group == 0 and with_strips:
            yield in_strips(window, channels, filters, group)
        if window.cols % group == 0 and window.width % group == 0:
            yield widened(window, channels, filters, group)


@functools.cache
def cheapest(
    gemm_kernel: ModuleType, window: Window, channels: int, filters: int, with_strips: bool
) -> WideConvolution | None:
    """The widening that costs least for each true pixel, or None if none is well below the plain convolution."""
    if gemm.can_gather(window, channels):
        plain_cost = gemm_kernel.cost(window.kernel_area, channels, filters)
    else:
        patch_length = window.kernel_area * channels
        plain_cost = gemm_kernel.cost(1, patch_length, filters) + gemm_kernel.UNFOLD_COST * patch_length
    best = None
    cost_to_beat = WORTH_WIDENING * plain_cost
    for wide in candidates(window, channels, filters, with_strips):
        if wide.channels > MAX_WIDE_CHANNELS or wide.filters % BF16_VECTOR:
            continue
        unfold_cost = gemm_kernel.UNFOLD_COST * wide.channels if wide.strips else 0
        cost = (gemm_kernel.cost(wide.window.kernel_area, wide.channels, wide.filters) + unfold_cost) / wide.group
        if gemm.can_gather(wide.window, wide.channels) and cost <= cost_to_beat:
            best = wide
            cost_to_beat = cost
    return best


def widening_for(weight: Array, window: Window, with_strips: bool = True) -> WideConvolution | None:
    """Strips overlap, so the input's gradient goes without them."""
    _, _, channels, filters = weight.shape
    gemm_kernel = mma if channels <= MAX_MMA_CHANNELS else tensor_cores.chosen()
    return cheapest(gemm_kernel, window, channels, filters, with_strips)


def accepted(weight: Array, window: Window, with_strips: bool = True) -> WideConvolution:
    """The widening of a convolution that has been accepted, and so has one."""
    wide = widening_for(weight, window, with_strips)
    assert wide is not None
    return wide


def accepts(x: Array, weight: Array, window: Window, groups: int, *_: object) -> bool:
    return conv.accepts(x, weight, window, groups) and widening_for(weight, window) is not None


def accepts_total(x: Array, grad: Array, total: Array, window: Window, groups: int) -> bool:
    return conv.accepts_total(x, grad, total, window, groups) and widening_for(total, window) is not None


def convolve(x: Array, weight: Array, window: Window, groups: int) -> Array:
    wide = accepted(weight, window)
    return wide.narrowed(conv.convolve(wide.input(x), wide.weight(weight), wide.window, groups))


def convolve_with_moments(x: Array, weight: Array, window: Window, groups: int) -> tuple[Array, Array]:
    wide = accepted(weight, window)
    y, moments = conv.convolve_with_moments(wide.input(x), wide.weight(weight), wide.window, groups, wide.group)
    return wide.narrowed(y), moments


def accepts_block(
    x: Array, weight: Array, window: Window, groups: int, stats: NormStats, epilogue: Epilogue, *rest: Any
) -> bool:
    if epilogue.pool and (weight.shape[3] % BF16_VECTOR or not gemm.can_pool(window)):
        return False
    return accepts(x, weight, window, groups) and conv.accepts_block(x, weight, window, groups, stats, epilogue, *rest)


def convolve_with_epilogue(
    x: Array,
    weight: Array,
    window: Window,
    groups: int,
    stats: NormStats,
    epilogue: Epilogue,
    residual: Array | None,
    cache: WeightCache,
) -> Array:
    wide = accepted(weight, window)
    x = wide.input(x)
    weight = wide.weight(weight, cache)

    def repeat_stats() -> NormStats:
        return NormStats(*(array_module(values).tile(values, wide.group) for values in stats))

    wide_stats = cache.get(("wide stats", wide.widening), repeat_stats)
    wide_cache = cache.get(("wide cache", wide.widening), lambda: WeightCache(cache.lasting))
    if epilogue.pool:
        return pooled_block(wide, x, weight, wide_stats, epilogue.activation, wide_cache)
    residual = wide.images(residual)
    epilogue = epilogue._replace(out=None)  # wide pixels have no gaps inside them
    out = conv.convolve_with_epilogue(x, weight, wide.window, groups, wide_stats, epilogue, residual, wide_cache)
    return wide.narrowed(out)


def pooled_block(
    wide: WideConvolution, x: Array, weight: Array, stats: NormStats, activation: Activation, cache: WeightCache
) -> Array:
    """The block's output (batch, rows / 2, cols / 2, filters) on true pixels, from arguments that are already wide."""
    paired_weight = cache.get("paired weight", lambda: wide.paired(weight))
    scale = cache.get("paired scale", lambda: wide.paired(stats.scale))
    shift = cache.get("paired shift", lambda: wide.paired(stats.shift))
    rows = wide.window.rows // 2
    out = empty(x, len(x), rows, wide.window.cols, wide.filters // 2)
    forward = gemm.pooled_forward(x, paired_weight, out, wide.window, gemm.Pool.VECTORS)
    tensor_cores.run(forward._replace(norm=gemm.Norm(activation, scale, shift)))
    return out.reshape(len(x), rows, -1, wide.widening.filters)


def accepts_input_grad(grad: Array, weight: Array, window: Window, groups: int, *_: object) -> bool:
    return conv.accepts(grad, weight, window, groups) and widening_for(weight, window, with_strips=False) is not None


def convolve_input_grad(grad: Array, weight: Array, window: Window, groups: int, addend: Array | None) -> Array:
    wide = accepted(weight, window, with_strips=False)
    x_grad = conv.convolve_input_grad(wide.images(grad), wide.weight(weight), wide.window, groups, wide.images(addend))
    return wide.narrowed(x_grad)


def accepts_sums(grad: Array, weight: Array, window: Window, groups: int, *_: object) -> bool:
    if not accepts_input_grad(grad, weight, window, groups):
        return False
    return not skips_pixels(accepted(weight, window, with_strips=False).window)


def convolve_input_grad_with_sums(
    grad: Array, weight: Array, window: Window, groups: int, addend: Array | None, earlier: SavedNorm
) -> tuple[Array, Array]:
    wide = accepted(weight, window, with_strips=False)
    earlier = earlier._replace(y=wide.images(earlier.y))
    operands = (wide.images(grad), wide.weight(weight), wide.window, groups, wide.images(addend), earlier)
    x_grad, sums = conv.convolve_input_grad_with_sums(*operands)
    return wide.narrowed(x_grad), sums


def add_weight_grad(x: Array, grad: Array, total: Array, window: Window, groups: int) -> None:
    wide = accepted(total, window)
    wide_total = bulk.zeros(wide.weight_shape, np.float32)
    conv.add_weight_grad(wide.input(x), wide.images(grad), wide_total, wide.window, groups)
    kernel("widen", "add_narrowed").launch_over(total.size, wide_total, total, wide.widening, total.size)
