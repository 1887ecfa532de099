"""InputError: bad input that the user can correct."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """A file or an option can't be used. The message names it and the cause."""

    def __init__(self, message: str, file: str | Path | None = None, line: int | None = None) -> None:
        self.message = message
        self.file = file
        self.line = line
        if file is None:
            super().__init__(message)
        elif line:
            super().__init__(f"{file}, line {line}: {message}")
        else:
            super().__init__(f"{file}: {message}")


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns a failed import into an InputError that says what to install. `purpose` reads like "to read video"."""
    try:
        yield
    except ImportError as error:
        from minidl.extras import install_hint  # only now, so that this module is quick to import

        raise InputError(f"{purpose}, {install_hint(extra)} ({error})") from error


@contextmanager
def noting(problems: list[InputError]) -> Iterator[None]:
    """Appends an InputError to `problems` and carries on, so that one reading finds them all."""
    try:
        yield
    except InputError as problem:
        problems.append(problem)
