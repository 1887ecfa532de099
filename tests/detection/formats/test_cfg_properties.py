"""Seeded random models, written as cfgs in the ways that people type them, and damaged."""

import math

import numpy as np
import pytest

import detection
from detection.formats.darknet_cfg import read_cfg
from detection.formats.darknet_export import cfg_text
from detection.models import layers


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_block(rng):
    """Layers that keep the height and width."""
    activation = pick(rng, "leaky", "linear", "mish", "logistic")
    conv = layers.Conv(
        pick(rng, 4, 8, 12),
        pick(rng, 1, 3, 5),
        groups=pick(rng, 1, 2),
        norm=pick(rng, True, False),
        activation=activation,
    )
    return pick(
        rng,
        [conv],
        [conv, layers.Shortcut((-2,), activation)],
        [conv, layers.Route((-1, -2))],
        [conv, conv, layers.Sam(-2)],
        [layers.MaxPool(3, 1, 2)],
        [layers.Dropout(0.25)],
        [layers.MaxPool(), layers.Upsample()],
    )


def random_architecture(rng):
    listed = [layers.Conv(8, 3)]
    for _ in range(rng.integers(1, 4)):
        listed += random_block(rng)
        listed.append(pick(rng, layers.MaxPool(), layers.Conv(8, 3, 2), layers.Reorg()))
    classes = int(rng.integers(1, 5))
    anchors = tuple(map(tuple, (rng.integers(1, 400, (rng.integers(1, 4), 2)) / 4).tolist()))
    ignore_above = pick(rng, 0.5, 0.7)
    if rng.random() < 0.3:
        output = layers.Yolo(classes, anchors, in_cells=True, softmax=True, ignore_above=ignore_above)
        nms_beta = None
    else:
        output = layers.Yolo(classes, anchors, ignore_above=ignore_above, new_coords=pick(rng, True, False))
        nms_beta = pick(rng, None, 0.6, 1)
    listed += [layers.Conv(output.filters, norm=False, activation="linear"), output]
    size = (rng.integers(1, 4, 2) * 16).tolist()
    names = [str(label) for label in range(classes)]
    return detection.Architecture(
        listed,
        size,
        names,
        pick(rng, "stretch", "letterbox"),
        pick(rng, True, False),
        nms_beta,
        box_voting=pick(rng, True, False),
    )


def test_a_cfg_reads_back_as_the_model_that_it_was_written_from(rng, tmp_path):
    architecture = random_architecture(rng)
    text = ""
    for line in cfg_text(architecture).split("\n"):
        spaced = line.replace("=", pick(rng, "=", " = ")).replace(",", pick(rng, ",", ",  "))
        text += pick(rng, "", " ", "\t") + spaced + pick(rng, "\n", "\n\n", " # é\n", "\n; size=9\n")
    file = tmp_path / "model.cfg"
    file.write_text(text, pick(rng, "utf-8", "utf-8-sig", "latin-1"), newline=pick(rng, "\n", "\r\n"))
    assert read_cfg(file) == architecture
    width, height = architecture.size
    (output,) = detection.Network(architecture)(np.zeros((2, height, width, 3), np.float32))
    assert output.shape[1:] == architecture.shapes[len(architecture.layers) - 1]


@pytest.mark.slow
def test_a_damaged_cfg_is_refused_or_gives_a_network_that_runs(rng, tmp_path):
    original = cfg_text(random_architecture(rng)).encode()
    file = tmp_path / "model.cfg"
    for _ in range(60):
        start = rng.integers(len(original))
        inserted = pick(rng, b"", b"0", b"-", b"9999", b",", b".5", b"\n", b"\xff", b"1e300")
        file.write_bytes(original[:start] + inserted + original[start + pick(rng, 0, 1, 30) :])
        try:
            architecture = read_cfg(file)
        except detection.InputError as error:
            assert error.file == file
            continue
        if max(*architecture.num_values(), *map(math.prod, architecture.shapes.values())) < 10**5:
            found = detection.Detector(detection.Network(architecture))(np.zeros((9, 9), np.uint8), score=0)
            assert np.isfinite(found.boxes).all()
