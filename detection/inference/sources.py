"""Finds the images and videos to predict on, and accounts for every other file beside them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from detection.console import say
from detection.data.images import IMAGE_SUFFIXES
from detection.data.names import listed
from detection.errors import InputError, needs_extra
from detection.files import walk

if TYPE_CHECKING:
    from detection.inference.video import Video

VIDEO_SUFFIXES = {
    *(".mp4", ".mov", ".m4v", ".3gp", ".avi", ".mkv", ".webm", ".ogv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".wmv", ".flv"),
}


class Source(NamedTuple):
    """An image or a video to predict on."""

    path: Path
    name: Path  # from the folder that it was found in; its results get this name under the output folder

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(paths: Sequence[str | Path], problems: list[InputError]) -> list[Source]:
    """Returns each file once, and the images and videos below each folder. What is missing goes to `problems`."""
    sources = []
    passed_over = []
    for path in map(Path, paths):
        if path.is_file():
            sources.append(Source(path, Path(path.name)))
        elif path.is_dir():
            files = walk(path, problems)
            usable = {file for file in files if file.suffix.lower() in VIDEO_SUFFIXES.union(IMAGE_SUFFIXES)}
            sources += [Source(file, file.relative_to(path)) for file in files if file in usable]
            passed_over += [file for file in files if file not in usable]
            if not usable:
                problems.append(InputError("it has no images or videos", path))
        else:
            problems.append(InputError("there is no such file or folder", path))

    by_path: dict[str, Source] = {}
    for source in sources:
        by_path.setdefault(os.path.abspath(source.path), source)
    report_passed_over([file for file in passed_over if os.path.abspath(file) not in by_path])
    return list(by_path.values())


def report_passed_over(files: list[Path]) -> None:
    """Says which files are not taken for images or videos, with a line for each suffix."""
    by_suffix = defaultdict(list)
    for file in files:
        by_suffix[file.suffix.lower()].append(str(file))
    for suffix, names in by_suffix.items():
        kind = f"{suffix} file(s)" if suffix else "file(s) with no suffix"
        say(f"passed over {len(names)} {kind}, not a kind of image or video that minidl reads: {listed(names, 3)}")


def open_video(path: str | Path) -> "Video":
    """Returns the Video, or says how to install PyAV."""
    with needs_extra("video", "to read video"):
        from detection.inference.video import Video
    return Video(Path(path))


def read_video(path: str | Path) -> Iterator[np.ndarray]:
    """Yields each frame of a video file as a player shows it: (height, width, 3) uint8 RGB."""
    return (frame.pixels for frame in open_video(path).frames())
