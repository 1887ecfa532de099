"""YOLO's text labels: one file for each image, whose rows give classes by number and boxes in fractions."""

import functools
import math
from collections.abc import Sequence

from detection.data.names import match_names, numbered_names
from detection.data.readers.config import MAX_CLASSES, Config, configs_in
from detection.data.readers.inventory import Inventory, folder_of, has_label_rows, name_of
from detection.data.readers.layout import data_folder, is_inside
from detection.data.readers.pairing import with_ancestors
from detection.data.readers.records import ClassList, Label, Record, bounding_box, number
from detection.errors import InputError
from detection.files import read_lines, read_names

NAME_FILES = ("classes.txt", "labels.txt", "names.txt", "_classes.txt", "_darknet.labels")
LARGEST_FRACTION = 1.5  # a box may reach out of its image, but a value above this is in pixels


def read_values(text: str, file: str, line: int) -> list[float]:
    """Returns the numbers in a row."""
    fields = text.split()
    try:
        values = list(map(float, fields))
        if math.isfinite(sum(values)):
            return values
    except ValueError:
        pass
    return [number(field, "a value", file, line) for field in fields]  # slower, but names the value at fault


def read_row(text: str, keypoint_values: int, file: str, line: int) -> Label:
    """Returns the object in a row, which is `class x y width height` or a polygon's `class x1 y1 x2 y2 x3 y3 ...`.

    In a pose data set, so many `keypoint_values` follow the box. They are not used.
    """
    class_id, *values = read_values(text, file, line)
    found = f"but found {len(values) + 1} values"
    if keypoint_values:
        if len(values) not in (4, 4 + keypoint_values):
            raise InputError(f"expected a box and the {keypoint_values} values of `kpt_shape`, {found}", file, line)
        values = values[:4]
    elif len(values) != 4 and (len(values) < 6 or len(values) % 2):
        hint = ". Pose labels need `kpt_shape` in a data.yaml" if len(values) > 6 else ""
        raise InputError(f"expected `class x y width height` or a polygon, {found}{hint}", file, line)

    if not (class_id.is_integer() and 0 <= class_id < MAX_CLASSES):
        raise InputError(f"the class id {class_id:g} is not a whole number from 0 to {MAX_CLASSES - 1}", file, line)
    if max(values) > LARGEST_FRACTION:
        message = f"{max(values):g} looks like pixels, but YOLO labels are fractions from 0 to 1"
        if len(values) > 4 and max(values) == 2:
            message = "2 looks like a keypoint's visibility. Pose labels need `kpt_shape` in a data.yaml"
        raise InputError(message, file, line)
    if len(values) > 4:
        return Label(int(class_id), bounding_box(values[::2], values[1::2]), line)
    x, y, width, height = values
    return Label(int(class_id), (x - width / 2, y - height / 2, x + width / 2, y + height / 2), line)


def read_rows_into(record: Record, keypoint_values: int) -> None:
    """Gives a record the labels in its file, and the problems of the rows that can't be read."""
    record.in_fractions = True
    try:
        lines = read_lines(record.file)
    except InputError as problem:
        record.problems.append(problem)
        return
    for line, text in lines:
        try:
            if not text.startswith("#"):
                record.labels.append(read_row(text, keypoint_values, record.file, line))
        except InputError as problem:
            record.problems.append(problem)


def is_name_file(file: str) -> bool:
    """Returns whether a file lists class names. The labels of an image called classes.jpg don't."""
    name = name_of(file).lower()
    return name.endswith(".names") or (name in NAME_FILES and not has_label_rows(file))


class Surroundings:
    """What the files round each folder of labels say about its rows. `config` is the one that the data is read by."""

    def __init__(self, root: str, config: Config | None, inventory: Inventory) -> None:
        self.root = root
        self.config = config
        self.inventory = inventory
        self.config_has_names = bool(config and config.names())
        self.configs_in = functools.cache(self.read_configs)
        self.classes_in = functools.cache(self.read_classes)

    def places(self, record: Record) -> list[str]:
        """Returns the labels' folder and those above it in the data, then the image's, then those just outside."""
        label_folder = folder_of(record.file)
        above = [place for place in with_ancestors(label_folder) if is_inside(place, self.root)]
        outside = [] if self.config else [folder_of(self.root), data_folder(self.root)]
        return [label_folder, *above, folder_of(record.image or record.file), self.root, *outside]

    def nearest_classes(self, record: Record) -> ClassList | None:
        return next(filter(None, map(self.classes_in, self.places(record))), None)

    def keypoint_values(self, record: Record) -> int:
        """Returns how many values follow the box in each row, as the nearest config has it."""
        configs = [self.config] if self.config else next(filter(None, map(self.configs_in, self.places(record))), [])
        return max((config.keypoint_values() for config in configs), default=0)

    def read_configs(self, path: str) -> list[Config]:
        """Returns the configs in a folder of the data. One that only lies near the data may be another data set's."""
        if self.config or not is_inside(path, data_folder(self.root)):
            return []
        return configs_in(self.inventory.look_in(path))

    def read_classes(self, path: str) -> ClassList | None:
        """Returns the classes that the configs in this one folder give, or else its lists of names."""
        folder = self.inventory.look_in(path)
        files = [file for file in map(folder.file, NAME_FILES) if file and is_name_file(file)]
        self.inventory.use(files)
        if not self.config_has_names:  # Darknet keeps many data sets' .names in one folder
            files = folder.by_suffix.get(".names", []) + files
        lists = [ClassList(names, config.file) for config in self.configs_in(path) if (names := config.names())]
        try:
            lists = lists or [ClassList(names, file) for file in files if (names := read_names(file))]
        except InputError:
            if not self.config_has_names:
                raise
        for other in lists[1:]:
            if other.names != lists[0].names:
                both = f"{name_of(lists[0].file)} and {name_of(other.file)}"
                raise InputError(f"{both} give different class names: keep one", path)
        return lists[0] if lists else None


def read_yolo_labels(records: Sequence[Record], root: str, config: Config | None, inventory: Inventory) -> None:
    """Reads the label file of each record, and gives it the class list that its numbers refer to."""
    surroundings = Surroundings(root, config, inventory)
    one_from_each_folder = {folder_of(record.file): record for record in records}
    classes = {folder: surroundings.nearest_classes(record) for folder, record in one_from_each_folder.items()}
    keypoints = {folder: surroundings.keypoint_values(record) for folder, record in one_from_each_folder.items()}
    common_list = choose_common_list(list(filter(None, classes.values())), config)
    for record in records:
        folder = folder_of(record.file)
        record.classes = common_list or classes[folder]
        read_rows_into(record, keypoints[folder])


def choose_common_list(folder_lists: list[ClassList], config: Config | None) -> ClassList | None:
    """Returns the class list that holds for every folder, or None if their own lists are to be joined by name."""
    # labelImg adds to its list as new classes turn up, so an earlier folder's list may be the start of a later one's.
    longest = max(folder_lists, key=lambda classes: len(classes.names), default=None)
    if longest and any(classes.names != longest.names[: len(classes.names)] for classes in folder_lists):
        return None
    names = config.names() if config else None
    if config is None or names is None:
        return longest
    if longest and names != numbered_names(len(names)):
        positions = match_names(longest.names, names).tolist()
        is_reordered = min(positions) >= 0 and positions != list(range(len(positions)))
        if is_reordered:
            message = f"it numbers the classes differently from {longest.file}: correct or remove the one that is wrong"
            raise InputError(message, config.file)
    return ClassList(names, config.file)
