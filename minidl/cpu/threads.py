"""The threads that run a kernel's tasks. kernels/team.py is their compiled half."""

import ctypes
import functools
import importlib
import os
import queue
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.cpu import compiler
from minidl.cpu.memory import address_of, aligned_empty
from minidl.cpu.records import CACHE_LINE, FAILED, PAUSE, QUEUE_STEP, QUEUES, THREADS
from minidl.ops.window import ceil_div

MAX_DEFAULT_THREADS = 32  # a layer of these networks has no work for more
PATIENCE = 4000  # times that a worker looks for a task before it sleeps: about a millisecond
C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)

_chosen_count: int | None = None
_own = threading.local()


@functools.cache
def default_count() -> int:
    """One for each core that the process may use, unless OMP_NUM_THREADS asks for fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), cores)
    return min(cores, MAX_DEFAULT_THREADS)


def get_num_threads() -> int:
    """How many threads work on one of the CPU's kernels, the caller included."""
    return _chosen_count or default_count()


def set_num_threads(count: int) -> None:
    """Sets that number. Without Numba there are no kernels, so it sets the BLAS's threads, which do their work."""
    global _chosen_count
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"the number of threads must be a whole number of at least 1, not {count!r}")
    _chosen_count = count
    if not compiler.is_installed():
        importlib.import_module("threadpoolctl").threadpool_limits(count, "blas")


def pause_function() -> int:
    """The address of the system's call that offers this thread's core to any other that wants it."""
    function = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Job(NamedTuple):
    """A launch, as the threads see it."""

    kernel: int  # its address
    tasks: int
    offset: int = 0  # in bytes, of its arguments among those of the jobs that run with it


class Team:
    """The caller and `size - 1` workers, with scratch memory for each. It runs one kernel at a time."""

    def __init__(self, size: int) -> None:
        kernels = compiler.load("team", None, "piecewise")
        self.lead = C_FUNCTION(kernels["lead"].address)
        self.help_out = C_FUNCTION(kernels["help_out"].address)
        self.size = size
        self.board = aligned_empty((QUEUES + size * QUEUE_STEP,), np.int64)
        self.board.fill(0)
        self.board[THREADS] = size
        self.board[PAUSE] = pause_function()
        self.board_address = address_of(self.board)
        self.grow_scratch(CACHE_LINE)
        self.in_use = threading.Lock()
        self.dismissed = False
        self.workers = [Worker(self, number) for number in range(1, size)]

    def grow_scratch(self, floats: int) -> None:
        self.scratch_floats = ceil_div(floats, CACHE_LINE) * CACHE_LINE
        self.scratch = aligned_empty((self.size, self.scratch_floats), np.float32)
        self.scratch.fill(0)  # the microkernel multiplies leftovers too, and random bits could be slow denormals
        self.scratch_address = address_of(self.scratch)

    def run(self, jobs: Sequence[Job], scratch_floats: int, arguments: int) -> None:
        """Runs one job after another, each with the GIL free. `arguments` is an address."""
        if scratch_floats > self.scratch_floats:
            self.grow_scratch(scratch_floats)
        for kernel, tasks, offset in jobs:
            for worker in self.workers:
                if worker.asleep and tasks > 1:
                    worker.wake()
            words = struct.pack("5q", kernel, tasks, arguments + offset, self.scratch_address, 4 * self.scratch_floats)
            self.lead(0, self.board_address, words)
        if self.board[FAILED]:
            self.board[FAILED] = 0
            raise RuntimeError("a CPU kernel raised an exception")

    def dismiss(self) -> None:
        self.dismissed = True
        for worker in self.workers:
            worker.wake()


class Worker(threading.Thread):
    """Stays in compiled code while layers follow each other, and sleeps when they stop."""

    def __init__(self, team: Team, number: int) -> None:
        super().__init__(name=f"minidl-{number}", daemon=True)
        self.team = team
        self.number = number
        self.asleep = False
        self.alarm = queue.SimpleQueue[None]()
        self.start()

    def wake(self) -> None:
        self.asleep = False
        self.alarm.put(None)

    def run(self) -> None:
        while not self.team.dismissed:
            self.team.help_out(self.number, self.team.board_address, struct.pack("q", PATIENCE))
            self.asleep = True
            if not self.team.in_use.locked():  # or else a job was posted while this thread waited for the GIL
                self.alarm.get()
            self.asleep = False


class SharedTeam:
    """The process's one team with workers."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.team: Team | None = None
        self.lock = threading.Lock()

    def get(self) -> Team:
        size = get_num_threads()
        if self.team is None or self.team.size != size:
            with self.lock:
                if self.team is None or self.team.size != size:
                    if self.team:
                        self.team.dismiss()
                    self.team = Team(size)
        return self.team


_shared = SharedTeam()
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads, and may be given other cores
    os.register_at_fork(after_in_child=_shared.reset)
    os.register_at_fork(after_in_child=default_count.cache_clear)


def run_jobs(jobs: Sequence[Job], scratch_floats: int, arguments: int) -> None:
    """Runs them on the shared team or, while another thread has that, on this thread alone, to the same result."""
    team = _shared.get()
    if team.in_use.locked():
        if not hasattr(_own, "team"):
            _own.team = Team(1)
        team = _own.team
    with team.in_use:
        team.run(jobs, scratch_floats, arguments)
