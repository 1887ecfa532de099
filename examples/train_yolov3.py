"""Trains YOLOv3-tiny with the full recipe, from scratch or from someone's weights, and scores it on unseen images.

    python examples/train_yolov3.py --data photos/ --weights yolov3-tiny.weights --size 320

With no arguments it draws a data set of shapes.
"""

import argparse

import detection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a VOC, YOLO, COCO or CSV data set")
    parser.add_argument("--model", default="yolov3-tiny", help="or yolov3, yolov2 or a Darknet .cfg")
    parser.add_argument("--weights", help="Darknet weights or a checkpoint to start from")
    parser.add_argument("--size", help="the input, as 416 or 640x352")
    parser.add_argument("--epochs", type=detection.positive, help="passes over the training images")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the GPU, if one works")
    parser.add_argument("--out", help="a new folder for the results")
    args = parser.parse_args()

    out = detection.new_folder(args.out, "yolov3")
    if args.data:
        data = args.data
        defaults = {"size": 416, "epochs": 30}
    else:
        data = detection.draw_shapes(out / "shapes", train=1000, val=100, side=128)
        defaults = {"size": 128, "epochs": 6}
        out = out / "run"

    run = detection.train(
        model=args.model,
        weights=args.weights,
        data=data,
        size=args.size or defaults["size"],
        epochs=args.epochs or defaults["epochs"],
        device=args.device,
        out=out,
    )
    print(f"The weights and plots are in {run.out}")
    print(f"mAP50 {run.history[-1]['voc12']:.3f} on images that it did not train on")


if __name__ == "__main__":
    raise SystemExit(detection.exit_status(main))
