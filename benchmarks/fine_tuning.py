"""Does fine-tuning keep what trained weights know? Prints mAP50 on unseen images, as rows of a Markdown table.

    python benchmarks/fine_tuning.py known --weights yolov3-tiny.weights --voc VOC_LABELS
    python benchmarks/fine_tuning.py added --weights yolov3-tiny.weights --voc VOC_LABELS --data BCCD

`known` trains on every other VOC image, whose classes the COCO weights have, and scores the rest.
`added` learns the classes of --data, with --add-classes and without, and scores the old classes on all the VOC images.
"""

import argparse
import tempfile

import detection


def train(args, **options):
    """The run, and a Detector of its last epoch."""
    with tempfile.TemporaryDirectory() as out:
        schedule = {"epochs": args.epochs, "validate_every": args.epochs}
        run = detection.train(model=args.model, weights=args.weights, size=args.size, out=out, **schedule, **options)
        return run, detection.load(run.last)


def known(args, voc):
    print("| Seed | Start | Last epoch |")
    for seed in args.seeds:
        run, _ = train(args, data=voc[0::2], val=voc[1::2], seed=seed)
        print(f"| {seed} | {run.start['voc12']:.3f} | {run.history[-1]['voc12']:.3f} |", flush=True)


def added(args, voc):
    before = detection.evaluate(detection.load(args.weights, args.model, size=args.size), voc)["voc12"]
    print("| Seed | Old classes before | after | New classes, added | alone |")
    for seed in args.seeds:
        run, detector = train(args, data=args.data, seed=seed, add_classes=True)
        plain, _ = train(args, data=args.data, seed=seed)
        figures = (
            before,
            detection.evaluate(detector, voc)["voc12"],
            run.history[-1]["voc12"],
            plain.history[-1]["voc12"],
        )
        print(f"| {seed} | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", choices=["known", "added"])
    parser.add_argument("--weights", required=True)
    parser.add_argument("--voc", required=True)
    parser.add_argument("--data")
    parser.add_argument("--model", default="yolov3-tiny")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    measure = known if args.question == "known" else added
    measure(args, detection.read_dataset(args.voc))


if __name__ == "__main__":
    main()
