"""Every image and label file is used, or is counted and named with the reason."""

import os
import sys

import numpy as np
import pytest
from data_files import ROW, checked, classes_by_stem, coco, image, images, labelme, noted, put, voc, voc_text, yolo
from PIL import Image

import detection
from detection.cli.check import check

from helpers import refusal, run

CONFIG = "train: images\nnames: [cup]\n"


@pytest.fixture(params=["folder", "yaml"])
def data(request, tmp_path):
    """Two labelled images, to be read with or without a config."""
    yolo(tmp_path / "images", tmp_path / "labels", "ab")
    put(tmp_path / "classes.txt", "cup\n")
    return put(tmp_path / "data.yaml", CONFIG) if request.param == "yaml" else tmp_path


def test_a_folder_of_backgrounds_is_trained_on_but_other_unlabelled_folders_are_only_named(tmp_path):
    yolo(tmp_path / "train", tmp_path / "train", "ab")
    yolo(tmp_path / "val", tmp_path / "val", "c")
    images(tmp_path / "Negatives", "n")
    images(tmp_path / "to do", "t")
    assert classes_by_stem(tmp_path) == {"a": ["0"], "b": ["0"], "n": []}
    assert noted(checked(tmp_path), "no labels in their folder") == ["t.jpg"]


def test_segmentation_masks_are_not_backgrounds(tmp_path):
    voc(tmp_path / "JPEGImages", tmp_path / "Annotations", "ab")
    image(tmp_path / "SegmentationClass/a.png")
    assert [path.name for path in detection.read_dataset(tmp_path).paths] == ["a.jpg", "b.jpg"]


def test_a_background_is_in_the_split_of_the_folder_that_was_given(tmp_path):
    yolo(tmp_path / "images/val", tmp_path / "labels/val", "ab")
    images(tmp_path / "images/val", "n")
    assert classes_by_stem(tmp_path / "images/val") == {"a": ["0"], "b": ["0"], "n": []}


def test_another_splits_images_are_not_backgrounds_of_this_one(tmp_path):
    voc(tmp_path / "images", tmp_path / "annotations/train", "ab")
    voc(tmp_path / "images", tmp_path / "annotations/val", "c")
    assert classes_by_stem(tmp_path / "annotations/val") == {"c": ["cup"]}


def test_two_images_of_one_stem_are_never_guessed_between(data, tmp_path):
    image(tmp_path / "images/a.png")
    report = checked(data)
    (problem,) = report["problems"]
    assert "a.jpg" in problem["message"] and "a.png" in problem["message"]
    assert not any("background" in reason for reason in report["notes"])


def test_labels_that_name_one_of_two_images_go_to_that_one(tmp_path):
    voc(tmp_path, tmp_path, "ab")
    image(tmp_path / "a.png")
    put(tmp_path / "a.xml", voc_text(filename="a.png"))
    assert [path.name for path in detection.read_dataset(tmp_path).paths] == ["a.png", "b.jpg"]
    assert noted(checked(tmp_path), "for another image") == ["a.jpg"]


def test_names_with_two_suffixes(data, tmp_path):
    yolo(tmp_path / "images", tmp_path / "labels", ["c.webp", "classes", "test"])
    image(tmp_path / "images/d.png")
    put(tmp_path / "labels/d.png.txt", ROW)
    assert classes_by_stem(data) == {stem: ["cup"] for stem in ["a", "b", "c.webp", "classes", "d", "test"]}


def test_a_label_file_with_no_image_is_named(data, tmp_path, capsys):
    put(tmp_path / "labels/gone.txt", ROW)
    assert "gone.txt" in run(capsys, "check", data)[1]


def test_a_label_file_does_not_take_another_splits_image(tmp_path):
    yolo(tmp_path / "images/train", tmp_path / "labels/train", "ab")
    put(tmp_path / "labels/train/c.txt", ROW)
    images(tmp_path / "images/val", "c")
    (problem,) = checked(tmp_path)["problems"]
    assert problem["file"].endswith("labels/train/c.txt")


def test_a_missing_image_is_not_replaced_by_another_of_its_name(tmp_path):
    images(tmp_path / "cam1", "ab")
    (problem,) = checked(put(tmp_path / "set.json", coco(["cam1/a.jpg", "cam1/b.jpg", "cam2/a.jpg"])))["problems"]
    assert "cam2/a.jpg" in problem["message"]


def test_a_converted_copy_of_the_labels_is_passed_over_even_if_it_is_broken(tmp_path):
    voc(tmp_path / "JPEGImages", tmp_path / "Annotations", "ab")
    images(tmp_path / "JPEGImages", "n")
    yolo(tmp_path / "JPEGImages", tmp_path / "labels", "ab", "7 300 300 20 20")
    put(tmp_path / "coco.json", '{"images": [], "annotations": [')
    report = checked(tmp_path)
    assert classes_by_stem(tmp_path) == {"a": ["cup"], "b": ["cup"], "n": []}
    assert noted(report, "YOLO") == ["a.txt", "b.txt"] and noted(report, "COCO") == ["coco.json"]


def test_numbered_classes_are_not_guessed_beside_named_ones(tmp_path):
    voc(tmp_path, tmp_path, "a")
    yolo(tmp_path, tmp_path, "b")
    with pytest.raises(detection.InputError, match=r"b.txt, line 1: class id 0 has no name"):
        detection.read_dataset(tmp_path)


def test_two_versions_of_the_labels_are_refused(tmp_path):
    yolo(tmp_path / "images", tmp_path / "first try", "ab")
    yolo(tmp_path / "images", tmp_path / "second try", "ab", "0 .5 .5 .2 .2")
    with pytest.raises(detection.InputError, match="has other labels for the same image"):
        detection.read_dataset(tmp_path)
    for name in ("v1", "v2"):
        put(tmp_path / f"{name}.json", coco(["a.jpg"]))
    with pytest.raises(detection.InputError, match=r"v1.json and v2.json both label"):
        detection.read_dataset(tmp_path)


def test_a_damaged_label_file_does_not_make_a_background(tmp_path):
    images(tmp_path, "ab")
    put(tmp_path / "a.json", labelme("a.jpg"))
    put(tmp_path / "b.json", "")
    with pytest.raises(detection.InputError, match=r"b.json, line 1: this is not valid JSON"):
        detection.read_dataset(tmp_path)


@pytest.mark.parametrize("folder", ["images/more", "labels"])
def test_a_folder_that_cannot_be_read_is_a_problem(data, tmp_path, monkeypatch, folder):
    yolo(tmp_path / "images/more", tmp_path / "labels/more", "c")
    scandir = os.scandir

    def guarded(path):
        if path == str(tmp_path / folder):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    problem = checked(data)["problems"][0]
    assert problem["file"] == str(tmp_path / folder) and "Permission denied" in problem["message"]


def test_links_that_go_round_in_a_circle(data, tmp_path):
    (tmp_path / "images/again").symlink_to(tmp_path / "images")
    assert classes_by_stem(data) == {"a": ["cup"], "b": ["cup"]}


def test_heic_is_read_with_the_extra_and_named_without_it(data, tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_bytes("RGB", (100, 80), bytes([200, 0, 0]) * 8000).save(tmp_path / "images/c.HEIC")
    assert noted(checked(data), "HEIC") == ["c.HEIC"]
    put(tmp_path / "labels/c.txt", ROW)
    assert np.abs(detection.read_dataset(data)[2].load().astype(int) - [200, 0, 0]).max() < 5
    assert not checked(data)["problems"]


def test_heic_without_the_extra_names_it(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    put(tmp_path / "images/c.heic", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    put(tmp_path / "labels/c.txt", ROW)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    monkeypatch.setattr(Image, "ID", [i for i in Image.ID if i != "HEIF"])
    with pytest.raises(detection.InputError, match=r"c.heic: to read HEIC images, run `pip install"):
        detection.read_dataset(data)


def test_a_converted_copy_gets_the_labels_and_not_its_original(data, tmp_path):
    put(tmp_path / "images/a.HEIC", b"")
    put(tmp_path / "images/b.dng", b"")
    assert [path.name for path in detection.read_dataset(data).paths] == ["a.jpg", "b.jpg"]
    assert noted(checked(data), "left out") == ["a.HEIC", "b.dng"]


@pytest.mark.parametrize(
    ("folders", "wanted"),
    [
        (["trainval", "test"], {"train": 2, "test": 2}),
        (["train_val", "test"], {"train": 2, "test": 2}),
        (["car", "train", "bus"], {"train": 6}),
        (["beakers", "test_tubes"], {"train": 4}),
        (["train_day", "val_day"], {"train": 2, "val": 2}),
        (["TrainImages", "ValidationImages"], {"train": 2, "val": 2}),
        (["pets", "pets_val"], {"train": 2, "val": 2}),
        (["train", "eval"], {"train": 2, "val": 2}),
        (["dev", "prod"], {"train": 4}),
    ],
)
@pytest.mark.parametrize("label_format", ["yolo", "coco"])
def test_the_splits_that_folders_name(tmp_path, folders, wanted, label_format):
    for folder in folders:
        if label_format == "yolo":
            yolo(tmp_path / folder, tmp_path / folder, "ab")
        else:
            images(tmp_path / folder, "ab")
            put(tmp_path / folder / "labels.json", coco(["a.jpg", "b.jpg"]))
    assert {split: counts["images"] for split, counts in checked(tmp_path)["splits"].items()} == wanted


def test_images_in_no_split_are_named(tmp_path):
    for split, stems in [("train", "ab"), ("val", "c"), ("more", "m")]:
        yolo(tmp_path / "images" / split, tmp_path / "labels" / split, stems)
    assert noted(checked(tmp_path), "none of the train") == ["m.jpg"]
    config = put(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cup]")
    assert noted(checked(config), "none of the train") == ["m.jpg"]
    put(tmp_path / "train.txt", "images/train/a.jpg")
    config.unlink()
    assert noted(checked(tmp_path), "none of the train") == ["b.jpg", "m.jpg"]


def test_images_that_a_coco_file_does_not_list_are_named(tmp_path):
    images(tmp_path, "abc")
    assert noted(checked(put(tmp_path / "set.json", coco(["a.jpg", "b.jpg"]))), "does not list") == ["c.jpg"]


def test_with_no_labels_it_says_where_it_looked_and_what_it_could_not_read(tmp_path, capsys):
    images(tmp_path / "images", "ab")
    put(tmp_path / "via_region_data.json", {"a.jpg": {"regions": []}})
    for path in (tmp_path, put(tmp_path / "other/data.yaml", "train: ../images\nnames: [cup]")):
        assert "looked for as a.txt" in refusal(capsys, "train", "--model", "yolov1-small", "--data", path)
    assert "via_region_data.json" in run(capsys, "check", tmp_path)[1]


def test_one_cause_on_many_files_is_one_line(tmp_path, capsys):
    for number in range(30):
        yolo(tmp_path, tmp_path, [f"p{number}"], f"0 {number + 20} 40 10 10")
        put(tmp_path / f"gone{'x' * number}.txt", ROW)
    lines = run(capsys, "check", tmp_path)[1].splitlines()
    for cause in ("looks like pixels", "is not beside it"):
        (line,) = [line for line in lines if cause in line]
        assert "29 more like it" in line
    assert len(checked(tmp_path)["problems"]) == 60


@pytest.mark.parametrize("seed", range(20))
def test_in_any_mixture_each_file_is_used_or_named(tmp_path, seed):
    rng = np.random.default_rng(seed)
    folders = ["", "images", "labels", "images/train", "labels/train", "images/val/x", "labels/val/x", "empty", "other"]
    writers = {
        ".jpg": image,
        ".png": image,
        ".txt": lambda path: put(path, f"0 .5 .5 {len(written) + 10}e-2 .4"),
        ".xml": lambda path: put(path, voc_text(box=[0, 0, len(written) + 10, 9])),
    }
    written = {}
    for _ in range(25):
        suffix = rng.choice([".jpg", ".jpg", ".jpg", ".png", ".txt", ".txt", ".xml"])
        path = tmp_path / rng.choice(folders) / f"{rng.choice(list('abcdef'))}{suffix}"
        if path not in written:
            writers[suffix](path)
            written[path] = len(written) + 10  # the width of its box
    put(tmp_path / "classes.txt", "cup")
    if seed % 2:
        put(tmp_path / "data.yaml", CONFIG)
    result = check(str(tmp_path))
    samples = [sample for data in result.splits.values() for sample in data]
    widths = {round(box[2] - box[0]) for sample in samples for box in sample.boxes}
    said = "\n".join([*map(str, result.findings.problems), *map("\n".join, result.findings.notes.values())])
    for path, width in written.items():
        is_used = path in [sample.path for sample in samples] if path.suffix in (".jpg", ".png") else width in widths
        image_is_named = path.suffix in (".txt", ".xml") and any(
            f"/{path.stem}{end}" in said for end in (".jpg", ".png")
        )
        assert is_used or str(path) in said or image_is_named, path


def test_check_draws_each_splits_labels_despite_a_damaged_image_and_replaces_no_sheet(tmp_path, capsys):
    for split in ("train", "val"):
        yolo(tmp_path / "data" / split, tmp_path / "data" / split, "ab")
    put(tmp_path / "data/val/b.jpg", b"")
    assert run(capsys, "check", tmp_path / "data", "--out", tmp_path / "sheets")[0] == 1
    train, val = (Image.open(tmp_path / f"sheets/labels_{split}.jpg") for split in ("train", "val"))
    assert train.width > 1.9 * val.width
    assert "already in use" in refusal(capsys, "check", tmp_path / "data", "--out", tmp_path / "sheets")


def test_frames_of_the_same_name_go_with_the_labels_of_their_own_clip(tmp_path):
    for label in range(3):
        yolo(tmp_path / f"frames/clip{label}", tmp_path / f"gt/clip{label}", "ab", f"{label} .5 .5 .2 .2")
    found = [(sample.path.parent.name, sample.labels.tolist()) for sample in detection.read_dataset(tmp_path)]
    assert found == [(f"clip{label}", [label]) for label in range(3) for _ in "ab"]


@pytest.mark.parametrize("stem", ["readme", "LICENSE", "requirements"])
def test_an_image_named_like_a_companion_file_keeps_its_labels(tmp_path, data, stem):
    yolo(tmp_path / "images", tmp_path / "labels", [stem])
    assert classes_by_stem(data) == {"a": ["cup"], "b": ["cup"], stem: ["cup"]}


def test_an_image_with_labels_in_an_unknown_format_is_not_a_background(tmp_path, data):
    images(tmp_path / "images", "cd")
    put(tmp_path / "labels/c.json", [{"image": "c.jpg", "annotations": [{"label": "cup", "coordinates": {}}]}])
    assert classes_by_stem(data) == {"a": ["cup"], "b": ["cup"], "d": []}
    assert noted(checked(data), "unread labels") == ["c.jpg"]


def test_counts_of_images_and_annotations_are_not_taken_for_coco(tmp_path):
    yolo(tmp_path, tmp_path, "ab")
    put(tmp_path / "info.json", {"images": 2, "annotations": 2})
    assert len(detection.read_dataset(tmp_path)) == 2


def test_a_config_may_name_folders_whose_labels_are_coco(tmp_path):
    for split, stem in [("train", "a"), ("valid", "b")]:
        images(tmp_path / split, stem)
        put(tmp_path / split / "_annotations.coco.json", coco([f"{stem}.jpg"]))
    put(tmp_path / "data.yaml", "train: train\nval: valid\nnames: [fork, cup]\n")
    assert classes_by_stem(tmp_path) == {"a": ["cup"]}
    assert classes_by_stem(tmp_path, "val") == {"b": ["cup"]}


def test_skipping_is_not_advised_when_it_would_leave_no_boxes(tmp_path):
    yolo(tmp_path, tmp_path, "ab", row="0 50 40 20 20")
    assert not check(str(tmp_path)).can_train_by_skipping
    yolo(tmp_path, tmp_path, "cd")
    assert check(str(tmp_path)).can_train_by_skipping
