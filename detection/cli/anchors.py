"""minidl anchors"""

from argparse import ArgumentParser, Namespace

from detection.boxes import parse_size
from detection.cli.shared import add_flags, show, table
from detection.data.readers import EXPECTED
from detection.data.splits import read_dataset
from detection.models import built_in
from detection.models.yolov3 import TINY_ANCHORS
from detection.training.anchors import box_sizes, coverage, fit_anchors

EXAMPLE = "photos/ --count 6 --size 320"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=EXPECTED)
    parser.add_argument("--count", type=int, default=9, help="how many (9)")
    parser.add_argument("--size", default="416", help="the network's input, as 416 or 640x352 (416)")
    add_flags(parser, "--json")


def run(args: Namespace) -> None:
    sizes = box_sizes(read_dataset(args.data), parse_size(args.size))
    fitted = fit_anchors(sizes, args.count)
    model = "yolov3-tiny" if args.count <= len(TINY_ANCHORS) else "yolov3"
    before = coverage(sizes, built_in(model, ["object"]).head.anchors)
    after = coverage(sizes, fitted)

    cfg_line = "anchors = " + ", ".join(f"{width:g},{height:g}" for width, height in fitted)
    rows = [
        ["", "recall at IoU 0.5", "mean IoU"],
        [f"before ({model}'s)", before.recall, before.mean_iou],
        ["after", after.recall, after.mean_iou],
    ]
    value = {"anchors": fitted.tolist(), "before": before._asdict(), "after": after._asdict()}
    show(args, value, cfg_line, *table(rows))
