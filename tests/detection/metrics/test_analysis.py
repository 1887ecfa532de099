"""The best threshold, the mistakes there, and what `eval --out` saves of them."""

import csv
import json

import numpy as np
import pytest
from detectors import colour_detector, colour_model, plain_image
from PIL import Image

import detection
from detection.metrics import report
from detection.metrics.analysis import Evaluation, short_number_between
from detection.metrics.tables import DetectionTable

from helpers import dataset, random_boxes, refusal, run, run_json, sample

A = [0, 0, 10, 10]
B = [20, 0, 30, 10]
C = [40, 0, 50, 10]
NOWHERE = [500, 500, 510, 510]


def evaluation(truth, *rows, classes=2):
    """Of one image, with a (box, label, score) for each detection."""
    boxes, labels, scores = map(np.array, zip(*rows, strict=True))
    return Evaluation(DetectionTable.of([detection.Detections(boxes, scores, labels)]), dataset([truth], classes))


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_threshold_has_the_best_f1():
    """F1 after each detection: 2/4, 2/5, 4/6, 4/7, 4/8, 4/9, 6/10."""
    rows = [(A, 0, 0.9), (NOWHERE, 0, 0.8), (B, 1, 0.7), (A, 0, 0.6), (A, 1, 0.5), (B, 0, 0.4), (C, 0, 0.3)]
    figures = evaluation(sample([A, B, C], [0, 1, 0]), *rows).figures()
    assert figures["threshold"] == 0.699
    assert [figures[key] for key in ("precision", "recall", "f1")] == pytest.approx([2 / 3] * 3)
    assert [(row["precision"], row["recall"], row["f1"]) for row in figures["classes"].values()] == [
        (0.5, 0.5, 0.5),
        (1, 1, 1),
    ]


def test_a_threshold_cannot_part_equal_scores():
    figures = evaluation(sample([A, B]), (A, 0, 0.9), (B, 0, 0.5), *[(NOWHERE, 0, 0.5)] * 3).figures()
    assert (figures["threshold"], figures["precision"], figures["recall"]) == (0.899, 1, 0.5)


def test_with_no_hit_all_is_zero():
    figures = evaluation(sample([A]), (B, 0, 0.9)).figures()
    assert [figures[key] for key in ("threshold", "precision", "recall", "f1")] == [0.25, 0, 0, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("high", [0.7, 0.1, 1, 0.0011, 0, -3])
def test_the_threshold_parts_neighbouring_scores(dtype, high):
    high = dtype(high)
    for low in (high - dtype(0.5), high - dtype(1e-5), np.nextafter(high, -np.inf)):
        assert low <= short_number_between(low, high) < high


@pytest.mark.parametrize("seed", range(5))
def test_no_other_threshold_does_better_and_all_the_counts_agree(seed):
    rng = np.random.default_rng(seed)
    samples = []
    found = []
    for count in rng.integers(8, size=6):
        boxes = random_boxes(rng, count)
        labels = rng.integers(3, size=count)
        samples.append(sample(boxes, labels, difficult=rng.random(count) < 0.2))
        guesses = np.tile(boxes, (2, 1)) + rng.normal(0, 1, (2 * count, 4))
        guessed = np.where(rng.random(2 * count) < 0.3, 0, np.tile(labels, 2))
        found.append(detection.Detections(guesses, rng.integers(1, 20, 2 * count) / 20, guessed))
    data = dataset(samples, 3)
    whole = Evaluation(DetectionTable.of(found), data)

    def f1_above(threshold):
        matches = Evaluation(whole.found.rows(whole.found.scores > threshold), data).matches
        hits = matches.hit.sum()
        return 2 * hits / (hits + matches.false_alarm.sum() + sum((~s.difficult).sum() for s in samples))

    assert whole.figures()["f1"] == f1_above(whole.threshold) == max(map(f1_above, np.arange(20) / 20))
    counts = whole.class_counts()
    matrix = whole.confusion()
    assert whole.image_counts().total() == counts.total()
    assert matrix.diagonal()[:-1].tolist() == counts.hits.tolist()
    assert matrix.sum(1)[:-1].tolist() == (counts.hits + counts.misses).tolist()
    assert matrix.sum(0)[:-1].tolist() == (counts.hits + counts.false_alarms).tolist()


def test_confusion_counts():
    result = evaluation(sample([A, B, C], [0, 1, 1]), (B, 0, 0.9), (NOWHERE, 1, 0.8), (A, 0, 0.7))
    assert result.confusion().tolist() == [[1, 0, 0], [1, 0, 1], [0, 1, 0]]


def test_label_errors_are_confident_and_not_duplicates_loose_boxes_or_in_crowds():
    truth = sample([A, B], [0, 0], crowds=[[100, 100, 200, 200]], crowd_labels=[0])
    explained = [(A, 0, 0.99), (A, 0, 0.95), ([0, 0, 10, 25], 0, 0.95), ([110, 110, 120, 120], 0, 0.95)]
    result = evaluation(truth, *explained, (NOWHERE, 0, 0.6), (B, 1, 0.8), (C, 0, 0.4))
    errors = [(error.box.tolist(), error.label, error.labelled_as) for error in result.label_errors()]
    assert errors == [(B, 1, 0), (NOWHERE, 0, None)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Three images that the colour detector gets right, one labelled as another class, and one not labelled."""
    monkeypatch.chdir(tmp_path)
    images = {"a": ("red", 0), "b": ("green", 1), "c": ("blue", 2), "wrong": ("red", 1), "bare": ("green", None)}
    for name, (colour, label) in images.items():
        file = plain_image(tmp_path / f"data/{name}.png", colour).with_suffix(".txt")
        file.write_text("" if label is None else f"{label} .5 .5 .5 .5")
    (tmp_path / "data/classes.txt").write_text("red\ngreen\nblue")
    return tmp_path / "data"


def test_eval_out_saves_the_mistakes(data, tmp_path, capsys):
    flags = colour_model(tmp_path)
    status, out, _ = run(capsys, "eval", "--data", data, *flags, "--out", "out")
    assert status == 0
    assert "score threshold 0.88, which gives the best F1" in out
    assert "3 hit(s), 1 miss(es) and 2 false alarm(s)" in out
    assert "2 confident detection(s) have no label" in out
    rows = [list(row.values()) for row in read_csv(tmp_path / "out/images.csv")]
    assert rows[:2] == [[str(data / "wrong.png"), "0", "1", "1"], [str(data / "bare.png"), "0", "0", "1"]]
    assert [row[1:] for row in rows[2:]] == [["1", "0", "0"]] * 3
    errors = read_csv(tmp_path / "out/label_errors.csv")
    assert [(row["detected"], row["labelled_as"], row["x2"]) for row in errors] == [
        ("red", "green", "48.0"),
        ("green", "", "48.0"),
    ]
    assert sorted(file.name for file in (tmp_path / "out/worst").iterdir()) == ["01-wrong.jpg", "02-bare.jpg"]
    for name in ("score_curves.png", "precision_recall.png", "confusion.png", "worst.jpg"):
        assert np.asarray(Image.open(tmp_path / "out" / name)).std() > 10
    assert "already in use" in refusal(capsys, "eval", "--data", data, *flags, "--out", "out")


def test_python_gives_what_the_command_does_and_predict_agrees_at_the_threshold(data, tmp_path, capsys):
    flags = colour_model(tmp_path)
    figures = run_json(capsys, "eval", "--data", data, *flags)
    assert detection.evaluate(colour_detector(tmp_path), detection.read_dataset(data), out="out") == figures
    assert len(read_csv(tmp_path / "out/images.csv")) == 5
    results = run_json(capsys, "predict", data, *flags, "--score", figures["threshold"])
    assert sum(len(result["detections"]) for result in results) == 3 / figures["precision"] == 5


def test_ground_truth_and_detections_are_told_apart():
    truth = sample([A, B, C], difficult=[False, False, True])
    result = evaluation(truth, (NOWHERE, 1, 0.9), (A, 0, 0.8), (NOWHERE, 0, 0.1))
    assert report.outcome_marks(result, 0, 1) == [
        (B, report.MISS_COLOUR, "missed class0", True),
        (NOWHERE, report.FALSE_ALARM_COLOUR, "class1 0.90", False),
        (A, report.HIT_COLOUR, "class0 0.80", False),
        (A, report.WHITE, "", True),
        (C, report.IGNORED_COLOUR, "", True),
    ]


@pytest.mark.filterwarnings("error")
def test_a_report_needs_no_images_and_keeps_names_as_text(tmp_path, capsys):
    names = ["=1+1", "$\\frac{", "_a $b$", "猫", "<b>" * 40]
    boxes = [{"id": key, "image_id": 1, "category_id": key, "bbox": [20 * key, 0, 10, 10]} for key in range(5)]
    labels = {
        "images": [{"id": 1, "file_name": "@SUM(1).jpg", "width": 200, "height": 200}],
        "categories": [{"id": key, "name": name} for key, name in enumerate(names)],
        "annotations": boxes,
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    (tmp_path / "found.json").write_text(json.dumps([{**boxes[1], "category_id": 0, "score": 0.9}]))
    files = ["--data", tmp_path / "labels.json", "--detections", tmp_path / "found.json"]
    status, _, err = run(capsys, "eval", *files, "--out", tmp_path / "out")
    assert status == 0
    assert "1 of the 1 worst images could not be drawn" in err
    (error,) = read_csv(tmp_path / "out/label_errors.csv")
    assert (error["image"], error["detected"], error["labelled_as"]) == ("'@SUM(1).jpg", "'=1+1", "$\\frac{")
