"""A user's layer and head, those of examples/custom_head.py, from training to prediction."""

import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import detection
import minidl
from detection.models import layers
from minidl.cuda.fusion import stages

from helpers import assert_close, leaf, lively, random

EXAMPLE = Path(__file__).parents[3] / "examples/custom_head.py"


@pytest.fixture
def example():
    return runpy.run_path(str(EXAMPLE))


@dataclass(frozen=True)
class MinPool(layers.MaxPool):
    def run(self, *inputs):
        return -super().run(-inputs[0])


def test_they_train_resume_load_and_predict(example, shapes, tmp_path):
    model = example["centre_net"](detection.read_dataset(shapes).names, 64)
    options = {"model": model, "data": shapes, "epochs": 3, "device": "cpu"}
    whole = detection.train(**options, out=tmp_path / "whole")

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        detection.train(**options, out=tmp_path / "stopped", on_epoch=interrupt)
    resumed = detection.train(resume=tmp_path / "stopped", device="cpu")
    wanted = detection.load_network(whole.last)
    found = detection.load_network(resumed.last)
    assert found.architecture == model
    assert "layers.4.excite.weight" in wanted.state_dict()
    assert all(np.array_equal(array, found.state_dict()[name]) for name, array in wanted.state_dict().items())

    detector = detection.load(resumed.last, device="cpu")
    assert type(detector.head) is example["CentreHead"]
    assert len(detector(shapes / "val/00000.jpg", score=0.001)) > 0


def test_the_example_ends_on_a_figure(example, shapes, tmp_path, monkeypatch, capsys):
    arguments = ["--data", shapes, "--epochs", 1, "--size", 64, "--device", "cpu", "--out", tmp_path]
    monkeypatch.setattr(sys, "argv", ["custom_head", *map(str, arguments)])
    example["main"]()
    *table, figure = capsys.readouterr().out.splitlines()
    assert "ChannelGate" in table[5]
    assert figure.startswith("mAP50 0.")


def test_its_loss_and_decoding_are_fused_on_a_gpu(example, gpu, monkeypatch):
    launches = []
    run = stages.Launch.run
    monkeypatch.setattr(stages.Launch, "run", lambda launch, *args: launches.append(launch.name) or run(launch, *args))
    head = example["centre_net"](["a", "b"], 64).head
    targets = head.targets([(np.array([[8.0, 4, 40, 30]]), np.array([1]))], (64, 64))

    def results(device):
        output = leaf(random(1, 4, 4, 6, dtype=np.float32), device)
        parts = head.loss_parts([output], {name: minidl.to_device(array, device) for name, array in targets.items()})
        (parts["box"] + parts["centre"]).backward()
        return *parts.values(), output.grad, *head.decode([output], (64, 64))

    for found, wanted in zip(results(gpu), results("cpu"), strict=True):
        assert_close(found, wanted, 1e-5)
    assert launches == ["fused_loss_parts", "fused_loss_parts", "fused_backward_loss_parts", "fused_decode"]


def test_a_kind_that_the_program_has_not_defined_is_refused_by_name(example, tmp_path, monkeypatch):
    detection.Network(example["centre_net"](["a"], 64)).save(tmp_path / "saved")
    monkeypatch.delitem(layers.KINDS, "ChannelGate")
    with pytest.raises(detection.InputError, match="'ChannelGate', which is not built in: load it from Python"):
        detection.load(tmp_path / "saved")


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(TypeError, match="choose another"):
        type("Conv", (layers.Layer,), {})


def test_a_head_cannot_be_swapped_behind_the_architectures_back():
    network = detection.Network(detection.built_in("yolov1-small", ["a"]))
    with pytest.raises(AttributeError, match="with_output_type"):
        network.head = detection.GridHead(1)


@pytest.mark.parametrize("format", ["onnx", "darknet"])
def test_export_takes_another_loss_and_refuses_what_computes_something_else(tmp_path, format):
    pytest.importorskip("onnx")
    plain = detection.built_in("yolov3-tiny", ["a"], (32, 32))

    def with_head(**methods):
        head_type = type("MyHead", (detection.AnchorHead,), methods)
        return plain.with_output_type(type("MyYolo", (layers.Yolo,), {"head_type": head_type}))

    def exported(architecture, name):
        minidl.manual_seed(0)
        files = detection.export(detection.Network(architecture), tmp_path / f"{name}.out", format)
        return [file.read_bytes() for file in files]

    assert exported(with_head(class_loss=lambda *_: 0), "loss") == exported(plain, "plain")
    with pytest.raises(detection.InputError, match="the decoding of a MyHead"):
        exported(with_head(boxes=lambda *_: 0), "boxes")
    with pytest.raises(detection.InputError, match="MinPool"):
        exported(plain.with_layers({1: MinPool()}), "layer")


def test_a_subclass_of_a_built_in_layer_is_not_fused_as_that_layer():
    network = lively(detection.built_in("yolov3-tiny", ["a"], (32, 32)).with_layers({1: MinPool()}))
    images = np.random.default_rng(0).integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
    with minidl.reference():
        wanted = network(images)
    assert_close(network(images)[0], wanted[0], 1e-4)
