"""The definitions work in bands and chunks. That must change no result, and must bound their memory."""

import tracemalloc

import numpy as np
import pytest

import minidl
from minidl import Tensor, chunks, fused, ops, optim
from minidl.ops import conv, window
from minidl.ops.window import Window

from helpers import assert_close, leaf, random


@pytest.mark.parametrize("seed", range(60))
def test_a_convolution_in_bands_equals_the_plain_one(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    kernel_size = rng.integers(1, 5, 2).tolist()
    x = random(rng.integers(1, 4), *rng.integers(4, 12, 2), 3)
    weight = random(*kernel_size, 3, 2)
    sliding = Window.over(x.shape, kernel_size, rng.integers(1, 4, 2).tolist(), rng.integers(0, 6, (2, 2)).tolist())
    y = conv.plain_convolve(x, weight, sliding)
    grad = random(*y.shape)
    monkeypatch.setitem(window.BAND_VALUES, "cpu", int(rng.choice([1, 300, 3000])))

    assert_close(conv.convolve(x, weight, sliding, 1), y, 1e-12)
    x_grad = conv.plain_input_grad(grad, weight, sliding)
    assert_close(conv.convolve_input_grad(grad, weight, sliding, 1, x), x_grad + x, 1e-12)
    total = weight.copy()
    conv.add_weight_grad(x, grad, total, sliding, 1)
    assert_close(total, weight + conv.plain_weight_grad(x, grad, sliding), 1e-12)


def two_steps(groups):
    x = leaf(random(3, 6, 8, 4))
    weight = leaf(random(3, 3, 4 // groups, 4))
    gamma = leaf(random(4))
    optimizers = [optim.Adam([weight], 0.1), optim.SGD([x, gamma], 0.1, momentum=0.9)]
    for _ in range(2):
        running = ops.Running(None, None, training=True)
        options = {"padding": 1, "groups": groups, "pool": True, "shortcut": ops.avg_pool2d(x)}
        (fused.conv_block(x, weight, gamma * 2, gamma=gamma, running=running, **options) ** 2).mean().backward()
        for optimizer in optimizers:
            optimizer.step(zero_grad=True)
    return [x, weight, gamma]


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_training_in_small_chunks_changes_nothing(monkeypatch, groups):
    whole = two_steps(groups)
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 20)
    monkeypatch.setitem(window.BAND_VALUES, "cpu", 600)
    for found, wanted in zip(two_steps(groups), whole, strict=True):
        assert_close(found, wanted, 1e-9)


def test_a_large_image_needs_a_few_times_its_own_memory():
    block = fused.ConvBlock(16, 16, 5)
    x = Tensor(np.ones((1, 640, 640, 16), np.float32), requires_grad=True)
    tracemalloc.start()
    try:
        with minidl.reference():
            block(x).sum().backward()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 7 * x.data.nbytes  # all the patches at once would be 25 times
