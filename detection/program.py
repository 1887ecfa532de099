"""What the command and the examples have in common as programs: argument types, and exit statuses."""

import os
import sys
import warnings
from collections.abc import Callable

from PIL import Image

import minidl
from detection.errors import InputError

BAD_INPUT = 2
# As a shell reports a program that a signal ended: 128 plus the signal's number.
INTERRUPTED = 130
BROKEN_PIPE = 141


def positive(text: str) -> int:
    """The integer in `text`, which must be 1 or more. It is a `type` for argparse."""
    number = int(text)
    if number < 1:
        raise ValueError(text)
    return number


def exit_status(action: Callable[[], int | None]) -> int:
    """The exit status of running `action`. An error that the user can correct becomes a message, with no traceback."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # read_image has a limit of its own
    try:
        with minidl.explained_errors():
            return action() or 0
    except KeyboardInterrupt:
        # An object that was half built, such as a progress bar, would fail in its destructor with a traceback.
        sys.unraisablehook = lambda _: None
        return INTERRUPTED
    except BrokenPipeError:  # as in `minidl check DATA | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return BROKEN_PIPE
    except (InputError, minidl.DeviceError, minidl.checkpoint.CheckpointError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
