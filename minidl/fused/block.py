"""The fused block: convolution, batch norm or bias, activation, then a max pool and a residual, as one Function.

For backward it keeps only its input and the convolution's output, where the separate ops would keep four arrays.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from minidl.devices import Array, array_module, sum_dtype
from minidl.dispatch import fast_paths_enabled, replaceable
from minidl.fused.conv import AccumulatingConvolution
from minidl.fused.epilogue import (
    Epilogue,
    SavedNorm,
    accumulate_epilogue_grad,
    apply_epilogue,
    norm_grad_sums,
    normalize_batch,
)
from minidl.ops.activation import Activation, activate, as_activation
from minidl.ops.conv import conv2d, conv_window, convolve, convolve_input_grad
from minidl.ops.norm import BatchNorm, NormStats, Running, channel_moments, check_channels, norm_stats
from minidl.ops.pool import max_pool2d
from minidl.ops.window import Padding, Pair, Window
from minidl.precision import autocast_weight
from minidl.tensor import Tensor, needs_grad, unwrap

Value = TypeVar("Value")


class WeightCache:
    """Where a back end keeps what it derives from a folded block's weights: packed, transformed or rounded copies."""

    # How often any cache has dropped entries. A CUDA graph that was captured before may read their memory.
    generation = 0

    def __init__(self, lasting: bool = True) -> None:
        self.lasting = lasting
        self.entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """The result of `compute()`, which a lasting cache runs once for each key."""
        if not self.lasting:
            return compute()
        if key not in self.entries:
            self.entries.setdefault(key, compute())  # of two threads that get here, both use the first one's
        value: Value = self.entries[key]
        return value

    def clear(self) -> None:
        if self.entries:
            self.entries = {}
            WeightCache.generation += 1

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, because entries may hold the addresses of the original's arrays."""
        return WeightCache, (self.lasting,)


NO_CACHE = WeightCache(lasting=False)  # for weights that may change before the next call


def conv_block(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    gamma: Tensor | None = None,
    running: Running | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    groups: int = 1,
    activation: str | Activation = "leaky",
    pool: bool = False,
    shortcut: Tensor | None = None,
    out: Array | None = None,
    cache: WeightCache = NO_CACHE,
) -> Tensor:
    """pool(activation(norm(conv(x)) + bias)) + shortcut, as (N, rows, cols, F), or with half the sides after a pool.

    The norm needs `gamma` and `running`, and then `bias` is its beta. `shortcut` is the residual. A kernel may
    write the result to the first F channels of `out`, such as its place in a concatenation, and spoil any others.
    """
    activation = as_activation(activation)
    window = conv_window(unwrap(x), unwrap(weight), stride, padding, groups)
    check_block(len(x), window, weight.shape[-1], bias, gamma, running, pool, shortcut)

    if not fast_paths_enabled():
        if running is None:
            z = conv2d(x, weight, bias, stride, padding, groups)
        else:
            z = BatchNorm.apply(conv2d(x, weight, None, stride, padding, groups), gamma, bias, running)
        return pool_and_add(activate(z, activation), pool, shortcut)

    if pool and not (activation.monotonic and window.rows % 2 == window.cols % 2 == 0):  # no epilogue can do this pool
        unpooled = fused_block(x, weight, window, groups, gamma, bias, None, running, Epilogue(activation), cache)
        return pool_and_add(unpooled, pool, shortcut)
    epilogue = Epilogue(activation, pool, out)
    return fused_block(x, weight, window, groups, gamma, bias, shortcut, running, epilogue, cache)


def pool_and_add(out: Tensor, pool: bool, residual: Tensor | None) -> Tensor:
    """The end of a block as separate ops."""
    if pool:
        out = max_pool2d(out, size=2)
    return out if residual is None else out + residual


def check_block(
    batch: int,
    window: Window,
    filters: int,
    bias: Tensor,
    gamma: Tensor | None,
    running: Running | None,
    pool: bool,
    residual: Tensor | None,
) -> None:
    """Refuses parts that don't fit together. Kernels take their shapes on trust."""
    if (gamma is None) != (running is None):
        raise ValueError("a block with batch norm needs both gamma and running")
    check_channels(filters, bias)
    if running is not None:
        check_channels(filters, gamma, running.mean, running.var)
    if residual is not None:
        shrink = 2 if pool else 1
        shape = (batch, window.rows // shrink, window.cols // shrink, filters)
        if residual.shape != shape:
            raise ValueError(f"the shortcut has shape {residual.shape}, but the block's output has {shape}")


def fused_block(
    x: Tensor,
    weight: Tensor,
    window: Window,
    groups: int,
    gamma: Tensor | None,
    beta: Tensor,
    residual: Tensor | None,
    running: Running | None,
    epilogue: Epilogue,
    cache: WeightCache,
) -> Tensor:
    """The block's output: from Block where anything needs the convolution's own, and else from a single kernel."""
    uses_batch_statistics = running is not None and running.training
    if uses_batch_statistics or any(map(needs_grad, (x, weight, gamma, beta, residual))):
        return Block.apply(x, weight, window, groups, gamma, beta, residual, running, epilogue)
    images = unwrap(x)
    kernel = cache.get(("autocast", images.dtype), lambda: autocast_weight(images, unwrap(weight)))
    stats = cache.get(("stats", images.dtype), lambda: block_stats(images, unwrap(gamma), unwrap(beta), running))
    return Tensor(convolve_with_epilogue(images, kernel, window, groups, stats, epilogue, unwrap(residual), cache))


class SummedGrad(NamedTuple):
    """A gradient of a block's output, with its `norm_grad_sums`."""

    grad: Array
    sums: Array


class Block(AccumulatingConvolution):
    """Its input is often another Block's output. Then its input gradient also takes the sums for that one's norm."""

    saved_norm: SavedNorm | None = None
    summed: SummedGrad | None = None  # left by a later Block

    def forward(  # type: ignore[override]
        self,
        x: Array,
        weight: Array,
        window: Window,
        groups: int,
        gamma: Array | None,
        beta: Array,
        residual: Array | None,
        running: Running | None,
        epilogue: Epilogue,
    ) -> Array:
        self.save_operands(x, weight, window, groups)
        self.epilogue = epilogue
        self.batch_statistics = running is not None and running.training
        if running is not None and running.training:
            self.y, moments = convolve_with_moments(x, self.weight, window, groups)
            out, self.stats, self.saved_norm = normalize_batch(
                self.y, moments, gamma, beta, running, epilogue, residual
            )
            return out
        self.y = convolve(x, self.weight, window, groups)
        self.stats = block_stats(x, gamma, beta, running)
        return apply_epilogue(self.y, self.stats, epilogue, residual)

    def backward(self, grad: Array) -> tuple[Array, ...]:
        gamma_total = self.leaf_grad(position=4)
        beta_total = self.leaf_grad(position=5)
        # If another user of the output has added to the gradient since, the sums are of a part of it.
        sums = self.summed.sums if self.summed and self.summed.grad is grad else None
        grads = accumulate_epilogue_grad(
            self.y, self.stats, self.epilogue, grad, self.batch_statistics, gamma_total, beta_total, sums
        )
        self.y = None  # before the convolution's gradients need memory
        self.saved_norm = None
        x_grad, weight_grad = super().backward(grads.x)
        gamma_grad = grads.gamma if gamma_total is None else None
        beta_grad = grads.beta if beta_total is None else None
        residual_grad = grad
        return x_grad, weight_grad, None, None, gamma_grad, beta_grad, residual_grad  # none for window and groups

    def input_grad(self, grad: Array, addend: Array | None = None) -> Array | None:
        earlier = self.input_node and self.input_node.function
        if not isinstance(earlier, Block) or earlier.saved_norm is None:
            return super().input_grad(grad)
        operands = (grad, self.weight, self.window, self.groups, self.take_input_grad(), earlier.saved_norm)
        earlier.summed = SummedGrad(*convolve_input_grad_with_sums(*operands))
        return earlier.summed.grad


def block_stats(x: Array, gamma: Array, beta: Array, running: Running | None) -> NormStats:
    """The stats of a block's norm at inference, as precise as x. A bias alone is a norm with mean 0 and scale 1."""
    if running is not None:
        return norm_stats(gamma.astype(sum_dtype(x), copy=False), beta, running, None, 0)
    xp = array_module(beta)
    shift = beta.astype(sum_dtype(x))
    ones = xp.ones_like(shift)
    return NormStats(mean=xp.zeros_like(shift), rstd=ones, scale=ones, shift=shift)


@replaceable
def convolve_with_moments(x: Array, weight: Array, window: Window, groups: int) -> tuple[Array, Array]:
    """The convolution (N, rows, cols, F) and its moments (2, F). A kernel sums them as the output appears."""
    y = convolve(x, weight, window, groups)
    return y, channel_moments(y)


@replaceable
def convolve_input_grad_with_sums(
    grad: Array, weight: Array, window: Window, groups: int, addend: Array | None, earlier: SavedNorm
) -> tuple[Array, Array]:
    """The gradient (N, H, W, C) of the images, and its sums (2, C) for the norm of the block that made them."""
    x_grad = convolve_input_grad(grad, weight, window, groups, addend)
    return x_grad, norm_grad_sums(x_grad, earlier)


@replaceable
def convolve_with_epilogue(
    x: Array,
    weight: Array,
    window: Window,
    groups: int,
    stats: NormStats,
    epilogue: Epilogue,
    residual: Array | None,
    cache: WeightCache,
) -> Array:
    """The whole block's output, at inference. Nothing needs the convolution's own, so a kernel does not store it."""
    y = convolve(x, weight, window, groups)
    return apply_epilogue(y, stats, epilogue, residual)
