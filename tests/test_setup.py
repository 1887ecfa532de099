"""The Makefile and the install hints, on the machines that people have."""

import configparser
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import detection
from detection.errors import needs_extra
from minidl.extras import REQUIREMENTS

ROOT = Path(__file__).parent.parent
FAKE_NVIDIA_SMI = """#!/bin/sh
case "$1" in
--query-gpu=compute_cap) printf '%s\\n' {capabilities} ;;
*) echo "| NVIDIA-SMI 580.65   Driver Version: 580.65   CUDA Version: {cuda} |" ;;
esac
"""


def package_names(requirements):
    return {re.match(r"[\w.-]+", requirement)[0] for requirement in requirements if requirement}


def packages_of(extra):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    return package_names(config["options.extras_require"][extra].split("\n"))


@pytest.mark.parametrize("extra", REQUIREMENTS)
def test_a_hint_names_the_packages_of_its_extra(extra):
    assert package_names(REQUIREMENTS[extra]) == packages_of(extra)


def test_a_hint_needs_no_clone():
    message = r"to write ONNX, run `pip install onnx` \(no onnx\)"
    with pytest.raises(detection.InputError, match=message), needs_extra("onnx", "to write ONNX"):
        raise ImportError("no onnx")


def test_the_tests_install_without_cuda_or_pytorch():
    assert not [name for name in packages_of("test") if re.search("torch|cupy|nvidia", name)]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("cuda", "capabilities", "wanted"),
    [
        ("", "", []),
        ("11.8", "8.6", []),
        ("12.4", "8.6", ["cuda12"]),
        ("13.0", "7.5", ["cuda13"]),
        ("13.0", "12.0", ["cuda13"]),
        ("13.0", "6.1", ["cuda12"]),
        ("13.0", "8.6 7.0", ["cuda12"]),
    ],
)
def test_make_installs_the_cupy_that_suits_the_driver_and_the_cards(tmp_path, cuda, capabilities, wanted):
    (tmp_path / "nvidia-smi").write_text(FAKE_NVIDIA_SMI.format(cuda=cuda, capabilities=capabilities))
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    for target, extras in [("demo", ["fast", "hub"]), ("test", ["fast", "test"])]:
        command = ["make", "--dry-run", "--always-make", target]
        plan = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        assert re.search(r'install .*"\.\[(.*)\]"', plan)[1].split(",") == extras + wanted
