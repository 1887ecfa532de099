"""What kind of array something is: where it lives ("cpu" is NumPy and "cuda" is CuPy), and what it holds."""

import sys
from typing import Any, TypeAlias

import numpy as np

from minidl.gpu import require_gpu

Array: TypeAlias = Any  # a NumPy or a CuPy array; CuPy is optional, so it can't be named here

MAX_FLOAT32_TERMS = 1000  # in a sum, for a relative error below 1e-4


class StandIn:
    """Takes the place of an array on the GPU while a function is traced into kernels. It has no values."""

    @property
    def xp(self) -> Any:
        """What takes the place of CuPy."""
        raise NotImplementedError


def on_gpu(array: Array) -> bool:
    cupy = sys.modules.get("cupy")  # if it was never imported, this is not one of its arrays
    return cupy is not None and isinstance(array, (getattr(cupy, "ndarray", ()), StandIn))


def device_of(array: Array) -> str:
    return "cuda" if on_gpu(array) else "cpu"


def array_module(array: Array) -> Any:
    """CuPy for an array on the GPU, and else NumPy. Code that runs on both calls it `xp`."""
    if not on_gpu(array):
        return np
    return array.xp if isinstance(array, StandIn) else sys.modules["cupy"]


def to_device(array: Array, device: str) -> Array:
    """The array on "cpu" or "cuda". If it is there already, it is not copied."""
    if device == "cpu":
        return array.get() if on_gpu(array) else np.asarray(array)
    if device == "cuda":
        return array if on_gpu(array) else require_gpu().asarray(array)
    raise ValueError(f"unknown device {device!r}: use 'cpu' or 'cuda'")


def is_being_captured(array: Array) -> bool:
    """Whether work on this array is going into a CUDA graph or a traced kernel, so that no value can be read now."""
    if isinstance(array, StandIn):
        return True
    return on_gpu(array) and bool(array_module(array).cuda.get_current_stream().is_capturing())


def is_view(array: Array, original: Array) -> bool:
    """Whether `array` lies in the same block of memory as `original`."""
    if array.base is None:
        return array is original
    return array.base is original or array.base is original.base


def is_same_view(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape and device are the very same elements of memory."""
    addresses = [array.data.ptr if on_gpu(array) else array.ctypes.data for array in (a, b)]
    return bool(addresses[0] == addresses[1] and a.strides == b.strides and a.dtype == b.dtype)


def is_finite(array: Array) -> bool:
    """Whether no element is NaN or infinite. The host combines them: CuPy would compile a reduction for each shape."""
    return bool(to_device(array_module(array).isfinite(array), "cpu").all())


def is_bfloat16(array: Array) -> bool:
    return bool(array.dtype.itemsize == 2 and array.dtype.name == "bfloat16")


def is_floating(array: Array) -> bool:
    return array.dtype.kind == "f" or is_bfloat16(array)


def require_floating(array: Array, op_name: str) -> None:
    """Refuses integers, whose results would be cut short or wrap round."""
    if not is_floating(array):
        raise TypeError(f"{op_name} needs floating-point input, not {array.dtype}: call .astype(np.float32) first")


def sum_dtype(array: Array) -> Any:
    """The dtype for sums and statistics of this array, which need more than 16 bits."""
    return np.float64 if array.dtype == np.float64 else np.float32


def sum_accurately(array: Array, axis: Any) -> Array:
    """The sums over `axis`, which stays with length 1, in the array's `sum_dtype`."""
    # NumPy adds in pairs only along a contiguous axis. Along any other, a long float32 sum drifts.
    dtype = np.float64 if not on_gpu(array) and array.size > MAX_FLOAT32_TERMS else sum_dtype(array)
    return array.sum(axis, dtype=dtype, keepdims=True).astype(sum_dtype(array), copy=False)


def widened(array: Array) -> Array:
    """The array in its `sum_dtype`. One that has it already is not copied."""
    return array.astype(sum_dtype(array), copy=False)
