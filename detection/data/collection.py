"""Checks what the readers found against the images, and makes a Dataset of each split."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from detection.boxes import Size
from detection.console import progress, say
from detection.data.class_table import ClassTable
from detection.data.dataset import Dataset, Sample
from detection.data.findings import Findings
from detection.data.ids import image_ids
from detection.data.images import image_size, verified_size
from detection.data.readers.layout import UNSPLIT, split_named
from detection.data.readers.records import Record
from detection.data.readers.source import Source, read_source, where_labels_belong
from detection.data.samples import make_sample
from detection.errors import InputError

UNKNOWN_SIZE = (10**9, 10**9)  # so large that nothing is clipped
IMAGES_PER_TASK = 64
SKIPPED = "image(s) skipped, being damaged, missing or wrongly labelled"
SKIP_BAD_ADVICE = "To train without the image(s) at fault, give --skip-bad (in Python, skip_bad=True)"


class Collection:
    """All the splits of some data. Its `findings` grow as splits are read."""

    def __init__(self, path: str | Path, source: Source | None = None) -> None:
        source = source or read_source(path)
        self.path = path
        self.records = source.splits
        self.is_one_file = source.is_one_file
        self.findings = source.findings
        self.classes = ClassTable(source)
        self.findings.problems += self.classes.problems()
        self.skippable_count = 0  # of the problems, those that cost only their own image
        self.has_sound_boxes = False  # in some image that has no problem

    def resolve(self, split: str | None) -> str:
        """Returns the split that a name means. Data of one split answers to any. None means the one to evaluate on."""
        if not self.records:
            self.report()
            raise InputError("it has no images", self.path)
        wanted = ["val", "test"] if split is None else [standard_split(split)]
        if len(self.records) == 1:
            return next(iter(self.records))
        for name in wanted:
            if name in self.records:
                return name
        raise InputError(f"it has no {split or 'val'} split, only {' and '.join(self.records)}", self.path)

    def needs_hold_out(self, split: str | None) -> bool:
        """Returns whether a val split is asked of data that has none. A label file that is one split is not meant."""
        wants_val = split is not None and standard_split(split) == "val"
        return wants_val and "val" not in self.records and not self.is_one_file

    def read(self, split: str, images: bool = True) -> Dataset:
        """Returns a split, having read only each image's header. With `images=False`, labels are enough."""
        records = self.records[split]
        measure = size_from_header if images else size_from_labels
        return self.dataset(records, [attempt(measure, record) for record in records], skip_bad=False)

    def read_verified(self, split: str, skip_bad: bool = False) -> Dataset:
        """Returns a split, having also found the damage that would stop a run part of the way through."""
        records = self.records[split]
        return self.dataset(records, verified_sizes(records), skip_bad)

    def read_to_train(self, split: str, skip_bad: bool = False) -> Dataset:
        """Returns a verified split. It is a problem if that has no boxes."""
        records = self.records[split]
        data = self.read_verified(split, skip_bad)
        if not self.findings.problems and not any(data.has_boxes()):
            message = f"none of the {len(data)} images of its {split} split has a box"
            unlabelled = [record.name for record in records if record.file == record.image or record.line is not None]
            if len(data) < len(records):
                message += f", after {len(records) - len(data)} were skipped: `minidl check` says why"
            elif len(unlabelled) == len(records):
                message += f": {where_labels_belong(unlabelled[0])}"
            self.findings.problems.append(InputError(message, self.path))
        return data

    def dataset(self, records: Sequence[Record], sizes: Sequence[Size | InputError], skip_bad: bool) -> Dataset:
        """Returns the records as a Dataset, given each image's size or the reason why that could not be read."""
        kept = []
        samples = []
        for record, size in zip(records, sizes, strict=True):
            unknown_classes = list(self.classes.unknown_in(record))
            problems = record.problems + unknown_classes
            sample = None
            if isinstance(size, InputError):
                problems.append(size)
            else:
                sample = make_sample(record, size, self.classes.label_of[record.classes], self.findings, problems)
            # If the ids are 1-based, the images without a problem are wrong too, so skipping the others is no cure.
            is_skippable = not (unknown_classes and self.classes.looks_one_based)
            if problems and skip_bad and is_skippable:
                self.findings.note(SKIPPED, record.name)
                continue
            self.findings.problems += problems
            self.skippable_count += len(problems) if is_skippable else 0
            if sample is not None:
                self.has_sound_boxes |= len(sample.boxes) > 0 and not problems
                kept.append(record)
                samples.append(sample)
        give_ids(samples, kept)
        return self.with_category_ids(samples, kept)

    def with_category_ids(self, samples: list[Sample], records: Sequence[Record]) -> Dataset:
        """Returns the samples as a Dataset. If they are from one COCO file, its category ids are that file's own."""
        names = self.classes.names
        class_lists = {record.classes for record in records if record.classes}
        classes = class_lists.pop() if len(class_lists) == 1 else None
        if classes is None or not classes.category_names:
            return Dataset(samples, names, list(range(len(names))))
        label_of = self.classes.label_of[classes]
        labels = {key: -1 if name is None else label_of[name] for key, name in classes.category_names.items()}
        first_ids = {label: key for key, label in reversed(labels.items())}
        others = {key: label for key, label in labels.items() if label < 0 or first_ids[label] != key}
        return Dataset(samples, names, [first_ids.get(label) for label in range(len(names))], others)

    def can_skip_problems(self) -> bool:
        """Returns whether there are problems, and leaving out their images would be rid of them, and leave boxes."""
        return self.has_sound_boxes and 0 < self.skippable_count == len(self.findings.problems)

    def report(self, suggest_skip_bad: bool = False) -> None:
        """Raises an error for the problems so far. If there are none, it says the notes."""
        if self.findings.problems:
            can_skip = suggest_skip_bad and self.can_skip_problems()
            raise self.findings.refusal(self.path, SKIP_BAD_ADVICE if can_skip else "")
        for line in self.findings.note_lines():
            say(line)
        self.findings.notes.clear()


def standard_split(name: str) -> str:
    """Returns "val" for "Valid" or "val2017", and so on. A typing slip must not get all of data that is one split."""
    split = split_named(name)
    if split == UNSPLIT:
        raise InputError(f"the split must be train, val or test, not {name!r}")
    return split


def verified(data: Dataset, skip_bad: bool) -> Dataset:
    """Returns a Dataset that was made elsewhere, having found its damaged images. `skip_bad` leaves them out."""
    sizes = verified_sizes([Record(str(path), image=str(path)) for path in data.paths])
    findings = Findings([size for size in sizes if isinstance(size, InputError)])
    if findings.problems and not skip_bad:
        raise findings.refusal("the data", SKIP_BAD_ADVICE)
    for problem in findings.problems:
        findings.note(SKIPPED, str(problem.file))
    for line in findings.note_lines():
        say(line)
    return data.subset(index for index, size in enumerate(sizes) if not isinstance(size, InputError))


def give_ids(samples: Sequence[Sample], records: Sequence[Record]) -> None:
    """Gives each sample its COCO file's id, or else one from its path. If files' ids clash, all go by their paths."""
    from_paths = image_ids([sample.path for sample in samples])
    ids = [key if record.id is None else record.id for record, key in zip(records, from_paths, strict=True)]
    for sample, key in zip(samples, ids if len(set(ids)) == len(ids) else from_paths, strict=True):
        sample.id = key


def image_of(record: Record) -> str:
    """Returns the path of the record's image, or raises an error that says where it was looked for."""
    if record.image:
        return record.image
    if not record.image_name and (record.line is not None or record.id is not None):
        raise InputError("no image's file is named here", record.file, record.line)
    name = record.image_name or os.path.basename(record.name)
    message = f"its image '{name}' is not beside it, in an `images` folder nearby, or elsewhere in the data"
    raise InputError(message, record.file, record.line)


def size_from_header(record: Record) -> Size:
    return image_size(image_of(record))


def size_from_whole_image(record: Record) -> Size:
    return verified_size(image_of(record))


def size_from_labels(record: Record) -> Size:
    """Returns the size that the labels state. The image is opened only if they state none."""
    if record.stated_size:
        return record.stated_size
    if record.image or record.in_fractions:
        return size_from_header(record)
    return UNKNOWN_SIZE


def attempt(measure: Callable[[Record], Size], record: Record) -> Size | InputError:
    """Returns the size of the record's image, or the reason why it can't be had."""
    try:
        return measure(record)
    except InputError as problem:
        return problem


def verified_sizes(records: Sequence[Record]) -> list[Size | InputError]:
    """Returns each image's size or its damage. Reading and decoding release the GIL, so threads use every core."""

    def verify_some(start: int) -> list[Size | InputError]:
        return [attempt(size_from_whole_image, record) for record in records[start : start + IMAGES_PER_TASK]]

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        batches = pool.map(verify_some, range(0, len(records), IMAGES_PER_TASK))
        sizes = (size for batch in batches for size in batch)
        return list(progress(sizes, "checking images", len(records), delay=1))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
