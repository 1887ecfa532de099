"""A fused function reuses its trace, and traces again after any change to what it reads."""

import functools
import itertools
import random as python_random
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import detection
import minidl
from detection.heads import GroundTruth
from minidl import Function, to_device
from minidl.cuda import fuse
from minidl.cuda.fusion.trace import Trace

from helpers import host, leaf, random

FACTOR = 2.0


@pytest.fixture
def traced_names(monkeypatch):
    """The name of the function, for each trace that is made."""
    names = []
    initialize = Trace.__init__

    def record_trace(trace, function, arguments, name):
        names.append(name)
        initialize(trace, function, arguments, name)

    monkeypatch.setattr(Trace, "__init__", record_trace)
    return names


def read_global():
    return FACTOR


class Settings:
    factor = 2.0

    @property
    def factor_property(self):
        return self.factor

    def __call__(self):
        return self.factor


@dataclass(slots=True)
class SlottedSettings:
    factor: float = 2.0


class ScaleByGlobal(Function):
    def forward(self, x):
        return x * FACTOR

    def backward(self, grad):
        return grad * FACTOR


def make_stateful_functions(patch):
    """By name: a function that multiplies by 2, and a change after which it multiplies by 3."""
    settings = Settings()
    slotted = SlottedSettings()
    nested = {"factors": [2.0]}
    array = np.array([2.0])
    gpu_array = to_device(array, "cuda")
    cell = 2.0
    attribute_name = "factor"

    def set_cell():
        nonlocal cell
        cell = 3.0

    def multiply_by_import(x):
        from test_trace_cache import FACTOR

        return x * FACTOR

    set_global = functools.partial(patch.setattr, sys.modules[__name__], "FACTOR", 3.0)
    set_attribute = functools.partial(setattr, settings, "factor", 3.0)
    return {
        "global": (lambda x: x * FACTOR, set_global),
        "global in a callee": (lambda x: x * read_global(), set_global),
        "global in a Function": (lambda x: ScaleByGlobal.apply(x), set_global),
        "global in a fused callee": (fuse(lambda x: x * FACTOR), set_global),
        "replaced callee": (lambda x: x * read_global(), lambda: patch.setitem(globals(), "read_global", lambda: 3)),
        "closure": (lambda x: x * cell, set_cell),
        "new instance attribute": (lambda x: x * settings.factor, set_attribute),
        "class attribute": (lambda x: x * settings.factor, lambda: patch.setattr(Settings, "factor", 3.0)),
        "property": (lambda x: x * settings.factor_property, set_attribute),
        "callable instance": (lambda x: x * settings(), set_attribute),
        "nested container": (lambda x: x * nested["factors"][0], lambda: nested["factors"].insert(0, 3.0)),
        "NumPy array": (lambda x: x * float(array[0]), lambda: array.fill(3)),
        "unguardable slot": (lambda x: x * slotted.factor, lambda: setattr(slotted, "factor", 3.0)),
        "unguardable getattr": (lambda x: x * getattr(settings, attribute_name), set_attribute),
        "unguardable import": (multiply_by_import, set_global),
        "unguardable GPU array": (lambda x: x * gpu_array, lambda: gpu_array.fill(3)),
        "unguardable GPU value": (lambda x: x * gpu_array.item(), lambda: gpu_array.fill(3)),
    }


def test_trace_follows_every_kind_of_state(gpu, traced_names):
    for name in make_stateful_functions(pytest.MonkeyPatch()):
        with pytest.MonkeyPatch.context() as patch:
            function, change_state = make_stateful_functions(patch)[name]
            fused = fuse(function)
            traced_names.clear()
            for expected in (2, 3):
                for value in (1.0, 5.0):
                    x = leaf([value], gpu)
                    y = fused(x)
                    y.backward()
                    assert (host(y).item(), host(x.grad).item()) == (expected * value, expected), name
                change_state()
            assert len(traced_names) == (4 if "unguardable" in name else 2), name


def test_impure_functions_run_on_every_call(gpu):
    counter = itertools.count()
    generator = np.random.default_rng(0)
    calls = []
    functions = [
        lambda x: x + next(counter),
        lambda x: x + generator.random(),
        lambda x: x + np.random.rand(),
        lambda x: x + python_random.random(),
        lambda x: x + float(minidl.random.uniform((1,), 1)[0]),
        lambda x: calls.append(None) or x + len(calls),
    ]
    for function in map(fuse, functions):
        assert len({host(function(to_device(np.zeros(1), gpu))).item() for _ in range(3)}) == 3


class Scaled(NamedTuple):
    values: object

    def get_scaled(self):
        return self.values * FACTOR


def test_trace_depends_on_arguments(gpu, traced_names, monkeypatch):
    divide = fuse(lambda x, divisor: x / divisor)
    x = to_device(np.ones(2), gpu)
    assert [host(divide(x, divisor))[0] for divisor in (0.0, -0.0, 4, 4)] == [np.inf, -np.inf, 0.25, 0.25]
    assert len(traced_names) == 3

    settings = Settings()
    scale = fuse(lambda scaled, settings: scaled.get_scaled() * settings.factor)
    assert host(scale(Scaled(x), settings))[0] == 4
    settings.factor = 5.0
    assert host(scale(Scaled(x), settings))[0] == 10
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert host(scale(Scaled(x), settings))[0] == 15


def test_calls_that_share_a_trace_keep_their_own_arrays(gpu, traced_names):
    normalize = fuse(lambda x: (x / (x * x).sum()).sum())
    inputs = [leaf(random(9, seed=seed), gpu) for seed in range(3)]
    sum(map(normalize, inputs)).backward()
    for x in inputs:
        expected = leaf(host(x))
        normalize(expected).backward()
        np.testing.assert_allclose(host(x.grad), expected.grad, rtol=1e-12)
    assert len(traced_names) == 1


def test_backward_follows_the_outputs_that_are_used(gpu):
    multiples = fuse(lambda x: (x * 2, x * 3))
    for used, expected in [([0], 2), ([0], 2), ([1], 3), ([0, 1], 5), ([0, 1], 5), ([0], 2)]:
        x = leaf([1.0], gpu)
        outputs = multiples(x)
        sum(outputs[index] for index in used).backward()
        assert host(x.grad).item() == expected


@pytest.mark.parametrize("model", ["yolov1-small", "yolov2", "yolov3-tiny"])
def test_built_in_heads_are_traced_once(gpu, traced_names, model):
    architecture = detection.built_in(model, ["a", "b"], (64, 64))
    head = architecture.head
    truth = [GroundTruth(np.array([[4.0, 8, 40, 50]]), np.array([1]))]
    targets = {name: to_device(array, gpu) for name, array in head.targets(truth, (64, 64)).items()}
    for seed in range(3):
        shapes = [architecture.shapes[index] for index in architecture.outputs]
        outputs = [leaf(random(1, *shape, seed=seed, dtype=np.float32), gpu) for shape in shapes]
        head.loss(outputs, targets).backward()
        with minidl.no_grad():
            head.decode(outputs, (64, 64))
    assert "loss_parts" in traced_names and len(traced_names) == len(set(traced_names))
