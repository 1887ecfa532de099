"""Chores that are done for many arrays at once: copying inputs, zeroing sums, and rounding weights to bfloat16.

Each is tiny, but with a launch for each array they would be hundreds in a step.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from minidl import gpu
from minidl.cuda.arrays import BF16_VECTOR, to_bfloat16
from minidl.cuda.launcher import THREADS, VECTOR_BYTES, kernel
from minidl.devices import Array
from minidl.dispatch import fast_paths_enabled
from minidl.ops.window import ceil_div
from minidl.tensor import Tensor

MAX_COPIES = 16  # in one launch
BLOCKS_PER_SM = 4
COPY = kernel("copy", "copy_all", MAX_COPIES=MAX_COPIES)

FIRST_CHUNK_BYTES = 1 << 18
LARGEST_CHUNK_BYTES = 1 << 24

RoundedBuffers = dict[int, tuple[Array, Array]]  # a flat buffer of weights and its bfloat16 copy, by its address


class Copies(bytes):
    """The struct of this name in copy.cu."""


def copy_all(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Does target[...] = source for each pair, of one shape and dtype. The targets must be whole allocations."""
    plain = []
    for target, source in pairs:
        if source.strides == target.strides and source.data.ptr % VECTOR_BYTES == 0:
            plain.append((target.data.ptr, source.data.ptr, source.nbytes))
        else:
            target[...] = source
    for start in range(0, len(plain), MAX_COPIES):
        rows = plain[start : start + MAX_COPIES]
        table = np.zeros((MAX_COPIES, 3), np.uint64)
        table[: len(rows)] = rows
        most_bytes = max(nbytes for _, _, nbytes in rows)
        blocks = min(ceil_div(most_bytes, VECTOR_BYTES * THREADS), BLOCKS_PER_SM * gpu.multiprocessors())
        COPY.launch((blocks, len(rows)), THREADS, Copies(table.tobytes()))


class ZeroedMemory:
    """Hands out pieces of a chunk that was zeroed as a whole. Each chunk is twice as large as the last."""

    def __init__(self) -> None:
        self.chunk_bytes = FIRST_CHUNK_BYTES
        self.rest: Array = None
        self.stream = None  # on which the chunk is zeroed; work on another would not wait for that

    def take(self, nbytes: int) -> Array:
        cupy = gpu.require_gpu()
        stream = cupy.cuda.get_current_stream().ptr
        aligned = ceil_div(nbytes, VECTOR_BYTES) * VECTOR_BYTES
        if stream != self.stream or aligned > len(self.rest):
            self.rest = cupy.zeros(max(aligned, self.chunk_bytes), np.uint8)
            self.stream = stream
            self.chunk_bytes = min(2 * len(self.rest), LARGEST_CHUNK_BYTES)
        piece = self.rest[:nbytes]
        self.rest = self.rest[aligned:]
        return piece


_zeroed: ContextVar[ZeroedMemory | None] = ContextVar("zeroed", default=None)
_rounded: ContextVar[RoundedBuffers | None] = ContextVar("rounded", default=None)


@contextmanager
def set_to(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def one_call() -> Iterator[None]:
    """For one call of a Replay. Nothing from before it is used inside it, because a graph would not do that again."""
    with set_to(_zeroed, ZeroedMemory()), set_to(_rounded, None):
        yield


def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros on the GPU for a kernel to add to. They must be short-lived, since they may keep a whole chunk alive."""
    memory = _zeroed.get()
    if memory is None:
        return gpu.require_gpu().zeros(shape, dtype)
    return memory.take(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


@contextmanager
def weights_rounded_once() -> Iterator[None]:
    """Inside it, one launch rounds all of an optimizer's weights. Only its steps may change them meanwhile."""
    buffers = _rounded.get()
    with set_to(_rounded, {} if buffers is None else buffers):
        yield


def rounded_copy(weights: Array) -> Array | None:
    """The weights' part of their buffer's bfloat16 copy, if there is one now."""
    buffers = _rounded.get()
    if not buffers or weights.base is None or weights.base.data.ptr not in buffers or not weights.flags.c_contiguous:
        return None
    buffer, copy = buffers[weights.base.data.ptr]
    start = (weights.data.ptr - buffer.data.ptr) // buffer.itemsize
    return copy[start : start + weights.size].reshape(weights.shape)


def is_in_flat_buffer(weights: Array) -> bool:
    """Whether they are a view of a flat float32 array of whole vectors, as an optimizer's parameters are."""
    buffer = weights.base
    if buffer is None or buffer.ndim != 1 or buffer.size % BF16_VECTOR:
        return False
    return bool(buffer.dtype == weights.dtype == np.float32)


def rounded(weights: Array) -> Array:
    """The weights as bfloat16."""
    buffers = _rounded.get()
    buffer = weights.base
    if buffers is not None and is_in_flat_buffer(weights) and buffer.data.ptr not in buffers:
        buffers[buffer.data.ptr] = (buffer, to_bfloat16(buffer))
    copy = rounded_copy(weights)
    return to_bfloat16(weights) if copy is None else copy


class RoundedWeights:
    """Keeps the bfloat16 weights from step to step. The optimizer writes them in its own pass, so nothing rounds them.

    The whole step goes inside `in_use`, and `refresh` comes before it, outside any Replay. Between steps, change the
    weights with `load_state_dict` or an operator such as `-=`, and not through `.data`, which nothing can notice.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self.buffers: RoundedBuffers = {}
        self.versions: list[int] | None = None  # of the parameters, when the copies last agreed with them

    def current_versions(self) -> list[int]:
        return [parameter.storage.version for parameter in self.parameters]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with set_to(_rounded, self.buffers):
            yield
        if fast_paths_enabled():  # the optimizer's definition writes no copy
            self.versions = self.current_versions()

    def refresh(self) -> None:
        """Rounds the weights again if anything but a step has changed them."""
        if self.buffers and self.versions != self.current_versions():
            for buffer, copy in self.buffers.values():
                copy[...] = to_bfloat16(buffer)
            self.versions = self.current_versions()
