"""Working through a large array a piece at a time.

Each NumPy operation makes a temporary array as large as its input. On pieces, those stay small and in the cache.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from minidl.devices import Array, on_gpu

ArrayFunction = TypeVar("ArrayFunction", bound=Callable[..., Any])

CHUNK_VALUES = 1 << 16


def chunks(array: Array) -> list[slice]:
    """Slices of the first axis, each of about CHUNK_VALUES values or a single index. A GPU gets one for it all."""
    if on_gpu(array) or array.size <= CHUNK_VALUES:
        return [slice(None)]
    step = max(CHUNK_VALUES // math.prod(array.shape[1:]), 1)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def in_chunks(array_count: int) -> Callable[[ArrayFunction], ArrayFunction]:
    """Decorates a function that treats each index of the first axis on its own, so that it runs chunk by chunk.

    Its first `array_count` arguments are cut alike, unless they are None. It works in place, or returns one array.
    """

    def decorate(function: ArrayFunction) -> ArrayFunction:
        @functools.wraps(function)
        def chunk_by_chunk(*args: Any) -> Any:
            parts = chunks(args[0])
            if len(parts) == 1:
                return function(*args)
            whole = None
            for part in parts:
                pieces = [None if array is None else array[part] for array in args[:array_count]]
                result = function(*pieces, *args[array_count:])
                if result is not None:
                    if whole is None:
                        whole = np.empty((len(args[0]), *result.shape[1:]), result.dtype)
                    whole[part] = result
            return whole

        return cast(ArrayFunction, chunk_by_chunk)

    return decorate
