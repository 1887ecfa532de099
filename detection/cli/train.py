"""minidl train"""

import re
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields

from detection.cli.shared import add_flags
from detection.errors import InputError
from detection.models import MODELS
from detection.training.recipe import Options
from detection.training.trainer import train

EXAMPLE = f"""--model yolov3-tiny --weights yolov3-tiny.weights --data photos/ --epochs 30

models:
  {", ".join(MODELS)}"""


def flag(keyword: str) -> str:
    """The flag for a keyword of `train`."""
    return "--" + keyword.replace("_", "-")


def add_arguments(parser: ArgumentParser) -> None:
    """Adds a flag for each field of Options. Only those that are given reach `train`."""
    for option in fields(Options):
        rule = option.metadata["rule"]
        if rule.kind is bool:
            parser.add_argument(flag(option.name), action=BooleanOptionalAction, default=SUPPRESS, help=rule.help)
            continue
        text = rule.help if option.default is None else f"{rule.help} ({option.default})"
        if rule.several:
            parser.add_argument(flag(option.name), action="extend", nargs="+", default=SUPPRESS, help=text)
        else:
            parser.add_argument(flag(option.name), type=rule.kind, choices=rule.choices, default=SUPPRESS, help=text)
    parser.add_argument("--out", metavar="DIR", help="a new folder for the run (runs/train, runs/train-2, ...)")
    parser.add_argument("--resume", metavar="DIR", help="continue the run in this folder; add --data if that has moved")
    add_flags(parser, "--device")


def with_flags(message: str) -> str:
    """The message with each `keyword` of `train` written as its --flag."""
    keywords = [option.name for option in fields(Options)] + ["out", "resume"]
    return re.sub(f"`({'|'.join(keywords)})`", lambda match: flag(match[1]), message)


def run(args: Namespace) -> None:
    try:
        train(**{keyword: value for keyword, value in vars(args).items() if keyword != "run"})
    except InputError as error:
        raise InputError(with_flags(error.message), error.file, error.line) from error
