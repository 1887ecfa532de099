"""A small deep-learning framework on NumPy and CuPy. docs/internals.md is a tour of it."""

import importlib
from typing import TYPE_CHECKING, Any

from minidl import checkpoint, nn, ops, optim
from minidl.autograd import no_grad
from minidl.devices import Array, array_module, device_of, is_finite, on_gpu, to_device
from minidl.dispatch import fast_paths_enabled, reference, replaceable
from minidl.gpu import DeviceError, explained_errors, require_gpu, select_device
from minidl.gradcheck import gradcheck
from minidl.ops.window import ceil_div
from minidl.precision import scale_pixels
from minidl.random import manual_seed
from minidl.tensor import Function, Tensor

__version__ = "0.2.0"

# The names above are the engine. The rest need a back end, and are imported on first use.
_LAZY_MODULES = ("cpu", "cuda", "distributed", "fused")
_LAZY_NAMES = {"Replay": "cuda.replay", "get_num_threads": "cpu.threads", "set_num_threads": "cpu.threads"}

if TYPE_CHECKING:
    from minidl import cpu, cuda, distributed, fused
    from minidl.cpu.threads import get_num_threads, set_num_threads
    from minidl.cuda.replay import Replay
else:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"minidl.{name}")
        if name in _LAZY_NAMES:
            return getattr(importlib.import_module(f"minidl.{_LAZY_NAMES[name]}"), name)
        raise AttributeError(f"module 'minidl' has no attribute {name!r}")
