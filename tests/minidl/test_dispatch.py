import inspect
import os
import subprocess
import sys

import numpy as np

import minidl
from minidl import Tensor, dispatch, fused, nn, optim
from minidl.dispatch import FastPath

from helpers import random


def scaled_by(factor):
    @minidl.replaceable
    def scale(x, times=1):
        """The definition."""
        return x * factor * times

    return scale


def test_the_first_row_of_the_devices_table_that_accepts_gets_the_call(monkeypatch):
    scale = scaled_by(1)
    rows = [FastPath(lambda x: "small", lambda x: x < 1), FastPath(lambda x: "medium", lambda x: x < 10)]
    monkeypatch.setattr(dispatch, "kernel_table", {"fused": {}, "cpu": {scale: rows}}.get)
    assert [scale(np.float32(value)) for value in (0, 5, 50)] == ["small", "medium", 50]


def test_a_function_keeps_its_signature_and_its_own_kernel_gets_keywords_by_position():
    scale = scaled_by(2)
    scale.replace_when(lambda value, count: count > 1)(lambda value, count: "kernel")
    assert str(inspect.signature(scale)) == "(x, times=1)" and scale.__doc__ == "The definition."
    assert scale(x=3) == 6
    assert scale(3, times=2) == "kernel"
    with minidl.reference():
        assert scale(3, times=2) == 12
    assert minidl.fast_paths_enabled()


def test_reference_mode_consults_no_table_and_fuses_nothing(device, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), fused.ConvBlock(8, 8, 3)).to(device)
    optimizer = optim.Adam(model.parameters())
    x = Tensor(random(2, 8, 8, 3, dtype=np.float32)).to(device)
    assert type(model(x).grad_fn).__name__ == "Block"
    monkeypatch.setattr(dispatch, "kernel_table", None)
    with minidl.reference():
        y = model(x)
        assert type(y.grad_fn).__name__ == "Activate"
        y.sum().backward()
        optimizer.step()


def test_the_debug_switch_prints_what_ran():
    script = """
import numpy, minidl
@minidl.replaceable
def double(x): return 2 * x
@double.replace_when(lambda x: x.size > 2)
def kernel(x): return x + x
double(numpy.ones(2)), double(numpy.ones(3))
"""
    environment = os.environ | {"MINIDL_DEBUG": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stderr.splitlines() == ["double(float64[2]) -> reference", "double(float64[3]) -> __main__.kernel"]
