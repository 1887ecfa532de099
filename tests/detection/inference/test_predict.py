"""The command `minidl predict`."""

import json
import shutil

import pytest
from detectors import colour_model, plain_image

import detection
from detection.inference.prediction import Prediction

from helpers import refusal, run, run_json

MIDDLE = "0.500000 0.500000 0.500000 0.500000\n"


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """The command's first words. It runs in an empty folder."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return ["predict", *colour_model(tmp_path)]


@pytest.fixture
def here(predict, tmp_path):
    return tmp_path / "work"


def files_in(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def write_coco(file, images, categories):
    """Each image has one box in its middle, of the first category."""
    file.parent.mkdir(parents=True, exist_ok=True)
    box = {"category_id": next(iter(categories)), "bbox": [16, 12, 32, 24]}
    content = {
        "images": [{"id": key, "file_name": name, "width": 64, "height": 48} for key, name in images.items()],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [{"id": key, "image_id": key, **box} for key in images],
    }
    file.write_text(json.dumps(content))


def ids_in(file):
    return [(result["image_id"], result["category_id"]) for result in json.loads(file.read_text())]


def test_json_alone_writes_nothing(predict, here, capsys):
    plain_image(here / "a.png", "green")
    found = {"label": 1, "name": "green", "score": pytest.approx(0.952, abs=1e-3), "box": [16, 12, 48, 36]}
    assert run_json(capsys, *predict, "a.png") == [{"image": "a.png", "detections": [found]}]
    assert files_in(here) == ["a.png"]


def test_every_kind_of_output(predict, here, capsys):
    plain_image(here / "in/deep/7.png")
    status, out, _ = run(capsys, *predict, "in", "--save", "images, json,coco,yolo,cells,candidates")
    assert (status, out) == (0, "in/deep/7.png: 1 red\n")
    images = ["deep/7.candidates.jpg", "deep/7.cells.jpg", "deep/7.jpg"]
    labels = ["labels/classes.txt", "labels/deep/7.txt"]
    assert files_in(here / "runs/predict") == ["coco_results.json", *images, *labels, "predictions.json"]
    assert (here / "runs/predict/labels/deep/7.txt").read_text() == f"0 {MIDDLE}"
    assert ids_in(here / "runs/predict/coco_results.json") == [(7, 0)]


def test_classes(tmp_path, capsys):
    command = ["predict", plain_image(tmp_path / "a.png", "white"), *colour_model(tmp_path, ["a, b", "cat", "b"])]
    for text, labels in [("Cat", [1]), ("b, cat,", [1, 2]), ("cat,a, b", [0, 1]), ("0,2", [0, 2])]:
        (result,) = run_json(capsys, *command, "--classes", text)
        assert [found["label"] for found in result["detections"]] == labels
    assert "no class 'dog'" in refusal(capsys, *command, "--classes", "cat,dog")


def test_a_bad_file_costs_only_its_own_result(predict, here, capsys):
    good = plain_image(here / "in/good.jpg", size=(640, 480)).read_bytes()
    (here / "in/cut.jpg").write_bytes(good[:-300])
    for name in ("x.png", "y.png"):
        (here / "in" / name).write_text("no image")
    status, out, err = run(capsys, *predict, "in", "gone.jpg", "--json")
    assert status == 2
    assert [result["image"] for result in json.loads(out)] == ["in/good.jpg"]
    assert "4 files had problems" in err
    assert "in/cut.jpg: " in err
    assert "in/x.png, in/y.png: " in err
    assert "gone.jpg: there is no such file" in err


def test_a_result_that_cannot_be_written_costs_no_other(predict, here, capsys):
    plain_image(here / "in/a/1.png")
    plain_image(here / "in/b/1.png")
    (here / "out").mkdir()
    (here / "out/a").write_text("a file, where a folder is needed")
    status, _, err = run(capsys, *predict, "in", "--out", "out")
    assert status == 2
    assert "in/a/1.png: its results could not be written" in err
    assert files_in(here / "out") == ["a", "b/1.jpg", "predictions.json"]


def test_ctrl_c_keeps_what_was_found(predict, here, capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Prediction, "write_image_files", interrupt)
    monkeypatch.setattr("sys.unraisablehook", print)  # so that it is put back
    assert run(capsys, *predict, plain_image(here / "a.png"), "--out", "out")[0] == 130
    assert len(json.loads((here / "out/predictions.json").read_text())) == 1


def test_files_that_are_passed_over_are_named(predict, here, capsys):
    plain_image(here / "in/a.png")
    for name in ("IMG_1.HEIC", "IMG_2.CR2", "IMG_3.cr2", "download"):
        (here / "in" / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    _, out, err = run(capsys, *predict, "in", "in/a.png", "--json")
    assert len(json.loads(out)) == 1
    for words in ("IMG_1.HEIC", "passed over 2 .cr2 file(s)", "in/IMG_2.CR2, in/IMG_3.cr2", "in/download"):
        assert words in err


def test_no_file_is_replaced_and_each_image_has_one_name_of_its_own(predict, here, capsys):
    for name, colour in [("a.bmp", "red"), ("A.png", "green"), ("a-2.png", "blue"), ("classes.png", "blue")]:
        plain_image(here / "in" / name, colour)
    sources = ["in/a.bmp", "in/A.png", "in/a-2.png", "in/classes.png"]
    _, _, err = run(capsys, *predict, *sources, "--save", "images,yolo", "--out", "out")
    texts = {file.stem: file.read_text() for file in (here / "out/labels").iterdir()}
    assert texts.pop("classes") == "red\ngreen\nblue\n"
    assert texts == {"a": f"0 {MIDDLE}", "A-3": f"1 {MIDDLE}", "a-2": f"2 {MIDDLE}", "classes-2": f"2 {MIDDLE}"}
    assert {file.stem for file in (here / "out").glob("*.jpg")} == texts.keys()
    assert "in/A.png as A-3, in/classes.png as classes-2" in err

    original = plain_image(here / "photo.jpg").read_bytes()
    for _ in range(2):
        assert run(capsys, *predict, "photo.jpg", "--out", ".")[0] == 0
    assert (here / "photo.jpg").read_bytes() == original
    assert {"photo-2.jpg", "photo-3.jpg", "predictions.json", "predictions-2.json"} < set(files_in(here))


def test_the_cap_names_the_image(tmp_path, capsys):
    images = [plain_image(tmp_path / "full.png", "white"), plain_image(tmp_path / "fine.png", "red")]
    _, _, err = run(capsys, "predict", *images, *colour_model(tmp_path, side=48, stride=1, anchor=1), "--json")
    assert "full.png had more than 4,096 candidate boxes" in err
    assert "fine.png" not in err


@pytest.mark.parametrize("ids", [[], ["--ids", "data"]])
def test_images_of_one_name_get_their_own_ids_and_eval_reads_them_back(predict, here, capsys, ids):
    for label, colour in enumerate(["red", "green"]):
        plain_image(here / f"data/{colour}/a.png", colour).with_suffix(".txt").write_text(f"{label} {MIDDLE}")
    (here / "data/classes.txt").write_text("red\ngreen\nblue")
    assert run(capsys, *predict, "data/red", "data/green", "--save", "coco", *ids, "--out", "out")[0] == 0
    assert ids_in(here / "out/coco_results.json") == [("red/a.png", 0), ("green/a.png", 1)]
    assert run_json(capsys, "eval", "--data", "data", "--detections", "out/coco_results.json")["voc12"] == 1


def test_each_split_has_its_own_ids(predict, here, capsys):
    plain_image(here / "data/train/a.png", "red")
    plain_image(here / "data/valid/a.png", "green")
    write_coco(here / "data/train/_annotations.coco.json", {5: "a.png"}, {1: "red", 2: "green"})
    write_coco(here / "data/valid/_annotations.coco.json", {9: "a.png"}, {1: "green", 2: "red"})
    _, _, err = run(capsys, *predict, "data", "--save", "coco", "--ids", "data", "--out", "all")
    assert "coco_results.json is for the val split" in err
    assert ids_in(here / "all/coco_results.json") == [(9, 1)]
    assert ids_in(here / "all/coco_results_train.json") == [(5, 1)]
    assert run_json(capsys, "eval", "--data", "data", "--detections", "all/coco_results.json")["voc12"] == 1

    shutil.copy(here / "data/train/a.png", here)
    run(capsys, *predict, "a.png", "--save", "coco", "--ids", "data", "--out", "copy")
    assert ids_in(here / "copy/coco_results.json") == [(5, 1)]


def test_what_coco_results_leave_out_is_said(tmp_path, capsys):
    predict = ["predict", *colour_model(tmp_path, ["motorbike", "unicorn", "sofa"]), "--save", "coco"]
    known = plain_image(tmp_path / "data/a.png", "white")
    other = plain_image(tmp_path / "other/a.png")
    write_coco(tmp_path / "data/labels.json", {3: "a.png"}, {4: "motorcycle", 63: "couch", 70: "toilet"})
    predict += ["--ids", tmp_path / "data/labels.json", "--out", tmp_path / "out"]
    _, _, err = run(capsys, *predict, known, other)
    assert ids_in(tmp_path / "out/coco_results.json") == [(3, 4), (3, 63)]
    assert "no such class: 1 unicorn" in err
    assert "1 image(s) are left out" in err
    assert str(other) in err
    assert "none of the images is in the data set" in refusal(capsys, *predict, other)


def test_yolo_output_reads_back_as_a_data_set(predict, here, capsys):
    plain_image(here / "out/images/a.png", "blue")
    run(capsys, *predict, "out/images", "--save", "yolo", "--out", "out")
    data = detection.read_dataset(here / "out")
    assert data.names[data[0].labels[0]] == "blue"
    assert data[0].boxes.tolist() == [[16, 12, 48, 36]]


def test_bad_options_are_refused_before_anything_is_written(predict, here, capsys):
    plain_image(here / "a.png")
    (here / "empty").mkdir()
    assert "from 0 to 1" in refusal(capsys, *predict, "a.png", "--score", 25)
    assert "--save takes images" in refusal(capsys, *predict, "a.png", "--save", "xml")
    assert "gone.jpg: there is no such file" in refusal(capsys, *predict, "gone.jpg")
    assert "empty: it has no images or videos" in refusal(capsys, *predict, "empty")
    assert not (here / "runs").exists()
