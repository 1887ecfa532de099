"""Choosing a device, and what a user is told when the GPU won't work."""

import ctypes
import importlib.util
import re
import sys

import numpy as np
import pytest

import minidl
from minidl import gpu

import simulator


def raises(error):
    def raising(*_):
        raise error

    return raising


@pytest.fixture
def fake_cupy(monkeypatch):
    pytest.importorskip("ml_dtypes")
    with simulator.simulated_gpu(monkeypatch, 86) as cupy:
        yield cupy


def assert_refused_and_the_cpu_takes_over(capsys, advice):
    with pytest.raises(minidl.DeviceError, match=advice):
        minidl.to_device(np.zeros(1), "cuda")
    with pytest.raises(minidl.DeviceError, match=advice):
        minidl.select_device("cuda")
    assert minidl.select_device() == "cpu"
    assert re.search(advice, capsys.readouterr().err)


def test_a_machine_with_no_driver_gets_one_short_line(monkeypatch, capsys):
    simulator.forget_the_device()
    monkeypatch.setattr(ctypes, "CDLL", raises(OSError("libcuda.so.1: cannot open shared object file")))
    monkeypatch.setattr(gpu, "_speed_hint_given", True)
    assert minidl.select_device() == "cpu"
    assert capsys.readouterr().err == "device: cpu (no NVIDIA driver was found)\n"


def test_without_numba_the_device_line_says_once_how_to_get_the_speed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(gpu, "_speed_hint_given", False)
    minidl.select_device("cpu")
    minidl.select_device("cpu")
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("device: cpu") and "`pip install numba`" in first
    assert second == "device: cpu"


@pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs Numba")
def test_with_numba_there_is_no_hint(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "_speed_hint_given", False)
    minidl.select_device("cpu")
    assert capsys.readouterr().err == "device: cpu\n"


@pytest.mark.parametrize(("version", "package"), [(12040, "cupy-cuda12x"), (13010, "cupy-cuda13x")])
def test_without_cupy_the_hint_names_the_build_for_this_driver(fake_cupy, monkeypatch, capsys, version, package):
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "driver_version", lambda: version)
        patch.setitem(sys.modules, "cupy", None)
        assert_refused_and_the_cpu_takes_over(capsys, f'`pip install "{package}')


@pytest.mark.parametrize(("version", "advice"), [(11080, "too old"), (12040, "uninstall cupy-cuda13x.*cupy-cuda12x")])
def test_an_old_driver_is_named(fake_cupy, monkeypatch, capsys, version, advice):
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "driver_version", lambda: version)
        assert_refused_and_the_cpu_takes_over(capsys, advice)


def test_a_card_before_turing_needs_cuda_12_whatever_the_driver(fake_cupy, capsys):
    fake_cupy.cuda.Device.compute_capability = "61"
    assert_refused_and_the_cpu_takes_over(capsys, "below compute capability 7.5.*cupy-cuda12x")
    fake_cupy.cuda.nvrtc.getVersion = lambda: (12, 9)
    assert minidl.select_device() == "cuda"


def test_an_old_numpy_is_named(fake_cupy, monkeypatch, capsys):
    monkeypatch.setattr(np, "__version__", "2.0.2")
    assert_refused_and_the_cpu_takes_over(capsys, r"needs NumPy 2\.1\.2")


def test_a_missing_compiler_is_named(fake_cupy, capsys):
    fake_cupy.cuda.nvrtc.getVersion = raises(RuntimeError("libnvrtc.so.13 not found"))
    assert_refused_and_the_cpu_takes_over(capsys, "NVRTC.*pip install")


def test_a_driver_with_no_gpu_is_named(fake_cupy, capsys):
    fake_cupy.cuda.runtime.getDeviceCount = raises(RuntimeError("cudaErrorNoDevice: no device is detected"))
    assert_refused_and_the_cpu_takes_over(capsys, r"no GPU \(cudaErrorNoDevice\)")


def test_running_out_of_memory_says_what_to_do_and_names_no_flag():
    error = pytest.importorskip("cupy").cuda.memory.OutOfMemoryError(1 << 40, 0)
    with pytest.raises(minidl.DeviceError, match=r"the GPU ran out of memory.*smaller batch") as caught:
        minidl.Replay(raises(error), "cpu")()
    assert "--" not in str(caught.value)
