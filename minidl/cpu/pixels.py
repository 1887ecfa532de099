"""Pooling, upsampling, joining channels and scaling pixels, on the CPU's kernels."""

import numpy as np

from minidl.cpu.launcher import Kernel, task_count
from minidl.cpu.memory import contiguous, empty, is_float32, with_contiguous_channels
from minidl.ops.window import Window

MIN_CHANNELS_TO_COPY = 8  # with fewer, NumPy's copy is as fast


def accepts(x: np.ndarray, window: Window, *_: object) -> bool:
    return is_float32(x)


def accepts_grad(x: np.ndarray, grad: np.ndarray, window: Window) -> bool:
    return is_float32(x, grad)


def pool(x: np.ndarray, window: Window, take_max: bool) -> np.ndarray:
    out = empty(len(x), window.rows, window.cols, x.shape[3])
    tasks = task_count(out.size * window.kernel_area, len(x) * window.rows)
    Kernel("pool", "pool").launch(tasks, 0, with_contiguous_channels(x), window, take_max, out, tasks)
    return out


def window_max(x: np.ndarray, window: Window) -> np.ndarray:
    """Each window's maximum (N, rows, cols, C)."""
    return pool(x, window, take_max=True)


def window_sum(x: np.ndarray, window: Window) -> np.ndarray:
    """Each window's sum (N, rows, cols, C)."""
    return pool(x, window, take_max=False)


def window_max_grad(x: np.ndarray, grad: np.ndarray, window: Window) -> np.ndarray:
    """The gradient of x (N, H, W, C)."""
    x_grad = empty(*x.shape)
    Kernel("pool", "max_pool_grad").launch(len(x), 0, contiguous(x), window, with_contiguous_channels(grad), x_grad)
    return x_grad


def repeat_into(out: np.ndarray, x: np.ndarray, times_down: int, times_across: int) -> None:
    tasks = task_count(out.size, len(out) * out.shape[1])
    Kernel("pool", "repeat").launch(tasks, 0, with_contiguous_channels(x), times_down, times_across, out, tasks)


def repeat_pixels(x: np.ndarray, window: Window, offered: np.ndarray | None) -> np.ndarray:
    """x (N, H, W, C) with each pixel repeated over a window."""
    batch, height, width, channels = x.shape
    out = empty(batch, height * window.kernel_h, width * window.kernel_w, channels)
    repeat_into(out, x, window.kernel_h, window.kernel_w)
    return out


def accepts_copy(target: np.ndarray, source: np.ndarray) -> bool:
    if not (is_float32(target, source) and target.ndim == 4 and target.shape == source.shape):
        return False
    return target.shape[3] >= MIN_CHANNELS_TO_COPY and target.strides[3] == target.itemsize and target.flags.behaved


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    repeat_into(target, source, 1, 1)


def accepts_pixels(pixels: np.ndarray) -> bool:
    return type(pixels) is np.ndarray and pixels.dtype == np.uint8 and pixels.size > 0


def scale_pixels(pixels: np.ndarray) -> np.ndarray:
    """float32 from 0 to 1, in the same shape."""
    out = empty(*pixels.shape)
    Kernel("elementwise", "scale_pixels").launch_over(pixels.size, np.ascontiguousarray(pixels), out)
    return out
