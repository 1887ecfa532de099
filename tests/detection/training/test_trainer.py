"""The loop: what it learns and leaves, and the ways to steer it."""

import csv
import json
import shutil

import pytest

import detection
import minidl
from detection.training import trainer
from detection.training.folder import RUN_FILES, Run
from detection.training.step import Step, parameter_groups

from helpers import assert_close, lively, refusal, run, run_json
from training_helpers import SMALL, TINY, assert_same_run, flags


def test_training_learns_and_leaves_a_whole_folder(shapes, tmp_path, capsys):
    options = flags(
        model="yolov1-small",
        data=shapes,
        val=shapes / "train",
        size=64,
        epochs=60,
        validate_every=30,
        lr=0.01,
        batch=12,
    )
    status, out, err = run(capsys, "train", *options, "--no-augment", "--out", tmp_path)
    assert (status, out) == (0, "") and "device: " in err and "also trained on" in err
    rows = list(csv.DictReader((tmp_path / "metrics.csv").open()))
    assert [row["epoch"] for row in rows if row["voc12"]] == ["30", "60"] and len(rows) == 60
    figures = run_json(capsys, "eval", "--data", shapes, "--split", "train", "--weights", tmp_path)
    assert figures["voc12"] == pytest.approx(float(rows[-1]["voc12"]), abs=1e-5) and figures["voc12"] > 0.7
    assert {path.name for path in tmp_path.iterdir()} == set(RUN_FILES)
    assert list(rows[0])[:6] == ["epoch", "loss", "lr", "voc07", "voc12", "coco"]
    parts = [float(value) for column, value in rows[0].items() if column.startswith("loss_")]
    assert len(parts) == 5 and sum(parts) == pytest.approx(float(rows[0]["loss"]), rel=1e-4)
    assert f"--resume {tmp_path}" in refusal(capsys, "train", *options, "--out", tmp_path)


def test_training_and_resuming_on_a_gpu(gpu, shapes, tmp_path):
    options = {
        "model": "yolov1-small",
        "width": 0.1,
        "data": shapes,
        "size": 32,
        "epochs": 2,
        "batch": 6,
        "augment": False,
    }
    wanted, found = (detection.train(**options, device=device, out=tmp_path / device) for device in ("cpu", gpu))
    assert [row["loss"] for row in found.history] == pytest.approx([row["loss"] for row in wanted.history], rel=0.05)
    assert detection.train(resume=found.out, device=gpu).history == found.history


def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(shapes, tmp_path, capsys):
    message = refusal(capsys, "train", *flags(**SMALL, data=shapes, epochs=5, lr=1e30, out=tmp_path))
    assert "NaN or infinite" in message and "--lr" in message
    assert not list(tmp_path.glob("*.safetensors"))


def test_norms_and_biases_do_not_decay():
    groups = parameter_groups(detection.Network(detection.built_in("yolov1-small", ["a"])))
    assert {(parameter.ndim, group["weight_decay"] > 0) for group in groups for parameter in group["params"]} == {
        (4, True),
        (1, False),
    }


def test_accumulated_halves_make_the_step_of_the_whole(shapes):
    data, weights = detection.read_dataset(shapes), []
    for parts in (1, 2):
        minidl.manual_seed(0)
        network = lively(detection.built_in("yolov1-small", data.names, (64, 64), width=0.25))
        step = Step(network, parameter_groups(network))
        for number, batch in enumerate(detection.Loader(data, network, 12 // parts).epoch(0), 1):
            step(batch.images, batch.targets, batch_weight=1 / parts, update=number == parts)
        weights.append(step.optimizer.state["mean"])
    assert_close(*weights, 1e-4)


def test_the_last_group_of_batches_may_be_short():
    assert [list(trainer.accumulation_group(number, 5, 3)) for number in (0, 2, 3, 4)] == [[0, 1, 2]] * 2 + [[3, 4]] * 2


def test_the_report_does_not_detect_the_validation_images_again(shapes, tmp_path, monkeypatch):
    calls = []
    detect_all = trainer.detect_all
    monkeypatch.setattr(trainer, "detect_all", lambda *arguments: calls.append(None) or detect_all(*arguments))
    detection.train(**TINY, data=shapes, epochs=2, out=tmp_path)
    assert len(calls) == 2 and (tmp_path / "confusion.png").exists()


def row(epoch, map50, map50_95=0.0):
    return {"epoch": epoch, "voc12": map50, "coco": map50_95}


def test_the_best_row_and_the_epochs_without_gain(tmp_path):
    history = [row(1, 0.2), row(2, 0.5), {"epoch": 3}, row(4, 0.5), row(5, 0.1), {"epoch": 6}]
    assert Run(tmp_path, history).best_row["epoch"] == 4 and Run(tmp_path, history).epochs_without_gain == 3
    assert Run(tmp_path, history, start=row(0, 0.6)).best_row["epoch"] == 0
    assert Run(tmp_path, [row(1, 0.55, 0.5)], start=row(0, 0.6, 0.2)).best_row["epoch"] == 0


@pytest.mark.slow
def test_patience_stops_a_run_for_good(shapes, tmp_path, capsys):
    options = flags(**TINY, data=shapes, epochs=50, lr=1e-12, patience=2, out=tmp_path)
    status, _, err = run(capsys, "train", *options, "--no-augment")
    assert status == 0 and "no gain since epoch 1" in err and (tmp_path / "curves.png").exists()
    epochs = len((tmp_path / "metrics.csv").read_text().splitlines()) - 1
    assert 3 <= epochs < 20 and len(detection.train(resume=tmp_path, device="cpu").history) == epochs


@pytest.mark.slow
def test_the_callback_sees_each_saved_epoch_and_can_stop_the_run(shapes, tmp_path):
    seen = []

    def on_epoch(row):
        assert len((tmp_path / "a/metrics.csv").read_text().splitlines()) == row["epoch"] + 1
        seen.append(row)
        return row["epoch"] == 1 or "anything but True"

    options = {**TINY, "data": shapes, "epochs": 3, "validate_every": 3}
    assert detection.train(**options, on_epoch=on_epoch, out=tmp_path / "a").history == seen and len(seen) == 1
    assert detection.train(resume=tmp_path / "a", on_epoch=on_epoch, device="cpu").history == seen and len(seen) == 3
    assert_same_run(tmp_path / "a", detection.train(**options, out=tmp_path / "b").out)


@pytest.mark.parametrize("kind", ["Architecture", "Network"])
def test_python_objects_train_and_resume(shapes, tmp_path, kind):
    train, val = detection.read_for_training(shapes)
    model = detection.built_in("yolov1-small", train.names, (32, 32), width=0.1)
    if kind == "Network":
        model = lively(model)
        model.freeze(1)
        before = model.layers[1].weight.data.copy()
    options = {"model": model, "data": train, "val": val, "epochs": 2, "device": "cpu"}
    whole = detection.train(**options, out=tmp_path / "whole")
    detection.train(**options, on_epoch=lambda row: True, out=tmp_path / "broken")
    with pytest.raises(detection.InputError, match="`data` was a Dataset"):
        detection.train(resume=tmp_path / "broken")
    detection.train(resume=tmp_path / "broken", data=train, val=val, device="cpu")
    assert_same_run(whole.out, tmp_path / "broken")
    if kind == "Network":
        trained = detection.Network.load(whole.last)
        assert (model.layers[1].weight.data == before).all() and (trained.layers[1].weight.data != before).any()
        for name, array in model.layers[0].state_dict().items():
            assert (trained.layers[0].state_dict()[name] == array).all()


def test_several_data_sets_are_joined_by_class_name(shapes, tmp_path, capsys):
    other = detection.draw_shapes(tmp_path / "other", train=3, val=2, side=48)
    options = flags(**TINY, epochs=1, out=tmp_path / "run")
    status, _, err = run(capsys, "train", *options, "--data", shapes, other)
    assert status == 0 and "15 images to train on, and 7 to validate on" in err
    assert json.loads((tmp_path / "run/options.json").read_text())["data"] == [str(shapes), str(other)]
    assert "changed" not in run(capsys, "train", "--resume", tmp_path / "run", "--device", "cpu")[2]


def test_skip_bad_trains_without_a_damaged_image(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "train/00003.jpg").write_bytes(b"not an image")
    options = flags(**TINY, data=data, epochs=1, out=tmp_path / "run")
    assert "--skip-bad" in refusal(capsys, "train", *options)
    status, _, err = run(capsys, "train", *options, "--skip-bad")
    assert status == 0 and "11 images to train on" in err
    assert run(capsys, "train", "--resume", tmp_path / "run", "--device", "cpu")[0] == 0
