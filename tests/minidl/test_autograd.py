"""The graph, and the walk back through it."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import minidl
from minidl import Tensor, fused, nn, ops, optim

from helpers import leaf, random


def test_a_value_used_twice_collects_both_gradients():
    x = leaf([3.0])
    y = x * 2
    (y * y + y + x).sum().backward()
    assert x.grad.tolist() == [27]


def test_gradients_add_up_over_calls_and_leaves_do_not_share_one():
    a = leaf([1.0])
    b = leaf([1.0])
    (a + b).sum().backward()
    (a * 5).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([6], [1])


def test_a_long_chain_needs_no_recursion():
    x = y = leaf(1.0)
    for _ in range(20_000):
        y = y + 1
    y.backward()
    assert x.grad == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_dtype_is_kept(dtype):
    x = leaf(np.ones((2, 3), dtype))
    y = ops.leaky_relu((2.5 - x * np.float64(2)) ** 2 / 3, 0.1).sigmoid().mean()
    y.backward()
    assert y.dtype == x.grad.dtype == dtype


def test_an_array_on_the_left_gives_a_tensor():
    x = leaf([1.0, 2.0])
    (np.array([3.0, 4.0]) * x).sum().backward()
    assert x.grad.tolist() == [3, 4]


def test_no_grad_records_nothing_and_ends_with_an_exception():
    x = leaf([1.0])
    with pytest.raises(KeyError), minidl.no_grad():
        assert not (x * 2).requires_grad
        raise KeyError
    assert (x * 2).requires_grad


def test_misuse_gets_a_message():
    x = leaf([1.0, 2.0])
    with pytest.raises(RuntimeError, match="needs a gradient of that shape"):
        (x * 2).backward()
    with pytest.raises(RuntimeError, match="requires_grad"):
        Tensor(1.0).backward()
    with pytest.raises(TypeError, match="floating-point"):
        Tensor([1, 2], requires_grad=True)
    with pytest.raises(ValueError, match="do not fit"):
        ops.conv2d(Tensor(random(1, 3, 8, 8)), Tensor(random(3, 3, 3, 4)))
    y = (x * x).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="already freed"):
        y.backward()


def test_backward_frees_as_it_goes():
    class Probe(minidl.Function):
        def forward(self, x):
            return x.copy()

        def backward(self, grad):
            alive.append(saved() is not None)
            return grad

    alive = []
    middle = Probe.apply(leaf([1.0])) * 2
    saved = weakref.ref(middle.data)
    loss = (middle * middle).sum()
    del middle
    assert saved() is not None
    loss.backward()
    assert alive == [False]


def test_memory_is_flat_without_the_garbage_collector():
    model = nn.Sequential(fused.ConvBlock(3, 8, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(8 * 64, 2))
    optimizer = optim.Adam(model.parameters())
    images = Tensor(random(4, 16, 16, 3, dtype=np.float32))
    used = []
    gc.disable()
    tracemalloc.start()
    try:
        for step in range(200):
            model(images)  # a graph that is never used must go too
            ops.cross_entropy(model(images), np.array([0, 1, 1, 0])).backward()
            optimizer.step(zero_grad=True)
            if step in (20, 199):  # collecting also empties the interpreter's free lists, which grow for a long time
                garbage = gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert garbage == 0 and used[1] - used[0] < 32 * 1024  # less than one activation


def test_a_gradient_of_the_wrong_shape_names_its_function():
    class Shortened(minidl.Function):
        def forward(self, x):
            return x.copy()

        def backward(self, grad):
            return grad[:1]

    with pytest.raises(ValueError, match=r"Shortened.backward gave shape \(1,\)"):
        Shortened.apply(leaf(random(3))).sum().backward()


def test_a_failed_backward_leaves_nothing_for_the_next():
    x = leaf([1.0])
    shared = x * 2
    other = leaf([1.0])
    failing = other * shared + shared
    other.mark_changed()
    with pytest.raises(RuntimeError, match="changed in place"):
        failing.sum().backward()
    (shared * 1).sum().backward()
    assert x.grad.tolist() == [2]


def test_tensors_hidden_in_a_list_do_not_lose_their_gradient_silently():
    class Total(minidl.Function):
        def forward(self, parts):
            return sum(parts)

    with pytest.raises(TypeError, match="plain arrays"):
        Total.apply([leaf([1.0]), leaf([2.0])])


def test_each_leaf_is_reported_once_its_gradient_is_complete():
    early = leaf([1.0])
    late = leaf([2.0])
    reported = []
    ((early * 3 + early) * late * late).sum().backward(
        on_leaf_done=lambda x: reported.append((x is late, x.grad.item(), early.grad is None))
    )
    assert reported == [(True, 16, True), (False, 16, False)]


def test_a_result_keeps_its_graph_across_devices(gpu):
    x = leaf([1.0, 2.0])
    ((x * 2).to(gpu) * 3).sum().backward()
    assert x.grad.tolist() == [6, 6]
