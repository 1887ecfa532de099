"""Batch norm fused with the activation, the max pool and the residual, on a GPU.

Each function stands in for the one of its name in ops/norm.py or fused/epilogue.py.
"""

from typing import Any

import numpy as np

from minidl.cuda import bulk
from minidl.cuda.arrays import contiguous, destination, empty, is_float32, pitched
from minidl.cuda.launcher import Kernel, kernel
from minidl.cuda.packs import launch_columns, packable
from minidl.devices import Array, array_module
from minidl.fused.epilogue import Epilogue, Normalized, SavedNorm
from minidl.ops.activation import Activation
from minidl.ops.norm import NormGrads, NormStats, Running


def activation_macros(activation: Activation) -> dict[str, object]:
    """The macros that activation.cuh takes."""
    return {"ACTIVATION": activation.name, "SLOPE": float(activation.slope)}


def variant(name: str, epilogue: Epilogue) -> Kernel:
    return kernel("norm", name, POOL_AREA=4 if epilogue.pool else 1, **activation_macros(epilogue.activation))


def per_channel(values: Array) -> Array:
    """Values (C,) with no gaps. Kernels read them one at a time, so they may start anywhere."""
    return array_module(values).ascontiguousarray(values)


def channel_moments(y: Array) -> Array:
    moments = bulk.zeros((2, y.shape[-1]), np.float64)
    launch_columns(variant("channel_moments", Epilogue()), contiguous(y), moments, over=y)
    return moments


def accepts_stats(gamma: Array, beta: Array, running: Running, *_: object) -> bool:
    return is_float32(gamma, beta, running.mean, running.var)


def stats_arguments(gamma: Array, beta: Array, running: Running, moments: Array | None, count: int) -> dict[str, Any]:
    """The arguments of a kernel that works out the statistics. Among them is a new array `stats` (4, C) for those."""
    return {
        "gamma": per_channel(gamma),
        "beta": per_channel(beta),
        "running_mean": running.mean,
        "running_var": running.var,
        "moments": contiguous(moments),
        "stats": empty(gamma, len(NormStats._fields), len(gamma)),
        "count": count,
        "inverse_count": 1 / max(count, 1),
        "momentum": running.momentum,
        "eps": running.eps,
    }


def norm_stats(gamma: Array, beta: Array, running: Running, moments: Array | None, count: int) -> NormStats:
    arguments = stats_arguments(gamma, beta, running, moments, count)
    kernel("norm_stats", "norm_stats").launch_over(len(gamma), **arguments, channels=len(gamma))
    return NormStats(*arguments["stats"])


def output_shape(y: Array, epilogue: Epilogue) -> tuple[int, ...]:
    if not epilogue.pool:
        return tuple(y.shape)
    batch, rows, cols, channels = y.shape
    return batch, rows // 2, cols // 2, channels


def launch_forward(name: str, y: Array, epilogue: Epilogue, residual: Array | None, **arguments: Any) -> Array:
    """The output of one of the two forward kernels."""
    out = destination(epilogue.out, y, *output_shape(y, epilogue))
    function = variant(name, epilogue)
    launch_columns(function, contiguous(y), pitched(residual), out, **arguments, over=out, cols=out.shape[-2])
    return out


def accepts(y: Array, stats: NormStats, epilogue: Epilogue, residual_or_grad: Array | None, *_: object) -> bool:
    return packable(y, residual_or_grad) and is_float32(*stats) and y.ndim > 1


def apply_epilogue(y: Array, stats: NormStats, epilogue: Epilogue, residual: Array | None) -> Array:
    scales = per_channel(stats.scale)
    shifts = per_channel(stats.shift)
    return launch_forward("apply_epilogue", y, epilogue, residual, scales=scales, shifts=shifts)


def accepts_batch(
    y: Array, moments: Array, gamma: Array, beta: Array, running: Running, epilogue: Epilogue, residual: Array | None
) -> bool:
    return packable(y, residual) and accepts_stats(gamma, beta, running)


def normalize_batch(
    y: Array, moments: Array, gamma: Array, beta: Array, running: Running, epilogue: Epilogue, residual: Array | None
) -> Normalized:
    arguments = stats_arguments(gamma, beta, running, moments, count=y.size // y.shape[-1])
    winners = empty(y, *output_shape(y, epilogue)) if epilogue.pool else None
    out = launch_forward("normalize_batch", y, epilogue, residual, winners=winners, **arguments)
    stats = NormStats(*arguments["stats"])
    return Normalized(out, stats, SavedNorm(winners if epilogue.pool else y, stats, epilogue.activation))


def epilogue_sums(y: Array, stats: NormStats, epilogue: Epilogue, grad: Array) -> Array:
    """What `norm_grad_sums` gives. With a pool, y is the whole of the norm's input here."""
    sums = bulk.zeros((2, y.shape[-1]), np.float64)
    arguments = (contiguous(y), pitched(grad), sums, *map(per_channel, (stats.mean, stats.scale, stats.shift)))
    launch_columns(variant("epilogue_sums", epilogue), *arguments, over=grad, cols=grad.shape[-2])
    return sums


def epilogue_grad(
    y: Array,
    stats: NormStats,
    epilogue: Epilogue,
    grad: Array,
    batch_statistics: bool,
    gamma_total: Array | None = None,
    beta_total: Array | None = None,
    sums: Array | None = None,
) -> NormGrads:
    y = contiguous(y)
    grad = pitched(grad)
    stats = NormStats(*map(per_channel, stats))
    if sums is None:
        sums = epilogue_sums(y, stats, epilogue, grad)
    grads = NormGrads(empty(y, *y.shape), *empty(stats.mean, 2, y.shape[-1]))
    arguments = (y, grad, sums, *grads, *stats, gamma_total, beta_total, batch_statistics)
    launch_columns(variant("epilogue_grad", epilogue), *arguments, over=grad, cols=grad.shape[-2])
    return grads


def accepts_totals(
    y: Array,
    stats: NormStats,
    epilogue: Epilogue,
    grad: Array,
    batch_statistics: bool,
    gamma_total: Array | None,
    beta_total: Array | None,
    sums: Array | None,
) -> bool:
    return accepts(y, stats, epilogue, grad) and is_float32(gamma_total, beta_total)


def accepts_sums(grad: Array, norm: SavedNorm) -> bool:
    return accepts(norm.y, norm.stats, Epilogue(), grad)


def norm_grad_sums(grad: Array, norm: SavedNorm) -> Array:
    return epilogue_sums(norm.y, norm.stats, Epilogue(norm.activation), grad)


# A norm on its own is one with an empty epilogue.


def accepts_alone(x: Array, stats: NormStats, grad: Array | None = None, *_: object) -> bool:
    return accepts(x, stats, Epilogue(), grad)


def scale_and_shift(x: Array, stats: NormStats) -> Array:
    return apply_epilogue(x, stats, Epilogue(), None)


def norm_grad(x: Array, stats: NormStats, grad: Array, batch_statistics: bool) -> NormGrads:
    return epilogue_grad(x, stats, Epilogue(), grad, batch_statistics)
