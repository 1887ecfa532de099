"""Validation never leaks, a run's record notices changes, and several data sets join by class name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from data_files import BOX, ROW, checked, coco, image, put, voc, yolo

import detection
from detection.data.dataset import label_map
from detection.data.fingerprint import FORMAT_1_SPLIT, recorded_split
from detection.data.holdout import choose_held_out, digest
from detection.data.ids import ImageIndex, image_ids
from detection.data.names import match_names
from detection.data.splits import read_for_scoring, split_for_training


def photos(folder, numbers):
    yolo(folder, folder, [f"p{number:03}" for number in numbers])
    return folder


def stems(data):
    return [sample.path.stem for sample in data]


def test_an_images_side_depends_on_that_image_alone(tmp_path):
    train, val = detection.read_for_training(photos(tmp_path / "a", range(60)))
    assert 5 < len(val) < 20 and len(train) + len(val) == 60
    assert stems(detection.read_dataset(tmp_path / "a", "val")) == stems(val)
    assert stems(read_for_scoring(tmp_path / "a", "val")) == stems(val)
    for file in photos(tmp_path / "a", range(60, 70)).iterdir():
        put(tmp_path / "b" / f"new{file.name}", file.read_bytes())
    for file in (tmp_path / "b").glob("newp00*"):
        file.unlink()
    _, later_val = detection.read_for_training(tmp_path / "b")
    assert [stem[3:] for stem in stems(later_val) if stem < "newp060"] == [s for s in stems(val) if s >= "p010"]


@pytest.mark.parametrize("seed", range(100))
def test_small_sets_get_boxes_on_both_sides_and_copies_stay_together(seed):
    rng = np.random.default_rng(seed)
    contents = [0, 1, *rng.integers(6, size=rng.integers(8))]
    has_boxes = [content < 4 for content in contents]
    held = np.array(choose_held_out([digest(bytes([seed, content])) for content in contents], has_boxes, 0.2))
    assert set(held[has_boxes]) == {False, True}
    assert set(np.array(contents)[held]).isdisjoint(np.array(contents)[~held])


def test_copies_of_validation_images_are_left_out_of_training(tmp_path, capsys):
    photos(tmp_path / "train", range(3))
    shutil.copy(tmp_path / "train/p001.jpg", photos(tmp_path / "val", [8, 9]) / "p009.jpg")
    train, val = detection.read_for_training(tmp_path)
    assert (stems(train), stems(val)) == (["p000", "p002"], ["p008", "p009"])
    assert "1 training image(s) are identical" in capsys.readouterr().err


def test_validating_on_the_training_data_is_allowed_and_said(tmp_path, capsys):
    train, val = detection.read_for_training(photos(tmp_path, range(3)), tmp_path)
    assert len(train) == len(val) == 3 and "also trained on" in capsys.readouterr().err


def test_a_record_restores_its_split_wherever_the_data_lies_and_notices_changes(tmp_path, capsys):
    first = split_for_training(photos(tmp_path / "a", range(30)))
    record = json.loads(json.dumps(first.record))
    moved = Path(shutil.move(tmp_path / "a", tmp_path / "b"))
    assert split_for_training(moved).record == record and "p00" not in json.dumps(record)
    assert stems(split_for_training(moved, record=record).train) == stems(first.train)
    assert "changed" not in capsys.readouterr().err

    gone, relabelled, edited = stems(first.train)[:3]
    (moved / f"{gone}.jpg").unlink()
    (moved / f"{gone}.txt").unlink()
    put(moved / f"{relabelled}.txt", ROW * 2)
    image(moved / f"{edited}.jpg", seed=1)
    photos(moved, range(30, 50))
    later = split_for_training(moved, record=record)
    assert stems(later.train) == stems(first.train)[1:] and stems(later.val) == stems(first.val)
    said = capsys.readouterr().err
    for change in (
        "1 image(s) are gone",
        "1 image(s) were edited",
        "1 image(s) have other labels",
        "20 image(s) are new",
    ):
        assert change in said
    assert stems(read_for_scoring(moved, "val", record=record)) == stems(first.val)
    assert "20 image(s) are new" in capsys.readouterr().err
    assert split_for_training(moved).record["fingerprint"] != record["fingerprint"]


def test_a_record_is_refused_for_other_data(tmp_path):
    record = split_for_training(photos(tmp_path / "a", range(5))).record
    with pytest.raises(detection.InputError, match="not in its data"):
        split_for_training(photos(tmp_path / "b", range(5, 10)), record=record)


def test_images_that_a_run_trained_on_are_never_called_held_out(tmp_path, capsys):
    record = split_for_training(photos(tmp_path / "a", range(10)), photos(tmp_path / "b", [50])).record
    with pytest.raises(detection.InputError, match="were trained on by this run"):
        read_for_scoring(tmp_path / "a", "val", record=record)
    read_for_scoring(tmp_path / "a", None, record=record)
    assert "10 of the 10 images to score are also trained on" in capsys.readouterr().err


def test_a_run_of_format_1_keeps_the_split_that_it_began_with(tmp_path):
    record = recorded_split(Path(__file__).parents[2] / "formats/1/last.safetensors")
    assert record == FORMAT_1_SPLIT
    split = split_for_training(photos(tmp_path, range(20)), record=record)
    assert stems(split.val) == ["p002", "p009", "p013", "p017"]  # what the release of format 1 holds out
    assert stems(read_for_scoring(tmp_path, "val", record=record)) == stems(split.val)
    assert stems(split_for_training(tmp_path, record=split.record).val) == stems(split.val)


def test_skip_bad_leaves_out_only_the_images_at_fault(tmp_path, capsys):
    data = photos(tmp_path, range(8))
    put(data / "p000.jpg", (data / "p000.jpg").read_bytes()[:-50])
    put(data / "p001.txt", ROW + "0 nan .5 .1 .1")
    (data / "p002.jpg").unlink()
    with pytest.raises(detection.InputError, match="--skip-bad"):
        detection.read_for_training(data)
    train, val = detection.read_for_training(data, skip_bad=True)
    assert sorted(stems(train) + stems(val)) == [f"p00{number}" for number in range(3, 8)]
    assert "3 image(s) skipped" in capsys.readouterr().err


def test_a_run_that_skipped_images_can_be_scored_on_its_own_split(tmp_path):
    put(photos(tmp_path, range(20)) / "p000.jpg", b"")
    split = split_for_training(tmp_path, skip_bad=True)
    assert stems(read_for_scoring(tmp_path, "val", record=split.record)) == stems(split.val)


def test_skip_bad_is_no_cure_for_ids_that_start_at_1(tmp_path):
    yolo(tmp_path, tmp_path, "abc", "1 .5 .5 .2 .2")
    put(tmp_path / "c.txt", "2 .5 .5 .2 .2")
    put(tmp_path / "classes.txt", "cup\nfork")
    with pytest.raises(detection.InputError, match="1-based") as refused:
        detection.read_for_training(tmp_path, skip_bad=True)
    assert "--skip-bad" not in str(refused.value)


def test_check_says_that_one_image_is_too_few(tmp_path):
    assert "too few images" in checked(photos(tmp_path, [0]))["problems"][0]["message"]


def test_several_sets_are_joined_by_class_name(tmp_path):
    voc(tmp_path / "a/train", tmp_path / "a/train", "ab", "sofa")
    voc(tmp_path / "a/val", tmp_path / "a/val", "c", "sofa")
    yolo(tmp_path / "b", tmp_path / "b", "abcd", ROW + ROW.replace("0 ", "1 ", 1))
    put(tmp_path / "b/classes.txt", "cup\ncouch")
    train, val = detection.read_for_training([tmp_path / "a", tmp_path / "b"])
    assert train.names == val.names == ["sofa", "cup"]
    assert (train.class_counts() + val.class_counts()).tolist() == [7, 4] and val.class_counts().all()
    assert len({sample.id for sample in train}) == len(train)


def test_numbered_classes_are_not_joined_with_named_ones(tmp_path):
    voc(tmp_path / "a", tmp_path / "a", "ab")
    with pytest.raises(detection.InputError, match="its classes have no names"):
        detection.read_for_training([tmp_path / "a", photos(tmp_path / "b", range(3))])


def test_a_dataset_of_ones_own(tmp_path):
    paths = [image(tmp_path / f"{stem}.jpg") for stem in "abc"]
    boxes = [[BOX, [90, 0, 105, 9]], np.array([BOX]), []]
    by_name = detection.make_dataset(paths, boxes, [["fork", "cup"], ["cup"], []])
    by_index = detection.make_dataset(paths, boxes, [np.array([1, 0]), [0.0], []], ["cup", "fork"])
    for data in (by_name, by_index):
        assert data.names == ["cup", "fork"] and data[0].labels.tolist() == [1, 0] and data[0].size == (100, 80)
        assert data[0].boxes.tolist() == [BOX, [90, 0, 100, 9]] and data[2].boxes.shape == (0, 4)
    train, val = detection.read_for_training(by_name)
    assert sorted(stems(train) + stems(val)) == ["a", "b", "c"]
    put(paths[2], paths[2].read_bytes()[:-50])
    with pytest.raises(detection.InputError, match=r"c.jpg: .*--skip-bad"):
        detection.read_for_training(by_name)
    assert sum(map(len, detection.read_for_training(by_name, skip_bad=True))) == 2


@pytest.mark.parametrize(
    ("boxes", "labels", "message"),
    [
        ([BOX], [0, 0], r"need boxes of shape \(2, 4\)"),
        (BOX, [0], r"need boxes of shape \(1, 4\)"),
        ([[0.1, 0.1, 0.5, 0.5]], [0], "looks like fractions"),
        ([[50, 40, 10, 10]], [0], "negative width"),
        ([[0, 0, np.nan, 9]], [0], "NaN"),
        ([BOX], [3], "too large for 1 classes"),
        ([BOX], [-1], "whole number"),
        ([BOX], ["fork"], "not in `names`"),
    ],
)
def test_a_dataset_of_ones_own_is_checked(tmp_path, boxes, labels, message):
    with pytest.raises(detection.InputError, match=f"a.jpg: .*{message}"):
        detection.make_dataset([image(tmp_path / "a.jpg")], [boxes], [labels], ["cup"])


def test_the_spellings_of_darknet_voc_and_coco_match(tmp_path):
    voc_names = ["motorbike", "aeroplane", "sofa", "tvmonitor", "diningtable", "pottedplant"]
    coco_names = ["potted plant", "dining table", "tv", "couch", "airplane", "motorcycle", "cup"]
    data = detection.make_dataset([image(tmp_path / "a.jpg")], [[BOX] * 6], [voc_names], voc_names)
    assert label_map(coco_names, data).tolist() == [5, 4, 3, 2, 1, 0, -1]
    assert data.with_names(coco_names)[0].labels.tolist() == [5, 4, 3, 2, 1, 0]
    assert match_names(["couch", "sofa"], ["sofa"]).tolist() == [-1, 0]


def test_different_files_get_different_ids():
    paths = [Path(name) for name in ["d/12.jpg", "d/x.jpg", "d/1/a.jpg", "d/2/a.jpg", "d/07.jpg", "d/7.png"]]
    assert image_ids(paths) == [12, "x", "1/a.jpg", "2/a.jpg", "07.jpg", "7.png"]


def test_a_file_is_found_by_its_path_or_content_and_not_by_its_name_alone(tmp_path):
    paths = [image(tmp_path / camera / "a.jpg") for camera in ("cam1", "cam2")]
    index = ImageIndex(paths)
    copy = put(tmp_path / "copy/a.jpg", paths[1].read_bytes())
    assert [index.find_file(file) for file in [*paths, copy, image(tmp_path / "cam3/a.jpg")]] == [0, 1, 1, None]
    assert [index.find_name(name) for name in ["D:\\cam2\\a.jpg", "a.jpg", "b.jpg"]] == [1, None, None]


def test_a_label_file_that_is_one_split_is_scored_whole_unless_the_run_held_some_of_it_out(tmp_path):
    files = []
    for folder in ("a", "b"):
        names = [image(tmp_path / folder / f"{folder}{number}.jpg").name for number in range(20)]
        files.append(put(tmp_path / folder / "set.json", coco(names)))
    split = split_for_training(files[0])
    assert stems(read_for_scoring(files[0], "val", record=split.record)) == stems(split.val)
    assert len(read_for_scoring(files[1], "val", record=split.record)) == 20


def test_validation_data_whose_classes_have_only_numbers_takes_the_names_also_on_resuming(tmp_path):
    voc(tmp_path / "a", tmp_path / "a", "ab")
    sources = tmp_path / "a", photos(tmp_path / "b", range(2))
    first = split_for_training(*sources)
    assert first.val.names == split_for_training(*sources, record=first.record).val.names == ["cup"]


def test_by_default_a_run_is_scored_on_the_images_that_it_held_out(tmp_path):
    split = split_for_training(photos(tmp_path, range(20)))
    assert stems(read_for_scoring(tmp_path, None, record=split.record)) == stems(split.val)
    assert len(read_for_scoring(tmp_path, "train", record=split.record)) == len(read_for_scoring(tmp_path, None)) == 20


def test_a_splits_name_may_be_spelled_otherwise_but_not_misspelled(tmp_path):
    yolo(tmp_path, tmp_path, "abcdefgh")
    _, val = detection.read_for_training(tmp_path)
    assert detection.read_dataset(tmp_path, "Valid").paths == val.paths
    with pytest.raises(detection.InputError, match="must be train, val or test, not 'vall'"):
        detection.read_dataset(tmp_path, "vall")
