"""Makes arrays, and brings them to the dtypes and layouts that kernels take."""

import numpy as np

from minidl.cuda.launcher import VECTOR_BYTES, kernel, pitch_of
from minidl.devices import Array, array_module, on_gpu
from minidl.ops.shape import copy_into

BF16_VECTOR = 8  # the bfloat16 values in one 16-byte load


def is_float32(*arrays: Array | None) -> bool:
    """Whether all those that are given are float32, and on the GPU."""
    return all(on_gpu(array) and array.dtype == np.float32 for array in arrays if array is not None)


def empty(like: Array, *shape: int) -> Array:
    """A new array of this shape, with the dtype of `like`."""
    return array_module(like).empty(shape, like.dtype)


def contiguous(array: Array | None) -> Array:
    """The array, or a copy of it, with no gaps and starting where a vector load can. None stays None."""
    if array is None or (array.flags.c_contiguous and array.data.ptr % VECTOR_BYTES == 0):
        return array
    copy = empty(array, *array.shape)
    copy_into(copy, array)
    return copy


def is_pitched(images: Array) -> bool:
    """Whether a kernel with a pitch can take them: they are contiguous, or an aligned part of wider pixels."""
    pitch = pitch_of(images)
    if pitch is None or images.data.ptr % VECTOR_BYTES:
        return False
    return bool(images.flags.c_contiguous or pitch * images.itemsize % VECTOR_BYTES == 0)


def pitched(images: Array | None) -> Array:
    """The images, or a copy if a kernel with a pitch can't take them. None stays None."""
    return images if images is None or is_pitched(images) else contiguous(images)


def destination(offered: Array | None, like: Array, *shape: int) -> Array:
    """Memory for an output of this shape: the first channels of `offered`, if a kernel can write there, or else new."""
    if offered is not None:
        part = offered[..., : shape[-1]]
        if (part.shape, part.dtype) == (shape, like.dtype) and is_pitched(part):
            return part
    return empty(like, *shape)


def padded(array: Array, *lengths: int) -> Array:
    """The array, contiguous, and with zeros that bring its last axes to these lengths."""
    shape = (*array.shape[: -len(lengths)], *lengths)
    if shape == array.shape:
        return contiguous(array)
    result = array_module(array).zeros(shape, array.dtype)
    result[tuple(slice(length) for length in array.shape)] = array
    return result


def to_bfloat16(values: Array, factor: float = 1) -> Array:
    """values * factor, rounded to bfloat16."""
    if values.size % BF16_VECTOR or values.dtype not in (np.float32, np.uint8):
        return (values.astype(np.float32) * factor).astype("bfloat16")
    out = array_module(values).empty(values.shape, "bfloat16")
    count = out.size // BF16_VECTOR
    kernel("cast", "to_bfloat16", T=values.dtype).launch_over(count, contiguous(values), out, factor, count)
    return out


def is_in_words(array: Array) -> bool:
    """Whether each run along the last axis is whole, aligned 8-byte words."""
    if not (on_gpu(array) and array.ndim and array.size and array.strides[-1] == array.itemsize):
        return False
    run_bytes = array.shape[-1] * array.itemsize
    return all(count % 8 == 0 for count in (array.data.ptr, run_bytes, *array.strides[:-1]))


def accepts_copy(target: Array, source: Array) -> bool:
    return target.dtype == source.dtype and is_in_words(target) and is_in_words(source)


def copy_words(target: Array, source: Array) -> None:
    """copy_into, by words. CuPy works out an address for every element, so fewer and wider ones are faster."""
    target.view(np.uint64)[...] = source.view(np.uint64)
