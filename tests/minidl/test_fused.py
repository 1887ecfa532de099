"""A folded block, and the weights that back ends derive from it."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import minidl
from minidl import Tensor, fused, nn, optim

from helpers import assert_close, random


def images(device="cpu"):
    return Tensor(random(1, 16, 16, 32, dtype=np.float32)).to(device)


def by_definition(block, x):
    with minidl.reference():
        return block(x)


def test_folding_keeps_the_output(device):
    block = fused.ConvBlock(32, 16, 3).to(device)
    x = images(device)
    block(x * 3 + 1)  # moves the running statistics
    assert_close(block.fold()(x, pool=True), block.eval()(x, pool=True), 1e-4)


def load(block):
    nn.Sequential(block).load_state_dict(nn.Sequential(fused.ConvBlock(32, 32, 3).fold()).state_dict())


def add_in_place(block):
    block.weight += 0.1
    block.bias[3] = 5


def assign_new_arrays(block):
    block.weight.data = block.weight.data * 2
    block.bias = nn.Parameter(block.bias.data + 1, requires_grad=False)


def train(block):
    optimizer = optim.SGD(block.requires_grad_(True).parameters(), lr=0.01)
    with minidl.no_grad():
        block(images(block.weight.device))
    block(images(block.weight.device)).sum().backward()
    optimizer.step()
    block.requires_grad_(False)


@pytest.mark.parametrize("change", [load, add_in_place, assign_new_arrays, train])
def test_a_folded_block_follows_its_weights(device, change):
    block = fused.ConvBlock(32, 32, 3).to(device).fold()
    x = images(device)
    before = block(x)
    change(block)
    assert_close(block(x), by_definition(block, x), 1e-4)
    assert not np.allclose(block(x), before)


def test_a_folded_block_moves_between_devices(gpu):
    block = fused.ConvBlock(32, 32, 3).fold()
    on_cpu = block(images())
    assert_close(block.to(gpu)(images(gpu)), on_cpu, 1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
def test_a_copy_has_a_cache_of_its_own(duplicate):
    block = fused.ConvBlock(32, 32, 3).fold()
    before = block(images())
    twin = duplicate(block)
    assert block.folded.cache.entries and not twin.folded.cache.entries
    load(twin)
    twin(images())
    assert_close(block(images()), before, 0)


def test_derived_weights_go_with_their_block():
    block = fused.ConvBlock(32, 32, 3).fold()
    block(images())
    cache = weakref.ref(block.folded.cache)
    del block
    gc.collect()
    assert cache() is None


def test_a_folded_block_takes_memory_that_it_may_write_to(device):
    block = fused.ConvBlock(8, 8, 3).fold().to(device)
    x = Tensor(random(1, 6, 6, 8, dtype=np.float32)).to(device)
    assert_close(block(x, out=minidl.array_module(x.data).empty_like(x.data)), block(x), 0)
