"""Max pooling and upsampling on a GPU. Each function stands in for the one of its name in ops/pool.py."""

import numpy as np

from minidl.cuda.arrays import contiguous, destination, empty, pitched
from minidl.cuda.launcher import kernel
from minidl.cuda.packs import launch_per_pack, packable
from minidl.devices import Array, array_module
from minidl.ops.window import Window

MAX_KERNEL_AREA = 256  # for the gradient, because an argmax is one byte


def accepts(x: Array, window: Window, *_: object) -> bool:
    return packable(x)


def window_max(x: Array, window: Window) -> Array:
    out = empty(x, len(x), window.rows, window.cols, x.shape[3])
    launch_per_pack(kernel("pool", "window_max"), pitched(x), out, None, window, over=out)
    return out


def accepts_grad(x: Array, grad: Array, window: Window) -> bool:
    return packable(x, grad) and window.kernel_area <= MAX_KERNEL_AREA


def window_max_grad(x: Array, grad: Array, window: Window) -> Array:
    argmax = array_module(x).empty(grad.shape, np.uint8)
    launch_per_pack(kernel("pool", "window_max"), pitched(x), None, argmax, window, over=grad)
    x_grad = empty(x, *x.shape)
    launch_per_pack(kernel("pool", "window_max_grad"), contiguous(grad), argmax, x_grad, window, over=x_grad)
    return x_grad


def window_sum(x: Array, window: Window) -> Array:
    out = empty(x, len(x), window.rows, window.cols, x.shape[3])
    launch_per_pack(kernel("pool", "window_sum"), pitched(x), out, window, over=out)
    return out


def repeat_pixels(x: Array, window: Window, out: Array | None) -> Array:
    out = destination(out, x, len(x), window.height, window.width, x.shape[3])
    launch_per_pack(kernel("pool", "repeat_pixels"), contiguous(x), out, window, over=x)
    return out
