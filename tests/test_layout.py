"""The rules that keep the code readable: who may import whom, and a reference path that stands alone."""

import ast
import graphlib
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import minidl

from helpers import run_python

ROOT = Path(__file__).parent.parent
BACK_ENDS = ("fused", "cpu", "cuda")
# Ops are Functions on Tensors, and Tensor's methods are ops.
ALLOWED_CYCLE = ("minidl.tensor", "minidl.ops")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("minidl", "detection")
    for path in (ROOT / package).rglob("*.py")
}
TREES = {module: ast.parse(path.read_text("utf-8")) for module, path in FILES.items()}


def imports(module):
    """Our own modules that it imports, inside functions too."""
    found = set()
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{alias.name}") in FILES else node.module for alias in node.names}
    return found & FILES.keys()


@pytest.mark.parametrize("depth", [2, 9], ids=["folders", "files"])
def test_there_is_no_other_import_cycle(depth):
    graph = {}
    for module in FILES:
        imported = [name for name in imports(module) if (module, name) != ALLOWED_CYCLE]
        own, *others = (tuple(name.split(".")[:depth]) for name in [module, *imported])
        graph.setdefault(own, set()).update(set(others) - {own})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20


def test_every_module_imports():
    for dependency in ("numba", "av", "onnx"):
        pytest.importorskip(dependency)
    modules = [module for module in FILES if not module.endswith("__main__")]
    assert [importlib.import_module(module).__name__ for module in modules] == modules


def test_the_framework_knows_nothing_of_detection():
    assert not [m for m in FILES if m.startswith("minidl") and any(i.startswith("detection") for i in imports(m))]


def test_detection_uses_only_names_of_minidl_that_the_manual_lists():
    modules = {"minidl", "nn", "ops", "optim", "fused", "cpu", "cuda", "checkpoint", "distributed", "extras"}
    modules |= {"cpu.kernels.simd", "cpu.records"}  # what a CPU kernel is written in
    used = set()
    for module in (module for module in FILES if module.startswith("detection")):
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("minidl"):
                assert node.module.removeprefix("minidl.") in modules, module
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value).removeprefix("minidl.") in modules:
                used.add(node.attr)
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text("utf-8")))
    assert "Tensor" in used and not used - listed


def test_the_manual_gives_the_frameworks_signatures_as_they_are():
    manual = (ROOT / "docs/api.md").read_text("utf-8")
    manual = manual[manual.index("### `minidl`") : manual.index("### Other modules")]
    homes = [minidl, minidl.ops, minidl.nn, minidl.optim, minidl.fused]
    homes += [minidl.Tensor(0), minidl.nn.Module(), minidl.optim.SGD(minidl.nn.Linear(1, 1).parameters())]
    calls = re.findall(r"`(?!block\()(\w+)\(([^`]*=[^`]*)\)`", manual)
    assert len(calls) > 30
    for name, arguments in calls:
        listed = re.findall(r"(?:^|, )\*?([a-z_]+)", arguments)
        found = [list(inspect.signature(getattr(home, name)).parameters) for home in homes if hasattr(home, name)]
        assert any(parameters[: len(listed)] == listed for parameters in found), name


def test_the_tour_quotes_the_code_as_it_is():
    """Blocks marked `py` or `c` are quotations. Those marked `python` are samples, which test_docs.py runs."""
    tour = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("internals.md", "fast-paths.md"))
    quotations = re.findall(r"```(?:py|c)\n(.*?)```", tour, re.S)
    paths = [*FILES.values(), *(ROOT / "minidl").rglob("*.cu")]
    source = " ".join(word for path in paths for word in path.read_text("utf-8").split())
    assert len(quotations) > 5
    assert not [quotation for quotation in quotations if " ".join(quotation.split()) not in source]


def test_import_loads_no_back_end(tmp_path):
    result = run_python("import sys, minidl; print(*sys.modules)", cwd=tmp_path)
    loaded = set(result.stdout.split())
    assert "minidl.tensor" in loaded and not loaded & {f"minidl.{name}" for name in BACK_ENDS}


def test_engine_trains_and_checks_gradients_with_back_ends_deleted(tmp_path):
    shutil.copytree(ROOT / "minidl", tmp_path / "minidl", ignore=shutil.ignore_patterns(*BACK_ENDS))
    script = """
import sys
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder)]  # it would find the originals
import numpy, minidl
from minidl import Tensor, nn, ops, optim
minidl.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4))
optimizer = optim.Adam(model.parameters(), 0.01)
images = Tensor(minidl.random.uniform((4, 8, 8, 3), 1))
minidl.gradcheck(ops.conv2d, Tensor(images.data, requires_grad=True), model[0].weight)
for _ in range(30):
    loss = ops.cross_entropy(model(images), numpy.arange(4))
    loss.backward()
    optimizer.step(zero_grad=True)
assert loss.item() < 0.01 and not {"minidl.cpu", "minidl.cuda", "minidl.fused"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_help_does_not_wait_for_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "detection", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "predict" in result.stdout and "argparse" in result.stderr and "numpy" not in result.stderr
