"""Max and average pooling, and upsampling, whose gradient is a pooled sum."""

import numpy as np

from minidl.chunks import in_chunks
from minidl.devices import Array, array_module, is_floating, require_floating, widened
from minidl.dispatch import replaceable
from minidl.ops.window import Padding, Pair, Window
from minidl.tensor import Function, Tensor


def lowest_value(x: Array) -> float:
    """The padding that never wins a maximum in x's dtype."""
    if is_floating(x):
        return -np.inf
    return False if x.dtype == bool else np.iinfo(x.dtype).min


@replaceable
@in_chunks(1)
def window_max(x: Array, window: Window) -> Array:
    """The largest value (N, rows, cols, C) under the window at each position."""
    first, *others = window.offsets(window.pad(x, lowest_value(x)))
    largest = first.copy()
    for pixels in others:
        array_module(x).maximum(largest, pixels, out=largest)
    return largest


@replaceable
@in_chunks(2)
def window_max_grad(x: Array, grad: Array, window: Window) -> Array:
    """The gradient (N, H, W, C) of x. Each position's goes to the first pixel that holds its maximum."""
    largest = window_max.reference(x, window)
    padded = window.pad(x, lowest_value(x))
    unclaimed = widened(grad).copy()
    padded_grad = window.canvas(unclaimed)
    for pixels, pixel_grads in zip(window.offsets(padded), window.offsets(padded_grad), strict=True):
        mask = (pixels == largest).astype(unclaimed.dtype)
        claimed = unclaimed * mask
        pixel_grads += claimed
        unclaimed -= claimed
    return window.unpad(padded_grad).astype(x.dtype, copy=False)


@replaceable
@in_chunks(1)
def window_sum(x: Array, window: Window) -> Array:
    """The sum (N, rows, cols, C) under the window at each position."""
    total: Array = sum(window.offsets(window.pad(widened(x))))
    return total.astype(x.dtype, copy=False)


@replaceable
def repeat_pixels(x: Array, window: Window, out: Array | None) -> Array:
    """Images (N, H, W, C) in which each window holds its position's value. The windows must lie edge to edge.

    A kernel may write them to `out`.
    """
    return x.repeat(window.kernel_w, axis=2).repeat(window.kernel_h, axis=1)


class MaxPool(Function):
    def forward(self, x: Array, window: Window) -> Array:
        self.x = x
        self.window = window
        return window_max(x, window)

    def backward(self, grad: Array) -> Array:
        return window_max_grad(self.x, grad, self.window)


class AvgPool(Function):
    def forward(self, x: Array, window: Window) -> Array:
        require_floating(x, "average pooling")
        self.window = window
        values = widened(x) if x.dtype == np.float16 else x  # float16 ends at 65504, which a sum soon passes
        return (window_sum(values, window) / window.kernel_area).astype(x.dtype, copy=False)

    def backward(self, grad: Array) -> Array:
        grad_of_each = widened(grad) / self.window.kernel_area
        padded_grad = self.window.canvas(grad_of_each)
        for pixel_grads in self.window.offsets(padded_grad):
            pixel_grads += grad_of_each
        return self.window.unpad(padded_grad)


class Upsample(Function):
    def forward(self, x: Array, scale: int, out: Array | None) -> Array:
        batch, height, width, channels = x.shape
        self.window = Window.over((batch, height * scale, width * scale, channels), size=scale, stride=scale)
        return repeat_pixels(x, self.window, out)

    def backward(self, grad: Array) -> Array:
        return window_sum(grad, self.window)


def max_pool2d(x: Tensor, size: Pair = 2, stride: Pair | None = None, padding: Padding = 0) -> Tensor:
    """Each window's maximum (N, rows, cols, C). The stride is the size by default, and padding never wins."""
    return MaxPool.apply(x, Window.over(x.shape, size, size if stride is None else stride, padding))


def avg_pool2d(x: Tensor, size: Pair = 2, stride: Pair | None = None, padding: Padding = 0) -> Tensor:
    """Each window's mean (N, rows, cols, C). The stride is the size by default, and padding counts as zeros."""
    return AvgPool.apply(x, Window.over(x.shape, size, size if stride is None else stride, padding))


def global_avg_pool2d(x: Tensor) -> Tensor:
    """The mean (N, 1, 1, C) of each image's pixels."""
    Window.over(x.shape, size=1)  # refuses what is not a batch of images
    return x.mean((1, 2), keepdims=True)


def upsample(x: Tensor, scale: int = 2, *, out: Array | None = None) -> Tensor:
    """Images (N, H * scale, W * scale, C) with each pixel repeated down and across. They may be written to `out`."""
    if scale != int(scale):
        raise ValueError(f"upsample repeats pixels, so its scale must be a whole number, not {scale}")
    return Upsample.apply(x, int(scale), out)
