"""The options of a run, and the defaults behind them."""

import json
from dataclasses import replace

import numpy as np
import pytest

import detection
from detection.batches.augment import Planner
from detection.training import recipe
from detection.training.recipe import Options

from helpers import refusal
from training_helpers import TINY, cfg, flags


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "--epochs must be a whole number of at least 1"),
        ({"lr": "nan"}, "--lr must be"),
        ({"size": "big"}, "such as 416"),
        ({"size": 100}, "multiples of 32"),
        ({"freeze": 3}, "so it needs --weights"),
        ({"weights": "gone.weights"}, "gone.weights: there is no such file"),
        ({"settle": 2}, "--settle must be at most 1"),
        ({"flip": 2}, "flip must be from 0"),
        ({"scale": 0.5}, "--scale must be a number of at least 1"),
        ({"names": "gone.names"}, "gone.names"),
        ({"resume": "."}, "takes no --"),
    ],
)
def test_bad_options_are_refused_before_a_folder_is_made(shapes, tmp_path, capsys, options, message):
    assert message in refusal(
        capsys, "train", *flags(model="yolov3-tiny", data=shapes, out=tmp_path / "run", **options)
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{"epochs": 1.5}, {"epochs": None}, {"augment": "no"}, {"resize": "crop"}])
def test_python_callers_are_told_of_keywords_and_not_flags(shapes, options):
    with pytest.raises(detection.InputError, match=f"^`{next(iter(options))}` must be"):
        detection.train(model="yolov3-tiny", data=shapes, **options)


def test_stored_options_come_back_the_same(shapes):
    options = Options(data=str(shapes), model="yolov2", epochs=np.int64(3), lr=np.float32(0.5), size="64x32", flip=0)
    assert Options(**json.loads(json.dumps(options.to_json()))) == options


@pytest.fixture
def plans(monkeypatch):
    """The limits and the plan of every batch that is made."""
    made = []
    plan = Planner.plan

    def watched(self, indices, canvas, limits, draws):
        made.append((limits, plan(self, indices, canvas, limits, draws)))
        return made[-1][1]

    monkeypatch.setattr(Planner, "plan", watched)
    return made


@pytest.mark.parametrize(
    ("net", "options", "mirrors"),
    [("", {}, True), ("", {"flip": 0}, False), ("flip=0", {}, False), ("flip=0", {"flip": 0.5}, True)],
)
def test_mirroring_follows_the_cfg_and_then_the_option(shapes, tmp_path, plans, net, options, mirrors):
    (tmp_path / "model.cfg").write_text(cfg(net=net))
    result = detection.train(
        model=tmp_path / "model.cfg", data=shapes, epochs=3, out=tmp_path / "run", device="cpu", **options
    )
    assert any(plan.placements.flip.any() for _, plan in plans) == mirrors
    assert detection.Network.load(result.best).architecture.flip == mirrors


@pytest.mark.parametrize(
    ("net", "resize", "wanted"),
    [("letter_box=1", None, "letterbox"), ("letter_box=0", None, "stretch"), ("letter_box=1", "stretch", "stretch")],
)
def test_resizing_follows_the_cfg_and_then_the_option(shapes, tmp_path, plans, net, resize, wanted):
    (tmp_path / "model.cfg").write_text(cfg(net=net))
    options = {"size": "64x32", "resize": resize, "augment": False, "epochs": 1, "device": "cpu"}
    result = detection.train(model=tmp_path / "model.cfg", data=shapes, out=tmp_path / "run", **options)
    rects = {tuple(rect) for _, plan in plans for rect in plan.placements.rect.tolist()}
    assert rects == {(0, 0, 64, 32) if wanted == "stretch" else (16, 0, 48, 32)}
    assert detection.load(result.best, device="cpu").resize == wanted


def test_an_augmentation_that_is_passed_is_used_and_stored(shapes, tmp_path, plans):
    given = detection.Augmentation(mosaic=0, scale=1.1, shift=0.3, flip=0, hue=0, saturation=2, brightness=1)
    detection.train(**TINY, data=shapes, augment=given, epochs=5, on_epoch=lambda row: True, out=tmp_path)
    detection.train(resume=tmp_path, device="cpu")
    assert {limits for limits, _ in plans} == {given}


def test_each_augmentation_can_be_had_alone():
    model = detection.built_in("yolov3-tiny", ["a"])
    assert recipe.augmentation(Options(augment=False), model, 0) is None
    assert recipe.augmentation(Options(augment=False, hue=0.1), model, 0) == replace(recipe.NO_AUGMENTATION, hue=0.1)
    assert recipe.augmentation(Options(mosaic=0.3), model, 79) == detection.Augmentation(mosaic=0.3)
    assert recipe.augmentation(Options(mosaic=0.3), model, 80) == detection.Augmentation(mosaic=0, scale=1.25)
    assert recipe.input_sizes(Options(multi_scale=False), model, 0) == [(416, 416)]
    sizes = recipe.input_sizes(Options(augment=False, multi_scale=True), model, 0)
    assert [width for width, _ in sizes] == [320, 384, 416, 448, 512]


def test_the_last_epochs_settle_and_gain_no_augmentation_that_was_off():
    model = detection.built_in("yolov3-tiny", ["a"])
    options = Options(settle=0.3, shift=0)
    assert recipe.augmentation(options, model, 69) == detection.Augmentation(shift=0)
    assert recipe.augmentation(options, model, 70) == detection.Augmentation(0, 1.05, 0, 0.5, 0, 1.1, 1.1)


def test_the_linear_schedule_holds_the_peak_and_then_falls_to_zero():
    fractions = [recipe.lr_schedule(step, 1000, "linear") for step in (24, 49, 300, 650, 999)]
    assert fractions == pytest.approx([0.5, 1, 1, 0.5, 1 / 700])


def chosen_for(model, knew_classes=False, **options):
    return recipe.for_new_run(Options(**options), model, knew_classes, num_images=5000, processes=1)


def test_a_new_run_fills_in_only_what_was_left_open():
    tiny = detection.built_in("yolov3-tiny", ["a"])
    long = Options(epochs=31, assignment="nearby", box_loss="ciou+l1", schedule="linear", settle=0.3)
    short = replace(long, epochs=30, mosaic=0, scale=1.25, multi_scale=False, cautious=True)
    given = {"assignment": "best-anchor", "mosaic": 0.5, "scale": 2, "multi_scale": True, "epochs": 1}
    given |= {"box_loss": "ciou", "schedule": "cosine", "settle": 0, "batch": 3, "cautious": False}
    assert [chosen_for(tiny, epochs=epochs).batch for epochs in (3, 4)] == [8, None]
    assert chosen_for(detection.built_in("yolov1-small", ["a"]), epochs=31) == Options(epochs=31)
    assert chosen_for(tiny, epochs=30) == short
    assert chosen_for(tiny, epochs=31) == long
    assert chosen_for(tiny, **given) == Options(**given)
    assert chosen_for(tiny, knew_classes=True, epochs=5) == Options(epochs=5)
    assert recipe.augmentation(chosen_for(tiny, epochs=5, augment=False), tiny, 0) is None
    assert chosen_for(tiny.with_head_options(assignment="each-scale")).assignment == "each-scale"


def test_yolov1s_convolutions_take_the_usual_rate_if_its_linear_layers_are_slowed():
    aligned = detection.built_in("yolov1", ["a"], width=0.125)
    assert chosen_for(aligned).lr == 0.002
    assert recipe.linear_lr_scales(aligned) == pytest.approx({28: 0.03, 30: 0.03}, abs=0.001)
    coarse = detection.built_in("yolov1", ["a"], (256, 256))
    assert chosen_for(coarse).lr is None and not recipe.linear_lr_scales(coarse)


def test_a_stored_run_that_left_its_choices_open_resumes_as_it_began(shapes, tmp_path, plans, monkeypatch):
    (tmp_path / "model.cfg").write_text(cfg())
    options = {"model": tmp_path / "model.cfg", "data": shapes, "epochs": 5, "device": "cpu"}
    with monkeypatch.context() as earlier:
        earlier.setattr(recipe, "for_new_run", lambda options, *_: options)
        detection.train(**options, on_epoch=lambda row: True, out=tmp_path / "run")
    plans.clear()
    run = detection.train(resume=tmp_path / "run", device="cpu")
    assert plans[0][0] == detection.Augmentation()
    assert detection.Network.load(run.last).head.assignment == "best-anchor"
    assert detection.Network.load(detection.train(**options, out=tmp_path / "new").last).head.assignment == "nearby"


def test_every_size_of_multi_scale_suits_a_model_that_upsamples():
    model = detection.built_in("yolov1-mobilenet", ["a"])
    assert [model.at_size(size).size[0] for size in recipe.input_sizes(Options(), model, 0)] == [
        352,
        416,
        448,
        480,
        544,
    ]
    with pytest.raises(detection.InputError, match="multiples of 32"):
        model.at_size((336, 336))
