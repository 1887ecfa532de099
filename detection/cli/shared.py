"""The flags that several commands have, and how they print."""

import json
import unicodedata
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detection.inference.detector import Detector

WEIGHTS = 'a checkpoint, a run\'s folder, Darknet weights, or "coco" with --model'
FLAGS: dict[str, dict[str, Any]] = {
    "--model": {"help": "for Darknet weights: their .cfg, or a built-in model's name"},
    "--names": {"metavar": "FILE", "help": "class names, one on each line"},
    "--size": {"help": "the network's input, as 416 or 640x352; by default the size that it was trained at"},
    "--resize": {"choices": ["stretch", "letterbox"], "help": "how images get that size; by default as in training"},
    "--device": {"choices": ["cpu", "cuda"], "help": "by default the GPU, if one works"},
    "--json": {"action": "store_true", "help": "print one JSON value, and nothing else, on standard output"},
}


def add_flags(parser: ArgumentParser, *flags: str) -> None:
    for flag in flags:
        parser.add_argument(flag, **FLAGS[flag])


def load_detector(args: Namespace) -> "Detector":
    """Returns the Detector that --weights and the FLAGS describe."""
    from detection.inference.detector import load  # here, since `check` needs no network

    return load(args.weights, args.model, args.names, args.device, size=args.size, resize=args.resize)


def show(args: Namespace, value: Any, *lines: str) -> None:
    """Prints the value under --json, and otherwise the lines."""
    print(json.dumps(value) if args.json else "\n".join(lines))


def table(rows: Sequence[Any]) -> list[str]:
    """Returns the rows as lines, with the first column set left and the others right. Floats get three decimals."""
    cells = [[f"{value:.3f}" if isinstance(value, float) else str(value) for value in row] for row in rows]
    widths = [max(map(printed_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padding = [" " * (width - printed_width(cell)) for cell, width in zip(row, widths, strict=True)]
        others = [spaces + cell for spaces, cell in zip(padding[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + padding[0], *others]).rstrip())
    return lines


def printed_width(text: str) -> int:
    """Returns the columns that a text takes in a terminal, where a Chinese character takes two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
