"""Function: a compiled kernel on the GPU, which launcher.py calls once it has checked the arguments."""

import functools
import threading
from typing import Any

from minidl import gpu
from minidl.cuda import compiler

Dimensions = tuple[int, ...]


class Function:
    def __init__(self, source: str, name: str) -> None:
        self.function = compiler.load_module(source).get_function(name)
        self.shared_limit = 0
        self.lock = threading.Lock()

    def launch(self, grid: Dimensions, block: Dimensions, values: tuple[Any, ...], shared: int = 0) -> None:
        """Queues the kernel on the current stream. `values` are GPU arrays, and NumPy values of the exact C types."""
        if shared > self.shared_limit:
            self.raise_shared_limit(shared)
        self.function(grid, block, values, shared_mem=shared)

    def raise_shared_limit(self, shared: int) -> None:
        """The limit on dynamic shared memory belongs to the kernel and not to a launch, so it must never fall."""
        driver = gpu.require_gpu().cuda.driver
        attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.lock:
            if shared > self.shared_limit:
                driver.funcSetAttribute(self.function.ptr, attribute, shared)
                self.shared_limit = shared


@functools.cache
def load_function(source: str, name: str) -> Function:
    return Function(source, name)
