"""Finds fonts that have a text's characters: DejaVu Sans, which comes with matplotlib, and then the installed ones."""

import functools
import importlib.util
import itertools
from pathlib import Path
from typing import NamedTuple

ESCAPED_LENGTH = 3  # characters of a name that can't be drawn; more would hide the image


class TextRun(NamedTuple):
    """Characters in a row that are drawn with one font."""

    text: str
    font: str  # its file


@functools.cache
def default_font() -> str:
    """Returns the file of DejaVu Sans. It does not import matplotlib, which would take longer than drawing."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec and spec.origin
    return str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@functools.cache
def installed_fonts() -> list[str]:
    """Returns the files of the system's fonts, with plain sans-serif ones first."""
    from matplotlib.font_manager import findSystemFonts

    def preference(file: str) -> tuple[bool, bool, str]:
        name = Path(file).name.lower()
        is_styled = any(style in name for style in ("bold", "italic", "oblique", "light", "thin", "black"))
        return is_styled, "sans" not in name, name

    # A "last resort" font has every character, each as a box.
    return sorted((file for file in findSystemFonts() if "lastresort" not in file.lower()), key=preference)


@functools.cache
def characters_of(file: str) -> frozenset[int]:
    """Returns the code points that a font can draw at any size. A damaged font has none."""
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(file)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(font.get_charmap()) if font.scalable else frozenset()


@functools.cache
def font_with(character: str) -> str | None:
    """Returns the file of the first font that has the character, or None."""
    if character.isascii() or ord(character) in characters_of(default_font()):
        return default_font()
    return next((file for file in installed_fonts() if ord(character) in characters_of(file)), None)


def can_draw(text: str) -> bool:
    """Returns whether some font has each of the text's characters."""
    return all(font_with(character) for character in text)


def text_runs(text: str) -> list[TextRun]:
    """Returns the text cut where its font changes. The default font draws a box for a character that none has."""
    runs = itertools.groupby(text, key=font_with)
    return [TextRun("".join(characters), font or default_font()) for font, characters in runs]


def escaped(text: str) -> str:
    """Returns the text with an escape code, such as \\u732b, for each character that can't be drawn."""
    return "".join(c if font_with(c) and c.isprintable() else ascii(c).strip("'") for c in text)


def drawn_name(name: str, label: int) -> str:
    """Returns a class's name as it is drawn. If no font has its characters, that is its number and their codes."""
    name = " ".join(name.split())
    return name if can_draw(name) else f"class {label}: {escaped(name[:ESCAPED_LENGTH])}"
