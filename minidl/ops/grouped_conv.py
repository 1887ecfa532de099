"""Convolution in groups: each group of filters sees only its own group of channels.

That is conv.py's matrix product once for each group, so here the matrices come in stacks. In a *depthwise*
convolution each channel is a group with one filter, and nothing is left of the product but a sum over the kernel.
"""

from minidl.devices import Array, array_module
from minidl.ops.window import Window, col2im, im2col


def is_depthwise(weight: Array, groups: int) -> bool:
    _, _, group_channels, filters = weight.shape
    return groups > 1 and group_channels == 1 and filters == groups


def patch_matrices(x: Array, window: Window, groups: int) -> Array:
    """The patches as (groups, N * rows * cols, KH * KW * C / groups)."""
    positions = len(x) * window.rows * window.cols
    patches = im2col(x, window).reshape(positions, window.kernel_area, groups, -1)
    return patches.transpose(2, 0, 1, 3).reshape(groups, positions, -1)


def as_matrices(array: Array, groups: int) -> Array:
    """Weights or outputs as (groups, everything else, F / groups)."""
    return array.reshape(-1, groups, array.shape[-1] // groups).swapaxes(0, 1)


def convolve(x: Array, weight: Array, window: Window, groups: int) -> Array:
    """The convolution (N, rows, cols, F)."""
    if is_depthwise(weight, groups):
        offsets = zip(window.offsets(window.pad(x)), weight.reshape(window.kernel_area, groups), strict=True)
        return sum(pixels * offset_weights for pixels, offset_weights in offsets)
    y = patch_matrices(x, window, groups) @ as_matrices(weight, groups)
    return y.swapaxes(0, 1).reshape(len(x), window.rows, window.cols, -1)


def weight_grad(x: Array, grad: Array, window: Window, groups: int) -> Array:
    """The gradient (KH, KW, C / groups, F) of the weights."""
    if groups == x.shape[-1] == grad.shape[-1]:  # depthwise
        sums = [(pixels * grad).sum((0, 1, 2)) for pixels in window.offsets(window.pad(x))]
        return array_module(x).stack(sums).reshape(window.kernel_h, window.kernel_w, 1, groups)
    matrices = patch_matrices(x, window, groups).swapaxes(1, 2) @ as_matrices(grad, groups)
    return matrices.swapaxes(0, 1).reshape(window.kernel_h, window.kernel_w, -1, grad.shape[-1])


def input_grad(grad: Array, weight: Array, window: Window, groups: int) -> Array:
    """The gradient (N, H, W, C) of the images."""
    if is_depthwise(weight, groups):
        padded_grad = window.canvas(grad)
        offsets = zip(window.offsets(padded_grad), weight.reshape(window.kernel_area, groups), strict=True)
        for pixel_grads, offset_weights in offsets:
            pixel_grads += grad * offset_weights
        return window.unpad(padded_grad)
    matrices = as_matrices(grad, groups) @ as_matrices(weight, groups).swapaxes(1, 2)
    by_offset = matrices.reshape(groups, -1, window.kernel_area, weight.shape[2])
    patch_grads = by_offset.transpose(1, 2, 0, 3).reshape(len(grad), window.rows, window.cols, window.kernel_area, -1)
    return col2im(patch_grads, window)
