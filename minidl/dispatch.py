"""Chooses between an op's definition and a fast path for it.

Each op is defined once, by a function on plain arrays that is marked `replaceable`. The packages `fused`, `cpu` and
`cuda` each have a table, `KERNELS`, of fast paths for such functions. A call runs the first that accepts its arguments,
or else the definition, so the engine works without those packages. Set MINIDL_DEBUG=1 to see which.
"""

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from minidl.devices import device_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Kernel = TypeVar("Kernel", bound=Callable[..., Any])

DEBUG = os.environ.get("MINIDL_DEBUG") == "1"

_fast_paths_enabled = ContextVar("fast_paths_enabled", default=True)


@contextmanager
def reference() -> Iterator[None]:
    """Inside it, this thread runs every op by its definition, with no fast path and no fusion."""
    token = _fast_paths_enabled.set(False)
    try:
        yield
    finally:
        _fast_paths_enabled.reset(token)


def fast_paths_enabled() -> bool:
    """False inside `with minidl.reference():`."""
    return _fast_paths_enabled.get()


class FastPath(NamedTuple):
    """A kernel, and the test of whether it can serve a call. Both take the definition's arguments, by position."""

    kernel: Callable[..., Any]
    accepts: Callable[..., bool]


KernelTable = Mapping["replaceable[..., Any]", Sequence[FastPath]]


@functools.cache
def kernel_table(package: str) -> KernelTable:
    """The table of "fused", "cpu" or "cuda". It is imported on first use, and is empty if the package is absent."""
    name = f"minidl.{package}"
    table: KernelTable = getattr(importlib.import_module(name), "KERNELS", {}) if importlib.util.find_spec(name) else {}
    return table


class replaceable(Generic[Arguments, Result]):
    """Decorates a function on plain arrays, so that a fast path can run in its place. `.reference` is the original."""

    def __init__(self, reference: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, reference)
        self.reference = reference
        self.own_fast_paths: list[FastPath] = []

    def replace_when(self, accepts: Callable[..., bool]) -> Callable[[Kernel], Kernel]:
        """A decorator that gives a kernel to a function outside minidl's tables. The newest is asked first."""

        def add(kernel: Kernel) -> Kernel:
            self.own_fast_paths.insert(0, FastPath(kernel, accepts))
            return kernel

        return add

    def choose(self, args: tuple[Any, ...]) -> Callable[..., Result]:
        """The function that serves these arguments. The first of them decides the device."""
        if args and _fast_paths_enabled.get():
            table_paths = kernel_table("fused").get(self) or kernel_table(device_of(args[0])).get(self, ())
            for fast_path in (*self.own_fast_paths, *table_paths):
                if fast_path.accepts(*args):
                    return fast_path.kernel
        return self.reference

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        positional: tuple[Any, ...] = args
        keywords: dict[str, Any] = kwargs
        if keywords:  # a kernel may have other names for its parameters
            bound = inspect.signature(self.reference).bind(*args, **kwargs)
            bound.apply_defaults()
            positional = bound.args
            keywords = bound.kwargs
        chosen = self.choose(positional)
        if DEBUG:
            self.report(chosen, positional)
        return chosen(*positional, **keywords)

    def report(self, chosen: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Prints a line such as `convolve(float32[1, 8, 8, 3], float32[3, 3, 3, 16]) -> reference`."""
        arrays = ", ".join(f"{arg.dtype}{list(arg.shape)}" for arg in args if hasattr(arg, "dtype"))
        name = "reference" if chosen is self.reference else f"{chosen.__module__}.{getattr(chosen, '__name__', chosen)}"
        print(f"{self.reference.__name__}({arrays}) -> {name}", file=sys.stderr)
