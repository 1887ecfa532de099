"""Whole models on a GPU: a step and a prediction against the CPU's."""

import numpy as np
import pytest

import detection
import minidl
from detection.heads import GroundTruth
from detection.models.architecture import Architecture
from detection.models.layers import Connected, Conv, Detection, Dropout, MaxPool, Route, Shortcut, Upsample, Yolo
from minidl import optim

from helpers import assert_close, host, lively, random_boxes

GRID = Detection(2, side=2)
ANCHORS = Yolo(2, ((4, 4), (8, 6)))
LAYERS = {
    "grid": [
        Conv(8, 3, 2),
        MaxPool(),
        Conv(16, 3, 2),
        Connected(16),
        Dropout(0.2),
        Connected(GRID.filters, activation="linear"),
        GRID,
    ],
    "anchors": [
        Conv(8, 3, 2),
        Conv(8, 3, groups=8),
        Shortcut((-2,)),
        MaxPool(),
        MaxPool(2, 1),
        Conv(8, 3, 2),
        Upsample(),
        Route((-1, 3)),
        Conv(ANCHORS.filters, norm=False, activation="linear"),
        ANCHORS,
    ],
}


def architecture(kind):
    return Architecture(tuple(LAYERS[kind]), (16, 16), ("a", "b"))


def train(kind, device, graphs):
    """The losses of five steps, and the averaged weights after them."""
    minidl.manual_seed(0)
    network = detection.Network(architecture(kind)).to(device)
    optimizer = optim.AdamW(network.parameters(), max_grad_norm=10)
    average = optim.EMA(network, optimizer)

    def learn(images, **targets):
        loss = network.head.loss(network(images), targets)
        loss.backward()
        optimizer.step(zero_grad=True)
        average.update()
        return loss.data

    step = minidl.Replay(learn, device)
    if not graphs:
        step.graph_cache = None
    rng = np.random.default_rng(0)
    losses = []
    for number in range(5):
        ground_truth = [GroundTruth(random_boxes(rng, 2, 16), rng.integers(2, size=2)) for _ in range(4)]
        images = rng.integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
        optimizer.lr = 0.003 * (number + 1)
        losses.append(step(images=images, **network.head.targets(ground_truth, (16, 16))))
        minidl.array_module(losses[0]).full(1 << 16, np.nan)  # must not land in the graph's memory
    assert not graphs or step.graph_cache.graphs
    weights = [host(tensor).ravel() for tensor in average.model.named_tensors().values()]
    return np.array([float(loss) for loss in losses]), np.concatenate(weights)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_replayed_bfloat16_step_matches_eager_mode_and_follows_float32(tensor_core_gpu, kind):
    losses, weights = train(kind, tensor_core_gpu, graphs=True)
    eager_losses, eager_weights = train(kind, tensor_core_gpu, graphs=False)
    cpu_losses, _ = train(kind, "cpu", graphs=False)
    assert losses == pytest.approx(eager_losses, rel=5e-3)
    assert np.abs(weights - eager_weights).mean() < 5e-4
    assert losses == pytest.approx(cpu_losses, rel=0.05)


def test_older_gpus_train_eagerly_in_float32(old_gpu):
    assert minidl.Replay(print, old_gpu).graph_cache is None
    losses, _ = train("anchors", old_gpu, graphs=False)
    cpu_losses, _ = train("anchors", "cpu", graphs=False)
    assert losses == pytest.approx(cpu_losses, rel=1e-3)


@pytest.mark.parametrize("kind", LAYERS)
def test_replayed_inference_matches_the_cpu(tensor_core_gpu, kind):
    def decoder(network):
        def decode(images):
            with minidl.no_grad():
                return tuple(network.head.decode(network(images), (16, 16)))

        return minidl.Replay(decode, network.device)

    network = lively(architecture(kind))
    cpu_decoder = decoder(network.folded())
    cpu_detector = detection.Detector(network)
    network.to(tensor_core_gpu)
    gpu_decoder = decoder(network.folded())
    gpu_detector = detection.Detector(network)
    for seed in range(3):
        image = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
        for found, wanted in zip(gpu_decoder(images=image[None]), cpu_decoder(images=image[None]), strict=True):
            assert_close(found, wanted, 0.05)
        best_score = cpu_detector(image, score=0.01).scores[0]
        assert gpu_detector(image, score=0.01).scores[0] == pytest.approx(best_score, abs=0.02)
    assert gpu_decoder.graph_cache.graphs
