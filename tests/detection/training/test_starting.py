"""Fine-tuning: what carries over, how fast it learns, and that `best` is never worse than the start."""

from dataclasses import replace

import numpy as np
import pytest

import detection
import minidl
from detection.data.splits import split_for_training
from detection.formats import timm
from detection.formats.weights import pretrained
from detection.training import recipe
from detection.training.recipe import Options
from detection.training.starting import plan_layers, starting_point

from helpers import assert_close, lively, refusal, run
from training_helpers import TINY, assert_same_run, cfg, flags


def test_a_new_head_expects_background():
    network = detection.Network(detection.built_in("yolov3-tiny", ["a", "b"], (128, 128)))
    images = np.random.default_rng(0).integers(256, size=(2, 128, 128, 3), dtype=np.uint8)
    assert network.head.decode(network(images), (128, 128))[1].mean() < 0.03


def test_fine_tuning_keeps_what_fits_and_freezing_holds_the_statistics(shapes, tmp_path, capsys):
    source = lively(detection.built_in("yolov1-small", ["bird", "Star"], (64, 64), width=0.25))
    source.save(tmp_path / "source.safetensors")
    result = detection.train(
        weights=tmp_path / "source.safetensors",
        data=shapes,
        epochs=1,
        freeze=2,
        lr=1e-9,
        out=tmp_path / "run",
        device="cpu",
    )
    assert "replaced the heads (layers 15) for 5 classes; boxes, objectness and 1 class(es)" in capsys.readouterr().err
    tuned = detection.Network.load(result.last)
    for index, frozen in [(1, True), (2, False)]:
        assert (tuned.layers[index].norm.running_var.data == source.layers[index].norm.running_var.data).all() == frozen
    assert_close(tuned.layers[15].weight[..., [3, *range(5, 15)]], source.layers[15].weight[..., 1:], 1e-5)
    assert minidl.checkpoint.load(result.last, "training.optimizer.")[0]["steps"] == 2
    options = flags(model="yolov3-tiny", weights=tmp_path / "source.safetensors", data=shapes)
    assert "for another model" in refusal(capsys, "train", *options)


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    """A run whose weights find the training shapes."""
    options = {**TINY, "size": 64, "width": 0.5, "epochs": 60, "validate_every": 60, "lr": 0.01, "augment": False}
    result = detection.train(**options, data=shapes, val=shapes / "train", out=tmp_path_factory.mktemp("trained"))
    assert result.best_row["voc12"] > 0.5
    return result


def test_the_starting_weights_stay_best_if_nothing_beats_them(shapes, trained, tmp_path, capsys):
    options = {"data": shapes, "val": shapes / "train", "epochs": 2, "lr": 3, "device": "cpu"}
    result = detection.train(weights=trained.out, **options, out=tmp_path)
    map50 = trained.best_row["voc12"]
    assert f"no epoch beat the starting weights (mAP50 {map50:.3f}" in capsys.readouterr().err
    assert result.start["voc12"] == map50 > result.history[-1]["voc12"]
    assert [row["epoch"] for row in result.history] == [1, 2]
    best, start = (minidl.checkpoint.load(file)[0] for file in (result.best, trained.best))
    assert all((best[name] == array).all() for name, array in start.items())
    assert detection.train(resume=tmp_path, device="cpu").best_row == result.start


def test_weights_that_know_the_classes_keep_their_norms_and_resume_so(shapes, trained, tmp_path):
    source = detection.Network.load(trained.best)
    source.save(tmp_path / "published.safetensors")  # with no record of what it was trained on
    options = {"weights": tmp_path / "published.safetensors", "data": shapes, "val": shapes / "train", "epochs": 2}
    whole = detection.train(**options, device="cpu", out=tmp_path / "whole")
    tuned = detection.Network.load(whole.last)
    assert (tuned.layers[2].norm.running_var.data == source.layers[2].norm.running_var.data).all()
    assert whole.history[-1]["voc12"] > whole.start["voc12"] - 0.02
    detection.train(**options, device="cpu", on_epoch=lambda row: True, out=tmp_path / "broken")
    (tmp_path / "published.safetensors").unlink()
    detection.train(resume=tmp_path / "broken", device="cpu")
    assert_same_run(whole.out, tmp_path / "broken")


def plan_for(shapes, weights, start_map50, **more):
    options = Options(weights=weights, **more)
    data = split_for_training(shapes)
    return plan_layers(starting_point(options, data.train), options, data, start_map50)


@pytest.mark.parametrize(
    ("known", "start_map50", "options", "body", "head", "frozen"),
    [
        (5, 0.6, {}, 0.01, 0.01, True),
        (5, 0.6, {"lr": 0.001}, 0.1, 0.1, True),
        (4, 0.6, {}, 0.01, 1, True),
        (5, 0.01, {}, 1, 1, False),
        (1, 0.15, {}, 1, 1, False),
    ],
)
def test_trained_layers_move_less_if_they_know_the_classes(
    shapes, tmp_path, known, start_map50, options, body, head, frozen
):
    names = ["bird", *detection.read_dataset(shapes).names[:known]]
    detection.Network(detection.built_in("yolov1-small", names, width=0.1)).save(tmp_path / "w.safetensors")
    plan = plan_for(shapes, tmp_path / "w.safetensors", start_map50, **options)
    assert plan.lr_scales[:6] == [body] * 6 and plan.lr_scales[15] == head
    assert bool(plan.frozen_norms) == frozen


def test_more_images_earn_a_higher_rate():
    assert [recipe.known_class_lr_scale(count) for count in (3, 250, 10_000)] == [0.01, 0.05, 0.1]


def test_a_run_on_the_same_images_goes_on_learning(shapes, trained):
    plan = plan_for(shapes, trained.out, 0.6)
    assert plan.lr_scales[:7] == [0.1] * 7 and not plan.frozen_norms


@pytest.mark.parametrize("choice", ["auto", "fit"])
def test_trained_boxes_stay_the_same_whatever_becomes_of_the_anchors(shapes, tmp_path, choice):
    data = detection.read_dataset(shapes)
    (tmp_path / "model.cfg").write_text(cfg(anchors="2,3,90,150"))
    fresh = starting_point(Options(model=tmp_path / "model.cfg"), data).network
    assert fresh.head.anchors.max() < 64  # with nothing trained, such poor anchors are refitted

    source = lively(starting_point(Options(model=tmp_path / "model.cfg", anchors="model"), data).network.architecture)
    source.save(tmp_path / "w.safetensors")
    tuned = starting_point(Options(weights=tmp_path / "w.safetensors", anchors=choice), data).network.eval()
    assert (tuned.head.anchors == source.head.anchors).all() == (choice == "auto")
    images = data[0].load()[None]
    for found, wanted in zip(*(net.head.decode(net(images), (64, 64)) for net in (tuned, source)), strict=True):
        assert_close(found, wanted, 1e-5)


def test_a_built_in_model_takes_the_settings_of_its_checkpoint(shapes, tmp_path):
    architecture = replace(detection.built_in("yolov1-small", ["a"], (48, 32)), resize="stretch", flip=False)
    detection.Network(architecture).save(tmp_path / "w.safetensors")
    options = Options(model="yolov1-small", weights=tmp_path / "w.safetensors")
    started = starting_point(options, detection.read_dataset(shapes)).network.architecture
    assert (started.size, started.resize, started.flip) == ((48, 32), "stretch", False)


def test_a_checkpoint_is_not_shrunk_below_its_grid(shapes, tmp_path):
    detection.Network(detection.built_in("yolov1", ["a"], width=0.02)).save(tmp_path / "w.safetensors")
    with pytest.raises(detection.InputError, match="too small for the grid"):
        detection.starting_network(detection.read_dataset(shapes), weights=tmp_path / "w.safetensors", size=64)


def test_names_go_to_the_weights(shapes, tmp_path, capsys):
    detection.Network(detection.built_in("yolov1-small", ["0", "1"], (32, 32), width=0.1)).save(tmp_path / "w")
    (tmp_path / "two.txt").write_text("bird\nstar\n")
    (tmp_path / "three.txt").write_text("a\nb\nc\n")
    options = flags(weights=tmp_path / "w", data=shapes, epochs=1, device="cpu", out=tmp_path / "run")
    message = refusal(capsys, "train", *options, "--names", tmp_path / "three.txt")
    assert "three.txt: there are 3 names, but the weights have 2 classes" in message
    assert "1 class(es) of the same name" in run(capsys, "train", *options, "--names", tmp_path / "two.txt")[2]


def test_names_go_to_data_that_has_only_numbers(shapes, tmp_path):
    data = replace(detection.read_dataset(shapes), names=list("01234"))
    (tmp_path / "names.txt").write_text("\n".join("abcde"))
    options = {"data": data, "names": tmp_path / "names.txt", "epochs": 2, "on_epoch": lambda row: True}
    detection.train(**TINY, **options, out=tmp_path / "run")
    (tmp_path / "names.txt").unlink()
    result = detection.train(resume=tmp_path / "run", data=data, device="cpu")
    assert detection.Network.load(result.last).names == list("abcde") and len(result.history) == 2


def test_darknet_weights_fine_tune_with_the_anchors_that_they_were_trained_with(real_data, shapes, tmp_path):
    weights = real_data / "yolov3_tiny/yolov3-tiny.weights"
    result = detection.train(
        model="yolov3-tiny", weights=weights, data=shapes, size=96, epochs=1, freeze=13, out=tmp_path, device="cpu"
    )
    assert detection.load(result.best).head.scales[1].anchors == ((23, 27), (37, 58), (81, 82))


def test_timms_mobilenet_classifies_a_dog_through_our_layers(real_data, shapes):
    pytest.importorskip("huggingface_hub")
    try:
        file = timm.download()
    except detection.InputError as error:
        pytest.skip(str(error))
    start = starting_point(Options(model="yolov1-mobilenet", weights=file, size=224), detection.read_dataset(shapes))
    assert len(start.carried.whole) == 52 and not start.can_detect
    network, count = start.network.eval(), pretrained(file, None).num_trained
    network.outputs, arrays = [count - 1], timm.safetensors.numpy.load_file(file)
    detector = detection.Detector(network, "stretch")
    (features,) = network(detector.prepare([detector.read(real_data / "darknet/data/dog.jpg")])[0])
    logits = arrays["classifier.weight"] @ features.data.mean((0, 1, 2)) + arrays["classifier.bias"]
    assert set(np.argsort(-logits)[:5]) & {248, 249, 250}  # ImageNet's sled dogs


def test_box_voting_begins_with_new_classes_and_is_then_kept(shapes, tmp_path):
    data = detection.read_dataset(shapes)

    def votes(names, box_voting=False, **options):
        source = replace(detection.built_in("yolov3-tiny", names, (64, 64)), box_voting=box_voting)
        detection.Network(source).save(tmp_path / "w.safetensors")
        return detection.starting_network(data, weights=tmp_path / "w.safetensors", **options).architecture.box_voting

    assert votes(["bird"])
    assert not votes(["bird"], add_classes=True)
    assert not votes(data.names)
    assert votes(data.names, box_voting=True, model="yolov3-tiny")
    assert detection.starting_network(data, model="yolov1-small").architecture.box_voting
    assert not detection.starting_network(data, model="yolov1", width=0.02).architecture.box_voting
