"""CUDA graphs: a function's launches are captured once and then replayed, so that the GPU never waits for Python.

A graph holds addresses. So the memory of its temporary arrays must stay its own for as long as it may be replayed.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

from minidl.cuda import bulk
from minidl.devices import Array, to_device
from minidl.fused.block import WeightCache
from minidl.gpu import require_gpu
from minidl.trees import map_leaves

Inputs = dict[str, Array]

HEADROOM = 3  # a call with new shapes may need this many times the memory of those before it


class GraphMemory:
    """A memory pool for graphs. CuPy's own would hand their temporary arrays to other code between replays.

    Several graphs use the same blocks. That is safe because they run one at a time, and results are copied out. It
    holds those graphs, so that they and their memory go together.
    """

    def __init__(self) -> None:
        cuda = require_gpu().cuda
        blocks: list[Any] = []
        graphs: dict[Hashable, CudaGraph] = {}

        def allocate(size: int) -> Any:
            # Short of memory, a pool frees the blocks that look idle, though graphs use them. So we hold each too.
            blocks.append(cuda.Memory(size))
            return cuda.MemoryPointer(blocks[-1], 0)

        def free() -> None:
            graphs.clear()  # first, because their results lie in the pool
            pool.free_all_blocks()
            blocks.clear()

        pool = cuda.MemoryPool(allocate)
        self.malloc = pool.malloc
        self.blocks = blocks
        self.graphs = graphs
        weakref.finalize(self, free).atexit = False  # a pool that is merely dropped never frees its blocks

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in self.blocks)


class CudaGraph:
    """One captured call. It is one graph, or several with calls of `outside_graph` between them."""

    def __init__(self, inputs: Inputs, capture_stream: Any) -> None:
        self.cuda = require_gpu().cuda
        self.inputs = {name: array.copy(order="A") for name, array in inputs.items()}
        self.capture_stream = capture_stream
        self.run_stream = self.cuda.get_current_stream()
        self.parts: list[Callable[[], None]] = []
        self.result: Any = None

    def capture(self, function: Callable[..., Any], memory: GraphMemory) -> None:
        """Records the call. A capture runs no kernel, so each part is also run as it is completed."""
        token = _capturing.set(self)
        try:
            with self.capture_stream, self.cuda.using_allocator(memory.malloc):
                self.capture_stream.begin_capture()
                self.result = function(**self.inputs)
                self.end_part()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the error may have spoilt the capture
                self.capture_stream.end_capture()
            raise
        finally:
            _capturing.reset(token)

    def end_part(self) -> None:
        self.add_part(self.capture_stream.end_capture().launch)

    def add_part(self, part: Callable[[], None]) -> None:
        self.parts.append(part)
        with self.run_stream:
            part()

    def replay(self, inputs: Inputs) -> None:
        bulk.copy_all([(self.inputs[name], array) for name, array in inputs.items()])
        for part in self.parts:
            part()


_capturing: ContextVar[CudaGraph | None] = ContextVar("capturing", default=None)


def outside_graph(action: Callable[[], None]) -> None:
    """Calls `action` here, also in every replay. It is for work that must not be captured, and allocates nothing."""
    graph = _capturing.get()
    if graph is None:
        action()
    else:
        graph.end_part()
        graph.add_part(action)
        graph.capture_stream.begin_capture()


class GraphCache:
    """The graphs of one function, by key. A key's first call runs eagerly, its second is captured, and the rest replay.

    The eager call compiles the kernels and makes whatever outlives a call, which a capture must not do. Nothing here
    waits for the whole device, because that would invalidate a capture on another thread.
    """

    def __init__(self, to_host: bool) -> None:
        self.cupy = require_gpu()
        self.to_host = to_host
        self.lock = threading.RLock()  # all calls share the graphs' inputs, temporary arrays and results
        self.last_call = self.cupy.cuda.Event(disable_timing=True)  # the next may be on another stream
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        self.memory = GraphMemory()
        self.warmed_up: set[Hashable] = set()
        self.can_capture = True
        self.weights_generation = WeightCache.generation

    @property
    def graphs(self) -> dict[Hashable, CudaGraph]:
        return self.memory.graphs

    def run(self, key: Hashable, function: Callable[..., Any], inputs: Inputs) -> Any:
        """The result of function(**inputs). Calls with the same key must launch the same kernels."""
        stream = self.cupy.cuda.get_current_stream()
        with self.lock:
            stream.wait_event(self.last_call)
            try:
                return self.run_locked(key, function, inputs)
            finally:
                self.last_call.record(stream)

    def run_locked(self, key: Hashable, function: Callable[..., Any], inputs: Inputs) -> Any:
        if self.weights_generation != WeightCache.generation:  # copies of weights that the graphs read may be gone
            self.weights_generation = WeightCache.generation
            self.warmed_up.clear()
            self.drop_graphs()
        if key in self.graphs:
            self.graphs[key].replay(inputs)
        elif key in self.warmed_up and self.can_capture:
            self.capture(key, function, inputs)
        if key in self.graphs:
            return map_leaves(self.copy_output, self.graphs[key].result)
        self.make_room()  # an eager call can't use the graphs' memory
        self.warmed_up.add(key)
        return function(**inputs)

    def copy_output(self, array: Array | None) -> Array | None:
        """A copy of one of a graph's results, which the next call overwrites."""
        if array is None:
            return None
        return to_device(array, "cpu") if self.to_host else array.copy()

    def capture(self, key: Hashable, function: Callable[..., Any], inputs: Inputs) -> None:
        """Captures and runs the call, unless CuPy refuses. Then nothing has run, and `can_capture` is False."""
        if all(total_bytes(inputs) > total_bytes(graph.inputs) for graph in self.graphs.values()):
            self.make_room()  # the blocks of smaller calls are too small for its arrays, so it would need its own
        graph = CudaGraph(inputs, self.stream)
        self.cupy.get_default_memory_pool().free_all_blocks()  # what the eager call used
        try:
            graph.capture(function, self.memory)
            self.graphs[key] = graph
            return
        except MemoryError:
            if graph.parts or not self.graphs:  # it can't be run again, or it would fare no better
                raise
        except RuntimeError as error:
            # CuPy refuses matmul, which some layers need, and copies from the host.
            if graph.parts or "captur" not in str(error):
                raise
            warnings.warn(f"this step can't be a CUDA graph, so it runs call by call ({error})", stacklevel=5)
            self.can_capture = False
        self.drop_graphs()
        if self.can_capture:
            self.capture(key, function, inputs)

    def make_room(self) -> None:
        """Drops the graphs if the card may not have room for another call beside them."""
        if self.memory.nbytes:
            free_bytes, _ = self.cupy.cuda.Device().mem_info
            if free_bytes < HEADROOM * self.memory.nbytes:
                self.drop_graphs()

    def drop_graphs(self) -> None:
        """Gives their memory back. Each is captured again when its key next comes."""
        self.last_call.synchronize()
        self.memory = GraphMemory()


def total_bytes(inputs: Inputs) -> int:
    return sum(array.nbytes for array in inputs.values())
