"""--add-classes: the old classes stay exactly as they were, and a branch learns the new ones."""

import numpy as np
import pytest

import detection
import minidl
from detection.formats.weights import architecture_of
from detection.models import branches

from helpers import assert_close, lively, refusal, run
from training_helpers import TINY, assert_same_run, cfg, flags


def detections(network, images):
    """Every box, and its scores."""
    with minidl.no_grad():
        return network.head.decode(network.eval()(images), network.architecture.size)


IMAGES = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
MODELS = {
    "yolov3-tiny": {},
    "yolov3": {},
    "yolov2": {},
    "yolov1-small": {"width": 0.1},
    "yolov1-mobilenet": {"width": 0.25},
    "yolov1": {"width": 0.02, "grid": 2},
}


def grown(model, *added):
    source = network = lively(detection.built_in(model, ["cat", "dog"], (64, 64), **MODELS[model]))
    for name in added:
        network = branches.with_branch(network, [name], branches.usual_shared(source.architecture))
    return source, network


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_each_branch_predicts_its_own_classes_from_the_trunks_boxes(model):
    source, network = grown(model, "fox", "owl")
    old_boxes, old_scores = detections(source, IMAGES)
    boxes, scores = detections(network, IMAGES)
    for part_boxes in np.split(boxes, 3, axis=1):
        assert_close(part_boxes, old_boxes, 1e-5)
    trunk, fox, owl = np.split(scores, 3, axis=1)
    assert_close(trunk[..., :2], old_scores, 1e-5)
    assert max(trunk[..., 2:].max(), fox[..., [0, 1, 3]].max(), owl[..., :3].max()) < 1e-9
    assert [part.labels for part in network.head.parts] == [(0, 1), (2,), (3,)]
    assert [part.labels for part in network.architecture.with_names(["Owl", "elk"]).head.parts] == [(1,), (), (0,)]


@pytest.mark.parametrize("model", ["yolov3-tiny", "yolov1-small"])
def test_a_model_with_a_branch_exports_to_onnx(tmp_path, model):
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    _, network = grown(model, "fox")
    (file,) = detection.export(network, tmp_path / "m.onnx", "onnx")
    outputs = onnxruntime.InferenceSession(file).run(None, {"images": IMAGES.transpose(0, 3, 1, 2) / np.float32(255)})
    for found, wanted in zip(outputs, detections(network, IMAGES), strict=True):
        assert_close(found, wanted, 1e-3)


def test_a_model_with_a_branch_exports_to_darknet_if_that_can_hold_it(tmp_path):
    _, network = grown("yolov3-tiny", "fox")
    detection.export(network, tmp_path / "m.weights", "darknet")
    loaded = detection.load_network(tmp_path / "m.weights", tmp_path / "m.cfg")
    for found, wanted in zip(detections(loaded, IMAGES), detections(network, IMAGES), strict=True):
        assert_close(found, wanted, 1e-4)
    with pytest.raises(detection.InputError, match="one grid"):
        detection.export(grown("yolov1", "fox")[1], tmp_path / "v1.weights", "darknet")


@pytest.mark.slow
def test_training_learns_the_new_classes_and_keeps_the_old(shapes, tmp_path, capsys):
    source = lively(detection.built_in("yolov1-small", ["cat", "Star"], (64, 64)))
    source.save(tmp_path / "w.safetensors")
    options = flags(weights=tmp_path / "w.safetensors", data=shapes, val=shapes / "train", device="cpu", lr=0.01)
    options += ["--add-classes", "--no-augment", "--freeze=2", "--epochs=60", "--validate-every=60"]
    status, _, err = run(capsys, "train", *options, "--out", tmp_path / "run")
    assert status == 0 and "keeping the 2 classes" in err

    network = detection.Network.load(tmp_path / "run/last.safetensors")
    data = detection.read_dataset(shapes)
    assert network.names == ["cat", "Star", *(name for name in data.names if name != "star")]
    figures = detection.evaluate(detection.Detector(network), data)["classes"]
    assert np.mean([figures[name]["voc12"] for name in network.names[2:]]) > 0.6
    old_boxes, old_scores = detections(source, IMAGES)
    boxes, scores = detections(network, IMAGES)
    count = old_boxes.shape[1]
    assert_close(boxes[:, :count], old_boxes, 1e-6)
    assert_close(scores[:, :count, :2], old_scores, 1e-6)
    assert scores[:, count:, :2].max() < 1e-9 and scores[:, :count, 2:].max() < 1e-9

    again = flags(weights=tmp_path / "run", data=shapes, epochs=1, device="cpu", out=tmp_path / "again")
    assert "all of the data's classes" in refusal(capsys, "train", *again, "--add-classes")
    assert "leave --model out" in refusal(capsys, "train", *again, "--model", "yolov1-small")
    assert run(capsys, "train", *again)[0] == 0


@pytest.mark.slow
def test_adding_classes_resumes_to_the_same_bytes(shapes, tmp_path):
    (tmp_path / "model.cfg").write_text(cfg(classes=1, norm=1))
    lively(architecture_of(tmp_path / "model.cfg", ["cat"])).save(tmp_path / "w.safetensors")
    options = {"weights": tmp_path / "w.safetensors", "add_classes": True, "data": shapes, "epochs": 2, "device": "cpu"}
    whole = detection.train(**options, box_loss="squared", out=tmp_path / "whole")
    detection.train(**options, box_loss="squared", on_epoch=lambda row: True, out=tmp_path / "broken")
    assert_same_run(whole.out, detection.train(resume=tmp_path / "broken", device="cpu").out)
    assert detection.Network.load(whole.last).head.parts[1].head.box_loss == "squared"


def test_adding_classes_on_a_gpu(gpu, shapes, tmp_path):
    (tmp_path / "model.cfg").write_text(cfg(classes=1, norm=1))
    lively(architecture_of(tmp_path / "model.cfg", ["cat"])).save(tmp_path / "w.safetensors")
    options = {"weights": tmp_path / "w.safetensors", "add_classes": True, "data": shapes, "size": 32, "batch": 4}
    options |= {"epochs": 2, "augment": False}
    wanted, found = (detection.train(**options, device=device, out=tmp_path / device) for device in ("cpu", gpu))
    assert [row["loss"] for row in found.history] == pytest.approx([row["loss"] for row in wanted.history], rel=0.05)


def test_linear_layers_are_not_made_anew_for_another_size(shapes, tmp_path, capsys):
    grown("yolov1")[0].save(tmp_path / "w.safetensors")
    options = flags(weights=tmp_path / "w.safetensors", data=shapes, size=128, out=tmp_path / "run")
    assert "at another --size" in refusal(capsys, "train", *options, "--add-classes")


def test_adding_classes_needs_trained_weights(shapes, capsys):
    assert "--add-classes needs the --weights" in refusal(capsys, "train", *flags(**TINY, data=shapes), "--add-classes")


@pytest.mark.parametrize("is_darknet", [False, True])
@pytest.mark.parametrize(
    ("data_names", "given", "owners"),
    [
        (["fox", "cat", "dog"], None, [(1, 2), (0,)]),
        (["0", "1", "2"], None, [(0, 1), (2,)]),
        (["c", "a", "b"], ["a", "b", "c"], [(1, 2), (0,)]),
    ],
)
def test_fine_tuning_teaches_each_class_to_the_outputs_that_know_it(
    shapes, tmp_path, is_darknet, data_names, given, owners
):
    (tmp_path / "small.cfg").write_text(cfg(classes=2, norm=1))
    source = lively(architecture_of(tmp_path / "small.cfg", ["cat", "dog"]))
    network = branches.with_branch(source, ["fox"], 1)
    network.save(tmp_path / "m.safetensors")
    detection.export(network, tmp_path / "m.weights", "darknet")
    data = detection.make_dataset(detection.read_dataset(shapes).paths[:1], [[[1, 1, 9, 9]]], [[0]], data_names)
    darknet = {"weights": tmp_path / "m.weights", "model": tmp_path / "m.cfg"}
    options = darknet if is_darknet else {"weights": tmp_path / "m.safetensors"}
    start = detection.starting_network(data, **options, names=given)
    assert [part.labels for part in start.head.parts] == owners
