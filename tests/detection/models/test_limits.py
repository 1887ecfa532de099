"""A small file that describes a huge or senseless network is refused quickly, in little memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import detection
import minidl

from darknet_samples import NET, START, conv, yolo

CAPS = 'ulimit -t 10 -v 1200000; exec "$@"'  # seconds of CPU time, and kilobytes
LOAD_EACH = """
import sys, detection
from detection.formats.weights import architecture_of
for file in sys.argv[1:]:
    try:
        detection.Network(architecture_of(file, None)) if file.endswith(".cfg") else detection.load_network(file)
        print(file, "was accepted")
    except detection.InputError as error:
        print(error)
"""
# name: (fields of the architecture, fields of its first layer, what the refusal says)
CHECKPOINTS = {
    "wide": ({}, {"filters": 50_000}, "its layers need"),
    "wider": ({}, {"filters": 10**12}, "the limit is 1,000,000,000"),
    "large input": ({"size": [100_000, 100_000]}, {}, "from 1 to 4096"),
    "large maps": ({"size": [4096, 4096]}, {"filters": 64, "stride": 1}, "values held at once"),
    "padded": ({}, {"padding": 10**6}, "padding must be"),
    "deep": ({"layers": [{"type": "Dropout"}] * 20_000}, {}, "from 1 to 5,000"),
    "text for a number": ({}, {"filters": "many", "size": 10**9}, "can't have filters='many'"),
    "fraction": ({}, {"stride": 1.5}, "can't have stride=1.5"),
    "no such layer": ({}, {"type": "os.system"}, "'os.system', which is not built in"),
    "no such activation": ({}, {"activation": "selu"}, "selu"),
    "too many names": ({"names": ["a", "b"]}, {}, "2 names, but the model has 1 classes"),
    "branches": ({"branches": [[1, []]] * 100_000}, {}, "more branches than outputs"),
    "no such resize": ({"resize": "crop"}, {}, "not 'crop'"),
}
CFGS = {
    "classes": (NET + conv(200_000_005, 1, 64) + "[yolo]\nanchors=5,5\nclasses=200000000\n", "the limit is"),
    "anchors": (
        NET + conv(100_000_000, 1, 64) + f"[yolo]\nanchors={'5,5,' * 1000}\nclasses=99995\n",
        "100,000,000 channels",
    ),
    "upsample": (START + "[upsample]\nstride=4000\n" + yolo(), "values held at once"),
    "doubling": (START + "[route]\nlayers=-1,-1\n" * 100 + yolo(), "values held at once"),
    "pool": (START + "[maxpool]\nsize=4000\nstride=1\n" + yolo(), "kernel size must be from 1 to 128"),
    "slow": (START + "[upsample]\nstride=100\n" + "[maxpool]\nsize=127\nstride=1\n" * 99 + yolo(), "FLOPs"),
    "many layers": (START + "[avgpool]\n" * 10_000 + yolo(), "from 1 to 5,000"),
    "long": (START + "[avgpool]\n" * 200_000 + yolo(), "the limit for a cfg"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """What loading each file printed, by name. One process under the caps loads them all."""
    if sys.platform != "linux":
        pytest.skip("the caps need Linux")
    folder = tmp_path_factory.mktemp("huge")
    network = detection.Network(detection.built_in("yolov1-small", ["a"]))
    arrays = {f"model.{name}": array for name, array in network.state_dict().items()}
    files = []
    for name, (fields, layer_fields, _) in CHECKPOINTS.items():
        described = json.loads(json.dumps(network.architecture.to_json()))
        described["layers"][0] |= layer_fields
        files.append(folder / f"{name}.safetensors")
        minidl.checkpoint.save(files[-1], arrays, {"architecture": described | fields})
    for name, (text, _) in CFGS.items():
        files.append(folder / f"{name}.cfg")
        files[-1].write_text(text)
    settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[3])}
    command = ["bash", "-c", CAPS, "-", sys.executable, "-c", LOAD_EACH, *files]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert result.returncode == 0, result.stderr
    return {file.stem: line for file, line in zip(files, result.stdout.splitlines(), strict=True)}


@pytest.mark.parametrize("name", [*CHECKPOINTS, *CFGS])
def test_the_refusal_names_the_file_and_the_cause(refusals, name):
    *_, cause = (CHECKPOINTS | CFGS)[name]
    assert f"{name}." in refusals[name]
    assert cause in refusals[name]


def test_the_largest_documented_input_is_within_the_limits():
    assert detection.built_in("yolov3", ["a"], (4096, 4096)).size == (4096, 4096)
