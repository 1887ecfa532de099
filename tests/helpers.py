"""What many tests need: random inputs, comparisons, small data sets and networks, and a way to run the command."""

import importlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import detection
from detection.cli import main
from detection.data.dataset import Dataset, Sample
from minidl import Tensor, fused, to_device


class MissingModule:
    """Stands for a module that is not installed. Calling one of its functions skips the test."""

    def __init__(self, name):
        self.name = name

    def __getattr__(self, function):
        if function.startswith("_") or function == "pytestmark":  # pytest asks every global for these
            raise AttributeError(function)
        return lambda *args, **options: pytest.skip(f"{self.name} is not installed")


def optional_module(name):
    """The module or a MissingModule, so that the other tests of a file run without it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return MissingModule(name)


def random(*shape, seed=None, dtype=np.float64):
    return np.random.default_rng([*shape, seed or 0]).standard_normal(shape).astype(dtype)


def leaf(array, device="cpu"):
    return Tensor(np.array(array), requires_grad=True).to(device)


def host(array):
    """A tensor or an array from any device, as NumPy float64."""
    return to_device(Tensor(array).data, "cpu").astype(np.float64)


def assert_close(found, wanted, tolerance):
    """Relative to the largest wanted value. NaN never passes."""
    found = host(found)
    wanted = host(wanted)
    assert found.shape == wanted.shape
    assert np.abs(found - wanted).max() <= tolerance * max(np.abs(wanted).max(), 1e-30)


def sample(boxes, labels=None, *, difficult=None, crowds=(), crowd_labels=(), size=(1000, 1000), path=None, id=0):
    boxes = np.array(boxes, float).reshape(-1, 4)
    labels = np.array([0] * len(boxes) if labels is None else labels, int)
    hard = np.array([False] * len(boxes) if difficult is None else difficult, bool)
    regions = np.array(crowds, float).reshape(-1, 4), np.array(crowd_labels, int)
    return Sample(path, size, boxes, labels, hard, (boxes[:, 2:] - boxes[:, :2]).prod(1), *regions, id)


def dataset(samples, classes=1):
    return Dataset(samples, [f"class{label}" for label in range(classes)], list(range(classes)))


def random_boxes(rng, count, side=100):
    corner = rng.uniform(0, 0.7 * side, (count, 2))
    return np.hstack([corner, corner + rng.uniform(0.05 * side, 0.3 * side, (count, 2))])


def lively(architecture):
    """A network whose norms and biases are not at their starting values, and whose signal does not fade with depth."""
    network = detection.Network(architecture)
    rng = np.random.default_rng(0)
    for name, tensor in network.named_tensors().items():
        if name.endswith(("running_var", "norm.weight")):
            tensor.data[...] = rng.uniform(0.7, 1.4, tensor.shape)
        elif name.endswith(("running_mean", "bias")):
            tensor.data[...] = rng.normal(0, 0.2, tensor.shape)
    for block in network.layers:
        if isinstance(block, fused.ConvBlock):
            block.weight.data /= block.weight.data.std() * np.sqrt(np.prod(block.weight.shape[:3]))
    return network.eval()


def run(capsys, *arguments):
    """(exit status, standard output, standard error) of the command."""
    capsys.readouterr()
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def run_python(source, *arguments, cwd, **environment):
    """Runs `source` in a subprocess, which isolates crashes and global state. `environment` extends os.environ."""
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": search_path} | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600)


def run_json(capsys, *arguments):
    status, out, err = run(capsys, *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def refusal(capsys, *arguments):
    status, out, err = run(capsys, *arguments)
    assert (status, out) == (2, "")
    return err
