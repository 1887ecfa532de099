"""Linear layers on a few images, where packing the weights would take longer than using them."""

import numpy as np

from minidl.cpu import norm
from minidl.cpu.launcher import Kernel, task_count
from minidl.cpu.memory import contiguous, empty, is_float32, zeros
from minidl.cpu.targets import target
from minidl.fused.block import WeightCache
from minidl.fused.epilogue import Epilogue, apply_epilogue
from minidl.ops.norm import NormStats
from minidl.ops.window import Window

MAX_ROWS = 32  # of the left matrix. With more, the arithmetic takes longer than reading the weights


def accepts(x: np.ndarray, weight: np.ndarray, window: Window, groups: int, *others: object) -> bool:
    few = len(x) * window.rows * window.cols <= MAX_ROWS
    return few and groups == 1 and window.is_pointwise and is_float32(x, weight) and weight.flags.carray


def accepts_input_grad(grad: np.ndarray, weight: np.ndarray, window: Window, groups: int, addend: object) -> bool:
    return accepts(grad, weight, window, groups) and (addend is None or is_float32(addend))


def accepts_weight_grad(x: np.ndarray, grad: np.ndarray, total: np.ndarray, window: Window, groups: int) -> bool:
    return accepts(x, total, window, groups) and is_float32(grad)


def launch(
    name: str, first: np.ndarray, second: np.ndarray, out: np.ndarray, weight_shape: tuple[int, ...], tasks: int
) -> None:
    _, _, inputs, outputs = weight_shape
    count = first.size // first.shape[3]
    arguments = contiguous(first), contiguous(second), out, count, inputs, outputs, tasks
    Kernel("linear", name).launch(tasks, count * target().rows, *arguments)


def convolve(x: np.ndarray, weight: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """x @ weight, as (N, rows, cols, F)."""
    tasks = task_count(weight.size, weight.shape[2])
    sums = zeros(tasks, *x.shape[:3], weight.shape[3])
    launch("multiply", x, weight, sums, weight.shape, tasks)
    return sums.sum(0)


def convolve_with_moments(
    x: np.ndarray, weight: np.ndarray, window: Window, groups: int
) -> tuple[np.ndarray, np.ndarray]:
    y = convolve(x, weight, window, groups)
    return y, norm.channel_moments(y)


def convolve_with_epilogue(
    x: np.ndarray,
    weight: np.ndarray,
    window: Window,
    groups: int,
    stats: NormStats,
    epilogue: Epilogue,
    residual: np.ndarray | None,
    cache: WeightCache,
) -> np.ndarray:
    return apply_epilogue(convolve(x, weight, window, groups), stats, epilogue, residual)


def convolve_input_grad(
    grad: np.ndarray, weight: np.ndarray, window: Window, groups: int, addend: np.ndarray | None
) -> np.ndarray:
    """grad @ weight.T + addend, as (N, H, W, C)."""
    x_grad = empty(*grad.shape[:3], weight.shape[2])
    launch("input_grad", grad, weight, x_grad, weight.shape, task_count(weight.size, weight.shape[2]))
    if addend is not None:
        x_grad += addend
    return x_grad


def add_weight_grad(x: np.ndarray, grad: np.ndarray, total: np.ndarray, window: Window, groups: int) -> None:
    """total += x.T @ grad"""
    launch("add_weight_grad", x, grad, total, total.shape, task_count(total.size, total.shape[2]))
