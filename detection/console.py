"""Progress and warnings, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    """Prints a line above any progress bar."""
    tqdm.write(message, file=sys.stderr)


def progress(
    items: Iterable[Any] | None, title: str, total: int | None = None, unit: str = "image", delay: float = 0
) -> Any:
    """A tqdm bar over `items`, which appears after `delay` seconds. With None for them, call its `update`."""
    seconds_between_redraws = 0.1 if sys.stderr.isatty() else 20  # a log file keeps every redraw
    return tqdm(items, title, total, leave=False, unit=unit, delay=delay, mininterval=seconds_between_redraws)
