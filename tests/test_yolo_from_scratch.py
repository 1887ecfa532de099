"""The one-file YOLOv1 against `detection`, on seeded random inputs."""

import ast
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import detection
from detection.heads import GroundTruth
from detection.heads.yolov1 import GridHead
from detection.metrics.evaluation import score
from detection.metrics.tables import DetectionTable

from helpers import assert_close, dataset, leaf, random_boxes, run_python, sample

PATH = Path(__file__).parents[1] / "examples/yolo_from_scratch.py"
yolo = SimpleNamespace(**runpy.run_path(str(PATH)))
SIZE = (yolo.IMAGE_SIZE, yolo.IMAGE_SIZE)
HEAD = GridHead(yolo.C, yolo.B, side=yolo.S, sqrt=True, sizes_in_images=True)


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def test_example_imports_nothing_from_detection():
    imports = [node for node in ast.walk(ast.parse(PATH.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports and not [node for node in imports if "detection" in ast.unparse(node)]


def test_iou_and_nms_match_detection(rng):
    boxes = random_boxes(rng, 200)
    scores = rng.random(200)
    labels = rng.integers(3, size=200)
    assert_close(yolo.compute_iou(boxes[:, None], boxes), detection.iou(boxes, boxes), 1e-12)
    kept = yolo.suppress_non_maxima(yolo.Detections(boxes, scores, labels))
    assert kept == detection.nms(boxes, scores, labels).tolist() and len(kept) < 200


def test_loss_gradient_and_decoding_match_detection(rng):
    samples = [yolo.draw_sample(rng) for _ in range(6)]
    ground_truth = [GroundTruth(one.boxes * yolo.IMAGE_SIZE, one.labels) for one in samples]
    values = rng.normal(0.4, 0.4, (6, yolo.S, yolo.S, yolo.C + 5 * yolo.B))
    actual = leaf(values)
    expected = leaf(values)
    actual_loss = yolo.compute_loss(actual, yolo.build_targets(samples))
    expected_loss = HEAD.loss([expected], HEAD.targets(ground_truth, SIZE))
    assert_close(actual_loss, expected_loss, 1e-6)
    actual_loss.backward()
    expected_loss.backward()
    assert_close(actual.grad, expected.grad, 1e-6)

    boxes, scores = yolo.decode_output(actual)
    expected_boxes, expected_scores = HEAD.decode([expected], SIZE)
    assert_close(boxes * yolo.IMAGE_SIZE, expected_boxes, 1e-9)
    assert_close(scores, expected_scores, 1e-9)


def test_map_matches_detection(rng):
    samples = [yolo.draw_sample(rng) for _ in range(30)]
    results = []
    for one in samples:
        boxes = np.tile(one.boxes, (3, 1)) + rng.normal(0, 0.04, (3 * len(one.boxes), 4))
        labels = np.where(rng.random(len(boxes)) < 0.8, np.tile(one.labels, 3), 0)
        results.append(yolo.Detections(boxes, np.sort(rng.random(len(boxes)))[::-1], labels))

    data = dataset([sample(one.boxes * 1000, one.labels, id=index) for index, one in enumerate(samples)], yolo.C)
    detections = [detection.Detections(one.boxes * 1000, one.scores, one.labels) for one in results]
    expected = score(DetectionTable.of(detections, np.arange(yolo.C)), data)["voc12"]
    assert 0.2 < expected < 0.9
    assert yolo.compute_map50(results, samples) == pytest.approx(expected)


@pytest.mark.slow
def test_example_reaches_its_map_on_definitions_alone(tmp_path):
    script = f"""
        import runpy, minidl
        with minidl.reference():
            runpy.run_path({str(PATH)!r}, run_name="__main__")
    """
    result = run_python(script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"mAP50 (\S+)", result.stdout.splitlines()[-1])[1]) >= 0.9
