"""Scoring a detector or a results file on a data set: classes, ids and splits."""

import json

import pytest
from detectors import colour_detector, colour_model, plain_image

import detection

from helpers import dataset, refusal, run, run_json, sample

MIDDLE = [16, 12, 32, 24]  # of a plain image, as COCO writes boxes


def write_yolo(folder, names, colours):
    """Each image has one box of class 0 in its middle."""
    for name, colour in colours.items():
        plain_image(folder / name, colour).with_suffix(".txt").write_text("0 .5 .5 .5 .5")
    (folder / "classes.txt").write_text("\n".join(names))
    return folder


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def whole_file(images, categories, results):
    """A COCO file with a detection in the middle for each (image id, category id)."""
    return {
        "images": [{"id": key, "file_name": name} for key, name in enumerate(images)],
        "categories": [{"id": key, "name": name} for key, name in enumerate(categories)],
        "annotations": [{"image_id": image, "category_id": key, "bbox": MIDDLE, "score": 1} for image, key in results],
    }


def test_classes_are_matched_by_name_and_those_not_scored_are_named(tmp_path, capsys):
    data = write_yolo(tmp_path / "data", ["Motorcycle"], {"a.png": "green"})
    _, out, err = run(capsys, "eval", "--data", data, *colour_model(tmp_path, ["cat", "motorbike", "dog"]), "--json")
    assert json.loads(out)["classes"]["Motorcycle"]["voc12"] == 1
    assert "2 of the model's classes are not in the data, and so are not scored: cat, dog" in err
    assert "the model lacks: Motorcycle" in refusal(capsys, "eval", "--data", data, *colour_model(tmp_path))


def test_ground_truth_comes_from_the_labels_and_low_scores_count(tmp_path):
    """Two objects in one cell, of which the detector finds one, at a low score."""
    path = plain_image(tmp_path / "a.png", (100, 0, 0))
    data = dataset([sample([[16, 12, 48, 36], [30, 22, 34, 26]], size=(64, 48), path=path)])
    figures = detection.evaluate(colour_detector(tmp_path, names=["class0", "b", "c"]), data)
    assert figures["voc12"] == 0.5
    assert figures["threshold"] == 0.01


def test_the_cap_speaks_in_eval(tmp_path, capsys):
    data = write_yolo(tmp_path / "data", ["red", "green"], {"a.png": "white", "b.png": "red"})
    _, _, err = run(capsys, "eval", "--data", data, *colour_model(tmp_path, side=48, stride=1, anchor=1))
    assert err.count("4,096") == 1
    assert "1 of 2 image(s) had more than 4,096" in err


def test_a_whole_coco_file_goes_by_paths_and_names_and_says_what_it_drops(tmp_path, capsys):
    data = write_yolo(tmp_path / "data", ["sofa"], {"cam1/a.png": "red", "cam2/a.png": "blue"})
    content = whole_file(["C:\\x\\cam2\\a.png", "cam1/a.png"], ["cat", "couch"], [(0, 1), (1, 1), (1, 0)])
    command = ["eval", "--data", data, "--json", "--detections", write_json(tmp_path / "r.json", content)]
    _, out, err = run(capsys, *command)
    assert json.loads(out)["voc12"] == 1
    assert "not scored, since the data has no such class: 1 cat" in err

    write_json(tmp_path / "r.json", whole_file(["a.png"], ["couch"], [(0, 0)]))
    assert "image_id 0 (a.png), which is not one image" in refusal(capsys, *command)
    write_json(tmp_path / "r.json", whole_file(["cam1/a.png"], ["cat"], [(0, 0)]))
    assert "none of the classes of its results: 1 cat" in refusal(capsys, *command)


def test_accents_match_however_they_are_coded(tmp_path, capsys):
    data = write_yolo(tmp_path / "data", ["caf\xe9"], {"\xe9.png": "red"})
    results = write_json(tmp_path / "r.json", whole_file(["e\u0301.png"], ["cafe\u0301"], [(0, 0)]))
    assert run_json(capsys, "eval", "--data", data, "--detections", results)["voc12"] == 1


def test_results_for_a_namesake_in_another_split_are_not_scored(tmp_path, capsys):
    data = write_yolo(tmp_path / "val", ["cat"], {"a.png": "red"})
    results = write_json(tmp_path / "r.json", whole_file(["train/a.png", "val/a.png"], ["cat"], [(0, 0)]))
    assert "(train/a.png), which is not" in refusal(capsys, "eval", "--data", data, "--detections", results)


@pytest.mark.parametrize(("change", "words"), [({"image_id": 777}, "image_id 777"), ({"category_id": 9}, "_id 9")])
def test_results_for_another_data_set_are_refused(tmp_path, capsys, change, words):
    data = write_yolo(tmp_path / "data", ["cat"], {"a.png": "red"})
    results = write_json(
        tmp_path / "r.json", [{"image_id": "a", "category_id": 0, "bbox": MIDDLE, "score": 1} | change]
    )
    message = refusal(capsys, "eval", "--data", data, "--detections", results)
    assert "r.json: result 0 has" in message
    assert words in message


def test_split_val_is_the_runs_own_after_the_data_has_grown(tmp_path, capsys):
    data = write_yolo(tmp_path / "data", ["red"], {f"{n}.png": (200 + n, 0, 0) for n in range(15)})
    held_out = len(detection.read_dataset(data, "val"))
    options = {"model": "yolov1-small", "size": 32, "width": 0.05, "epochs": 1, "device": "cpu"}
    result = detection.train(data=data, out=tmp_path / "run", **options)
    write_yolo(data, ["red"], {f"new{n}.png": (200, n + 1, 0) for n in range(30)})
    command = ["eval", "--data", data, "--weights", result.out, "--device", "cpu"]
    _, out, err = run(capsys, *command, "--split", "val", "--json")
    assert json.loads(out)["images"] == held_out < len(detection.read_dataset(data, "val"))
    assert "30 image(s) are new" in err
    _, out, err = run(capsys, *command, "--split", "train", "--json")
    assert json.loads(out)["images"] == 45
    assert "trained on" in err


def test_official_weights_score_on_voc_by_name(real_data, capsys):
    weights = ["--weights", real_data / "yolov3_tiny/yolov3-tiny.weights", "--model", "yolov3-tiny"]
    assert run_json(capsys, "eval", "--data", real_data / "voc100", "--split", "val", *weights)["voc12"] > 0.5


@pytest.mark.parametrize("form", ["list", "whole file"])
@pytest.mark.parametrize("folders", [["train", "val"], [".", "."]], ids=["split", "held out"])
def test_results_for_the_other_splits_are_left_out(tmp_path, capsys, form, folders):
    data = write_yolo(tmp_path / "data", ["cat"], {f"{folders[0]}/0.png": "red", f"{folders[1]}/1.png": "blue"})

    def command(*images):
        content = whole_file(["0.png", "1.png", "2.png"], ["cat"], [(image, 0) for image in images])
        file = write_json(tmp_path / "r.json", content["annotations"] if form == "list" else content)
        return "eval", "--data", data, "--split", "val", "--json", "--detections", file

    _, out, err = run(capsys, *command(0, 1))
    figures = json.loads(out)
    assert (figures["images"], figures["voc12"], figures["precision"]) == (1, 1, 1)
    assert "outside the split: the results for 1 image(s)" in err
    assert "which is not one image" in refusal(capsys, *command(0, 1, 2))
    assert "all for images outside the split" in refusal(
        capsys, *command(1 - detection.read_dataset(data, "val")[0].id)
    )


def test_results_for_another_split_with_the_same_ids_are_refused(tmp_path, capsys):
    colours = {"train/0.png": "red", "train/1.png": "green", "val/0.png": "blue"}
    data = write_yolo(tmp_path / "data", ["cat"], colours)
    results = write_json(tmp_path / "r.json", whole_file([], [], [(0, 0), (1, 0)])["annotations"])
    assert "image_id 1, which is not one image" in refusal(capsys, "eval", "--data", data, "--detections", results)


def test_several_data_sets_are_scored_as_one(tmp_path, capsys):
    cats = write_yolo(tmp_path / "cats", ["cat"], {"a.png": "red"})
    dogs = write_yolo(tmp_path / "dogs", ["dog"], {"a.png": "blue"})
    figures = run_json(capsys, "eval", "--data", cats, dogs, *colour_model(tmp_path, ["cat", "cow", "dog"]))
    assert (figures["images"], list(figures["classes"]), figures["voc12"]) == (2, ["cat", "dog"], 1)


def test_a_path_in_place_of_a_dataset_gets_what_to_write(tmp_path):
    with pytest.raises(TypeError, match="read_dataset"):
        detection.evaluate(colour_detector(tmp_path), "photos")
