"""A run's record of its split: which images it trained and validated on, and how the data has changed since."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from detection.data.dataset import Dataset
from detection.data.holdout import digest, file_digests
from detection.errors import InputError
from detection.files import read_json
from minidl import checkpoint

# As JSON: {"fingerprint": hash, "skip_bad": bool, "train": rows, "val": rows}, with a Fingerprint in each row.
SplitRecord = dict[str, Any]

# Runs of format 1 kept no record. These stand in for it: a run that held images out, and one that was given --val.
FORMAT_1_SPLIT: SplitRecord = {"rule": "format 1"}
NOTHING_HELD_OUT: SplitRecord = {"rule": "format 1, with --val"}


class Fingerprint(NamedTuple):
    """Hashes that identify one sample. They don't give away its name or its content."""

    image: str  # of the file's bytes, which finds it again after a move or a renaming
    labels: str  # of its boxes and their classes' names
    name: str  # of its file's name, which with its labels finds it again after an edit


def fingerprints(data: Dataset) -> list[Fingerprint]:
    """Returns the fingerprint of each sample."""
    found = []
    for sample, image in zip(data, file_digests(data.paths), strict=True):
        names = [data.names[label] for label in sample.labels]
        labels = json.dumps([names, sample.boxes.round(2).tolist()]).encode()
        found.append(Fingerprint(image, digest(labels), digest(os.fsencode(sample.path.name))))
    return found


def make_record(train: Sequence[Fingerprint], val: Sequence[Fingerprint], skip_bad: bool) -> SplitRecord:
    """Returns the record of a split. Its "fingerprint" changes with any image, label or side, but not with names."""
    content = [[[row.image, row.labels] for row in side] for side in (train, val)]
    return {
        "fingerprint": digest(json.dumps(content).encode()),
        "skip_bad": skip_bad,
        "train": [list(row) for row in train],
        "val": [list(row) for row in val],
    }


def recorded_split(checkpoint_file: str | Path) -> SplitRecord | None:
    """Returns the record of the run that wrote a checkpoint, or None if nothing is known of its split."""
    header = checkpoint.read_header(checkpoint_file)
    if "split" in header.description:
        record: SplitRecord = header.description["split"]
        return record
    is_from_a_run = "epoch" in header.description or "history" in header.description
    if header.version != 1 or not is_from_a_run:
        return None
    options_file = Path(checkpoint_file).with_name("options.json")
    options = read_json(options_file) if options_file.exists() else {}
    had_other_validation_data = isinstance(options, dict) and options.get("val")
    return NOTHING_HELD_OUT if had_other_validation_data else FORMAT_1_SPLIT


def lists_images(record: SplitRecord | None) -> TypeGuard[SplitRecord]:
    """Returns whether this is a record of each image's side, and not a stand-in for one."""
    return record not in (None, FORMAT_1_SPLIT, NOTHING_HELD_OUT)


def recorded(record: SplitRecord, side: str) -> list[Fingerprint]:
    """Returns the fingerprints of a record's "train" or "val" side."""
    try:
        return [Fingerprint(*map(str, row)) for row in record[side]]
    except (KeyError, TypeError) as error:
        raise InputError("the run's record of its split is damaged") from error


def find_again(wanted: Sequence[Fingerprint], present: Sequence[Fingerprint]) -> list[int | None]:
    """Returns where each wanted sample is among those present, or None. No position is given twice."""
    positions: list[int | None] = [None] * len(wanted)
    taken = set()
    for fields in [("image", "name"), ("image", "labels"), ("image",), ("name", "labels")]:  # the surest signs first
        free = defaultdict(list)
        for position in reversed(range(len(present))):
            if position not in taken:
                free[tuple(getattr(present[position], name) for name in fields)].append(position)
        for index, row in enumerate(wanted):
            matches = free[tuple(getattr(row, name) for name in fields)]
            if positions[index] is None and matches:
                positions[index] = matches.pop()
                taken.add(positions[index])
    return positions


def describe_changes(
    wanted: Sequence[Fingerprint], present: Sequence[Fingerprint], positions: Sequence[int | None]
) -> list[str]:
    """Returns a phrase for each way in which the wanted samples have changed, given `find_again`'s positions."""
    pairs = [(row, present[position]) for row, position in zip(wanted, positions, strict=True) if position is not None]
    counts = {
        "are gone or belong to another data set": len(wanted) - len(pairs),
        "were edited": sum(then.image != now.image for then, now in pairs),
        "have other labels": sum(then.labels != now.labels for then, now in pairs),
    }
    return [f"{count} image(s) {change}" for change, count in counts.items() if count]


def count_new(wanted: Sequence[Fingerprint], present: Sequence[Fingerprint], positions: Sequence[int | None]) -> int:
    """Returns how many present samples are none of the wanted ones, given `find_again`'s positions."""
    found = set(positions)
    is_copy = seen_in(wanted, present)
    return sum(position not in found and not is_copy[position] for position in range(len(present)))


def seen_in(side: Sequence[Fingerprint], present: Sequence[Fingerprint]) -> list[bool]:
    """Returns whether each present sample's image is identical to one of `side`."""
    images = {row.image for row in side}
    return [row.image in images for row in present]
