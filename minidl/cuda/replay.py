"""Replay: a step that takes arrays from anywhere, and that on a GPU with tensor cores becomes one CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

from minidl.cuda import bulk, tensor_cores
from minidl.cuda.graph import GraphCache
from minidl.devices import to_device
from minidl.dispatch import fast_paths_enabled
from minidl.gpu import explained_errors
from minidl.trees import map_leaves


class Replay:
    """Calls `function(**arguments)` with their arrays moved to `device`. It returns an array, a tuple of them, or None.

    On the tensor-core paths, the second call with the same shapes and other arguments is captured, and later ones
    replay it with no Python run. So the function may depend only on its arguments and on arrays that are updated in
    place, such as weights and an optimizer's state, and it must not read anything back to the host. With `to_host`,
    the results come as NumPy arrays, which saves copying them out of the graph's memory first. Threads may share it.
    """

    def __init__(self, function: Callable[..., Any], device: str, *, to_host: bool = False) -> None:
        self.function = function
        self.device = device
        self.to_host = to_host
        self.graph_cache = GraphCache(to_host) if device == "cuda" and tensor_cores.available() else None

    def __call__(self, **arguments: Any) -> Any:
        with explained_errors():
            arrays = {name: to_device(x, self.device) for name, x in arguments.items() if hasattr(x, "shape")}
            others = {name: value for name, value in arguments.items() if name not in arrays}
            function = functools.partial(self.call, **others)
            if self.graph_cache is None or not fast_paths_enabled():
                result = function(**arrays)
            else:
                shapes = [(name, array.shape, array.dtype) for name, array in arrays.items()]
                result = self.graph_cache.run((*shapes, *others.items()), function, arrays)
            return map_leaves(lambda x: None if x is None else to_device(x, "cpu"), result) if self.to_host else result

    def call(self, /, **arguments: Any) -> Any:
        with bulk.one_call():
            return self.function(**arguments)
