"""Chooses the tensor-core kernel for this GPU. We can't try every card and driver, so it must first pass a check."""

import functools
import os
from types import ModuleType

from minidl import gpu
from minidl.cuda import autotune, hopper, mma, trials
from minidl.cuda.candidates import choose_by_rule
from minidl.cuda.gemm import Gemm

GEMM_KERNELS = {"hopper": hopper, "mma": mma}


@functools.cache
def worst_error(kernel: ModuleType) -> float:
    """The largest relative error in the kernel's start-up check, or NaN if it gave NaN."""
    return trials.measure_worst_error(trials.make_kernel_trials(kernel))


def usable() -> list[str]:
    """The names of the kernels that this GPU has the instructions for, best first."""
    if gpu.capability() == 90:
        return ["hopper", "mma"]
    return ["mma"] if gpu.capability() >= 80 else []


def passes_check(name: str) -> bool:
    """Whether that kernel agrees with the reference code here. If not, there is a warning."""
    return trials.passes_check(name, lambda: worst_error(GEMM_KERNELS[name]))


@functools.cache
def chosen() -> ModuleType | None:
    """The best kernel that works here, or None. MINIDL_CONV can name one instead, or `float32` for none."""
    wanted = os.environ.get("MINIDL_CONV")
    choices = [*usable(), "float32"]
    if wanted and wanted not in choices:
        raise gpu.DeviceError(f"MINIDL_CONV={wanted} does not suit this GPU: use {' or '.join(choices)}")
    for name in usable():
        if (not wanted or name == wanted) and passes_check(name):
            get_autotuner(GEMM_KERNELS[name])  # its checks must run now, and not inside a capture
            return GEMM_KERNELS[name]
    return None


def available() -> bool:
    return chosen() is not None


@functools.cache
def get_autotuner(kernel: ModuleType) -> autotune.Autotuner:
    """The autotuner for a GPU on which `kernel` is chosen. On Hopper, mma takes part too if it passes its check."""
    return autotune.Autotuner([hopper, mma] if kernel is hopper and passes_check("mma") else [kernel])


def run(*gemms: Gemm) -> None:
    """Launches each with the kernel and tile that the autotuner picks, or else the rule."""
    autotuner = get_autotuner(chosen())
    for gemm in gemms:
        candidate = autotuner.choose(gemm) if autotune.is_enabled() else choose_by_rule(autotuner.kernels, gemm)
        candidate.run(gemm)
