"""minidl summary"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from detection.boxes import parse_size
from detection.cli.shared import WEIGHTS, add_flags, show
from detection.errors import InputError
from detection.files import read_names
from detection.formats.weights import architecture_of, load_network
from detection.models import MODELS
from detection.models.network import Network
from detection.models.summary import rows

EXAMPLE = "--model yolov3-tiny --size 416"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help=f"a Darknet .cfg, or one of these, with 80 classes: {', '.join(MODELS)}")
    parser.add_argument("--weights", help=WEIGHTS)
    add_flags(parser, "--names", "--size", "--json")


def network_of(args: Namespace) -> Network:
    if args.weights:
        return load_network(args.weights, args.model, args.names, args.size)
    if not args.model:
        raise InputError("give --model or --weights")
    names = read_names(Path(args.names)) if args.names else None
    size = parse_size(args.size) if args.size else None
    return Network.blank(architecture_of(args.model, names, size))


def run(args: Namespace) -> None:
    network = network_of(args)
    layers = rows(network.architecture, network.layers)
    value = {
        "size": network.architecture.size,
        "names": network.names,
        "parameters": sum(row.parameters for row in layers),
        "flops": sum(row.flops for row in layers),
        "layers": [row._asdict() for row in layers],
    }
    show(args, value, str(network))
