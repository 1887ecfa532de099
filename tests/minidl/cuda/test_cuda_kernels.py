"""Each of the GPU's fast paths against the reference code in float64. The simulator fills new arrays with NaN."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import minidl
from minidl import Tensor, ops, to_device
from minidl.cuda import candidates, hopper, mma, tensor_cores, widen
from minidl.cuda.arrays import contiguous, to_bfloat16
from minidl.devices import is_same_view
from minidl.fused import block
from minidl.fused.epilogue import (
    Epilogue,
    SavedNorm,
    accumulate_epilogue_grad,
    apply_epilogue,
    epilogue_grad,
    norm_grad_sums,
    normalize_batch,
)
from minidl.ops import conv, norm, pool, window
from minidl.ops.activation import FORMULAS, Activation
from minidl.ops.norm import NormStats, Running
from minidl.ops.window import Window
from minidl.optim import adam, sgd

import simulator
from helpers import assert_close, host

TOLERANCE = {"float64": 1e-12, "float32": 5e-5, "bfloat16": 8e-3}
START_UP_CHECK = tensor_cores.worst_error.__wrapped__  # the simulator turns it off


@pytest.fixture
def draw():
    """Draws arrays of values that bfloat16 holds exactly, so that every dtype starts from the same ones."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.integers(-128, 129, shape) / 64


@pytest.fixture(autouse=True)
def narrow_layers_on_chosen_kernel(monkeypatch):
    """The rule sends them to mma, but the autotuner may pick Hopper's kernel for any shape."""
    monkeypatch.setattr(candidates, "MAX_NARROW_CHANNELS", 0)
    monkeypatch.setattr(widen, "MAX_MMA_CHANNELS", 0)


def on_gpu(array, dtype="float32"):
    return to_device(np.asarray(array, np.float32), "cuda").astype(dtype)


def among_others(images, dtype):
    """The images as some channels of wider pixels, whose others are NaN."""
    wide = np.pad(images, [(0, 0), (0, 0), (0, 0), (8, 16)], constant_values=np.nan)
    return on_gpu(wide, dtype)[..., 8:-16]


def assert_neighbours_are_untouched(place):
    wide = host(place.base)
    assert np.isnan(wide[..., :8]).all() and np.isnan(wide[..., -16:]).all()


class Case(NamedTuple):
    images: tuple[int, int, int, int]
    filters: int
    size: object
    stride: object
    padding: object
    groups: int = 1

    @property
    def window(self):
        return Window.over(self.images, self.size, self.stride, self.padding)


def name_of(case):
    return str(tuple(case))


def check_convolution(draw, dtype, case):
    """All three passes, and both fused forms."""
    tolerance = TOLERANCE[dtype]
    geometry = case.window, case.groups
    x = draw(*case.images)
    weight = draw(case.window.kernel_h, case.window.kernel_w, x.shape[3] // case.groups, case.filters)
    gpu_x = among_others(x, dtype) if case.images[0] % 2 else on_gpu(x, dtype)
    gpu_weight = on_gpu(weight, dtype)

    y = conv.convolve.reference(x, weight, *geometry)
    assert_close(conv.convolve(gpu_x, gpu_weight, *geometry), y, tolerance)
    gpu_y, moments = block.convolve_with_moments(gpu_x, gpu_weight, *geometry)
    assert gpu_y.dtype == dtype
    assert_close(gpu_y, y, tolerance)
    for found, wanted in zip(moments, norm.channel_moments.reference(host(gpu_y)), strict=True):
        assert_close(found, wanted, 1e-4)

    grad = draw(*y.shape)
    gpu_grad = on_gpu(grad, dtype)
    for gpu_addend, addend in [(None, None), (gpu_x, x)]:
        x_grad = conv.convolve_input_grad.reference(grad, weight, *geometry, addend)
        assert_close(conv.convolve_input_grad(gpu_grad, gpu_weight, *geometry, gpu_addend), x_grad, tolerance)

        # The images are the output of an earlier block. Its z is never 0, where the slope would hang on rounding.
        earlier = SavedNorm(draw(*x.shape), NormStats(*draw(4, x.shape[3])), Activation("leaky"))
        earlier.stats.shift[...] += 2**-14
        gpu_earlier = SavedNorm(on_gpu(earlier.y, dtype), NormStats(*map(on_gpu, earlier.stats)), earlier.activation)
        found, sums = block.convolve_input_grad_with_sums(gpu_grad, gpu_weight, *geometry, gpu_addend, gpu_earlier)
        assert_close(found, x_grad, tolerance)
        assert_close(sums, norm_grad_sums.reference(host(found), earlier), 1e-4)
    total = draw(*weight.shape)
    gpu_total = on_gpu(total)
    conv.add_weight_grad.reference(x, grad, total, *geometry)
    conv.add_weight_grad(gpu_x, gpu_grad, gpu_total, *geometry)
    assert_close(gpu_total, total, TOLERANCE["float32"])

    stats = NormStats(*draw(4, case.filters) / 8)
    gpu_stats = NormStats(*map(on_gpu, stats))
    endings = [(Epilogue(Activation("leaky")), draw(*y.shape))]
    if case.window.rows % 2 == case.window.cols % 2 == 0:
        pooled = Epilogue(Activation("leaky"), pool=True)
        endings += [(pooled, None), (pooled, draw(*y[:, ::2, ::2].shape))]
    cache = block.WeightCache()
    for epilogue, residual in endings:
        wanted = apply_epilogue.reference(y, stats, epilogue, residual)
        gpu_residual = None if residual is None else among_others(residual, dtype)
        place = among_others(np.zeros_like(wanted), dtype)
        for ending in (epilogue, epilogue._replace(out=place)):
            out = block.convolve_with_epilogue(gpu_x, gpu_weight, *geometry, gpu_stats, ending, gpu_residual, cache)
            assert_close(out, wanted, 2 * tolerance)
        assert_neighbours_are_untouched(place)


ODD_CONVOLUTIONS = [
    Case((2, 13, 11, 16), 24, 3, 1, 1),
    Case((3, 9, 10, 72), 136, 1, 1, 0),
    Case((2, 15, 8, 8), 16, 3, 2, 1),
    Case((1, 20, 16, 3), 16, 7, 2, 3),  # a stem
    Case((2, 5, 6, 24), 21, 1, 1, 0),  # a head
    Case((5, 1, 1, 1032), 30, 1, 1, 0),  # a linear layer, with split-K
    Case((1, 4, 6, 128), 24, 3, 1, 1),  # split-K before a pool
    Case((3, 12, 18, 40), 76, 3, 1, 1),  # a pool over several tiles
    Case((2, 7, 11, 3), 8, 3, 2, 1),  # a pool after im2col
    Case((2, 7, 8, 8), 8, 1, 2, 0),  # a kernel smaller than its stride
    Case((3, 1, 9, 8), 8, 3, 2, 1),  # a side of one pixel
    Case((1, 9, 9, 8), 8, (2, 3), (1, 3), (0, 4)),
    Case((1, 11, 10, 8), 8, 4, 3, ((0, 1), (2, 0))),
]
GROUPED_CONVOLUTIONS = [
    Case((2, 9, 12, 24), 24, 3, 1, 1, groups=24),
    Case((2, 9, 7, 5), 5, 5, 2, 2, groups=5),
    Case((2, 6, 6, 8), 12, 3, 1, 1, groups=2),
]
LARGE_CONVOLUTIONS = [
    Case((3, 50, 46, 32), 40, 3, 1, 1),
    Case((5, 13, 13, 136), 440, 3, 1, 1),
    Case((2, 28, 24, 64), 64, 3, 1, 0),
    Case((2, 96, 80, 3), 16, 3, 1, 1),
    Case((2, 70, 60, 16), 32, 3, 1, 1),
    Case((3, 41, 40, 32), 64, 3, 2, 1),
    Case((4, 1, 1, 3000), 700, 1, 1, 0),
    Case((1, 14, 18, 128), 136, 3, 1, 1),  # split-K on several tiles
    Case((1, 13, 13, 256), 512, 3, 1, 1),
    Case((2, 26, 27, 160), 576, 3, 2, 1),
    Case((1, 33, 31, 64), 96, 3, 1, 4),
    Case((2, 60, 62, 96), 96, 3, 1, 1, groups=96),
    Case((2, 60, 62, 96), 96, 3, 2, 1, groups=96),
    Case((8, 52, 52, 128), 512, 3, 1, 1),
]
# With the pixels that count as one, on each kernel, and whether they are copied into strips.
WIDENED_CONVOLUTIONS = {
    Case((2, 6, 32, 3), 16, 3, 1, 1): {hopper: (16, True), mma: (8, True)},
    Case((1, 8, 16, 3), 32, 3, 2, 1): {hopper: (8, True), mma: (2, True)},
    Case((2, 12, 31, 3), 64, 7, 2, 3): {hopper: (8, True), mma: (2, True)},
    Case((2, 6, 12, 16), 32, 3, 1, 1): {hopper: (4, False), mma: None},
    Case((1, 7, 12, 32), 64, 3, 2, 1): {hopper: (2, False), mma: None},
    Case((1, 4, 8, 8), 6, (2, 5), 1, ((0, 1), (3, 1))): {hopper: (8, False), mma: (4, False)},
    Case((2, 4, 8, 16), 16, 1, 1, 0): {hopper: (4, False), mma: (2, False)},
}


@pytest.mark.parametrize("case", ODD_CONVOLUTIONS + GROUPED_CONVOLUTIONS, ids=name_of)
def test_float32_convolution(gpu, draw, case):
    check_convolution(draw, "float32", case)


@pytest.mark.parametrize("case", ODD_CONVOLUTIONS, ids=name_of)
def test_tensor_core_convolution(tensor_core_gpu, draw, case):
    check_convolution(draw, "bfloat16", case)


@pytest.mark.parametrize("case", WIDENED_CONVOLUTIONS, ids=name_of)
def test_narrow_layers_on_wide_pixels(tensor_core_gpu, draw, case):
    wide = widen.cheapest(tensor_cores.chosen(), case.window, case.images[3], case.filters, with_strips=True)
    assert (wide and (wide.group, bool(wide.strips))) == WIDENED_CONVOLUTIONS[case][tensor_cores.chosen()]
    check_convolution(draw, "bfloat16", case)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("tensor_core_gpu", ["mma", "hopper"], indirect=True)
def test_random_tensor_core_convolution(tensor_core_gpu, draw, seed):
    """Output sides are even, so that there is a pool, and often multiples of 8, so that narrow layers are widened."""
    rng = np.random.default_rng(seed)
    size = rng.choice([1, 2, 3, 5], 2)
    stride = rng.choice([1, 1, 2, 3, 5], 2)
    padding = rng.integers(size)
    positions = rng.choice([2, 6, 8, 16], 2)
    sides = np.maximum((positions - 1) * stride + size - 2 * padding + rng.integers(stride), 1)
    channels, filters = rng.choice([1, 3, 8, 16, 20, 32, 64, 136], 2).tolist()
    images = (int(rng.integers(1, 4)), *sides.tolist(), channels)
    window_arguments = (tuple(values.tolist()) for values in (size, stride, padding))
    check_convolution(draw, "bfloat16", Case(images, filters, *window_arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("tensor_core_gpu", ["mma"], indirect=True)
@pytest.mark.parametrize("tile", mma.OTHER_TILES, ids=lambda tile: "x".join(map(str, tile[:4])))
def test_odd_convolutions_on_autotuned_tiles(tensor_core_gpu, draw, monkeypatch, tile):
    waves = itertools.cycle([0, 1, 1])

    def choose_tile(kernels, gemm):
        fits = tile.n >= 64 or gemm.geometry.out_channels <= tile.n
        return candidates.Candidate(mma, tile if fits else mma.choose_tile(gemm), next(waves))

    monkeypatch.setattr(tensor_cores, "choose_by_rule", choose_tile)
    for case in (Case((1, 4, 6, 128), 24, 3, 1, 1), Case((2, 6, 32, 3), 16, 3, 1, 1), Case((3, 9, 9, 24), 21, 3, 2, 1)):
        check_convolution(draw, "bfloat16", case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE_CONVOLUTIONS, ids=name_of)
@pytest.mark.parametrize("tensor_core_gpu", ["mma", "hopper"], indirect=True)
def test_large_tensor_core_convolution(tensor_core_gpu, draw, case):
    check_convolution(draw, "bfloat16", case)


@pytest.mark.parametrize("case", GROUPED_CONVOLUTIONS, ids=name_of)
def test_bfloat16_grouped_convolution(gpu, draw, case):
    check_convolution(draw, "bfloat16", case)


def test_every_tile_passes_the_start_up_check(tensor_core_gpu):
    assert START_UP_CHECK(tensor_cores.chosen()) < 0.005


def test_a_kernel_that_fails_its_check_is_not_used(simulator_works, monkeypatch):
    with simulator.simulated_gpu(monkeypatch, 90), monkeypatch.context() as patch:
        patch.setattr(tensor_cores, "worst_error", lambda kernel: np.nan if kernel is hopper else 0)
        with pytest.warns(UserWarning, match="hopper convolution failed its check"):
            assert tensor_cores.chosen() is mma


def check_norm(draw, dtype, shape, epilogue):
    """The statistics, the output and the gradients, in training and at inference."""
    batch, rows, cols, channels = shape
    out_shape = (batch, rows // 2, cols // 2, channels) if epilogue.pool else shape
    # Distinct within each pool: at a tie, more than one gradient is right.
    place_in_pool = np.add.outer(np.arange(rows) % 2 * 2, np.arange(cols) % 2)[..., None]
    y = (np.floor(draw(*shape) * 16) * 4 + place_in_pool) / 64
    grad = draw(*out_shape)
    residual = draw(*out_shape)
    gamma = draw(channels) * 2 + 1 / 128
    beta = draw(channels) + 1 / 128  # at 0, a value that equals the mean would be on the kink, with two gradients
    running = Running(mean=draw(channels), var=draw(channels) ** 2 + 1, training=True)
    gpu_running = Running(on_gpu(running.mean), on_gpu(running.var), training=True)
    gpu_y = on_gpu(y, dtype)
    count = batch * rows * cols

    for training in (True, False):
        moments = norm.channel_moments.reference(y) if training else None
        gpu_moments = norm.channel_moments(gpu_y) if training else None
        stats = norm.norm_stats.reference(gamma, beta, running, moments, count)
        gpu_stats = norm.norm_stats(on_gpu(gamma), on_gpu(beta), gpu_running, gpu_moments, count)
        for found, wanted in zip(gpu_stats, stats, strict=True):
            assert_close(found, wanted, 1e-5)
        assert_close(gpu_running.mean, running.mean, 1e-5)
        assert_close(gpu_running.var, running.var, 1e-5)

        out = apply_epilogue(gpu_y, gpu_stats, epilogue, on_gpu(residual, dtype))
        assert_close(out, apply_epilogue.reference(y, stats, epilogue, residual), TOLERANCE[dtype])
        gpu_grads = epilogue_grad(gpu_y, gpu_stats, epilogue, on_gpu(grad, dtype), training)
        grads = epilogue_grad.reference(y, stats, epilogue, grad, training)
        assert_close(gpu_grads.x, grads.x, TOLERANCE[dtype])
        assert_close(gpu_grads.gamma, grads.gamma, 1e-4)
        assert_close(gpu_grads.beta, grads.beta, 1e-4)

    # The same steps in pairs, as a block takes them in training.
    norm_arguments = (norm.channel_moments.reference(y), gamma, beta, running)
    gpu_norm_arguments = (norm.channel_moments(gpu_y), on_gpu(gamma), on_gpu(beta), gpu_running)
    out, stats, _ = normalize_batch.reference(y, *norm_arguments, epilogue, residual)
    gpu_out, gpu_stats, saved_norm = normalize_batch(gpu_y, *gpu_norm_arguments, epilogue, on_gpu(residual, dtype))
    assert_close(gpu_out, out, TOLERANCE[dtype])
    for found, wanted in zip(
        [*gpu_stats, gpu_running.mean, gpu_running.var], [*stats, running.mean, running.var], strict=True
    ):
        assert_close(found, wanted, 1e-5)
    totals = draw(2, channels)
    wanted_totals = totals.copy()
    grads = accumulate_epilogue_grad.reference(y, stats, epilogue, grad, True, *wanted_totals, None)
    gpu_grad = among_others(grad, dtype)
    for sums in (None, norm_grad_sums(gpu_grad, saved_norm)):
        gpu_totals = on_gpu(totals)
        gpu_grads = accumulate_epilogue_grad(gpu_y, gpu_stats, epilogue, gpu_grad, True, *gpu_totals, sums)
        assert_close(gpu_grads.x, grads.x, TOLERANCE[dtype])
        assert_close(gpu_totals, wanted_totals, 1e-4)

    place = among_others(np.zeros(out_shape), dtype)
    found = apply_epilogue(gpu_y, gpu_stats, epilogue._replace(out=place), among_others(residual, dtype))
    assert_close(found, out, TOLERANCE[dtype])
    assert is_same_view(found, place) == (channels % 8 == 0)
    assert_neighbours_are_untouched(place)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("shape", [(3, 10, 14, 24), (2, 4, 6, 75), (1, 2, 4, 2600), (2, 70, 66, 16)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_norm(gpu, draw, dtype, shape, pooled):
    check_norm(draw, dtype, shape, Epilogue(Activation("leaky"), pooled))


@pytest.mark.parametrize("activation", FORMULAS)
def test_norm_with_each_activation(gpu, draw, activation):
    check_norm(draw, "float32", (2, 6, 6, 8), Epilogue(Activation(activation)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (2, 1, ((0, 1), (0, 1))), (5, 1, 2), (2, 3, 0)])
@pytest.mark.parametrize("channels", [3, 16])
def test_windows(gpu, draw, dtype, size, stride, padding, channels):
    tolerance = TOLERANCE[dtype]
    x = np.floor(draw(2, 9, 8, channels))  # with ties
    w = Window.over(x.shape, size, stride, padding)
    grad = draw(2, w.rows, w.cols, channels)
    patches = draw(2, w.rows, w.cols, size * size, channels)
    gpu_x = among_others(x, dtype)
    assert_close(window.im2col(gpu_x, w), window.im2col.reference(x, w), 0)
    assert_close(window.col2im(on_gpu(patches, dtype), w), window.col2im.reference(patches, w), tolerance)
    assert_close(pool.window_max(gpu_x, w), pool.window_max.reference(x, w), 0)
    x_grad = pool.window_max_grad.reference(x, grad, w)
    assert_close(pool.window_max_grad(gpu_x, on_gpu(grad, dtype), w), x_grad, tolerance)
    assert_close(pool.window_sum(gpu_x, w), pool.window_sum.reference(x, w), tolerance)
    upsampled = ops.upsample(Tensor(x), size)
    place = among_others(np.zeros(upsampled.shape), dtype)
    for out in (None, place):
        assert_close(ops.upsample(Tensor(gpu_x), size, out=out), upsampled, 0)
    assert_neighbours_are_untouched(place)


@pytest.mark.parametrize("channels", [(8, 16), (4, 4), (3, 8), (8, 5)])
def test_channels_are_joined_and_split_exactly(gpu, draw, channels):
    first, second = (draw(2, 3, 5, count) for count in channels)
    joined = ops.concat([Tensor(on_gpu(first, "bfloat16")), Tensor(on_gpu(second, "bfloat16"))]).data
    assert_close(joined, np.concatenate([first, second], 3), 0)
    assert_close(contiguous(joined[..., first.shape[3] :]), second, 0)


@pytest.mark.parametrize("count", [256, 255])
def test_pixels_become_bfloat16_on_tensor_cores(tensor_core_gpu, count):
    scaled = minidl.scale_pixels(to_device(np.arange(count, dtype=np.uint8), tensor_core_gpu))
    assert scaled.dtype == "bfloat16"
    assert_close(scaled, np.arange(count) / 255, 2**-8)


def test_rounding_to_bfloat16_keeps_nans_and_infinities_and_breaks_ties_to_even(gpu):
    """Before Ampere, this is done in integer arithmetic, where a NaN's bits can carry."""
    nans = [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7FC00000]
    others = [0x7F800000, 0xFF800000, 0x7F7FFFFF, 0x80000000, 0x3F808000, 0x3F818000, 0x3F808001, 0x3F807FFF]
    values = np.array(nans + others + nans, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        wanted = values.astype("bfloat16").astype(np.float32)
    found = to_device(to_bfloat16(to_device(values, gpu)).astype(np.float32), "cpu")
    assert np.array_equal(found, wanted, equal_nan=True)


def test_older_gpus_stay_in_float32(old_gpu, draw):
    assert minidl.scale_pixels(to_device(np.zeros(8, np.uint8), old_gpu)).dtype == np.float32
    check_convolution(draw, "bfloat16", ODD_CONVOLUTIONS[0])


def check_update(update, buffers, scalars, rule):
    gpu_buffers = [on_gpu(buffer) for buffer in buffers]
    before = buffers[0].copy()
    update(*gpu_buffers, *(to_device(np.array(scalar), "cuda") for scalar in scalars), rule)
    update.reference(*buffers, *map(np.array, scalars), rule)
    assert_close(host(gpu_buffers[0]) - before, buffers[0] - before, 1e-5)
    for found, wanted in zip(gpu_buffers, buffers, strict=True):
        assert_close(found, wanted, 1e-6)


@pytest.mark.parametrize("steps", [1, 7, 10**7])
@pytest.mark.parametrize(
    "rule",
    [
        adam.AdamRule(0.9, 0.9999, 1e-8, 0, 0.05, True),
        adam.AdamRule(0, 0.9, 0.1, 0.1, 0, False),
        adam.AdamRule(0.9, 0.99, 1e-8, 0.1, 0.05, True, cautious=True),
    ],
)
def test_adam(gpu, draw, rule, steps):
    buffers = [draw(1032), draw(1032), draw(1032), draw(1032) ** 2 / 64]
    check_update(adam.adam_update, buffers, [np.float32(0.25), np.float32(0.5), np.int64(steps)], rule)


@pytest.mark.parametrize("rule", [sgd.SGDRule(0.9, 0.1, True, True), sgd.SGDRule(0.5, 0, False, False)])
def test_sgd(gpu, draw, rule):
    check_update(sgd.sgd_update, [draw(1032), draw(1032), draw(1032)], [np.float32(0.25), np.float32(0.5)], rule)
