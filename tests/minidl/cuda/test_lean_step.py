"""What a step does together on a GPU gives what the parts give apart, and really is done together."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import minidl
from detection.heads import GroundTruth
from detection.models import steps
from detection.models.architecture import Architecture
from detection.models.layers import Conv, MaxPool, Route, Shortcut, Upsample, Yolo
from detection.training.step import Step, parameter_groups
from minidl import cuda, optim, to_device
from minidl.cuda import bulk, mma, tensor_cores
from minidl.fused import block
from minidl.ops import shape

from helpers import assert_close, host, lively, random_boxes

ROOT = Path(__file__).parents[3]
YOLO = Yolo(2, ((4, 4), (8, 6)))
BRANCHING = Architecture(
    (
        Conv(16, 3),
        MaxPool(),
        Conv(24, 3),  # 2: read by a convolution and a residual
        Conv(8),
        Conv(24, 3),
        Shortcut((-3,)),  # 5: read by two convolutions and the concatenation
        Conv(16, 3, 2, activation="mish"),
        Upsample(),
        Route((5,)),
        Conv(8),  # 9: read by a pool, and twice by the concatenation
        MaxPool(3, 1, 2),
        Route((7, 5, 9, 10, 9)),
        Conv(16, 3),
        Conv(YOLO.filters, norm=False, activation="linear"),
        YOLO,
    ),
    (16, 16),
    ("a", "b"),
)


@pytest.fixture
def launches(monkeypatch):
    """How often each of our own kernels has been launched, and `copy_into` called to join maps."""
    counts = Counter()
    launch = cuda.Kernel.launch
    copy_into = shape.copy_into
    monkeypatch.setattr(cuda.Kernel, "launch", lambda k, *a, **n: counts.update([k.name]) or launch(k, *a, **n))

    def counted_copy(target, source):
        counts["copy_into"] += minidl.on_gpu(target) and target.ndim == 4
        copy_into(target, source)

    monkeypatch.setattr(shape, "copy_into", counted_copy)
    return counts


def batch(network, seed=0):
    rng = np.random.default_rng(seed)
    ground_truth = [GroundTruth(random_boxes(rng, 2, 16), rng.integers(2, size=2)) for _ in range(3)]
    targets = network.head.targets(ground_truth, (16, 16))
    images = rng.integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    return to_device(images, network.device), {name: to_device(x, network.device) for name, x in targets.items()}


def new_network(device):
    minidl.manual_seed(0)
    return lively(BRANCHING).train().to(device)


def gradients(device):
    network = new_network(device)
    images, targets = batch(network)
    network.head.loss(network(images), targets).backward()
    return [parameter.grad for parameter in network.parameters()]


def test_sums_in_the_epilogue_and_maps_in_place_change_no_gradient(tensor_core_gpu, launches, monkeypatch):
    together = gradients(tensor_core_gpu)
    assert launches["epilogue_sums"] == 3  # the head, and the layers before the upsampling and the second pool
    assert launches["copy_into"] == 2  # the pool's map, and the one that is joined twice

    launches.clear()
    monkeypatch.setattr(block.Block, "input_grad", block.AccumulatingConvolution.input_grad)
    monkeypatch.setattr(steps, "places_of", lambda *_: {})
    apart = gradients(tensor_core_gpu)
    assert (launches["epilogue_sums"], launches["copy_into"]) == (8, 5)
    for found, wanted in zip(together, apart, strict=True):
        assert_close(found, wanted, 0.01)


def test_a_prediction_has_no_pass_for_a_pool_after_a_convolution(tensor_core_gpu, launches):
    network = new_network("cpu").eval()
    images, _ = batch(network)
    (wanted,) = network.folded()(images)
    (found,) = network.to(tensor_core_gpu).folded()(to_device(images, tensor_core_gpu))
    assert_close(found, wanted, 0.03)
    assert (launches["apply_epilogue"], launches["window_max"]) == (0, 1)
    assert launches["copy_into"] == (2 if tensor_cores.chosen() is mma else 3)  # wide pixels can't have gaps inside


def test_a_forward_pass_rounds_its_weights_in_one_launch_and_sees_any_change(tensor_core_gpu, launches):
    network = new_network(tensor_core_gpu)
    optim.SGD(network.parameters())
    images, _ = batch(network)
    network(images)
    assert launches["to_bfloat16"] == 2  # the pixels are the other
    network.layers[13].weight.data[...] = 0
    (output,) = network(images)
    assert_close(output, np.broadcast_to(host(network.layers[13].bias), output.shape), 2**-8)


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_the_optimizer_writes_the_rounded_weights(tensor_core_gpu, launches, kind):
    network = new_network(tensor_core_gpu)
    optimizer = kind(parameter_groups(network), lr=0.1)
    rounded = cuda.RoundedWeights(network.parameters())
    images, targets = batch(network)
    for _ in range(2):
        launches.clear()
        rounded.refresh()
        with rounded.in_use():
            network.head.loss(network(images), targets).backward()
            optimizer.step(zero_grad=True)
            assert_close(bulk.rounded_copy(optimizer.weights[:]), optimizer.weights.astype("bfloat16"), 0)
    assert launches["to_bfloat16"] == 1  # the pixels


def test_the_trainers_step_sees_weights_that_were_changed_between_steps(gpu_with_graphs):
    network = new_network(gpu_with_graphs)
    start = {name: array.copy() for name, array in network.state_dict().items()}
    step = Step(network, parameter_groups(network))
    step.optimizer.lr = 0.05
    losses = [float(step(*batch(network))) for _ in range(3)]
    assert step.replay.graph_cache.graphs and losses[2] != pytest.approx(losses[0], rel=0.01)

    network.load_state_dict(start)
    assert float(step(*batch(network))) == pytest.approx(losses[0], rel=1e-3)

    with minidl.reference():
        step(*batch(network))
    images, targets = batch(network)
    wanted = network.head.loss(network(images), targets).item()
    assert float(step(images, targets)) == pytest.approx(wanted, rel=1e-3)


def test_pooled_zeros_are_apart_aligned_and_zero_again_in_each_replay(gpu_with_graphs):
    lengths = [3, 5, bulk.FIRST_CHUNK_BYTES // 4, 1, bulk.FIRST_CHUNK_BYTES]

    def add_to_zeros(x):
        arrays = [bulk.zeros((length,), np.float32) for length in lengths]
        assert all(array.data.ptr % 16 == 0 for array in arrays)
        for array in arrays:
            array += x
        return tuple(array.sum() for array in arrays)

    replay = minidl.Replay(add_to_zeros, gpu_with_graphs, to_host=True)
    for value in (1, 2, 4, 8):
        assert replay(x=np.array(value, np.float32)) == tuple(value * length for length in lengths)


def test_a_replay_takes_inputs_of_any_number_size_and_layout(gpu_with_graphs):
    def inputs(seed):
        values = to_device(np.random.default_rng(seed).integers(256, size=40_000, dtype=np.uint8), gpu_with_graphs)
        arrays = [values[:length] for length in [*range(20), 40_000]]
        arrays += [values[3:50], values[:64:2], values[:60].reshape(6, 10).T, values[:9].astype(np.float64)]
        return {f"x{number}": array for number, array in enumerate(arrays)}

    replay = minidl.Replay(lambda **arrays: tuple(arrays.values()), gpu_with_graphs)
    for seed in range(4):
        for found, wanted in zip(replay(**inputs(seed)), inputs(seed).values(), strict=True):
            assert np.array_equal(host(found), host(wanted))


@pytest.mark.gpu
@pytest.mark.skipif(os.environ.get("SOFTGPU_CARD") != "h100", reason="only the emulator counts")
@pytest.mark.parametrize(("job", "most_launches", "most_megabytes"), [("train", 160, 70), ("infer", 25, 30)])
def test_tiny_stays_within_its_counts(job, most_launches, most_megabytes):
    command = [sys.executable, ROOT / "benchmarks/count.py", "yolov3-tiny", job]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "SOFTGPU_ORDER": "forward"}
    table = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    launches, megabytes = re.search(r"\| All \| (\d+) \| ([\d.]+) \|", table).groups()
    assert int(launches) <= most_launches and float(megabytes) <= most_megabytes
