"""A convolution's epilogue: out = pool(activation(y * scale + shift)) + residual.

The separate ops would each read and write the whole array. A kernel does it all while a value is in a register.
"""

from typing import NamedTuple

import numpy as np

from minidl.chunks import in_chunks
from minidl.devices import Array, array_module, sum_dtype
from minidl.dispatch import replaceable
from minidl.ops.activation import Activation, activation_grad, apply_activation
from minidl.ops.norm import NormGrads, NormStats, Running, norm_grad, norm_stats, per_channel, scale_and_shift
from minidl.ops.pool import window_max, window_max_grad
from minidl.ops.window import Window


class Epilogue(NamedTuple):
    """What follows the norm. `pool` is a 2x2 max pool of stride 2, and needs even sides and a monotonic activation."""

    activation: Activation = Activation()
    pool: bool = False
    out: Array | None = None  # a kernel may write the result to the first channels of this, and anything to the rest


@replaceable
def apply_epilogue(y: Array, stats: NormStats, epilogue: Epilogue, residual: Array | None) -> Array:
    """The block's output for the convolution's output y (N, rows, cols, F). With a pool, its sides are halved."""
    strips = as_strips(y, 2 if epilogue.pool else 1)
    residual_strips = None if residual is None else as_strips(residual, 1)
    out = finish_strips(strips, residual_strips, stats, epilogue)
    return out.reshape(len(y), len(out) // max(len(y), 1), *out.shape[2:])


@replaceable
def epilogue_grad(y: Array, stats: NormStats, epilogue: Epilogue, grad: Array, batch_statistics: bool) -> NormGrads:
    """The gradients of y (N, rows, cols, F), gamma (F,) and beta (F,), for the gradient of the block's output."""
    strips = as_strips(y, 2 if epilogue.pool else 1)
    z_grad = norm_output_grad(strips, as_strips(grad, 1), stats, epilogue)
    return norm_grad.reference(y, stats, z_grad.reshape(y.shape), batch_statistics)


def as_strips(images: Array, height: int) -> Array:
    """The images cut into many (N * rows / height, height, cols, F), so that a chunk of them stays in the cache."""
    return images.reshape(-1, height, *images.shape[2:])


@in_chunks(2)
def finish_strips(y: Array, residual: Array | None, stats: NormStats, epilogue: Epilogue) -> Array:
    z = scale_and_shift.reference(y.astype(stats.scale.dtype, copy=False), stats)
    if epilogue.pool:  # before the activation, which then has a quarter of the work
        z = window_max(z, Window.over(y.shape, size=2, stride=2))
    out = apply_activation(z, epilogue.activation)
    if residual is not None:
        out = out + residual
    return out.astype(y.dtype, copy=False)


@in_chunks(2)
def norm_output_grad(y: Array, grad: Array, stats: NormStats, epilogue: Epilogue) -> Array:
    """The gradient of z = y * scale + shift. z is computed again, which is cheaper than keeping it."""
    z = scale_and_shift.reference(y.astype(stats.scale.dtype, copy=False), stats)
    grad = grad.astype(z.dtype, copy=False)
    if epilogue.pool:
        grad = window_max_grad(z, grad, Window.over(y.shape, size=2, stride=2))
    return activation_grad(z, grad, epilogue.activation)


# Steps that a GPU runs together with their neighbours, with fewer launches and passes over memory than apart.


class SavedNorm(NamedTuple):
    """All that `norm_grad_sums` needs of a block."""

    y: Array  # the norm's input, in the shape of the block's output: after a pool, the value that won each window
    stats: NormStats
    activation: Activation


class Normalized(NamedTuple):
    out: Array
    stats: NormStats
    saved_norm: SavedNorm | None = None  # from a back end that takes the sums apart from the rest of the gradient


@replaceable
def normalize_batch(
    y: Array, moments: Array, gamma: Array, beta: Array, running: Running, epilogue: Epilogue, residual: Array | None
) -> Normalized:
    """The block's output in training, and the batch's own stats, which come from the moments (2, F) of y."""
    count = y.size // y.shape[-1]
    stats = norm_stats(gamma.astype(sum_dtype(y), copy=False), beta, running, moments, count)
    return Normalized(apply_epilogue(y, stats, epilogue, residual), stats)


@replaceable
def norm_grad_sums(grad: Array, norm: SavedNorm) -> Array:
    """The sums (2, F) over all pixels that the norm's gradient needs: of z's gradient, and of that times y - mean."""
    z_grad = per_channel(norm_output_grad(norm.y, grad, norm.stats, Epilogue(norm.activation))).astype(np.float64)
    centred = per_channel(norm.y).astype(np.float64) - norm.stats.mean
    return array_module(grad).stack([z_grad.sum(0), (z_grad * centred).sum(0)])


@replaceable
def accumulate_epilogue_grad(
    y: Array,
    stats: NormStats,
    epilogue: Epilogue,
    grad: Array,
    batch_statistics: bool,
    gamma_total: Array | None,
    beta_total: Array | None,
    sums: Array | None,
) -> NormGrads:
    """What `epilogue_grad` gives. The gradients of gamma and beta are also added to the totals (F,) that are given.

    `sums` is what `norm_grad_sums` gives, if that is known. It saves a kernel a pass.
    """
    grads = epilogue_grad(y, stats, epilogue, grad, batch_statistics)
    if gamma_total is not None:
        gamma_total += grads.gamma
    if beta_total is not None:
        beta_total += grads.beta
    return grads
