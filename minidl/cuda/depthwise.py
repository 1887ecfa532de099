"""Depthwise convolution on a GPU. Each function stands in for the one of its name in ops/conv.py."""

from minidl.cuda.arrays import contiguous, empty, is_float32
from minidl.cuda.launcher import kernel
from minidl.cuda.packs import launch_columns, launch_per_pack, packable
from minidl.devices import Array
from minidl.ops.grouped_conv import is_depthwise
from minidl.ops.window import Window


def accepts(x: Array, weight: Array, window: Window, groups: int, *_: object) -> bool:
    return packable(x, weight) and is_depthwise(weight, groups)


def convolve(x: Array, weight: Array, window: Window, groups: int) -> Array:
    out = empty(x, len(x), window.rows, window.cols, groups)
    launch_per_pack(kernel("depthwise", "depthwise"), contiguous(x), contiguous(weight), out, window, over=out)
    return out


def convolve_input_grad(grad: Array, weight: Array, window: Window, groups: int, addend: Array | None) -> Array:
    x_grad = empty(grad, len(grad), window.height, window.width, groups)
    function = kernel("depthwise", "depthwise_input_grad")
    launch_per_pack(function, contiguous(grad), contiguous(weight), x_grad, window, over=x_grad)
    return x_grad if addend is None else x_grad + addend


def accepts_total(x: Array, grad: Array, total: Array, window: Window, groups: int) -> bool:
    return packable(x, grad) and is_float32(total) and is_depthwise(total, groups)


def add_weight_grad(x: Array, grad: Array, total: Array, window: Window, groups: int) -> None:
    function = kernel("depthwise", "depthwise_weight_grad")
    launch_columns(function, contiguous(x), contiguous(grad), total, window, over=grad, layers=window.kernel_area)
