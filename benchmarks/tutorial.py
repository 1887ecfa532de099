"""The tutorial's experiment: YOLOv1 overfits 8 VOC images, and then 100. The mAP is on those same ones.

    python benchmarks/tutorial.py VOC_FOLDER

One object for each cell caps the mAP, so each figure comes with that ceiling: the mAP of the targets themselves.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import detection
import minidl
from detection.heads.yolov1 import GridHead
from detection.metrics.evaluation import score
from detection.metrics.tables import DetectionTable


def ceiling(data: detection.Dataset) -> float:
    head = GridHead(len(data.names), side=7)
    found = []
    for sample in data:
        winners, _ = head.assign(sample.boxes, sample.labels, sample.size)
        found.append(detection.Detections(sample.boxes[winners], np.ones(len(winners)), sample.labels[winners]))
    return float(score(DetectionTable.of(found), data)["voc12"])


def as_folder(data: detection.Dataset, labels: Path, folder: Path) -> Path:
    folder.mkdir()
    for sample in data:
        for file in (sample.path, next(labels.rglob(f"{sample.path.stem}.xml"))):
            (folder / file.name).symlink_to(file.absolute())
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    args = parser.parse_args()
    device = minidl.select_device(args.device)
    everything = detection.read_dataset(args.data)
    shape = {} if device == "cuda" else {"width": 0.125}
    for count, epochs in [(8, 150), (100, 60)]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = as_folder(everything[:count], args.data, Path(scratch, "data"))
            run = detection.train(
                model="yolov1", data=folder, val=folder, augment=False, dropout=0, batch=min(count, 25), epochs=epochs,
                validate_every=50, device=device, out=Path(scratch, "run"), **shape,
            )  # fmt: skip
        reached = run.history[-1]["voc12"]
        most = ceiling(everything[:count])
        print(f"{count} images, {epochs} epochs: mAP50 {reached:.3f}, ceiling {most:.3f}", flush=True)


if __name__ == "__main__":
    main()
