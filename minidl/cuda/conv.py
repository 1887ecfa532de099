"""bfloat16 convolution on tensor cores. Odd shapes are brought to ones that the GEMMs take, inside the op.

Filters are padded to a multiple of 8. An input that the GEMM can't gather from, such as three channels that widen.py
does not take, is unfolded into patches, on which the convolution is 1x1.

Each function stands in for the one of its name in precision.py, ops/conv.py or fused/block.py.
"""

import numpy as np

from minidl.cuda import bulk, gemm, im2col, tensor_cores
from minidl.cuda.arrays import BF16_VECTOR, contiguous, destination, empty, padded, pitched, to_bfloat16
from minidl.devices import Array, is_bfloat16
from minidl.fused.block import NO_CACHE, WeightCache
from minidl.fused.epilogue import Epilogue, SavedNorm
from minidl.fused.phases import skips_pixels
from minidl.ops.norm import NormStats
from minidl.ops.window import Window, ceil_div


def accepts_pixels(pixels: Array) -> bool:
    return tensor_cores.available()


def scale_pixels(pixels: Array) -> Array:
    return to_bfloat16(pixels, 1 / 255)


def accepts_autocast(x: Array, weight: Array) -> bool:
    return is_bfloat16(x)


def autocast_weight(x: Array, weight: Array) -> Array:
    return bulk.rounded(weight)


def whole_vectors(count: int) -> int:
    """The count, rounded up to a multiple of 8."""
    return ceil_div(count, BF16_VECTOR) * BF16_VECTOR


class GemmShape:
    """One convolution, as the GEMM sees it."""

    def __init__(self, window: Window, weight_shape: tuple[int, ...]) -> None:
        _, _, self.channels, self.filters = weight_shape
        self.true_window = window
        self.unfolds = not gemm.can_gather(window, self.channels)
        if self.unfolds:
            self.window = Window.over((1, window.rows, window.cols, 1), size=1)
            self.in_channels = window.kernel_area * self.channels
        else:
            self.window = window
            self.in_channels = self.channels
        self.weight_shape = (self.window.kernel_h, self.window.kernel_w, self.in_channels, self.filters)
        self.padded_in = whole_vectors(self.in_channels)
        self.padded_out = whole_vectors(self.filters)
        self.is_padded = (self.padded_in, self.padded_out) != (self.in_channels, self.filters)

    def input(self, x: Array) -> Array:
        """(batch, height, width, padded_in): the images that the GEMM gathers from."""
        return im2col.unfold(x, self.true_window, pitch=self.padded_in) if self.unfolds else pitched(x)

    def weight(self, weight: Array, cache: WeightCache = NO_CACHE) -> Array:
        """(kernel_h, kernel_w, padded_in, padded_out)."""
        key = ("padded", self.weight_shape)
        return cache.get(key, lambda: padded(weight.reshape(self.weight_shape), self.padded_in, self.padded_out))

    def forward(self, x: Array, weight: Array) -> gemm.Gemm:
        """The forward pass, with a new output, and not yet run."""
        out = empty(x, len(x), self.window.rows, self.window.cols, self.padded_out)
        return gemm.forward(self.input(x), self.weight(weight), out, self.window)

    def output(self, forward: gemm.Gemm) -> Array:
        """(batch, rows, cols, filters): what the forward pass writes, which is run here."""
        tensor_cores.run(forward)
        return contiguous(forward.out[..., : self.filters])


def accepts(x: Array, weight: Array, window: Window, groups: int, *_: object) -> bool:
    return is_bfloat16(x) and is_bfloat16(weight) and groups == 1 and x.size > 0 and tensor_cores.available()


def convolve(x: Array, weight: Array, window: Window, groups: int) -> Array:
    shape = GemmShape(window, weight.shape)
    return shape.output(shape.forward(x, weight))


def convolve_with_moments(x: Array, weight: Array, window: Window, groups: int, pixels: int = 1) -> tuple[Array, Array]:
    """For widen.py, `pixels` is the number of true pixels in a wide one. Their moments are added up."""
    shape = GemmShape(window, weight.shape)
    moments = bulk.zeros((2, shape.filters // pixels), np.float64)
    return shape.output(shape.forward(x, weight)._replace(sums=moments)), moments


def accepts_block(
    x: Array,
    weight: Array,
    window: Window,
    groups: int,
    stats: NormStats,
    epilogue: Epilogue,
    residual: Array | None,
    *_: object,
) -> bool:
    """Whether the GEMM's epilogue can finish the block. It adds a residual or pools, but not both."""
    if not accepts(x, weight, window, groups):
        return False
    if epilogue.pool:
        return residual is None and gemm.can_pool(GemmShape(window, weight.shape).window)
    return residual is None or is_bfloat16(residual)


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
    shape = GemmShape(window, weight.shape)
    norm = gemm.Norm(
        epilogue.activation,
        scale=cache.get("padded scale", lambda: padded(stats.scale, shape.padded_out)),
        shift=cache.get("padded shift", lambda: padded(stats.shift, shape.padded_out)),
    )
    if residual is not None:
        residual = pitched(residual) if shape.filters == shape.padded_out else padded(residual, shape.padded_out)
    shrink = 2 if epilogue.pool else 1
    out = destination(epilogue.out, x, len(x), window.rows // shrink, window.cols // shrink, shape.padded_out)
    operands = (shape.input(x), shape.weight(weight, cache), out, shape.window)
    forward = gemm.pooled_forward(*operands, gemm.Pool.POSITIONS) if epilogue.pool else gemm.forward(*operands)
    tensor_cores.run(forward._replace(norm=norm, addend=residual))
    result = out[..., : shape.filters]
    return contiguous(result) if epilogue.out is None else result


def writes_every_pixel(weight: Array, window: Window) -> bool:
    """Whether the GEMMs of the input's gradient make all of it themselves, so that their epilogue can do more."""
    return gemm.can_gather(window, weight.shape[2]) and not skips_pixels(window)


def convolve_input_grad(grad: Array, weight: Array, window: Window, groups: int, addend: Array | None) -> Array:
    shape = GemmShape(window, weight.shape)
    grad = padded(grad, shape.padded_out)
    matrix = shape.weight(weight)
    x_grad = empty(grad, len(grad), shape.window.height, shape.window.width, shape.padded_in)
    if writes_every_pixel(weight, window):
        tensor_cores.run(*gemm.input_grad(grad, matrix, x_grad, window, pitched(addend)))
        return x_grad
    if skips_pixels(shape.window):
        x_grad.fill(0)
    tensor_cores.run(*gemm.input_grad(grad, matrix, x_grad, shape.window))
    if shape.unfolds:
        x_grad = im2col.fold(x_grad, window, shape.channels)
    return x_grad if addend is None else x_grad + addend


def accepts_sums(grad: Array, weight: Array, window: Window, groups: int, *_: object) -> bool:
    return accepts(grad, weight, window, groups) and writes_every_pixel(weight, window)


def convolve_input_grad_with_sums(
    grad: Array, weight: Array, window: Window, groups: int, addend: Array | None, earlier: SavedNorm
) -> tuple[Array, Array]:
    shape = GemmShape(window, weight.shape)
    stats = earlier.stats
    norm = gemm.Norm(earlier.activation, stats.scale, stats.shift, stats.mean, contiguous(earlier.y))
    sums = bulk.zeros((2, len(stats.mean)), np.float64)
    x_grad = empty(grad, *earlier.y.shape)
    phases = gemm.input_grad(padded(grad, shape.padded_out), shape.weight(weight), x_grad, window, pitched(addend))
    tensor_cores.run(*(phase._replace(norm=norm, sums=sums) for phase in phases))
    return x_grad, sums


def accepts_total(x: Array, grad: Array, total: Array, window: Window, groups: int) -> bool:
    return accepts(x, grad, window, groups) and total.dtype == np.float32


def add_weight_grad(x: Array, grad: Array, total: Array, window: Window, groups: int) -> None:
    shape = GemmShape(window, total.shape)
    x = shape.input(x)
    grad = padded(grad, shape.padded_out)
    total = total.reshape(shape.weight_shape)
    if not shape.is_padded and total.data.ptr % 8 == 0:  # the kernel adds two floats at a time
        tensor_cores.run(gemm.weight_grad(x, grad, total, shape.window))
        return
    padded_shape = (shape.window.kernel_h, shape.window.kernel_w, shape.padded_in, shape.padded_out)
    sums = bulk.zeros(padded_shape, np.float32)
    tensor_cores.run(gemm.weight_grad(x, grad, sums, shape.window))
    total += sums[:, :, : shape.in_channels, : shape.filters]
