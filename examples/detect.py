"""Finds the objects in images, lists them, and saves the images with their boxes drawn.

python examples/detect.py --weights yolov3-tiny.weights --model yolov3-tiny --names coco.names dog.jpg
"""

import argparse
from pathlib import Path

import detection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--weights", required=True, help="a checkpoint, or Darknet weights")
    parser.add_argument("--model", help="for Darknet weights: their .cfg, or a built-in model's name")
    parser.add_argument("--names", help="a file of class names")
    parser.add_argument("--out", help="a new folder for the results")
    args = parser.parse_args()

    detector = detection.load(args.weights, args.model, args.names)
    out = detection.new_folder(args.out, "detect")
    for number, path in enumerate(args.images, 1):
        found = detector(path)
        for thing in found:
            print(f"{path}: {thing.name} {thing.score:.2f} at {thing.box.round().astype(int).tolist()}")
        detection.draw_detections(path, found).save(out / f"{number}-{path.stem}.jpg")
    print(f"The images are in {out}")


if __name__ == "__main__":
    raise SystemExit(detection.exit_status(main))
