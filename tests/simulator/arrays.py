"""CuPy's arrays on NumPy, with CuPy's refusals: no mixing with host arrays, no host reads or matmul in a capture."""

import functools
import operator
import threading
from types import SimpleNamespace

import numpy as np

from minidl import Tensor
from minidl.devices import StandIn


class Capture(threading.local):
    tape = None  # while this thread captures a graph, the calls that it will repeat


capture = Capture()


def refuse_in_capture(what):
    if capture.tape is not None:
        raise NotImplementedError(f"{what} during stream capture")


def unwrap(value):
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("a NumPy array was mixed with GPU arrays")
    if isinstance(value, list | tuple):
        return type(value)(map(unwrap, value))
    return value.host if isinstance(value, ndarray) else value


def call(function, *args, **options):
    """NumPy's result as a GPU array. In a capture, the call is also noted, to be repeated into the same array."""
    first = next(iter(args), None)
    args = unwrap(args)
    options = {key: unwrap(value) for key, value in options.items()}

    def compute():
        with np.errstate(all="ignore"):
            result = function(*args, **options)
        return np.array(result) if isinstance(result, np.generic) else result

    def repeat():
        if isinstance(again := compute(), np.ndarray) and not np.may_share_memory(again, result):
            result[...] = again

    result = compute()
    if capture.tape is not None:
        capture.tape.append(repeat)
    if isinstance(result, tuple):
        return tuple(map(ndarray, result))
    return wrap(result, first) if isinstance(result, np.ndarray) else result


def wrap(result, source):
    """NumPy's result as a GPU array. As in CuPy, it may be `source` itself, or a view with the array that owns it."""
    if not (isinstance(source, ndarray) and np.may_share_memory(result, source.host)):
        return ndarray(result)
    if result is source.host:
        return source
    return ndarray(result, source if source.base is None else source.base)


def check_key(key):
    if any(getattr(part, "dtype", None) == np.bool_ for part in (key if isinstance(key, tuple) else [key])):
        refuse_in_capture("indexing by a mask")


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, host, base=None):
        self.host = host
        self.base = base

    def __array_ufunc__(self, ufunc, method, *args, **options):
        if any(isinstance(arg, Tensor | StandIn) for arg in args):
            return NotImplemented
        if ufunc is np.matmul:
            refuse_in_capture("calling cuBLAS")
        result = call(getattr(ufunc, method), *args, **options)
        return options["out"][0] if "out" in options else result

    def __array__(self, *args, **options):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name.startswith("_") or name == "host":
            raise AttributeError(name)
        value = getattr(self.host, name)
        if name == "T":
            return self.transpose()
        return functools.partial(call, getattr(np.ndarray, name), self) if callable(value) else value

    def __getitem__(self, key):
        check_key(key)
        return call(operator.getitem, self, key)

    def __setitem__(self, key, value):
        check_key(key)
        call(operator.setitem, self, key, value)

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data)

    def get(self):
        refuse_in_capture("a copy to the host")
        return self.host.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()


def asarray(value):
    if isinstance(value, ndarray):
        return value
    refuse_in_capture("a copy from the host")
    return ndarray(np.array(value))


def poisoned(shape, dtype=float):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(1 if array.dtype == bool else 0xFF)
    return array


def function_named(name):
    function = poisoned if name == "empty" else getattr(np, name)

    def on_device(*args, **options):
        if name in ("flatnonzero", "nonzero", "unique"):
            refuse_in_capture(name)
        return call(function, *args, **options)

    on_device.at = lambda *args: call(function.at, *args)
    return on_device
