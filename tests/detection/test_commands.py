"""What the commands have in common, and the path through all of them. Each has its own tests beside its code's."""

import shutil
from pathlib import Path

import pytest

import detection
from detection.cli import COMMANDS, main
from detection.cli.shared import table

from helpers import refusal, run, run_json


@pytest.fixture(scope="module")
def weights(shapes, tmp_path_factory):
    options = {"model": "yolov1-small", "size": 64, "epochs": 40, "validate_every": 40, "lr": 0.01, "batch": 12}
    return detection.train(**options, augment=False, data=shapes, out=tmp_path_factory.mktemp("run"), device="cpu").last


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"example:\n  minidl {command} " in capsys.readouterr().out


def test_tables_line_up_in_a_terminal():
    assert table([["", "n", "x"], ["猫", 100, 0.5], ["dog", 1, ""]]) == [
        "       n      x",
        "猫   100  0.500",
        "dog    1",
    ]


def test_written_results_score_as_the_model_does(weights, shapes, tmp_path, capsys):
    flags = ["--save", "coco", "--score", 0.001, "--ids", shapes, "--out", tmp_path]
    assert run(capsys, "predict", "--weights", weights, shapes / "train", *flags)[0] == 0
    evaluate = ["eval", "--data", shapes, "--split", "train"]
    direct = run_json(capsys, *evaluate, "--weights", weights)
    written = run_json(capsys, *evaluate, "--detections", tmp_path / "coco_results.json")
    assert direct["voc12"] > 0.3
    assert written["coco"] == pytest.approx(direct["coco"], abs=1e-3)
    assert direct == detection.evaluate(detection.load(weights), detection.read_dataset(shapes))


def test_bad_weights_and_options_are_refused(weights, shapes, tmp_path, capsys):
    predict = ["predict", shapes / "train/00000.jpg", "--json", "--weights"]
    (tmp_path / "cut.safetensors").write_bytes(weights.read_bytes()[:-9])
    (tmp_path / "page.weights").write_text("<html>404 Not Found</html>")
    (tmp_path / "two.names").write_text("a\nb\n")
    assert "cut.safetensors: not a whole checkpoint" in refusal(capsys, *predict, tmp_path / "cut.safetensors")
    assert "neither Darknet weights nor" in refusal(capsys, *predict, tmp_path / "page.weights", "--model", "yolov3")
    assert "2 names, but the model has 5" in refusal(capsys, *predict, weights, "--names", tmp_path / "two.names")
    assert "multiples of 16" in refusal(capsys, *predict, weights, "--size", 100)


def test_class_names_stay_text_in_a_runs_plots_and_files(shapes, tmp_path):
    names = ["$\\frac{", "=1+1", "_a $b$", "猫", "<b>"]
    data = shutil.copytree(shapes, tmp_path / "data")
    (data / "classes.txt").write_text("\n".join(names), "utf-8")
    result = detection.train(model="yolov1-small", data=data, size=32, epochs=1, out=tmp_path / "run", device="cpu")
    assert detection.load(result.best).names == names
    assert (result.out / "confusion.png").exists()


def test_the_default_folder_is_always_new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [detection.new_folder(None, "train") for _ in range(2)] == [Path("runs/train"), Path("runs/train-2")]
