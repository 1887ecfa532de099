"""SideStream: lets other threads copy to the GPU, and run small kernels on it, beside the stream that trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minidl.devices import Array
from minidl.gpu import require_gpu

# By device. CuPy's pool keeps free memory for each stream, so we make few streams, and never drop one.
_idle_streams: dict[int, list[Any]] = {}


class SideStream:
    """Make it on the thread that trains, whose device and stream it notes. Any thread may then use it."""

    def __init__(self) -> None:
        self.cupy = require_gpu()
        self.device = self.cupy.cuda.Device()
        self.main_stream = self.cupy.cuda.get_current_stream()

    @contextmanager
    def stream(self) -> Iterator[Any]:
        """A stream, current inside the block. Its work is done when the block ends, so any stream may read it."""
        cuda = self.cupy.cuda
        # A new thread starts on GPU 0. `with device` would go back there, which opens a context on another's GPU.
        self.device.use()
        idle = _idle_streams.setdefault(self.device.id, [])
        try:
            stream = idle.pop()
        except IndexError:
            stream = cuda.Stream(non_blocking=True)
        try:
            with stream:
                yield stream
        finally:
            stream.record(cuda.Event(block=True, disable_timing=True)).synchronize()  # sleeps, and does not spin
            idle.append(stream)

    @contextmanager
    def filling(self, shape: tuple[int, ...], dtype: Any) -> Iterator[Array]:
        """A new array to fill on a side stream, which the main stream may drop while it still has work queued on it."""
        with self.stream() as stream:
            with self.main_stream:  # the pool then hands its memory on only to later work of that stream
                array = self.cupy.empty(shape, dtype)
            stream.wait_event(self.main_stream.record())  # for what was queued on that memory before
            yield array
