"""minidl export"""

from argparse import ArgumentParser, Namespace

from detection.cli.shared import WEIGHTS, add_flags
from detection.console import say
from detection.formats.export import DEFAULT_IOU, DEFAULT_SCORE, FORMATS, export
from detection.formats.weights import load_network

EXAMPLE = "--weights runs/train --format onnx --out model.onnx"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, help=WEIGHTS)
    parser.add_argument("--format", required=True, choices=FORMATS)
    parser.add_argument("--out", required=True, metavar="FILE", help="for darknet, the .cfg and .names go beside it")
    add_flags(parser, "--model", "--names", "--size", "--resize")
    parser.add_argument("--nms", action="store_true", help="for onnx: put NMS inside, so that it gives detections")
    parser.add_argument("--score", type=float, help=f"with --nms: keep detections above this score ({DEFAULT_SCORE})")
    parser.add_argument("--iou", type=float, help=f"with --nms: suppress above this IoU ({DEFAULT_IOU})")


def run(args: Namespace) -> None:
    network = load_network(args.weights, args.model, args.names, args.size, args.resize)
    files = export(network, args.out, args.format, nms=args.nms, score=args.score, iou=args.iou)
    say(f"wrote {', '.join(map(str, files))}")
