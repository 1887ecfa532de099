"""The export command, NMS inside an ONNX model, and the sample that runs one. test_every_layer.py has the layers."""

import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detection
from detection.inference.selection import select

from helpers import lively, refusal, run

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
NAMES = ['naïve "cat"', "007"]
SAMPLE = Path(__file__).parents[3] / "examples/run_onnx.py"


def small_network(**changes):
    return lively(replace(detection.built_in("yolov3-tiny", NAMES, (96, 64)), **changes))


def test_the_command_replaces_nothing_and_leaves_nothing_when_it_refuses(tmp_path, capsys):
    lively(detection.built_in("yolov1-small", NAMES)).save(tmp_path / "w.safetensors")
    export = "export", "--weights", tmp_path / "w.safetensors", "--format"
    out = tmp_path / "out/m.onnx"
    assert run(capsys, *export, "onnx", "--size", "64x32", "--resize", "stretch", "--out", out)[0] == 0
    session = onnxruntime.InferenceSession(out)
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 64]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["names"]) == NAMES
    assert metadata["resize"] == "stretch"

    other = tmp_path / "out/other.weights"
    assert "already exists" in refusal(capsys, *export, "onnx", "--out", out)
    assert "--format onnx" in refusal(capsys, *export, "darknet", "--out", other)
    assert "only an ONNX model" in refusal(capsys, *export, "darknet", "--nms", "--out", other)
    assert "add --nms" in refusal(capsys, *export, "onnx", "--score", 0.5, "--out", other)
    assert "from 0 to 1" in refusal(capsys, *export, "onnx", "--nms", "--iou", 45, "--out", other)
    assert [path.name for path in out.parent.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("beta", [None, 0.6])
@pytest.mark.parametrize("score", [0.2, 1])
def test_nms_inside_keeps_what_ours_does(tmp_path, beta, score):
    network = small_network(nms_beta=beta)
    (file,) = detection.export(network, tmp_path / "m.onnx", "onnx", nms=True, score=score, iou=0.2)
    onnx.checker.check_model(file, full_check=True)
    images = np.random.default_rng(0).integers(256, size=(3, 64, 96, 3), dtype=np.uint8)
    batch = images.transpose(0, 3, 1, 2) / np.float32(255)
    boxes, scores, labels, image_indices = onnxruntime.InferenceSession(file).run(None, {"images": batch})
    assert (np.diff(scores) <= 0).all()
    for image, (all_boxes, all_scores) in enumerate(zip(*network.head.decode(network(images), (96, 64)), strict=True)):
        places, classes = np.nonzero(all_scores > score)
        kept = detection.nms(all_boxes[places], all_scores[places, classes], classes, iou=0.2, beta=beta)
        assert 0 < len(kept) < len(places) or score == 1
        own = image_indices == image
        assert labels[own].tolist() == classes[kept].tolist()
        assert boxes[own] == pytest.approx(all_boxes[places[kept]], abs=0.01)
        assert scores[own] == pytest.approx(all_scores[places, classes][kept], abs=1e-5)


@pytest.mark.parametrize("beta", [None, 0.6])
@pytest.mark.parametrize(("score", "iou"), [(0.2, 0.2), (0.2, 1), (1, 0.2)])
def test_nms_inside_votes_as_ours_does(tmp_path, beta, score, iou):
    network = small_network(nms_beta=beta, box_voting=True)
    (file,) = detection.export(network, tmp_path / "m.onnx", "onnx", nms=True, score=score, iou=iou)
    onnx.checker.check_model(file, full_check=True)
    images = np.random.default_rng(0).integers(256, size=(3, 64, 96, 3), dtype=np.uint8)
    batch = images.transpose(0, 3, 1, 2) / np.float32(255)
    boxes, _, _, image_indices = onnxruntime.InferenceSession(file).run(None, {"images": batch})
    for image, decoded in enumerate(zip(*network.head.decode(network(images), (96, 64)), strict=True)):
        plain, voted = (select(*decoded, np.float32([score]), iou, beta, voting) for voting in (False, True))
        assert np.array_equal(plain.boxes, voted.boxes) == (1 in (score, iou))
        assert boxes[image_indices == image] == pytest.approx(voted.boxes, abs=0.01)


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
@pytest.mark.parametrize("image_size", [(301, 97), (50, 77), (900, 1201)])
def test_the_sample_gives_our_detections(tmp_path, resize, image_size):
    network = small_network(resize=resize, box_voting=resize == "stretch")
    (file,) = detection.export(network, tmp_path / "m.onnx", "onnx", nms=True)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)).resize(image_size)
    boxes, scores, labels = runpy.run_path(SAMPLE)["detect"](onnxruntime.InferenceSession(file), image)
    wanted = detection.Detector(network)(image)
    assert len(wanted) > 0
    assert labels.tolist() == wanted.labels.tolist()
    assert scores == pytest.approx(wanted.scores, abs=1e-4)
    assert boxes == pytest.approx(wanted.boxes, abs=0.1)


def test_the_sample_runs_without_minidl(tmp_path):
    network = small_network()
    (file,) = detection.export(network, tmp_path / "m.onnx", "onnx", nms=True)
    Image.new("RGB", (80, 50), "teal").save(tmp_path / "photo.png")
    command = [sys.executable, "-X", "importtime", SAMPLE, file, tmp_path / "photo.png"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONUTF8": "1"})
    assert len(result.stdout.splitlines()) == len(detection.Detector(network)(tmp_path / "photo.png")) > 0
    imported = result.stderr.split()
    assert "onnxruntime" in imported
    assert "minidl" not in imported
