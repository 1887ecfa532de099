"""Fixtures. A test that takes `device` or `gpu` runs on each kind: the CPU, the simulator, and a real GPU.

The real one is marked `gpu`, and skips where there is none. An emulator that runs the real CuPy counts as one.
"""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

import detection
import minidl
from minidl.cuda import tensor_cores

import simulator

os.environ.setdefault("MINIDL_AUTOTUNE", "0")  # so that every run tests the same kernels

SIMULATED_CAPABILITIES = {"simulated-turing": 75, "simulated-ampere": 86, "simulated-hopper": 90}


def skip_without_simulator():
    pytest.importorskip("ml_dtypes")
    if not shutil.which("g++"):
        pytest.skip("the simulator needs g++")


def skip_without_gpu():
    try:
        minidl.require_gpu()
    except minidl.DeviceError as error:
        if os.environ.get("MINIDL_REQUIRE_GPU"):  # or a run that was meant for a GPU would pass by skipping
            raise
        pytest.skip(str(error))


@contextlib.contextmanager
def using(name, monkeypatch):
    """Gives the device. `name` is "cpu", "cuda", a simulated card, or a MINIDL_CONV for the real one."""
    if name == "cpu":
        yield "cpu"
    elif name in SIMULATED_CAPABILITIES:
        skip_without_simulator()
        with simulator.simulated_gpu(monkeypatch, SIMULATED_CAPABILITIES[name]):
            minidl.require_gpu()
            yield "cuda"
    elif name == "cuda":
        skip_without_gpu()
        yield "cuda"
    else:
        skip_without_gpu()
        if name not in [*tensor_cores.usable(), "float32"]:
            pytest.skip(f"this GPU can't run the {name} kernel")
        monkeypatch.setenv("MINIDL_CONV", name)
        tensor_cores.chosen.cache_clear()
        assert tensor_cores.chosen() is tensor_cores.GEMM_KERNELS.get(name)
        yield "cuda"
        tensor_cores.chosen.cache_clear()


def device_fixture(*names):
    """A fixture that runs its test once for each of these names."""
    marks = {"cpu": []} | dict.fromkeys(SIMULATED_CAPABILITIES, pytest.mark.slow)
    params = [pytest.param(name, marks=marks.get(name, pytest.mark.gpu)) for name in names]

    def fixture(request, monkeypatch):
        with using(request.param, monkeypatch) as device:
            yield device

    return pytest.fixture(params=params)(fixture)


device = device_fixture("cpu", "simulated-ampere", "cuda")
gpu = device_fixture("simulated-ampere", "cuda")
real_gpu = device_fixture("cuda")
gpu_with_graphs = device_fixture("simulated-ampere", "mma")
tensor_core_gpu = device_fixture("simulated-ampere", "simulated-hopper", "mma", "hopper")
old_gpu = device_fixture("simulated-turing", "float32")


@pytest.fixture(params=[pytest.param("simulator", marks=pytest.mark.slow)])
def simulator_works():
    skip_without_simulator()


@pytest.fixture(autouse=True)
def seeded():
    minidl.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real photos, weights and published figures that docs/contributing.md describes."""
    if not os.environ.get("MINIDL_DATA"):
        pytest.skip("MINIDL_DATA is not set")
    return Path(os.environ["MINIDL_DATA"]).resolve(strict=True)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return detection.draw_shapes(tmp_path_factory.mktemp("data") / "shapes", train=12, val=5, side=64)
