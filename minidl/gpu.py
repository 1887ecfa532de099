"""Finds out whether the GPU works, and if not, says what to do about it."""

import ctypes
import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl.extras import install_hint

CUDA13_MIN_CAPABILITY = 75  # CUDA 13 can't compile for cards older than Turing
BFLOAT16_MIN_NUMPY = "2.1.2"  # with an older NumPy, CuPy has no bfloat16


class DeviceError(RuntimeError):
    """A device can't do what was asked. The message says what to do about it."""


@functools.cache
def driver() -> ctypes.CDLL:
    """The NVIDIA driver's library. Looking for it first spares a machine without one the slow import of CuPy."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError("no NVIDIA driver was found") from error


def driver_version() -> int:
    """The newest CUDA that the driver can run, as 1000 * major + 10 * minor: 12040 is CUDA 12.4."""
    version = ctypes.c_int()
    driver().cuDriverGetVersion(ctypes.pointer(version))
    return version.value


def replace_with_cuda12() -> str:
    """The words that tell a user how to change to CuPy's build for CUDA 12. The two builds can't be side by side."""
    return f"run `pip uninstall cupy-cuda13x`, then {install_hint('cuda12')}"


@functools.cache
def import_cupy() -> Any:
    """CuPy, once it can see a GPU and has a compiler. This takes no memory on any GPU."""
    cuda_major = driver_version() // 1000
    if cuda_major < 12:
        raise DeviceError("the NVIDIA driver is too old for CUDA 12: update it")
    install = install_hint("cuda12" if cuda_major == 12 else "cuda13")
    try:
        cupy = importlib.import_module("cupy")
        importlib.import_module("ml_dtypes")
    except ImportError as error:
        old_cards = "" if cuda_major == 12 else "; below compute capability 7.5, take cupy-cuda12x"
        raise DeviceError(f"{error.name or 'CuPy'} can't be imported: {install}{old_cards}") from error
    if np.lib.NumpyVersion(np.__version__) < BFLOAT16_MIN_NUMPY:
        raise DeviceError(f"the GPU needs NumPy {BFLOAT16_MIN_NUMPY} or newer, and this is {np.__version__}: {install}")
    try:
        compiler_major, _ = cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError, ImportError) as error:
        raise DeviceError(f"NVRTC, which compiles the kernels, was not found: {install}") from error
    if compiler_major > cuda_major:
        raise DeviceError(f"this CuPy is for a newer driver: update the driver, or {replace_with_cuda12()}")
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        error_name = str(error).split(":")[0]
        raise DeviceError(f"the NVIDIA driver offers no GPU ({error_name}): see what `nvidia-smi` lists") from error
    return cupy


@functools.cache
def require_gpu() -> Any:
    """CuPy, once it has run a kernel on the current GPU. Nothing less is proof that it can."""
    cupy = import_cupy()
    compiler_major, _ = cupy.cuda.nvrtc.getVersion()
    if compiler_major >= 13 and int(cupy.cuda.Device().compute_capability) < CUDA13_MIN_CAPABILITY:
        raise DeviceError(f"a GPU below compute capability 7.5 needs CUDA 12: {replace_with_cuda12()}")
    try:
        with explained_errors():
            (cupy.ones(1) + 1).get()
    except DeviceError:
        raise
    except Exception as error:  # CuPy's compile and driver errors have no narrower base in common
        raise DeviceError(f"the GPU could not run a kernel ({error}): update its driver") from error
    # Pinned memory can run out under WSL2. CuPy then copies without it, which is right, but warns on every copy.
    warnings.filterwarnings("ignore", "Using synchronous transfer as pinned memory")
    return cupy


@functools.cache
def capability() -> int:
    """The GPU's compute capability, without its dot: 80 is Ampere, and 90 is Hopper."""
    return int(require_gpu().cuda.Device().compute_capability)


@functools.cache
def multiprocessors() -> int:
    """How many streaming multiprocessors (SMs) the GPU has."""
    return int(require_gpu().cuda.Device().attributes["MultiProcessorCount"])


def get_name() -> str:
    """The name of the current GPU, such as "NVIDIA H100 80GB HBM3"."""
    cuda = require_gpu().cuda
    return str(cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode())


def select_device(wanted: str | None = None) -> str:
    """The device to use, "cpu" or "cuda". None means the GPU if it works. The choice is printed on standard error."""
    if wanted not in (None, "cpu", "cuda"):
        raise ValueError(f"unknown device {wanted!r}: use 'cpu' or 'cuda'")
    if wanted == "cpu":
        return announce_cpu()
    try:
        require_gpu()
    except DeviceError as error:
        if wanted == "cuda":
            raise
        return announce_cpu(why_no_gpu=str(error))
    print(f"device: cuda ({get_name()})", file=sys.stderr)
    return "cuda"


def announce_cpu(why_no_gpu: str | None = None) -> str:
    """Gives "cpu", after printing the line that says so."""
    line = "device: cpu"
    if why_no_gpu:
        line += f" ({why_no_gpu})"
    print(line + speed_hint(), file=sys.stderr)
    return "cpu"


_speed_hint_given = False


def speed_hint() -> str:
    """The words that tell how to get the CPU's kernels: the first time, if Numba is missing. Otherwise nothing."""
    global _speed_hint_given
    if _speed_hint_given or importlib.util.find_spec("numba"):
        return ""
    _speed_hint_given = True
    return f"; for several times the speed, {install_hint('fast')}"


@contextmanager
def explained_errors() -> Iterator[None]:
    """Turns running out of memory, on either device, into a DeviceError that says what to do."""
    try:
        yield
    except DeviceError:
        raise
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error):
            raise
        where = "the GPU" if type(error).__module__.startswith(("cupy", "cuda")) else "the computer"
        raise DeviceError(
            f"{where} ran out of memory ({error}): use a smaller batch (in training, accumulate gradients to keep its "
            "effect) or a smaller image size, or close other programs"
        ) from error
