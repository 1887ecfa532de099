"""Fused functions against the same code on a CPU: values, dtypes and gradients, and what happens if tracing fails."""

import gc
import weakref

import numpy as np
import pytest

import minidl
from minidl import Function, Tensor, array_module, on_gpu, ops, to_device
from minidl.cuda import fuse
from minidl.cuda.fusion import expressions, stages
from minidl.devices import StandIn
from minidl.ops.activation import FORMULAS, Activation, activation_grad, apply_activation
from minidl.trees import list_leaves

from helpers import assert_close, host, leaf, random

SPECIAL = np.array([0, -0.0, 1, -1, 0.3, -2.5, 7, 100, -100, np.inf, -np.inf, np.nan], np.float32)


@pytest.fixture
def launches(monkeypatch):
    """The generated kernels that have run."""
    seen = []
    run = stages.Launch.run
    monkeypatch.setattr(stages.Launch, "run", lambda launch, *args: seen.append(launch) or run(launch, *args))
    return seen


def assert_fused_matches_numpy(function, *arrays, tolerance=2e-6):
    calls = []

    def noted(*args):
        calls.append(isinstance(args[0], StandIn))
        return function(*args)

    found = fuse(noted)(*(to_device(array, "cuda") for array in arrays))
    assert calls == [True], "it was not traced"
    with np.errstate(all="ignore"):
        wanted = function(*arrays)
    for own, reference in zip(list_leaves(found), list_leaves(wanted), strict=True):
        own = to_device(own, "cpu")
        assert (own.dtype, own.shape) == (reference.dtype, reference.shape)
        np.testing.assert_allclose(own.astype(float), reference.astype(float), rtol=tolerance, atol=1e-37)


@pytest.mark.parametrize(
    ("kind", "values"),
    [("f", SPECIAL), ("f", SPECIAL.astype(float)), ("i", np.arange(-7, 8)), ("b", np.array([False, True]))],
    ids=["float32", "float64", "int64", "bool"],
)
def test_each_operator_on_special_values(gpu, kind, values):
    ufuncs = [getattr(np, name) for name in expressions.TEMPLATES[kind]]
    assert_fused_matches_numpy(lambda a, b: [ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs], values[:, None], values)


def huber(error, delta):
    xp = array_module(error)
    is_small = (abs(error) <= delta) & ~(error != error) | (delta == np.inf)
    return xp.where(is_small, 0.5 * error**2, delta * (abs(error) - delta / 2)).clip(-np.inf, 50)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_a_formula_broadcasts_and_promotes_as_numpy_does(gpu, dtype):
    assert_fused_matches_numpy(huber, SPECIAL[:, None], np.array([1, 2, 40], dtype))


@pytest.mark.parametrize("length", [1, 4, 5, 128, 129, 4096, 5000])
def test_reductions_of_every_length(gpu, length):
    def reductions(x):
        sums = [x.sum(1), x.sum(), x.mean((0, 2), keepdims=True), (x > 0).sum(1)]
        return [*sums, x.max(1), x.min(), x.argmax(1), (x > 8).any(1), (x > -9).all(1), x - x.max(1, keepdims=True)]

    x = np.random.default_rng(length).integers(-9, 10, (2, length, 3)).astype(np.float32)  # with ties
    x[1, length // 2, 2] = np.nan
    assert_fused_matches_numpy(reductions, x)
    assert_fused_matches_numpy(reductions, np.nan_to_num(x))


def test_a_value_equals_its_own_maximum_in_another_kernel(gpu):
    """A compiler may round a * b + c in two ways. Then no element would be the maximum, and none get its gradient."""

    def count_winners(a, b, c):
        x = a * b + c
        return (x == x.max(1, keepdims=True)).sum(1), a * b

    assert_fused_matches_numpy(count_winners, *random(3, 50, 20).astype(np.float32))


def random_key(rng, shape):
    """Ints, slices of any step and new axes, which select at least one element."""
    key = []
    for length in shape[: rng.integers(len(shape) + 1)]:
        first, last = sorted(rng.integers(length, size=2).tolist())
        step = int(rng.integers(1, 4))
        choices = [first - length, slice(None), slice(first, last + 1, step), slice(last, None, -step)]
        key += [choices[rng.integers(4)]] + [None] * (rng.random() < 0.2)
    return (*key, ...)


def random_step(rng, x):
    """x after one rearrangement, change in place or reduction."""
    xp = array_module(x)
    axis = int(rng.integers(max(x.ndim, 1)))
    match rng.integers(8) if x.ndim else 2:
        case 0:
            return x[random_key(rng, x.shape)]
        case 1:
            return x.transpose(rng.permutation(x.ndim).tolist())
        case 2:
            rows = int(rng.choice([n for n in range(1, 7) if x.size % n == 0]))
            return x.reshape(rows, 1, -1)
        case 3:
            return xp.concatenate([x, -x, x[(*[slice(None)] * axis, slice(1))]], axis)
        case 4:
            changed = x.copy()
            key = random_key(rng, x.shape)
            view = changed[random_key(rng, x.shape)]
            changed[key] = 2 * x[key]
            view += 1
            return changed + view.sum()
        case 5:
            return x - x.max(axis, keepdims=True)
        case 6:
            return x[(*[slice(None)] * axis, (xp.arange(3)[:, None] - xp.arange(2)) % x.shape[axis] - 1)]
    return xp.stack([x, x * x % 7], axis).sum(-1)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(gpu, seed):
    def programs(x):
        rng = np.random.default_rng(seed)
        results = []
        for _ in range(5):
            y = x
            for _ in range(4):
                y = random_step(rng, y)
            results.append(y)
        return results

    assert_fused_matches_numpy(programs, np.random.default_rng(seed).integers(-50, 50, (3, 10, 4)), tolerance=0)


def test_arguments_keep_their_strides_and_numbers_may_change(gpu, launches):
    scaled = fuse(lambda x, factor: x * factor + 1)
    x = np.arange(480, dtype=np.float32).reshape(20, 24)
    for factor in (0.3, -20.5, np.float64(0.1)):
        found = scaled(to_device(x, gpu)[::-2, 1:14].T, factor)
        assert found.dtype == (x * factor).dtype
        assert_close(found, x[::-2, 1:14].T * factor + 1, 1e-7)
    scaled(to_device(x, gpu)[::-2, 1:17].T, 77.0)
    assert launches[0].source == launches[1].source == launches[3].source


def test_calls_that_differ_in_one_detail_do_not_share_their_kernels(gpu):
    x = np.arange(36.0).reshape(6, 6) ** 2
    variants = [
        lambda x: x[:3] * 0.5,
        lambda x: x[:3] * 0.25,
        lambda x: x[:3] + 0.25,
        lambda x: x[3:] + 0.25,
        lambda x: x[::2] + 0.25,
        lambda x: x.reshape(6, 6).sum(1),
        lambda x: x.transpose(0, 1).sum(1),
        lambda x: x.transpose(1, 0).sum(1),
        lambda x: x.transpose(1, 0).max(1),
    ]
    for variant in variants:
        assert_close(fuse(variant)(to_device(x, gpu)), variant(x), 0)
        assert_close(fuse(variant)(to_device(x, gpu).T), variant(x.T), 0)


def test_an_array_from_elsewhere_is_read_as_it_was_at_the_time(gpu):
    weight = to_device(np.ones(3), gpu)

    @fuse
    def weigh(x):
        result = weight * x
        weight[...] += 1
        return result

    assert [host(weigh(to_device(np.full(3, 2.0), gpu)))[0] for _ in range(2)] == [2, 4]


def add_in_place(x, y):
    x += y
    return x


def write_through_a_reshape(x, y):
    total = x + y
    total.reshape(-1)[0] = 9
    return total


class Holder:
    def __init__(self, x):
        self.x = x


UNTRACEABLE = {
    "a branch on values": lambda x, y: x + y if (y > 0).all() else x - y,
    "a matrix product": lambda x, y: x @ y,
    "a mask": lambda x, y: x[x > y],
    "an empty slice": lambda x, y: x[:0].sum() + y,
    "float16": lambda x, y: (x + y).astype(np.float16),
    "keys apart": lambda x, y: x[None, :, None][0, :, :, y.astype(int) % 3],
    "a changed argument": add_in_place,
    "a write through a reshape": write_through_a_reshape,
    "an object as the result": lambda x, y: Holder(x + y),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_anything_else_runs_as_it_is_written_and_is_tried_only_once(gpu, launches, name):
    traced = []

    @fuse
    def function(x, y):
        traced.append(isinstance(x, StandIn))
        return UNTRACEABLE[name](x, y)

    for _ in range(2):
        arrays = [np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 2, 4], np.float32)]
        found = function(*(to_device(array, gpu) for array in arrays))
        wanted = UNTRACEABLE[name](*arrays)
        assert_close(getattr(found, "x", found), getattr(wanted, "x", wanted), 1e-6)
    assert traced == [True, False, False] and not launches


def test_the_functions_own_error_comes_through_and_does_not_end_fusion(gpu, launches):
    add = fuse(lambda x, y: x + y)
    with pytest.raises(ValueError, match="broadcast"):
        add(to_device(np.ones(2), gpu), to_device(np.ones(3), gpu))
    assert host(add(to_device(np.ones(2), gpu), to_device(np.ones(2), gpu))).tolist() == [2, 2]
    assert len(launches) == 1


def losses(logits, labels, *, rows, scale):
    """Most kinds of op, with several results, of which one is never used and one has no gradient."""
    picked = logits[rows] * scale
    joined = ops.concat([picked[:, :2].exp(), ops.pad(picked[:, 2:].tanh(), (1, 0))], 1)
    return {
        "class": ops.cross_entropy(logits, labels),
        "each": ops.maximum(joined, 0.5).max(1) / (1 + joined.T.mean(0) ** 2),
        "unused": (logits - logits).sqrt(),
        "best": logits.argmax(1),
    }


def losses_and_grads(function, device):
    logits = leaf(random(40, 7), device)
    scale = leaf(random(7) + 3, device)
    rows = to_device(np.array([3, 3, 39, -1, 0]), device)
    parts = function(logits * 2, to_device(np.arange(40) % 7, device), rows=rows, scale=scale / 9)
    loss = parts["class"] + (parts["each"] * parts["each"]).sum()
    with minidl.no_grad():
        loss.backward()
    assert not parts["best"].requires_grad
    return *parts.values(), logits.grad, scale.grad


def test_gradients_flow_through_a_fused_function(gpu, launches):
    for found, wanted in zip(losses_and_grads(fuse(losses), gpu), losses_and_grads(losses, "cpu"), strict=True):
        assert_close(found, wanted, 1e-12)
    assert {launch.name for launch in launches} == {"fused_losses", "fused_backward_losses"}
    assert len(launches) <= 8


def random_op(rng, x):
    """The tensor after one differentiable op."""
    axis = int(rng.integers(max(x.ndim, 1)))
    match rng.integers(9) if x.ndim else 0:
        case 0:
            return x.reshape(-1, 1) * x.sigmoid().mean()
        case 1:
            return x[random_key(rng, x.shape)]
        case 2:
            return x.permute(rng.permutation(x.ndim).tolist()).flatten(axis)
        case 3:
            return ops.concat([x.tanh(), x * x], axis)
        case 4:
            return ops.softmax(x, axis)
        case 5:
            return x.max(axis, keepdims=True) - x.clip(min=-0.5)
        case 6:
            return x[(*[slice(None)] * axis, array_module(x.data).arange(7) % x.shape[axis])]
        case 7:
            return ops.pad(x, (1, 2), value=0.25).sum(axis)
    return ops.where(x > 0.1, x.exp(), ops.silu(x))


@pytest.mark.parametrize("seed", range(6))
def test_gradients_of_random_programs(gpu, launches, seed):
    def program(x):
        rng = np.random.default_rng(seed)
        for _ in range(5):
            x = random_op(rng, x)
        return x

    def results(function, device):
        x = leaf(random(3, 6, 2, seed=seed), device)
        y = function(x)
        y.backward(random(*y.shape))
        return host(y), host(x.grad)

    for found, wanted in zip(results(fuse(program), gpu), results(program, "cpu"), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-12)
    assert {launch.name for launch in launches} == {"fused_program", "fused_backward_program"}


class DoubledByMatmul(Function):
    def forward(self, x):
        return 2 * x

    def backward(self, grad):
        return grad @ to_device(2 * np.eye(3), "cuda" if on_gpu(grad) else "cpu")


def test_a_backward_that_cannot_be_traced_is_run_as_it_is_written(gpu):
    function = fuse(lambda x: DoubledByMatmul.apply(x * x))
    x = leaf(np.arange(3.0), gpu)
    for _ in range(2):
        loss = function(x).sum()
        with minidl.no_grad():
            loss.backward()
    assert host(x.grad).tolist() == [0, 8, 16]


def test_a_parameter_that_is_not_an_argument_still_gets_its_gradient(gpu):
    weight = leaf(np.ones(3), gpu)
    x = leaf(np.arange(3.0), gpu)
    fuse(lambda x: (x * weight).sum())(x).backward()
    assert (host(weight.grad).tolist(), host(x.grad).tolist()) == ([0, 1, 2], [1, 1, 1])


def test_backward_refuses_an_argument_that_was_changed_in_place(gpu):
    x = leaf(np.arange(3.0), gpu)
    factor = Tensor(to_device(np.ones(3), gpu))
    loss = fuse(lambda x, factor: (x * factor).sum())(x, factor)
    factor += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_no_array_waits_for_the_garbage_collector(gpu):
    x = leaf(random(40, 7), gpu)
    gc.disable()
    try:
        doubled = x * 2
        array = weakref.ref(doubled.data)
        fuse(lambda x: ops.softmax(x)[:, 0].sum())(doubled).backward()
        del doubled
        assert array() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 8e-3), ("float32", 1e-6)])
@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"linear"}))
def test_each_activation_and_its_gradient_are_one_kernel(real_gpu, launches, name, dtype, tolerance):
    activation = Activation(name)
    x = np.arange(-64, 64) / 8
    gpu_x = to_device(x.astype(np.float32), "cuda").astype(dtype)
    for function, count in [(apply_activation, 1), (activation_grad, 2)]:
        arguments = (*[gpu_x] * count, activation)
        found = function(*arguments)
        assert_close(found, function(*[x] * count, activation), tolerance)
        with minidl.reference():
            assert found.dtype == function(*arguments).dtype
    assert len(launches) == 2
