"""Arrays for the kernels' results, from a pool like CuPy's.

Each large array from NumPy is fresh pages from the system, and faulting them in takes longer than a layer's work on
them. The pool keeps a few large chunks, cuts arrays from them, and lets a chunk go when it has been idle for a while.
"""

import bisect
import collections
import math
import os
import threading
from typing import Any

import numpy as np

ALIGNMENT = 64  # bytes in a cache line. A vector that straddles two is loaded at half the speed
CHUNK_BYTES = 128 << 20  # at least. Its pages take no memory until they are first used
IDLE_SECONDS = 5.0
MAX_SKIPPED_GAPS = 64
MAX_FIRST_FITS = 256


def address_of(array: np.ndarray) -> int:
    """Where the array's first value is."""
    owner = array.base
    if type(owner) is Block:  # it came straight from the pool: the base of a view is the array, not the block
        return owner.address
    return int(array.__array_interface__["data"][0])


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """An array outside the pool, for what is kept for long. It starts on a cache line."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -address_of(buffer) % ALIGNMENT)


def padded_bytes(shape: tuple[int, ...]) -> int:
    """The room that a float32 array takes: whole cache lines, and at least one."""
    return (4 * math.prod(shape) // ALIGNMENT + 1) * ALIGNMENT


class Gaps:
    """The free parts of a range of addresses."""

    def __init__(self, start: int, stop: int) -> None:
        self.whole = [start, stop]
        self.gaps = [[start, stop]]  # in order
        self.first_fits: dict[int, int] = {}  # by size: no gap below this address is large enough

    def take(self, size: int) -> int | None:
        """The address of the first gap that is large enough, if any. Low ones are the likeliest to be in cache."""
        first_index = bisect.bisect(self.gaps, [self.first_fits[size]]) if size in self.first_fits else 0
        for index in range(first_index, len(self.gaps)):
            gap = self.gaps[index]
            address, stop = gap
            if stop - address >= size:
                gap[0] += size
                if gap[0] == stop:
                    del self.gaps[index]
                self.note_first_fit(size, address, skipped_count=index - first_index)
                return address
        self.note_first_fit(size, self.whole[1], skipped_count=len(self.gaps) - first_index)
        return None

    def note_first_fit(self, size: int, address: int, skipped_count: int) -> None:
        """Saves later searches a long one, such as past the gaps between thousands of small live arrays."""
        if skipped_count > MAX_SKIPPED_GAPS:
            if len(self.first_fits) >= MAX_FIRST_FITS:
                self.first_fits.clear()
            self.first_fits[size] = address

    def give_back(self, address: int, size: int) -> None:
        """Joins the range to the gaps on either side of it, if they touch."""
        gap = [address, address + size]
        index = bisect.bisect(self.gaps, gap)
        if index < len(self.gaps) and self.gaps[index][0] == gap[1]:
            gap[1] = self.gaps.pop(index)[1]
        if index > 0 and self.gaps[index - 1][1] == address:
            self.gaps[index - 1][1] = gap[1]
            gap = self.gaps[index - 1]
        else:
            self.gaps.insert(index, gap)
        start, stop = gap
        for fit_size, fit_address in self.first_fits.items():
            if start < fit_address and stop - start >= fit_size:
                self.first_fits[fit_size] = start

    def is_all_free(self) -> bool:
        return self.gaps == [self.whole]


class Chunk(Gaps):
    """Memory from which blocks are cut."""

    def __init__(self, size: int) -> None:
        self.memory = aligned_empty((size,), np.uint8)
        super().__init__(address_of(self.memory), address_of(self.memory) + size)
        self.used_lately = True


class Block:
    """The owner of one array's memory. NumPy keeps it alive for as long as the array or any view of it lives."""

    def __init__(self, pool: "Pool", chunk: Chunk, address: int, size: int, shape: tuple[int, ...]) -> None:
        self.returned = pool.returned
        self.range = chunk, address, size
        self.address = address
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": "=f4", "version": 3}

    def __del__(self) -> None:
        self.returned.append(self.range)  # this may run anywhere, even inside the pool's lock, so it only leaves a note


class Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.chunks: list[Chunk] = []
        self.returned = collections.deque[tuple[Chunk, int, int]]()
        self.lock = threading.Lock()

    def collect_returned(self) -> None:
        while self.returned:
            chunk, address, size = self.returned.popleft()
            chunk.give_back(address, size)

    def allocate(self, shape: tuple[int, ...]) -> Block:
        size = padded_bytes(shape)
        with self.lock:
            self.collect_returned()
            for chunk in self.chunks:
                if address := chunk.take(size):
                    chunk.used_lately = True
                    return Block(self, chunk, address, size, shape)
            try:
                self.chunks.append(Chunk(max(CHUNK_BYTES, 4 * size)))
            except MemoryError:  # unused pages cost no memory, but they do count against a limit on address space
                self.chunks.append(Chunk(size))
            if len(self.chunks) == 1:
                self.release_later()
        return self.allocate(shape)

    def release_later(self) -> None:
        timer = threading.Timer(IDLE_SECONDS, self.release_idle_chunks)
        timer.daemon = True
        timer.start()

    def release_idle_chunks(self) -> None:
        """Lets go of the empty chunks that nothing has been cut from since the last call."""
        with self.lock:
            self.collect_returned()
            self.chunks = [chunk for chunk in self.chunks if chunk.used_lately or not chunk.is_all_free()]
            for chunk in self.chunks:
                chunk.used_lately = False
            if self.chunks:
                self.release_later()


POOL = Pool()
if hasattr(os, "register_at_fork"):  # another thread may have been halfway through a change
    os.register_at_fork(after_in_child=POOL.reset)


def empty(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line, with whatever values its memory last held."""
    return np.asarray(POOL.allocate(shape))


def zeros(*shape: int) -> np.ndarray:
    array = empty(*shape)
    array.fill(0)
    return array


def contiguous(array: np.ndarray) -> np.ndarray:
    """The array itself if it is C-contiguous and aligned to its floats, or else such a copy."""
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    copy = empty(*array.shape)
    copy[...] = array
    return copy


def with_contiguous_channels(images: np.ndarray) -> np.ndarray:
    """The array itself if its last axis is contiguous, as in a slice of a concatenation, or else a copy."""
    return images if images.strides[-1] == 4 and images.flags.aligned else contiguous(images)


def is_float32(*arrays: object) -> bool:
    """Whether all are NumPy arrays of float32 with something in them."""
    for array in arrays:  # noqa: SIM110 (this runs for every layer, and all() takes three times as long)
        if type(array) is not np.ndarray or array.dtype != np.float32 or array.size == 0:
            return False
    return True
