"""Checkpoints: named arrays and a JSON description in one safetensors file."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from minidl.devices import Array, to_device

# Every version has the same container. They differ in what a description holds, so its reader does any migration.
FORMAT_VERSION = 5
# What a kill can leave behind: the file of `atomic_path`, and the one that safetensors makes beside it.
PARTIAL_FILES = (".*.partial", ".tmp??????")


class CheckpointError(ValueError):
    """A file is not a checkpoint that this version of minidl can read."""


class Header(NamedTuple):
    version: int  # of the format that the file was written in
    description: dict[str, Any]


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yields a file to write, which then replaces `path`. After a crash or a full disk, `path` is as it was."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave a file that only its owner can read
        yield partial
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: str | Path) -> None:
    """Deletes what a killed process left half written in `folder`. No live process may be writing there."""
    for pattern in PARTIAL_FILES:
        for file in Path(folder).glob(pattern):
            if file.is_file():
                file.unlink()


def save(path: str | Path, arrays: Mapping[str, Array], description: Mapping[str, Any] | None = None) -> None:
    """Writes the arrays, from any device, and a description that JSON can hold."""
    on_host = {name: np.asarray(to_device(array, "cpu"), order="C") for name, array in arrays.items()}
    header = {"format_version": FORMAT_VERSION, "description": description or {}}
    # One key, because the library writes several in an order that changes from run to run.
    metadata = {"minidl": json.dumps(header)}
    with atomic_path(path) as partial:
        try:
            safetensors.numpy.save_file(on_host, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path}: could not be written: {error}") from error


def load(path: str | Path, prefix: str = "") -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays whose names start with `prefix`, with that taken off, and the description."""
    with _opened(path) as file:
        header = _parse_header(file.metadata(), path)
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118 (not a dict)
        try:
            arrays = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        except (TypeError, AttributeError) as error:
            raise CheckpointError(f"{path}: it holds an array of a type that NumPy lacks ({error})") from error
    return arrays, header.description


def read_header(path: str | Path) -> Header:
    """The format version and the description, without reading any array."""
    with _opened(path) as file:
        return _parse_header(file.metadata(), path)


@contextmanager
def _opened(path: str | Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path}: not a whole checkpoint; it may be cut off ({error})") from error


def _parse_header(metadata: dict[str, str] | None, path: str | Path) -> Header:
    if not metadata or "minidl" not in metadata:
        raise CheckpointError(f"{path}: a safetensors file, but not one that minidl wrote")
    try:
        content = json.loads(metadata["minidl"])
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: its description is damaged, or nested too deeply ({error})") from error
    match content:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path}: format version {version} is newer than this minidl reads ({FORMAT_VERSION}): upgrade minidl"
            )
        case {"format_version": int(version), "description": dict(description)}:
            return Header(version, description)
    raise CheckpointError(f"{path}: its header lacks a format version or a description")
