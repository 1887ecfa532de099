"""Joins the classes of all of a data set's label files into one list of names."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from detection.data.names import canonical, join_names, match_names, numbered_names
from detection.data.readers.records import ClassList, Record
from detection.data.readers.source import Source
from detection.errors import InputError

LabelOf = dict[int | str, int]  # from a class's name or number in a label file to its index in the joined names


class ClassTable:
    """The data's class names: those of its class lists in their order, and then the others sorted."""

    def __init__(self, source: Source) -> None:
        records = [record for members in source.splits.values() for record in members]
        class_lists = dict.fromkeys([source.configured_classes, *(record.classes for record in records)])
        self.lists = [classes for classes in class_lists if classes]
        key_counts = Counter(label.key for record in records for label in record.labels)
        numbers = [key for key in key_counts if isinstance(key, int)]
        listed_names = {name for classes in self.lists for name in classes.names}

        # A name that no list has was typed for each box, so "Cup" and "cup" are one class, in its commonest spelling.
        spellings = defaultdict(list)
        for key, _ in key_counts.most_common():
            if isinstance(key, str) and key and key not in listed_names:
                spellings[canonical(key)].append(key)
        typed_names = sorted(group[0] for group in spellings.values())
        self.names = join_names([*(classes.names for classes in self.lists), typed_names])
        typed = self.labels_by_name(typed_names)
        for commonest, *others in spellings.values():
            for other in others:
                typed[other] = typed[commonest]
                source.findings.note("other spelling(s) of a class joined with it", f"{other!r} with {commonest!r}")

        self.label_of: dict[ClassList | None, LabelOf] = {None: self.labels_by_name(sorted(listed_names)) | typed}
        for classes in self.lists:
            by_name = self.labels_by_name(classes.names)
            by_number: LabelOf = {number: by_name[name] for number, name in enumerate(classes.names)}
            self.label_of[classes] = self.label_of[None] | by_name | by_number
        if not self.names:  # nothing is named, so a number means the same in every file
            self.names = numbered_names(max(numbers, default=-1) + 1)
            self.label_of[None] = {label: label for label in range(len(self.names))}
        self.looks_one_based = bool(numbers) and min(numbers) > 0 and max(numbers) == len(self.names)

    def labels_by_name(self, names: Sequence[str]) -> LabelOf:
        return dict(zip(names, match_names(names, self.names).tolist(), strict=True))

    def problems(self) -> Iterator[InputError]:
        """Yields a problem for each name that is empty, or that one list gives to several classes."""
        for classes in self.lists:
            for name, count in Counter(classes.names).items():
                if count > 1 or not name:
                    yield InputError(f"{count} class(es) are called {name!r}: give each its own name", classes.file)

    def unknown_in(self, record: Record) -> Iterator[InputError]:
        """Yields a problem for each of the record's labels that stands for no class."""
        label_of = self.label_of[record.classes]
        for label in record.labels:
            if label.key in label_of:
                continue
            if isinstance(label.key, str):
                message = "a box has no class name"
            elif record.classes is None:
                message = f"class id {label.key} has no name, though other labels do: put a classes.txt beside it"
            else:
                message = f"class id {label.key} is too large for {len(record.classes.names)} classes"
                if self.looks_one_based:
                    message += ", and none is 0: the ids look 1-based, but must start at 0"
            yield InputError(message, record.file, label.line)
