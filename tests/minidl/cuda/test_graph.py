"""Replay and its graphs: their values, and their memory."""

import gc
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import detection
import minidl
from minidl.cuda import tensor_cores

from helpers import host


def calls_of_python(replay, calls):
    """How many of these calls ran the function, and what each gave."""
    function = replay.function
    ran = []
    replay.function = lambda **arguments: ran.append(None) or function(**arguments)
    results = [replay(**arguments) for arguments in calls]
    return len(ran), results


def test_python_runs_twice_for_each_set_of_shapes_and_other_arguments(gpu_with_graphs):
    calls = [
        {"x": np.full(length, value), "times": times}
        for value in range(4)
        for length, times in [(2, 3), (5, 3), (2, 7)]
    ]
    ran, results = calls_of_python(minidl.Replay(lambda x, times: x * times, gpu_with_graphs), calls)
    assert ran == 6
    assert [host(result).tolist() for result in results] == [(call["x"] * call["times"]).tolist() for call in calls]


def test_the_reference_switch_replays_nothing(gpu_with_graphs):
    replay = minidl.Replay(lambda x: x + 1, gpu_with_graphs)
    calls = [{"x": np.ones(2)}] * 3
    assert calls_of_python(replay, calls)[0] == 2
    with minidl.reference():
        assert calls_of_python(replay, calls)[0] == 3


class Pair(NamedTuple):
    double: object
    triple: object


def test_a_named_tuple_or_none_comes_back_as_it_is(gpu_with_graphs):
    named = minidl.Replay(lambda x: Pair(2 * x, 3 * x), gpu_with_graphs)
    assert [float(named(x=np.array(value)).triple) for value in (1.0, 2.0, 3.0)] == [3, 6, 9]
    silent = minidl.Replay(lambda x: None if (x + 1).size else x, gpu_with_graphs)
    assert [silent(x=np.ones(1)) for _ in range(3)] == [None] * 3


def test_a_step_that_cannot_be_captured_runs_eagerly(gpu_with_graphs):
    replay = minidl.Replay(lambda a: a @ a, gpu_with_graphs)
    with pytest.warns(UserWarning, match="call by call"):
        # Not 1x1, which CuPy multiplies without cuBLAS.
        assert [host(replay(a=np.full((2, 2), value, np.float32)))[0, 0] for value in (1, 2, 3)] == [2, 8, 18]


def test_new_weights_in_a_folded_block_reach_its_graph(gpu_with_graphs):
    block = minidl.fused.ConvBlock(8, 8, 1, activation="linear").to(gpu_with_graphs).fold()

    def predict(pixels):
        with minidl.no_grad():
            return block(minidl.Tensor(minidl.scale_pixels(pixels))).data.astype(np.float32)

    replay = minidl.Replay(predict, gpu_with_graphs)
    pixels = np.full((1, 2, 2, 8), 255, np.uint8)
    before = [host(replay(pixels=pixels)) for _ in range(3)][-1]
    block.load_state_dict({name: 2 * array for name, array in block.state_dict().items()})
    for _ in range(3):
        assert host(replay(pixels=pixels)) == pytest.approx(2 * before)
    with minidl.no_grad():
        block.weight *= 2
    for _ in range(3):
        assert host(replay(pixels=pixels)) == pytest.approx(4 * before)


@pytest.fixture
def cupy(real_gpu):
    if not tensor_cores.available():
        pytest.skip("this GPU runs no graphs")
    return minidl.require_gpu()


def free_bytes(cupy):
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    return cupy.cuda.Device().mem_info[0]


def test_a_dropped_detector_gives_its_memory_back(cupy):
    network = detection.Network(detection.built_in("yolov1-small", ["a"], (32, 32), width=0.25)).to("cuda")
    free = []
    for _ in range(4):
        detector = detection.Detector(network)
        for _ in range(3):
            detector(np.zeros((32, 32, 3), np.uint8))
        del detector
        free.append(free_bytes(cupy))
    assert free[-1] >= free[1]


# A step gives x + 1, through a temporary array of so many MiB. No two of them fit on the card side by side.
SCRATCH_STEPS = """
import numpy as np, pytest, minidl
cupy = minidl.require_gpu()
minidl.cuda.tensor_cores.available = lambda: True

def add_one(x, mib):
    scratch = cupy.empty(mib << 18, np.float32)
    scratch[-len(x) :] = x
    return scratch[-len(x) :] + 1

replay = minidl.Replay(add_one, "cuda")

def steps(*sizes, same_input=False):
    for value, mib in enumerate(sizes):
        assert float(replay(x=np.full(4 if same_input else mib, value, np.float32), mib=mib)[0]) == value + 1
"""
ON_A_FULL_CARD = {
    "multi-scale training needs only the memory of its largest step": """
steps(24, 24, 24, 28, 24, 28, 32, 24, 32, 28, 24, 32)
assert len(replay.graph_cache.graphs) == 3
""",
    "a capture that runs short spares the graphs before it": """
minidl.cuda.graph.HEADROOM = 0  # so that nothing is dropped ahead of time
steps(24, 28, 24, 28, 24, 28, 24, same_input=True)
""",
    "a step that cannot fit says so and the next one runs": """
steps(24, 24, 24)
with pytest.raises(minidl.DeviceError, match="the GPU ran out of memory"):
    steps(50)
steps(24, 24, 24)
""",
}


@pytest.mark.skipif("SOFTGPU_CARD" not in os.environ, reason="needs an emulator, whose card can be made small")
@pytest.mark.parametrize("case", ON_A_FULL_CARD)
def test_on_a_card_of_40_mib(real_gpu, case):
    command = [sys.executable, "-c", SCRATCH_STEPS + ON_A_FULL_CARD[case]]
    environment = os.environ | {"SOFTGPU_MEMORY": "40M"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
