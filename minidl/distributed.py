"""Data-parallel training over MPI: each process takes part of the batch, and an all-reduce adds up their gradients."""

import functools
import importlib
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from minidl.cpu.threads import get_num_threads, set_num_threads
from minidl.cuda import outside_graph
from minidl.devices import Array, device_of, on_gpu, to_device
from minidl.extras import install_hint
from minidl.gpu import DeviceError, import_cupy, require_gpu, select_device
from minidl.optim import Optimizer
from minidl.tensor import Tensor

BUCKET = 1 << 21  # gradients in one all-reduce: large enough for bandwidth, small enough to start early
WORLD_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")  # of MPICH, Open MPI and Slurm


class World:
    """The processes of a job. With no communicator it is this process alone, and needs no MPI."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        self.local_rank = 0  # among the processes on this machine

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank, in every process."""
        return list(self.comm.allgather(value)) if self.comm else [value]

    def all_reduce(self, array: Array) -> None:
        """Replaces the values of a NumPy array by their sum over the processes."""
        if self.comm:
            self.comm.Allreduce(importlib.import_module("mpi4py.MPI").IN_PLACE, array)

    def average(self, array: Array) -> None:
        """Replaces the values of an array, on either device, by their mean over the processes."""
        if self.comm:
            total = to_device(array, "cpu")
            self.all_reduce(total)
            array[...] = to_device(total / self.size, device_of(array))

    def select_device(self, wanted: str | None = None) -> str:
        """The device, as minidl.select_device gives it, but the same in every process and with a GPU for each.

        Call it before anything else uses a GPU. Until then every process is on the first, and would take memory there.
        """
        if self.comm and wanted != "cpu" and self.gpu_check_passes(import_cupy):
            self.take_own_gpu()
            self.gpu_check_passes(require_gpu)
        return select_device(wanted)

    def gpu_check_passes(self, check: Callable[[], Any]) -> bool:
        """True if the check passes in every process, and False if in none. Anything between is a DeviceError in all."""
        problem = None
        try:
            check()
        except DeviceError as error:
            problem = f"process {self.rank}, on {socket.gethostname()}, can't use a GPU as the others do: {error}"
        problems = [problem for problem in self.gather(problem) if problem]
        if 0 < len(problems) < self.size:
            raise DeviceError(problems[0])
        return not problems

    def take_own_gpu(self) -> None:
        """Makes a GPU current that no other process has."""
        cuda = import_cupy().cuda
        # A launcher such as Slurm may show each process only its own GPU, so numbers can't tell them apart.
        number = self.local_rank % cuda.runtime.getDeviceCount()
        properties = cuda.runtime.getDeviceProperties(number)
        gpus = self.gather((socket.gethostname(), properties["pciBusID"], properties["uuid"]))
        for machine in sorted({machine for machine, _, _ in gpus}):
            taken = [(bus, uuid) for other, bus, uuid in gpus if other == machine]
            if len(set(taken)) < len(taken):
                raise DeviceError(
                    f"{machine} has {len(taken)} processes but {len(set(taken))} GPU(s) for them: "
                    "start one process for each GPU, or choose the CPU as the device"
                )
        cuda.Device(number).use()


@functools.cache
def join() -> World:
    """The World that mpiexec or srun started, or else that of this process alone."""
    if all(os.environ.get(name, "1") == "1" for name in WORLD_SIZE_VARIABLES):
        return World()
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"to train in several processes, {install_hint('mpi')} ({error})") from error
    if mpi.COMM_WORLD.size == 1:
        raise DeviceError(
            "the launcher started several processes, but they can't see each other: use the mpiexec of mpi4py's MPI"
        )
    world = World(mpi.COMM_WORLD)
    on_this_machine = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
    world.local_rank = on_this_machine.rank
    cores_for_each = max((os.cpu_count() or 1) // on_this_machine.size, 1)
    set_num_threads(min(get_num_threads(), cores_for_each))
    return world


@contextmanager
def job() -> Iterator[World]:
    """The World of this process. If it fails inside the block, that ends the others, which would wait for it."""
    world = join()
    try:
        yield world
    except BaseException:
        if world.comm:
            importlib.import_module("mpi4py.run").set_abort_status(2)
        raise


class MpiAllReduce:
    """Sums NumPy arrays over the processes, in the background.

    MPI moves data only while it is being called, so a thread of its own makes the calls.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.thread = ThreadPoolExecutor(1)
        self.started: list[Future[None]] = []

    def start(self, array: Array) -> None:
        self.started.append(self.thread.submit(self.world.all_reduce, array))

    def wait(self) -> None:
        while self.started:
            self.started.pop().result()


class NcclAllReduce:
    """Sums GPU arrays over the processes, on a stream of its own.

    NCCL's processes find each other through an id, which goes over MPI. NCCL itself then listens on TCP ports, with no
    encryption, so a job belongs on a network that is trusted.

    Its calls stay out of graphs. All processes would have to capture a call together, but each has its own shapes.
    """

    def __init__(self, world: World) -> None:
        self.cuda = require_gpu().cuda
        try:
            self.nccl = importlib.import_module("cupy.cuda.nccl")
            unique_id = self.nccl.get_unique_id() if world.rank == 0 else None
        except (ImportError, AttributeError) as error:
            raise DeviceError("several GPUs need NCCL: run `pip install nvidia-nccl-cu13`, or -cu12") from error
        self.comm = self.nccl.NcclCommunicator(world.size, world.gather(unique_id)[0], world.rank)
        self.stream = self.cuda.Stream(non_blocking=True)

    def start(self, array: Array) -> None:
        def send() -> None:
            self.stream.wait_event(self.cuda.get_current_stream().record())  # for the kernels that write the array
            address = array.data.ptr
            nccl = self.nccl
            self.comm.allReduce(address, address, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self.stream.ptr)

        outside_graph(send)

    def wait(self) -> None:
        outside_graph(lambda: self.cuda.get_current_stream().wait_event(self.stream.record()))


class Bucket(NamedTuple):
    """Neighbouring parameters, whose gradients go in one all-reduce."""

    parameters: list[Tensor]
    grads: Array  # their part of the optimizer's flat buffer


def make_buckets(optimizer: Optimizer) -> list[Bucket]:
    """The optimizer's parameters, in runs of at least BUCKET values."""
    buckets = []
    members: list[Tensor] = []
    start = 0
    for parameter, own_range in zip(optimizer.parameters, optimizer.ranges, strict=True):
        members.append(parameter)
        if own_range.stop - start >= BUCKET or parameter is optimizer.parameters[-1]:
            buckets.append(Bucket(members, optimizer.grads[start : own_range.stop]))
            members = []
            start = own_range.stop
    return buckets


class DataParallel:
    """Runs backward, and all-reduces the gradients in buckets, each as soon as backward is done with it.

    Every process must run the same layers, so that they all finish their buckets in the same order.
    """

    def __init__(self, optimizer: Optimizer, world: World) -> None:
        self.all_reduce = NcclAllReduce(world) if on_gpu(optimizer.grads) else MpiAllReduce(world)
        self.buckets = make_buckets(optimizer)

    def backward(self, loss: Tensor, weight: Array) -> None:
        """Leaves the whole batch's gradients in every process. `weight` is this process's fraction of that batch."""
        bucket_of: dict[int, int] = {}  # by the parameter's id, for those that train
        for number, bucket in enumerate(self.buckets):
            bucket_of |= {id(parameter): number for parameter in bucket.parameters if parameter.requires_grad}
        gradients_due = Counter(bucket_of.values())

        def on_leaf_done(leaf: Tensor) -> None:
            number = bucket_of.get(id(leaf))
            if number is not None:
                gradients_due[number] -= 1
                if gradients_due[number] == 0:
                    self.all_reduce.start(self.buckets[number].grads)

        loss.backward(weight, on_leaf_done=on_leaf_done)
        for number, due in gradients_due.items():
            if due:  # the loss does not depend on one of its parameters
                self.all_reduce.start(self.buckets[number].grads)
        self.all_reduce.wait()
