"""Reading and scoring many images' labels: does the time grow in a line, and how does it compare with pycocotools?

    python benchmarks/labels.py [IMAGES ...]

The COCO files are made up: 80 classes, 7 objects and 20 detections in each image. Times include reading the JSON.
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detection
from detection.metrics.evaluation import score
from detection.metrics.results import read_results

PEER_LIMIT = 10_000  # images; it takes many minutes and gigabytes beyond


def write_files(folder, count):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(20, 300, (7 * count, 2)), rng.uniform(10, 180, (7 * count, 2))]).round(1)
    labels = rng.integers(80, size=len(boxes)).tolist()
    picks = rng.integers(len(boxes), size=20 * count).tolist()
    ground_truth = [
        {"id": i + 1, "image_id": i // 7, "category_id": labels[i], "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for i, box in enumerate(boxes.tolist())
    ]
    guesses = (boxes[picks] * rng.uniform(0.9, 1.1, (len(picks), 4))).round(1).tolist()
    results = [
        {"image_id": i // 7, "category_id": labels[i], "bbox": box, "score": value}
        for i, box, value in zip(picks, guesses, rng.random(len(picks)).round(4).tolist(), strict=True)
    ]
    images = [{"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 480} for i in range(count)]
    categories = [{"id": i, "name": f"class {i}"} for i in range(80)]
    (folder / "labels.json").write_text(
        json.dumps({"info": {}, "images": images, "annotations": ground_truth, "categories": categories})
    )
    (folder / "results.json").write_text(json.dumps(results))
    return folder / "labels.json", folder / "results.json"


def peer(ground_truth, results):
    with contextlib.redirect_stdout(None):
        known = COCO(ground_truth)
        evaluation = COCOeval(known, known.loadRes(str(results)), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats


def timed(function, *arguments, **options):
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def main():
    print("| Images | Read labels, s | Read results, s | Score, s | pycocotools, s | Ratio |\n" + "| --- " * 6 + "|")
    for count in map(int, sys.argv[1:] or [5000, 30_000, 120_000]):
        with tempfile.TemporaryDirectory() as folder:
            ground_truth, results = write_files(Path(folder), count)
            data, reading = timed(detection.read_dataset, ground_truth, images=False)
            found, parsing = timed(read_results, results, data)
            figures, scoring = timed(score, found, data)
            versus = "|"
            if count <= PEER_LIMIT:
                stats, seconds = timed(peer, ground_truth, results)
                np.testing.assert_allclose(figures["coco"], stats, atol=1e-6)
                versus = f"{seconds:.1f} | {seconds / (reading + parsing + scoring):.1f}"
        print(f"| {count:,} | {reading:.1f} | {parsing:.1f} | {scoring:.1f} | {versus} |", flush=True)


if __name__ == "__main__":
    main()
