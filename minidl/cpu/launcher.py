"""The one way to run a CPU kernel. A kernel takes raw addresses, so every argument is checked against its parameter."""

import array
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from minidl.cpu import compiler
from minidl.cpu.memory import address_of
from minidl.cpu.threads import Job, get_num_threads, run_jobs
from minidl.ops.window import ceil_div

DTYPES = {name: np.dtype(name) for name in ("float32", "uint8", "int64")}
VIEWS = ("Images", "Weights")  # the records that the launcher fills in from a 4-D array
VALUES_FOR_A_TASK = 1 << 13  # with fewer, handing out the task takes longer than doing it


class Blank(NamedTuple):
    """Stands for a contiguous float32 array that is given only when the launch is run."""

    shape: tuple[int, ...]


class Kernel(NamedTuple):
    """The function `name` of a module of kernels, for vectors of `lanes`: by default the target's narrow ones."""

    module: str
    name: str
    lanes: int | None = None
    activation: str = "piecewise"

    def prepare(self, tasks: int, scratch_floats: int, *arguments: Any) -> "Launch":
        """A launch that can be run many times. `arguments` are the kernel's own, after its task and its scratch."""
        return Launch(self, tasks, scratch_floats, arguments)

    def launch(self, tasks: int, scratch_floats: int, *arguments: Any) -> None:
        self.prepare(tasks, scratch_floats, *arguments).run()

    def launch_over(self, size: int, *arguments: Any) -> None:
        """For a kernel that cuts up `size` values itself, and whose last two parameters are `size` and `tasks`."""
        tasks = task_count(size, size)
        self.launch(tasks, 0, *arguments, size, tasks)


def task_count(values: int, most: int) -> int:
    """How many tasks a pass over that many values gets. With several for each thread, a slow one can be helped."""
    return min(ceil_div(values, VALUES_FOR_A_TASK), most, 4 * get_num_threads())


class Launch:
    """A kernel and its checked arguments, as the row of 64-bit words that it reads."""

    def __init__(self, kernel: Kernel, tasks: int, scratch_floats: int, arguments: tuple[Any, ...]) -> None:
        compiled = compiler.load(kernel.module, kernel.lanes, kernel.activation)[kernel.name]
        self.name = f"{kernel.module}.{kernel.name}"
        self.address = compiled.address
        self.tasks = tasks
        self.scratch_floats = scratch_floats
        self.arguments = arguments  # keeps the arrays alive
        self.words = array.array("q")
        self.blanks: list[tuple[int, tuple[int, ...]]] = []  # the word, and the shape of the array that goes there
        if tasks < 1 or len(arguments) != len(compiled.parameters):
            raise TypeError(f"{self.name} takes {len(compiled.parameters)} arguments, and at least one task")
        for value, kind in zip(arguments, compiled.parameters, strict=True):
            self.add(value, kind)

    def add(self, value: Any, kind: Any) -> None:
        """Appends the words of one argument. `words` itself refuses what is not a whole number."""
        if kind == "int":
            self.words.append(value)
        elif kind == "float":
            self.words.frombytes(struct.pack("d", value))
        elif type(kind) is str:
            self.add_pointer(value, kind)
        elif kind["record"] in VIEWS:
            self.add_view(value, kind["record"])
        elif type(value).__name__ != kind["record"]:
            raise TypeError(f"{self.name} needs a {kind['record']}, not a {type(value).__name__}")
        elif kind["only_ints"]:
            self.words.extend(value)
        else:
            for field, field_kind in zip(value, kind["fields"], strict=True):
                self.add(field, field_kind)

    def add_pointer(self, value: Any, dtype: str) -> None:
        if value is None:
            self.words.append(0)
        elif isinstance(value, Blank):
            self.blanks.append((len(self.words), value.shape))
            self.words.append(0)
        else:
            self.check(value, dtype, contiguous=True)
            self.words.append(address_of(value))

    def add_view(self, value: Any, record: str) -> None:
        """The address, the four lengths, and the steps. Those of Images leave out the channels', which must be 1."""
        if isinstance(value, Blank):
            self.add_pointer(value, "float32")
        else:
            self.check(value, "float32", contiguous=False)
            self.words.append(address_of(value))
        # NumPy ignores the stride of an axis of length 1, so even a contiguous array may have any there. A kernel may
        # use that step to index another array of the same shape.
        if isinstance(value, Blank) or value.flags.c_contiguous:
            steps = [math.prod(value.shape[axis + 1 :]) for axis in range(4)]
        else:
            steps = [stride // 4 for stride in value.strides]
        if len(value.shape) != 4 or (record == "Images" and steps[3] != 1 and value.shape[3] != 1):
            raise TypeError(f"{self.name} needs {record} with four axes, whose channels lie side by side")
        self.words.extend(value.shape)
        self.words.extend(steps[:3] if record == "Images" else steps)

    def check(self, value: Any, dtype: str, contiguous: bool) -> None:
        if type(value) is not np.ndarray or value.dtype != DTYPES[dtype]:
            raise TypeError(f"{self.name} needs a NumPy array of {dtype}, not {getattr(value, 'dtype', type(value))}")
        flags = value.flags
        if not flags.aligned or (contiguous and not flags.c_contiguous):
            raise TypeError(f"{self.name} needs a contiguous, aligned array, not one with strides {value.strides}")

    def run(self, *arrays: np.ndarray) -> None:
        """Runs all the tasks. `arrays` are for the blanks, in their order."""
        words = self.words[:]  # several threads may run one launch
        for (position, shape), value in zip(self.blanks, arrays, strict=True):
            self.check(value, "float32", contiguous=True)
            if value.shape != shape:
                raise TypeError(f"{self.name} was prepared for shape {shape}, not {value.shape}")
            words[position] = address_of(value)
        run_jobs([Job(self.address, self.tasks)], self.scratch_floats, words.buffer_info()[0])
