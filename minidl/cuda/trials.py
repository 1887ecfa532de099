"""The start-up check: small GEMMs on the GPU, compared with the reference code on the CPU."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from minidl import gpu
from minidl.cuda import compiler, gemm
from minidl.cuda.candidates import Candidate
from minidl.cuda.gemm import Gemm, Pass, Tile
from minidl.devices import Array, to_device
from minidl.dispatch import reference
from minidl.fused.epilogue import Epilogue, SavedNorm, apply_epilogue, norm_grad_sums
from minidl.ops import conv
from minidl.ops.activation import Activation
from minidl.ops.norm import NormStats, channel_moments
from minidl.ops.window import Window

MAX_ERROR = 0.01  # relative to the largest value; rounding to bfloat16 gives 0.004
LEAKY = Activation("leaky")


class Trial(NamedTuple):
    """Some launches, and each array that they write with what the reference code gives for it."""

    candidate: Candidate
    gemms: list[Gemm]
    results: list[tuple[Array, np.ndarray]]

    def list_sources(self) -> list[str]:
        return [self.candidate.get_source(one) for one in self.gemms]

    def measure_error(self) -> float:
        """Runs it, and returns the largest relative error, or NaN if a result has one."""
        for one in self.gemms:
            self.candidate.run(one)
        errors = []
        for actual, expected in self.results:
            difference = to_device(actual, "cpu").astype(np.float64) - expected
            errors.append(np.abs(difference).max() / np.abs(expected).max())
        return float(np.max(errors))


class Problem:
    """A convolution with odd sides, a stride, and channels that don't fill their tiles, and its results on the CPU."""

    def __init__(self, channels: int, filters: int) -> None:
        rng = np.random.default_rng(0)

        def draw_integers(*shape: int) -> np.ndarray:
            return rng.integers(-4, 5, shape).astype(np.float32)  # which bfloat16 holds exactly

        self.x = draw_integers(2, 19, 23, channels)
        self.weight = draw_integers(3, 3, channels, filters)
        self.window = Window.over(self.x.shape, size=3, stride=2, padding=1)
        self.grad = draw_integers(2, self.window.rows, self.window.cols, filters)
        self.stats = NormStats(*draw_integers(4, filters))
        self.earlier = SavedNorm(self.x, NormStats(*draw_integers(4, channels)), LEAKY)

        with reference():  # or this would compile the CPU's kernels
            self.y = conv.convolve(self.x, self.weight, self.window, 1)
            _, self.sums_of_squares = channel_moments(self.y)
            self.block_out = apply_epilogue(self.y, self.stats, Epilogue(LEAKY), self.y)
            self.pooled_out = apply_epilogue(self.y, self.stats, Epilogue(LEAKY, pool=True), None)
            self.x_grad = conv.convolve_input_grad(self.grad, self.weight, self.window, 1, None)
            self.norm_sums = norm_grad_sums(2 * self.x_grad, self.earlier)
            self.weight_grad = np.zeros_like(self.weight)
            conv.add_weight_grad(self.x, self.grad, self.weight_grad, self.window, 1)


@functools.cache
def get_problem(is_narrow: bool) -> Problem:
    return Problem(channels=24, filters=24) if is_narrow else Problem(channels=72, filters=136)


def upload(array: np.ndarray) -> Array:
    """The array on the GPU as bfloat16. It is rounded on the host, so that CuPy compiles nothing."""
    return to_device(array.astype("bfloat16"), "cuda")


def allocate_output(expected: np.ndarray) -> Array:
    return gpu.require_gpu().zeros(expected.shape, "bfloat16")


def make_tile_trials(kernel: ModuleType, tile: Tile, kind: Pass) -> Iterator[Trial]:
    """One pass on one tile, with and without split-K."""
    xp = gpu.require_gpu()
    problem = get_problem(is_narrow=tile.n < gemm.NARROW_TILE_N)
    x, weight, grad = map(upload, (problem.x, problem.weight, problem.grad))
    for waves in (0, 1):
        candidate = Candidate(kernel, tile, waves)
        if kind == Pass.FORWARD:
            out = allocate_output(problem.y)
            moments = xp.zeros((2, out.shape[3]), np.float64)
            forward = gemm.forward(x, weight, out, problem.window)._replace(sums=moments)
            yield Trial(candidate, [forward], [(out, problem.y), (moments[1], problem.sums_of_squares)])
        elif kind == Pass.INPUT_GRAD:
            out = allocate_output(problem.x_grad)
            yield Trial(candidate, gemm.input_grad(grad, weight, out, problem.window), [(out, problem.x_grad)])
        else:
            total = xp.zeros(weight.shape, np.float32)
            yield Trial(candidate, [gemm.weight_grad(x, grad, total, problem.window)], [(total, problem.weight_grad)])


def make_epilogue_trials(kernel: ModuleType) -> Iterator[Trial]:
    """A residual block with split-K, a pool of images with a pitch, and the norm's backward sums."""
    xp = gpu.require_gpu()
    problem = get_problem(is_narrow=False)
    window = problem.window
    x, weight, grad = map(upload, (problem.x, problem.weight, problem.grad))
    candidate = Candidate(kernel, kernel.RULE_TILES[gemm.WIDE_TILE_N], waves=0)

    norm = gemm.Norm(LEAKY, xp.asarray(problem.stats.scale), xp.asarray(problem.stats.shift))
    out = allocate_output(problem.block_out)
    block = gemm.forward(x, weight, out, window)._replace(norm=norm, addend=upload(problem.y))
    yield Trial(candidate._replace(waves=1), [block], [(out, problem.block_out)])

    out = allocate_output(problem.pooled_out)
    with_pitch = upload(np.tile(problem.x, 2))[..., x.shape[3] :]
    pooled = gemm.pooled_forward(with_pitch, weight, out, window, gemm.Pool.POSITIONS)._replace(norm=norm)
    yield Trial(candidate, [pooled], [(out, problem.pooled_out)])

    out = allocate_output(problem.x_grad)
    sums = xp.zeros((2, x.shape[3]), np.float64)
    stats = NormStats(*map(xp.asarray, problem.earlier.stats))
    norm = gemm.Norm(LEAKY, stats.scale, stats.shift, stats.mean, x)
    phases = gemm.input_grad(grad, weight, out, window, addend=upload(problem.x_grad))
    phases = [phase._replace(norm=norm, sums=sums) for phase in phases]
    yield Trial(candidate, phases, [(out, 2 * problem.x_grad), (sums, problem.norm_sums)])


def make_kernel_trials(kernel: ModuleType) -> Iterator[Trial]:
    """The three passes on every tile that the kernel's rule can choose, and each epilogue."""
    for kind in Pass:
        for tile in kernel.RULE_TILES.values():
            yield from make_tile_trials(kernel, tile, kind)
    yield from make_epilogue_trials(kernel)


def measure_worst_error(trials: Iterable[Trial]) -> float:
    """The largest relative error in the trials, or NaN if one gave NaN."""
    planned = list(trials)
    compiler.compile_ahead({source for trial in planned for source in trial.list_sources()})
    return float(np.max([trial.measure_error() for trial in planned]))


def passes_check(name: str, measure_error: Callable[[], float]) -> bool:
    """Whether the error of the convolution called `name` is small enough. If not, there is a warning."""
    try:
        error = measure_error()
        if error < MAX_ERROR:
            return True
        cause = f"its error is {error:.2g}"
    except RuntimeError as failure:  # ours, and those that CuPy raises for the driver and the runtime
        cause = str(failure)
    warnings.warn(f"the {name} convolution failed its check on this GPU and is not used ({cause})", stacklevel=2)
    return False
