"""The ways to read a data set: one split, the two to train with, or the one to score."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from detection.console import say
from detection.data.collection import Collection, standard_split, verified
from detection.data.dataset import Dataset, Sample, join_datasets
from detection.data.fingerprint import (
    FORMAT_1_SPLIT,
    NOTHING_HELD_OUT,
    Fingerprint,
    SplitRecord,
    count_new,
    describe_changes,
    find_again,
    fingerprints,
    lists_images,
    make_record,
    recorded,
    seen_in,
)
from detection.data.holdout import HELD_OUT_FRACTION, choose_held_out, choose_held_out_in_format_1
from detection.data.names import numbered_names
from detection.errors import InputError

DataSource = str | Path | Dataset
DataSources = DataSource | Sequence[DataSource]

TOO_FEW_TO_HOLD_OUT = "it has too few images with boxes to hold some out for validation: give --val"


class TrainingData(NamedTuple):
    train: Dataset
    val: Dataset
    record: SplitRecord  # for the run to keep


class Side(NamedTuple):
    """Samples together with their fingerprints, which are kept because making them means reading every file."""

    data: Dataset
    fingerprints: list[Fingerprint]

    @classmethod
    def of(cls, data: Dataset) -> "Side":
        return cls(data, fingerprints(data))

    @classmethod
    def joined(cls, sides: Sequence["Side"]) -> "Side":
        return cls(join_datasets([side.data for side in sides]), [row for side in sides for row in side.fingerprints])

    def at(self, positions: Iterable[int | None]) -> "Side":
        """Returns the samples at those positions, in that order. None stands for one that is gone."""
        found = [position for position in positions if position is not None]
        return Side(self.data.subset(found), [self.fingerprints[position] for position in found])

    def only(self, chosen: Sequence[bool]) -> "Side":
        return self.at(position for position, is_chosen in enumerate(chosen) if is_chosen)

    def without(self, chosen: Sequence[bool]) -> "Side":
        return self.only([not is_chosen for is_chosen in chosen])

    def named_like(self, other: Dataset) -> "Side":
        """Returns the samples with the other data's class names, if their own classes only have as many numbers."""
        if self.data.names != numbered_names(len(other.names)):
            return self
        return self._replace(data=replace(self.data, names=other.names))

    def has_boxes(self) -> bool:
        return any(self.data.has_boxes())

    def held_out(self, record: SplitRecord | None) -> list[bool]:
        """Returns whether each image is held out, by today's rule or by that of format 1."""
        if record == FORMAT_1_SPLIT:
            return choose_held_out_in_format_1(self.data.paths, self.data.has_boxes())
        return choose_held_out([row.image for row in self.fingerprints], self.data.has_boxes(), HELD_OUT_FRACTION)


def read_dataset(path: str | Path, split: str | None = "train", *, images: bool = True) -> Dataset:
    """Returns one split of a data set, as `minidl eval --split` reads it. With `images=False`, labels are enough."""
    collection = Collection(path)
    needs_hold_out = collection.needs_hold_out(split)
    data = collection.read(collection.resolve("train" if needs_hold_out else split), images)
    collection.report()
    if not needs_hold_out:
        return data
    held = held_out_part(data, None, path)
    say('split="train" gives all of such data, these too. For a loop of your own, read_for_training gives both sides')
    return held


def read_splits(path: str | Path, *, images: bool = True) -> dict[str, Dataset]:
    """Returns every split that the data itself has, by name. With `images=False`, labels are enough."""
    collection = Collection(path)
    splits = {split: collection.read(split, images) for split in collection.records}
    collection.report()
    return splits


def other_samples(path: str | Path, part: Dataset) -> list[Sample]:
    """Returns the samples of a data set, in any split, that are not in `part` of it. Their problems are not raised."""
    collection = Collection(path)
    own_paths = set(part.paths)
    samples = (sample for split in collection.records for sample in collection.read(split, images=False))
    return [sample for sample in samples if sample.path not in own_paths]


def read_for_training(
    data: DataSources, val: DataSources | None = None, *, skip_bad: bool = False
) -> tuple[Dataset, Dataset]:
    """Returns checked images to train on, and others to validate on: `val`, the val split, or a fifth held out."""
    split = split_for_training(data, val, skip_bad=skip_bad)
    return split.train, split.val


def split_for_training(
    data: DataSources, val: DataSources | None = None, *, skip_bad: bool = False, record: SplitRecord | None = None
) -> TrainingData:
    """Returns what `read_for_training` does, and the record of it. Several data sets are joined by class name.

    With the `record` of a run that is being resumed, each image is on the side that it was on, in the same order.
    """
    train_parts = []
    val_parts = [Side.of(read_to_validate(source, skip_bad)) for source in as_list(val)]
    for source in as_list(data):
        train_data, val_data = read_to_train(source, val is None, skip_bad)
        part = Side.of(train_data)
        if val_data is not None:
            val_parts.append(Side.of(val_data))
        elif val is None and not lists_images(record):
            held = part.held_out(record)
            val_parts.append(part.only(held))
            part = part.without(held)
            say(f"{describe(source)} has no validation split, so {sum(held)} of its {len(held)} images are held out")
        train_parts.append(part)
    if not train_parts:
        raise InputError("no data was given to train on")
    require_comparable_classes([part.data for part in train_parts], as_list(data))
    train = Side.joined(train_parts)
    val_parts = [part.named_like(train.data) for part in val_parts]

    if lists_images(record):
        train, validation = restore_split(train, val_parts, record)
    else:
        validation = Side.joined(val_parts)
        if not validation.has_boxes():
            raise InputError(TOO_FEW_TO_HOLD_OUT, describe(as_list(data)[0]))
        train = without_validation_images(train, validation, may_remove=record is None)
        record = make_record(train.fingerprints, validation.fingerprints, skip_bad)
    return TrainingData(train.data, validation.data, record)


def as_list(sources: DataSources | None) -> list[DataSource]:
    if sources is None:
        return []
    return [sources] if isinstance(sources, str | os.PathLike | Dataset) else list(sources)


def describe(source: DataSource) -> str:
    """Returns what messages call the data."""
    return "the data" if isinstance(source, Dataset) else str(source)


def require_comparable_classes(parts: Sequence[Dataset], sources: Sequence[DataSource]) -> None:
    """Raises if some data sets name their classes and others only number them, since those can't be joined by name."""
    is_numbered = [part.names == numbered_names(len(part.names)) for part in parts]
    if any(is_numbered) and not all(is_numbered):
        message = "its classes have no names, so it can't be joined with the other data: put a classes.txt in it"
        raise InputError(message, describe(sources[is_numbered.index(True)]))


def read_to_train(source: DataSource, wants_val: bool, skip_bad: bool) -> tuple[Dataset, Dataset | None]:
    """Returns the train split, and the val split if there is one and it is wanted. Every image is verified."""
    if isinstance(source, Dataset):
        return verified(source, skip_bad), None
    collection = Collection(source)
    train = collection.read_to_train(collection.resolve("train"), skip_bad)
    has_val = wants_val and {"train", "val"} <= collection.records.keys()
    val = collection.read_to_train("val", skip_bad) if has_val else None
    collection.report(suggest_skip_bad=True)
    return train, val


def read_to_validate(source: DataSource, skip_bad: bool) -> Dataset:
    """Returns the split to validate on, of data that was given for that alone."""
    if isinstance(source, Dataset):
        return verified(source, skip_bad)
    collection = Collection(source)
    val = collection.read_to_train(collection.resolve(None), skip_bad)
    collection.report(suggest_skip_bad=True)
    return val


def without_validation_images(train: Side, val: Side, may_remove: bool) -> Side:
    """Returns the training images that are not also validated on, unless that would leave nothing to learn from."""
    leaked = seen_in(val.fingerprints, train.fingerprints)
    if not any(leaked):
        return train
    rest = train.without(leaked)
    if may_remove and rest.has_boxes():
        say(f"{sum(leaked)} training image(s) are identical to validation images, and are left out of training")
        return rest
    warn_of_trained_images(train.fingerprints, val)
    return train


def warn_of_trained_images(trained: Sequence[Fingerprint], scored: Side) -> None:
    count = sum(seen_in(trained, scored.fingerprints))
    if count:
        say(f"{count} of the {len(scored.data)} images to score are also trained on: the mAP is not for unseen images")


def restore_split(train: Side, val_parts: list[Side], record: SplitRecord) -> tuple[Side, Side]:
    """Returns the train and val sides as a run recorded them, and says how the data has changed since."""
    everything = Side.joined([train, *val_parts])
    trained = recorded(record, "train")
    wanted = trained + recorded(record, "val")
    positions = find_again(wanted, everything.fingerprints)
    changes = describe_changes(wanted, everything.fingerprints, positions)
    new_count = count_new(wanted, everything.fingerprints, positions)
    if new_count:
        changes.append(f"{new_count} image(s) are new, and only a new run will use them")
    if changes:
        say(f"the data has changed since the run began: {'; '.join(changes)}")
    restored_train = everything.at(positions[: len(trained)])
    restored_val = everything.at(positions[len(trained) :])
    if not (restored_train.has_boxes() and restored_val.has_boxes()):
        raise InputError("the images that the run began with are not in its data: start a new run, with --weights")
    return restored_train, restored_val


def read_for_scoring(
    path: str | Path, split: str | None, images: bool = True, record: SplitRecord | None = None
) -> Dataset:
    """Returns the split to score, and says which it is. `record` is that of the run whose weights are scored."""
    collection = Collection(path)
    if collection.needs_hold_out(split):
        return held_out_part(read_as_run_did(collection, "train", images, record), record, path)
    data = read_as_run_did(collection, split, images, record)
    name = collection.resolve(split)
    if lists_images(record):
        scored = Side.of(data)
        # A label file that is one split is scored whole, unless its val split is asked for by name.
        wants_unseen = not collection.is_one_file if split is None else standard_split(split) == "val"
        if wants_unseen and name == "train" and was_split_by_run(scored, record):
            return held_out_part(data, record, path)
        warn_of_trained_images(recorded(record, "train"), scored)
        if name == "val":
            find_validation_images(scored, record)
    is_whole = len(collection.records) == 1
    say("the data is one split, so all of it is scored" if is_whole else f"scoring the {name} split")
    return data


def read_as_run_did(collection: Collection, split: str | None, images: bool, record: SplitRecord | None) -> Dataset:
    """Returns a split. If the run skipped bad images, they are skipped here too."""
    name = collection.resolve(split)
    if lists_images(record) and record.get("skip_bad"):
        data = collection.read_verified(name, skip_bad=True)
    else:
        data = collection.read(name, images)
    collection.report()
    return data


def was_split_by_run(side: Side, record: SplitRecord) -> bool:
    """Returns whether the run trained on some of these images and validated on some."""
    return all(any(seen_in(recorded(record, name), side.fingerprints)) for name in ("train", "val"))


def find_validation_images(side: Side, record: SplitRecord) -> Side:
    """Returns the images of `side` that a run validated on. If there are any, it says how they have changed."""
    wanted = recorded(record, "val")
    known = wanted + recorded(record, "train")
    positions = find_again(known, side.fingerprints)
    val_positions = positions[: len(wanted)]
    found = side.at(val_positions)
    changes = describe_changes(wanted, side.fingerprints, val_positions)
    new_count = count_new(known, side.fingerprints, positions)
    if new_count:
        changes.append(f"{new_count} image(s) are new")
    if changes and found.data:
        say(f"the data has changed since the run began: {'; '.join(changes)}")
    return found


def held_out_part(data: Dataset, record: SplitRecord | None, path: str | Path) -> Dataset:
    """Returns the validation images of data that has no such split: a run's own, or those that a run would hold out."""
    if record == NOTHING_HELD_OUT:
        raise InputError("it has no validation split, and this run trained on all of its data", path)
    everything = Side.of(data)
    held = everything.only(everything.held_out(record))
    if lists_images(record):
        validated = find_validation_images(everything, record)
        if validated.data:
            say(f"scoring the {len(validated.data)} images that the run validated on")
            warn_of_trained_images(recorded(record, "train"), validated)
            return validated.data
        held = held.without(seen_in(recorded(record, "train"), held.fingerprints))
        if not held.has_boxes():
            message = "it has no validation split, and the images that could be held out were trained on by this run"
            raise InputError(message, path)
    if not held.has_boxes():
        raise InputError(TOO_FEW_TO_HOLD_OUT, path)
    say(f"{path} has no validation split, so these are the {len(held.data)} of its images that training holds out")
    return held.data
