"""Tensor maps, which describe an array and a box of it to Hopper's Tensor Memory Accelerator (TMA).

CuPy has no call for them, so the driver is called directly. Its lists of axes start with the innermost.
"""

import ctypes
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl import gpu
from minidl.cuda.gemm import Geometry
from minidl.cuda.launcher import checked_array, pitch_of
from minidl.devices import Array

BOX = 64  # bfloat16 values in a box's row: the 128 bytes that the swizzle spans
MAP_BYTES = 128
MAP_ALIGNMENT = 64

# The values of the driver's enums.
DATA_TYPE_BFLOAT16 = 9
INTERLEAVE_NONE = 0
SWIZZLE_128B = 3
L2_PROMOTION_256B = 3
OUT_OF_BOUNDS_ZERO = 0


class TensorMap(bytes):
    """The struct of this name in hopper.cuh."""


def c_array(c_type: Any, values: Sequence[int]) -> Any:
    return (c_type * len(values))(*values)


def encode(function: str, array: Array, *box_arguments: Any) -> TensorMap:
    """The map that this driver function makes for a bfloat16 array, which may have a pitch."""
    checked_array(array, "Bf16x8", "a tensor for TMA", takes_pitch=True)
    gpu.require_gpu().cuda.Device().use()  # the driver needs a current context, and a new thread has none
    buffer = np.zeros(MAP_BYTES + MAP_ALIGNMENT, np.uint8)
    aligned = buffer[-buffer.ctypes.data % MAP_ALIGNMENT :][:MAP_BYTES]
    lengths = array.shape[::-1]
    steps = [pitch_of(array) or 0, *lengths[1:-1]]
    strides = [array.itemsize * count for count in itertools.accumulate(steps, operator.mul)]
    status = getattr(gpu.driver(), function)(
        ctypes.c_void_p(aligned.ctypes.data),
        DATA_TYPE_BFLOAT16,
        array.ndim,
        ctypes.c_void_p(array.data.ptr),
        c_array(ctypes.c_uint64, lengths),
        c_array(ctypes.c_uint64, strides),
        *box_arguments,
        INTERLEAVE_NONE,
        SWIZZLE_128B,
        L2_PROMOTION_256B,
        OUT_OF_BOUNDS_ZERO,
    )
    if status:
        advice = "set MINIDL_CONV=mma to do without it"
        raise gpu.DeviceError(f"{function} returned {status} for shape {array.shape}: {advice}")
    if gpu.driver_version() <= 13010 and len(array) * strides[-1] < 128 * 1024:
        aligned[10] &= 0xDF  # these drivers set a bit that is wrong for small tensors
    return TensorMap(aligned.tobytes())


def matrix_map(matrices: Array, box_rows: int) -> TensorMap:
    """The map for boxes of (box_rows, BOX) in one of a stack of matrices."""
    box = c_array(ctypes.c_uint32, [BOX, box_rows, 1])
    steps = c_array(ctypes.c_uint32, [1, 1, 1])
    return encode("cuTensorMapEncodeTiled", matrices, box, steps)


def patch_map(images: Array, geometry: Geometry, positions: int) -> TensorMap:
    """The map for boxes of (positions, BOX channels) in the patch matrix of NHWC images."""
    last_col = geometry.left + (geometry.cols - 1) * geometry.stride_w
    last_row = geometry.top + (geometry.rows - 1) * geometry.stride_h
    # The first window's corner is measured from the first pixel, and the last window's from the last.
    first_corner = c_array(ctypes.c_int, [geometry.left, geometry.top])
    last_corner = c_array(ctypes.c_int, [last_col - (geometry.source_cols - 1), last_row - (geometry.source_rows - 1)])
    steps = c_array(ctypes.c_uint32, [1, geometry.stride_w, geometry.stride_h, 1])
    return encode("cuTensorMapEncodeIm2col", images, first_corner, last_corner, BOX, positions, steps)
