"""Batch norm, the epilogue and activations on the CPU's kernels."""

import math

import numpy as np

from minidl.cpu.launcher import Kernel, task_count
from minidl.cpu.memory import contiguous, empty, is_float32, with_contiguous_channels
from minidl.cpu.plans import goes_past_cache
from minidl.cpu.records import Curve, Norm
from minidl.cpu.targets import target
from minidl.fused.epilogue import Epilogue
from minidl.ops.activation import Activation
from minidl.ops.norm import NormGrads, NormStats
from minidl.ops.window import ceil_div

CURVES = {"linear": Curve(), "relu": Curve(slope=0), "relu6": Curve(slope=0, ceiling=6)}
SMOOTH = ("logistic", "swish", "mish")
MIN_VALUES = 1000  # for an activation on its own. With fewer, NumPy is done before a launch is ready
PIXELS_IN_A_SUM = 4096  # a task's float32 sums run over about this many at most. Tasks are added up in float64


def family_of(activation: Activation) -> str:
    """The variant of the kernels that has this activation."""
    return activation.name if activation.name in SMOOTH else "piecewise"


def curve_of(activation: Activation) -> Curve:
    return CURVES.get(activation.name) or Curve(slope=activation.slope)


def has_kernel(activation: Activation) -> bool:
    return activation.name == "leaky" or activation.name in CURVES or activation.name in SMOOTH


def accepts_epilogue(
    y: np.ndarray, stats: NormStats, epilogue: Epilogue, other: np.ndarray | None, *flags: bool
) -> bool:
    """`other` is the residual, or the gradient."""
    return (
        is_float32(y, stats.scale, stats.shift)
        and (other is None or is_float32(other))
        and has_kernel(epilogue.activation)
    )


def as_images(array: np.ndarray) -> np.ndarray:
    """A view, or a copy, with four axes and the same last one."""
    return array if array.ndim == 4 else array.reshape(1, -1, 1, array.shape[-1])


def norm_record(stats: NormStats, epilogue: Epilogue, result_shape: tuple[int, ...]) -> Norm:
    return Norm(
        mean=contiguous(stats.mean),
        scale=contiguous(stats.scale),
        shift=contiguous(stats.shift),
        curve=curve_of(epilogue.activation),
        pool_side=2 if epilogue.pool else 1,
        past_cache=goes_past_cache(result_shape),
    )


def sum_by_channel(kernel: Kernel, over: np.ndarray, *arguments: object) -> np.ndarray:
    """The two sums (2, C), in float64, that a kernel takes over the pixels of `over` (N, H, W, C)."""
    batch, height, width, channels = over.shape
    lines = batch * height
    tasks = min(max(task_count(over.size, lines), ceil_div(lines * width, PIXELS_IN_A_SUM)), lines)
    sums = empty(tasks, 2, channels)
    kernel.launch(tasks, 2 * (channels + target().narrow), *arguments, sums, tasks)
    return sums.sum(0, dtype=np.float64)


def channel_moments(x: np.ndarray) -> np.ndarray:
    """Each channel's sum and sum of squares (2, C). They are taken round a rough mean, which keeps the variance."""
    y = with_contiguous_channels(as_images(x))
    count = y.size // y.shape[3]
    centre = y[len(y) // 2, y.shape[1] // 2].mean(0)
    deviations, squares = sum_by_channel(Kernel("norm", "moments"), y, y, centre)
    total = deviations + count * centre.astype(np.float64)
    return np.stack([total, squares + centre * (total + deviations)])


def apply_epilogue(y: np.ndarray, stats: NormStats, epilogue: Epilogue, residual: np.ndarray | None) -> np.ndarray:
    """activation(pool(y * scale + shift)) + residual, for y (N, H, W, C)."""
    batch, height, width, channels = y.shape
    out = empty(batch, height // 2, width // 2, channels) if epilogue.pool else empty(*y.shape)
    norm = norm_record(stats, epilogue, out.shape)
    residual = None if residual is None else contiguous(np.broadcast_to(residual, out.shape))
    tasks = task_count(y.size, batch * out.shape[1])
    kernel = Kernel("norm", "forward", activation=family_of(epilogue.activation))
    kernel.launch(tasks, 0, with_contiguous_channels(y), norm, residual, out, tasks)
    return out


def epilogue_grad(
    y: np.ndarray, stats: NormStats, epilogue: Epilogue, grad: np.ndarray, batch_statistics: bool
) -> NormGrads:
    """The gradients of y (N, H, W, C), gamma (C,) and beta (C,)."""
    y = contiguous(y)
    grad = with_contiguous_channels(grad)
    norm = norm_record(stats, epilogue, y.shape)
    family = family_of(epilogue.activation)
    beta_grad, centred_sum = sum_by_channel(Kernel("norm", "grad_sums", activation=family), grad, y, norm, grad)
    gamma_grad = centred_sum * stats.rstd

    slopes = np.zeros_like(stats.scale)
    levels = np.zeros_like(stats.scale)
    if batch_statistics:
        through_statistics = -stats.scale / math.prod(y.shape[:3])
        slopes[...] = through_statistics * gamma_grad * stats.rstd
        levels[...] = through_statistics * beta_grad
    y_grad = empty(*y.shape)
    tasks = task_count(y.size, len(grad) * grad.shape[1])
    kernel = Kernel("norm", "backward" if batch_statistics else "frozen_backward", activation=family)
    kernel.launch(tasks, 0, y, norm, grad, slopes, levels, y_grad, tasks)
    return NormGrads(y_grad, gamma_grad.astype(np.float32), beta_grad.astype(np.float32))


def accepts_norm(x: np.ndarray, stats: NormStats, grad: np.ndarray | None = None, *flags: bool) -> bool:
    return accepts_epilogue(x, stats, Epilogue(), grad)


def scale_and_shift(x: np.ndarray, stats: NormStats) -> np.ndarray:
    """A norm on its own is an epilogue with nothing else in it."""
    return apply_epilogue(as_images(x), stats, Epilogue(), None).reshape(x.shape)


def norm_grad(x: np.ndarray, stats: NormStats, grad: np.ndarray, batch_statistics: bool) -> NormGrads:
    grads = epilogue_grad(as_images(x), stats, Epilogue(), as_images(grad), batch_statistics)
    return grads._replace(x=grads.x.reshape(x.shape))


def accepts_activation(x: np.ndarray, activation: Activation) -> bool:
    return is_float32(x) and x.size >= MIN_VALUES and has_kernel(activation)


def accepts_activation_grad(x: np.ndarray, grad: np.ndarray, activation: Activation) -> bool:
    return accepts_activation(x, activation) and is_float32(grad) and grad.shape == x.shape


def apply_activation(x: np.ndarray, activation: Activation) -> np.ndarray:
    out = empty(*x.shape)
    kernel = Kernel("elementwise", "activation", activation=family_of(activation))
    kernel.launch_over(x.size, contiguous(x), curve_of(activation), out)
    return out


def activation_grad(x: np.ndarray, grad: np.ndarray, activation: Activation) -> np.ndarray:
    x_grad = empty(*x.shape)
    kernel = Kernel("elementwise", "activation_grad", activation=family_of(activation))
    kernel.launch_over(x.size, contiguous(x), contiguous(grad), curve_of(activation), x_grad)
    return x_grad
