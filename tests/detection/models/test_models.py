from dataclasses import replace

import numpy as np
import pytest

import detection
import minidl
from detection.data.names import numbered_names
from detection.models import MODELS, built_in
from detection.models.architecture import Architecture
from detection.models.layers import Conv, Dropout, MaxPool, Reorg, Route, Shortcut, Standardize
from minidl import Tensor

from helpers import assert_close, leaf, lively, random


@pytest.mark.parametrize(
    ("model", "classes", "wanted"),
    [("yolov1", 20, 271_716_734), ("yolov3", 80, 61_949_149), ("yolov3-tiny", 80, 8_852_366)],
)
def test_parameter_counts(model, classes, wanted):
    architecture = built_in(model, numbered_names(classes))
    statistics = sum(2 * layer.filters for layer in architecture.layers if getattr(layer, "norm", False))
    assert sum(architecture.num_values()) - statistics == wanted


def test_layer_counts_and_output_shapes():
    for model, convolutions in [("yolov1", 24), ("yolov3", 75)]:
        assert sum(isinstance(layer, Conv) for layer in built_in(model, ["a"]).layers) == convolutions
    assert list(built_in("yolov2", numbered_names(80)).shapes.values())[-1] == (19, 19, 5 * 85)
    assert list(built_in("yolov1", ["a", "b"], grid=5, boxes=3).shapes.values())[-1] == (1, 1, 25 * 17)


@pytest.mark.parametrize("model", MODELS)
def test_every_parameter_gets_a_gradient_on_a_wide_input(model):
    options = {"yolov1": {"width": 0.1, "grid": 2}, "yolov1-mobilenet": {"width": 0.1}}.get(model, {})
    architecture = built_in(model, ["a", "b", "c"], (96, 64), **options)
    network = detection.Network(architecture)
    assert sum(a.size for name, a in network.state_dict().items() if "counter" not in name) == sum(
        architecture.num_values()
    )
    outputs = network(np.random.default_rng(0).integers(256, size=(2, 64, 96, 3), dtype=np.uint8))
    assert [x.shape[1:] for x in outputs] == [architecture.shapes[index] for index in architecture.outputs]
    network.head.loss(
        outputs, network.head.targets([(np.array([[5.0, 5, 40, 50]]), np.array([1]))] * 2, (96, 64))
    ).backward()
    assert all(np.isfinite(p.grad).all() and p.grad.any() for p in network.parameters())
    assert Architecture.from_json(architecture.to_json()) == architecture


@pytest.mark.parametrize("model", ["yolov3-tiny", "yolov1-mobilenet"])
def test_fusing_and_folding_change_nothing(model):
    network, x = lively(built_in(model, ["a"], (64, 64))), Tensor(random(1, 64, 64, 3, dtype=np.float32))
    folded = network.folded()(x)
    with minidl.reference():
        unfused = network(x)
    for found, wanted in zip(folded, unfused, strict=True):
        assert_close(found, wanted, 1e-4)


def test_padding_never_wins_a_max_pool():
    x = Tensor(np.array([[-1.0, -2], [-3, -4]]).reshape(1, 2, 2, 1))
    assert_close(MaxPool(2, 1).run(x), x, 0)


def test_a_shortcut_from_a_finer_map_takes_every_nth_pixel():
    fine = Tensor(np.arange(16.0).reshape(1, 4, 4, 1))
    total = Shortcut((-2,)).run(Tensor(np.ones((1, 2, 2, 2))), fine)
    assert total.numpy().reshape(4, 2).T.tolist() == [[1, 3, 9, 11], [1, 1, 1, 1]]


def test_reorg_follows_darknets_formula():
    x, s = random(8, 4, 6), 2
    viewed, wanted = x.reshape(2, 8, 12), np.empty_like(x)
    for k, j, i in np.ndindex(x.shape):
        wanted[k, j, i] = viewed[k % 2, j * s + k // 2 // s, i * s + k // 2 % s]
    assert_close(Reorg(s).run(Tensor(x.transpose(1, 2, 0)[None])), wanted.reshape(32, 2, 3).transpose(1, 2, 0)[None], 0)


@pytest.mark.parametrize(
    ("model", "size", "options", "message"),
    [
        ("yolov3", (400, 416), {}, "multiples of 32"),
        ("yolov3", (8192, 416), {}, "from 1 to 4096"),
        ("yolov1", (4096, 4096), {}, "the limit is 1,000,000,000"),
        ("yolov1", None, {"dropout": 1}, "^layer 29: the probability"),
        ("yolov1", None, {"grid": 0}, "side must be at least 1"),
        ("yolov1-small", None, {"boxes": 0}, "at least one box"),
        ("yolov9", None, {}, "use one of yolov1"),
        ("yolov3", None, {"width": 0.5}, "no option width"),
    ],
)
def test_refusals(model, size, options, message):
    with pytest.raises(detection.InputError, match=message):
        built_in(model, ["a"], size, **options)


def test_a_checkpoint_carries_all_that_prediction_needs(tmp_path):
    network = lively(replace(built_in("yolov1-small", ["ünï", "=1+1"], (64, 32)), resize="stretch"))
    network.save(tmp_path / "weights")
    image = np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8)
    loaded, wanted = detection.load(tmp_path / "weights", device="cpu"), detection.Detector(network)(image, 0.01)
    assert loaded.names == ["ünï", "=1+1"] and len(wanted) and (loaded(image, 0.01).boxes == wanted.boxes).all()


def test_fusion_is_planned_once_for_each_size_and_is_off_under_reference():
    network = detection.Network(built_in("yolov3", ["a"], (64, 64)))
    steps = network.planner.steps((64, 64), network.outputs, fuse=True)
    assert network.planner.steps((64, 64), network.outputs, fuse=True) is steps
    assert len(steps) == len(network.layers) - 23 - 2  # Darknet-53's shortcuts, and two routes of one map

    network = detection.Network(built_in("yolov3-tiny", ["a"], (32, 32))).eval()
    pooled = []
    network.layers[1] = lambda x: pooled.append(x) or MaxPool().run(x)
    network(np.zeros((1, 32, 32, 3), np.uint8))
    assert len(pooled) == 0
    with minidl.reference():
        network(np.zeros((1, 32, 32, 3), np.uint8))
    assert len(pooled) == 1


def test_loading_draws_no_random_weights(tmp_path):
    architecture = built_in("yolov1-small", ["a"])
    detection.Network(architecture).save(tmp_path / "saved")
    minidl.manual_seed(1)
    wanted = detection.Network(architecture).layers[0].weight
    minidl.manual_seed(1)
    detection.Network.load(tmp_path / "saved")
    assert_close(detection.Network(architecture).layers[0].weight, wanted, 0)


def test_standardize_by_its_formula(device):
    layer = Standardize(mean=(0.1, 0.2, 0.6), deviation=(0.5, 2, 4))
    pixels = random(2, 3, 5, 3, dtype=np.float32)
    x = leaf(pixels, device)
    y = layer.build((3, 5, 3))(x)
    y.sum().backward()
    assert_close(y, (pixels - layer.mean) / layer.deviation, 1e-6)
    assert_close(x.grad, np.ones_like(pixels) / layer.deviation, 1e-6)


@pytest.mark.parametrize("options", [{"size": 192}, {"size": 64, "grid": 3}, {"grid": 15}])
def test_training_refuses_an_input_too_small_for_the_grid(options, shapes, tmp_path):
    with pytest.raises(detection.InputError, match="too small for the grid, which needs a last feature map of"):
        detection.train(model="yolov1", width=0.02, data=shapes, out=tmp_path / "run", device="cpu", **options)
    built_in("yolov1", ["a"], (193, 193)).check_feature_map()


def test_a_folded_network_fuses_across_dropout_and_routes():
    listed = [Conv(8, 3), Conv(8), Route((-1,)), Conv(8, 3), Dropout(0.5), Shortcut((2,)), Route((-1, 4)), Conv(4)]
    for layers, wanted_steps in [(listed, [0, 1, 3, 5, 6, 7]), ([*listed[:6], Conv(4)], [0, 1, 3, 6])]:
        network = lively(Architecture(layers, (8, 8), ["a"]))
        x = Tensor(random(2, 8, 8, 3, dtype=np.float32))
        steps, _ = network.folded().start(x)
        assert [step.layer for step in steps] == wanted_steps
        assert 4 in [step.layer for step in network.start(x)[0]]  # training needs its dropout
        with minidl.reference():
            (wanted,) = network(x)
        assert_close(network.folded()(x)[0], wanted, 1e-4)


def test_yolov1_small_has_a_receptive_field_wider_than_its_photo_input():
    network = lively(built_in("yolov1-small", ["a"], (384, 16), width=0.25)).eval()
    images = minidl.Tensor(np.ones((1, 16, 384, 3), np.float32), requires_grad=True)
    with minidl.reference():  # Winograd's rounding would spread gradients beyond the receptive field
        (output,) = network(images)
        output[0, 0, 12].sum().backward()
    assert np.count_nonzero(np.abs(images.grad).sum((0, 1, 3))) == 367


@pytest.mark.parametrize("option", [{"side": 1}, {"sqrt": True}, {"softmax": True}, {"darknet": True}])
def test_a_logistic_grid_rejects_the_options_that_its_head_does_not_read(option):
    with pytest.raises(ValueError, match="only classes and boxes"):
        detection.layers.LogisticDetection(1, **option).shape((1, 1, 11))
