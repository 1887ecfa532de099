import json

import numpy as np
import pytest

import detection
from detection.metrics import voc
from detection.metrics.evaluation import score
from detection.metrics.results import read_results
from detection.metrics.tables import DetectionTable, GroundTruthTable

from helpers import dataset, random_boxes, run, run_json, sample

A = [0, 0, 10, 10]
B = [20, 0, 30, 10]
NOWHERE = [500, 500, 510, 510]


def ranked(*boxes, labels=None):
    """Detections in one image, best first."""
    scores = np.linspace(0.9, 0.3, len(boxes))
    labels = np.array(labels or [0] * len(boxes), int)
    return DetectionTable.of([detection.Detections(np.array(boxes, float).reshape(-1, 4), scores, labels)])


def protocols(found, truth, classes=1):
    """AP at IoU 0.5 by the protocols of VOC07, VOC12 and COCO."""
    figures = score(found, dataset([truth], classes))
    return [figures["voc07"], figures["voc12"], figures["coco"][1]]


def test_hit_false_alarm_hit():
    assert protocols(ranked(A, NOWHERE, B), sample([A, B])) == pytest.approx([0.8485, 0.8333, 0.8350], abs=5e-5)


def test_a_false_alarm_then_a_hit_is_a_half():
    assert protocols(ranked(NOWHERE, A), sample([A])) == pytest.approx([0.5] * 3)


def test_three_hits_on_ten_truths_reach_recall_three_tenths():
    ground_truth = [[20 * i, 0, 20 * i + 10, 10] for i in range(10)]
    assert protocols(ranked(*ground_truth[:3]), sample(ground_truth))[0] == pytest.approx(4 / 11)


def test_only_coco_lets_a_detection_take_its_second_best_truth():
    assert protocols(ranked(A, A), sample([A, [0, 0, 10, 8]]))[1:] == [0.5, 1]


def test_difficult_truths_and_hits_on_them_are_ignored_by_voc():
    assert protocols(ranked(B, B, A), sample([A, B], difficult=[False, True]))[:2] == [1, 1]


def test_classes_with_no_truth_stay_out_of_the_mean():
    assert protocols(ranked(A, B, labels=[0, 1]), sample([A]), classes=3) == [1, 1, 1]
    assert protocols(ranked(), sample([A])) == [0, 0, 0]


@pytest.mark.parametrize("seed", range(4))
def test_coco_figures_match_pycocotools(tmp_path, seed):
    """With crowds, outlines' areas, tied scores and overlaps, sparse ids, and over 100 detections in an image."""
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    rng = np.random.default_rng(seed)
    ids = [40, 3, 17, 8, 900, 12]
    ground_truth = []
    results = []
    for image in ids:
        for x1, y1, x2, y2 in (random_boxes(rng, rng.integers(25), 500) // 8 * 8).tolist():
            common = {"image_id": image, "category_id": int(rng.choice([2, 5, 90]))}
            box = [x1, y1, x2 - x1, y2 - y1]
            area = (x2 - x1) * (y2 - y1) * rng.uniform(0.3, 1)
            ground_truth.append(
                {**common, "id": len(ground_truth) + 1, "bbox": box, "area": area, "iscrowd": int(rng.random() < 0.15)}
            )
            for _ in range(rng.integers(40 if image == 17 else 4)):
                results.append(
                    {**common, "bbox": (box + rng.integers(-2, 3, 4) * 4).tolist(), "score": int(rng.integers(20)) / 20}
                )
    images = [{"id": image, "file_name": f"{image}.jpg", "width": 500, "height": 500} for image in ids]
    content = {
        "info": {},
        "images": images,
        "annotations": ground_truth,
        "categories": [{"id": i, "name": f"c{i}"} for i in (90, 2, 7, 5)],
    }
    (tmp_path / "ground_truth.json").write_text(json.dumps(content))
    (tmp_path / "results.json").write_text(json.dumps(results))
    peer_ground_truth = coco.COCO(tmp_path / "ground_truth.json")
    peer = cocoeval.COCOeval(peer_ground_truth, peer_ground_truth.loadRes(results), "bbox")
    peer.evaluate()
    peer.accumulate()
    peer.summarize()
    data = detection.read_dataset(tmp_path / "ground_truth.json", images=False)
    assert score(read_results(tmp_path / "results.json", data), data)["coco"] == pytest.approx(peer.stats, abs=1e-12)


@pytest.mark.parametrize("results", ["cocoapi_results.json", "dets/sampled_bbox_results.json"])
def test_the_command_reproduces_the_published_coco_figures(real_data, capsys, results):
    folder = real_data / "metrics_coco"
    arguments = "eval", "--data", folder / "gts/sampled_gts_bbox_area.json", "--detections", folder / results
    published = [
        0.503647,
        0.696973,
        0.571667,
        0.593252,
        0.557991,
        0.489363,
        0.386813,
        0.593680,
        0.595353,
        0.654764,
        0.603130,
        0.553744,
    ]
    figures = run_json(capsys, *arguments)
    assert figures["coco"] == pytest.approx(published, abs=1e-6) and figures["images"] == 100
    assert "AP50 0.697" in run(capsys, *arguments)[1]


def test_padillas_worked_example(real_data):
    def read(kind):
        """Yields each image's first column of numbers, and its boxes."""
        for file in sorted((real_data / "metrics_padilla" / kind).iterdir()):
            rows = np.array([line.split()[1:] for line in file.read_text().splitlines() if line.strip()], float)
            corner = rows[:, -4:-2]
            size = rows[:, -2:]
            yield rows[:, 0], np.hstack([corner - 1, corner + size])  # its corners are inclusive

    detections = [detection.Detections(boxes, scores, np.zeros(len(boxes))) for scores, boxes in read("detections")]
    found = DetectionTable.of(detections)
    ground_truth = GroundTruthTable.of(dataset([sample(boxes) for _, boxes in read("groundtruths")]))
    curve = voc.curves(found, ground_truth, 1, voc.match(found, ground_truth, 0.3))[0]
    assert (curve.voc12, curve.voc07) == pytest.approx((0.2456866804, 0.2683982683), abs=1e-9)
