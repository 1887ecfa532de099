"""Convolution as a matrix product, in which each row of the left matrix is one patch of the image.

    y           = im2col(x) @ weight
    weight_grad = im2col(x).T @ grad
    x_grad      = col2im(grad @ weight.T)

Images are (N, H, W, C), weights are (KH, KW, C / groups, F), and y and its gradient are (N, rows, cols, F).
"""

import math

from minidl.devices import Array, array_module, require_floating, sum_dtype, widened
from minidl.dispatch import replaceable
from minidl.ops import grouped_conv
from minidl.ops.norm import check_channels
from minidl.ops.window import Padding, Pair, Window, bands, col2im, im2col
from minidl.precision import autocast_weight
from minidl.tensor import Function, Tensor, unwrap


def plain_convolve(x: Array, weight: Array, window: Window) -> Array:
    """The convolution (N, rows, cols, F)."""
    patches = patch_matrix(x, window)
    y = patches @ as_matrix(weight)
    return y.reshape(len(x), window.rows, window.cols, -1)


def plain_weight_grad(x: Array, grad: Array, window: Window) -> Array:
    """The gradient (KH, KW, C, F) of the weights."""
    patches = patch_matrix(x, window)
    weight_grad = patches.transpose() @ as_matrix(grad)
    return weight_grad.reshape(window.kernel_h, window.kernel_w, x.shape[-1], -1)


def plain_input_grad(grad: Array, weight: Array, window: Window) -> Array:
    """The gradient (N, H, W, C) of the images."""
    patch_grads = as_matrix(grad) @ as_matrix(weight).transpose()
    patch_grads = patch_grads.reshape(len(grad), window.rows, window.cols, window.kernel_area, -1)
    return patch_grads[:, :, :, 0] if window.is_pointwise else col2im(patch_grads, window)


def patch_matrix(x: Array, window: Window) -> Array:
    """The matrix (N * rows * cols, KH * KW * C) with a row for each position."""
    patches = x if window.is_pointwise else im2col(x, window)
    return patches.reshape(len(x) * window.rows * window.cols, -1)


def as_matrix(array: Array) -> Array:
    """Weights or outputs as a matrix with a column for each filter."""
    return array.reshape(-1, array.shape[-1])


# The general forms of the three. They take groups, sum 16-bit values in float32, and work a band at a time.


@replaceable
def convolve(x: Array, weight: Array, window: Window, groups: int) -> Array:
    """The convolution (N, rows, cols, F), in x's dtype."""
    y = array_module(x).empty((len(x), window.rows, window.cols, weight.shape[-1]), x.dtype)
    weight = widened(weight)
    for band in bands(x, window, channels=x.shape[-1]):
        pixels = widened(x[band.inputs])
        if groups == 1:
            band_y = plain_convolve(pixels, weight, band.window)
        else:
            band_y = grouped_conv.convolve(pixels, weight, band.window, groups)
        if band_y.shape == y.shape:  # one band is the whole batch, and needs no copy
            return band_y.astype(x.dtype, copy=False)
        y[band.outputs] = band_y
    return y


@replaceable
def add_weight_grad(x: Array, grad: Array, total: Array, window: Window, groups: int) -> None:
    """Adds the gradient of the weights to `total` (KH, KW, C / groups, F)."""
    for band in bands(x, window, channels=x.shape[-1]):
        pixels = widened(x[band.inputs])
        band_grad = widened(grad[band.outputs])
        if groups == 1:
            total += plain_weight_grad(pixels, band_grad, band.window)
        else:
            total += grouped_conv.weight_grad(pixels, band_grad, band.window, groups)


@replaceable
def convolve_input_grad(grad: Array, weight: Array, window: Window, groups: int, addend: Array | None) -> Array:
    """The gradient (N, H, W, C) of the images, plus `addend`: what they have already from their other users."""
    channels = weight.shape[2] * groups
    shape = (len(grad), window.height, window.width, channels)
    dtype = sum_dtype(grad)
    x_grad = array_module(grad).zeros(shape, dtype) if addend is None else addend.astype(dtype, order="C")
    weight = widened(weight)
    for band in bands(grad, window, channels):
        band_grad = widened(grad[band.outputs])
        pixel_grads = x_grad[band.inputs]  # neighbouring bands overlap, so each adds to them
        if groups == 1:
            pixel_grads += plain_input_grad(band_grad, weight, band.window)
        else:
            pixel_grads += grouped_conv.input_grad(band_grad, weight, band.window, groups)
    return x_grad.astype(grad.dtype, copy=False)


class Convolution(Function):
    def forward(self, x: Array, weight: Array, window: Window, groups: int) -> Array:
        self.save_operands(x, weight, window, groups)
        return convolve(x, self.weight, window, groups)

    def save_operands(self, x: Array, weight: Array, window: Window, groups: int) -> None:
        self.x = x
        self.window = window
        self.groups = groups
        self.parameter = weight
        # A linear layer's weights come as a matrix, which is a 1x1 kernel.
        self.weight = autocast_weight(x, weight[None, None] if weight.ndim == 2 else weight)

    def backward(self, grad: Array) -> tuple[Array, ...]:
        return self.input_grad(grad), self.weight_grad(grad)

    def input_grad(self, grad: Array, addend: Array | None = None) -> Array | None:
        if not self.needs_input_grad[0]:
            return None
        return convolve_input_grad(grad, self.weight, self.window, self.groups, addend)

    def weight_grad(self, grad: Array) -> Array | None:
        if not self.needs_input_grad[1]:
            return None
        total = array_module(grad).zeros(self.parameter.shape, self.parameter.dtype)
        add_weight_grad(self.x, grad, total.reshape(self.weight.shape), self.window, self.groups)
        return total


def conv_window(x: Array, weight: Array, stride: Pair, padding: Padding, groups: int) -> Window:
    """The window of a convolution, once its images and weights have been checked against each other."""
    if weight.ndim == 4:
        kernel_h, kernel_w, group_channels, filters = weight.shape
        window = Window.over(x.shape, (kernel_h, kernel_w), stride, padding)
        if group_channels * groups == x.shape[-1] and filters % groups == 0:
            require_floating(x, "a convolution")
            return window
    raise ValueError(
        f"weights of shape {weight.shape} in {groups} group(s) do not fit an input of shape {x.shape}: "
        "images are (batch, height, width, channels) and weights (height, width, channels / groups, filters)"
    )


@replaceable
def apply_convolution(x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    return Convolution.apply(x, weight, window, groups)


def convolve_and_add_bias(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    y = apply_convolution(x, weight, window, groups)
    if bias is None:
        return y
    check_channels(y.shape[-1], bias)
    return y + bias.astype(y.dtype)


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Pair = 1, padding: Padding = 0, groups: int = 1
) -> Tensor:
    """Images (N, rows, cols, F) from images (N, H, W, C), weights (KH, KW, C / groups, F) and a bias (F,)."""
    window = conv_window(unwrap(x), unwrap(weight), stride, padding, groups)
    return convolve_and_add_bias(x, weight, bias, window, groups)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight + bias, for x (..., inputs) and weight (inputs, outputs).

    It runs as a 1x1 convolution of images with one pixel, and so on the same kernels.
    """
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[:1]:
        raise ValueError(
            f"a linear layer with weights of shape {weight.shape}, which is (inputs, outputs), can't take an input "
            f"of shape {x.shape}: its last axis must be as long as the inputs"
        )
    require_floating(unwrap(x), "a linear layer")
    *batch_shape, inputs = x.shape
    pixels = x.reshape(math.prod(batch_shape), 1, 1, inputs)
    y = convolve_and_add_bias(pixels, weight, bias, Window.over(pixels.shape, size=1), groups=1)
    return y.reshape(*batch_shape, y.shape[-1])


class Unfold(Function):
    def forward(self, x: Array, window: Window) -> Array:
        self.window = window
        return im2col(x, window)

    def backward(self, grad: Array) -> Array:
        return col2im(grad, self.window)


def unfold(x: Tensor, size: Pair, stride: Pair = 1, padding: Padding = 0) -> Tensor:
    """The patch at each position, as (N, rows, cols, KH * KW, C)."""
    return Unfold.apply(x, Window.over(x.shape, size, stride, padding))
