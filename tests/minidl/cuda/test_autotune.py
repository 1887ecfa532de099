"""The autotuner's choices, with an injected timer, and every candidate against the reference code."""

import functools

import numpy as np
import pytest

import minidl
from minidl.cuda import autotune, compiler, gemm, hopper, mma, tensor_cores, trials
from minidl.cuda.candidates import choose_by_rule, list_candidates
from minidl.cuda.gemm import Pass
from minidl.fused import block
from minidl.ops import conv
from minidl.ops.window import Window

from helpers import assert_close, host

pytestmark = pytest.mark.gpu
on_each_kernel = pytest.mark.parametrize("tensor_core_gpu", ["mma", "hopper"], indirect=True)
on_mma = pytest.mark.parametrize("tensor_core_gpu", ["mma"], indirect=True)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty directory for the stored choices. Compiled kernels stay where they are."""
    get_cache_path = compiler.get_cache_path

    def redirect_choices(key):
        path = get_cache_path(key)
        return tmp_path / "choices" / path.name if key.startswith("choices") else path

    monkeypatch.setattr(compiler, "get_cache_path", redirect_choices)
    return tmp_path / "choices"


class FakeTimer:
    """Every candidate takes 1 ms, except that those with tiles of 64 by 64 take `fast_ms`."""

    def __init__(self, fast_ms=0.5):
        self.fast_ms = fast_ms
        self.timed = []

    def __call__(self, candidate, timed_gemm):
        self.timed.append(candidate)
        candidate.run(timed_gemm)
        return self.fast_ms if candidate.tile[:2] == (64, 64) else 1.0


def make_tuner(timer):
    return autotune.Autotuner([mma], lambda: timer)


def make_weight_grad(side=8):
    """The weight gradient of a 1x1 convolution, whose result is `side * side` everywhere."""
    images = trials.upload(np.ones((1, side, side, 40)))
    total = minidl.require_gpu().zeros((1, 1, 40, 40), np.float32)
    return gemm.weight_grad(images, images, total, Window.over(images.shape, size=1))


@on_mma
@pytest.mark.parametrize(("fast_ms", "expected_tile"), [(0.5, (64, 64)), (0.99, (128, 64)), (1, (128, 64))])
def test_fastest_candidate_is_chosen_and_rule_breaks_ties(tensor_core_gpu, cache_directory, fast_ms, expected_tile):
    weight_grad = make_weight_grad()
    candidate = make_tuner(FakeTimer(fast_ms)).choose(weight_grad)
    assert candidate.tile[:2] == expected_tile
    assert (candidate == choose_by_rule([mma], weight_grad)) == (fast_ms > 0.5)
    assert not host(weight_grad.out).any(), "timing wrote to the real output"


@on_mma
def test_multi_scale_sizes_are_tuned_once(tensor_core_gpu, cache_directory):
    timer = FakeTimer()
    tuner = make_tuner(timer)
    tuner.choose(make_weight_grad(side=10))
    timer.timed.clear()
    assert {tuner.choose(make_weight_grad(side)).tile[:2] for side in range(10, 20)} == {(64, 64)}
    assert not timer.timed
    tuner.choose(make_weight_grad(side=40))
    assert timer.timed


@on_mma
@pytest.mark.parametrize("change", ["nothing", "corrupt file", "card", "driver", "source"])
def test_stored_choice_is_reused_only_while_valid(tensor_core_gpu, cache_directory, monkeypatch, change):
    make_tuner(FakeTimer()).choose(make_weight_grad())
    (path,) = cache_directory.iterdir()
    read_source = compiler.read_source
    if change == "corrupt file":
        path.write_bytes(path.read_bytes()[:-3])
    timer = FakeTimer()
    tuner = make_tuner(timer)
    with monkeypatch.context() as patch:
        if change == "card":
            patch.setattr(minidl.gpu, "get_name", lambda: "another card")
        elif change == "driver":
            patch.setattr(minidl.gpu, "driver_version", lambda: 12000)
        elif change == "source":
            patch.setattr(compiler, "read_source", lambda path: read_source(path) + "// edited")
        assert tuner.fingerprint
    assert tuner.choose(make_weight_grad()).tile[:2] == (64, 64)
    assert bool(timer.timed) == (change != "nothing")


@on_mma
def test_unwritable_cache_still_tunes_once_in_a_process(tensor_core_gpu, cache_directory):
    cache_directory.touch()  # a file, so that not even root can write below it
    timer = FakeTimer()
    tuner = make_tuner(timer)
    tuner.choose(make_weight_grad(side=8))
    timer.timed.clear()
    assert tuner.choose(make_weight_grad(side=9)).tile[:2] == (64, 64) and not timer.timed


@on_mma
def test_candidate_that_fails_its_check_is_not_timed(tensor_core_gpu, cache_directory, monkeypatch):
    monkeypatch.setattr(trials.Trial, "measure_error", lambda trial: float(trial.candidate.tile[:2] == (64, 64)))
    timer = FakeTimer()
    with pytest.warns(UserWarning, match="64x64x32 WEIGHT_GRAD convolution failed its check"):
        assert make_tuner(timer).choose(make_weight_grad()).tile[:2] == (128, 64)
    assert timer.timed and all(candidate.tile[:2] != (64, 64) for candidate in timer.timed)


@on_mma
def test_nothing_is_timed_in_a_capture(tensor_core_gpu, cache_directory):
    timer = FakeTimer()
    tuner = make_tuner(timer)
    weight_grad = make_weight_grad()
    with minidl.require_gpu().cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        candidate = tuner.choose(weight_grad)
        stream.end_capture()
    assert candidate == choose_by_rule([mma], weight_grad) and not timer.timed
    assert tuner.choose(weight_grad).tile[:2] == (64, 64)


@pytest.mark.parametrize("tensor_core_gpu", ["hopper"], indirect=True)
def test_other_kernel_is_chosen_on_hopper_if_it_is_faster(tensor_core_gpu, cache_directory):
    weight_grad = make_weight_grad()
    tuner = autotune.Autotuner([hopper, mma], lambda: lambda candidate, _: 1.0 if candidate.kernel is mma else 2.0)
    assert (choose_by_rule(tuner.kernels, weight_grad).kernel, tuner.choose(weight_grad).kernel) == (hopper, mma)


@on_each_kernel
def test_tuning_with_events_leaves_accumulated_results_exact(tensor_core_gpu, cache_directory, monkeypatch):
    monkeypatch.setenv("MINIDL_AUTOTUNE", "1")
    monkeypatch.setattr(tensor_cores, "get_autotuner", functools.cache(tensor_cores.get_autotuner.__wrapped__))
    images = trials.upload(np.ones((1, 8, 8, 64)))
    window = Window.over(images.shape, size=1)
    total = minidl.require_gpu().zeros((1, 1, 64, 64), np.float32)
    conv.add_weight_grad(images, images, total, window, 1)
    assert_close(total, np.full(total.shape, 64), 0)
    _, moments = block.convolve_with_moments(images, trials.upload(np.ones(total.shape)), window, 1)
    assert_close(moments, np.repeat([[64**2], [64**3]], 64, axis=1), 0)
    assert len(list(cache_directory.iterdir())) == 2


@on_each_kernel
@pytest.mark.parametrize("kind", Pass)
def test_every_tile_passes_its_check(tensor_core_gpu, kind):
    kernel = tensor_cores.chosen()
    for tile in kernel.TILES:
        assert trials.measure_worst_error(trials.make_tile_trials(kernel, tile, kind)) < 0.005, tile


@on_each_kernel
@pytest.mark.parametrize("multiprocessors", [1, 50])
@pytest.mark.parametrize("epilogue", range(3), ids=["residual", "pool", "sums"])
def test_every_candidate_matches_reference(tensor_core_gpu, monkeypatch, epilogue, multiprocessors):
    """With one multiprocessor a block takes several tiles, and with many K is split."""
    kernel = tensor_cores.chosen()
    monkeypatch.setattr(minidl.gpu, "multiprocessors", lambda: multiprocessors)

    def make_trial():
        return list(trials.make_epilogue_trials(kernel))[epilogue]

    for candidate in list_candidates([kernel], make_trial().gemms[0]):
        if candidate.waves != 0.5:
            assert make_trial()._replace(candidate=candidate).measure_error() < 0.005, str(candidate)
