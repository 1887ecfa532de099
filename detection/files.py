"""Reads text, JSON and lists of class names, walks folders, and makes new ones."""

import codecs
import contextlib
import itertools
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detection.errors import InputError

SYSTEM_FOLDERS = ("__MACOSX", "lost+found", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def read_bytes(path: str | Path, count: int = -1) -> bytes:
    """Returns the file's content, or its first `count` bytes."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(count)
    except OSError as error:
        raise InputError(error.strerror or str(error), path) from error


def read_text(path: str | Path, errors: str = "strict") -> str:
    """Returns the text of a UTF-8 file, with "\\n" at the end of each line."""
    content = read_bytes(path)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError("this is UTF-16, not UTF-8 text: save it as UTF-8", path)
    try:
        text = content.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError("this is not UTF-8 text: save it as UTF-8", path, line) from error
    if "\0" in text:
        raise InputError("it has zero bytes, as UTF-16 and binary files do: save it as UTF-8 text", path)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str | Path, errors: str = "strict") -> list[tuple[int, str]]:
    """Returns the lines that are not blank, stripped, each after its line number."""
    lines = map(str.strip, read_text(path, errors).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def read_json(file: str | Path) -> Any:
    """Returns the value in a JSON file."""
    text = read_text(file)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"this is not valid JSON, or it is cut off ({error.msg})", file, error.lineno) from error
    except RecursionError:
        raise InputError("its JSON is nested too deeply", file) from None
    except ValueError as error:
        raise InputError("it has a number with thousands of digits", file) from error


def class_name(text: str) -> str:
    """Returns the name with its accents and spaces in one form, so that names that look the same are the same."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_names(path: str | Path) -> list[str]:
    """Returns the class names in a file that has one on each line."""
    return [class_name(name) for _, name in read_lines(path)]


def write_names(path: Path, names: list[str]) -> None:
    path.write_text("".join(f"{class_name(name)}\n" for name in names), "utf-8")


def is_stray(name: str) -> bool:
    """Returns whether a file or folder is hidden, or is one that operating systems leave about."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


class Listing(NamedTuple):
    """The names in one folder, sorted."""

    path: str
    files: list[str]
    subfolders: list[str]


def list_folder(path: str) -> Listing:
    """Returns what is in a folder, apart from stray files. A folder that does not exist is empty."""
    files = []
    subfolders = []
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                if is_stray(entry.name):
                    continue
                if entry.is_dir():
                    subfolders.append(entry.name)
                elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is opened
                    files.append(entry.name)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        pass
    except OSError as error:
        raise InputError(f"this folder can't be read ({error.strerror})", path) from error
    return Listing(path, sorted(files), sorted(subfolders))


def walk_folders(root: str, problems: list[InputError] | None = None, skip: Sequence[str] = ()) -> Iterator[Listing]:
    """Yields `root` and each folder below it once, in order, through links too. `skip` names folders at the top.

    A folder that can't be read is added to `problems`, or raised if there is no such list.
    """
    waiting = [root]
    seen = set()
    while waiting:
        path = waiting.pop()
        real_path = os.path.realpath(path)
        if real_path in seen:
            continue
        seen.add(real_path)
        try:
            listing = list_folder(path)
        except InputError as problem:
            if problems is None:
                raise
            problems.append(problem)
            continue
        yield listing
        wanted = [name for name in listing.subfolders if path != root or name not in skip]
        waiting += [os.path.join(path, name) for name in reversed(wanted)]


def walk(root: Path, problems: list[InputError] | None = None) -> list[Path]:
    """Returns every file below `root`, in order. Folders that can't be read are treated as in `walk_folders`."""
    return [Path(folder.path, name) for folder in walk_folders(str(root), problems) for name in folder.files]


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    """Returns the files that have one of the suffixes, in any case."""
    return [file for file in files if file.suffix.lower() in suffixes]


def new_folder(wanted: str | Path | None, default: str, avoiding: Sequence[str] = ("*",)) -> Path:
    """Makes and returns `wanted`, in which no file may match `avoiding`; or else runs/NAME, runs/NAME-2, ..."""
    if wanted is None:
        return new_numbered_folder(Path("runs"), default)
    folder = Path(wanted)
    if folder.is_file() or any(any(folder.glob(pattern)) for pattern in avoiding):
        advice = "give another --out"
        if (folder / "options.json").exists():
            advice += f", or continue its run with --resume {folder}"
        raise InputError(f"it is already in use: {advice}", folder)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def new_numbered_folder(parent: Path, name: str) -> Path:
    """Makes and returns the first free one of NAME, NAME-2, ... Two programs at once never get the same."""
    parent.mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
