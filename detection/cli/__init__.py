"""The `minidl` command. Each subcommand is a module with an EXAMPLE, `add_arguments` and `run`.

Modules are imported only when they are needed, so that `minidl --help` does not wait for NumPy.
"""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

COMMANDS = {
    "check": "list every problem in a data set, and count its classes",
    "anchors": "fit anchors to a data set's boxes",
    "summary": "list a model's layers, with their shapes, parameters and FLOPs",
    "train": "train a detector",
    "eval": "measure mean average precision",
    "predict": "find objects in images and videos",
    "export": "write a model for other programs",
}


class ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        import minidl

        print(f"minidl {minidl.__version__}")
        parser.exit()


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The chosen command's options, with its function as `run`."""
    epilog = "Each command's --help has an example."
    parser = argparse.ArgumentParser("minidl", description="Trains and runs YOLO detectors.", epilog=epilog)
    parser.add_argument("--version", action=ShowVersion, nargs=0, default=argparse.SUPPRESS, help="show the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if argv and argv[0] == name:
            module = importlib.import_module(f"{__name__}.{name}")
            command.epilog = f"example:\n  minidl {name} {module.EXAMPLE}"
            command.formatter_class = argparse.RawDescriptionHelpFormatter
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status of the command."""
    args = parse(sys.argv[1:] if argv is None else argv)
    from detection.program import exit_status

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may have letters that the terminal lacks
    return exit_status(lambda: args.run(args))
