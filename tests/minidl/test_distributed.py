"""Several processes, each with a GPU of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl

pytest.importorskip("mpi4py")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]

# Each process simulates a machine with `gpus` GPUs, and notes each that it makes current or runs a kernel on.
SIMULATED_MACHINE = """
import contextlib, ctypes, sys, types, numpy, pytest, simulator, minidl
from mpi4py import MPI

def all_reduce(source, target, count, kind, operation, stream):
    assert simulator.arrays.capture.tape is None, "NCCL was called in a capture"
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, numpy.frombuffer((ctypes.c_float * count).from_address(target), "f"))

sys.modules["cupy.cuda.nccl"] = types.SimpleNamespace(
    NcclCommunicator=lambda *_: types.SimpleNamespace(allReduce=all_reduce),
    get_unique_id=bytes, NCCL_FLOAT32=0, NCCL_SUM=0,
)
stack = contextlib.ExitStack()
cupy = stack.enter_context(simulator.simulated_gpu(pytest.MonkeyPatch(), 86, gpus={gpus}))
rank = MPI.COMM_WORLD.rank
"""
SELECT = """
with minidl.distributed.job() as world:
    try:
        outcome = world.select_device()
    except minidl.DeviceError as error:
        outcome = str(error)
    outcomes = world.gather(f"{outcome} {sorted(cupy.contexts)}")
    if rank == 0:
        print(*outcomes, sep="\\n")
"""
# A linear fit, in which the processes meet new shapes, and so capture, at different steps.
FIT = """
import numpy as np, minidl
from minidl import Tensor, nn, optim

minidl.distributed.BUCKET = 8
with minidl.distributed.job() as world:
    device = world.select_device("{device}")
    weights = [nn.Parameter(minidl.to_device(np.ones(8, np.float32), device)) for _ in range(2)]
    optimizer = optim.SGD(weights, lr=0.05)
    parallel = minidl.distributed.DataParallel(optimizer, world)

    def learn(x, weight):
        error = Tensor(x) * weights[0] * weights[1] - 3
        loss = (error * error).mean()
        parallel.backward(loss, weight)
        optimizer.step(zero_grad=True)
        return loss.data

    step = minidl.Replay(learn, device)
    rng = np.random.default_rng(0)
    for length in (4, 3, 4, 3, 4, 3):
        own = rng.random((length, 8), np.float32)[world.rank :: world.size]
        step(x=own, weight=np.array(len(own) / length, np.float32))
    assert device == "cpu" or len(step.graph_cache.graphs) == 1 + world.rank
    np.save(f"{folder}/{{world.size}}-{{world.rank}}", np.stack([weight.numpy() for weight in weights]))
"""


def output_of(script, processes, **variables):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    paths = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT), str(ROOT / "tests")])
    command = [mpiexec, "-n", str(processes), sys.executable, "-c", script]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths} | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_each_process_opens_only_its_own_gpu(simulator_works):
    side_stream = """
import threading
def use_a_side_stream(side_stream=minidl.cuda.SideStream()):
    with side_stream.stream():
        cupy.ones(1)
thread = threading.Thread(target=use_a_side_stream)
thread.start()
thread.join()
assert cupy.contexts == {rank}, cupy.contexts
"""
    assert output_of(SIMULATED_MACHINE.format(gpus=2) + SELECT + side_stream, 2) == ["cuda [0]", "cuda [1]"]


def test_more_processes_than_gpus_are_refused_before_any_is_opened(simulator_works):
    outcomes = output_of(SIMULATED_MACHINE.format(gpus=1) + SELECT, 2)
    assert len(outcomes) == 2
    assert all("has 2 processes but 1 GPU(s)" in outcome and outcome.endswith("[]") for outcome in outcomes)


@pytest.mark.parametrize("failing", ["rank == 1", "True"])
def test_no_process_falls_back_to_the_cpu_alone(simulator_works, failing):
    full_gpu = f"""
def ones(_):
    raise MemoryError("it is full")
if {failing}:
    cupy.ones = ones
"""
    outcomes = output_of(SIMULATED_MACHINE.format(gpus=2) + full_gpu + SELECT, 2)
    assert len(outcomes) == 2
    wanted = "cpu" if failing == "True" else "process 1, on "
    assert all(outcome.startswith(wanted) for outcome in outcomes)


def assert_two_gpus_match_one_cpu(folder, prelude="", **variables):
    output_of(FIT.format(device="cpu", folder=folder), 1)
    output_of(prelude + FIT.format(device="cuda", folder=folder), 2, **variables)
    one, first, second = (np.load(folder / f"{name}.npy") for name in ("1-0", "2-0", "2-1"))
    assert np.array_equal(first, second)
    assert first == pytest.approx(one, rel=1e-5) and (one > 1.01).all()


def test_two_simulated_gpus_stay_identical_though_they_capture_at_different_steps(simulator_works, tmp_path):
    assert_two_gpus_match_one_cpu(tmp_path, SIMULATED_MACHINE.format(gpus=2))


def test_two_gpus_stay_identical_through_nccl(real_gpu, tmp_path):
    if minidl.require_gpu().cuda.runtime.getDeviceCount() < 2 or not minidl.cuda.tensor_cores.available():
        pytest.skip("needs two GPUs with tensor cores")
    assert_two_gpus_match_one_cpu(tmp_path)
