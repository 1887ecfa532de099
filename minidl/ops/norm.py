"""Batch norm: out = gamma * (x - mean) * rstd + beta, which is x * scale + shift for each channel.

The channels are the last axis, and all the others count as the batch.
Ioffe and Szegedy, "Batch Normalization: Accelerating Deep Network Training by Reducing Internal Covariate Shift", 2015.
"""

from typing import NamedTuple

import numpy as np

from minidl.chunks import chunks
from minidl.devices import Array, array_module, require_floating, sum_dtype
from minidl.dispatch import replaceable
from minidl.tensor import Function, Tensor, unwrap


class Running(NamedTuple):
    """The statistics (C,) for inference. In training the batch's own are used, and these move toward them."""

    mean: Array
    var: Array
    training: bool
    momentum: float = 0.1
    eps: float = 1e-5


class NormStats(NamedTuple):
    """What a norm does to each channel. All four are (C,)."""

    mean: Array
    rstd: Array  # the reciprocal of the standard deviation
    scale: Array  # gamma * rstd
    shift: Array  # beta - mean * scale


class NormGrads(NamedTuple):
    """The gradients of a norm's input (..., C), and of its two parameters (C,)."""

    x: Array
    gamma: Array
    beta: Array


def per_channel(x: Array) -> Array:
    """The values as (count, C): a column for each channel."""
    return x.reshape(-1, x.shape[-1])


@replaceable
def channel_moments(x: Array) -> Array:
    """Each channel's sum and sum of squares, as (2, C). They are float64, because the variance is their difference."""
    values = per_channel(x)
    moments = array_module(x).zeros((2, x.shape[-1]), np.float64)
    sums, sums_of_squares = moments
    for part in chunks(values):
        precise = values[part].astype(np.float64)
        sums += precise.sum(0)
        sums_of_squares += (precise * precise).sum(0)
    return moments


@replaceable
def norm_stats(gamma: Array, beta: Array, running: Running, moments: Array | None, count: int) -> NormStats:
    """The stats from the moments of `count` values, which also update `running`. With no moments, from `running`."""
    xp = array_module(gamma)
    if moments is None:
        mean = running.mean
        var = running.var
    else:
        sums, sums_of_squares = moments
        mean = sums / count
        var = xp.maximum(sums_of_squares / count - mean * mean, 0)
        if running.mean is not None:
            unbiased_var = var * count / max(count - 1, 1)
            running.mean[...] += running.momentum * (mean - running.mean)
            running.var[...] += running.momentum * (unbiased_var - running.var)
    rstd = 1 / xp.sqrt(var + running.eps)
    scale = gamma * rstd
    shift = beta - mean * scale
    dtype = sum_dtype(gamma)
    return NormStats(mean.astype(dtype), rstd.astype(dtype), scale.astype(dtype), shift.astype(dtype))


@replaceable
def scale_and_shift(x: Array, stats: NormStats) -> Array:
    """The norm's output, in x's shape and dtype."""
    out = x * stats.scale
    out += stats.shift
    return out.astype(x.dtype, copy=False)


@replaceable
def norm_grad(x: Array, stats: NormStats, grad: Array, batch_statistics: bool) -> NormGrads:
    """The gradients of x, gamma and beta. `batch_statistics` says that the mean and the variance were x's own."""
    xp = array_module(x)
    values = per_channel(x)
    grads = per_channel(grad).astype(stats.scale.dtype, copy=False)

    beta_grad = xp.zeros_like(stats.scale)
    gamma_grad = xp.zeros_like(stats.scale)
    for part in chunks(values):
        normalized = (values[part] - stats.mean) * stats.rstd
        beta_grad += grads[part].sum(0)
        gamma_grad += (grads[part] * normalized).sum(0)

    x_grad = xp.empty(values.shape, x.dtype)
    for part in chunks(values):
        if batch_statistics:  # each value also moved the mean and the variance, and so every other output
            normalized = (values[part] - stats.mean) * stats.rstd
            x_grad[part] = stats.scale * (grads[part] - (beta_grad + normalized * gamma_grad) / len(values))
        else:
            x_grad[part] = stats.scale * grads[part]
    return NormGrads(x_grad.reshape(x.shape), gamma_grad, beta_grad)


def check_channels(channels: int, *arrays: Array | None) -> None:
    """Refuses a parameter or a statistic that is not (channels,). Broadcasting might otherwise accept it."""
    for array in arrays:
        if array is not None and array.shape != (channels,):
            raise ValueError(f"there are {channels} channels, but the norm or bias has shape {array.shape}")


class BatchNorm(Function):
    def forward(self, x: Array, gamma: Array, beta: Array, running: Running) -> Array:
        require_floating(x, "batch norm")
        check_channels(x.shape[-1], gamma, beta, running.mean, running.var)
        moments = channel_moments(x) if running.training else None
        count = x.size // x.shape[-1]
        self.x = x
        self.stats = norm_stats(gamma.astype(sum_dtype(x), copy=False), beta, running, moments, count)
        self.batch_statistics = running.training
        return scale_and_shift(x, self.stats)

    def backward(self, grad: Array) -> NormGrads:
        return norm_grad(self.x, self.stats, grad, self.batch_statistics)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | Array,
    running_var: Tensor | Array,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """x (..., C) with each channel normalized. The others are (C,). In training, the running ones may be None."""
    if running_mean is None and not training:
        raise ValueError("batch_norm needs running statistics unless training=True")
    xp = array_module(x.data)
    gamma = xp.ones(x.shape[-1], sum_dtype(x.data)) if weight is None else weight
    beta = xp.zeros(x.shape[-1], sum_dtype(x.data)) if bias is None else bias
    running = Running(unwrap(running_mean), unwrap(running_var), training, momentum, eps)
    return BatchNorm.apply(x, gamma, beta, running)
