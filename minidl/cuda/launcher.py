"""The one way to launch a kernel. CuPy checks nothing, so every argument is checked against the C signature here."""

import functools
import itertools
import math
import numbers
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.cuda import compiler
from minidl.cuda.function import Function, load_function
from minidl.devices import Array, on_gpu
from minidl.gpu import DeviceError
from minidl.ops.window import ceil_div

# For each C type, NumPy's name for it.
DTYPES = {
    "bool": "bool",
    "u8": "uint8",
    "int": "int32",
    "i64": "int64",
    "u64": "uint64",
    "bf16": "bfloat16",
    "float": "float32",
    "double": "float64",
}
C_TYPES = {dtype: c_type for c_type, dtype in DTYPES.items()}
VECTOR_DTYPES = {"Bf16x8": "bfloat16", "Floatx4": "float32", "float4": "float32"}
VECTOR_BYTES = 16
MAX_ELEMENTS = 2**31 - 2**24  # kernels index with ints, and look a little past the end before they stop
WARP_SIZE = 32
THREADS = 256  # in a block, unless a kernel asks for something else

Dimensions = int | tuple[int, ...]


class Parameter(NamedTuple):
    """One parameter of a kernel, as its source declares it."""

    name: str
    c_type: str
    is_pointer: bool
    fields: tuple[str, ...]  # the ints of a struct, in order
    has_pitch: bool = False  # the next parameter in C is this pointer's pitch


@dataclass(frozen=True)
class Kernel:
    """An `extern "C" __global__` function in a .cu file.

    Its arguments go by position, or by their names in C. A pointer takes a contiguous GPU array of its type, or None. A
    struct of ints takes a NamedTuple with the same name and fields. A pointer with a `Pitch` after it also takes some
    of the channels of a wider array. The pitch is not an argument: it is filled in here.
    """

    path: Path
    name: str
    defines: tuple[tuple[str, str], ...] = ()

    def of(self, **defines: object) -> "Kernel":
        """The variant with these macros as well. A dtype stands for its C type."""
        more = tuple((name, macro_text(value)) for name, value in defines.items())
        return replace(self, defines=self.defines + more)

    @property
    def source(self) -> str:
        macros = "".join(f"#define {name} {text}\n" for name, text in self.defines)
        return macros + compiler.read_source(self.path)

    def launch(self, grid: Dimensions, block: Dimensions, /, *args: Any, shared: int = 0, **named: Any) -> None:
        """Queues the kernel on the current stream, with `shared` bytes of dynamic shared memory for each block."""
        parameters = signature(self)
        if len(args) + len(named) != len(parameters):
            raise TypeError(f"{self.name} takes {len(parameters)} arguments, not {len(args) + len(named)}")
        rest = [parameter.name for parameter in parameters[len(args) :]]
        if named.keys() != set(rest):
            raise TypeError(f"{self.name} has {sorted(rest)} left to be named, not {sorted(named)}")
        arguments = [*args, *(named[name] for name in rest)]
        values = []
        for value, parameter in zip(arguments, parameters, strict=True):
            values.append(convert(value, parameter, self.name))
            if parameter.has_pitch:
                values.append(pitch_argument(value, parameter))
        grid = tuple(grid) if isinstance(grid, tuple) else (grid,)
        block = block if isinstance(block, tuple) else (block,)
        if min(grid) > 0:  # CUDA refuses an empty grid
            get_function(self).launch(grid, block, tuple(values), shared)

    def launch_over(self, count: int, /, *args: Any, **named: Any) -> None:
        """Launches at least `count` threads, along x."""
        self.launch(ceil_div(count, THREADS), THREADS, *args, **named)


@functools.lru_cache(maxsize=None, typed=True)
def kernel(file: str, name: str, **defines: object) -> Kernel:
    """One of the framework's own kernels, from kernels/FILE.cu."""
    return Kernel(compiler.SOURCES / f"{file}.cu", name).of(**defines)


def macro_text(value: object) -> str:
    if isinstance(value, np.dtype):
        return C_TYPES[value.name]
    if isinstance(value, bool):
        return str(int(value))
    return str(value)


@functools.cache
def get_function(kernel: Kernel) -> Function:
    """Cached by the Kernel, because its source takes long to assemble and to hash."""
    return load_function(kernel.source, kernel.name)


@functools.cache
def signature(kernel: Kernel) -> list[Parameter]:
    """The kernel's parameters, read from its source."""
    source = re.sub(r"//.*", "", kernel.source)
    match = re.search(rf"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?{kernel.name}\(([^)]*)\)", source)
    if not match:
        raise ValueError(f"{kernel.path} has no kernel called {kernel.name}")
    parameters: list[Parameter] = []
    for declaration in match[1].split(","):
        words = [word for word in re.findall(r"\w+", declaration) if word not in ("const", "__grid_constant__")]
        c_type = dict(kernel.defines).get(words[0], words[0])  # it may be a macro
        if c_type == "Pitch":
            parameters[-1] = parameters[-1]._replace(has_pitch=True)
        else:
            parameters.append(Parameter(words[-1], c_type, "*" in declaration, int_fields(c_type, source)))
    return parameters


def int_fields(struct: str, source: str) -> tuple[str, ...]:
    """The names of the ints that a struct opens with. Anything else has none."""
    match = re.search(rf"\bstruct {re.escape(struct)}\s*{{((?:\s*int [\w\s,]+;)+)", source)
    return tuple(word for word in re.findall(r"\w+", match[1]) if word != "int") if match else ()


def convert(value: Any, parameter: Parameter, kernel_name: str) -> Any:
    """The value in the form that CuPy must pass for this parameter. Left alone, it passes any number in 64 bits."""
    c_type = parameter.c_type
    what = f"{kernel_name}'s {parameter.name}"
    if parameter.is_pointer:
        return np.uint64(0) if value is None else checked_array(value, c_type, what, parameter.has_pitch)
    if c_type == "int" and isinstance(value, numbers.Integral):
        return np.int32(int(value))  # raises if it does not fit
    if c_type in ("float", "double") and isinstance(value, numbers.Real):
        return np.dtype(DTYPES[c_type]).type(value)
    if type(value).__name__ == c_type and isinstance(value, bytes):
        return by_value(value)
    if type(value).__name__ == c_type and hasattr(value, "_fields"):
        if value._fields != parameter.fields:
            raise TypeError(f"{what} has the fields {parameter.fields} in C, but {value._fields} in Python")
        return by_value(np.array(value, np.int32).tobytes())
    raise TypeError(f"{what} must be {c_type}, not {type(value).__name__}")


def by_value(data: bytes) -> np.ndarray:
    """The bytes as a structured array of one element, which CuPy passes to a kernel by value."""
    return np.frombuffer(data, np.dtype([("bytes", np.uint8, len(data))])).copy()


def pitch_of(array: Array) -> int | None:
    """The elements from one pixel of (..., channels) to the next, or None unless all are evenly spaced and whole."""
    channels: int = array.shape[-1] if array.ndim else 1
    if array.flags.c_contiguous:
        return channels
    if array.strides[-1] != array.itemsize:
        return None
    axes = [(length, stride) for length, stride in zip(array.shape[:-1], array.strides, strict=False) if length > 1]
    for (_, outer_stride), (length, stride) in itertools.pairwise(axes):
        if outer_stride != length * stride:
            return None
    _, pixel_stride = axes[-1]
    pitch: int = pixel_stride // array.itemsize
    return pitch if pitch >= channels else None


def pitch_argument(array: Array | None, parameter: Parameter) -> np.int32:
    """The pitch of a checked array, in units of the pointer's type."""
    if array is None:
        return np.int32(0)
    elements_in_unit = VECTOR_BYTES // array.itemsize if parameter.c_type in VECTOR_DTYPES else 1
    return np.int32((pitch_of(array) or 0) // elements_in_unit)


def checked_array(array: Array, c_type: str, what: str, takes_pitch: bool = False) -> Array:
    """The array, if a kernel can take it as a pointer to that type."""
    dtype = VECTOR_DTYPES.get(c_type) or DTYPES[c_type]
    if not on_gpu(array):
        raise TypeError(f"{what} must be an array on the GPU, not {type(array).__name__}")
    if array.dtype != dtype:
        raise TypeError(f"{what} must be {dtype}, not {array.dtype}")
    pitch = pitch_of(array)
    if pitch is None or not (takes_pitch or array.flags.c_contiguous):
        raise ValueError(f"{what} must be contiguous")
    edges = [array.data.ptr, array.nbytes, pitch * array.itemsize if takes_pitch else 0]
    if c_type in VECTOR_DTYPES and any(edge % VECTOR_BYTES for edge in edges):
        raise ValueError(f"{what} must start and end at multiples of {VECTOR_BYTES} bytes")
    size = math.prod(array.shape[:-1]) * pitch
    if size > MAX_ELEMENTS:
        raise DeviceError(f"{what} has {size:,} elements, too many for one kernel: use a smaller batch")
    return array
