"""Every CPU kernel against the definitions in float64: for each lane count, at odd sizes, between guard values."""

import math

import numpy as np
import pytest

import minidl
from minidl.cpu import conv as cpu_conv
from minidl.cpu import memory, plans, targets, threads
from minidl.fused import block
from minidl.fused.epilogue import Epilogue, apply_epilogue, epilogue_grad
from minidl.ops import activation, conv, norm, pool, shape
from minidl.ops.activation import Activation
from minidl.ops.norm import NormStats
from minidl.ops.window import Window
from minidl.optim import adam, average, optimizer, sgd

from helpers import assert_close

pytest.importorskip("numba")

GUARD = 256  # floats on each side
MARK = np.float32(-12345.678)
ACTIVATIONS = ["linear", "leaky", "relu", "relu6", *minidl.cpu.norm.SMOOTH]
rng = np.random.default_rng(0)


def forget_target():
    for cached in (
        targets.target,
        minidl.cpu.compiler.load,
        plans.forward_plan,
        plans.weight_grad_plan,
        plans.depthwise_plan,
    ):
        cached.cache_clear()


@pytest.fixture(scope="module", autouse=True, params=[pytest.param("avx512", marks=pytest.mark.slow), "avx2"])
def each_target(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIDL_CPU", request.param)
        forget_target()
        yield
    forget_target()


@pytest.fixture(autouse=True)
def guarded_memory(monkeypatch):
    """Outputs and scratch start as NaN, so an unwritten value shows. Marks round them show a write that strays."""
    buffers = []

    def guarded(shape, dtype=np.float32):
        buffer = memory.aligned_empty((math.prod(shape) + 2 * GUARD,), dtype)
        buffer.fill(MARK)
        buffer[GUARD:-GUARD] = np.nan
        buffers.append(buffer)
        return buffer[GUARD:-GUARD].reshape(shape)

    def run_with_exact_scratch(team, jobs, scratch_floats, arguments):
        scratch = np.full((team.size, scratch_floats + GUARD), np.nan, np.float32)
        scratch[:, scratch_floats:] = MARK
        with monkeypatch.context() as patch:
            patch.setattr(team, "scratch_floats", scratch.shape[1])
            patch.setattr(team, "scratch_address", scratch.ctypes.data)
            run(team, jobs, scratch_floats, arguments)
        assert (scratch[:, scratch_floats:] == MARK).all()

    run = threads.Team.run
    monkeypatch.setattr(memory.POOL, "allocate", guarded)
    monkeypatch.setattr(cpu_conv, "aligned_empty", guarded)
    monkeypatch.setattr(threads.Team, "run", run_with_exact_scratch)
    monkeypatch.setattr(threads, "_chosen_count", 2)
    yield
    assert buffers
    for buffer in buffers:
        assert (buffer[:GUARD] == MARK).all() and (buffer[-GUARD:] == MARK).all()


def draw(*shape):
    """float32 between guards of NaN, so a read that strays shows too."""
    buffer = np.full(math.prod(shape) + 2 * GUARD, np.nan, np.float32)
    buffer[GUARD:-GUARD] = rng.standard_normal(math.prod(shape))
    return buffer[GUARD:-GUARD].reshape(shape)


def guarded_copy(array):
    copy = memory.empty(*array.shape)
    copy[...] = array
    return copy


def widened(value):
    if isinstance(value, NormStats):
        return NormStats(*map(widened, value))
    is_float_array = isinstance(value, np.ndarray) and value.dtype == np.float32
    return value.astype(np.float64) if is_float_array else value


def check(function, *arguments, tolerance=3e-5):
    """The kernel returns what the definition does, and leaves the arguments as the definition does."""
    assert function.choose(arguments) is not function.reference
    wide = [widened(argument) for argument in arguments]
    wanted = function.reference(*wide)
    found = function(*arguments)
    if not isinstance(wanted, tuple):
        found, wanted = [found], [wanted]
    for found_part, wanted_part in zip([*found, *arguments], [*wanted, *wide], strict=True):
        if isinstance(wanted_part, np.ndarray | np.floating):
            assert_close(found_part, wanted_part, tolerance)


def draw_stats(channels):
    return NormStats(*(draw(channels) for _ in range(4)))


def check_convolution(input_shape, filters, size, stride, padding, groups=1):
    window = Window.over(input_shape, size, stride, padding)
    batch, _, _, channels = input_shape
    x = draw(*input_shape)
    weight = draw(window.kernel_h, window.kernel_w, channels // groups, filters)
    grad = draw(batch, window.rows, window.cols, filters)
    check(conv.convolve, x, weight, window, groups)
    check(block.convolve_with_moments, x, weight, window, groups)
    check(conv.convolve_input_grad, grad, weight, window, groups, None)
    check(conv.convolve_input_grad, grad, weight, window, groups, draw(*input_shape))
    check(conv.add_weight_grad, x, grad, guarded_copy(weight), window, groups)

    operands = x, weight, window, groups, draw_stats(filters)
    cache = block.WeightCache()
    for residual in (None, draw(*grad.shape), draw(*grad.shape)):
        check(block.convolve_with_epilogue, *operands, Epilogue(Activation("leaky")), residual, cache)
    if groups == 1 and window.rows % 2 == window.cols % 2 == 0:
        residual = draw(batch, window.rows // 2, window.cols // 2, filters)
        check(block.convolve_with_epilogue, *operands, Epilogue(Activation("relu"), pool=True), residual, cache)


# input shape, filters, kernel size, stride, padding, and groups
CONVOLUTIONS = [
    ((2, 13, 11, 16), 24, 3, 1, 1),
    ((2, 18, 22, 41), 73, 3, 1, 1),
    ((5, 50, 46, 32), 16, 3, 1, 1),
    ((5, 13, 13, 136), 440, 3, 1, 1),
    ((1, 14, 14, 521), 530, 3, 1, 1),  # weights that are transformed as they are needed
    ((1, 33, 31, 64), 96, 3, 1, 4),
    ((2, 28, 24, 64), 64, 3, 1, 0),
    ((3, 9, 10, 72), 136, 1, 1, 0),
    ((2, 15, 8, 8), 16, 3, 2, 1),
    ((2, 26, 27, 160), 200, 3, 2, 1),
    ((2, 96, 80, 3), 16, 3, 1, 1),  # stems
    ((1, 20, 16, 3), 64, 7, 2, 3),
    ((2, 5, 6, 24), 21, 1, 1, 0),  # a head
    ((5, 1, 1, 1031), 30, 1, 1, 0),  # linear layers
    ((19, 1, 1, 300), 701, 1, 1, 0),
    ((2, 7, 8, 8), 8, 1, 2, 0),  # a kernel smaller than its stride
    ((3, 1, 9, 8), 8, 3, 2, 1),  # a side of one pixel
    ((1, 9, 9, 1), 1, (2, 3), (1, 3), (0, 4)),
    ((1, 11, 10, 8), 8, 4, 3, ((0, 1), (2, 0))),
    ((2, 9, 12, 24), 24, 3, 1, 1, 24),  # depthwise
    ((2, 9, 7, 5), 5, 5, 2, 2, 5),
    ((2, 60, 62, 100), 100, 3, 2, 1, 100),
]


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolution(case):
    check_convolution(*case)


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_of_random_shapes_on_any_number_of_threads(seed):
    choose = np.random.default_rng(seed)
    minidl.set_num_threads(int(choose.choice([1, 2, 3, 7])))
    size = int(choose.choice([1, 2, 3, 3, 3, 5]))
    stride = int(choose.choice([1, 1, 1, 2, 3]))
    channels, filters = choose.choice([1, 3, 16, 24, 33, 64, 96, 144], 2).tolist()
    input_shape = int(choose.integers(1, 6)), *choose.integers(size, 40, 2).tolist(), channels
    padding = tuple(map(tuple, choose.integers(0, size + 1, (2, 2)).tolist()))
    groups = int(choose.choice([1, 1, channels]))
    check_convolution(input_shape, filters if groups == 1 else channels, size, stride, padding, groups)


@pytest.mark.parametrize(
    "case", [((2, 20, 22, 32), 48, 3, 1, 1), ((2, 9, 8, 5), 32, 3, 2, 1), ((2, 9, 8, 32), 32, 3, 1, 1, 32)], ids=str
)
def test_large_outputs_go_past_the_cache(case, monkeypatch):
    monkeypatch.setattr(plans, "L3_FLOATS", 500)
    check_convolution(*case)
    y = draw(2, 6, 8, 32)
    for epilogue, grad in [(Epilogue(), y), (Epilogue(pool=True), draw(2, 3, 4, 32))]:
        check(apply_epilogue, y, draw_stats(32), epilogue, None)
        check(epilogue_grad, y, draw_stats(32), epilogue, grad, True)


def test_views_of_any_strides_are_read_rightly():
    x = draw(2, 20, 12, 40)[:, ::-2, :, 3:35]
    weight = draw(24, 32, 3, 3).transpose(2, 3, 1, 0)
    window = Window.over(x.shape, 3, 1, 1)
    check(conv.convolve, x, weight, window, 1)
    for grad in (draw(2, 10, 12, 40)[..., 5:29], np.broadcast_to(draw(1), (2, 10, 12, 24))):
        check(conv.convolve_input_grad, grad, weight, window, 1, x)
        check(conv.add_weight_grad, x, grad, guarded_copy(weight), window, 1)
        check(epilogue_grad, x[..., :24], draw_stats(24), Epilogue(Activation("leaky")), grad, True)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("sides", [(3, 10, 14, 24), (2, 4, 6, 75), (1, 2, 4, 2600), (2, 70, 66, 3)], ids=str)
def test_norm(sides, pooled):
    batch, height, width, channels = sides
    y = draw(*sides)
    y[...] = (4 * y).round() / 4  # with ties in the pool
    stats = draw_stats(channels)
    epilogue = Epilogue(Activation("leaky"), pooled)
    grad = draw(batch, height // 2, width // 2, channels) if pooled else draw(*sides)
    check(norm.channel_moments, y)
    check(apply_epilogue, y, stats, epilogue, grad)
    for batch_statistics in (True, False):
        check(epilogue_grad, y, stats, epilogue, grad, batch_statistics)


def test_a_norm_on_its_own_takes_any_number_of_axes():
    check(norm.scale_and_shift, draw(7, 19), draw_stats(19))
    check(norm.norm_grad, draw(7, 3, 19), draw_stats(19), draw(7, 3, 19), True)


def test_the_variance_survives_a_mean_far_from_zero():
    x = draw(4, 30, 30, 8) + np.float32(3000)
    identity = np.eye(8, dtype=np.float32)[None, None]
    _, fused_moments = block.convolve_with_moments(x, identity, Window.over(x.shape, 1), 1)
    for sums, squares in (fused_moments, norm.channel_moments(x)):
        assert squares / 3600 - (sums / 3600) ** 2 == pytest.approx(x.astype(float).var((0, 1, 2)), rel=1e-4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    function = Activation(name, 0.2)
    x = np.concatenate([4 * draw(3001), [0, 6, 1e-6, -1e-6, 30, -30, 200, -200]], dtype=np.float32)
    assert activation.apply_activation(x, function) == pytest.approx(
        activation.apply_activation(widened(x), function), rel=3e-6, abs=1e-12
    )
    check(activation.activation_grad, x, draw(len(x)), function, tolerance=3e-6)
    assert np.isnan(activation.apply_activation(x * np.nan, function)).all()


@pytest.mark.parametrize("name", ["relu6", "mish"])
def test_activations_in_the_epilogue(name):
    x = draw(2, 6, 6, 8)
    epilogue = Epilogue(Activation(name))
    check(apply_epilogue, x, draw_stats(8), epilogue, None)
    check(epilogue_grad, x, draw_stats(8), epilogue, draw(*x.shape), True)
    operands = x, draw(3, 3, 8, 7), Window.over(x.shape, 3), 1
    check(block.convolve_with_epilogue, *operands, draw_stats(7), epilogue, None, block.NO_CACHE)


@pytest.mark.parametrize("channels", [3, 37])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (2, 1, ((0, 1), (0, 1))), (5, 1, 2), (2, 3, 0)])
def test_pooling_and_upsampling(size, stride, padding, channels):
    x = draw(3, 19, 18, channels)
    x[...] = x.round()  # with ties
    window = Window.over(x.shape, size, stride, padding)
    check(pool.window_max, x, window, tolerance=0)
    check(pool.window_sum, x, window)
    check(pool.window_max_grad, x, draw(3, window.rows, window.cols, channels), window)
    check(pool.repeat_pixels, x, Window.over((3, 19 * size, 18 * size, channels), size, size), None, tolerance=0)


@pytest.mark.parametrize("place", range(4))
def test_nan_wins_a_max_pool(place):
    x = draw(1, 2, 2, 1)
    x.flat[place] = np.nan
    assert np.isnan(pool.window_max(x, Window.over(x.shape, 2, 2))).all()
    assert np.isnan(apply_epilogue(x, draw_stats(1), Epilogue(Activation("relu"), pool=True), None)).all()


def test_channels_are_joined_and_pixels_scaled():
    joined = guarded_copy(draw(2, 5, 7, 50))
    wanted = joined.copy()
    wanted[..., 9:30] = part = draw(2, 5, 7, 21)
    check(shape.copy_into, joined[..., 9:30], part, tolerance=0)
    assert (joined == wanted).all()
    check(minidl.scale_pixels, rng.integers(256, size=(3, 101, 57, 3), dtype=np.uint8), tolerance=0)


@pytest.mark.parametrize("size", [8, 100_008])
@pytest.mark.parametrize("zero_grad", [False, True])
def test_optimizers(size, zero_grad):
    weight, grad, exp_avg = (guarded_copy(draw(size)) for _ in range(3))
    exp_avg_sq = guarded_copy(draw(size) ** 2)
    lr = np.float32(0.1)
    grad_scale = np.float32(0.7)
    check(optimizer.squared_norm, grad, tolerance=1e-6)
    rule = adam.AdamRule(beta1=0.9, beta2=0.99, eps=0.01, l2_penalty=0.1, decoupled_decay=0.2, zero_grad=zero_grad)
    for cautious in (False, True):
        buffers = (weight, guarded_copy(draw(size)), exp_avg, exp_avg_sq)
        check(adam.adam_update, *buffers, lr, grad_scale, np.array(3), rule._replace(cautious=cautious), tolerance=1e-6)
    for nesterov in (False, True):
        rule = sgd.SGDRule(momentum=0.9, weight_decay=0.1, nesterov=nesterov, zero_grad=zero_grad)
        check(sgd.sgd_update, weight, guarded_copy(draw(size)), exp_avg, lr, grad_scale, rule, tolerance=1e-6)
    check(average.move_toward, weight, exp_avg, lr, tolerance=1e-6)
