"""What each mechanism of the GPU path gains: one job of ours.py with each of them off in turn, as a Markdown table.

    python benchmarks/ablation.py MODEL train|infer BATCH [--kernels]

The job is timed twice with everything on, and the difference between those two is the noise. `--kernels` adds the time
of each kernel, from PyTorch's profiler.
"""

import argparse
import os
import statistics
from collections import defaultdict
from unittest import mock

import minidl
from minidl import cuda
from minidl.cuda import arrays, autotune, bulk, widen
from minidl.cuda.candidates import Candidate
from minidl.cuda.fusion.decorator import Fusion
from minidl.fused.block import WeightCache

import ours
import turns

TURN_SECONDS = 0.08
TURN_COUNT = 5


def disable_autotuning():
    return mock.patch.dict(os.environ, MINIDL_AUTOTUNE="0")


def disable_widening():
    table = {
        definition: [path for path in paths if path.kernel.__module__ != widen.__name__]
        for definition, paths in cuda.KERNELS.items()
    }
    return mock.patch.dict(cuda.KERNELS, table)


def disable_bulk():
    """Each array is then zeroed or rounded by a launch of its own."""
    zeros = minidl.require_gpu().zeros
    return mock.patch.multiple(bulk, zeros=zeros, rounded=arrays.to_bfloat16, rounded_copy=lambda weights: None)


def disable_tracer():
    return mock.patch.object(Fusion, "__call__", lambda self, *args, **kwargs: self.function(*args, **kwargs))


MECHANISMS = {
    "autotuning": disable_autotuning,
    "widen": disable_widening,
    "bulk": disable_bulk,
    "tracer": disable_tracer,
}


def synchronize():
    minidl.require_gpu().cuda.Device().synchronize()


def time_job(job):
    """The median milliseconds of a call, in a graph that is captured now."""
    WeightCache.generation += 1  # which makes every Replay start again
    turns.timed(job, synchronize, calls=3)
    calls = max(round(TURN_SECONDS / turns.timed(job, synchronize, calls=1)), 1)
    return 1e3 * statistics.median(turns.timed(job, synchronize, calls) for _ in range(TURN_COUNT))


def profile_kernels(job):
    """The (name, start, microseconds) of each kernel in one call. A GEMM's name has its shape and its tile."""
    import torch

    gemm_names = []
    run = Candidate.run

    def record_gemm(candidate, gemm):
        shape = f"{gemm.geometry.rows}x{gemm.geometry.cols} {autotune.describe(gemm)}"
        gemm_names.append(f"conv {shape}: {candidate}")
        run(candidate, gemm)

    with mock.patch.object(Candidate, "run", record_gemm):
        time_job(job)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        turns.timed(job, synchronize, calls=3)
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events = sorted(events, key=lambda event: event.time_range.start)[-(len(events) // 3) :]
    names = iter(gemm_names[-sum(event.name == "conv" for event in events) :])
    return [(next(names) if e.name == "conv" else e.name, e.time_range.start, e.device_time) for e in events]


def print_kernels(kernels):
    times = defaultdict(list)
    for name, _, microseconds in kernels:
        times[name[:110]].append(microseconds)
    print("\n| Kernel | Launches | Total, us |\n| --- | --- | --- |")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"| {name} | {len(each)} | {sum(each):.1f} |")
    print(f"| All | {len(kernels)} | {sum(map(sum, times.values())):.1f} |\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("job", choices=["train", "infer"])
    turns.add_arguments(parser)
    parser.add_argument("--kernels", action="store_true", help="also a row for each kernel")
    args = parser.parse_args()

    job = ours.build_job(args)
    times = {"all on": time_job(job)}
    for name, disable in MECHANISMS.items():
        with disable():
            times[f"no {name}"] = time_job(job)
    times["all on again"] = time_job(job)
    print(f"| Job, batch | {' | '.join(times)} |\n|{' --- |' * (len(times) + 1)}")
    print(f"| {args.model} {args.job} {args.batch} | {' | '.join(f'{ms:.3f}' for ms in times.values())} |")
    if args.kernels:
        print_kernels(profile_kernels(job))


if __name__ == "__main__":
    main()
