"""What the kernels are compiled for: the width of a vector, and how many rows the microkernel keeps in registers."""

import functools
import json
import os
import threading
from typing import NamedTuple

from minidl.gpu import DeviceError

OPTIONS_VARIABLE = "MINIDL_KERNEL_OPTIONS"  # how the compiler's process is told

LLVM_LOCK = threading.RLock()  # held round every use of llvmlite, its import included
if hasattr(os, "register_at_fork"):  # a child would wait for ever for locks that another thread held in there
    os.register_at_fork(before=LLVM_LOCK.acquire, after_in_parent=LLVM_LOCK.release, after_in_child=LLVM_LOCK.release)


class Target(NamedTuple):
    """A kind of CPU. The microkernel's `rows` x `wide` sums, and the weights beside them, must fit its registers."""

    wide: int  # lanes in a vector
    narrow: int  # the same for layers with few filters, and for passes that are bound by memory
    rows: int


TARGETS = {
    "avx512": Target(wide=32, narrow=16, rows=8),  # 16 of 32 registers, of 16 floats each
    "avx2": Target(wide=16, narrow=8, rows=6),  # 12 of 16 registers, of 8
    "neon": Target(wide=16, narrow=8, rows=6),  # 24 of 32 registers, of 4
}


class Options(NamedTuple):
    """The constants of one compilation."""

    lanes: int
    rows: int
    activation: str
    cpu: str
    features: str

    @classmethod
    def being_compiled(cls) -> "Options":
        if OPTIONS_VARIABLE in os.environ:
            return cls(*json.loads(os.environ[OPTIONS_VARIABLE]))
        return options_for(target().wide, "piecewise")


@functools.cache
def host_features() -> dict[str, bool]:
    """Each instruction set that LLVM knows of, and whether this CPU has it."""
    with LLVM_LOCK:
        from llvmlite import binding

        return dict(binding.get_host_cpu_features())


@functools.cache
def host_name() -> str:
    """LLVM's name for this CPU."""
    with LLVM_LOCK:
        from llvmlite import binding

        return binding.get_host_cpu_name()


@functools.cache
def target() -> Target:
    """The row of TARGETS for this CPU, or the one that MINIDL_CPU names. Any row gives right results on any CPU."""
    name = os.environ.get("MINIDL_CPU") or ("avx512" if host_features().get("avx512f") else "avx2")
    if name not in TARGETS:
        raise DeviceError(f"MINIDL_CPU must be one of {', '.join(TARGETS)}, not {name!r}")
    return TARGETS[name]


def options_for(lanes: int, activation: str) -> Options:
    """For this CPU. Under a target without AVX-512, it is compiled as if the CPU had none."""
    features = dict(host_features())
    if target() != TARGETS["avx512"]:
        features |= {name: False for name in features if name.startswith(("avx512", "avx10"))}
    flags = ",".join(f"+{name}" if present else f"-{name}" for name, present in sorted(features.items()))
    return Options(lanes, target().rows, activation, host_name(), flags)
