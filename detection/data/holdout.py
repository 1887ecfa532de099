"""Which images are held out for validation when the data has no validation split."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from detection.errors import InputError

HELD_OUT_FRACTION = 0.2
DIGEST_LENGTH = 16  # hexadecimal digits


def digest(content: bytes) -> str:
    """Returns a short hash of the bytes."""
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def file_digest(path: Path) -> str:
    """Returns a hash of the file's content."""
    try:
        return digest(path.read_bytes())
    except OSError as error:
        raise InputError(f"{error.strerror}: the image is needed to tell which split it is in", path) from error


def file_digests(paths: Sequence[Path]) -> list[str]:
    """Returns a hash of each file's content. Reading and hashing release the GIL, so threads use every core."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(file_digest, paths))


def choose_held_out(digests: Sequence[str], has_boxes: Sequence[bool], fraction: float) -> list[bool]:
    """Returns whether each image is held out, given the hash of its content.

    The hash, read as a number from 0 to 1, is compared with `fraction`. So an image's side depends on that image
    alone: adding, removing or renaming files moves no other, and identical files land on the same side.
    """
    threshold = fraction * 16**DIGEST_LENGTH
    held = [int(value, 16) < threshold for value in digests]
    labelled = [index for index, labelled in enumerate(has_boxes) if labelled]
    sides = {held[index] for index in labelled}
    if len(sides) == 2 or len(labelled) < 2:
        return held

    # A set so small that one side got no boxes. The image nearest to the threshold crosses over, with its copies.
    distinct = {digests[index] for index in labelled}
    if len(distinct) == 1:  # nothing but copies of one image, so they have to be parted
        return [index == labelled[-1] for index in range(len(digests))]
    crossing = max(distinct) if True in sides else min(distinct)
    return [not side if value == crossing else side for value, side in zip(digests, held, strict=True)]


def choose_held_out_in_format_1(paths: Sequence[Path], has_boxes: Sequence[bool]) -> list[bool]:
    """Returns whether a run of format 1 held each image out: every fifth, in the order of a hash of their stems."""

    def rank(index: int) -> tuple[bool, bytes]:
        return not has_boxes[index], hashlib.sha256(os.fsencode(paths[index].stem)).digest()

    ranked = sorted(range(len(paths)), key=rank)
    held = set(ranked[4::5] or ranked[1:2])
    return [index in held for index in range(len(paths))]
