"""What a reader gives: labels as the files state them, before they are checked against the images."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from detection.boxes import Size
from detection.errors import InputError

Corners = tuple[float, float, float, float]  # x1, y1, x2, y2


class Label(NamedTuple):
    """One object."""

    key: int | str  # its class: a name, or an index into its record's class list
    corners: Corners
    line: int | None = None
    difficult: bool = False
    crowd: bool = False
    area: float | None = None


@dataclass(frozen=True, eq=False)
class ClassList:
    """The classes that one file lists, in its order."""

    names: list[str]
    file: str
    category_names: dict[int | str, str | None] = field(default_factory=dict)  # by COCO id; None if it is no class


@dataclass(slots=True)
class Record:
    """One image's labels."""

    file: str  # where the labels are; for an image that has none, the image itself
    image_name: str = ""  # as the labels give it, if they do
    image: str | None = None  # the image's path, once it is found
    line: int | None = None
    labels: list[Label] = field(default_factory=list)
    classes: ClassList | None = None
    in_fractions: bool = False  # corners are fractions of the image's width and height, not pixels
    stated_size: Size | None = None
    id: int | str | None = None
    split: str | None = None  # where the label file's own name settles it
    problems: list[InputError] = field(default_factory=list)  # each of which costs only this image

    @property
    def name(self) -> str:
        """Returns the image's path, or else what it is called: as its labels have it, or after its label file."""
        return self.image or self.image_name or os.path.splitext(self.file)[0]


def number(text: Any, what: str, file: str | Path, line: int | None) -> float:
    """Returns the finite number that `text` holds. `what` is its name in a message."""
    try:
        value = float(text)
    except (TypeError, ValueError, OverflowError):
        found = "missing" if text in (None, "") else f"{str(text)[:40]!r}, which is not a number"
        raise InputError(f"{what} is {found}", file, line) from None
    if not math.isfinite(value):
        raise InputError(f"{what} is {text}: NaN and infinity can't be used", file, line)
    return value


def stated_size(width: Any, height: Any) -> Size | None:
    """Returns the size that labels state, or None unless it is two positive numbers. Tools often write 0 or nothing."""
    try:
        size = round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def bounding_box(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    """Returns the smallest box round the points."""
    return min(xs), min(ys), max(xs), max(ys)


@contextmanager
def expecting(what: str, file: str | Path, format_name: str = "COCO") -> Iterator[None]:
    """Turns JSON of the wrong shape into a message."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise wrong_shape(error, what, file, format_name) from error


def wrong_shape(error: Exception, what: str, file: str | Path, format_name: str) -> InputError:
    """Returns the message for an error that came of looking for `what` in JSON."""
    if isinstance(error, KeyError):
        return InputError(f"{what} has no {error}", file)
    return InputError(f"{what} is not laid out as {format_name}'s format has it ({error})", file)
