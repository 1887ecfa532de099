"""Every built-in kind of layer goes through a checkpoint, a cfg and ONNX, and computes the same after each."""

import numpy as np
import pytest

import detection
from detection.formats.darknet_cfg import read_cfg
from detection.models.layers.base import KINDS, is_built_in

from darknet_samples import FIRST_VERSION, IN_OPENCV, STRIDED_SHORTCUT
from helpers import assert_close, lively

CFGS = {**IN_OPENCV, "first version": FIRST_VERSION, "strided shortcut": STRIDED_SHORTCUT}
BUILT_IN = {"yolov1": {"width": 0.1, "grid": 2}, "yolov1-mobilenet": {"width": 0.1}, "yolov3-tiny": {}}
MODELS = [*CFGS, *BUILT_IN]
NAMES = ['naïve "cat"', "007"]


def architecture_of(model, folder):
    if model in BUILT_IN:
        return detection.built_in(model, NAMES, (96, 64), **BUILT_IN[model])
    (folder / "given.cfg").write_text(CFGS[model])
    return read_cfg(folder / "given.cfg").with_names(NAMES)


def images_for(network, count):
    width, height = network.architecture.size
    return np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)


def decoded(network, images):
    return network.head.decode(network.eval()(images), network.architecture.size)


def test_the_models_here_have_every_kind_of_layer(tmp_path):
    kinds = {kind for kind in KINDS.values() if is_built_in(kind)} - {detection.layers.Output}
    assert {type(layer) for model in MODELS for layer in architecture_of(model, tmp_path).layers} == kinds


@pytest.mark.parametrize("model", MODELS)
def test_through_a_checkpoint(model, tmp_path):
    network = lively(architecture_of(model, tmp_path))
    network.save(tmp_path / "saved")
    again = detection.Network.load(tmp_path / "saved")
    assert again.architecture == network.architecture
    images = images_for(network, 2)
    for found, wanted in zip(decoded(again, images), decoded(network, images), strict=True):
        assert_close(found, wanted, 0)


@pytest.mark.parametrize("model", MODELS)
def test_through_darknets_files(model, tmp_path):
    network = lively(architecture_of(model, tmp_path))
    if model == "yolov1-mobilenet":
        with pytest.raises(detection.InputError, match="LogisticGridHead: export it with --format onnx"):
            detection.export(network, tmp_path / "out.weights", "darknet")
        return
    weights, cfg, _ = detection.export(network, tmp_path / "out.weights", "darknet")
    again = detection.load_network(weights, cfg)
    assert again.names == NAMES
    assert again.architecture == network.architecture or model == "yolov1"  # which changes to Darknet's layout
    images = images_for(network, 2)
    for found, wanted in zip(decoded(again, images), decoded(network, images), strict=True):
        assert_close(found, wanted, 1e-4)


def run_in_onnxruntime(file, batch):
    return pytest.importorskip("onnxruntime").InferenceSession(file).run(["boxes", "scores"], {"images": batch})


def run_in_opencv(file, batch):
    net = pytest.importorskip("cv2").dnn.readNetFromONNX(str(file))
    net.setInput(batch)
    return net.forward(["boxes", "scores"])


@pytest.mark.parametrize("run", [run_in_onnxruntime, run_in_opencv])
@pytest.mark.parametrize("model", MODELS)
def test_through_onnx(model, run, tmp_path):
    onnx = pytest.importorskip("onnx")
    network = lively(architecture_of(model, tmp_path))
    (file,) = detection.export(network, tmp_path / "out.onnx", "onnx")
    onnx.checker.check_model(file, full_check=True)
    for count in (1, 3):
        images = images_for(network, count)
        theirs = run(file, images.transpose(0, 3, 1, 2) / np.float32(255))
        for found, wanted in zip(theirs, decoded(network, images), strict=True):
            assert_close(found, wanted, 2e-4)
