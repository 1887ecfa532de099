"""A branch of added classes keeps them when they are renamed, and in Darknet's files."""

import pytest

import detection
from detection.models import branches

from helpers import lively

OWNERS = [(0, 1), (2,), (3,)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grown")
    network = lively(detection.built_in("yolov3-tiny", ["cat", "dog"], (64, 64)))
    for name in ("fox", "owl"):
        network = branches.with_branch(network, [name], 14)
    network.save(folder / "m.safetensors")
    detection.export(network, folder / "m.weights", "darknet")
    return folder


def owners(network):
    return [part.labels for part in network.head.parts]


@pytest.mark.parametrize("names", [None, ["Katze", "Hund", "Fuchs", "Eule"], ["owl", "fox", "dog", "cat"]])
@pytest.mark.parametrize("files", [["m.safetensors"], ["m.weights", "m.cfg"]])
def test_loading_keeps_each_branchs_classes(folder, files, names):
    assert owners(detection.load_network(*(folder / file for file in files), names=names)) == OWNERS
